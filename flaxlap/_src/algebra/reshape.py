"""A reshape that `jax.vmap` can batch over an explicit mesh axis."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax

_Array = TypeVar("_Array", jax.Array, np.ndarray)


def reshape(x: _Array, shape: Sequence[int]) -> _Array:
    """There JAX follows the sharding through one merge or one split only, with no axes of size 1."""
    if isinstance(x, np.ndarray) or not x.size or not jax.sharding.get_abstract_mesh().explicit_axes:
        return x.reshape(shape)
    flat = lax.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])
    if flat.ndim:
        flat = flat.ravel().reshape([size for size in shape if size != 1])
    return lax.expand_dims(flat, [axis for axis, size in enumerate(shape) if size == 1])
