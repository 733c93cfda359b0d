"""Sums of picked rows: the Jacobian of a gather or a segment sum, with no transposition."""

import jax
import jax.numpy as jnp

from flaxlap._src.kernels.runtime.op import Op, any_shape


def reference(
    jacobian: jax.Array,  # [K, N, F]
    table: jax.Array,  # [R, M]
) -> tuple[jax.Array]:
    """Computes out[k, r, f] = sum_m jacobian[k, table[r, m], f].

    The table holds int32. An entry that lies outside the N rows picks a row of zeros.
    """
    picked = jacobian.at[:, table].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return (jnp.sum(picked, 2),)


row_sums = Op("row_sums", ("jacobian", "table"), reference, accepts={"cpu": any_shape})
