"""A chain of elementwise nodes: its derivatives are taken on values, and the Jacobian is passed over once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import JetArray, MaybeArray, linear
from flaxlap._src.interpret import picking
from flaxlap._src.interpret.context import Call, rule_for
from flaxlap._src.interpret.elementwise import slopes_of
from flaxlap._src.interpret.failures import explaining_failures
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.passes.plan.chains import Picked


def _stored(z: jax.Array, kernels: str) -> jax.Array:
    """Copies `z` by a kernel. XLA's CPU compiler would take a phase's sine and cosine for every slot."""
    if not jnp.iscomplexobj(z):
        return z
    parts = jnp.stack([z.real, z.imag]).reshape(1, 1, -1)
    copied = picking.summed_rows(parts, 1, np.zeros((1, 1), int), kernels)
    return lax.complex(*copied.reshape(2, *z.shape))


@rule_for("<chain>")
def chain(call: Call) -> JetArray:
    (x,) = call.jets
    context = call.context
    with explaining_failures(call):
        slopes = slopes_of(call.node, call.scope, context.algebra, x.jacobian)
    if slopes.second is not None and jnp.iscomplexobj(slopes.value) and x.size >= tuning.LONG_ROW:
        value = _stored(slopes.value, context.kernels)
        first = _stored(slopes.slope, context.kernels)
        slopes = dataclasses.replace(slopes, value=value, first=first)
    return context.compose(slopes, x)


@rule_for("<picked>")
def picked_chain(call: Call) -> JetArray:
    """Gathers from the base and from the chain's derivatives, and applies the chain to those few entries."""
    form = call.node.op
    (base,) = call.jets
    context = call.context
    assert isinstance(form, Picked)
    with explaining_failures(call):
        slopes = slopes_of(form.chain, call.scope, context.algebra, base.jacobian)
    call.scope[form.chain.results[0]] = slopes.value
    gather = call.scope.call(form.gather, context)

    def pick(x: MaybeArray, fill: int | None = 0) -> MaybeArray:
        return linear(lambda y: picking.gather_values(gather, jnp.broadcast_to(y, base.shape), fill=fill), x)

    derivatives = picking.gather_derivatives(gather, base.jacobian, base.laplacian)
    few = JetArray.of(picking.gather_values(gather, base.value), *derivatives)
    picked = Slopes(
        gather.primal(),
        pick(slopes.first),
        pick(slopes.second),
        tuple(map(pick, slopes.higher)),
        pick(slopes.keep),
        pick(slopes.unit, fill=None),  # Where the gather fills in, any unit but zero will do.
    )
    return context.compose(picked, few)
