"""Gram matrices, a tile at a time, so that a symmetric one takes little more than half the products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches

# Arrays [row, sample, output, feature] that stand for a matrix with a line for each sample and output. The
# line is the sum over rows of the outer product of their features. An array may have size 1 for the output.
Factors = Sequence[jax.Array]

# With n tiles a side, (n + 1) / 2n of the products remain. Small tiles make slow products, though.
_MOST_TILES = 8
_LEAST_CPU_TILE, _LEAST_ACCELERATOR_TILE = 256, 2048


class _Tiling(NamedTuple):
    """Cuts the samples into tiles of one size. The last tile overlaps the one before it."""

    samples: int
    tiles: int

    @property
    def size(self) -> int:
        return math.ceil(self.samples / self.tiles)

    def start(self, tile: jax.Array) -> jax.Array:
        return jnp.minimum(tile * self.size, self.samples - self.size)

    def is_new(self, tile: jax.Array) -> jax.Array:
        """Which of a tile's samples no earlier tile has."""
        return self.start(tile) + jnp.arange(self.size, dtype=tile.dtype) >= tile * self.size

    def take(self, x: jax.Array, row: jax.Array, tile: jax.Array, dtype: np.dtype) -> jax.Array:
        """One row's tile [sample, output, feature], in the precision of the real `dtype`."""
        zero = jnp.zeros_like(row)
        piece = lax.dynamic_slice(x, (row, self.start(tile), zero, zero), (1, self.size, *x.shape[2:]))[0]
        return piece.astype(np.result_type(dtype, x.dtype))


def _lines(factors: Factors) -> tuple[int, int]:
    """The numbers of samples and of outputs."""
    return factors[0].shape[1], max(x.shape[2] for x in factors)


def _tiling(factors: Factors, is_cut: bool) -> _Tiling:
    samples, outputs = _lines(factors)
    least = _LEAST_CPU_TILE if jax.default_backend() == "cpu" else _LEAST_ACCELERATOR_TILE
    count = min(_MOST_TILES, samples, samples * outputs // least) if is_cut else 1
    return _Tiling(samples, max(1, count))


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    """x y^H over the features. On a CPU, XLA makes a transposed copy unless both operands are matrices."""
    product = jnp.inner(x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]).conj())
    return product.reshape(*x.shape[:2], *y.shape[:2])


def _add_products(total: jax.Array, left: Factors, right: Factors | None, may_cut: bool) -> jax.Array:
    """Adds left right^T to `total`. With no `right` it adds an H for which H + H^T is left left^T."""
    symmetric = right is None
    right = left if right is None else right
    # Tiles also spare a copy of a whole factor in a wider dtype.
    is_cut = may_cut and (symmetric or np.finfo(left[0].dtype).dtype != total.dtype)
    left_tiling, right_tiling = _tiling(left, is_cut), _tiling(right, is_cut)
    pairs = []
    for left_place in np.ndindex(len(left[0]), left_tiling.tiles):
        for right_place in np.ndindex(len(right[0]), right_tiling.tiles):
            if left_place >= right_place or not symmetric:
                pairs.append((*left_place, *right_place))

    def add(total: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
        left_row, left_tile, right_row, right_tile = pair
        products = []
        for x, y in zip(left, right):
            x = left_tiling.take(x, left_row, left_tile, total.dtype)
            y = right_tiling.take(y, right_row, right_tile, total.dtype)
            products.append(_product(x, y))
        block = math.prod(products[1:], start=products[0]).real
        if symmetric:  # A tile on the diagonal is its own mirror image, so it will be counted twice.
            block = jnp.where((left_row == right_row) & (left_tile == right_tile), block / 2, block)
        is_new = left_tiling.is_new(left_tile)[:, None, None, None] & right_tiling.is_new(right_tile)[:, None]
        zero = jnp.zeros_like(left_row)
        corner = left_tiling.start(left_tile), zero, right_tiling.start(right_tile), zero
        updated = lax.dynamic_slice(total, corner, block.shape) + jnp.where(is_new, block, 0)
        return lax.dynamic_update_slice(total, updated, corner), None

    total = batches.localizer((left, right))(total)
    if len(pairs) == 1:
        return add(total, jnp.zeros(4, np.int32))[0]
    return lax.scan(add, total, jnp.array(pairs, np.int32))[0]


def symmetric(parts: Sequence[Factors], dtype: np.dtype, may_cut: bool) -> jax.Array:
    """The sum of A A^T over the matrices A that `parts` stand for, computed in the real `dtype`.

    `may_cut` is False where the compiler has spread the samples over devices, which a tile would not use.
    """
    lines = _lines(parts[0])
    half = jnp.zeros(lines + lines, dtype)
    for factors in parts:
        if factors[0].size:
            half = _add_products(half, factors, None, may_cut)
    half = half.reshape(math.prod(lines), -1)
    return half + half.T


def between(left: Sequence[Factors], right: Sequence[Factors], dtype: np.dtype, may_cut: bool) -> jax.Array:
    """The sum of A B^T over the pairs of matrices from `left` and `right`. The rest is as for `symmetric`."""
    lines = _lines(left[0])
    total = jnp.zeros(lines + _lines(right[0]), dtype)
    for own, other in zip(left, right, strict=True):
        if own[0].size:
            total = _add_products(total, own, other, may_cut)
    return total.reshape(math.prod(lines), -1)
