"""Inverses of matrices, whole or as two factors, from which a determinant's derivatives follow accurately.

Near a node of det A, the derivatives need tr M and tr(M M) for M = A^-1 J. Both are large, and a kinetic
energy is the small difference of (tr M)^2 and tr(M M). Rounding spoils that difference unless the large part
of M lies in few entries. For A^-1 J it does so only if the particles are the columns of A, and for J A^-1
only if they are the rows; the wrong side is some fifty times less accurate. With A = L U, the similar matrix
L^-1 J U^-1 has the large part in its last column, whichever side the particles are on, provided that the
small pivot comes last.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.metric import HIGHEST

Factors = tuple[jax.Array, jax.Array]

# Rows whose sizes differ by no more than this factor are taken to have one unit. So does square.inc.h.
_LIKE_SIZE = 16


def _sizes(x: jax.Array) -> jax.Array:
    """Returns each entry's 1-norm, by which LAPACK chooses pivots too."""
    return jnp.abs(x.real) + jnp.abs(x.imag) if jnp.iscomplexobj(x) else jnp.abs(x)


def _scales(matrix: jax.Array, axis: int) -> jax.Array:
    """Returns the powers of two that bring the largest entry along `axis` nearest to 1."""
    sizes = _sizes(lax.stop_gradient(matrix))
    limits = jnp.finfo(sizes.dtype)
    largest = jnp.clip(jnp.max(sizes, axis, keepdims=True), limits.tiny, 1 / limits.tiny)
    return 1 / lax.reduce_precision(largest, exponent_bits=limits.nexp, mantissa_bits=0)


def _column_numbers(matrix: jax.Array) -> jax.Array:
    shape = (1,) * (matrix.ndim - 1) + matrix.shape[-1:]
    return lax.broadcasted_iota(jnp.int32, shape, matrix.ndim - 1)


def _weakest_column(matrix: jax.Array) -> jax.Array:
    """Returns the number of the column that gets the smallest pivot in an elimination with row pivoting."""
    packed = lax.linalg.lu(lax.stop_gradient(matrix))[0]
    columns = _column_numbers(matrix)
    pivots = jnp.max(jnp.where(columns == columns.mT, _sizes(packed), 0), -2)
    return lax.argmin(pivots, pivots.ndim - 1, jnp.int32)


def _swap_with_last_column(matrix: jax.Array, column: jax.Array) -> jax.Array:
    columns = _column_numbers(matrix)
    is_chosen = columns == column[..., None, None]
    chosen = jnp.sum(jnp.where(is_chosen, matrix, 0), -1, keepdims=True)
    others = jnp.where(is_chosen, matrix[..., -1:], matrix)
    return jnp.where(columns == matrix.shape[-1] - 1, chosen, others)


@jax.custom_jvp
def _inverse_factors(matrix: jax.Array) -> Factors:
    """Returns U^-1 and L^-1 P, for P A = L U."""
    packed, _, order = lax.linalg.lu(matrix)
    permutation = (order[..., None] == _column_numbers(matrix)).astype(matrix.dtype)
    # A constant identity could not be batched over an explicit mesh axis, so this one depends on the matrix.
    identity = (order[..., None] == order[..., None, :]).astype(matrix.dtype)
    right = lax.linalg.triangular_solve(packed, identity, left_side=True, lower=False)
    left = lax.linalg.triangular_solve(packed, permutation, left_side=True, lower=True, unit_diagonal=True)
    return right, left


@_inverse_factors.defjvp
def _inverse_factors_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Factors, Factors]:
    """Only the factors' product matters, so the left one stays fixed and the right one takes all change."""
    right, left = _inverse_factors(*primals)
    product = functools.partial(jnp.matmul, precision=HIGHEST)
    change = -product(right, product(left, product(tangents[0], right)))
    return (right, left), (change, jnp.zeros_like(left))


class _Equilibrated(NamedTuple):
    """A matrix whose columns and rows are scaled by powers of two, so that units do not choose its pivots."""

    matrix: jax.Array
    column_scales: jax.Array  # [..., N, 1], as they apply to the inverse
    row_scales: jax.Array  # [..., 1, N], likewise
    log_scale: jax.Array  # The scaling has added this to log |det|.


def _spread(scales: jax.Array) -> jax.Array:
    return jnp.max(scales, (-2, -1), keepdims=True) / jnp.min(scales, (-2, -1), keepdims=True)


def _equilibrate(matrix: jax.Array) -> _Equilibrated:
    # If the rows have unlike units they go first. The columns' scales would otherwise rest on the largest
    # row alone, some of whose entries are small by chance.
    early_scales = _scales(matrix, -1)
    rows_go_first = _spread(early_scales) > jnp.maximum(_spread(_scales(matrix, -2)), _LIKE_SIZE)
    early_scales = jnp.where(rows_go_first, early_scales, 1)
    scaled = matrix * early_scales.astype(matrix.dtype)

    column_scales = _scales(scaled, -2)
    scaled = scaled * column_scales.astype(matrix.dtype)
    late_scales = _scales(scaled, -1)
    scaled = scaled * late_scales.astype(matrix.dtype)
    row_scales = early_scales * late_scales
    log_scale = jnp.sum(jnp.log(column_scales.mT) + jnp.log(row_scales), (-2, -1))
    return _Equilibrated(
        scaled, column_scales.mT.astype(matrix.dtype), row_scales.mT.astype(matrix.dtype), log_scale
    )


def whole_inverse(matrix: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the inverse, the sign and log |det|."""
    scaled = _equilibrate(matrix)
    # `jnp.linalg.inv` cannot be batched over an explicit mesh axis, because its identity is not.
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    inverse = jnp.linalg.solve(scaled.matrix, identity + 0 * lax.stop_gradient(matrix))
    sign, logarithm = jnp.linalg.slogdet(scaled.matrix)
    return inverse * scaled.column_scales * scaled.row_scales, sign, logarithm - scaled.log_scale


def split_inverse(matrix: jax.Array) -> tuple[jax.Array, ...]:
    """Returns `right` and `left`, whose product is the inverse, and then the sign and log |det|."""
    scaled = _equilibrate(matrix)
    # Row pivoting puts a small pivot last if two rows nearly agree, but not if two columns do.
    weakest = _weakest_column(scaled.matrix)
    swapped = _swap_with_last_column(scaled.matrix, weakest)

    right, left = _inverse_factors(swapped)
    right = _swap_with_last_column(right.mT, weakest).mT
    sign, logarithm = jnp.linalg.slogdet(swapped)
    sign = jnp.where(weakest == matrix.shape[-1] - 1, sign, -sign)
    return right * scaled.column_scales, left * scaled.row_scales, sign, logarithm - scaled.log_scale
