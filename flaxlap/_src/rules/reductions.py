"""Sums, and the reductions that are weighted sums of derivatives."""

import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jet import JetArray, linear
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.rules.shapes import with_jacobian


@rule_for("reduce_sum")
def summation(call: Call) -> Result:
    return with_jacobian(call, call.jets[0].jacobian.sum(call.params["axes"]))


@rule_for("reduce_max", "reduce_min")
def extremum(call: Call) -> Result:
    """The winner's derivatives. Tied winners share, as in JAX's own rule."""
    value, (x,), axes = call.primal(), call.jets, call.params["axes"]
    wins = (x.value == lax.expand_dims(value, axes)).astype(x.dtype)
    share = wins / jnp.sum(wins, axes, keepdims=True)
    laplacian = linear(lambda lap: jnp.sum(lap * share, axes), x.laplacian)
    return JetArray.of(value, x.jacobian.scale(share).sum(axes), laplacian)
