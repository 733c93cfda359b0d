"""Elementwise primitives with several jets as operands, and casts. The plan makes chains of the rest."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    Derivatives,
    JetArray,
    add,
    derivatives_of,
    full_laplacian,
    is_jet,
    linear,
    times,
    total,
)
from flaxlap._src.interpret import elementwise
from flaxlap._src.interpret.context import Call, Context, Result, rule_for
from flaxlap._src.interpret.failures import explaining_failures
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.ir import families
from flaxlap._src.rules.generic import nested_jvp


def _scaled(x: JetArray, factor: jax.Array) -> Derivatives:
    return x.jacobian.scale(factor), times(factor, x.laplacian)


def _product_rule(a: JetArray, b: JetArray, context: Context) -> Derivatives:
    return total([_scaled(a, b.value), _scaled(b, a.value), context.algebra.crossed(a, b, context.kernels)])


@rule_for("mul")
def product(call: Call) -> Result:
    if any(x.dtype != call.node.results[0].dtype for x in call.node.operands):
        return nested_jvp(call)
    a, b = call.args
    if is_jet(a) and is_jet(b):
        return JetArray.of(call.primal(), *_product_rule(a, b, call.context))
    factor = call.values[1] if is_jet(a) else call.values[0]
    return JetArray.of(call.primal(), *_scaled(call.jets[0], jnp.asarray(factor)))


@rule_for("div")
def quotient(call: Call) -> Result:
    """Divides both jets by the value of b first, so that no power of b is formed, which might overflow."""
    a, b = call.args
    context = call.context
    if not is_jet(a) or not is_jet(b):
        return nested_jvp(call, curved=is_jet(b))
    value = call.primal()
    inverse = 1 / b.value
    one = jnp.ones_like(b.value)
    top = JetArray.of(value, *_scaled(a, inverse))
    bottom = JetArray.of(one, *_scaled(b, inverse))
    # These are the derivatives of 1 / x at x = 1.
    orders = range(1, max(context.algebra.order, 2) + 1)
    first, second, *higher = (jnp.asarray((-1.0) ** k * math.factorial(k), b.dtype) for k in orders)
    reciprocal = context.compose(Slopes(one, first, second, tuple(higher)), bottom)
    parts = [
        derivatives_of(top),
        _scaled(reciprocal, value),
        context.algebra.crossed(top, reciprocal, context.kernels),
    ]
    return JetArray.of(value, *total(parts))


@rule_for(*(families.CURVED - {"div"}))
def smooth_function(call: Call) -> Result:
    with explaining_failures(call):
        return elementwise.jet_of(call, is_curved=True)


@rule_for(*families.KINKED, "sign")
def kinked_function(call: Call) -> Result:
    """These are piecewise linear for real numbers. The modulus and the sign of a complex one are curved."""
    is_complex = jnp.iscomplexobj(call.jets[0].value)
    with explaining_failures(call):
        return elementwise.jet_of(call, is_curved=is_complex, is_holomorphic=False)


@rule_for("add", "add_any", "sub", "neg")
def addition(call: Call) -> Result:
    *others, (jacobian, laplacian) = map(derivatives_of, call.args)
    if call.node.name in ("sub", "neg"):
        jacobian = jacobian.map_data(lax.neg)
        laplacian = linear(lax.neg, laplacian)
    for other in others:
        jacobian = other[0] + jacobian
        laplacian = add(other[1], laplacian)
    return JetArray.of(call.primal(), jacobian, laplacian)


@rule_for("select_n")
def selection(call: Call) -> Result:
    """Selects derivatives as it does values, so that NaNs of the other cases are dropped."""
    value = call.primal()
    cases = call.args[1:]
    which = jnp.broadcast_to(call.values[0], value.shape)
    jacobian = Jacobian(value.shape)
    laplacian = None
    for number, case in enumerate(cases):
        if is_jet(case):
            jacobian += case.jacobian.where(which == jnp.asarray(number, which.dtype))
    if any(jet.laplacian is not None for jet in call.jets):
        laplacian = lax.select_n(which, *map(full_laplacian, cases))
    return JetArray.of(value, jacobian, laplacian)


@rule_for(*families.CASTS)
def cast(call: Call) -> Result:
    value = call.primal()
    (x,) = call.jets
    fn: Callable[[jax.Array], jax.Array] = call.bind
    if call.node.name == "convert_element_type":  # Its own sharding fits only the value's rank.
        fn = functools.partial(_convert, dtype=value.dtype)
    return JetArray.of(value, x.jacobian.map_data(fn), linear(fn, x.laplacian))


def _convert(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


@rule_for("complex")
def complex_from_parts(call: Call) -> Result:
    value = call.primal()
    jacobian = Jacobian(value.shape)
    laplacian = None
    embeddings = (lambda x: lax.complex(x, jnp.zeros_like(x)), lambda x: lax.complex(jnp.zeros_like(x), x))
    for part, embed in zip(call.args, embeddings):
        if is_jet(part):
            jacobian += part.jacobian.map_data(embed)
            laplacian = add(laplacian, linear(embed, part.laplacian))
    return JetArray.of(value, jacobian, laplacian)
