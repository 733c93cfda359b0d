"""folx's calls, run by flaxlap: write `from flaxlap.compat import folx` in place of `import folx`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

import flaxlap
from flaxlap._src import errors

__all__ = ["ForwardLaplacianOperator", "batched_vmap", "forward_laplacian"]

_RULES = "a rule, by `flaxlap.custom_laplacian` or `flaxlap.register_primitive_rule`"
_OUR_WAY = {
    **dict.fromkeys(["register_function", "deregister_function", "wrap_forward_laplacian"], _RULES),
    "warp_without_fwd_laplacian": "`jax.lax.stop_gradient`",
    "api": "`flaxlap.jets`, inside a rule",
    "experimental": "`flaxlap.nn.attention`",
    **dict.fromkeys(
        ["LaplacianOperator", "LoopLaplacianOperator", "ParallelLaplacianOperator"],
        "`ForwardLaplacianOperator`, which gives the same numbers",
    ),
}


class _Jacobian(NamedTuple):
    data: jax.Array  # the flat input's axis comes first

    @property
    def dense_array(self) -> jax.Array:
        return self.data


class _Result(NamedTuple):
    x: jax.Array
    jacobian: _Jacobian
    laplacian: jax.Array

    @property
    def dense_jacobian(self) -> jax.Array:
        return self.jacobian.data

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype


def _results(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    varies: dict[int, bool] = {}

    @flaxlap.custom_laplacian
    def watched(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return leaves

    @watched.defrule
    def _rule(*leaves: Any) -> tuple[Any, ...]:
        varies.update(enumerate(map(flaxlap.jets.is_jet, leaves)))
        return leaves

    def watched_fn(args: tuple[Any, ...]) -> Any:
        leaves, tree = jax.tree.flatten(fn(*args))
        return tree.unflatten(watched(*map(jnp.asarray, leaves)))

    def result(x: jax.Array, blocks: Any, laplacian: jax.Array) -> _Result:
        rows = [block.reshape(*x.shape, np.prod(block.shape[x.ndim :], dtype=int)) for block in blocks]
        return _Result(x, _Jacobian(jnp.moveaxis(jnp.concatenate(rows, -1), -1, 0)), laplacian)

    jet = flaxlap.forward_laplacian(watched_fn)(args)
    tree = jax.tree.structure(jet.value)
    return tree.unflatten(
        result(x, jax.tree.leaves(blocks), laplacian) if varies.get(i) else x
        for i, (x, blocks, laplacian) in enumerate(zip(*map(tree.flatten_up_to, jet)))
    )


def forward_laplacian(
    fn: Callable[..., Any], sparsity_threshold: float = 0, disable_jit: bool = False
) -> Callable[..., Any]:
    """Makes a function that differentiates `fn` by all its positional arguments.

    Each output that depends on them has `.x`, `.jacobian.dense_array` and `.laplacian`, and any other is a
    plain array. The keyword `weights` scales each input's derivative. The threshold is ignored.

    Example:
        >>> import jax.numpy as jnp
        >>> from flaxlap.compat import folx
        >>> out = folx.forward_laplacian(lambda x: jnp.sum(x**3), sparsity_threshold=6)(jnp.array([1.0, 2.0]))
        >>> print(out.x, out.jacobian.dense_array, out.laplacian)
        9.0 [ 3. 12.] 18.0
    """

    def results(*args: Any, weights: Any = None, **kwargs: Any) -> Any:
        has_jacobian = lambda node: hasattr(node, "dense_jacobian")
        if any(map(has_jacobian, jax.tree.leaves(args, has_jacobian))):
            raise errors.UnsupportedError(
                f"An argument at {errors.source_line()} already carries derivatives. Compose the functions, "
                "and give `forward_laplacian` the whole."
            )
        call = functools.partial(fn, **kwargs)
        if weights is None:
            return _results(call, args)
        scales = jax.tree.broadcast(weights, args)
        move = lambda x, scale, step: x + jnp.asarray(scale, step.dtype) * step
        moved = lambda *steps: call(*jax.tree.map(move, args, scales, steps))
        return _results(moved, jax.tree.map(jnp.zeros_like, args))

    return results if disable_jit else jax.jit(results)


def batched_vmap(
    fn: Callable[..., Any], max_batch_size: int, in_axes: Any = 0, out_axes: Any = 0
) -> Callable[..., Any]:
    """`flaxlap.chunked_vmap`, with `out_axes`. Keyword arguments are not mapped."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        out = flaxlap.chunked_vmap(functools.partial(fn, **kwargs), in_axes, chunk_size=max_batch_size)(*args)
        return jax.vmap(lambda row: row, out_axes=out_axes)(out)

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
    if name in _OUR_WAY:  # not an AttributeError, whose message `from ... import` would drop
        raise errors.UnsupportedError(
            f"flaxlap has no folx.{name}, which {errors.source_line()} asks for. Use {_OUR_WAY[name]}."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
