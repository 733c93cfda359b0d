"""LayerNorm, RMSNorm and GroupNorm, through one closed form over the last axis."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flaxlap._src.custom import jets
from flaxlap._src.nnx.interceptor import register_layer_rule
from flaxlap._src.rules.closed_forms import normalize_p


def _axes(axes: Any, rank: int) -> list[int]:
    return sorted({axis % rank for axis in np.atleast_1d(axes).tolist()})


def _normalize(x: jax.Array, scale: jax.Array, axes: Sequence[int], epsilon: Any, centred: bool) -> jax.Array:
    """Over any axes; `scale` has the rank of `x`."""
    last = range(x.ndim - len(axes), x.ndim)
    moved, scale = jnp.moveaxis(x, axes, last), jnp.moveaxis(scale, axes, last)
    kept, size = moved.shape[: last.start], math.prod(moved.shape[last.start :])
    scale = jnp.broadcast_to(scale, scale.shape[: last.start] + moved.shape[last.start :])
    flat = normalize_p(
        moved.reshape(*kept, size),
        scale.reshape(*scale.shape[: last.start], size),
        jnp.full((1,) * (len(kept) + 1), epsilon, x.dtype),
        centred=centred,
    )
    return jnp.moveaxis(flat.reshape(moved.shape), last, axes)


def _rule(
    layer: Any, x: Any, reduced: Sequence[int], features: Sequence[int], centred: bool, groups: int = 0
) -> Any:
    """With `groups`, the last axis is split in two first, and `reduced` counts the split axes."""
    parameters = [None if p is None else p[...] for p in (layer.scale, getattr(layer, "bias", None))]
    dtypes = [x.dtype, layer.dtype, *(p.dtype for p in parameters if p is not None)]
    real = all(dtype is None or jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    if layer.axis_name is not None or not real or not math.prod(x.shape):
        return NotImplemented
    feature_shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]

    def grouped(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], groups, -1) if groups else array

    def normalize(x: jax.Array) -> jax.Array:
        x, scale, bias = layer.promote_dtype((x, *parameters), dtype=layer.dtype)
        result_type = layer.dtype or jnp.result_type(*(a for a in (x, scale, bias) if a is not None))
        wide = jnp.float64 if jnp.dtype(result_type) == jnp.float64 else jnp.float32
        scale = jnp.ones(feature_shape, wide) if scale is None else scale.astype(wide).reshape(feature_shape)
        y = _normalize(grouped(x.astype(wide)), grouped(scale), reduced, layer.epsilon, centred).reshape(
            x.shape
        )
        return (y if bias is None else y + bias.astype(wide).reshape(feature_shape)).astype(result_type)

    return jets.apply(normalize, x)


@register_layer_rule(nnx.LayerNorm)
def layer_norm(layer: nnx.LayerNorm, x: Any, *, mask: Any = None) -> Any:
    if mask is not None:
        return NotImplemented
    return _rule(
        layer, x, _axes(layer.reduction_axes, x.ndim), _axes(layer.feature_axes, x.ndim), centred=True
    )


@register_layer_rule(nnx.RMSNorm)
def rms_norm(layer: nnx.RMSNorm, x: Any, mask: Any = None) -> Any:
    if mask is not None:
        return NotImplemented
    return _rule(
        layer, x, _axes(layer.reduction_axes, x.ndim), _axes(layer.feature_axes, x.ndim), centred=False
    )


@register_layer_rule(nnx.GroupNorm)
def group_norm(layer: nnx.GroupNorm, x: Any, *, mask: Any = None) -> Any:
    # Flax lays its statistics out for one batch axis; with other axes only its own code is the truth.
    usual = list(range(1, x.ndim))
    if (
        mask is not None
        or x.ndim < 2
        or (layer.reduction_axes is not None and _axes(layer.reduction_axes, x.ndim) != usual)
    ):
        return NotImplemented
    return _rule(layer, x, [*usual[:-1], x.ndim], [x.ndim - 1], centred=True, groups=layer.num_groups)
