"""The product rule, for products of two or three factors that are not `Linear` groups."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.einsum import Einsum
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    Derivatives,
    JetArray,
    Operand,
    is_jet,
    linear,
    rearranged,
    total,
    value_of,
)
from flaxlap._src.interpret import pairwise
from flaxlap._src.interpret.context import Call, Context, rule_for
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.linear_map import LinearMap
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.plan.products import Multilinear


def _one_sided(product: Contraction, x: JetArray, constant: jax.Array) -> Derivatives:
    """Returns the derivatives of the product of `x` on the left with `constant` on the right."""
    laplacian = linear(lambda lap: product.of_arrays(lap, constant), x.laplacian)
    return product.of_jacobian(x.jacobian, constant), laplacian


def _as_matrix_product(einsum: Einsum, factors: Sequence[Operand], context: Context) -> JetArray | None:
    """Runs the dense kernel, if one factor is constant and the product has no batch axes."""
    side = int(is_jet(factors[1]))
    x = factors[side]
    constant = factors[1 - side]
    labels = einsum.as_matrix(side)
    if not is_jet(x) or is_jet(constant) or not labels or not x.dtype == constant.dtype == einsum.dtype:
        return None
    product = LinearMap.of(x, value_of(constant), einsum, side, context)
    flat = JetArray.of(product.value, *product.derivatives())
    flat_labels = labels.rows + labels.columns
    order = [flat_labels.index(label) for label in einsum.out]
    split = rearranged(flat, range(flat.ndim), einsum.shape(flat_labels))
    result = rearranged(split, order, einsum.shape(einsum.out))
    assert is_jet(result)
    return result


def bilinear(einsum: Einsum, factors: Sequence[Operand], context: Context) -> Derivatives:
    """Returns the derivatives of a product of two factors, at least one of which is a jet."""
    stacked = pairwise.derivatives(einsum, factors, context)
    if stacked:
        return stacked
    parts = []
    for side, x in enumerate(factors):
        if is_jet(x):
            from_this_side = einsum.between(einsum.labels[side], einsum.labels[1 - side], einsum.out)
            other = jnp.asarray(value_of(factors[1 - side]))
            parts.append(_one_sided(Contraction(from_this_side, context.kernels), x, other))
    a, b = factors
    if is_jet(a) and is_jet(b):
        parts.append(context.algebra.contracted(a, b, Contraction(einsum, context.kernels)))
    return total(parts)


def _trilinear(form: Multilinear, factors: Sequence[Operand], context: Context) -> JetArray:
    """Returns the jet of a product of three factors, without building the large product of the first two.

    The derivatives of each factor are multiplied by the product of the two other values, which is small.
    """
    parts: list[Derivatives] = []
    value = None
    for third, x in enumerate(factors):
        a, b = (factor for position, factor in enumerate(factors) if position != third)
        pair = Contraction(form.pair(third), context.kernels)
        with_third = form.whole.between(form.factors[third][1], pair.einsum.out, form.whole.out)
        last = Contraction(with_third, context.kernels)
        if is_jet(x):
            others = pair.of_arrays(value_of(a), value_of(b))
            parts.append(_one_sided(last, x, others))
            if value is None:
                value = last.of_arrays(x.value, others)
        crossed = pair.of_jets(a, b, context.metric) if is_jet(a) and is_jet(b) else None
        if crossed is not None:
            parts.append((Jacobian(()), last.of_arrays(value_of(x), crossed)))
    assert value is not None
    return JetArray.of(jnp.broadcast_to(value, form.whole.shape(form.whole.out)), *total(parts))


def _product(call: Call, einsum: Einsum, factors: Sequence[Operand]) -> JetArray:
    plain = _as_matrix_product(einsum, factors, call.context)
    return plain or JetArray.of(call.primal(), *bilinear(einsum, factors, call.context))


def _with_users_sharding(call: Call, jet: JetArray) -> JetArray:
    """Takes the value from the user's own code, if that says how to shard it."""
    nodes = call.node.body.nodes if call.node.body else [call.node]
    if any(node.params.get("out_sharding") is not None for node in nodes):
        return JetArray.of(call.primal(), jet.jacobian, jet.laplacian)
    return jet


@rule_for("<multilinear>")
def multilinear(call: Call) -> JetArray:
    form = call.node.op
    assert isinstance(form, Multilinear)
    factors = [call.scope[x] for x, _ in form.factors]
    if len(factors) == 2:
        return _with_users_sharding(call, _product(call, form.whole, factors))
    return _with_users_sharding(call, _trilinear(form, factors, call.context))


@rule_for("dot_general")
def unplanned_product(call: Call) -> Operand:
    """Runs a product that is in no group, because it is empty or an operand has turned out constant."""
    if not all(x.size for x in call.values):
        return call.primal()
    return _with_users_sharding(call, _product(call, einsum_of(call.node), call.args))
