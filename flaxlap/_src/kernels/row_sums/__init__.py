"""Sums of picked rows: the Jacobian of a gather or a segment sum, with no transposition."""

import jax
import jax.numpy as jnp

from flaxlap._src.kernels.runtime.op import Op


def reference(
    jacobian: jax.Array,  # [K, N, F]
    table: jax.Array,  # [R, M], int32: the rows that make each result; one outside the N counts as zero
) -> tuple[jax.Array]:
    """out[k, r, f] = sum_m jacobian[k, table[r, m], f]."""
    picked = jacobian.at[:, table].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return (jnp.sum(picked, 2),)


row_sums = Op("row_sums", ("jacobian", "table"), reference, accepts={"cpu": lambda shapes: True})
