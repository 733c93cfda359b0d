"""The steps that choose the new directions at a restart. `interpret/restart.py` says how they fit together.

Each is one op, because XLA would compile and run dozens of small steps for it. restarts.inc.h has the same
constants as this file.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.algebra.term import masked

# An elimination that would magnify rounding errors more than this is left out.
_MAX_GROWTH = 16
# The largest entry in a row of J is taken to be at most this many times the typical one.
_MAX_SPREAD = 64
# Columns are rotated into each other only if their sizes differ by less than this factor.
_LIKE_SIZE = 16


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=HIGHEST)


def largest(sizes: jax.Array, axis: int) -> jax.Array:
    """Returns the largest of each row or column, or 1 where that is no number to divide by."""
    found = jnp.max(sizes, axis, keepdims=True)
    return jnp.where((found > 0) & jnp.isfinite(found), found, 1)


def _typical_sizes(sizes: jax.Array) -> jax.Array:
    """Returns the geometric mean of each row, in which zeros and negligible entries have little say."""
    top = largest(sizes, 1)
    counts = sizes > 0
    logarithms = jnp.log(jnp.where(counts, sizes / top, 1))
    mean = logarithms.sum(1) / jnp.maximum(counts.sum(1, dtype=sizes.dtype), 1)
    return top[:, 0] * jnp.maximum(jnp.exp(mean), 1 / _MAX_SPREAD)


def column_sizes(jacobian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the size of each column of J[K, N], with each row divided by its own, and those of the rows."""
    sizes = abs(jacobian)
    # If one input has far larger derivatives than the others, the largest entries are all its own, and some
    # of them are small by chance. So they serve only to bring the rows to one size.
    row_sizes = _typical_sizes(sizes / largest(sizes, 0))
    return jnp.max(sizes / row_sizes[:, None], 0), row_sizes


def _sorting_matrix(sizes: jax.Array) -> jax.Array:
    """Returns the permutation P for which sizes @ P descends. JAX could not batch a sort over every mesh."""
    places = np.arange(len(sizes), dtype=np.int32)
    is_tie_ahead = (sizes[None] == sizes[:, None]) & (places[None] < places[:, None])
    ranks = jnp.sum((sizes[None] > sizes[:, None]) | is_tie_ahead, 1, dtype=jnp.int32)
    return (ranks[:, None] == places[None]).astype(sizes.dtype)


def rotation(gram: jax.Array, sizes: jax.Array, start: jax.Array) -> tuple[jax.Array]:
    """Returns an orthogonal matrix that sorts the columns of J by size, and mixes those of like size.

    `gram` has the inner products of the columns, each divided by its entry of `sizes`. They are mixed by one
    step of subspace iteration from the random matrix `start`, so the first ones hold the largest directions.
    """
    order = _sorting_matrix(sizes)
    sizes = _dot(sizes, order)
    gram = _dot(order.T, _dot(gram, order))
    classes = jnp.floor((jnp.log(largest(sizes, 0)) - jnp.log(sizes)) / math.log(_LIKE_SIZE))
    is_alike = classes[:, None] == classes[None]
    iterate = _dot(masked(start, is_alike), masked(gram, is_alike))
    mixing, _ = jnp.linalg.qr(iterate.T)
    mixing = jnp.where(jnp.isfinite(mixing).all(), mixing, jnp.eye(len(sizes), dtype=mixing.dtype))
    return (_dot(order, mixing),)


def elimination(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns U and its inverse, for gram = U^T diagonal U. They are identities if U is ill conditioned."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    lengths = jnp.sqrt(jnp.diagonal(gram))
    factor = lax.linalg.cholesky(gram / jnp.outer(lengths, lengths), symmetrize_input=False).T
    # A constant identity could not be batched over an explicit mesh axis, so this one depends on the factor.
    inverse = lax.linalg.triangular_solve(factor, identity + 0 * factor)
    pivots = jnp.diagonal(factor) * lengths
    upper = factor * lengths[None] / pivots[:, None]
    is_stable = jnp.all((abs(inverse) < _MAX_GROWTH) & (abs(upper) < _MAX_GROWTH))
    inverse = inverse * pivots[None] / lengths[:, None]
    return jnp.where(is_stable, upper, identity), jnp.where(is_stable, inverse, identity)
