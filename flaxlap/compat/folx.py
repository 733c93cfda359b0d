"""folx's calls, run by flaxlap: write `from flaxlap.compat import folx` in place of `import folx`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import flaxlap
from flaxlap._src import errors
from flaxlap.compat import _folx_arguments
from flaxlap.compat._folx_results import DenseJacobian as _Jacobian  # Pickles hold these two names.
from flaxlap.compat._folx_results import Result as _Result

__all__ = ["ForwardLaplacianOperator", "batched_vmap", "forward_laplacian"]

_RULES = "a rule, by `flaxlap.custom_laplacian` or `flaxlap.register_primitive_rule`"
_OPERATOR = "`ForwardLaplacianOperator`, which gives the same numbers"
# These names of folx have no stand-in. An error tells the user what to use in their place.
_OUR_WAY = {
    "register_function": _RULES,
    "deregister_function": _RULES,
    "wrap_forward_laplacian": _RULES,
    "warp_without_fwd_laplacian": "`jax.lax.stop_gradient`",
    "api": "`flaxlap.jets`, inside a rule",
    "experimental": "`flaxlap.nn.attention`",
    "LaplacianOperator": _OPERATOR,
    "LoopLaplacianOperator": _OPERATOR,
    "ParallelLaplacianOperator": _OPERATOR,
}


def _as_result(x: jax.Array, blocks: list[jax.Array], laplacian: jax.Array) -> _Result:
    """Joins one output's Jacobians by each argument, with the axis of all inputs first."""
    columns = []
    for block in blocks:
        input_count = math.prod(block.shape[x.ndim :])
        columns.append(block.reshape(*x.shape, input_count))
    joined = jnp.concatenate(columns, -1)
    jacobian = _Jacobian(jnp.moveaxis(joined, -1, 0))
    return _Result(x, jacobian, laplacian)


def _results(fn: Callable[[Any], Any], coordinates: Any) -> Any:
    """Differentiates `fn`. As in folx, an output that does not vary stays a plain array."""
    # The outputs pass through an identity, whose rule notes which of them arrive as jets.
    varies: dict[int, bool] = {}

    @flaxlap.custom_laplacian
    def watched(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return leaves

    @watched.defrule
    def _rule(*leaves: Any) -> tuple[Any, ...]:
        for i, leaf in enumerate(leaves):
            varies[i] = flaxlap.jets.is_jet(leaf)
        return leaves

    def watched_fn(coordinates: Any) -> Any:
        leaves, tree = jax.tree.flatten(fn(coordinates))
        return tree.unflatten(watched(*map(jnp.asarray, leaves)))

    jet = flaxlap.forward_laplacian(watched_fn)(coordinates)
    values, tree = jax.tree.flatten(jet.value)
    jacobians = tree.flatten_up_to(jet.jacobian)
    laplacians = tree.flatten_up_to(jet.laplacian)
    results = []
    for i, value in enumerate(values):
        if varies.get(i):
            results.append(_as_result(value, jacobians[i], laplacians[i]))
        else:
            results.append(value)
    return tree.unflatten(results)


def forward_laplacian(
    fn: Callable[..., Any], sparsity_threshold: float = 0, disable_jit: bool = False
) -> Callable[..., Any]:
    """Makes a function that differentiates `fn` by all its positional arguments.

    Each output that depends on them has `.x`, `.jacobian.dense_array` and `.laplacian`, and any other is a
    plain array. The keyword `weights` scales each input's derivative. The threshold is ignored.

    Integers are differentiated as real numbers, and complex numbers along their real parts. If an argument
    is itself a result, the derivatives are by that result's inputs, and plain arrays are constants.

    Example:
        >>> import jax.numpy as jnp
        >>> from flaxlap.compat import folx
        >>> out = folx.forward_laplacian(lambda x: jnp.sum(x**3), sparsity_threshold=6)(jnp.array([1.0, 2.0]))
        >>> print(out.x, out.jacobian.dense_array, out.laplacian)
        9.0 [ 3. 12.] 18.0
    """

    def results(*args: Any, weights: Any = None, **kwargs: Any) -> Any:
        call = functools.partial(fn, **kwargs)
        coordinates, arguments_at = _folx_arguments.parametrise(call, args, weights)
        return _results(lambda point: call(*arguments_at(point)), coordinates)

    return results if disable_jit else jax.jit(results)


def batched_vmap(
    fn: Callable[..., Any], max_batch_size: int, in_axes: Any = 0, out_axes: Any = 0
) -> Callable[..., Any]:
    """Maps `fn` as `flaxlap.chunked_vmap` does, with `out_axes`. Keyword arguments are not mapped."""

    def is_none(axis: Any) -> bool:
        return axis is None

    def placed(axis: int | None, results: Any) -> Any:
        """Moves the batch axis from the front to `axis`, or drops it if that is None."""
        if axis is None:
            return jax.tree.map(lambda result: result[0], results)
        return jax.tree.map(jax.vmap(lambda row: row, out_axes=axis), results)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(fn, **kwargs)
        results = flaxlap.chunked_vmap(call, in_axes, chunk_size=max_batch_size)(*args)
        if None in jax.tree.leaves(out_axes, is_leaf=is_none):
            # JAX raises here if a result that is to have no batch axis differs between the samples.
            jax.eval_shape(lambda: jax.vmap(call, in_axes, out_axes)(*args))
        return jax.tree.map(placed, out_axes, results, is_leaf=is_none)

    return functools.update_wrapper(mapped, fn, updated=())


@dataclasses.dataclass(frozen=True)
class ForwardLaplacianOperator:
    """Turns f into a function of x that returns f's Laplacian and gradient. The threshold is ignored."""

    sparsity_threshold: float = 0

    def __call__(self, f: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], tuple[jax.Array, ...]]:
        result_of = forward_laplacian(f)

        def laplacian_and_gradient(x: jax.Array) -> tuple[jax.Array, ...]:
            result = result_of(x)
            return result.laplacian, result.dense_jacobian

        return laplacian_and_gradient


def __getattr__(name: str) -> NoReturn:
    if name in _OUR_WAY:
        # This is no AttributeError, since `from ... import` would drop the message of one.
        raise errors.UnsupportedError(
            f"flaxlap has no folx.{name}, which {errors.source_line()} asks for. Use {_OUR_WAY[name]}."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
