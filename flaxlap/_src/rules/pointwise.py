"""Elementwise primitives with several jets as operands, and casts. The plan makes chains of the rest."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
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
from flaxlap._src.kernels.inner import inner as inner_op
from flaxlap._src.passes import families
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


def _combine(
    call: Call, value: jax.Array, slopes: Sequence[jax.Array], curvatures: dict[tuple[int, int], jax.Array]
) -> JetArray:
    """J = sum_i d_i J_i and L = sum_i d_i L_i + sum_ij d_ij <J_i, W J_j>."""
    jets = call.jets
    laplacian = add(
        *(
            times(curvature, _inner(jets[i], jets[j], call.context))
            for (i, j), curvature in curvatures.items()
        )
    )
    jacobian = Jacobian(value.shape)
    for jet, slope in zip(jets, slopes):
        jacobian += jet.jacobian.scale(slope)
        laplacian = add(laplacian, times(slope, jet.laplacian))
    return JetArray.of(value, jacobian, laplacian)


def _partial(fn: Callable[..., jax.Array], i: int) -> Callable[..., jax.Array]:
    def derivative(*x: jax.Array) -> jax.Array:
        return jax.jvp(lambda v: fn(*x[:i], v, *x[i + 1 :]), (x[i],), (jnp.ones_like(x[i]),))[1]

    return derivative


@rule_for(*families.CURVED, *families.KINKED, "mul")
def elementwise(call: Call) -> Result:
    value, jets, name = call.primal(), call.jets, call.node.name
    if any(jet.dtype != value.dtype for jet in jets):  # abs of a complex number, for one
        return nested_jvp(call)
    values = [jet.value for jet in jets]
    if name == "mul" and len(jets) == 2:
        return _combine(call, value, values[::-1], {(0, 1): jnp.asarray(2, value.dtype)})
    if name == "div" and len(jets) == 2:
        inverse = 1 / values[1]
        curvatures = {(0, 1): -2 * inverse * inverse, (1, 1): 2 * value * inverse * inverse}
        return _combine(call, value, [inverse, -value * inverse], curvatures)
    partials = [_partial(call.of_jets, i) for i in range(len(jets))]
    pairs = itertools.combinations_with_replacement(range(len(jets)), 2) if name in families.CURVED else ()
    curvatures = {(i, j): (1 + (i != j)) * _partial(partials[i], j)(*values) for i, j in pairs}
    return _combine(call, value, [partial(*values) for partial in partials], curvatures)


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
