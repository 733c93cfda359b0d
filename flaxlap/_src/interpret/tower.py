"""The derivatives of an elementwise function to any order, from JAX's first derivative of each primitive.

Nested `jvp` would grow exponentially with the order. Here a product and a quotient take Leibniz's rule, and
derivative k of any other step is derivative k - 1 of its jvp, in which equal steps are shared.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from flaxlap._src import versions
from flaxlap._src.algebra.jet import MaybeArray, add, filled, linear
from flaxlap._src.algebra.taylor import Orders, lowered_once
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.graph import is_differentiable

# A recipe for one derivative yields each derivative that it needs, and is sent that in return. Plain calls
# would overflow Python's stack on a long function.
_Recipe = Generator[tuple["_Curve", Orders], MaybeArray, MaybeArray]


class _Curve:
    """An array as a function of the arguments. Its derivatives are computed when they are first needed."""

    def __init__(
        self,
        value: jax.Array,
        arguments: frozenset[int] = frozenset(),
        recipe: Callable[[Orders], _Recipe] | None = None,
    ) -> None:
        self.value = value
        self.arguments = arguments  # The positions of those that it depends on.
        self.recipe = recipe
        self.known: dict[Orders, MaybeArray] = {}
        self.velocities: dict[int, _Curve] = {}

    def lacks(self, orders: Orders) -> bool:
        """Whether this derivative has yet to be computed."""
        is_zero = any(order and i not in self.arguments for i, order in enumerate(orders))
        return self.recipe is not None and any(orders) and not is_zero and orders not in self.known

    def __getitem__(self, orders: Orders) -> MaybeArray:
        return self.known.get(orders) if any(orders) else self.value


def _computed(curve: _Curve, orders: Orders) -> MaybeArray:
    """Runs the recipe for one derivative, and those of all the derivatives that it needs."""
    running: list[tuple[_Curve, Orders, _Recipe]] = []
    while True:
        answer = None
        if curve.recipe and curve.lacks(orders):
            running.append((curve, orders, curve.recipe(orders)))
        elif running:
            answer = curve[orders]
        else:
            return curve[orders]
        try:
            curve, orders = running[-1][2].send(answer)
        except StopIteration as finished:
            curve, orders, _ = running.pop()
            curve.known[orders] = finished.value


def _splits(orders: Orders) -> Iterator[tuple[Orders, Orders, int]]:
    """The terms of Leibniz's rule: the orders of each factor, and how often the term occurs."""
    for left in itertools.product(*(range(order + 1) for order in orders)):
        right = tuple(order - taken for order, taken in zip(orders, left))
        yield left, right, math.prod(map(math.comb, orders, left))


def _raised(orders: Orders, argument: int) -> Orders:
    return tuple(order + (i == argument) for i, order in enumerate(orders))


def _shifted(curve: _Curve, argument: int, orders: Orders) -> _Recipe:
    return (yield curve, _raised(orders, argument))


def _sum(a: _Curve, b: _Curve, subtracts: bool, orders: Orders) -> _Recipe:
    left = yield a, orders
    right = yield b, orders
    return add(left, linear(jnp.negative, right) if subtracts else right)


