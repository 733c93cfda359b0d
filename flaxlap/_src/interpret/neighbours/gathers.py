"""Gathers at traced positions, which give aliases."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.interpret.context import Call


def keeps_structure(call: Call, jacobian: Jacobian) -> bool:
    """With traced positions. Aliases forget which inputs a row could reach, so they must save much."""
    indices, aliases = [term.index for term in jacobian.terms], call.context.aliases
    if all(map(support.is_uniform, indices)):
        return True
    if aliases is None:
        return False
    cover = len(jacobian.cover(call.params["dimension_numbers"].start_index_map))
    reaches_most = cover > jacobian.width and 2 * cover >= len(aliases.reach(indices))
    return (
        reaches_most
        or cover >= tuning.ALIAS_SAVING * jacobian.width
        or any(map(support.has_aliases, indices))
    )


def _alias_key(call: Call, column: Index, picked: Sequence[int]) -> Hashable:
    """Equal for gathers that give this column of an index the same inputs, whatever else they gather."""
    numbers, (x, positions) = call.params["dimension_numbers"], call.node.operands
    indexed = [axis for axis in numbers.start_index_map if axis in picked]
    others = [axis for axis in picked if axis not in indexed]
    column = column.transpose([*map(picked.index, indexed + others)])
    is_plain = (
        len(indexed) == len(numbers.start_index_map)
        and all(call.params["slice_sizes"][axis] == 1 for axis in picked)
        and math.prod(column.shape[len(indexed) :]) == 1
    )
    layout = (
        None if is_plain else (numbers, call.params["slice_sizes"], x.shape, positions.shape, column.shape)
    )
    sizes = tuple((x.shape[axis], n) for axis, n in zip(indexed, column.shape))
    return positions.origin, positions.size, sizes, layout, column.tobytes()


def aliased_index(
    call: Call,
    gather: Callable[..., jax.Array],
    index: Index,
    shape: Shape,
    out: Shape,
    sources: dict[Any, Any],
) -> Index:
    """The index of a gather with traced positions. `sources` has the axes that are taken whole."""
    aliases, indexed = call.context.aliases, call.params["dimension_numbers"].start_index_map
    assert aliases is not None
    whole = [*sources.values()]
    picked, new = (
        [a for a in range(len(shape)) if a not in whole],
        [a for a in range(len(out)) if a not in sources],
    )
    sizes = [shape[axis] for axis in picked]
    numbers = np.arange(math.prod(sizes), dtype=np.int32).reshape(
        [1 if a in whole else n for a, n in enumerate(shape)]
    )
    # What a fill leaves is zero whichever input it names, so all modes share their aliases.
    pick = lambda positions: gather(jnp.asarray(numbers), positions, None).ravel()
    positions = call.node.operands[1]
    (at_zero,) = versions.on_host(lambda zeros: [pick(zeros)], np.zeros(positions.shape, positions.dtype))

    arranged = index.transpose(0, *(axis + 1 for axis in whole + picked))
    lead = arranged.shape[: 1 + len(whole)]
    columns = [support.squeezed(c[None])[0] for c in arranged.reshape(-1, *arranged.shape[len(lead) :])]
    flat = [np.broadcast_to(column, sizes).ravel() for column in columns]
    keys = [
        _alias_key(call, column, picked)
        if any(n > 1 and a in indexed for a, n in zip(picked, column.shape))
        else None
        for column in columns
    ]
    moving = {key: column for key, column in zip(keys, flat) if key is not None}
    starts = dict(zip(moving, aliases.blocks(moving, pick(None))))
    if [*indexed] == picked and sizes == [shape[picked[0]]] and call.params["slice_sizes"][picked[0]] == 1:
        for key, start in starts.items():
            aliases.note_rows(start, (positions.origin, positions.size), moving[key])
    names = [
        column[at_zero] if key is None else starts[key] + np.arange(len(at_zero))
        for key, column in zip(keys, flat)
    ]
    stacked = np.stack(names).reshape(*lead, *(out[axis] for axis in new))
    return stacked.transpose(0, *(1 + np.argsort([*sources, *new])))
