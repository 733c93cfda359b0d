"""Starts the derivatives anew at a vector h that has fewer entries than there are directions.

Write h's Jacobian as J = Q R, for any invertible R. What follows is then differentiated along the rows of R,
under the metric G = Q^T W Q. With R = I, cancellation would happen in G and square the condition number. So R
makes the columns of Q orthogonal. It is held constant, because factors have no derivative once rank is lost.

A small column of J may be a feature in a small unit, on which the result depends strongly, or a feature that
hardly changes, whose weights still need their gradient. Either would drown in the rounding errors of a large
column. So R sorts the columns, and rotates only those of like size into each other. Its last factor, an
elimination, subtracts larger columns from smaller ones in the ratio of their sizes.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, is_jet
from flaxlap._src.algebra.metric import HIGHEST, Dense, Diagonal, Metric
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.kernels import factors

# An elimination that would magnify rounding errors more than this is left out.
_MAX_GROWTH = 16
# The largest entry in a row of J is taken to be at most this many times the typical one.
_MAX_SPREAD = 64
# Columns are rotated into each other only if their sizes differ by less than this factor.
_LIKE_SIZE = 16
# Couplings of this many epsilons are the rounding errors of G itself.
_ROUNDING = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Restarted:
    """The metric after a restart, and the way back from it."""

    metric: Metric
    before: Term | None = None  # Q, of shape [K, entries]; None if there was no restart after all

    def finish(self, x: Operand) -> Operand:
        """The chain rule, back to the inputs before the restart."""
        if self.before is None or not is_jet(x):
            return x
        inner = x.jacobian.dense(self.metric.size, x.dtype)
        wide = jnp.promote_types(self.before.data.dtype, x.dtype)
        data = jnp.tensordot(self.before.data.astype(wide), inner.astype(wide), 1, precision=HIGHEST)
        term = Term(data.astype(x.dtype), self.before.index.reshape(-1, *[1] * x.ndim))
        return JetArray.of(x.value, Jacobian.of(x.shape, [term]), x.laplacian)


def limit(metric: Metric | None) -> float:
    """The most entries of a vector at which a restart may pay."""
    return 0 if metric is None else metric.size / _narrowing(metric)


def _narrowing(metric: Metric) -> float:
    return tuning.NARROWING if isinstance(metric, Diagonal) else tuning.NARROWING_OF_FULL_METRIC


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=HIGHEST)


def _largest(sizes: jax.Array, axis: int) -> jax.Array:
    """The largest of each row or column, or 1 where that is no number to divide by."""
    largest = jnp.max(sizes, axis, keepdims=True)
    return jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)


def _typical_sizes(sizes: jax.Array) -> jax.Array:
    """The geometric mean of each row, in which zeros and negligible entries have little say."""
    largest = _largest(sizes, 1)
    counts = sizes > 0
    logarithms = jnp.where(counts, jnp.log(jnp.where(counts, sizes / largest, 1)), 0)
    mean = logarithms.sum(1, keepdims=True) / jnp.maximum(counts.sum(1, keepdims=True, dtype=sizes.dtype), 1)
    return largest * jnp.maximum(jnp.exp(mean), 1 / _MAX_SPREAD)


def _column_sizes(jacobian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The size of each column of J, with each row divided by its own size. Returns those of the rows too."""
    sizes = abs(jacobian)
    # If one input has far larger derivatives than the others, the largest entries are all its own, and some
    # of them are small by chance. So they serve only to bring the rows to one size.
    row_sizes = _typical_sizes(sizes / _largest(sizes, 0))
    return jnp.max(sizes / row_sizes, 0), row_sizes


def _row_weights(row_sizes: jax.Array, index: Index, metric: Metric) -> jax.Array:
    """The weights of the rows under which Q is to be orthogonal. For a positive diagonal W, G is diagonal."""
    if not isinstance(metric, Diagonal):
        return 1 / row_sizes
    _, diagonal = metric.slot_weights(index, row_sizes.dtype)
    if diagonal is None:
        return jnp.ones_like(row_sizes)
    weights = jnp.sqrt(abs(lax.stop_gradient(diagonal)))
    return weights / _largest(weights * row_sizes, 0)


def _sorting_matrix(sizes: jax.Array) -> jax.Array:
    """The permutation P for which sizes @ P descends. JAX could not batch a sort over every mesh."""
    places = np.arange(len(sizes), dtype=np.int32)
    is_tie_ahead = (sizes[None] == sizes[:, None]) & (places[None] < places[:, None])
    ranks = jnp.sum((sizes[None] > sizes[:, None]) | is_tie_ahead, 1, dtype=jnp.int32)
    return (ranks[:, None] == places[None]).astype(sizes.dtype)


