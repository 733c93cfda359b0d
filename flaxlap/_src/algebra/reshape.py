"""A reshape that `jax.vmap` can batch over an explicit mesh axis."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import lax

_Array = TypeVar("_Array", jax.Array, np.ndarray)


def _axes_of_size_one(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


def reshape(x: _Array, shape: Sequence[int]) -> _Array:
    """Reshapes `x`, in several steps if the mesh has explicit axes.

    On such a mesh, JAX follows the sharding only through a reshape that is one merge or one split of axes,
    and that has no axes of size 1.
    """
    if isinstance(x, np.ndarray) or not x.size or not jax.sharding.get_abstract_mesh().explicit_axes:
        return x.reshape(shape)
    without_ones = lax.squeeze(x, _axes_of_size_one(x.shape))
    if without_ones.ndim:
        merged = without_ones.ravel()
        without_ones = merged.reshape([size for size in shape if size != 1])
    return lax.expand_dims(without_ones, _axes_of_size_one(shape))
