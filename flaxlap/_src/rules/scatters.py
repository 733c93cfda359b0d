"""The rule of scatters and of `dynamic_update_slice`.

At known positions, they keep a Jacobian sparse. At traced positions only sums into rows do, by edges, and all
others take the generic rule for linear maps.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Term, tidy
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.neighbours.scatters import onto_edges
from flaxlap._src.interpret.picking import feature_rank, has_long_rows, scatter_laplacian, summed_rows
from flaxlap._src.ir import families
from flaxlap._src.passes.axes import whole_axes
from flaxlap._src.rules.generic import linear_map

_DIGIT_BASE = 1 << 16  # A float32 holds each digit in this base exactly.


def _update_argument(call: Call) -> int:
    """Returns which argument holds the updates. The first is the operand, and the rest are positions."""
    return 1 if call.node.name == "dynamic_update_slice" else 2


def _received(index: Index, targets: np.ndarray, shape: Shape) -> Index:
    """Returns an index for `shape` that lists for each element the directions of the updates it receives.

    `index` has the directions of the updates, and `targets` the flat element to which each update goes.
    """
    index, targets = np.broadcast_arrays(index, targets[None])
    index = index.ravel()
    targets = targets.ravel()

    # Each pair of an element and a direction becomes one number, so that `unique` sorts and merges them.
    direction_count = int(index.max()) + 1
    pairs = targets.astype(np.int64) * direction_count + index
    is_live = (index != DEAD) & (targets != DEAD)
    elements, directions = np.divmod(np.unique(pairs[is_live]), direction_count)

    first_of_element = np.searchsorted(elements, elements)
    slots = np.arange(len(elements)) - first_of_element
    received = np.full((slots.max(initial=0) + 1, math.prod(shape)), DEAD)
    received[slots, elements] = directions
    return received.reshape(-1, *shape)


def _targets(call: Call, positions: list[np.ndarray], shape: Shape, update_shape: Shape) -> np.ndarray:
    """Returns the flat element of `shape` to which each update goes, or DEAD if it is dropped.

    The transpose of adding the updates reads the element that each one lands on. So it is applied to an array
    that numbers the elements from one, and a dropped update reads zero.
    """

    def place(updates: jax.Array) -> jax.Array:
        zeros = jnp.zeros(shape, updates.dtype)
        if call.node.name == "dynamic_update_slice":
            return call.bind(zeros, updates, *map(jnp.asarray, positions))
        numbers = call.params["dimension_numbers"]
        return jax.lax.scatter_add(zeros, positions[0], updates, numbers, mode=call.params["mode"])

    def read_digits() -> list[jax.Array]:
        # Only floats can be transposed, so each number travels as two digits that are exact in float32.
        element_numbers = 1 + np.arange(math.prod(shape)).reshape(shape)
        digits = np.stack(np.divmod(element_numbers, _DIGIT_BASE))
        read = jax.linear_transpose(place, jax.ShapeDtypeStruct(update_shape, jnp.float32))
        return jax.vmap(read)(digits.astype(np.float32))

    high, low = programs.on_host(read_digits)[0].astype(int)
    return high * _DIGIT_BASE + low - 1


def _senders(call: Call, positions: list[np.ndarray], rank: int) -> np.ndarray | None:
    """Lists for each row of a scatter's result the rows of the updates that it receives, padded with DEAD.

    It returns None if a few rows receive so many that the table would be mostly padding.
    """
    row_shape = call.args[0].shape[:-rank]
    update_row_shape = call.args[2].shape[:-rank]
    one_feature = (1,) * rank
    targets = _targets(call, positions, row_shape + one_feature, update_row_shape + one_feature).ravel()

    sender_counts = np.bincount(targets[targets != DEAD], minlength=math.prod(row_shape))
    table_size = sender_counts.max() * len(sender_counts)
    if table_size > 2 * (len(targets) + len(sender_counts)):
        return None
    update_rows = np.arange(len(targets))[None]
    return np.moveaxis(_received(update_rows, targets, row_shape), 0, -1)


def _tangent_map(call: Call, argument: int) -> Callable[[jax.Array], jax.Array]:
    """Returns the map from a tangent of one argument to the tangent of the result."""
    values = call.values

    def of_argument(x: jax.Array) -> jax.Array:
        return call.bind(*values[:argument], x, *values[argument + 1 :])

    def push(tangent: jax.Array) -> jax.Array:
        return jax.jvp(of_argument, (values[argument],), (tangent,))[1]

    return push


def _align_with_result(call: Call, positions: list[np.ndarray], term: Term) -> tuple[Term, Index]:
    """Moves each direction of a term of the updates into the slot that it will have in the result.

    The scatter can then be applied slot by slot. This returns the moved term, and the index of the result.
    """
    shape = list(call.args[0].shape)
    if support.is_uniform(term.index):
        return term, term.index.reshape(-1, *[1] * len(shape))

    # One element stands for all along an axis that is taken whole, if the index is constant along it.
    update_shape = list(call.args[_update_argument(call)].shape)
    ties = [] if call.node.name == "dynamic_update_slice" else whole_axes(call.node.source.equation)
    varying_axes = support.varying_axes(term.index)
    for operand_axis, _, update_axis, *_ in ties:
        if update_axis in varying_axes:
            continue
        if operand_axis is not None:
            shape[operand_axis] = 1
        if update_axis is not None:
            update_shape[update_axis] = 1

    targets = _targets(call, positions, tuple(shape), tuple(update_shape))
    index = _received(term.index, targets, tuple(shape))
    index_at_targets = index.reshape(len(index), -1)[:, targets]
    update_index = np.where(targets == DEAD, DEAD, index_at_targets)
    return Term(term.onto(update_index), update_index), index


def _terms_from_operand(call: Call, operand: JetArray) -> list[Term]:
    """Returns what remains of the operand's derivatives, which keep their slots."""
    terms = []
    for term in operand.jacobian.terms:
        data = jax.vmap(_tangent_map(call, 0))(term.expanded(operand.shape))
        terms.append(term.with_data(data))
    return terms