def _rotation(balanced: jax.Array, sizes: jax.Array, kernels: str) -> jax.Array:
    """An orthogonal matrix that mixes only columns of like size, by one step of subspace iteration.

    `balanced` is J with its columns divided by their `sizes`, which descend. Among columns of like size, the
    first ones of the result hold the largest directions.
    """
    count = len(sizes)
    classes = jnp.floor((jnp.log(_largest(sizes, 0)) - jnp.log(sizes)) / math.log(_LIKE_SIZE))
    is_alike = classes[:, None] == classes[None]
    start = jnp.asarray(np.random.default_rng(0).normal(size=(count, count)), sizes.dtype)
    iterate = _dot(masked(start.T, is_alike), masked(_dot(balanced.T, balanced), is_alike))
    ((rows,),) = factors.orthonormal(kernels, matrix=iterate[None])
    return jnp.where(jnp.isfinite(rows).all(), rows.T, jnp.eye(count, dtype=rows.dtype))


def _elimination(gram: jax.Array, kernels: str) -> tuple[jax.Array, jax.Array]:
    """Returns U and its inverse, for gram = U^T diagonal U. They are identities if U is ill conditioned."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    lengths = jnp.sqrt(jnp.diagonal(gram))
    (factor,), (inverse,) = factors.cholesky(kernels, matrix=(gram / jnp.outer(lengths, lengths))[None])
    pivots = jnp.diagonal(factor) * lengths
    upper = factor * lengths[None] / pivots[:, None]
    is_stable = jnp.all((abs(inverse) < _MAX_GROWTH) & (abs(upper) < _MAX_GROWTH))
    inverse = inverse * pivots[None] / lengths[:, None]
    return jnp.where(is_stable, upper, identity), jnp.where(is_stable, inverse, identity)


def _without_rounding(gram: jax.Array) -> jax.Array:
    """Makes G diagonal if it is so but for rounding, as kernels skip zeros. Its derivatives are kept."""
    fixed = lax.stop_gradient(gram)
    couplings = masked(fixed, ~np.eye(len(gram), dtype=bool))
    lengths = jnp.sqrt(abs(jnp.diagonal(fixed)))
    is_rounding = abs(couplings) <= _ROUNDING * float(jnp.finfo(gram.dtype).eps) * jnp.outer(lengths, lengths)
    return gram - masked(couplings, is_rounding.all())


def _factorise(jacobian: Term, metric: Metric, kernels: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns Q, R and G for a Jacobian of shape [K, entries]."""
    with jax.debug_nans(False), jax.debug_infs(False):
        fixed = lax.stop_gradient(jacobian.data)
        sizes, row_sizes = _column_sizes(fixed)
        weights = _row_weights(row_sizes, jacobian.index, metric)
        order = _sorting_matrix(sizes)
        # A column of zeros mixes with no other, so any unit in the range of the others will do.
        units = jnp.where(sizes > 0, sizes, _largest(sizes, 0))[None]
        balanced = jacobian.data / units
        in_order = _dot(weights * lax.stop_gradient(balanced), order)
        rotation = _dot(order, _rotation(in_order, _dot(sizes, order), kernels))
        rotated = _dot(balanced, rotation)
        weighted = weights * lax.stop_gradient(rotated)
        upper, inverse = _elimination(_dot(weighted.T, weighted), kernels)
    gram = _dot(rotated.T, metric.lower(jacobian.with_data(rotated), jacobian.index))
    gram = _without_rounding(_dot(inverse.T, _dot(gram, inverse)))
    return _dot(rotated, inverse), _dot(upper, rotation.T) * units, gram


def _is_worthwhile(x: JetArray, metric: Metric) -> bool:
    if not x.jacobian.terms:
        return False
    return len(x.jacobian.cover(range(x.ndim))) >= x.size * _narrowing(metric)


def begin(x: Operand, metric: Metric, kernels: str) -> tuple[Operand, Restarted]:
    """Restarts at `x`, and returns its new jet. A Jacobian that is narrow already stays as it is."""
    if not is_jet(x) or not _is_worthwhile(x, metric):
        return x, Restarted(metric)
    term = x.jacobian.reshape((x.size,)).single([0])
    data = term.expanded((x.size,))
    # An entry that has no finite derivative takes its NaN along in the new jet, where it can be dropped.
    is_finite = jnp.isfinite(data).any(0, keepdims=True)
    nans = jnp.where(is_finite, 1, lax.stop_gradient(data[:1]))
    q, r, gram = _factorise(term.with_data(masked(data, is_finite)), metric, kernels)

    index = np.arange(x.size).reshape(-1, *[1] * x.ndim)
    jacobian = Jacobian.of(x.shape, [Term((r * nans).reshape(x.size, *x.shape), index)])
    return JetArray.of(x.value, jacobian, x.laplacian), Restarted(Dense(x.size, gram), term.with_data(q))