class Tower:
    """The derivatives of `fn` at `args`, each argument moving along its entry of `tangents`.

    A tangent of None stands for ones.
    """

    def __init__(
        self, fn: Callable[..., jax.Array], args: Sequence[jax.Array], tangents: Sequence[MaybeArray]
    ) -> None:
        self._no_orders = (0,) * len(args)
        self._ones: list[jax.Array] = []
        self._seen: dict[Hashable, list[_Curve]] = {}
        curves = []
        for position, (x, tangent) in enumerate(zip(args, tangents)):
            if tangent is None:
                tangent = jnp.ones_like(x)
                self._ones.append(tangent)
            else:
                tangent = filled(tangent, x)
            curve = _Curve(x, frozenset([position]))
            curve.known[_raised(self._no_orders, position)] = tangent
            curves.append(curve)
        (self._result,) = self._run(jax.make_jaxpr(fn)(*args), curves)

    def derivative(self, orders: Orders) -> MaybeArray:
        """An array that broadcasts to the function's value, or None if it is known to be zero."""
        return _computed(self._result, orders)

    def _run(self, jaxpr: versions.Jaxpr, args: Sequence[_Curve]) -> list[_Curve]:
        closed = versions.closed(jaxpr)
        env = dict(zip(closed.jaxpr.constvars, map(_Curve, closed.consts)))
        env.update(zip(closed.jaxpr.invars, args))

        def read(atom: versions.Atom) -> _Curve:
            if not isinstance(atom, Literal):
                return env[atom]
            key = atom.aval, np.asarray(atom.val).tobytes()
            return self._seen.setdefault(key, [_Curve(versions.literal_array(atom))])[0]

        for eqn in closed.jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            name = eqn.primitive.name
            if calls.kind_of(eqn) is calls.Kind.PLAIN:
                env.update(zip(eqn.outvars, self._run(versions.sub_jaxprs(eqn)[0], operands)))
                continue
            key = (eqn.primitive, *operands, *eqn.params.items()) if name in families.CHEAP else object()
            if key not in self._seen:
                self._seen[key] = self._step(eqn, operands)
            env.update(zip(eqn.outvars, self._seen[key]))
        return [read(atom) for atom in closed.jaxpr.outvars]

    def _times(self, a: MaybeArray, b: MaybeArray, count: int = 1) -> MaybeArray:
        if a is None or b is None:
            return None
        if any(a is ones for ones in self._ones):
            product = b
        elif any(b is ones for ones in self._ones):
            product = a
        else:
            product = a * b
        return product if count == 1 else count * product

    def _product(self, a: _Curve, b: _Curve, orders: Orders) -> _Recipe:
        total = None
        for of_a, of_b, count in _splits(orders):
            if a is b and of_a > of_b:
                continue
            if a is b and of_a < of_b:
                count *= 2
            left = yield a, of_a
            right = yield b, of_b
            total = add(total, self._times(left, right, count))
        return total

    def _quotient(self, quotient: _Curve, a: _Curve, b: _Curve, orders: Orders) -> _Recipe:
        """Solves Leibniz's rule for a = quotient b. That forms no power of b, which might overflow."""
        rest = yield a, orders
        for of_b, of_quotient, count in _splits(orders):
            right = yield b, of_b
            if any(of_b) and right is not None:
                left = yield quotient, of_quotient
                rest = add(rest, self._times(left, right, -count))
        return None if rest is None else rest / b.value

    def _step(self, eqn: versions.Equation, operands: list[_Curve]) -> list[_Curve]:
        name = eqn.primitive.name
        arguments = frozenset().union(*(x.arguments for x in operands))
        values = [x.value for x in operands]
        has_derivative = name != "stop_gradient" and any(is_differentiable(y.aval) for y in eqn.outvars)
        if not arguments or not has_derivative:
            return [_Curve(y) for y in versions.bind_all(eqn, *values)]

        a, b, like = operands[0], operands[-1], eqn.outvars[0].aval
        is_square = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
        if (name == "mul" or is_square) and a.value.dtype == b.value.dtype == like.dtype:
            value = self._times(a.value, b.value)
            if value is None or value.shape != like.shape:
                value = a.value * b.value
            return [_Curve(value, arguments, functools.partial(self._product, a, b))]

        results = [_Curve(y, arguments) for y in versions.bind_all(eqn, *values)]
        if name in ("add", "add_any", "sub"):
            results[0].recipe = functools.partial(_sum, a, b, name == "sub")
        elif name == "div":
            results[0].recipe = functools.partial(self._quotient, results[0], a, b)
        else:
            velocities: dict[int, list[_Curve]] = {}
            for place, result in enumerate(results):
                result.recipe = functools.partial(self._by_jvp, eqn, operands, velocities, place)
        return results

    def _by_jvp(
        self,
        eqn: versions.Equation,
        operands: list[_Curve],
        velocities: dict[int, list[_Curve]],
        place: int,
        orders: Orders,
    ) -> _Recipe:
        """A derivative of result `place`, as a lower one of its first derivative by one argument."""
        argument = next(i for i, order in enumerate(orders) if order)
        if argument not in velocities:
            moving = {}
            for position, x in enumerate(operands):
                if argument in x.arguments:
                    first = yield x, _raised(self._no_orders, argument)
                    moving[position] = _velocity(x, argument, first)
            velocities[argument] = self._jvp(eqn, operands, moving)
        return (yield velocities[argument][place], lowered_once(orders, argument))

    def _jvp(self, eqn: versions.Equation, operands: list[_Curve], moving: dict[int, _Curve]) -> list[_Curve]:
        def tangents(values: list[jax.Array], directions: list[jax.Array]) -> list[jax.Array]:
            def of_moving(*xs: jax.Array) -> list[jax.Array]:
                return versions.bind_all(eqn, *versions.replaced(values, moving, xs))

            return jax.jvp(of_moving, [values[position] for position in moving], directions)[1]

        jaxpr = jax.make_jaxpr(tangents)([x.value for x in operands], [x.value for x in moving.values()])
        return self._run(jaxpr, [*operands, *moving.values()])


def _velocity(curve: _Curve, argument: int, first: MaybeArray) -> _Curve:
    """The curve of the derivative by one argument, whose value is `first`."""
    if argument not in curve.velocities:
        if first is None or first.shape != curve.value.shape:
            first = filled(first, curve.value)
        recipe = functools.partial(_shifted, curve, argument)
        curve.velocities[argument] = _Curve(first, curve.arguments, recipe)
    return curve.velocities[argument]
