"""Operations that rearrange elements. Each does to the index what it does to the data."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian, concatenate
from flaxlap._src.algebra.jet import JetArray, derivatives_of, full_laplacian, is_jet, linear
from flaxlap._src.algebra.support import DEAD
from flaxlap._src.algebra.term import expand, tidy
from flaxlap._src.interpret.context import Call, Result, rule_for


def with_jacobian(call: Call, jacobian: Jacobian) -> JetArray:
    """The result of a primitive that is linear in all of its jets."""
    curved = any(jet.laplacian is not None for jet in call.jets)
    return JetArray.of(
        call.primal(), jacobian, call.bind(*map(full_laplacian, call.args)) if curved else None
    )


def _repeated(call: Call, jacobian: Jacobian) -> JetArray:
    """The same for one that only moves or repeats elements, and so does the same to their squares."""
    x, jet = call.jets[0], with_jacobian(call, jacobian)
    square = linear(lambda known: call.bind(jnp.broadcast_to(known, x.shape)), x.known_square)
    return JetArray(jet.value, jet.jacobian, jet.laplacian, square)


@rule_for("reshape", "squeeze")
def reshape(call: Call) -> Result:
    jacobian, order = call.jets[0].jacobian, call.node.name == "reshape" and call.params["dimensions"]
    return _repeated(
        call, (jacobian.transpose(order) if order else jacobian).reshape(call.node.results[0].shape)
    )


@rule_for("broadcast_in_dim")
def broadcast(call: Call) -> Result:
    axes = call.params["broadcast_dimensions"]
    jacobian = call.jets[0].jacobian.transpose(np.argsort(axes).tolist())
    return _repeated(call, jacobian.place_axes(call.node.results[0].shape, sorted(axes)))


@rule_for("transpose")
def transpose(call: Call) -> Result:
    return _repeated(call, call.jets[0].jacobian.transpose(call.params["permutation"]))


@rule_for("rev")
def reverse(call: Call) -> Result:
    jacobian = call.jets[0].jacobian
    for axis in call.params["dimensions"]:
        backwards = (slice(None),) * (axis + 1) + (slice(None, None, -1),)
        jacobian = jacobian.select(axis, jacobian.shape[axis], lambda array, at=backwards: array[at])
    return with_jacobian(call, jacobian)


@rule_for("tile")
def tile(call: Call) -> Result:
    x = call.jets[0]
    interleaved = tuple(itertools.chain(*zip(call.params["reps"], x.shape)))
    jacobian = x.jacobian.place_axes(interleaved, range(1, 2 * x.ndim, 2))
    return with_jacobian(call, jacobian.reshape(call.node.results[0].shape))


@rule_for("slice")
def static_slice(call: Call) -> Result:
    jacobian, p = call.jets[0].jacobian, call.params
    for axis, bounds in enumerate(zip(p["start_indices"], p["limit_indices"])):
        jacobian = jacobian.slice(axis, *bounds, p["strides"][axis] if p["strides"] else 1)
    return with_jacobian(call, jacobian)


@rule_for("split", "unstack")
def split(call: Call) -> Result:
    values, x, axis = call.primals(), call.jets[0], call.params["axis"]
    edges = np.cumsum([0, *call.params.get("sizes", [1] * len(values))]).tolist()
    laplacians = [None] * len(values) if x.laplacian is None else call.node.apply(x.laplacian)
    return [
        JetArray.of(value, x.jacobian.slice(axis, start, stop).reshape(value.shape), laplacian)
        for value, laplacian, start, stop in zip(values, laplacians, edges, edges[1:])
    ]


@rule_for("concatenate")
def join(call: Call) -> Result:
    parts = [derivatives_of(x)[0] for x in call.args]
    return with_jacobian(call, concatenate(parts, call.params["dimension"], call.node.results[0].dtype))


@rule_for("pad")
def pad(call: Call) -> Result:
    value, (x, fill), config = call.node.results[0], call.args, call.params["padding_config"]
    jacobian = Jacobian(value.shape)
    zero = jnp.zeros((), value.dtype)
    padded_axes = [axis for axis, amounts in enumerate(config) if any(amounts)]
    for term in derivatives_of(x)[0].terms:
        data = lax.pad(term.expanded(x.shape, padded_axes), zero, [(0, 0, 0), *config])
        index = term.index
        for axis in padded_axes:
            if index.shape[axis + 1] > 1:
                low, _, gap = config[axis]
                source, rest = np.divmod(np.arange(value.shape[axis]) - low, gap + 1)
                inside = (rest == 0) & (source >= 0) & (source < x.shape[axis])
                inside = inside.reshape(-1, *[1] * (value.ndim - axis - 1))
                index = np.where(
                    inside, expand(index, x.shape, [axis]).take(source, axis + 1, mode="clip"), DEAD
                )
        jacobian += Jacobian.of(value.shape, tidy(data, index))
    if is_jet(fill):
        outside = lax.pad(jnp.zeros(x.shape, bool), True, config)
        jacobian += fill.jacobian.where(outside)
    return with_jacobian(call, jacobian)
