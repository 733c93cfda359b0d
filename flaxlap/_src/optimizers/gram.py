"""Gram matrices, a tile at a time, so that a symmetric one takes little more than half the products."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches

# Arrays [row, sample, output, feature] that stand for a matrix with a line for each sample and output. The
# line is the sum over rows of the outer product of their features. An array may have size 1 for the output.
Factors = Sequence[jax.Array]
# A matrix whose columns come in several parts.
Matrix = Sequence[Factors]

# With n tiles a side, (n + 1) / 2n of the products remain. Small tiles make slow products, though.
_MOST_TILES = 8
_LEAST_CPU_TILE = 256
_LEAST_ACCELERATOR_TILE = 1024


class _Tiling(NamedTuple):
    """Cuts a matrix's samples into tiles of one size. The last tile overlaps the one before it."""

    samples: int
    outputs: int
    size: int

    @property
    def tiles(self) -> int:
        return math.ceil(self.samples / self.size)

    @property
    def lines(self) -> int:
        """How many lines of the matrix a tile has."""
        return self.size * self.outputs

    def take(self, matrix: Matrix, tile: jax.Array) -> Matrix:
        start = jnp.minimum(tile * self.size, self.samples - self.size)
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, self.size, axis=1), matrix)

    def without_overlap(self, x: jax.Array, axis: int) -> jax.Array:
        """Drops the lines along `axis` that the last tile repeats."""
        repeated = (self.tiles * self.size - self.samples) * self.outputs
        if repeated == 0:
            return x
        last_start = (self.tiles - 1) * self.lines
        before, _, after = jnp.split(x, [last_start, last_start + repeated], axis)
        return jnp.concatenate([before, after], axis)


def _tiling(matrix: Matrix, is_cut: bool) -> _Tiling:
    samples = matrix[0][0].shape[1]
    outputs = max(x.shape[2] for x in matrix[0])
    least = _LEAST_CPU_TILE if jax.default_backend() == "cpu" else _LEAST_ACCELERATOR_TILE
    count = min(_MOST_TILES, samples * outputs // least) if is_cut else 1
    return _Tiling(samples, outputs, math.ceil(samples / max(1, count)))


def _widened(matrix: Matrix, dtype: np.dtype) -> Matrix:
    """Gives real and complex factors the precision of the real `dtype`."""
    return jax.tree.map(lambda x: x.astype(np.result_type(dtype, x.dtype)), matrix)


def _against_one_row(left: Factors, right_row: Factors) -> jax.Array:
    """Returns the products of the lines that all of `left`'s rows make with those that one row makes."""
    products = []
    for x, y in zip(left, right_row, strict=True):
        # On a CPU, XLA makes a transposed copy unless both operands are matrices.
        product = jnp.inner(x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]).conj())
        products.append(product.reshape(*x.shape[:-1], *y.shape[:-1]))
    by_left_row = math.prod(products[1:], start=products[0]).real
    # A sum of slices joins the multiplication in one pass, which a reduction does not on a CPU.
    total = sum(by_left_row[1:], start=by_left_row[0])
    return total.reshape(total.shape[0] * total.shape[1], -1)


def _add_each(total: jax.Array, fn: Callable[[Any], jax.Array], xs: Any) -> jax.Array:
    """Adds fn(x) to `total` for each x along the leading axis of `xs`."""
    if len(jax.tree.leaves(xs)[0]) == 1:
        return total + fn(jax.tree.map(lambda x: x[0], xs))
    return lax.scan(lambda total, x: (total + fn(x), None), total, xs)[0]


def _against_row_at(left: Factors, left_row: jax.Array, right: Factors, right_row: jax.Array) -> jax.Array:
    left = [lax.dynamic_index_in_dim(x, left_row) for x in left]
    right = [lax.dynamic_index_in_dim(y, right_row, keepdims=False) for y in right]
    return _against_one_row(left, right)


def _add_product(total: jax.Array, left: Factors, right: Factors, most_rows: int) -> jax.Array:
    """Adds left right^T. Many rows in one product are faster, but each needs an array as large as `total`."""
    left_rows = len(left[0])
    right_rows = len(right[0])
    if left_rows <= most_rows:
        return _add_each(total, lambda right_row: _against_one_row(left, right_row), right)
    pairs = jnp.array(list(np.ndindex(left_rows, right_rows)), np.int32)
    return _add_each(total, lambda pair: _against_row_at(left, pair[0], right, pair[1]), pairs)


