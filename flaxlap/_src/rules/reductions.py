"""Sums, and the reductions that are weighted sums of derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jet import Deferred, Derivatives, JetArray, linear
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules.shapes import deferred_linear


@rule_for("reduce_sum")
def summation(call: Call) -> Any:
    return deferred_linear(call, lambda jacobian: jacobian.sum(call.params["axes"]))


@rule_for("reduce_max", "reduce_min")
def extremum(call: Call) -> Any:
    """The winner's derivatives. Tied winners share, as in JAX's own rule."""
    value, x, axes = call.primal(), call.args[0], call.params["axes"]

    def derive() -> Derivatives:
        wins = (x.value == lax.expand_dims(value, axes)).astype(x.dtype)
        share = wins / jnp.sum(wins, axes, keepdims=True)
        return x.jacobian.scale(share).sum(axes), linear(lambda lap: jnp.sum(lap * share, axes), x.laplacian)

    return JetArray(value, Deferred([x], derive))
