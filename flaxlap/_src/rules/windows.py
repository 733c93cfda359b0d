"""The rules of convolution and pooling, which keep a sparse Jacobian local.

A tap is one position in the window. Each operation is written as a sum of shifted copies of its operand, one
for each tap, so that an element of the result depends only on the directions in its window.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.interpret import pipeline
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.rules.generic import bilinear_map, linear_map

# Pooling pads with a value that cannot change the result.
_NEUTRAL = {"reduce_window_sum": 0, "reduce_window_max": -jnp.inf, "reduce_window_min": jnp.inf}


def _stays_narrow(x: JetArray, mixed_axes: Sequence[int], feature_axes: Sequence[int], taps: int) -> bool:
    """Tells whether the shifted copies store less than a Jacobian that is dense along `mixed_axes`.

    The `feature_axes` are those of the mixed axes that are summed over in full within each tap.
    """
    if not x.jacobian.terms or taps > tuning.MAX_TAPS:
        return False
    width_of_tap = len(x.jacobian.cover(feature_axes))
    dense_width = len(x.jacobian.cover(mixed_axes))
    return taps * taps * width_of_tap < 2 * dense_width


def _shifted_copies(
    x: jax.Array,
    fill: float,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    out_shape: Sequence[int],
) -> jax.Array:
    """Returns the elements of each window on a new last axis. The options are as in `lax.reduce_window`."""
    config = [(low, high, dilation - 1) for (low, high), dilation in zip(padding, base_dilation)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), config)
    copies = []
    for tap in itertools.product(*map(range, window)):
        starts = [position * dilation for position, dilation in zip(tap, window_dilation)]
        stops = [start + (size - 1) * stride + 1 for start, size, stride in zip(starts, out_shape, strides)]
        copies.append(lax.slice(padded, starts, stops, strides))
    return jnp.stack(copies, -1)


def _pool(call: Call, x: jax.Array) -> jax.Array:
    """Computes the call's pooling of `x` as a sum over the taps."""
    name = call.node.name
    params = call.params
    taps = _shifted_copies(
        x,
        _NEUTRAL[name],
        window=params["window_dimensions"],
        strides=params["window_strides"],
        padding=params["padding"],
        base_dilation=params["base_dilation"],
        window_dilation=params["window_dilation"],
        out_shape=call.node.results[0].shape,
    )
    if name != "reduce_window_sum":
        # Among tied elements the first one wins, as in JAX's rule.
        find_winner = jnp.argmax if name == "reduce_window_max" else jnp.argmin
        winner = find_winner(taps, -1, keepdims=True)
        tap_numbers = lax.broadcasted_iota(winner.dtype, taps.shape, x.ndim)
        taps = jnp.where(tap_numbers == winner, taps, 0)
    return taps.sum(-1)


@rule_for("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def local_pooling(call: Call) -> Result:
    x = call.jets[0]
    if call.node.results[0].size == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        return linear_map(call)
    window = call.params["window_dimensions"]
    mixed_axes = [axis for axis, size in enumerate(window) if size > 1]
    if not _stays_narrow(x, mixed_axes, feature_axes=[], taps=math.prod(window)):
        return linear_map(call)
    return pipeline.apply(lambda array: _pool(call, array), call.context, x)


def _convolve(call: Call, window: Sequence[int], x: jax.Array) -> jax.Array:
    """Computes the call's convolution of `x` as one product over the features and the taps."""
    params = call.params
    result = call.node.results[0]
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    out_space = [result.shape[axis] for axis in out_axes[2:]]
    feature_groups = params["feature_group_count"]

    # From here on the axes are [batch, features, *space].
    x = x.transpose(image_axes)
    batch_size, feature_count = x.shape[:2]
    taps = _shifted_copies(
        x,
        0,
        window=[1, 1, *window],
        strides=[1, 1, *params["window_strides"]],
        padding=[(0, 0), (0, 0), *params["padding"]],
        base_dilation=[1, 1, *params["lhs_dilation"]],
        window_dilation=[1, 1, *params["rhs_dilation"]],
        out_shape=[batch_size, feature_count, *out_space],
    )
    taps = taps.reshape(batch_size, feature_groups, -1, *taps.shape[2:])
    features_per_group = taps.shape[2]
    tap_count = taps.shape[-1]
    kernel = jnp.transpose(call.values[1], kernel_axes)
    kernel = kernel.reshape(feature_groups, -1, features_per_group, tap_count)

    # The labels are n for the batch, g for the feature group, f and o for its features in and out, and t
    # for the tap.
    y = jnp.einsum(
        "ngf...t,goft->ngo...",
        taps,
        kernel,
        precision=params["precision"],
        preferred_element_type=result.dtype,
    )
    y = y.reshape(batch_size, -1, *out_space)
    return jnp.moveaxis(y, range(x.ndim), out_axes)


@rule_for("conv_general_dilated")
def local_convolution(call: Call) -> Result:
    x, kernel = call.args
    if is_jet(kernel) or not is_jet(x):
        return bilinear_map(call)
    if call.params["batch_group_count"] > 1 or call.node.results[0].size == 0:
        return bilinear_map(call)
    image_axes, kernel_axes, _ = call.params["dimension_numbers"]
    window = [kernel.shape[axis] for axis in kernel_axes[2:]]
    if not _stays_narrow(x, mixed_axes=image_axes[1:], feature_axes=image_axes[1:2], taps=math.prod(window)):
        return bilinear_map(call)
    return pipeline.apply(lambda array: _convolve(call, window, array), call.context, x)
