"""The rules of Flax's own layers. Each is plain JAX code, in which the passes find the kernels."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes

from flaxlap._src.custom import jets
from flaxlap._src.nnx import functional


def _is_flaxs(fn: object, name: str) -> bool:
    """Whether `fn` is the function of that name as Flax wrote it, whenever a patch was made."""
    return (
        inspect.isfunction(fn)
        and fn.__code__.co_qualname == name
        and fn.__globals__.get("__name__", "").startswith("flax.nnx.")
    )


def own_code(layer: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Exact by construction. It gives `explain` and error messages the layer's path."""
    return jets.apply(layer, *args, **kwargs)


def _is_real_float(*types: jax.typing.DTypeLike | None) -> bool:
    return all(dtype is None or jnp.issubdtype(dtype, jnp.floating) for dtype in types)


def _has_usual_axes(layer: nnx.GroupNorm, rank: int) -> bool:
    """Flax lays its statistics out for one batch axis; with other axes only its own code is the truth."""
    usual = [*range(1, rank)]
    axes = usual if layer.reduction_axes is None else np.atleast_1d([layer.reduction_axes]).ravel().tolist()
    return layer.feature_axis == -1 and {a + rank if a < 0 else a for a in axes} == {*usual}


def group_norm(layer: nnx.GroupNorm, x: Any, *, mask: jax.Array | None = None) -> Any:
    """Flax repeats each group's statistics over its channels, which hides that this is a norm."""
    if not (
        _is_flaxs(type(layer).__call__, "GroupNorm.__call__")
        and _is_flaxs(layer.promote_dtype, "promote_dtype")
        and mask is None
        and layer.axis_name is None
        and isinstance(layer.epsilon, (int, float, np.floating))
        and _has_usual_axes(layer, x.ndim)
        and math.prod(x.shape)
    ):
        return NotImplemented
    parameters = [p[...] if p else None for p in (layer.scale, layer.bias)]
    if not _is_real_float(x.dtype, layer.dtype, *(jnp.result_type(p) for p in parameters if p is not None)):
        return NotImplemented
    groups, size, shape = layer.num_groups, layer.group_size, x.shape

    def normalize(x: jax.Array) -> jax.Array:
        dtype = dtypes.canonicalize_dtype(x, *parameters, dtype=layer.dtype)
        scale, bias = (None if p is None else jnp.asarray(p, dtype) for p in parameters)
        x = x.astype(dtype)
        wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32

        def by_group(array: jax.Array) -> jax.Array:
            split = array.astype(wide).reshape(len(array), -1, groups, size)
            return split.swapaxes(1, 2).reshape(len(array), groups, -1)

        y = by_group(x)
        y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + float(layer.epsilon))
        if scale is not None:
            y *= by_group(jnp.broadcast_to(scale.ravel(), (1, *shape[1:])))
        y = y.reshape(len(y), groups, -1, size).swapaxes(1, 2).reshape(shape)
        if bias is not None:
            y += jnp.expand_dims(bias.astype(wide).ravel(), range(y.ndim - 1))
        return y.astype(x.dtype)

    return jets.apply(normalize, x)


def _attention_fn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """Replaces only Flax's call of `jax.nn.dot_product_attention`, whose softmax is in float32."""
    known = {"mask", "is_causal", "dtype", "precision", "module", "deterministic", "broadcast_dropout"}
    query, key, value = dtypes.promote_dtype((query, key, value), dtype=options["dtype"])
    if (
        options["dropout_rate"] != 0
        or options["module"] is not None
        or options.keys() - known - {"dropout_rate", "dropout_rng"}
        or not _is_real_float(query.dtype)
        or not query.size * key.size
    ):
        return nnx.dot_product_attention(query, key, value, **options)
    mask, batch = options["mask"], query.shape[:-3]
    if mask is not None:
        # Flax flattens the batch axes of the mask, so only their product counts.
        last = (1, 1, 1, *mask.shape)[-3:]
        mask = jnp.asarray(mask, bool).reshape(*(batch if mask.size > math.prod(last) else ()), *last)
    if options.get("is_causal"):
        causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = causal if mask is None else mask & jnp.expand_dims(causal, range(mask.ndim - 2))
    if (repeats := query.shape[-2] // key.shape[-2]) > 1:
        key, value = (jnp.repeat(x, repeats, -2) for x in (key, value))
    return functional.attend(query, key, value, None, mask)


def multi_head_attention(layer: nnx.MultiHeadAttention, /, *args: Any, **kwargs: Any) -> Any:
    if not (
        _is_flaxs(type(layer).__call__, "MultiHeadAttention.__call__")
        and _is_flaxs(vars(layer).get("attention_fn"), "dot_product_attention")
        and not hasattr(type(layer), "attention_fn")
        and layer.precision is None
    ):
        return NotImplemented
    layer.attention_fn = _attention_fn  # the rule's own copy of the layer
    return own_code(layer, *args, **kwargs)


RULES: dict[type, Callable[..., Any]] = {
    **dict.fromkeys(
        (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.LayerNorm, nnx.RMSNorm), own_code
    ),
    nnx.GroupNorm: group_norm,
    nnx.MultiHeadAttention: multi_head_attention,
}
