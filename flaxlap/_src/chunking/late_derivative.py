"""A derivative whose method is chosen late: once it is known which mode wants it, and of which results.

A `custom_jvp` or `custom_vjp` alone must choose as the function runs. Here the tangents are one linear
primitive. Evaluating it is forward mode. Transposing it scales a gradient that was computed along with the
value, or else is reverse mode. What the chosen method does not read is dead code.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import eager, versions
from flaxlap._src.eager import Flat
from flaxlap._src.kernels.runtime.op import jvp_through

Arrays = Sequence[jax.Array]
# (arguments, positions of those that move) -> the results, and for some scalar ones their gradient by those.
WithGradients = Callable[[Arrays, Sequence[int]], tuple[list[jax.Array], dict[int, list[jax.Array]]]]


def is_inexact(x: jax.Array) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def restricted(fn: Flat, args: Arrays, moving: Sequence[int], results: Sequence[int] | None = None) -> Flat:
    """`fn` as a function of only some arguments, and with only some results."""

    def of_moving(*xs: jax.Array) -> list[jax.Array]:
        moved = dict(zip(moving, xs))
        ys = fn(*(moved.get(i, x) for i, x in enumerate(args)))
        return ys if results is None else [ys[i] for i in results]

    return of_moving


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Derivative:
    """The primitive's operands are the arguments of `fn`, then each stored gradient, then the tangents."""

    fn: Flat
    count: int  # of arguments
    moving: Sequence[int]
    stored: Sequence[int]  # the results whose gradient is at hand
    types: dict[int, jax.core.AbstractValue]  # of the tangent of each result that has one

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """Forward mode. As this is callable, the caches of JAX hold it only weakly."""
        args, tangents = operands[: self.count], operands[-len(self.moving) :]
        fn = restricted(self.fn, args, self.moving, [*self.types])
        return jax.jvp(fn, [args[i] for i in self.moving], [*tangents])[1]

    def pull(self, results: Sequence[int], *operands: jax.Array) -> list[jax.Array]:
        args, cotangents = operands[: self.count], operands[self.count :]
        _, pull = jax.vjp(restricted(self.fn, args, self.moving, results), *(args[i] for i in self.moving))
        return [*pull([*cotangents])]


def _evaluate(*operands: jax.Array, of: _Derivative) -> list[jax.Array]:
    return eager.call(of, *operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, of: _Derivative) -> list[jax.Array | None]:
    given = {i: ct for i, ct in zip(of.types, cotangents) if type(ct) is not ad.Zero}
    width = len(of.moving)
    # Each stored gradient that is read costs a backward pass, so for two it is cheaper to run `fn` again.
    if len(given) == 1 and given.keys() <= {*of.stored}:
        ((i, scale),) = given.items()
        start = of.count + of.stored.index(i) * width
        pulled = [_scaled(gradient, scale.reshape(())) for gradient in operands[start : start + width]]
    elif given:
        pulled = eager.call(functools.partial(of.pull, [*given]), *operands[: of.count], *given.values())
    else:
        return [None] * len(operands)
    wanted = [ct if ad.is_undefined_primal(t) else None for ct, t in zip(pulled, operands[-width:])]
    return [None] * (len(operands) - width) + wanted


def _scaled(gradient: jax.Array, scale: jax.Array) -> jax.Array:
    return gradient * scale.astype(gradient.dtype)


def _batch(axis: Any, operands: Arrays, dims: Sequence[int | None], *, of: _Derivative) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return tangents_p.bind(*operands, of=of), [None] * len(of.types)
    return jax.vmap(of, tuple(dims))(*operands), [0] * len(of.types)


tangents_p = Primitive("flaxlap_tangents")
tangents_p.multiple_results = True
tangents_p.def_impl(_evaluate)
tangents_p.def_abstract_eval(lambda *_, of: [*of.types.values()])
mlir.register_lowering(tangents_p, mlir.lower_fun(lambda *xs, of: of(*xs), multiple_results=True))
versions.register_batching(tangents_p, _batch)
ad.primitive_jvps[tangents_p] = lambda xs, ts, *, of: jvp_through(of, xs, ts)
ad.primitive_transposes[tangents_p] = _transpose


def with_late_derivative(fn: Flat, with_gradients: WithGradients | None = None) -> Flat:
    """`fn`, which closes over no tracer and names no mapped axis. Eager calls of it compile once."""

    @jax.custom_jvp
    def call(*args: jax.Array) -> list[jax.Array]:
        return eager.call(fn, *args)

    def derivative(args: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and is_inexact(t)]
        results, gradients = with_gradients(args, moving) if with_gradients and moving else (call(*args), {})
        types = {i: jax.typeof(y).to_tangent_aval() for i, y in enumerate(results) if is_inexact(y)}
        found = {}
        if moving:
            operands = *args, *jax.tree.leaves([*gradients.values()]), *(tangents[i] for i in moving)
            of = _Derivative(fn, len(args), moving, [*gradients], types)
            found = dict(zip(types, tangents_p.bind(*operands, of=of)))
        return results, [
            found.get(i, SymbolicZero(jax.typeof(y).to_tangent_aval())) for i, y in enumerate(results)
        ]

    call.defjvp(derivative, symbolic_zeros=True)
    return call
