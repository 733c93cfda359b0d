"""How the metric reaches a kernel: as its entries between the K slots of each row."""

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.metric import HIGHEST


def lowered(data: jax.Array, diagonal: jax.Array | None, gram: jax.Array | None) -> jax.Array:
    """W data, for data[K, R, F] and W the identity, diagonal[R or 1, K] or gram[R or 1, K, K]."""
    if diagonal is not None:
        return diagonal.T[..., None] * data
    if gram is None:
        return data
    if len(gram) == 1:
        return jnp.einsum("kl,lrf->krf", gram[0], data, precision=HIGHEST)
    return jnp.einsum("rkl,lrf->krf", gram, data, precision=HIGHEST)
