"""The rules of the groups that the passes make. Importing this package registers them."""

from flaxlap._src.interpret.groups import (
    attention,
    chain,
    dense,
    determinant,
    multilinear,
    network,
    norm,
    row_blocks,
    softmax,
)

__all__ = [
    "attention",
    "chain",
    "dense",
    "determinant",
    "multilinear",
    "network",
    "norm",
    "row_blocks",
    "softmax",
]
