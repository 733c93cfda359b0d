"""The rules of Flax's own layers. Each is plain JAX code, in which the passes find the kernels."""

import functools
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

# `_attention_fn` knows what these options of `nnx.dot_product_attention` mean. It leaves any other to Flax.
_KNOWN_ATTENTION_OPTIONS = frozenset(
    {
        "broadcast_dropout",
        "deterministic",
        "dropout_rate",
        "dropout_rng",
        "dtype",
        "is_causal",
        "mask",
        "module",
        "precision",
    }
)


def _is_flax_function(fn: object, name: str) -> bool:
    """Tells whether `fn` is the function of that name as Flax wrote it.

    It looks at the code itself, and so also notices a patch that was made before this module loaded.
    """
    return (
        inspect.isfunction(fn)
        and fn.__code__.co_qualname == name
        and fn.__globals__.get("__name__", "").startswith("flax.nnx.")
    )


def run_layer(layer: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Carries jets through the layer's code as it stands, which is exact by construction.

    The use of such a rule is that `explain` and error messages get the layer's path.
    """
    return jets.apply(layer, *args, **kwargs)


def _are_real_floats(*types: jax.typing.DTypeLike | None) -> bool:
    return all(dtype is None or jnp.issubdtype(dtype, jnp.floating) for dtype in types)


def _has_usual_axes(layer: nnx.GroupNorm, rank: int) -> bool:
    """Tells whether the features come last, and the norm is over all axes but the first.

    Flax lays its statistics out for one batch axis. With other axes, only its code says what the result is.
    """
    if layer.reduction_axes is None:
        return layer.feature_axis == -1
    given_axes = np.atleast_1d([layer.reduction_axes]).ravel().tolist()
    reduced_axes = {axis + rank if axis < 0 else axis for axis in given_axes}
    return layer.feature_axis == -1 and reduced_axes == set(range(1, rank))


def _normalize_groups(
    layer: nnx.GroupNorm, scale: jax.Array | None, bias: jax.Array | None, x: jax.Array
) -> jax.Array:
    """Computes a group norm as a layer norm over the last axis of an array [batch, group, the rest]."""
    shape = x.shape
    groups = layer.num_groups
    group_size = layer.group_size
    dtype = dtypes.canonicalize_dtype(x, scale, bias, dtype=layer.dtype)
    if scale is not None:
        scale = jnp.asarray(scale, dtype)
    if bias is not None:
        bias = jnp.asarray(bias, dtype)
    x = x.astype(dtype)
    working_dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32

    def by_group(array: jax.Array) -> jax.Array:
        split = array.astype(working_dtype).reshape(len(array), -1, groups, group_size)
        return split.swapaxes(1, 2).reshape(len(array), groups, -1)

    y = by_group(x)
    y -= y.mean(-1, keepdims=True)
    variance = (y * y).mean(-1, keepdims=True)
    y *= jax.lax.rsqrt(variance + float(layer.epsilon))
    if scale is not None:
        scale_of_sample = jnp.broadcast_to(scale.ravel(), (1, *shape[1:]))
        y *= by_group(scale_of_sample)

    y = y.reshape(len(y), groups, -1, group_size)
    y = y.swapaxes(1, 2).reshape(shape)
    if bias is not None:
        y += jnp.expand_dims(bias.astype(working_dtype).ravel(), range(y.ndim - 1))
    return y.astype(x.dtype)


def group_norm(layer: nnx.GroupNorm, x: Any, *, mask: jax.Array | None = None) -> Any:
    """Computes `nnx.GroupNorm` in a way that the passes recognise as a norm.

    Flax repeats each group's statistics over its channels, which hides that this is one.
    """
    is_usual = (
        _is_flax_function(type(layer).__call__, "GroupNorm.__call__")
        and _is_flax_function(layer.promote_dtype, "promote_dtype")
        and mask is None
        and layer.axis_name is None
        and isinstance(layer.epsilon, (int, float, np.floating))
        and _has_usual_axes(layer, x.ndim)
        and math.prod(x.shape) != 0
    )
    if not is_usual:
        return NotImplemented
    scale = layer.scale[...] if layer.scale else None
    bias = layer.bias[...] if layer.bias else None
    parameter_dtypes = [jnp.result_type(parameter) for parameter in (scale, bias) if parameter is not None]
    if not _are_real_floats(x.dtype, layer.dtype, *parameter_dtypes):
        return NotImplemented
    return jets.apply(functools.partial(_normalize_groups, layer, scale, bias), x)


def _attention_mask(query: jax.Array, key: jax.Array, options: dict[str, Any]) -> jax.Array | None:
    """Combines the options `mask` and `is_causal` into one mask, as `functional.attend` takes it."""
    mask = options["mask"]
    if mask is not None:
        # Flax flattens the batch axes of the mask, so only their product counts.
        shape_of_sample = (1, 1, 1, *mask.shape)[-3:]
        is_batched = mask.size > math.prod(shape_of_sample)
        batch_shape = query.shape[:-3] if is_batched else ()
        mask = jnp.asarray(mask, bool).reshape(*batch_shape, *shape_of_sample)
    if not options.get("is_causal"):
        return mask
    causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
    if mask is None:
        return causal
    return mask & jnp.expand_dims(causal, range(mask.ndim - 2))


def _attention_fn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """Stands in for `nnx.dot_product_attention`.

    It differs only where Flax would call `jax.nn.dot_product_attention`, whose softmax is in float32.
    """
    query, key, value = dtypes.promote_dtype((query, key, value), dtype=options["dtype"])
    is_plain = (
        options["dropout_rate"] == 0
        and options["module"] is None
        and options.keys() <= _KNOWN_ATTENTION_OPTIONS
        and _are_real_floats(query.dtype)
        and query.size * key.size != 0
    )
    if not is_plain:
        return nnx.dot_product_attention(query, key, value, **options)
    mask = _attention_mask(query, key, options)
    query_heads_per_key_head = query.shape[-2] // key.shape[-2]
    if query_heads_per_key_head > 1:
        key = jnp.repeat(key, query_heads_per_key_head, -2)
        value = jnp.repeat(value, query_heads_per_key_head, -2)
    return functional.attend(query, key, value, None, mask)


def multi_head_attention(layer: nnx.MultiHeadAttention, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `nnx.MultiHeadAttention` with `_attention_fn`, unless the user has changed how it attends."""
    is_usual = (
        _is_flax_function(type(layer).__call__, "MultiHeadAttention.__call__")
        and _is_flax_function(vars(layer).get("attention_fn"), "dot_product_attention")
        and not hasattr(type(layer), "attention_fn")
        and layer.precision is None
    )
    if not is_usual:
        return NotImplemented
    # A rule gets a copy of the layer, so this does not change the user's.
    layer.attention_fn = _attention_fn
    return run_layer(layer, *args, **kwargs)


RULES: dict[type, Callable[..., Any]] = {
    nnx.Linear: run_layer,
    nnx.LinearGeneral: run_layer,
    nnx.Einsum: run_layer,
    nnx.Conv: run_layer,
    nnx.LayerNorm: run_layer,
    nnx.RMSNorm: run_layer,
    nnx.GroupNorm: group_norm,
    nnx.MultiHeadAttention: multi_head_attention,
}
