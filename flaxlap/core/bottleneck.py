"""Restarts the pass where everything flows through a vector with fewer entries than directions.

With h the vector and J its Jacobian, the rest of the function is differentiated by h under the
metric G = J^T W J. G is never factored, because factors have no derivative once rank is lost.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap import _compat
from flaxlap.core import support
from flaxlap.core.context import Context
from flaxlap.core.jacobian import Jacobian
from flaxlap.core.jet import JetArray
from flaxlap.core.metric import HIGHEST, Dense
from flaxlap.core.term import Term, masked

# Carrying G costs about as much as the products themselves, so a restart must halve the width.
_MIN_NARROWING = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Restart:
    seed: JetArray
    context: Context
    before: Term  # J, of shape [K, entries]

    def finish(self, jet: JetArray) -> JetArray:
        """The chain rule, back to the inputs before the restart."""
        inner = jet.jacobian.dense(self.context.metric.size, jet.dtype)
        data = jnp.tensordot(self.before.data, inner, 1, precision=HIGHEST).astype(jet.dtype)
        term = Term(data, self.before.index.reshape(-1, *[1] * jet.ndim))
        return JetArray(jet.value, (Jacobian.of(jet.shape, [term]), jet.laplacian))


def _products(equations: Sequence[_compat.Equation]) -> int:
    """How many matrix products lie ahead; those in a loop count as several."""
    return sum(
        (eqn.primitive.name in ("dot_general", "conv_general_dilated"))
        + (2 if eqn.primitive.name in ("scan", "while") else 1)
        * sum(_products(sub.jaxpr.eqns) for sub in _compat.sub_jaxprs(eqn))
        for eqn in equations
    )


def _communicates(equations: Sequence[_compat.Equation]) -> bool:
    """After a restart, slots mean something else on each device or sample, so they cannot be exchanged."""

    def names_an_axis(eqn: _compat.Equation) -> bool:
        named = any(not isinstance(axis, (int, np.integer)) for axis in eqn.params.get("axes", ()))
        return (named and eqn.primitive.name != "pvary") or "axis_name" in eqn.params

    return any(
        names_an_axis(eqn) or any(_communicates(sub.jaxpr.eqns) for sub in _compat.sub_jaxprs(eqn))
        for eqn in equations
    )


def _is_mixed(jet: JetArray) -> bool:
    """Whether a matrix product made the vector. Then a NaN in J is in all of it, so G spreads none."""
    return getattr(jet.recipe, "mixes_last_axis", False) and jet.shape[-1] == jet.value.size


def find(jet: JetArray, ahead: Sequence[_compat.Equation], context: Context) -> Restart | None:
    """The restart at `jet`, the only jet that `ahead` reads, if it saves work."""
    size = jet.value.size
    if not 0 < _MIN_NARROWING * size <= context.metric.size or not _is_mixed(jet):
        return None
    if jet.dtype not in (np.float32, np.float64) or _products(ahead) < 2 or not jet.jacobian.terms:
        return None
    if len(jet.jacobian.cover(range(jet.ndim))) < _MIN_NARROWING * size or _communicates(ahead):
        return None
    term = jet.jacobian.reshape((size,)).single([0])
    # An entry that has no finite derivative takes its NaN along in the seed, where it can still be dropped.
    sound = jnp.isfinite(term.data).any(0, keepdims=True)
    term = term.with_data(masked(term.expanded((size,)), sound))
    assert support.is_uniform(term.index)
    lowered = context.metric.lower(term, term.index)
    gram = jax.lax.dot_general(term.data, lowered, (((0,), (0,)), ((), ())), precision=HIGHEST)
    slopes = jnp.broadcast_to(jnp.where(sound, 1, jnp.nan), (1, size)).astype(jet.dtype).reshape(jet.shape)
    seed = JetArray(jet.value, (Jacobian.identity(jet.shape, jet.dtype, 0).scale(slopes), jet.laplacian))
    return Restart(seed, context.replace(metric=Dense(size, gram)), term)
