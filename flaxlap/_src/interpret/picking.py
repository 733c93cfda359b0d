"""Moves derivatives through gathers and scatters, for all rules that pick or place rows.

A gather does to the index of a term what it does to the data.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs, tuning, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, MaybeArray, full_laplacian, linear
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import DEAD, Shape
from flaxlap._src.algebra.term import expand, tidy
from flaxlap._src.interpret.context import Call
from flaxlap._src.interpret.neighbours.gathers import aliased_index
from flaxlap._src.kernels.row_sums import row_sums
from flaxlap._src.passes.axes import Tie, whole_axes


def feature_rank(pairs: Sequence[Tie], source: Shape, target: Shape) -> int:
    """Counts the last axes that go whole from `source` to `target`. They hold the features of a row.

    Each of the `pairs` names an axis of `source` that goes whole, and the axis of `target` that it becomes.
    """
    rank = 0
    while (len(source) - rank - 1, len(target) - rank - 1) in pairs:
        rank += 1
    return rank


def has_long_rows(data: jax.Array, rank: int) -> bool:
    """Tells whether the last `rank` axes hold enough features for the kernel of `summed_rows` to pay off."""
    return math.prod(data.shape[data.ndim - rank :]) >= tuning.MIN_FEATURES


def summed_rows(data: jax.Array, rank: int, table: np.ndarray, kernels: str) -> jax.Array:
    """Makes each row of the result the sum of the rows of `data` that `table` lists for it.

    Args:
      data: An array [K, *source_rows, *features].
      rank: The number of feature axes.
      table: An array [*result_rows, M] of flat source rows, padded with DEAD.
      kernels: The user's choice of kernels.

    Returns:
      An array [K, *result_rows, *features].
    """
    slot_count = len(data)
    feature_shape = data.shape[data.ndim - rank :]
    feature_count = math.prod(feature_shape)
    row_count = data.size // slot_count // feature_count
    flat_data = reshape(data, (slot_count, row_count, feature_count))
    flat_table = jnp.asarray(table.reshape(-1, table.shape[-1]), jnp.int32)
    (sums,) = row_sums(kernels, jacobian=flat_data, table=flat_table)
    return reshape(sums, (slot_count, *table.shape[:-1], *feature_shape))


def gather_values(
    call: Call, x: jax.Array, positions: np.ndarray | None = None, fill: int | None = 0
) -> jax.Array:
    """Applies the gather of `call` to another array.

    Args:
      call: The gather.
      x: The array. It may differ in size from the gather's operand along the axes that are taken whole.
      positions: Positions to use in place of the gather's.
      fill: What a gather that fills gives for positions out of range. With None, positions are clipped.
    """
    slice_sizes = list(call.params["slice_sizes"])
    for operand_axis in _source_axes(call).values():
        slice_sizes[operand_axis] = x.shape[operand_axis]

    params = {**call.params, "slice_sizes": tuple(slice_sizes)}
    if fill is None:
        params["mode"] = jax.lax.GatherScatterMode.CLIP
    else:
        params["fill_value"] = fill
    args = [x, call.values[1] if positions is None else positions]
    return versions.bind(jax.lax.gather_p, args, params)


def _source_axes(call: Call) -> Mapping[int, int]:
    """Maps each axis of a gather's result that is taken whole to the axis of the operand that it was."""
    ties = whole_axes(call.node.source.equation)
    return cast(Mapping[int, int], {tie[2]: tie[0] for tie in ties})


def _gather_on_host(call: Call, positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Applies the gather to each slot of the integers `numbers` while tracing. A fill gives DEAD."""
    gather_slots = jax.vmap(functools.partial(gather_values, call, positions=positions, fill=DEAD))
    (picked,) = programs.on_host(lambda x: [gather_slots(x)], numbers.astype(np.int32))
    return picked.astype(int)


def _source_rows(
    call: Call, positions: np.ndarray, shape: Shape, result_shape: Shape, rank: int
) -> np.ndarray:
    """Returns the gather as a table for `summed_rows`, which lists one source for each row of the result."""
    row_shape = shape[:-rank]
    row_numbers = np.arange(math.prod(row_shape)).reshape(1, *row_shape, *[1] * rank)
    return _gather_on_host(call, positions, row_numbers).reshape(*result_shape[:-rank], 1)


def gather_derivatives(call: Call, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
    """Applies the gather of `call` to derivatives, and keeps their slots.

    As in `gather_values`, their shape may differ from the operand's along the axes that are taken whole.
    """
    shape = jacobian.shape
    positions = call.known(1)
    source_axes = _source_axes(call)
    result_sizes = list(call.node.results[0].shape)
    for result_axis, operand_axis in source_axes.items():
        result_sizes[result_axis] = shape[operand_axis]
    result_shape = tuple(result_sizes)

    picked_axes = set(range(len(shape))) - set(source_axes.values())
    pairs = [(operand_axis, result_axis) for result_axis, operand_axis in source_axes.items()]
    rank = feature_rank(pairs, shape, result_shape)
    gather = functools.partial(gather_values, call)

    terms = []
    for term in jacobian.terms:
        if support.is_uniform(term.index):
            index = term.index.reshape(-1, *[1] * len(result_shape))
        elif positions is None:
            index = aliased_index(call, gather, term.index, shape, result_shape, source_axes)
        else:
            index = _gather_on_host(call, positions, expand(term.index, shape, picked_axes))

        if positions is not None and has_long_rows(term.data, rank):
            table = _source_rows(call, positions, shape, result_shape, rank)
            all_rows = term.expanded(shape, range(len(shape) - rank))
            data = summed_rows(all_rows, rank, table, call.context.kernels)
        else:
            data = jax.vmap(gather)(term.expanded(shape, picked_axes))
        terms += tidy(data, index)
    return Jacobian.of(result_shape, terms), linear(gather, laplacian)


def scatter_laplacian(call: Call) -> MaybeArray:
    """Returns the Laplacian of a scatter. It has no curvature, so its tangent map moves the Laplacians."""
    if all(x.laplacian is None for x in call.jets):
        return None
    values = [x.value for x in call.jets]
    laplacians = [full_laplacian(x) for x in call.jets]
    _, laplacian = jax.jvp(call.of_jets, values, laplacians)
    return laplacian
