"""Decides whether a gather at traced positions keeps a Jacobian sparse, and gives its result aliases.

A gather takes some axes of its operand whole, and picks along the others. A column of an index is what one
slot names along the picked axes, at one place of the whole ones. Each column that changes along an axis
which the positions index gets a block of aliases.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs, tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.interpret.context import Call
from flaxlap._src.interpret.neighbours.aliases import PickedRows


def keeps_structure(call: Call, jacobian: Jacobian) -> bool:
    """Tells whether a gather at traced positions should keep the slots of `jacobian`, if need be by aliases.

    The other way gives each result a slot for all that it might pick. Aliases are narrower, but they forget
    which directions a row could reach. So they are used only if little is forgotten, or much is saved.
    """
    indices = [term.index for term in jacobian.terms]
    if all(map(support.is_uniform, indices)):
        return True
    aliases = call.context.aliases
    if aliases is None:
        return False

    indexed_axes = call.params["dimension_numbers"].start_index_map
    width_without_aliases = len(jacobian.cover(indexed_axes))
    would_widen = width_without_aliases > jacobian.width
    reaches_most = would_widen and 2 * width_without_aliases >= len(aliases.reach(indices))
    saves_much = width_without_aliases >= tuning.ALIAS_SAVING * jacobian.width
    return reaches_most or saves_much or any(map(support.has_aliases, indices))


def _alias_key(call: Call, column: Index, picked_axes: Sequence[int]) -> Hashable | None:
    """Returns a key that is equal for gathers which pick the same directions from a column.

    What else they gather does not matter. The key is None if the column needs no aliases, because it is
    constant along the axes that the positions index.
    """
    numbers = call.params["dimension_numbers"]
    slice_sizes = call.params["slice_sizes"]
    operand, positions = call.node.operands
    varying_axes = [axis for axis, size in zip(picked_axes, column.shape) if size > 1]
    if not any(axis in numbers.start_index_map for axis in varying_axes):
        return None

    indexed_axes = [axis for axis in numbers.start_index_map if axis in picked_axes]
    other_axes = [axis for axis in picked_axes if axis not in indexed_axes]
    column = column.transpose([picked_axes.index(axis) for axis in indexed_axes + other_axes])

    # If each position picks one element of the column, the layout of the gather changes nothing.
    picks_elements = (
        len(indexed_axes) == len(numbers.start_index_map)
        and all(slice_sizes[axis] == 1 for axis in picked_axes)
        and math.prod(column.shape[len(indexed_axes) :]) == 1
    )
    layout = None if picks_elements else (numbers, slice_sizes, operand.shape, positions.shape, column.shape)
    sizes = tuple((operand.shape[axis], size) for axis, size in zip(indexed_axes, column.shape))
    return positions.origin, positions.size, sizes, layout, column.tobytes()


def _picks_single_rows(call: Call, picked_axes: list[int]) -> bool:
    """Tells whether the gather is `x[positions]` along one axis, which a scatter at `positions` undoes."""
    indexed_axes = list(call.params["dimension_numbers"].start_index_map)
    if indexed_axes != picked_axes or len(picked_axes) != 1:
        return False
    return call.params["slice_sizes"][picked_axes[0]] == 1


def _pick_from_columns(
    call: Call, gather: Callable[..., jax.Array], columns: list[Index], shape: Shape, picked_axes: list[int]
) -> list[Index]:
    """Returns the flat names that the gather picks from each column, as aliases where they are traced."""
    aliases = call.context.aliases
    assert aliases is not None
    positions = call.node.operands[1]
    picked_sizes = [shape[axis] for axis in picked_axes]
    column_shape = [size if axis in picked_axes else 1 for axis, size in enumerate(shape)]
    places = np.arange(math.prod(picked_sizes), dtype=np.int32).reshape(column_shape)

    def picked_places(at: np.ndarray | None) -> jax.Array:
        # What a fill leaves is zero whichever direction it names. So all modes clip, and share their aliases.
        return gather(jnp.asarray(places), positions=at, fill=None).ravel()

    # A column that needs no aliases gives the same names at any positions, so zeros will do.
    zeros = np.zeros(positions.shape, positions.dtype)
    (places_at_zero,) = programs.on_host(lambda at: [picked_places(at)], zeros)

    keys = [_alias_key(call, column, picked_axes) for column in columns]
    flat_columns = [np.broadcast_to(column, picked_sizes).ravel() for column in columns]
    needing_aliases = {key: column for key, column in zip(keys, flat_columns) if key is not None}
    starts = aliases.blocks(needing_aliases, picked_places(None))
    if _picks_single_rows(call, picked_axes):
        for key, start in starts.items():
            aliases.note_rows(start, PickedRows(positions.origin, positions.size, needing_aliases[key]))

    names = []
    for key, column in zip(keys, flat_columns):
        if key is None:
            names.append(column[places_at_zero])
        else:
            names.append(starts[key] + np.arange(len(places_at_zero)))
    return names


def aliased_index(
    call: Call,
    gather: Callable[..., jax.Array],
    index: Index,
    shape: Shape,
    result_shape: Shape,
    source_axes: Mapping[int, int],
) -> Index:
    """Returns the index of a term after a gather at traced positions.

    Args:
      call: The gather.
      gather: Applies it to another array. This is `picking.gather_values` with `call` filled in.
      index: The index of the term before the gather.
      shape: The shape of the Jacobian that has the term.
      result_shape: The shape of that Jacobian after the gather.
      source_axes: Maps each axis of the result that is taken whole to the operand's axis.
    """
    whole_axes = list(source_axes.values())
    picked_axes = [axis for axis in range(len(shape)) if axis not in whole_axes]
    new_axes = [axis for axis in range(len(result_shape)) if axis not in source_axes]

    arranged = index.transpose(0, *(1 + axis for axis in whole_axes + picked_axes))
    leading_shape = arranged.shape[: 1 + len(whole_axes)]
    column_shape = arranged.shape[1 + len(whole_axes) :]
    columns = [support.squeezed(column[None])[0] for column in arranged.reshape(-1, *column_shape)]

    names = _pick_from_columns(call, gather, columns, shape, picked_axes)
    new_sizes = [result_shape[axis] for axis in new_axes]
    stacked = np.stack(names).reshape(*leading_shape, *new_sizes)
    result_order = np.argsort([*source_axes, *new_axes])
    return stacked.transpose(0, *(1 + result_order))
