"""Layers that neural wave functions need and Flax lacks."""

import importlib
from typing import TYPE_CHECKING

from flaxlap._src.nnx.functional import attention, merge
from flaxlap._src.nnx.pfaffian import slogpfaffian

if TYPE_CHECKING:
    from flaxlap._src.nnx.layers import Merge, PairBiasAttention

__all__ = ["Merge", "PairBiasAttention", "attention", "merge", "slogpfaffian"]


def __getattr__(name: str) -> type:
    if name in __all__:  # The classes need NNX, which the functions do without.
        return getattr(importlib.import_module("flaxlap._src.nnx.layers"), name)
    raise AttributeError(f"module 'flaxlap.nn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
