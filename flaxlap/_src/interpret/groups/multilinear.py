"""Any other product: L(a b) = L(a) b + a L(b) + 2 <J(a), W J(b)>, and the same with three factors."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.einsum import Einsum
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, Operand, add, is_jet, linear, value_of
from flaxlap._src.interpret.context import Call, Context, rule_for
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.linear_map import LinearMap
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.plan.products import Multilinear


def _one_sided(product: Contraction, x: JetArray, constant: jax.Array) -> Derivatives:
    laplacian = linear(lambda lap: product.of_arrays(lap, constant), x.laplacian)
    return product.of_jacobian(x.jacobian, constant), laplacian


def _total(parts: Sequence[Derivatives]) -> Derivatives:
    return sum((part[0] for part in parts[1:]), parts[0][0]), add(*(part[1] for part in parts))


def _as_matrix_product(einsum: Einsum, factors: Sequence[Operand], context: Context) -> JetArray | None:
    side = int(is_jet(factors[1]))
    x, constant, labels = factors[side], factors[1 - side], einsum.as_matrix(side)
    if not is_jet(x) or is_jet(constant) or not labels or not x.dtype == constant.dtype == einsum.dtype:
        return None
    product, order = LinearMap.of(x, value_of(constant), einsum, side, context), labels.rows + labels.columns
    flat = JetArray.of(product.value, *product.derivatives())
    place = lambda y: y.reshape(einsum.shape(order)).transpose([*map(order.index, einsum.out)])
    return JetArray.of(place(flat.value), place(flat.jacobian), linear(place, flat.laplacian))


def bilinear(einsum: Einsum, factors: Sequence[Operand], context: Context) -> Derivatives:
    parts = []
    for side, x in enumerate(factors):
        if is_jet(x):
            own = Contraction(
                einsum.between(einsum.labels[side], einsum.labels[1 - side], einsum.out), context.kernels
            )
            parts.append(_one_sided(own, x, jnp.asarray(value_of(factors[1 - side]))))
    if is_jet(a := factors[0]) and is_jet(b := factors[1]):
        parts.append(
            (Jacobian(parts[0][0].shape), Contraction(einsum, context.kernels).of_jets(a, b, context.metric))
        )
    return _total(parts)


def _trilinear(form: Multilinear, factors: Sequence[Operand], context: Context) -> JetArray:
    """Each Jacobian meets the product of the other two values."""
    parts, values = [], []
    for third, x in enumerate(factors):
        pair, (a, b) = (
            Contraction(form.pair(third), context.kernels),
            [*factors[:third], *factors[third + 1 :]],
        )
        last = Contraction(
            form.whole.between(form.factors[third][1], pair.einsum.out, form.whole.out), context.kernels
        )
        if is_jet(x):
            others = pair.of_arrays(value_of(a), value_of(b))
            parts.append(_one_sided(last, x, others))
            values.append((last, x.value, others))
        if is_jet(a) and is_jet(b) and (crossed := pair.of_jets(a, b, context.metric)) is not None:
            parts.append((Jacobian(form.whole.shape(form.whole.out)), last.of_arrays(value_of(x), crossed)))
    last, *pair_of_values = values[0]
    return JetArray.of(jnp.broadcast_to(last.of_arrays(*pair_of_values), parts[0][0].shape), *_total(parts))


def _product(call: Call, einsum: Einsum, factors: Sequence[Operand]) -> JetArray:
    plain = _as_matrix_product(einsum, factors, call.context)
    return plain or JetArray.of(call.primal(), *bilinear(einsum, factors, call.context))


def _with_own_sharding(call: Call, jet: JetArray) -> JetArray:
    nodes = call.node.body.nodes if call.node.body else [call.node]
    has_own = any(node.params.get("out_sharding") is not None for node in nodes)
    return JetArray.of(call.primal(), jet.jacobian, jet.laplacian) if has_own else jet


@rule_for("<multilinear>")
def multilinear(call: Call) -> JetArray:
    form = call.node.op
    assert isinstance(form, Multilinear)
    factors = [call.scope[x] for x, _ in form.factors]
    jet = (
        _trilinear(form, factors, call.context) if len(factors) == 3 else _product(call, form.whole, factors)
    )
    return _with_own_sharding(call, jet)


@rule_for("dot_general")
def unplanned_product(call: Call) -> Operand:
    """The plan leaves out empty products, and cannot foresee an operand that turns out constant."""
    if not all(x.size for x in call.values):
        return call.primal()
    return _with_own_sharding(call, _product(call, einsum_of(call.node), call.args))
