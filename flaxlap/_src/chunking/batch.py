"""Reads `in_axes`, and takes a call's arguments apart into the batch and the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, trees
from flaxlap._src.transform import weights


def _is_sparse(x: object) -> bool:
    return weights.is_sparse(x, "BCOO", "BCSR")


def _leaf_axes(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    """Returns the mapped axis of each leaf of the arguments. As in `vmap`, keywords are mapped on axis 0."""
    axes: list[int | None] = []

    def note_axis(axis: int | None, subtree: Any) -> None:
        axes.extend([axis] * len(jax.tree.leaves(subtree)))

    positional_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        jax.tree.map(note_axis, (positional_axes, 0), (args, kwargs), is_leaf=lambda axis: axis is None)
    except ValueError as cause:
        raise errors.ArgumentValueError(
            f"`in_axes` {in_axes!r} does not match the {len(args)} positional arguments at "
            f"{errors.source_line()}. Give one axis for all, or a tuple with an entry for each."
        ) from cause
    return axes


def _with_sample_shape(matrix: Any, axes: list[int | None]) -> Any:
    """Readies a sparse matrix to be mapped: its arrays get the axis in full, and its shape loses it."""
    axis = axes[0]
    shape = matrix.shape
    if not isinstance(axis, int) or set(axes) != {axis}:
        return matrix
    if not 0 <= axis < matrix.n_batch:
        raise errors.ArgumentValueError(
            f"`in_axes` asks for axis {axis} of a sparse matrix with {matrix.n_batch} batch axes at "
            f"{errors.source_line()}. Map a batch axis, counted from 0, or give None to share the matrix."
        )

    def with_full_axis(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]))

    mappable = jax.tree.map(with_full_axis, matrix)
    mappable.shape = shape[:axis] + shape[axis + 1 :]
    return mappable


def with_batch_shapes(results: Any, samples: int) -> Any:
    """Records the batch axis in the shapes of sparse results."""
    for result in jax.tree.leaves(results, _is_sparse):
        if _is_sparse(result):
            result.shape = (samples, *result.shape)
    return results


def _check_mapped(mapped: Sequence[tuple[Any, Any]]) -> None:
    """Raises unless each array has the axis that it is paired with, and all those axes have one size."""
    for x, axis in mapped:
        if not isinstance(axis, int) or not -np.ndim(x) <= axis < np.ndim(x):
            raise errors.ArgumentValueError(
                f"`in_axes` asks for axis {axis!r} of an argument of shape {np.shape(x)} at "
                f"{errors.source_line()}. Give None for an argument that the whole batch shares."
            )
    sizes = sorted({np.shape(x)[axis] for x, axis in mapped}, key=str)  # A symbolic size has no order.
    if len(sizes) != 1:
        raise errors.ArgumentValueError(
            f"The mapped axes have sizes {sizes} at {errors.source_line()}, but must have one size. Map at "
            "least one argument, and give None in `in_axes` for those that the whole batch shares, such as a "
            "model."
        )


def take_apart(
    fn: Callable[..., Any], in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[jax.Array], Callable[..., Any]]:
    """Returns the mapped arrays with the batch axis first, and `fn` as a function of one sample of each."""
    axes = _leaf_axes(in_axes, args, kwargs)
    remaining_axes = iter(axes)

    def mappable(argument: Any) -> Any:
        argument_axes = [next(remaining_axes) for _ in jax.tree.leaves(argument)]
        return _with_sample_shape(argument, argument_axes) if _is_sparse(argument) else argument

    leaves, structure = jax.tree.flatten(jax.tree.map(mappable, (args, kwargs), is_leaf=_is_sparse))
    positions = [position for position, axis in enumerate(axes) if axis is not None]
    mapped = [(x, axis) for x, axis in zip(leaves, axes) if axis is not None]
    _check_mapped(mapped)

    def of_sample(*sample: jax.Array) -> Any:
        sample_args, sample_kwargs = structure.unflatten(trees.replaced(leaves, positions, sample))
        return fn(*sample_args, **sample_kwargs)

    return [jnp.moveaxis(jnp.asarray(x), axis, 0) for x, axis in mapped], of_sample
