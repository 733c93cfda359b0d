"""Scatters. With traced positions, sums into rows stay sparse, and others take the generic linear rule."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.aliases import Aliases, base_of
from flaxlap._src.algebra.edges import EdgeJet, Edges, Links, along
from flaxlap._src.algebra.jacobian import Jacobian, merge
from flaxlap._src.algebra.jet import JetArray, MaybeArray, derivatives_of, full_laplacian, is_jet, value_of
from flaxlap._src.algebra.metric import Diagonal
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Term, tidy
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.picking import has_long_rows, row_rank, summed_rows
from flaxlap._src.ir import families
from flaxlap._src.ir.origins import Wrapped
from flaxlap._src.passes.axes import whole_axes
from flaxlap._src.rules.generic import linear_map


def _received(index: Index, targets: np.ndarray, shape: Shape) -> Index:
    """For each element of `shape`, the inputs of the updates that `targets` send to it."""
    index, targets = (array.ravel() for array in np.broadcast_arrays(index, targets[None]))
    span = int(index.max()) + 1
    pairs = np.unique((targets.astype(np.int64) * span + index)[(index != DEAD) & (targets != DEAD)])
    places, names = np.divmod(pairs, span)
    slots = np.arange(len(pairs)) - np.searchsorted(places, places)
    received = np.full((slots.max(initial=0) + 1, int(np.prod(shape))), DEAD)
    received[slots, places] = names
    return received.reshape(-1, *shape)


def _targets(call: Call, known: list[np.ndarray], shape: Shape, update_shape: Shape) -> np.ndarray:
    """The flat position in `shape` to which each update goes, or DEAD, by transposing an addition."""

    def place(updates: jax.Array) -> jax.Array:
        base = jnp.zeros(shape, updates.dtype)
        if call.node.name == "dynamic_update_slice":
            return call.bind(base, updates, *map(jnp.asarray, known))
        return jax.lax.scatter_add(
            base, known[0], updates, call.params["dimension_numbers"], mode=call.params["mode"]
        )

    def find() -> list[jax.Array]:
        # Two exact float32 digits, since only floats can be transposed.
        digits = np.stack(np.divmod(1 + np.arange(math.prod(shape)).reshape(shape), 1 << 16))
        pull = jax.linear_transpose(place, jax.ShapeDtypeStruct(update_shape, jnp.float32))
        return jax.vmap(pull)(digits.astype(np.float32))

    high, low = versions.on_host(find)[0].astype(int)
    return (high << 16) + low - 1


def _senders(call: Call, known: list[np.ndarray], rank: int) -> np.ndarray | None:
    """For each row of a scatter's result, the rows of the updates that it receives, padded with DEAD.

    None if a few rows receive so many that the table would be mostly padding.
    """
    shape, update_shape = (call.args[i].shape[:-rank] for i in (0, 2))
    targets = _targets(call, known, shape + (1,) * rank, update_shape + (1,) * rank).ravel()
    counts = np.bincount(targets[targets != DEAD], minlength=math.prod(shape))
    if counts.max() * len(counts) > 2 * (len(targets) + len(counts)):
        return None
    return np.moveaxis(_received(np.arange(len(targets))[None], targets, shape), 0, -1)


def _laplacian(call: Call) -> MaybeArray:
    if all(x.laplacian is None for x in call.jets):
        return None
    return jax.jvp(call.of_jets, [x.value for x in call.jets], [full_laplacian(x) for x in call.jets])[1]


def _own_slots(call: Call, aliases: Aliases, index: Index, count: int) -> dict[int, Index]:
    """The slots that were gathered by the positions that now scatter them, and their inputs in each row."""
    positions, own = call.node.operands[1], {}
    drops = call.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    for slot, names in enumerate(index):
        (origin, size), column = aliases.rows_behind(names) or ((None, 0), index[:0])
        is_same = origin is positions.origin or (
            drops and isinstance(origin, Wrapped) and origin.raw is positions.origin
        )
        if is_same and size == positions.size and len(column) == count:
            own[slot] = column
    return own


def _onto_edges(call: Call) -> JetArray | None:
    """For a sum of whole rows, such as `segment_sum`. None for other scatters, and if dense is as narrow."""
    aliases = call.context.aliases
    if aliases is None or call.node.name not in ("scatter-add", "scatter-sub"):
        return None
    metric = base_of(call.context.metric)
    (operand, positions, update), numbers = call.args, call.params["dimension_numbers"]
    if not is_jet(update) or not update.jacobian.terms:
        return _plus_operand(call, Jacobian(operand.shape))
    whole = [tie[2] for tie in whole_axes(call.node.source.equation) if tie[2] is not None]
    if len(whole) != operand.ndim - 1 or len(numbers.scatter_dims_to_operand_dims) != 1:
        return None
    (axis,), listed = numbers.scatter_dims_to_operand_dims, [a for a in range(update.ndim) if a not in whole]
    count, total = operand.shape[axis], math.prod(update.shape[a] for a in listed)
    jacobian = update.jacobian.transpose(listed + whole).reshape((total, *(update.shape[a] for a in whole)))
    index = jacobian.cover(range(1, operand.ndim))
    if total != positions.size or len(index) >= len(aliases.reach([index])):
        return None

    rows, clips = jnp.ravel(value_of(positions)), call.params["mode"] == jax.lax.GatherScatterMode.CLIP
    rows = rows.astype(jnp.int32) if rows.dtype.itemsize < 4 else rows
    index = np.broadcast_to(np.sort(index, 0), (len(index), total, *index.shape[2:]))
    rows = jnp.clip(rows, 0, count - 1) if clips else rows
    data = lambda slots: jacobian.onto(slots, update.dtype) * (-1 if "sub" in call.node.name else 1)
    own, summed = _own_slots(call, aliases, index.reshape(-1, total), count), Jacobian(operand.shape)
    if own:
        sums = jax.vmap(lambda x: jax.ops.segment_sum(x, rows, count))(data(index[[*own]]))
        parts = zip(jnp.split(jnp.moveaxis(sums, 1, 1 + axis), len(own)), own.values())
        terms = [Term(x, along(column[None], axis, operand.ndim)) for x, column in parts]
        summed, index = Jacobian.of(operand.shape, [merge(terms)]), np.delete(index, [*own], 0)
    if not len(index):
        return _plus_operand(call, summed)
    links = aliases.remembered(
        (call.node.operands[1].origin, clips, count, total, index.tobytes()),
        lambda: Links.of(rows, aliases.inputs(index.reshape(-1, total)), count),
    )
    edges = Edges(operand.shape, axis, {links: links.holding(data(index), axis)})
    # Under any other W, entries meet all others of their row, and nothing bounds how many those are.
    if not isinstance(metric, Diagonal) or count == 1 or edges.width >= metric.size:
        return _plus_operand(call, summed + edges.dense(metric.size))
    jet = _plus_operand(call, summed)
    return EdgeJet(jet.value, jet.jacobian, jet.laplacian, edges=edges)


def _plus_operand(call: Call, jacobian: Jacobian) -> JetArray:
    return JetArray.of(call.primal(), derivatives_of(call.args[0])[0] + jacobian, _laplacian(call))


@rule_for("dynamic_update_slice", *(families.SCATTERS - {"scatter-mul"}))
def scatter(call: Call) -> Result:
    """Each element depends on its old inputs and on those of the updates that it receives."""
    update_at = 1 if call.node.name == "dynamic_update_slice" else 2
    operand, update = call.args[0], call.args[update_at]
    positions = [call.known(i) for i in range(1, len(call.args)) if i != update_at]
    known = [x for x in positions if x is not None]
    applies = call.node.name == "scatter" and call.params["update_jaxpr"] is not None
    if applies or not operand.size or not update.size:
        return linear_map(call)
    if len(known) < len(positions):
        return _onto_edges(call) or linear_map(call)
    value = call.primal()

    def tangent(at: int) -> Callable[[jax.Array], jax.Array]:
        x = call.values
        return lambda t: jax.jvp(lambda v: call.bind(*x[:at], v, *x[at + 1 :]), (x[at],), (t,))[1]

    adds = call.node.name == "scatter-add"
    rank = (
        row_rank(
            [(tie[2], tie[0]) for tie in whole_axes(call.node.source.equation)], update.shape, value.shape
        )
        if adds
        else 0
    )
    senders = functools.cache(lambda: _senders(call, known, rank))

    def placed(data: jax.Array) -> jax.Array:
        if has_long_rows(data, rank) and (table := senders()) is not None:
            return summed_rows(data, rank, table, call.context.kernels)
        return jax.vmap(tangent(update_at))(data)

    terms = []
    if is_jet(operand):
        terms += [t.with_data(jax.vmap(tangent(0))(t.expanded(value.shape))) for t in operand.jacobian.terms]
    for term in update.jacobian.terms if is_jet(update) else ():
        if support.is_uniform(term.index):
            index = term.index.reshape(-1, *[1] * value.ndim)
        else:
            ties = whole_axes(call.node.source.equation) if update_at == 2 else []
            ties = [tie for tie in ties if tie[2] not in support.varying_axes(term.index)]
            shape = tuple(1 if any(t[0] == a for t in ties) else n for a, n in enumerate(value.shape))
            update_shape = tuple(1 if any(t[2] == a for t in ties) else n for a, n in enumerate(update.shape))
            targets = _targets(call, known, shape, update_shape)
            index = _received(term.index, targets, shape)
            wanted = np.where(targets == DEAD, DEAD, index.reshape(len(index), -1)[:, targets])
            term = Term(term.onto(wanted), wanted)
        terms += tidy(placed(term.expanded(update.shape)), index)

    return JetArray.of(value, Jacobian.of(value.shape, terms), _laplacian(call))
