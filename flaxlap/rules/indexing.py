"""Gathers and scatters whose positions are known while tracing, so that sparsity survives them.

With positions that are only known at run time, the generic linear rule applies.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap import _compat
from flaxlap.core import support
from flaxlap.core.jacobian import Jacobian
from flaxlap.core.jet import Derivatives, JetArray, MaybeArray, is_jet, linear
from flaxlap.core.registry import Call, rule_for
from flaxlap.core.reshape import reshape
from flaxlap.core.support import DEAD, Index, Shape
from flaxlap.core.term import Term, expand, tidy
from flaxlap.kernels.row_sums import row_sums
from flaxlap.rules import axes, families, operands
from flaxlap.rules.chain import Chain, chain_of


def _known(call: Call, arrays: list[Any]) -> list[Any] | None:
    constants = call.context.constants
    return [*map(constants.value, arrays)] if all(map(constants.is_known, arrays)) else None


def _on_host(fn: Callable[..., Any], *args: Any) -> np.ndarray:
    with _compat.eagerly():
        return np.asarray(jax.jit(fn)(*args))


def _whole_axes(call: Call) -> list[tuple[Any, ...]]:
    """The ties of window axes that are taken whole; arrays need not be stored along them."""
    numbers = call.params["dimension_numbers"]
    return [tie for tie in axes.ties_of(call.equation) if tie[0] not in numbers.operand_batching_dims]


def _row_rank(pairs: Sequence[tuple[Any, Any]], source: Shape, target: Shape) -> int:
    """How many last axes go whole from `source` to `target`, by the `pairs` of such axes."""
    return next(n for n in itertools.count() if (len(source) - n - 1, len(target) - n - 1) not in pairs)


def _summed_rows(data: jax.Array, rank: int, table: np.ndarray, call: Call) -> jax.Array:
    """For data[K, *sources, *row] with `rank` axes in a row, and table[*results, M] of flat sources."""
    row = data.shape[data.ndim - rank :]
    (out,) = row_sums(
        call.context.kernels,
        jacobian=reshape(data, (len(data), data.size // len(data) // math.prod(row), math.prod(row))),
        table=jnp.asarray(table.reshape(-1, table.shape[-1]), jnp.int32),
    )
    return reshape(out, (len(data), *table.shape[:-1], *row))


def _has_long_rows(data: jax.Array, rank: int) -> bool:
    return math.prod(data.shape[data.ndim - rank :]) >= operands.MIN_FEATURES


@dataclasses.dataclass(frozen=True, eq=False)
class Gathered:
    """Picked elements of `base`. A matrix product that would meet its rows many times takes `base` first."""

    base: JetArray
    call: Call
    shape: Shape

    @property
    def inputs(self) -> list[JetArray]:
        return [self.base]

    @property
    def repeats_rows(self) -> bool:
        keeps_rows = (self.base.ndim - 1, None, len(self.shape) - 1) in _whole_axes(self.call)
        return keeps_rows and math.prod(self.shape) > self.base.value.size

    def derive(self) -> Derivatives:
        return self.of(*self.base.derivatives)

    def of(self, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
        """The same picks from these derivatives. With `repeats_rows`, their rows may have another length."""
        call, shape, positions = self.call, jacobian.shape, self.call.args[1]
        sizes, out = tuple(call.params["slice_sizes"]), self.shape
        if shape != self.base.shape:
            sizes, out = (*sizes[:-1], shape[-1]), (*out[:-1], shape[-1])

        def gather(operand: Any, positions: Any = positions, fill: int = 0) -> Any:
            # The operand may have size 1 along axes that are taken whole.
            params = call.params | {"slice_sizes": tuple(map(min, sizes, operand.shape)), "fill_value": fill}
            return _compat.bind(call.primitive, [operand, positions], params)

        moved = set(range(len(shape))) - {tie[0] for tie in _whole_axes(call)}
        rank = _row_rank([(tie[0], tie[2]) for tie in _whole_axes(call)], shape, out)
        constants = call.context.constants

        @functools.cache
        def table() -> np.ndarray:
            numbers = np.arange(math.prod(shape[:-rank]), dtype=np.int32).reshape(shape[:-rank] + (1,) * rank)
            picked = _on_host(
                functools.partial(gather, positions=constants.value(positions), fill=DEAD), numbers
            )
            return picked.reshape(*out[:-rank], 1)

        def picked(term: Term) -> jax.Array:
            if constants.is_known(positions) and _has_long_rows(term.data, rank):
                return _summed_rows(term.expanded(shape, range(len(shape) - rank)), rank, table(), call)
            return jax.vmap(gather)(term.expanded(shape, moved))

        terms = []
        for term in jacobian.terms:
            if support.is_uniform(term.index):
                index = term.index.reshape(-1, *[1] * len(out))
            else:
                pick = functools.partial(gather, positions=constants.value(positions), fill=DEAD)
                index = _on_host(jax.vmap(pick), expand(term.index, shape, moved).astype(np.int32))
            terms += tidy(picked(term), index.astype(int))
        return Jacobian.of(out, terms), linear(gather, laplacian)


@rule_for("gather")
def gather(call: Call) -> Any:
    x, positions = call.args
    known = call.context.constants.is_known(positions)
    if not known and not all(support.is_uniform(term.index) for term in x.jacobian.terms):
        return NotImplemented
    value = call.primal()
    if not value.size:
        return NotImplemented
    if not known:
        return JetArray(value, Gathered(x, call, value.shape).derive())
    chain = chain_of(x, call.context)
    if chain.second is None or not chain.has_shape_of_base or value.size >= x.value.size:
        return JetArray(value, Gathered(x, call, value.shape))

    def pick(array: jax.Array) -> jax.Array:
        params = call.params | {"fill_value": 0}
        return _compat.bind(call.primitive, [jnp.broadcast_to(array, x.shape), positions], params)

    # Picking before the function is less work, and its poles among the other entries never meet W.
    base = JetArray(pick(chain.base.value), Gathered(chain.base, call, value.shape))
    parts = (linear(pick, part) for part in (chain.first, chain.second, chain.keep))
    return JetArray(value, Chain(base, call.context, *parts))


def _clamped_starts(call: Call, starts: list[Any], outer: Shape, inner: Shape) -> list[int] | None:
    known = _known(call, starts)
    return None if known is None else [int(np.clip(s, 0, n - m)) for s, n, m in zip(known, outer, inner)]


@rule_for("dynamic_slice")
def dynamic_slice(call: Call) -> Any:
    x, sizes = call.args[0], call.params["slice_sizes"]
    if (starts := _clamped_starts(call, call.args[1:], x.shape, sizes)) is None:
        return NotImplemented
    jacobian = x.jacobian
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        jacobian = jacobian.slice(axis, start, start + size)
    return JetArray(call.primal(), (jacobian, linear(call.of_jets, x.laplacian)))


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
        if call.primitive.name == "dynamic_update_slice":
            return call.bind(base, updates, *known)
        return jax.lax.scatter_add(
            base, known[0], updates, call.params["dimension_numbers"], mode=call.params["mode"]
        )

    def find() -> jax.Array:
        # Two exact float32 digits, since only floats can be transposed.
        digits = jnp.stack(jnp.divmod(1 + jnp.arange(np.prod(shape, dtype=int)).reshape(shape), 1 << 16))
        pull = jax.linear_transpose(place, jax.ShapeDtypeStruct(update_shape, jnp.float32))
        high, low = jax.vmap(pull)(digits.astype(jnp.float32))[0].astype(jnp.int32)
        return (high << 16) + low - 1

    return _on_host(find)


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
def scatter(call: Call) -> Any:
    """Each element depends on its old inputs and on those of the updates that it receives."""
    update_at = 1 if call.primitive.name == "dynamic_update_slice" else 2
    operand, update = call.args[0], call.args[update_at]
    known = _known(call, [arg for i, arg in enumerate(call.args) if i not in (0, update_at)])
    applies = call.primitive.name == "scatter" and call.params["update_jaxpr"] is not None
    if known is None or applies or not np.prod(operand.shape) or not np.prod(update.shape):
        return NotImplemented
    value = call.primal()

    def tangent(at: int) -> Callable[[jax.Array], jax.Array]:
        x = call.values
        return lambda t: jax.jvp(lambda v: call.bind(*x[:at], v, *x[at + 1 :]), (x[at],), (t,))[1]

    adds = call.primitive.name == "scatter-add"
    rank = (
        _row_rank([(tie[2], tie[0]) for tie in _whole_axes(call)], update.shape, value.shape) if adds else 0
    )
    senders = functools.cache(lambda: _senders(call, known, rank))

    def placed(data: jax.Array) -> jax.Array:
        if _has_long_rows(data, rank) and (table := senders()) is not None:
            return _summed_rows(data, rank, table, call)
        return jax.vmap(tangent(update_at))(data)

    terms = []
    if is_jet(operand):
        terms += [t.with_data(jax.vmap(tangent(0))(t.expanded(value.shape))) for t in operand.jacobian.terms]
    for term in update.jacobian.terms if is_jet(update) else ():
        if support.is_uniform(term.index):
            index = term.index.reshape(-1, *[1] * value.ndim)
        else:
            ties = _whole_axes(call) if update_at == 2 else []
            ties = [tie for tie in ties if term.index.shape[tie[2] + 1] == 1]
            shape = tuple(1 if any(t[0] == a for t in ties) else n for a, n in enumerate(value.shape))
            update_shape = tuple(1 if any(t[2] == a for t in ties) else n for a, n in enumerate(update.shape))
            targets = _targets(call, known, shape, update_shape)
            index = _received(term.index, targets, shape)
            wanted = np.where(targets == DEAD, DEAD, index.reshape(len(index), -1)[:, targets])
            term = Term(term.onto(wanted), wanted)
        terms += tidy(placed(term.expanded(update.shape)), index)

    laplacian = None
    if any(jet.laplacian is not None for jet in call.jets):
        jets = call.jets
        laplacian = jax.jvp(call.of_jets, [j.value for j in jets], [j.full_laplacian() for j in jets])[1]
    return JetArray(value, (Jacobian.of(value.shape, terms), laplacian))
