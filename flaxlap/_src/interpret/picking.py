"""Derivatives under a gather: it does to the index what it does to the data."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning, versions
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
            index = aliased_index(call, gather, term.index, shape, out, sources)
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


def scatter_laplacian(call: Call) -> MaybeArray:
    if all(x.laplacian is None for x in call.jets):
        return None
    return jax.jvp(call.of_jets, [x.value for x in call.jets], [full_laplacian(x) for x in call.jets])[1]
