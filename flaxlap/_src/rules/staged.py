"""The primitives behind `flaxlap.jets`."""

import jax.numpy as jnp

from flaxlap._src.algebra.jet import JetArray, add, derivatives_of, filled, is_jet
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.passes import staging


@rule_for(staging.elementwise_p)
def given_derivatives(call: Call) -> Result:
    first, second = map(jnp.asarray, call.values[2:])
    return call.context.compose(Slopes(call.primal(), first, second), call.jets[0])


@rule_for(staging.inner_p)
def inner_product(call: Call) -> Result:
    a, b = call.args
    return filled(a.inner(b, call.context.metric) if is_jet(a) and is_jet(b) else None, call.primal())


@rule_for(staging.add_to_laplacian_p)
def given_laplacian(call: Call) -> Result:
    jacobian, laplacian = derivatives_of(call.args[0])
    return JetArray.of(call.primal(), jacobian, add(laplacian, call.values[1]))
