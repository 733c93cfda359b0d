"""Reads `in_axes`, and takes a call's arguments apart into the batch and the rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.transform import weights


def _is_sparse(x: object) -> bool:
    return weights.is_sparse(x, "BCOO", "BCSR")


def _leaf_axes(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    axes: list[int | None] = []
    try:
        jax.tree.map(
            lambda axis, tree: axes.extend([axis] * len(jax.tree.leaves(tree))),
            (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0),
            (args, kwargs),
            is_leaf=lambda x: x is None,
        )
    except ValueError as cause:
        raise errors.ArgumentValueError(
            f"`in_axes` {in_axes!r} does not match the {len(args)} positional arguments at "
            f"{errors.source_line()}. Give one axis for all, or a tuple with an entry for each."
        ) from cause
    return axes


def _with_sample_shape(matrix: Any, axes: list[int | None]) -> Any:
    """A sparse matrix whose arrays all have the mapped axis in full, and whose recorded shape lacks it."""
    axis, shape = axes[0], matrix.shape
    if not isinstance(axis, int) or {*axes} != {axis}:
        return matrix
    if not 0 <= axis < matrix.n_batch:
        raise errors.ArgumentValueError(
            f"`in_axes` asks for axis {axis} of a sparse matrix with {matrix.n_batch} batch axes at "
            f"{errors.source_line()}. Map a batch axis, counted from 0, or give None to share the matrix."
        )
    full = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :])), matrix
    )
    full.shape = shape[:axis] + shape[axis + 1 :]
    return full


def with_batch_shapes(results: Any, samples: int) -> Any:
    """Records the batch axis in the shapes of sparse results."""
    for matrix in filter(_is_sparse, jax.tree.leaves(results, _is_sparse)):
        matrix.shape = (samples, *matrix.shape)
    return results


def take_apart(
    fn: Callable[..., Any], in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[jax.Array], Callable[..., Any]]:
    """The mapped arrays, with the batch axis first, and `fn` as a function of one sample of each."""
    axes = _leaf_axes(in_axes, args, kwargs)
    remaining = iter(axes)

    def prepared(x: Any) -> Any:
        own = [next(remaining) for _ in jax.tree.leaves(x)]
        return _with_sample_shape(x, own) if _is_sparse(x) else x

    leaves, tree = jax.tree.flatten(jax.tree.map(prepared, (args, kwargs), is_leaf=_is_sparse))
    mapped = [(x, axis) for x, axis in zip(leaves, axes) if axis is not None]
    for x, axis in mapped:
        if not isinstance(axis, int) or not -np.ndim(x) <= axis < np.ndim(x):
            raise errors.ArgumentValueError(
                f"`in_axes` asks for axis {axis!r} of an argument of shape {np.shape(x)} at "
                f"{errors.source_line()}. Give None for an argument that the whole batch shares."
            )
    sizes = sorted({np.shape(x)[axis] for x, axis in mapped}, key=str)  # a size may be symbolic
    if len(sizes) != 1:
        raise errors.ArgumentValueError(
            f"The mapped axes have sizes {sizes} at {errors.source_line()}, but must have one size. Map at "
            "least one argument, and give None in `in_axes` for those that the whole batch shares, such as a "
            "model."
        )

    def of_sample(*sample: jax.Array) -> Any:
        rest = iter(sample)
        own_args, own_kwargs = tree.unflatten([x if a is None else next(rest) for x, a in zip(leaves, axes)])
        return fn(*own_args, **own_kwargs)

    return [jnp.moveaxis(jnp.asarray(x), axis, 0) for x, axis in mapped], of_sample
