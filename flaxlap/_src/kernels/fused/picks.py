"""Replaces a gather or a segment sum at known positions by slices of rows, which cost the kernel nothing."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import programs, versions
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Node
from flaxlap._src.kernels.runtime.op import ArrayFunction

POSITIONS = 1  # This operand of a gather or a scatter holds the positions.

_MAX_ROWS = 1000  # Each row becomes a slice of its own, and takes time to compile.
_MAX_EXACT_NUMBER = 1 << 24  # A float32 can number this many elements.


def _places(node: Node, positions: np.ndarray) -> np.ndarray:
    """Finds the place in the operand of each element of a gather's result, or of a scatter's updates.

    It runs the node on an operand whose elements are numbered. A place outside the operand is -1.
    """
    operand = node.operands[0]
    numbers = np.arange(1, operand.size + 1, dtype=operand.dtype).reshape(operand.shape)

    def gathered_numbers() -> Sequence[jax.Array]:
        params = {**node.params, "fill_value": 0}
        return [versions.bind(node.source.equation.primitive, [numbers, positions], params)]

    def scatter(updates: jax.Array) -> jax.Array:
        return node.function(jnp.zeros_like(numbers), positions, updates)[0]

    def numbers_under_updates() -> Sequence[jax.Array]:
        updates = node.operands[-1]
        _, pull = jax.vjp(scatter, jnp.zeros(updates.shape, updates.dtype))
        return pull(numbers)

    (found,) = programs.on_host(gathered_numbers if node.name == "gather" else numbers_under_updates)
    return found.astype(int).ravel() - 1


def _row_width(places: np.ndarray, features: int) -> int:
    """Returns the length of the aligned runs of consecutive places, or 1 if there are no such runs."""
    width = math.gcd(features, places.size)
    runs = places.reshape(-1, width)
    starts = runs[:, :1] // width * width
    return width if np.array_equal(runs, starts + np.arange(width)) else 1


def _rows(x: jax.Array, width: int) -> list[jax.Array]:
    return list(lax.split(x.reshape(-1, width), [1] * (x.size // width)))


def _gather_rows(picks: Sequence[int], width: int, shape: Shape, operand: jax.Array) -> list[jax.Array]:
    rows = _rows(operand, width)
    return [lax.concatenate([rows[i] for i in picks], 0).reshape(shape)]


def _add_rows(picks: Sequence[int], width: int, operand: jax.Array, updates: jax.Array) -> list[jax.Array]:
    rows = _rows(operand, width)
    for i, update in zip(picks, _rows(updates, width)):
        rows[i] += update
    return [lax.concatenate(rows, 0).reshape(operand.shape)]


def as_slices(node: Node) -> ArrayFunction | None:
    """Returns a function that equals a gather or a scatter-add, and takes all operands but the positions.

    It returns None for any other node, and for one that all samples share, since XLA runs that.
    """
    if node.name not in ("gather", "scatter-add") or not node.results[0].depends:
        return None
    operand = node.operands[0]
    positions = node.operands[POSITIONS]
    if not positions.constant or not positions.size:
        return None
    if operand.dtype not in (np.float32, np.float64) or not 0 < operand.size < _MAX_EXACT_NUMBER:
        return None

    places = _places(node, positions.constant())
    width = _row_width(places, operand.shape[-1])
    if max(places.size, operand.size) > _MAX_ROWS * width or places.min() < 0:
        return None
    picks = (places[::width] // width).tolist()
    if node.name == "gather":
        return functools.partial(_gather_rows, picks, width, node.results[0].shape)
    return functools.partial(_add_rows, picks, width)
