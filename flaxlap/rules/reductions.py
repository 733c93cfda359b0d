"""Sums, and the reductions that are weighted sums of derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from flaxlap.core.jet import JetArray, linear
from flaxlap.core.registry import Call, rule_for


@rule_for("reduce_sum")
def summation(call: Call) -> Any:
    x, axes = call.args[0], call.params["axes"]
    return JetArray(call.primal(), (x.jacobian.sum(axes), linear(call.bind, x.laplacian)))


@rule_for("reduce_max", "reduce_min")
def extremum(call: Call) -> Any:
    """The winner's derivatives. Tied winners share, as in JAX's own rule."""
    value, x, axes = call.primal(), call.args[0], call.params["axes"]
    wins = (x.value == lax.expand_dims(value, axes)).astype(x.dtype)
    share = wins / jnp.sum(wins, axes, keepdims=True)
    laplacian = linear(lambda lap: jnp.sum(lap * share, axes), x.laplacian)
    return JetArray(value, (x.jacobian.scale(share).sum(axes), laplacian))
