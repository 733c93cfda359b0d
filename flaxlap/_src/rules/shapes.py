"""The rules of operations that rearrange elements. Each does to a term's index what it does to its data."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian, concatenate
from flaxlap._src.algebra.jet import JetArray, derivatives_of, full_laplacian, is_jet
from flaxlap._src.algebra.support import DEAD, Index
from flaxlap._src.algebra.term import tidy
from flaxlap._src.interpret.context import Call, Result, rule_for


def with_jacobian(call: Call, jacobian: Jacobian) -> JetArray:
    """Completes the result of a primitive that is linear in all of its jets, given its Jacobian."""
    value = call.primal()
    if all(jet.laplacian is None for jet in call.jets):
        return JetArray.of(value, jacobian, None)
    laplacians = [full_laplacian(arg) for arg in call.args]
    return JetArray.of(value, jacobian, call.bind(*laplacians))


def _with_jacobian_and_square(call: Call, jacobian: Jacobian) -> JetArray:
    """Completes the result of a primitive that only moves or repeats elements.

    Such a primitive does the same to <J, W J>, so if that is known for the operand, it stays known.
    """
    x = call.jets[0]
    result = with_jacobian(call, jacobian)
    if x.known_square is None:
        return result
    square = call.bind(jnp.broadcast_to(x.known_square, x.shape))
    return JetArray(result.value, result.jacobian, result.laplacian, square)


@rule_for("reshape", "squeeze")
def reshape(call: Call) -> Result:
    jacobian = call.jets[0].jacobian
    # `lax.reshape` can transpose its operand first.
    if call.node.name == "reshape" and call.params["dimensions"]:
        jacobian = jacobian.transpose(call.params["dimensions"])
    jacobian = jacobian.reshape(call.node.results[0].shape)
    return _with_jacobian_and_square(call, jacobian)


@rule_for("broadcast_in_dim")
def broadcast(call: Call) -> Result:
    axes = call.params["broadcast_dimensions"]
    # `place_axes` needs the axes in ascending order.
    jacobian = call.jets[0].jacobian.transpose(np.argsort(axes).tolist())
    jacobian = jacobian.place_axes(call.node.results[0].shape, sorted(axes))
    return _with_jacobian_and_square(call, jacobian)


@rule_for("transpose")
def transpose(call: Call) -> Result:
    jacobian = call.jets[0].jacobian.transpose(call.params["permutation"])
    return _with_jacobian_and_square(call, jacobian)


def _reversed_along(jacobian: Jacobian, axis: int) -> Jacobian:
    # The first axis of a term's data and index is that of the slots.
    backwards = (slice(None),) * (axis + 1) + (slice(None, None, -1),)
    return jacobian.select(axis, jacobian.shape[axis], lambda array: array[backwards])


@rule_for("rev")
def reverse(call: Call) -> Result:
    jacobian = call.jets[0].jacobian
    for axis in call.params["dimensions"]:
        jacobian = _reversed_along(jacobian, axis)
    return with_jacobian(call, jacobian)


@rule_for("tile")
def tile(call: Call) -> Result:
    """Broadcasts along a new axis in front of each axis, and then merges each such pair."""
    x = call.jets[0]
    interleaved_shape = []
    for repeats, size in zip(call.params["reps"], x.shape):
        interleaved_shape += [repeats, size]
    jacobian = x.jacobian.place_axes(tuple(interleaved_shape), range(1, 2 * x.ndim, 2))
    return with_jacobian(call, jacobian.reshape(call.node.results[0].shape))


@rule_for("slice")
def static_slice(call: Call) -> Result:
    jacobian = call.jets[0].jacobian
    starts = call.params["start_indices"]
    stops = call.params["limit_indices"]
    strides = call.params["strides"] or [1] * len(starts)
    for axis, (start, stop, stride) in enumerate(zip(starts, stops, strides)):
        jacobian = jacobian.slice(axis, start, stop, stride)
    return with_jacobian(call, jacobian)


@rule_for("split", "unstack")
def split(call: Call) -> Result:
    x = call.jets[0]
    axis = call.params["axis"]
    values = call.primals()
    laplacians = [None] * len(values) if x.laplacian is None else call.node.apply(x.laplacian)
    # `unstack` has no sizes: it takes one position for each result, and drops the axis.
    sizes = call.params.get("sizes", [1] * len(values))
    results = []
    start = 0
    for value, laplacian, size in zip(values, laplacians, sizes):
        stop = start + int(size)
        jacobian = x.jacobian.slice(axis, start, stop).reshape(value.shape)
        results.append(JetArray.of(value, jacobian, laplacian))
        start = stop
    return results


@rule_for("concatenate")
def join(call: Call) -> Result:
    parts = [derivatives_of(x)[0] for x in call.args]
    jacobian = concatenate(parts, call.params["dimension"], call.node.results[0].dtype)
    return with_jacobian(call, jacobian)


def _pad_index(index: Index, axis: int, padding: tuple[int, int, int], padded_size: int) -> Index:
    """Pads an index along one axis of the value, with dead slots."""
    size = index.shape[axis + 1]
    if size <= 1:
        # One index can serve all positions along this axis, because the data are padded with zeros.
        return index
    low, _, interior = padding
    source, offset = np.divmod(np.arange(padded_size) - low, interior + 1)
    is_from_operand = (offset == 0) & (source >= 0) & (source < size)
    later_axes = index.ndim - axis - 2
    is_from_operand = is_from_operand.reshape(-1, *[1] * later_axes)
    return np.where(is_from_operand, index.take(source, axis + 1, mode="clip"), DEAD)


@rule_for("pad")
def pad(call: Call) -> Result:
    x, fill = call.args
    result = call.node.results[0]
    config = call.params["padding_config"]
    padded_axes = [axis for axis, amounts in enumerate(config) if any(amounts)]
    zero = jnp.zeros((), result.dtype)

    jacobian = Jacobian(result.shape)
    operand_jacobian, _ = derivatives_of(x)
    for term in operand_jacobian.terms:
        data = lax.pad(term.expanded(x.shape, padded_axes), zero, [(0, 0, 0), *config])
        index = term.index
        for axis in padded_axes:
            index = _pad_index(index, axis, config[axis], result.shape[axis])
        jacobian += Jacobian.of(result.shape, tidy(data, index))
    if is_jet(fill):
        is_padding = lax.pad(jnp.zeros(x.shape, bool), True, config)
        jacobian += fill.jacobian.where(is_padding)
    return with_jacobian(call, jacobian)
