"""Elementwise primitives with several jets as operands, and casts. The plan makes chains of the rest."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    JetArray,
    MaybeArray,
    add,
    derivatives_of,
    full_laplacian,
    is_jet,
    linear,
    times,
)
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Context, Result, rule_for
from flaxlap._src.ir import families
from flaxlap._src.kernels.inner import inner as inner_op
from flaxlap._src.rules.generic import nested_jvp


def _inner(a: JetArray, b: JetArray, context: Context) -> MaybeArray:
    """<Ja, W Jb>. It has a kernel for long rows, times equal rows or one number for each."""
    a, b = (a, b) if a.size >= b.size else (b, a)
    if (
        a is b
        or not a.ndim
        or a.shape[-1] < tuning.MIN_FEATURES
        or b.shape not in (a.shape, (*a.shape[:-1], 1))
    ):
        return a.inner(b, context.metric)
    left, right = a.jacobian.full_term, b.jacobian.full_term
    if not left or not right or not support.same(left.index, right.index):
        return a.inner(b, context.metric)
    lowered = context.metric.lower(right, left.index)
    (total,) = inner_op(
        context.kernels,
        left=operands.slots_by_rows(left.data, a.shape),
        right=operands.slots_by_rows(lowered, lowered.shape[1:]),
    )
    return total.reshape(a.shape)


def _combined(value: jax.Array, jets: Sequence[JetArray], slopes: Sequence[jax.Array]) -> JetArray:
    """The jet whose derivatives are the sum of each jet's, times its slope."""
    jacobian, laplacian = Jacobian(value.shape), None
    for jet, slope in zip(jets, slopes):
        jacobian += jet.jacobian.scale(slope)
        laplacian = add(laplacian, times(slope, jet.laplacian))
    return JetArray.of(value, jacobian, laplacian)


@rule_for("mul")
def product(call: Call) -> Result:
    if any(x.dtype != call.node.results[0].dtype for x in call.node.operands):
        return nested_jvp(call)
    if len(call.jets) == 1:
        factor = call.values[1 if is_jet(call.args[0]) else 0]
        return _combined(call.primal(), call.jets, [jnp.asarray(factor)])
    a, b = call.jets
    out = _combined(call.primal(), [a, b], [b.value, a.value])
    crossed = linear(lambda inner: 2 * inner, _inner(a, b, call.context))
    return JetArray.of(out.value, out.jacobian, add(out.laplacian, crossed))


@rule_for("div")
def quotient(call: Call) -> Result:
    """Solves the product rule of a = q b for q. That forms no square of b, which might leave the range."""
    if len(call.jets) != 2:
        return nested_jvp(call, curved=is_jet(call.args[1]))
    a, b = call.jets
    value, inverse = call.primal(), 1 / b.value
    relative = _combined(b.value, [b], [inverse])
    out = _combined(value, [a, relative], [inverse, -value])
    crossed = linear(lambda inner: -2 * inner, _inner(out, relative, call.context))
    return JetArray.of(value, out.jacobian, add(out.laplacian, crossed))


@rule_for(*families.KINKED)
def piecewise_linear(call: Call) -> Result:
    if jnp.iscomplexobj(call.jets[0].value):  # The absolute value of a complex number is curved.
        return nested_jvp(call)
    values = [jet.value for jet in call.jets]
    slopes = []
    for position, x in enumerate(values):
        of_one = lambda y, position=position: call.of_jets(*versions.replaced(values, [position], [y]))
        slopes.append(jax.jvp(of_one, [x], [jnp.ones_like(x)])[1])
    return _combined(call.primal(), call.jets, slopes)


rule_for(*(families.CURVED - {"div"}))(nested_jvp)


@rule_for("add", "add_any", "sub", "neg")
def addition(call: Call) -> Result:
    *others, (jacobian, laplacian) = map(derivatives_of, call.args)
    if call.node.name in ("sub", "neg"):
        jacobian, laplacian = jacobian.map_data(lax.neg), linear(lax.neg, laplacian)
    for other in others:
        jacobian, laplacian = other[0] + jacobian, add(other[1], laplacian)
    return JetArray.of(call.primal(), jacobian, laplacian)


@rule_for("select_n")
def selection(call: Call) -> Result:
    """Selects derivatives as it does values, so that NaNs of the other cases are dropped."""
    value, cases = call.primal(), call.args[1:]
    which, jacobian, laplacian = jnp.broadcast_to(call.values[0], value.shape), Jacobian(value.shape), None
    for number, case in enumerate(cases):
        if is_jet(case):
            jacobian += case.jacobian.where(which == jnp.asarray(number, which.dtype))
    if any(jet.laplacian is not None for jet in call.jets):
        laplacian = lax.select_n(which, *map(full_laplacian, cases))
    return JetArray.of(value, jacobian, laplacian)


@rule_for(*families.CASTS)
def cast(call: Call) -> Result:
    value, (x,) = call.primal(), call.jets
    fn: Callable[[jax.Array], jax.Array] = call.bind
    if call.node.name == "convert_element_type":  # its sharding is for the value's rank
        fn = functools.partial(_convert, dtype=value.dtype)
    return JetArray.of(value, x.jacobian.map_data(fn), linear(fn, x.laplacian))


def _convert(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


@rule_for("complex")
def complex_from_parts(call: Call) -> Result:
    value = call.primal()
    jacobian, laplacian = Jacobian(value.shape), None
    embeddings = (lambda x: lax.complex(x, jnp.zeros_like(x)), lambda x: lax.complex(jnp.zeros_like(x), x))
    for part, embed in zip(call.args, embeddings):
        if is_jet(part):
            jacobian += part.jacobian.map_data(embed)
            laplacian = add(laplacian, linear(embed, part.laplacian))
    return JetArray.of(value, jacobian, laplacian)
