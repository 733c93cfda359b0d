"""The rules of sums, and of the reductions whose derivatives are weighted sums."""

import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jet import JetArray, linear
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.rules.shapes import with_jacobian


@rule_for("reduce_sum")
def summation(call: Call) -> Result:
    jacobian = call.jets[0].jacobian.sum(call.params["axes"])
    return with_jacobian(call, jacobian)


@rule_for("reduce_max", "reduce_min")
def extremum(call: Call) -> Result:
    """Takes the derivatives of the largest or smallest element. Ties are averaged, as in JAX's rule."""
    (x,) = call.jets
    axes = call.params["axes"]
    value = call.primal()
    wins = (x.value == lax.expand_dims(value, axes)).astype(x.dtype)
    share = wins / jnp.sum(wins, axes, keepdims=True)
    laplacian = linear(lambda lap: jnp.sum(lap * share, axes), x.laplacian)
    jacobian = x.jacobian.scale(share).sum(axes)
    return JetArray.of(value, jacobian, laplacian)
