"""Normalisation and attention as single operations, whose jets take one pass over the Jacobian."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, derivatives_of, is_jet, value_of
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call
from flaxlap._src.kernels.attention import attention as attention_op
from flaxlap._src.kernels.norm import layer_norm, rms_norm
from flaxlap._src.rules import operands
from flaxlap._src.rules.staging import Staged


def _unit_and_inverse(x: jax.Array, epsilon: jax.Array, centred: bool) -> tuple[jax.Array, jax.Array]:
    x = x - jnp.mean(x, -1, keepdims=True) if centred else x
    inverse = lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
    return x * inverse, inverse


def _normalize(x: jax.Array, scale: jax.Array, epsilon: jax.Array, *, centred: bool) -> jax.Array:
    return _unit_and_inverse(x, epsilon, centred)[0] * scale


# Over the last axis of a real x. All operands have one rank and one dtype.
normalize_p = Staged("normalize", _normalize)


@normalize_p.closed_form
def normalization(call: Call) -> Any:
    (x, scale, epsilon), centred = call.args, call.params["centred"]
    if is_jet(scale) or is_jet(epsilon) or not x.jacobian.terms:
        return NotImplemented
    unit, inverse = _unit_and_inverse(x.value, epsilon, centred)
    value = unit * scale
    index = x.jacobian.cover([x.ndim - 1])
    weights = operands.weights(call.context.metric, index, value.shape, x.dtype)
    if weights is None:
        return NotImplemented
    shared = (1,) * (x.ndim - 1) + x.shape[-1:]
    jacobian, laplacian = (layer_norm if centred else rms_norm)(
        call.context.kernels,
        jacobian=operands.slots_by_rows(x.jacobian.onto(index, x.dtype), value.shape),
        unit=operands.as_rows(unit, value.shape),
        inverse=operands.as_rows(inverse, (*value.shape[:-1], 1)),
        laplacian=operands.as_rows(x.laplacian, value.shape),
        scale=operands.as_rows(scale, shared if math.prod(scale.shape[:-1]) == 1 else value.shape),
        **weights,
    )
    term = Term(jacobian.reshape(len(index), *value.shape), index)
    return JetArray(value, (Jacobian.of(value.shape, [term]), laplacian.reshape(value.shape)))


def _batched(*arrays: jax.Array) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-3] for x in arrays))
    return [jnp.broadcast_to(x, batch + x.shape[-3:]) for x in arrays]


def _probabilities(query: jax.Array, key: jax.Array, bias: jax.Array, mask: jax.Array) -> jax.Array:
    scores = jnp.einsum("...ihd,...jhd->...hij", query, key) * query.shape[-1] ** -0.5 + bias
    # A finite floor, as in Flax, so that a row with nothing left attends evenly.
    scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def _mix(probabilities: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.einsum("...hij,...jhe->...ihe", probabilities, value)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array, mask: jax.Array) -> jax.Array:
    query, key, value, bias, mask = _batched(query, key, value, bias, mask)
    return _mix(_probabilities(query, key, bias, mask), value)


# On query [..., N, H, D], key [..., M, H, D], value [..., M, H, E], and bias and mask that broadcast to
# [..., H, N, M]. All have one rank, and all but the boolean mask one real dtype.
attention_p = Staged("attention", attend)


def _over_batch(fn: Callable[..., Any], rank: int, slotted: set[str], arrays: dict[str, jax.Array]) -> Any:
    axes = {name: int(name in slotted) for name in arrays}
    mapped = lambda named: fn(**named)
    for _ in range(rank):
        mapped = jax.vmap(mapped, in_axes=(axes,), out_axes=(1, 0))
    return mapped(arrays)


def _slots_and_laplacian(x: Any, index: Index, shape: Shape) -> tuple[jax.Array, jax.Array]:
    jacobian, laplacian = derivatives_of(x)
    data = jacobian.broadcast_to(shape).onto(index, x.dtype)
    return data, jnp.zeros(shape, x.dtype) if laplacian is None else jnp.broadcast_to(laplacian, shape)


def _attention_index(query: Any, key: Any, value: Any, bias: Any) -> Index | None:
    """The kernel's slots; None if each query depends on far fewer inputs than all of them do."""
    rank = query.ndim - 3
    query_axes = [(query, rank), (key, None), (value, None), (bias, rank + 1)]
    live = [(x.jacobian, axis) for x, axis in query_axes if is_jet(x) and x.jacobian.terms]
    if not live:
        return None
    last = set(range(rank, rank + 3))
    index = support.union([jacobian.cover(last) for jacobian, _ in live])
    needed = sum(len(jacobian.cover(last - {axis})) for jacobian, axis in live)
    return index if len(index) <= 2 * needed else None


def attention_derivatives(
    context: Context, probabilities: jax.Array, query: Any, key: Any, value: Any, bias: Any, mask: MaybeArray
) -> Derivatives | None:
    """Of probabilities @ value, for operands as `attention_p` has them; None if the kernel does not suit."""
    index = _attention_index(query, key, value, bias)
    weights = None if index is None else operands.diagonal_weights(context.metric, index, query.dtype)
    if index is None or weights is None or (weights and not support.is_uniform(index)):
        return None
    batch = probabilities.shape[:-3]

    def as_scores(x: Any) -> Shape:
        return (*batch, x.shape[-3], *probabilities.shape[-2:])

    arrays = {"probabilities": probabilities}
    for name, x in {"query": query, "key": key, "value": value}.items():
        shape = batch + x.shape[-3:]
        arrays[name] = jnp.broadcast_to(value_of(x), shape)
        arrays[f"{name}_jacobian"], arrays[f"{name}_laplacian"] = _slots_and_laplacian(x, index, shape)
    if is_jet(bias):
        arrays["bias_jacobian"], arrays["bias_laplacian"] = _slots_and_laplacian(bias, index, as_scores(bias))
    if mask is not None:
        arrays["mask"] = jnp.broadcast_to(mask, as_scores(mask))

    kernel = functools.partial(attention_op, context.kernels, **weights)
    slotted = {name for name in arrays if "jacobian" in name}
    jacobian, laplacian = _over_batch(kernel, len(batch), slotted, arrays)
    return Jacobian.of(laplacian.shape, [Term(jacobian, index)]), laplacian


@attention_p.closed_form
def attention(call: Call) -> Any:
    if not all(x.size for x in call.values):
        return NotImplemented
    query, key, value, bias, mask = _batched(*call.values)
    probabilities = _probabilities(query, key, bias, mask)
    hides = math.prod(mask.shape[-3:]) > 1 or not np.all(call.context.constants.value(call.args[4]))
    q, k, v, b, _ = call.args
    derivatives = attention_derivatives(call.context, probabilities, q, k, v, b, mask if hides else None)
    return NotImplemented if derivatives is None else JetArray(_mix(probabilities, value), derivatives)
