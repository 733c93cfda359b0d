"""Elementwise operations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, derivatives_of, is_jet, linear, times
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.kernels.inner import inner as inner_op
from flaxlap._src.rules import families, operands
from flaxlap._src.rules.chain import Chain, chain_of, compose, differentiate, extend, filled, shared_chains
from flaxlap._src.rules.sums import Sum


def _inner(a: JetArray, b: JetArray, context: Context) -> MaybeArray:
    """<Ja, W Jb>. It has a kernel for long rows, times equal rows or one number for each."""
    a, b = (a, b) if a.value.size >= b.value.size else (b, a)
    if (
        a is b
        or not a.ndim
        or a.shape[-1] < operands.MIN_FEATURES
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
    call: Call, value: jax.Array, slopes: Sequence[jax.Array], bends: dict[tuple[int, int], jax.Array]
) -> JetArray:
    """J = sum_i d_i J_i and L = sum_i d_i L_i + sum_ij d_ij <J_i, W J_j>."""
    jets = call.jets
    laplacian = add(*(times(bend, _inner(jets[i], jets[j], call.context)) for (i, j), bend in bends.items()))
    jacobian = Jacobian(value.shape)
    for jet, slope in zip(jets, slopes):
        jacobian += jet.jacobian.scale(slope)
        laplacian = add(laplacian, times(slope, jet.laplacian))
    return JetArray(value, (jacobian, laplacian))


def _partial(fn: Callable[..., jax.Array], i: int) -> Callable[..., jax.Array]:
    def derivative(*x: jax.Array) -> jax.Array:
        return jax.jvp(lambda v: fn(*x[:i], v, *x[i + 1 :]), (x[i],), (jnp.ones_like(x[i]),))[1]

    return derivative


@rule_for(*families.CURVED, *families.KINKED)
def elementwise(call: Call) -> Any:
    value, jets = call.primal(), call.jets
    curved = call.primitive.name in families.CURVED
    if any(jet.dtype != value.dtype for jet in jets):  # abs of a complex number, for one
        return NotImplemented
    if chains := shared_chains(jets, call.context):
        return extend(chains, value, *differentiate(call.of_jets, jets, chains, curved))
    values = [jet.value for jet in jets]
    partials = [_partial(call.of_jets, i) for i in range(len(jets))]
    pairs = itertools.combinations_with_replacement(range(len(jets)), 2) if curved else ()
    bends = {(i, j): (1 + (i != j)) * _partial(partials[i], j)(*values) for i, j in pairs}
    return _combine(call, value, [partial(*values) for partial in partials], bends)


def _scaled(jet: JetArray, call: Call, factor: Any) -> JetArray:
    return compose(jet, call.context, call.primal(), jnp.asarray(factor, jet.dtype), None)


@rule_for("neg")
def negation(call: Call) -> Any:
    return _scaled(call.args[0], call, -1)


@rule_for("add", "add_any", "sub")
def addition(call: Call) -> Any:
    value, (a, b) = call.primal(), call.args
    subtracts = call.primitive.name == "sub"
    if not is_jet(a) and subtracts:
        return _scaled(b, call, -1)
    sign = jnp.asarray(-1 if subtracts else 1, value.dtype)
    match shared_chains(call.jets, call.context):
        case [x]:
            return JetArray(value, x)
        case [x, y]:
            return extend([x, y], value, x.slope() + sign * y.slope(), add(x.second, times(sign, y.second)))
    b = compose(b, call.context, -b.value, sign, None) if subtracts else b
    return JetArray(value, Sum((a, b), call.context))


@rule_for("mul")
def product(call: Call) -> Any:
    """L(ab) = b L(a) + a L(b) + 2 <J(a), W J(b)>."""
    value, (a, b) = call.primal(), call.args
    if any(jet.dtype != value.dtype for jet in call.jets):
        return NotImplemented
    if not (is_jet(a) and is_jet(b)):
        return _scaled(a, call, b) if is_jet(a) else _scaled(b, call, a)
    if chains := shared_chains([a, b], call.context):
        x, y = chains
        second = add(times(b.value, x.second), times(a.value, y.second), 2 * x.slope() * y.slope())
        return extend(chains, value, b.value * x.slope() + a.value * y.slope(), second)
    return _combine(call, value, [b.value, a.value], {(0, 1): jnp.asarray(2, value.dtype)})


@rule_for("div")
def quotient(call: Call) -> Any:
    a, b = call.args
    if not is_jet(b):
        # Dividing the slope, as JAX does, spares an overflow of 1 / b.
        x = chain_of(a, call.context)
        return extend([x], call.primal(), x.slope() / b, linear(lambda second: second / b, x.second))
    if not is_jet(a) or shared_chains([a, b], call.context):
        return NotImplemented
    value, inverse = call.primal(), 1 / b.value
    bends = {(0, 1): -2 * inverse * inverse, (1, 1): 2 * value * inverse * inverse}
    return _combine(call, value, [inverse, -value * inverse], bends)


@rule_for("select_n")
def selection(call: Call) -> Any:
    """Selects derivatives as it does values, so that NaNs of the other cases are dropped."""
    value, (which, *cases) = call.primal(), call.args
    which = jnp.broadcast_to(which, value.shape)

    def select(options: Sequence[MaybeArray], like: jax.Array = value) -> MaybeArray:
        present = any(option is not None for option in options)
        return lax.select_n(which, *(filled(option, like) for option in options)) if present else None

    if chains := shared_chains(call.jets, call.context):
        rest = iter(chains)
        own: list[Any] = [next(rest) if is_jet(case) else None for case in cases]
        keep = None
        if any(x is None or x.keep is not None for x in own):
            true = jnp.ones(value.shape, bool)
            keep = select([x and (true if x.keep is None else x.keep) for x in own], true)
        first, second = select([x and x.slope() for x in own]), select([x and x.second for x in own])
        return JetArray(value, Chain(chains[0].base, chains[0].context, first, second, keep))

    jacobian = Jacobian(value.shape)
    for number, case in enumerate(cases):
        if is_jet(case):
            jacobian += case.jacobian.where(which == number)
    return JetArray(value, (jacobian, select([derivatives_of(case)[1] for case in cases])))


@rule_for(*families.CASTS)
def cast(call: Call) -> Any:
    value, (x,) = call.primal(), call.args
    if value.dtype == x.dtype and call.primitive.name in ("convert_element_type", "copy"):
        return x
    fn = call.bind
    if call.primitive.name == "convert_element_type":  # its sharding is for the value's rank
        fn = functools.partial(_convert, dtype=value.dtype)
    return JetArray(value, (x.jacobian.map_data(fn), linear(fn, x.laplacian)))


def _convert(x: jax.Array, dtype: Any) -> jax.Array:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


@rule_for("complex")
def complex_from_parts(call: Call) -> Any:
    value = call.primal()
    jacobian, laplacian = Jacobian(value.shape), None
    embeddings = (lambda x: lax.complex(x, jnp.zeros_like(x)), lambda x: lax.complex(jnp.zeros_like(x), x))
    for part, embed in zip(call.args, embeddings):
        if is_jet(part):
            jacobian += part.jacobian.map_data(embed)
            laplacian = add(laplacian, linear(embed, part.laplacian))
    return JetArray(value, (jacobian, laplacian))
