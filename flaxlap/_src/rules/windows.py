"""Convolution and pooling of a sparse Jacobian, as sums over shifted copies, so that it stays local."""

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


def _stays_narrow(x: JetArray, mixed: Sequence[int], unmixed_within_tap: Sequence[int], taps: int) -> bool:
    """Whether the copies together hold less than the dense Jacobian over the `mixed` axes would."""
    if not x.jacobian.terms or taps > tuning.MAX_TAPS:
        return False
    return taps * taps * len(x.jacobian.cover(unmixed_within_tap)) < 2 * len(x.jacobian.cover(mixed))


def _taps(
    x: jax.Array,
    fill: float,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[int]],
    spacing: Sequence[int],
    dilation: Sequence[int],
    out: Sequence[int],
) -> jax.Array:
    """Every element of each window, on a new last axis."""
    padded = lax.pad(
        x, jnp.asarray(fill, x.dtype), [(low, high, gap - 1) for (low, high), gap in zip(padding, spacing)]
    )
    copies = []
    for tap in itertools.product(*map(range, window)):
        starts = [i * step for i, step in zip(tap, dilation)]
        stops = [start + (size - 1) * stride + 1 for start, size, stride in zip(starts, out, strides)]
        copies.append(lax.slice(padded, starts, stops, strides))
    return jnp.stack(copies, -1)


@rule_for("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def local_pooling(call: Call) -> Result:
    x, p, out = call.jets[0], call.params, call.node.results[0]
    window = p["window_dimensions"]
    mixed = [axis for axis, size in enumerate(window) if size > 1]
    if (
        not out.size
        or not jnp.issubdtype(x.dtype, jnp.floating)
        or not _stays_narrow(x, mixed, [], math.prod(window))
    ):
        return linear_map(call)
    kind = call.node.name.rpartition("_")[2]

    def pool(x: jax.Array) -> jax.Array:
        fill = {"sum": 0, "max": -jnp.inf, "min": jnp.inf}[kind]
        geometry = window, p["window_strides"], p["padding"], p["base_dilation"], p["window_dilation"]
        taps = _taps(x, fill, *geometry, out.shape)
        if kind != "sum":  # of tied elements the first wins, as in JAX's own rule
            winner = (jnp.argmax if kind == "max" else jnp.argmin)(taps, -1, keepdims=True)
            taps = jnp.where(lax.broadcasted_iota(winner.dtype, taps.shape, x.ndim) == winner, taps, 0)
        return taps.sum(-1)

    return pipeline.apply(pool, call.context, x)


@rule_for("conv_general_dilated")
def local_convolution(call: Call) -> Result:
    (x, kernel), p, out = call.args, call.params, call.node.results[0]
    image_axes, kernel_axes, out_axes = p["dimension_numbers"]
    window = [kernel.shape[axis] for axis in kernel_axes[2:]]
    if is_jet(kernel) or not is_jet(x) or p["batch_group_count"] > 1 or not out.size:
        return bilinear_map(call)
    if not _stays_narrow(x, image_axes[1:], image_axes[1:2], math.prod(window)):
        return bilinear_map(call)
    groups = p["feature_group_count"]

    def convolve(x: jax.Array) -> jax.Array:
        x = x.transpose(image_axes)  # batch, features, space
        size = [*x.shape[:2], *(out.shape[axis] for axis in out_axes[2:])]
        strides, spacing, dilation = (
            [1, 1, *p[name]] for name in ("window_strides", "lhs_dilation", "rhs_dilation")
        )
        taps = _taps(x, 0, [1, 1, *window], strides, [(0, 0), (0, 0), *p["padding"]], spacing, dilation, size)
        taps = taps.reshape(len(x), groups, -1, *taps.shape[2:])
        matrices = jnp.transpose(call.values[1], kernel_axes).reshape(
            groups, -1, taps.shape[2], taps.shape[-1]
        )
        y = jnp.einsum(
            "ngf...t,goft->ngo...", taps, matrices, precision=p["precision"], preferred_element_type=out.dtype
        )
        return jnp.moveaxis(y.reshape(len(x), -1, *size[2:]), range(x.ndim), out_axes)

    return pipeline.apply(convolve, call.context, x)
