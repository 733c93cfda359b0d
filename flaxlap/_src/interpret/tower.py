"""The higher derivatives of an elementwise function, from JAX's first derivative of each of its primitives.

Nested `jvp` would grow exponentially with the order. Here a product takes Leibniz's rule, and the k-th
derivative of any other step is derivative k - 1 of its jvp, in which equal steps are shared.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from flaxlap._src import versions
from flaxlap._src.algebra.jet import MaybeArray, add, filled, linear
from flaxlap._src.passes import families
from flaxlap._src.passes.graph import is_differentiable


class _Curve:
    """An array as a function of x. Its derivatives are computed when first asked for."""

    def __init__(self, value: jax.Array, derivative: Callable[[int], MaybeArray] | None = None) -> None:
        self.value, self.varies = value, derivative is not None
        self._derivative = functools.cache(derivative or (lambda order: None))

    def __getitem__(self, order: int) -> MaybeArray:
        return self._derivative(order) if order else self.value

    @functools.cached_property
    def velocity(self) -> "_Curve":
        first = self[1]
        value = first if first is not None and first.shape == self.value.shape else filled(first, self.value)
        return _Curve(value, lambda order: self[order + 1])


class _Evaluator:
    def __init__(self, ones: jax.Array) -> None:
        self._ones = ones
        self._seen: dict[Hashable, list[_Curve]] = {}

    def run(self, jaxpr: versions.Jaxpr, args: Sequence[_Curve]) -> list[_Curve]:
        closed = versions.closed(jaxpr)
        env = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*map(_Curve, closed.consts), *args]))

        def read(atom: versions.Atom) -> _Curve:
            if not isinstance(atom, Literal):
                return env[atom]
            key = atom.aval, np.asarray(atom.val).tobytes()
            return self._seen.setdefault(key, [_Curve(versions.literal_array(atom))])[0]

        for eqn in closed.jaxpr.eqns:
            operands, name = [*map(read, eqn.invars)], eqn.primitive.name
            if name in families.PLAIN_CALLS and versions.is_jax_primitive(eqn.primitive):
                env.update(zip(eqn.outvars, self.run(versions.sub_jaxprs(eqn)[0], operands)))
                continue
            key = (eqn.primitive, *operands, *eqn.params.items()) if name in families.CHEAP else object()
            if key not in self._seen:
                self._seen[key] = self._step(eqn, operands)
            env.update(zip(eqn.outvars, self._seen[key]))
        return [*map(read, closed.jaxpr.outvars)]

    def _times(self, a: MaybeArray, b: MaybeArray, count: int = 1) -> MaybeArray:
        if a is None or b is None:
            return None
        product = b if a is self._ones else a if b is self._ones else a * b
        return product if count == 1 else count * product

    def _step(self, eqn: versions.Equation, operands: list[_Curve]) -> list[_Curve]:
        name, varying = eqn.primitive.name, [i for i, x in enumerate(operands) if x.varies]
        if not varying or name == "stop_gradient" or not any(is_differentiable(y.aval) for y in eqn.outvars):
            return [*map(_Curve, versions.bind_all(eqn, *(x.value for x in operands)))]
        a, b, (like, *_) = operands[0], operands[-1], (y.aval for y in eqn.outvars)
        if name == "mul" and a.value.dtype == b.value.dtype == like.dtype:
            value = self._times(a.value, b.value)
            leibniz = lambda n: add(*(self._times(a[k], b[n - k], math.comb(n, k)) for k in range(n + 1)))
            return [
                _Curve(
                    value if value is not None and value.shape == like.shape else a.value * b.value, leibniz
                )
            ]
        values = versions.bind_all(eqn, *(x.value for x in operands))
        if name in ("add", "add_any", "sub"):
            return [
                _Curve(values[0], lambda n: add(a[n], linear(jnp.negative, b[n]) if name == "sub" else b[n]))
            ]

        def tangents(xs: list[jax.Array], ts: list[jax.Array]) -> list[jax.Array]:
            fn = lambda *own: versions.bind_all(eqn, *versions.replaced(xs, varying, own))
            return jax.jvp(fn, [xs[i] for i in varying], ts)[1]

        @functools.cache
        def velocities() -> list[_Curve]:
            given = [operands[i].velocity for i in varying]
            jaxpr = jax.make_jaxpr(tangents)([x.value for x in operands], [x.value for x in given])
            return self.run(jaxpr, operands + given)

        return [_Curve(y, lambda n, i=i: velocities()[i][n - 1]) for i, y in enumerate(values)]  # type: ignore[misc]


def derivatives(fn: Callable[[jax.Array], jax.Array], x: jax.Array, order: int) -> list[MaybeArray]:
    """g', g'' and so on, up to `order`. Each broadcasts to g(x), or is None where it is known to be zero."""
    ones = jnp.ones_like(x)
    (y,) = _Evaluator(ones).run(jax.make_jaxpr(fn)(x), [_Curve(x, lambda n: ones if n == 1 else None)])
    return [y[n] for n in range(1, order + 1)]
