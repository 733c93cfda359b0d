"""Writes the arguments that folx takes as functions of real coordinates, which flaxlap differentiates by."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap.compat._folx_results import with_rows

# A chart is the point at which to differentiate, and a function from there to the leaves of the arguments.
_Chart = tuple[list[jax.Array], Callable[[list[jax.Array]], list[Any]]]


def _is_result(node: Any) -> bool:
    """Tells whether the node is the result of an earlier call, be it ours or one of folx itself."""
    return hasattr(node, "dense_jacobian")


def _real_dtype(leaves: Sequence[jax.Array]) -> Any:
    """Returns the precision of the floats among the leaves, so that coordinates promote none of them."""
    floats = [leaf.real.dtype for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=jnp.result_type(float))


def _continued(leaves: Sequence[Any]) -> _Chart:
    """Replaces each earlier result by a quadratic that has its value, Jacobian and Laplacian at zero."""
    results = [leaf for leaf in leaves if _is_result(leaf)]
    count = max(len(result.dense_jacobian) for result in results)

    def quadratic(result: Any, step: jax.Array) -> jax.Array:
        step = step.astype(result.x.dtype)
        jacobian = with_rows(result.dense_jacobian, count).astype(step.dtype)
        linear = jnp.tensordot(step, jacobian, 1)
        return result.x + linear + step[0] ** 2 / 2 * result.laplacian

    def leaves_at(point: list[jax.Array]) -> list[Any]:
        return [quadratic(leaf, point[0]) if _is_result(leaf) else leaf for leaf in leaves]

    dtype = _real_dtype([result.x for result in results])
    origin = jnp.zeros(count, dtype)
    return [origin], leaves_at


def _integers_as_floats(fn: Callable[[list[Any]], Any], leaves: list[jax.Array]) -> list[jax.Array]:
    """Converts integer leaves to floats, since folx differentiates by them too.

    A leaf that `fn` needs as an integer, such as an index, stays one.
    """
    dtype = _real_dtype(leaves)
    for i, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            converted = [*leaves[:i], leaf.astype(dtype), *leaves[i + 1 :]]
            try:
                jax.eval_shape(fn, converted)
            except (TypeError, ValueError, IndexError):
                continue  # A mistake that has nothing to do with this leaf is raised again by the real call.
            leaves = converted
    return leaves


def _scales(weights: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """Returns a weight for each leaf. folx takes one for all, or a flat tuple with one for each."""
    if weights is None:
        return [None] * count
    if jax.tree.structure(weights) == jax.tree.structure((0,) * count):
        return list(weights)
    try:
        return jax.tree.leaves(jax.tree.broadcast(weights, args))
    except ValueError as cause:
        raise errors.ArgumentValueError(
            f"`weights` has the structure {jax.tree.structure(weights)} at {errors.source_line()}. Give one "
            f"weight for all, or a tuple with one for each of the {count} arrays in the arguments."
        ) from cause


def _displaced(leaves: Sequence[jax.Array], scales: Sequence[Any]) -> _Chart:
    """Gives each element one coordinate. A real leaf with no weight is its own, and others take a step."""
    dtype = _real_dtype(leaves)

    def is_own_coordinate(leaf: jax.Array, scale: Any) -> bool:
        return scale is None and jnp.issubdtype(leaf.dtype, jnp.floating)

    def start(leaf: jax.Array, scale: Any) -> jax.Array:
        return leaf if is_own_coordinate(leaf, scale) else jnp.zeros(leaf.shape, dtype)

    def leaf_at(leaf: jax.Array, scale: Any, coordinate: jax.Array) -> jax.Array:
        if is_own_coordinate(leaf, scale):
            return coordinate
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf  # An index, a boolean or a key has rows of zeros.
        step = coordinate.astype(leaf.dtype)
        if scale is not None:
            step = step * jnp.broadcast_to(jnp.asarray(scale, leaf.dtype), leaf.shape)
        return leaf + step

    def leaves_at(point: list[jax.Array]) -> list[Any]:
        return list(map(leaf_at, leaves, scales, point))

    origin = list(map(start, leaves, scales))
    return origin, leaves_at


def parametrise(
    fn: Callable[..., Any], args: tuple[Any, ...], weights: Any
) -> tuple[list[jax.Array], Callable[[list[jax.Array]], tuple[Any, ...]]]:
    """Returns real coordinates in the order of folx's Jacobian, and a function from them to the arguments."""
    leaves, tree = jax.tree.flatten(args, is_leaf=_is_result)
    if any(map(_is_result, leaves)):
        point, leaves_at = _continued(leaves)
    else:
        arrays = [jnp.asarray(leaf) for leaf in leaves]
        arrays = _integers_as_floats(lambda leaves: fn(*tree.unflatten(leaves)), arrays)
        point, leaves_at = _displaced(arrays, _scales(weights, args, len(arrays)))
    return point, lambda point: tree.unflatten(leaves_at(point))
