"""Keys for caches and for merging equal steps. Two values get one key only if they compute alike.

Python's own equality is too loose for that: it takes 1, 1.0 and True for one value, and 0.0 and -0.0 too.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np


class Identity:
    """Equal only for the very same object. It keeps that object alive, so that no other gets its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._value is self._value


def key_of(value: Any, special: Callable[[Any], Hashable | None] = lambda value: None) -> Hashable:
    """Returns the key of a constant, or of an equation's parameters.

    Numbers and NumPy arrays compare by dtype, shape and bytes. An array on a device is immutable, and costly
    to read, so it compares by identity. `special` may give the key of any part, and returns None otherwise.
    """
    key = special(value)
    if key is not None:
        return key
    if isinstance(value, (tuple, list)):
        return type(value), *(key_of(item, special) for item in value)
    if isinstance(value, Mapping):
        return Mapping, frozenset((name, key_of(item, special)) for name, item in value.items())
    if isinstance(value, jax.Array):
        return Identity(value)
    if isinstance(value, (float, complex)) or (hasattr(value, "__array__") and not isinstance(value, type)):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return Identity(type(value)), value
