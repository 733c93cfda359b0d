"""Runs a part of a 32-bit program in float64, whether or not the user has enabled 64 bits.

`jax.enable_x64` alone is not enough. A `vmap` or a derivative of a jitted function rewrites its program
later, outside that context, and rounds some of the float64 values to float32. So the part is one primitive,
and each of its rules enables 64 bits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import trees, versions

_T = TypeVar("_T")

_call_p = Primitive("flaxlap_float64")
_call_p.multiple_results = True


def is_available() -> bool:
    """Tells whether the devices compute in float64 themselves."""
    return jax.default_backend() in ("cpu", "gpu")


def call(fn: Callable[[], _T]) -> _T:
    """Returns `fn()`, run with 64 bits enabled. `fn` must cast its results back to the caller's dtypes."""
    if jax.config.jax_enable_x64:
        return fn()
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
        jaxpr, operands = versions.hoist_constants(jaxpr)
        results = _call_p.bind(*operands, jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*operands: jax.Array, jaxpr: versions.Jaxpr) -> list[jax.Array]:
    with jax.enable_x64(True):
        return versions.as_function(jaxpr)(*operands)


def _batch(
    axis: versions.BatchAxis,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    jaxpr: versions.Jaxpr,
) -> tuple[list[jax.Array], list[int | None]]:
    """Batches the program with 64 bits enabled, and calls the batched one."""
    with jax.enable_x64(True):
        batched, result_dims = versions.batch_jaxpr(jaxpr, axis, dims)
        return _call_p.bind(*operands, jaxpr=batched), result_dims


def _restricted(jaxpr: versions.Jaxpr, operands: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """Returns the program as a function of only the operands at the positions `moving`."""

    def of_moving(*moved: jax.Array) -> list[jax.Array]:
        all_operands = trees.replaced(operands, moving, moved)
        return versions.as_function(jaxpr)(*all_operands)

    return of_moving


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: versions.Jaxpr) -> Any:
    """Returns the results and their tangents.

    The tangents come from a call of their own, so that reverse mode keeps the results out of its linear part.
    """
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    fn = _restricted(jaxpr, operands, moving)

    def push_forward() -> Any:
        moving_operands = [operands[i] for i in moving]
        moving_tangents = [tangents[i] for i in moving]
        _, pushed = jax.jvp(fn, moving_operands, moving_tangents)
        return pushed

    result_tangents = call(push_forward)
    results = _call_p.bind(*operands, jaxpr=jaxpr)
    return results, result_tangents


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: versions.Jaxpr) -> list[Any]:
    """Returns a cotangent for each operand in which the program is linear, and None for the others."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]

    def pull_back() -> Any:
        # A linear function has the same derivative everywhere, so it is taken at zero.
        zeros = [ad.zeros_like_aval(operands[i].aval) for i in linear]
        _, pull = jax.vjp(_restricted(jaxpr, operands, linear), *zeros)
        return pull([ad.instantiate_zeros(cotangent) for cotangent in cotangents])

    return trees.replaced([None] * len(operands), linear, call(pull_back))


_call_p.def_impl(_evaluate)
_call_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, versions.call_effects(jaxpr)))
mlir.register_lowering(_call_p, mlir.lower_fun(_evaluate, multiple_results=True))
versions.register_batching(_call_p, _batch)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
