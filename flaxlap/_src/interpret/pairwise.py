"""The product of two arrays whose rows each have directions of their own, such as queries and keys.

The product rule would take three matrix products: each Jacobian with the other value, and the two Jacobians
with each other. The Jacobians are narrow, so one product of the stacked rows [value, J, L] costs less. It
holds all three as blocks, and those for the Laplacian too.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.einsum import Einsum, Labels
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, Operand, add, is_jet
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.contraction import place


def _term_of_own_rows(x: JetArray, labels: Labels, other_labels: Labels, out: Labels) -> Term | None:
    """Returns the one term of `x`, if it is narrow and its directions change along rows that only `x` has."""
    term = x.jacobian.full_term
    if term is None or term.width > tuning.MAX_PAIRED_SLOTS:
        return None
    varying = {labels[axis] for axis in support.varying_axes(term.index)}
    if not varying.issubset(out) or varying.issubset(other_labels):
        return None
    return term


def _stacked_rows(x: JetArray, term: Term) -> jax.Array:
    rows = [x.value[None], term.data]
    if x.laplacian is not None:
        rows.append(x.laplacian[None])
    return jnp.concatenate(rows)


def derivatives(einsum: Einsum, factors: Sequence[Operand], context: Context) -> Derivatives | None:
    """Returns the derivatives of the product, or None if it is of another kind."""
    a, b = factors
    metric = context.algebra.metric
    if not is_jet(a) or not is_jet(b) or metric is None:
        return None
    a_labels, b_labels = einsum.labels
    out = einsum.out
    summands = math.prod(einsum.sizes[label] for label in a_labels if label not in out)
    if summands <= tuning.MAX_UNROLLED_BATCHED:
        return None  # So short a sum runs as elementwise code, which gains nothing from a stack.
    a_term = _term_of_own_rows(a, a_labels, b_labels, out)
    b_term = _term_of_own_rows(b, b_labels, a_labels, out)
    if a_term is None or b_term is None:
        return None
    a_index = place(a_term.index, a_labels, out)
    b_index = place(b_term.index, b_labels, out)
    if not metric.couples(a_index, b_index):
        return None  # The Jacobians' product is the largest block, and would be wasted.

    a_rows = _stacked_rows(a, a_term)
    b_rows = _stacked_rows(b, b_term)
    block_labels = ["k", "l", *out]
    blocks = contract(
        a_rows, ["k", *a_labels], b_rows, ["l", *b_labels], block_labels, einsum.dtype, einsum.precision
    )
    a_slots = slice(1, 1 + a_term.width)
    b_slots = slice(1, 1 + b_term.width)
    terms = [Term(blocks[a_slots, 0], a_index), Term(blocks[0, b_slots], b_index)]

    real_dtype = np.finfo(np.result_type(einsum.dtype, np.float32)).dtype
    weights = metric.block(a_index, b_index, real_dtype)
    crossed = jnp.sum(weights.astype(einsum.dtype) * blocks[a_slots, b_slots], (0, 1))
    from_a = None if a.laplacian is None else blocks[-1, 0]
    from_b = None if b.laplacian is None else blocks[0, -1]
    return Jacobian.of(einsum.shape(out), terms), add(2 * crossed, from_a, from_b)