def _terms_from_updates(call: Call, positions: list[np.ndarray], update: JetArray) -> list[Term]:
    """Returns the updates' derivatives at their targets. Sums of long rows go to the kernel for row sums."""
    rank = 0
    if call.node.name == "scatter-add":
        pairs = [(tie[2], tie[0]) for tie in whole_axes(call.node.source.equation)]
        rank = feature_rank(pairs, update.shape, call.args[0].shape)
    # All terms share the table, and it is made only if one needs it.
    senders = functools.cache(lambda: _senders(call, positions, rank))

    terms = []
    for term in update.jacobian.terms:
        aligned, index = _align_with_result(call, positions, term)
        data = aligned.expanded(update.shape)
        table = senders() if has_long_rows(data, rank) else None
        if table is None:
            placed = jax.vmap(_tangent_map(call, _update_argument(call)))(data)
        else:
            placed = summed_rows(data, rank, table, call.context.kernels)
        terms += tidy(placed, index)
    return terms


@rule_for("dynamic_update_slice", *(families.SCATTERS - {"scatter-mul"}))
def scatter(call: Call) -> Result:
    """Gives each element the directions that it had, and those of the updates that it receives."""
    update_argument = _update_argument(call)
    operand = call.args[0]
    update = call.args[update_argument]
    applies_function = call.node.name == "scatter" and call.params["update_jaxpr"] is not None
    if applies_function or not operand.size or not update.size:
        return linear_map(call)

    positions = []
    for argument in range(1, len(call.args)):
        if argument == update_argument:
            continue
        known = call.known(argument)
        if known is None:
            return onto_edges(call) or linear_map(call)
        positions.append(known)

    value = call.primal()
    terms = []
    if is_jet(operand):
        terms += _terms_from_operand(call, operand)
    if is_jet(update):
        terms += _terms_from_updates(call, positions, update)
    return JetArray.of(value, Jacobian.of(value.shape, terms), scatter_laplacian(call))
