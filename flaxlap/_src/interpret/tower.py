"""The derivatives of an elementwise function to any order, from JAX's first derivative of each primitive.

Nested `jvp` would grow exponentially with the order. Here a product and a quotient take Leibniz's rule, and
derivative k of any other step is derivative k - 1 of its jvp, in which equal steps are shared.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import keys, trees
from flaxlap._src.algebra.jet import MaybeArray, add, filled, linear, times
from flaxlap._src.algebra.taylor import Orders, lowered_once
from flaxlap._src.ir import build, families
from flaxlap._src.ir.graph import Graph, Node, is_differentiable
from flaxlap._src.passes import staging

# A recipe for one derivative yields each derivative that it needs, and is sent that in return. Plain calls
# would overflow Python's stack on a long function.
_Recipe = Generator[tuple["_Curve", Orders], MaybeArray, MaybeArray]

# These are linear in their operands, apart from the first operand of a select.
_LINEAR = families.CASTS | {"broadcast_in_dim", "complex", "neg", "select_n"}


@dataclasses.dataclass(eq=False)
class _Curve:
    """An array as the inputs move. Its derivatives are computed when they are first needed."""

    value: jax.Array
    directions: frozenset[int] = frozenset()  # The directions along which it changes.
    recipe: Callable[[Orders], _Recipe] | None = None
    known: dict[Orders, MaybeArray] = dataclasses.field(default_factory=dict)
    velocities: dict[int, "_Curve"] = dataclasses.field(default_factory=dict)  # By direction.

    def lacks(self, orders: Orders) -> bool:
        """Tells whether this derivative has yet to be computed."""
        is_zero = any(order and direction not in self.directions for direction, order in enumerate(orders))
        return any(orders) and not is_zero and orders not in self.known

    def __getitem__(self, orders: Orders) -> MaybeArray:
        return self.known.get(orders) if any(orders) else self.value


@dataclasses.dataclass(eq=False)
class _CurveStep:
    """A node on curves, with what has been traced of its jvp."""

    node: Node
    operands: list[_Curve]
    jvps: dict[tuple[int, ...], Graph] = dataclasses.field(default_factory=dict)  # By the operands that move.
    velocities: dict[int, list[_Curve]] = dataclasses.field(default_factory=dict)  # By direction.

    def tangents(
        self, moving: Sequence[int], values: list[jax.Array], along: list[jax.Array]
    ) -> list[jax.Array]:
        """Returns the jvp at `values`, as the operands that `moving` lists move along their tangents."""

        def of_moving(*moved: jax.Array) -> list[jax.Array]:
            return list(self.node.apply(*trees.replaced(values, moving, moved)))

        return jax.jvp(of_moving, [values[position] for position in moving], along)[1]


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
    """Returns the terms of Leibniz's rule: the orders of each factor, and how often the term occurs."""
    for left in itertools.product(*(range(order + 1) for order in orders)):
        right = tuple(order - taken for order, taken in zip(orders, left))
        yield left, right, math.prod(map(math.comb, orders, left))


def _raised(orders: Orders, direction: int) -> Orders:
    return tuple(order + (i == direction) for i, order in enumerate(orders))


def _shifted(curve: _Curve, direction: int, orders: Orders) -> _Recipe:
    return (yield curve, _raised(orders, direction))


def _sum(a: _Curve, b: _Curve, subtracts: bool, orders: Orders) -> _Recipe:
    left = yield a, orders
    right = yield b, orders
    return add(left, linear(jnp.negative, right) if subtracts else right)


def _piecewise_linear(step: _CurveStep, orders: Orders) -> _Recipe:
    """Treats a derivative of any order as the step treats the first. So a select drops the others' NaNs."""
    values = [x.value for x in step.operands]
    derivatives = []
    for x in step.operands:
        derivatives.append((yield x, orders))
    moving = [position for position, derivative in enumerate(derivatives) if derivative is not None]
    if not moving:
        return None
    if step.node.name not in _LINEAR:
        return step.tangents(moving, values, [filled(derivatives[i], values[i]) for i in moving])[0]
    operands = [filled(d, x) if is_differentiable(x) else x for d, x in zip(derivatives, values)]
    return step.node.apply(*operands)[0]


def _given(x: _Curve, first: jax.Array, second: jax.Array, orders: Orders) -> _Recipe:
    """Applies the chain rule to a function whose two derivatives a user's rule has given."""
    assert sum(orders) <= 2, "a user's rule gives way to its function at higher orders"
    total = times(first, (yield x, orders))
    if sum(orders) == 2:
        direction = next(i for i, order in enumerate(orders) if order)
        inner = lowered_once(orders, direction)
        outer = _raised((0,) * len(orders), direction)
        total = add(total, times(second, (yield x, inner), (yield x, outer)))
    return total


