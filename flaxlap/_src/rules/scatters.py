"""Scatters. With traced positions, sums into rows stay sparse, and others take the generic linear rule."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Term, tidy
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.neighbours.scatters import onto_edges
from flaxlap._src.interpret.picking import has_long_rows, row_rank, scatter_laplacian, summed_rows
from flaxlap._src.ir import families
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
        return onto_edges(call) or linear_map(call)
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

    return JetArray.of(value, Jacobian.of(value.shape, terms), scatter_laplacian(call))
