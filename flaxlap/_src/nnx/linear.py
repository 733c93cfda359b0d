"""Affine layers: J' = J kernel and L' = L kernel, with no curvature."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from flaxlap._src.custom import jets
from flaxlap._src.nnx.interceptor import register_layer_rule


@register_layer_rule(nnx.Linear)
def linear(layer: nnx.Linear, inputs: Any, out_sharding: Any = None) -> Any:
    """The product stays pending, so that the next activation joins its kernel."""
    if layer.dot_general is not lax.dot_general or out_sharding is not None:
        return NotImplemented

    def affine(x: jax.Array) -> jax.Array:
        bias = None if layer.bias is None else layer.bias[...]
        x, kernel, bias = layer.promote_dtype((x, layer.kernel[...], bias), dtype=layer.dtype)
        numbers = ((x.ndim - 1,), (0,)), ((), ())
        y = lax.dot_general(x, kernel, numbers, layer.precision, layer.preferred_element_type)
        return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))

    return jets.apply(affine, inputs)


# Each of the layers below is one product, whose primitive rule is already its closed form. Their rules
# vouch that the product is the stock one, and give `explain` and error messages the layer's path.


@register_layer_rule(nnx.LinearGeneral)
def linear_general(layer: nnx.LinearGeneral, *args: Any, **kwargs: Any) -> Any:
    stock = layer.dot_general in (None, lax.dot_general) and layer.dot_general_cls is None
    return jets.apply(layer, *args, **kwargs) if stock else NotImplemented


@register_layer_rule(nnx.Einsum)
def einsum(layer: nnx.Einsum, *args: Any, **kwargs: Any) -> Any:
    return jets.apply(layer, *args, **kwargs) if layer.einsum_op is jnp.einsum else NotImplemented


@register_layer_rule(nnx.Conv)
def convolution(layer: nnx.Conv, *args: Any, **kwargs: Any) -> Any:
    stock = layer.conv_general_dilated is lax.conv_general_dilated
    return jets.apply(layer, *args, **kwargs) if stock else NotImplemented
