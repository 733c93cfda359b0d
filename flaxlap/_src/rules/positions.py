"""What gathers and scatters share: positions that are known while tracing, and rows that move whole."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import Shape
from flaxlap._src.interpret.registry import Call
from flaxlap._src.kernels.row_sums import row_sums
from flaxlap._src.rules import axes, operands


def known_values(call: Call, arrays: list[Any]) -> list[Any] | None:
    constants = call.context.constants
    return [*map(constants.value, arrays)] if all(map(constants.is_known, arrays)) else None


def whole_axes(call: Call) -> list[tuple[Any, ...]]:
    """The ties of window axes that are taken whole; arrays need not be stored along them."""
    numbers = call.params["dimension_numbers"]
    return [tie for tie in axes.ties_of(call.equation) if tie[0] not in numbers.operand_batching_dims]


def row_rank(pairs: Sequence[tuple[Any, Any]], source: Shape, target: Shape) -> int:
    """How many last axes go whole from `source` to `target`, by the `pairs` of such axes."""
    return next(n for n in itertools.count() if (len(source) - n - 1, len(target) - n - 1) not in pairs)


def summed_rows(data: jax.Array, rank: int, table: np.ndarray, call: Call) -> jax.Array:
    """For data[K, *sources, *row] with `rank` axes in a row, and table[*results, M] of flat sources."""
    row = data.shape[data.ndim - rank :]
    (out,) = row_sums(
        call.context.kernels,
        jacobian=reshape(data, (len(data), data.size // len(data) // math.prod(row), math.prod(row))),
        table=jnp.asarray(table.reshape(-1, table.shape[-1]), jnp.int32),
    )
    return reshape(out, (len(data), *table.shape[:-1], *row))


def has_long_rows(data: jax.Array, rank: int) -> bool:
    return math.prod(data.shape[data.ndim - rank :]) >= operands.MIN_FEATURES