def _add_half_square(total: jax.Array, factors: Factors) -> jax.Array:
    """Adds an H for which H + H^T is the Gram matrix of `factors`. That takes each pair of rows once."""

    def of_pair(pair: jax.Array) -> jax.Array:
        product = _against_row_at(factors, pair[0], factors, pair[1])
        return jnp.where(pair[0] == pair[1], product / 2, product)

    pairs = np.transpose(np.tril_indices(len(factors[0])))
    return _add_each(total, of_pair, jnp.array(pairs, np.int32))


def _product(left: Matrix, right: Matrix, zeros: jax.Array, most_rows: int) -> jax.Array:
    total = zeros
    for left_part, right_part in zip(left, _widened(right, zeros.dtype), strict=True):
        if left_part[0].size:
            total = _add_product(total, left_part, right_part, most_rows)
    return total


def _square(matrix: Matrix, zeros: jax.Array) -> jax.Array:
    half = zeros
    for part in matrix:
        if part[0].size:
            half = _add_half_square(half, part)
    return half + half.T


def _joined(tiles: jax.Array, left: _Tiling, right: _Tiling) -> jax.Array:
    """Makes one matrix of an array [left tile, right tile, left line, right line]."""
    whole = tiles.swapaxes(1, 2).reshape(left.tiles * left.lines, right.tiles * right.lines)
    return right.without_overlap(left.without_overlap(whole, 0), 1)


def symmetric(matrix: Matrix, dtype: np.dtype, may_cut: bool) -> jax.Array:
    """Returns the product of `matrix` with its transpose, computed in the real `dtype`.

    `may_cut` is False where the compiler has spread the samples over devices, which a tile would not use.
    """
    tiling = _tiling(matrix, may_cut)
    zeros = batches.localizer(matrix)(jnp.zeros((tiling.lines, tiling.lines), dtype))
    if tiling.tiles == 1:
        return _square(_widened(matrix, dtype), zeros)
    numbers = jnp.arange(tiling.tiles, dtype=np.int32)

    def strip(left_number: jax.Array) -> jax.Array:
        left = _widened(tiling.take(matrix, left_number), dtype)

        def tile(right_number: jax.Array) -> jax.Array:
            def below_diagonal() -> jax.Array:
                return _product(left, tiling.take(matrix, right_number), zeros, tiling.tiles**2)

            branches = [below_diagonal, lambda: _square(left, zeros), lambda: zeros]
            return lax.switch(1 + jnp.sign(right_number - left_number), branches)

        return lax.map(tile, numbers)

    lower = _joined(lax.map(strip, numbers), tiling, tiling)
    return jnp.where(jnp.tri(len(lower), dtype=bool), lower, lower.T)


def between(left: Matrix, right: Matrix, dtype: np.dtype, may_cut: bool) -> jax.Array:
    """Returns the product of `left` with the transpose of `right`.

    The other arguments are as for `symmetric`.
    """
    # Tiles save no products here, but they spare a copy of both whole matrices in a wider dtype.
    is_cut = may_cut and np.finfo(left[0][0].dtype).dtype != dtype
    left_tiling = _tiling(left, is_cut)
    right_tiling = _tiling(right, is_cut)
    zeros = batches.localizer((left, right))(jnp.zeros((left_tiling.lines, right_tiling.lines), dtype))
    most_rows = left_tiling.tiles * right_tiling.tiles
    if most_rows == 1:
        return _product(_widened(left, dtype), right, zeros, most_rows)

    def strip(left_number: jax.Array) -> jax.Array:
        left_tile = _widened(left_tiling.take(left, left_number), dtype)

        def tile(right_number: jax.Array) -> jax.Array:
            return _product(left_tile, right_tiling.take(right, right_number), zeros, most_rows)

        return lax.map(tile, jnp.arange(right_tiling.tiles, dtype=np.int32))

    tiles = lax.map(strip, jnp.arange(left_tiling.tiles, dtype=np.int32))
    return _joined(tiles, left_tiling, right_tiling)
