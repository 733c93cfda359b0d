"""How the metric reaches a kernel: as its entries between the K slots of each row."""

import functools

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.algebra.metric import HIGHEST


def lowered(data: jax.Array, diagonal: jax.Array | None, gram: jax.Array | None) -> jax.Array:
    """W data, for data[K, R, F] and W the identity, diagonal[R or 1, K] or gram[R or 1, K, K]."""
    if diagonal is not None:
        return diagonal.T[..., None] * data
    if gram is None:
        return data
    if len(data) <= tuning.MAX_NETWORK_ROWS_OF_FULL_METRIC:  # the fused kernel would transpose for a product
        return functools.reduce(
            jnp.add, (gram[..., i].T[..., None] * row[None] for i, row in enumerate(data))
        )
    if len(gram) == 1:
        return jnp.einsum("kl,lrf->krf", gram[0], data, precision=HIGHEST)
    return jnp.einsum("rkl,lrf->krf", gram, data, precision=HIGHEST)
