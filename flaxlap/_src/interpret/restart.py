"""Starts the derivatives anew at a vector h that has fewer entries than there are directions.

Write h's Jacobian as J = Q R, for any invertible R. What follows is then differentiated along the rows of R,
under the metric G = Q^T W Q. With R = I, cancellation would happen in G and square the condition number. So R
makes the columns of Q orthogonal. It is held constant, because factors have no derivative once rank is lost.
A rotation would mix features of unlike units, so R first brings the columns of J to one size.
"""

import dataclasses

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


def _equilibrated(jacobian: jax.Array, index: Index, metric: Metric) -> tuple[jax.Array, jax.Array]:
    """The unit of each column of J, and the weight under which each row is to be orthogonal."""
    sizes = abs(jacobian)
    units = _largest(sizes, 0)
    # If one input has far larger derivatives than the others, these units rest on its entries alone, some of
    # which are small by chance. So they are taken again from rows of one size.
    row_sizes = _typical_sizes(sizes / units)
    units = _largest(sizes / row_sizes, 0)
    if not isinstance(metric, Diagonal):
        return units, 1 / row_sizes
    _, diagonal = metric.slot_weights(index, jacobian.dtype)
    if diagonal is None:
        return units, jnp.ones_like(row_sizes)
    weights = jnp.sqrt(abs(lax.stop_gradient(diagonal)))
    return units, weights / _largest(weights * row_sizes, 0)


def _rotation(jacobian: jax.Array, kernels: str) -> jax.Array:
    """Orthogonal columns, the first of which hold the largest directions: one step of subspace iteration."""
    size = jacobian.shape[1]
    start = jnp.asarray(np.random.default_rng(0).normal(size=(size, size)), jacobian.dtype)
    rotation = factors.orthonormal(kernels, matrix=_dot(start.T, _dot(jacobian.T, jacobian))[None])[0][0].T
    return jnp.where(jnp.isfinite(rotation).all(), rotation, jnp.eye(size, dtype=rotation.dtype))


def _elimination(gram: jax.Array, kernels: str) -> tuple[jax.Array, jax.Array]:
    """U and its inverse, for gram = U^T diagonal U. Identities if that is ill conditioned."""
    eye, lengths = jnp.eye(len(gram), dtype=gram.dtype), jnp.sqrt(jnp.diagonal(gram))
    (factor,), (inverse,) = factors.cholesky(kernels, matrix=(gram / jnp.outer(lengths, lengths))[None])
    stable, pivots = jnp.all(abs(inverse) < _MAX_GROWTH), jnp.diagonal(factor) * lengths
    upper = factor * lengths[None] / pivots[:, None]
    return jnp.where(stable, upper, eye), jnp.where(stable, inverse * pivots[None] / lengths[:, None], eye)


def _without_rounding(gram: jax.Array) -> jax.Array:
    """A kernel skips a metric's exact zeros. They keep their derivatives."""
    fixed = lax.stop_gradient(gram)
    couplings, lengths = masked(fixed, ~np.eye(len(gram), dtype=bool)), jnp.sqrt(abs(jnp.diagonal(fixed)))
    small = abs(couplings) <= _ROUNDING * float(jnp.finfo(gram.dtype).eps) * jnp.outer(lengths, lengths)
    return gram - masked(couplings, small.all())


def begin(x: Operand, metric: Metric, kernels: str) -> tuple[Operand, Restarted]:
    """Restarts at `x`, and returns its new jet. A Jacobian that is narrow already stays as it is."""
    if (
        not is_jet(x)
        or not x.jacobian.terms
        or len(x.jacobian.cover(range(x.ndim))) < x.size * _narrowing(metric)
    ):
        return x, Restarted(metric)
    term = x.jacobian.reshape((x.size,)).single([0])
    # An entry that has no finite derivative takes its NaN along in the seed, where it can still be dropped.
    data = term.expanded((x.size,))
    finite = jnp.isfinite(data).any(0, keepdims=True)
    slopes, data = jnp.where(finite, 1, lax.stop_gradient(data[:1])), masked(data, finite)
    with jax.debug_nans(False), jax.debug_infs(False):
        units, weights = _equilibrated(lax.stop_gradient(data), term.index, metric)
        data = data / units
        rotation = _rotation(weights * lax.stop_gradient(data), kernels)
        rotated = _dot(data, rotation)
        weighted = weights * lax.stop_gradient(rotated)
        upper, inverse = _elimination(_dot(weighted.T, weighted), kernels)
    gram = _dot(rotated.T, metric.lower(term.with_data(rotated), term.index))
    gram = _without_rounding(_dot(inverse.T, _dot(gram, inverse)))
    rows = (_dot(upper, rotation.T) * units * slopes).reshape(x.size, *x.shape)
    seed = Jacobian.of(x.shape, [Term(rows, np.arange(x.size).reshape(-1, *[1] * x.ndim))])
    return JetArray.of(x.value, seed, x.laplacian), Restarted(
        Dense(x.size, gram), term.with_data(_dot(rotated, inverse))
    )
