"""Derivatives under a gather: it does to the index what it does to the data."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, MaybeArray, linear
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import expand, tidy
from flaxlap._src.interpret.context import Call
from flaxlap._src.kernels.row_sums import row_sums
from flaxlap._src.passes.axes import Tie, whole_axes


def row_rank(pairs: Sequence[Tie], source: Shape, target: Shape) -> int:
    """How many last axes go whole from `source` to `target`, by the `pairs` of such axes."""
    return next(n for n in itertools.count() if (len(source) - n - 1, len(target) - n - 1) not in pairs)


def has_long_rows(data: jax.Array, rank: int) -> bool:
    return math.prod(data.shape[data.ndim - rank :]) >= tuning.MIN_FEATURES


def summed_rows(data: jax.Array, rank: int, table: np.ndarray, kernels: str) -> jax.Array:
    """For data[K, *sources, *row] with `rank` axes in a row, and table[*results, M] of flat sources."""
    row = data.shape[data.ndim - rank :]
    (out,) = row_sums(
        kernels,
        jacobian=reshape(data, (len(data), data.size // len(data) // math.prod(row), math.prod(row))),
        table=jnp.asarray(table.reshape(-1, table.shape[-1]), jnp.int32),
    )
    return reshape(out, (len(data), *table.shape[:-1], *row))


def gather_values(
    call: Call, x: jax.Array, positions: np.ndarray | None = None, fill: int | None = 0
) -> jax.Array:
    """The call's picks from another array, which may have other sizes along the axes that are taken whole.

    With no `fill`, positions are clipped.
    """
    whole = [tie[0] for tie in whole_axes(call.node.source.equation)]
    sizes = tuple(x.shape[axis] if axis in whole else n for axis, n in enumerate(call.params["slice_sizes"]))
    args = [x, call.values[1] if positions is None else positions]
    own = {"mode": jax.lax.GatherScatterMode.CLIP} if fill is None else {"fill_value": fill}
    return versions.bind(jax.lax.gather_p, args, {**call.params, "slice_sizes": sizes, **own})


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


def _aliased(call: Call, index: Index, shape: Shape, out: Shape, sources: dict[Any, Any]) -> Index:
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
    pick = lambda positions: gather_values(call, jnp.asarray(numbers), positions, None).ravel()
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


def gather_derivatives(call: Call, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
    shape, known, ties = jacobian.shape, call.known(1), whole_axes(call.node.source.equation)
    sources = {tie[2]: tie[0] for tie in ties}
    out = tuple(
        n if (a := sources.get(i)) is None else shape[a] for i, n in enumerate(call.node.results[0].shape)
    )
    moved = set(range(len(shape))) - {*sources.values()}
    rank = row_rank([(tie[0], tie[2]) for tie in ties], shape, out)
    gather = functools.partial(gather_values, call)

    def on_host(numbers: np.ndarray) -> np.ndarray:
        picks = jax.vmap(functools.partial(gather, positions=known, fill=DEAD))
        return versions.on_host(lambda x: [picks(x)], numbers.astype(np.int32))[0].astype(int)

    terms = []
    for term in jacobian.terms:
        if support.is_uniform(term.index):
            index = term.index.reshape(-1, *[1] * len(out))
        elif known is None:
            index = _aliased(call, term.index, shape, out, sources)
        else:
            index = on_host(expand(term.index, shape, moved))
        if known is not None and has_long_rows(term.data, rank):
            numbers = np.arange(math.prod(shape[:-rank])).reshape(1, *shape[:-rank], *[1] * rank)
            table, data = (
                on_host(numbers).reshape(*out[:-rank], 1),
                term.expanded(shape, range(len(shape) - rank)),
            )
            terms += tidy(summed_rows(data, rank, table, call.context.kernels), index)
        else:
            terms += tidy(jax.vmap(gather)(term.expanded(shape, moved)), index)
    return Jacobian.of(out, terms), linear(gather, laplacian)
