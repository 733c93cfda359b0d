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
from flaxlap._src.kernels.dense import product
from flaxlap._src.kernels.factors.restarts import largest

# Couplings of this many epsilons are the rounding errors of G itself.
_ROUNDING = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Restarted:
    """The metric after a restart, and the way back from it.

    Q is the product of `rotated`, of shape [K, entries], and `elimination`. Both are None if there was no
    restart after all.
    """

    metric: Metric
    rotated: Term | None = None
    elimination: jax.Array | None = None

    def finish(self, x: Operand) -> Operand:
        """Applies the chain rule, back to the inputs before the restart."""
        if self.rotated is None or self.elimination is None or not is_jet(x):
            return x
        wide = jnp.promote_types(self.elimination.dtype, x.dtype)
        inner = x.jacobian.dense(self.metric.size, x.dtype).astype(wide)
        # Most results are small, so that Q is not worth forming.
        inner = jnp.tensordot(self.elimination.astype(wide), inner, 1, precision=HIGHEST)
        data = jnp.tensordot(self.rotated.data.astype(wide), inner, 1, precision=HIGHEST)
        term = Term(data.astype(x.dtype), self.rotated.index.reshape(-1, *[1] * x.ndim))
        return JetArray.of(x.value, Jacobian.of(x.shape, [term]), x.laplacian)


def limit(metric: Metric | None) -> float:
    """Returns the most entries of a vector at which a restart may pay."""
    return 0 if metric is None else metric.size / _narrowing(metric)


def _narrowing(metric: Metric) -> float:
    return tuning.NARROWING if isinstance(metric, Diagonal) else tuning.NARROWING_OF_FULL_METRIC


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=HIGHEST)


def _times(rows: jax.Array, matrix: jax.Array, kernels: str) -> jax.Array:
    """Multiplies by the kernel, which for the Gram matrix of a tall J is twice as fast as XLA on a CPU."""
    return product(kernels, rows=rows, kernel=matrix)[0]


def _row_weights(row_sizes: jax.Array, index: Index, metric: Metric) -> jax.Array:
    """Returns the weights of the rows under which Q is to be orthogonal.

    For a positive diagonal W, G is diagonal.
    """
    if not isinstance(metric, Diagonal):
        return 1 / row_sizes
    _, diagonal = metric.slot_weights(index, row_sizes.dtype)
    if diagonal is None:
        return jnp.ones_like(row_sizes)
    weights = jnp.sqrt(abs(lax.stop_gradient(diagonal)))
    return weights / largest(weights * row_sizes, 0)


def _without_rounding(gram: jax.Array) -> jax.Array:
    """Makes G diagonal if it is so but for rounding, as kernels skip zeros. Its derivatives are kept."""
    fixed = lax.stop_gradient(gram)
    couplings = masked(fixed, ~np.eye(len(gram), dtype=bool))
    lengths = jnp.sqrt(abs(jnp.diagonal(fixed)))
    is_rounding = abs(couplings) <= _ROUNDING * float(jnp.finfo(gram.dtype).eps) * jnp.outer(lengths, lengths)
    return gram - masked(couplings, is_rounding.all())


def _factorise(jacobian: Term, metric: Metric, kernels: str) -> tuple[jax.Array, Restarted]:
    """Returns R for a Jacobian of shape [K, entries], and what follows from Q."""
    count = jacobian.data.shape[1]
    with jax.debug_nans(False), jax.debug_infs(False):
        sizes, row_sizes = factors.column_sizes(kernels, jacobian=lax.stop_gradient(jacobian.data))
        weights = _row_weights(row_sizes[:, None], jacobian.index, metric)

        def weighted_gram(columns: jax.Array) -> jax.Array:
            weighted = weights * lax.stop_gradient(columns)
            return _times(weighted.T, weighted, kernels)

        # A column of zeros mixes with no other, so any unit in the range of the others will do.
        units = jnp.where(sizes > 0, sizes, largest(sizes, 0))[None]
        balanced = jacobian.data / units
        start = jnp.asarray(np.random.default_rng(0).normal(size=(count, count)).T, sizes.dtype)
        (rotation,) = factors.rotation(kernels, gram=weighted_gram(balanced), sizes=sizes, start=start)
        rotated = jacobian.with_data(_dot(balanced, rotation))
        upper, inverse = factors.elimination(kernels, gram=weighted_gram(rotated.data))
    gram = _times(rotated.data.T, metric.lower(rotated, jacobian.index), kernels)
    gram = _without_rounding(_dot(inverse.T, _dot(gram, inverse)))
    return _dot(upper, rotation.T) * units, Restarted(Dense(count, gram), rotated, inverse)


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
    r, restarted = _factorise(term.with_data(masked(data, is_finite)), metric, kernels)

    index = np.arange(x.size).reshape(-1, *[1] * x.ndim)
    jacobian = Jacobian.of(x.shape, [Term((r * nans).reshape(x.size, *x.shape), index)])
    return JetArray.of(x.value, jacobian, x.laplacian), restarted
