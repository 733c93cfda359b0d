"""MultiHeadAttention. Its projections and QK norms use their own rules; the core has a closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flaxlap._src.custom import jets
from flaxlap._src.nnx.interceptor import register_layer_rule
from flaxlap._src.rules.closed_forms import attention_p


def attention_operands(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: Any, mask: Any
) -> list[jax.Array]:
    """The operands of the closed form: one rank, one dtype of at least 32 bits, and a key for each head."""
    arrays: list[Any] = [query, key, value, 0.0 if bias is None else bias]
    dtype = jnp.float64 if jnp.result_type(query, key, value) == jnp.float64 else jnp.float32
    arrays = [jnp.asarray(x, dtype) for x in arrays] + [jnp.asarray(True if mask is None else mask, bool)]
    if (copies := query.shape[-2] // key.shape[-2]) > 1:
        arrays[1:3] = [jnp.repeat(x, copies, -2) for x in arrays[1:3]]
    rank = max(x.ndim for x in arrays)
    return [jnp.expand_dims(x, range(rank - x.ndim)) for x in arrays]


def _attention_fn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    dtype = options["dtype"] or jnp.result_type(query, key, value)
    drops = options["dropout_rate"] > 0 and not options["deterministic"]
    mask = options["mask"]
    if (
        drops
        or not jnp.issubdtype(dtype, jnp.floating)
        or jnp.ndim(0 if mask is None else mask) > max(query.ndim, 4)
    ):
        return nnx.dot_product_attention(query, key, value, **options)
    if options.get("is_causal"):
        causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = (
            causal if mask is None else jnp.where(mask, jnp.expand_dims(causal, range(mask.ndim - 2)), False)
        )
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    out = attention_p(*attention_operands(query, key, value, None, mask))
    return out.reshape(*query.shape[:-1], value.shape[-1]).astype(dtype)


@register_layer_rule(nnx.MultiHeadAttention)
def multi_head_attention(layer: nnx.MultiHeadAttention, *args: Any, **kwargs: Any) -> Any:
    if layer.attention_fn is not nnx.dot_product_attention or layer.precision is not None:
        return NotImplemented
    layer.attention_fn = _attention_fn  # the rule's own copy of the layer
    return jets.apply(layer, *args, **kwargs)
