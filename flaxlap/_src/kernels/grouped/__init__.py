"""A small matrix for each group, applied to every slot of a Jacobian where it lies."""

import jax

from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.precision import FULL
from flaxlap._src.kernels.runtime.op import Op, any_shape


def reference(
    jacobian: jax.Array, kernel: jax.Array, precision: jax.lax.PrecisionLike = FULL
) -> tuple[jax.Array]:
    """Computes out[k, g, o] = sum_f jacobian[k, g, f] kernel[g, f, o]."""
    return (contract(jacobian, "kgf", kernel, "gfo", "kgo", jacobian.dtype, precision),)


grouped = Op("grouped", ("jacobian", "kernel"), reference, accepts={"cpu": any_shape})