class Tower:
    """Differentiates an elementwise graph with one output, at `args`.

    Derivatives are taken along directions, in each of which one input moves along a tangent. `movers` has the
    position of that input for each direction. `move` gives the tangent, which may depend on derivatives along
    other directions.
    """

    def __init__(self, graph: Graph, args: Sequence[jax.Array], movers: Sequence[int]) -> None:
        self._no_orders = (0,) * len(movers)
        self._ones: list[jax.Array] = []  # These arrays hold only ones, so products with them are skipped.
        self._seen: dict[Hashable, list[_Curve]] = {}
        inputs = []
        for position, x in enumerate(args):
            directions = frozenset(direction for direction, mover in enumerate(movers) if mover == position)
            inputs.append(_Curve(jnp.asarray(x) if directions else x, directions))
        self._movers = [inputs[position] for position in movers]
        (self._result,) = self._run(graph, inputs)

    @property
    def value(self) -> jax.Array:
        return jnp.asarray(self._result.value)

    def move(self, direction: int, tangent: MaybeArray) -> None:
        """Sets the tangent of a direction, for which None stands for ones."""
        mover = self._movers[direction]
        if tangent is None:
            tangent = jnp.ones((), mover.value.dtype)
            self._ones.append(tangent)
        mover.known[_raised(self._no_orders, direction)] = tangent

    def derivative(self, orders: Orders) -> MaybeArray:
        """Returns an array that broadcasts to the value, or None if it is known to be zero."""
        found = _computed(self._result, orders)
        return found if found is None or self.is_one(found) else jnp.asarray(found, self.value.dtype)

    def along(self, direction: int, order: int = 1) -> MaybeArray:
        """Returns the derivative of that order along one direction."""
        return self.derivative(tuple(order * (i == direction) for i in range(len(self._no_orders))))

    def is_one(self, x: MaybeArray) -> bool:
        return any(x is ones for ones in self._ones)

    def _run(self, graph: Graph, args: Sequence[_Curve]) -> list[_Curve]:
        def of_constant(array: jax.Array) -> _Curve:
            return self._seen.setdefault(keys.key_of(array), [_Curve(array)])[0]

        def apply(node: Node, operands: list[_Curve]) -> list[_Curve]:
            if node.name not in families.CHEAP:
                return self._curves(_CurveStep(node, operands))
            key = build.key_of(node, operands)
            if key not in self._seen:
                self._seen[key] = self._curves(_CurveStep(node, operands))
            return self._seen[key]

        return graph.evaluate(args, apply, of_constant)

    def _curves(self, step: _CurveStep) -> list[_Curve]:
        """Returns the results of a step, each with the recipe for its derivatives."""
        node = step.node
        operands = step.operands
        carriers = [curve for x, curve in zip(node.operands, operands) if x in node.inputs]
        directions = frozenset().union(*(curve.directions for curve in carriers))
        values = self._values(step)
        is_real = not any(jnp.iscomplexobj(curve.value) for curve in carriers)
        if (
            not directions
            or not any(y.varies for y in node.results)
            or (is_real and node.name in families.FLAT)
        ):
            return [_Curve(value) for value in values]

        results = [_Curve(value, directions) for value in values]
        a = operands[0]
        b = operands[-1]
        is_square = node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)
        if (node.name == "mul" or is_square) and a.value.dtype == b.value.dtype == values[0].dtype:
            results[0].recipe = functools.partial(self._product, a, b)
        elif node.name in ("add", "add_any", "sub"):
            results[0].recipe = functools.partial(_sum, a, b, node.name == "sub")
        elif node.name == "div":
            results[0].recipe = functools.partial(self._quotient, results[0], a, b)
        elif node.name in _LINEAR or (node.name in families.KINKED and is_real):
            results[0].recipe = functools.partial(_piecewise_linear, step)
        elif node.op is staging.elementwise_p:
            results[0].recipe = functools.partial(_given, a, operands[2].value, operands[3].value)
        else:
            for place, result in enumerate(results):
                result.recipe = functools.partial(self._by_jvp, step, place)
        return results

    def _values(self, step: _CurveStep) -> Sequence[jax.Array]:
        values = [x.value for x in step.operands]
        if step.node.name == "mul":
            like = step.node.results[0]
            for factor, other in (values, values[::-1]):
                if self.is_one(factor) and (other.shape, other.dtype) == (like.shape, like.dtype):
                    return [other]
        return step.node.apply(*values)

    def _times(self, a: MaybeArray, b: MaybeArray, count: int = 1) -> MaybeArray:
        if a is None or b is None:
            return None
        if self.is_one(a):
            product = b
        elif self.is_one(b):
            product = a
        else:
            product = jnp.multiply(a, b)
        return product if count == 1 else jnp.multiply(count, product)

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
        return None if rest is None else jnp.divide(rest, b.value)

    def _by_jvp(self, step: _CurveStep, place: int, orders: Orders) -> _Recipe:
        """Returns a derivative of result `place`, as a lower one of its slope along one direction."""
        direction = next(i for i, order in enumerate(orders) if order)
        if direction not in step.velocities:
            velocities = {}
            for position, x in enumerate(step.operands):
                if direction in x.directions:
                    first = yield x, _raised(self._no_orders, direction)
                    velocities[position] = self._velocity(x, direction, first)
            moving = tuple(velocities)
            if moving not in step.jvps:
                values = [x.value for x in step.operands]
                tangents = [x.value for x in velocities.values()]
                jaxpr = jax.make_jaxpr(functools.partial(step.tangents, moving))(values, tangents)
                step.jvps[moving] = build.from_jaxpr(jaxpr)
            step.velocities[direction] = self._run(step.jvps[moving], [*step.operands, *velocities.values()])
        return (yield step.velocities[direction][place], lowered_once(orders, direction))

    def _velocity(self, curve: _Curve, direction: int, first: MaybeArray) -> _Curve:
        """Returns the curve of the derivative along one direction, whose value is `first`."""
        if direction not in curve.velocities:
            value = filled(first, curve.value)
            if self.is_one(first):
                self._ones.append(value)
            recipe = functools.partial(_shifted, curve, direction)
            curve.velocities[direction] = _Curve(value, curve.directions, recipe)
        return curve.velocities[direction]
