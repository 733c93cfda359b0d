"""The sum over slots of a product of two Jacobians: the cross term of a product of jets."""

import jax
import jax.numpy as jnp

from flaxlap._src.kernels.runtime.op import Op, any_shape


def reference(left: jax.Array, right: jax.Array) -> tuple[jax.Array]:
    """Computes out[r, f] = sum_k left[k, r, f] right[k, r, f], where `right` may have one feature for all."""
    return (jnp.sum(left * right, 0),)


# XLA's own reduction over a leading axis is slow on a CPU only.
inner = Op("inner", ("left", "right"), reference, accepts={"cpu": any_shape})
