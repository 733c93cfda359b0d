"""How the metric reaches a kernel: as its entries between the K slots of each row."""

import functools

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.algebra.metric import HIGHEST


def lowered(data: jax.Array, diagonal: jax.Array | None, gram: jax.Array | None) -> jax.Array:
    """Returns W times data[K, R, F], where W is diagonal[R or 1, K], gram[R or 1, K, K] or the identity."""
    if diagonal is not None:
        return diagonal.T[..., None] * data
    if gram is None:
        return data
    if len(data) <= tuning.MAX_NETWORK_ROWS_OF_FULL_METRIC:
        # The fused kernel would have to transpose the data for a matrix product, so this is spelled as a sum.
        summands = (gram[..., i].T[..., None] * slot[None] for i, slot in enumerate(data))
        return functools.reduce(jnp.add, summands)
    if len(gram) == 1:
        return jnp.einsum("kl,lrf->krf", gram[0], data, precision=HIGHEST)
    return jnp.einsum("rkl,lrf->krf", gram, data, precision=HIGHEST)
