"""The rules that differ where jets carry the rows of a `Span`. Linear rules take any rows, and are shared."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import taylor
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, is_jet
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import interpreter, tower
from flaxlap._src.interpret.context import HIGHER_ORDERS, RULES, Call, Declined, Result
from flaxlap._src.interpret.groups.chain import slopes_of
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.polynomial import Monomial, Polynomials
from flaxlap._src.passes import families, staging
from flaxlap._src.passes.plan.products import Multilinear
from flaxlap._src.rules.generic import explaining_failures, nested_jvp

rule_for = HIGHER_ORDERS.of


def _span(call: Call) -> Span:
    assert isinstance(call.context.metric, Span)
    return call.context.metric


def _as_one_op(jacobian: Jacobian, derivatives: Sequence[MaybeArray], call: Call) -> list[Term] | None:
    """`taylor.composed`, for the GPU kernel. That has never run on hardware, so it must be asked for."""
    span, shape, n = _span(call), jacobian.shape, taylor.rows_of(jacobian)
    given = {order: x for order, x in enumerate(derivatives) if x is not None}
    if call.context.kernels != "native" or not n or len(span.table.out) > tuning.MAX_UNROLLED_ROWS:
        return None
    if not given or not math.prod(shape) or any(x.dtype != n.data.dtype for x in given.values()):
        return None
    slots = {row: slot for slot, row in enumerate(n.index.ravel().tolist()) if row >= 0}
    powers = dict(zip(range(len(derivatives)), taylor.symmetric_powers([*slots], span)))
    rows = sorted({row for order in given for row, _ in powers.get(order, ())})
    index = np.array(rows).reshape(-1, *[1] * len(shape))
    monomials = [
        Monomial(rows.index(row), factor, ((1, place), *((0, slots[x]) for x in product)))
        for place, order in enumerate(given)
        for (row, product), factor in powers.get(order, {}).items()
    ]
    places, own_index = {order: place for place, order in enumerate(given)}, n.index

    def factored(data: jax.Array, slopes: jax.Array) -> list[jax.Array]:
        own = [lax.index_in_dim(slopes, places[k], 0, False) if k in places else None for k in powers]
        terms = taylor.composed(Jacobian.of(shape, [Term(data, own_index)]), own, span)
        return [Jacobian.of(shape, terms).onto(index, data.dtype)]

    if not monomials:
        return None
    slopes = jnp.stack([jnp.broadcast_to(x, shape) for x in given.values()])
    (data,) = Polynomials(monomials, len(rows), 2, factored)("native", x0=n.expanded(shape), x1=slopes)
    return [Term(data, index)]


def _function_of(x: JetArray, slopes: Slopes, derivatives: Sequence[MaybeArray], call: Call) -> JetArray:
    kept = lambda jacobian: jacobian if slopes.keep is None else jacobian.where(slopes.keep)
    jacobian = kept(x.jacobian.broadcast_to(slopes.value.shape))
    terms = _as_one_op(jacobian, derivatives, call) or taylor.composed(jacobian, derivatives, _span(call))
    return JetArray.of(slopes.value, kept(Jacobian.of(slopes.value.shape, terms)), None)


@rule_for("<chain>")
def chain(call: Call) -> Result:
    (x,), order, slopes = call.jets, _span(call).order, slopes_of(call.node, call.scope)
    if slopes.second is None:
        return slopes.of(x, call.context)
    with explaining_failures(call):
        derivatives = (
            tower.derivatives(call.of_jets, x.value, order) if order > 2 else [slopes.slope, slopes.second]
        )
    return _function_of(x, slopes, derivatives, call)


@rule_for(staging.elementwise_p)
def given_derivatives(call: Call) -> Result:
    return _function_of(call.jets[0], Slopes(call.primal()), [*map(jnp.asarray, call.values[2:])], call)


@rule_for("mul", "dot_general")
def product(call: Call) -> Result | Declined:
    """Each side's rows times the other's value, by the shared rule, and the products of rows."""
    (a, b), shared = call.args, RULES.find(call.node)
    if not is_jet(a) or not is_jet(b):
        return shared(call)
    value = call.primal()
    if not a.size or not b.size or a.dtype != value.dtype or b.dtype != value.dtype:
        return nested_jvp(call)
    if call.node.name == "mul":
        jacobian = a.jacobian.scale(b.value) + b.jacobian.scale(a.value)
        left, right = (taylor.rows_of(x.jacobian.broadcast_to(value.shape)) for x in (a, b))
        crossed = taylor.product(left, right, _span(call))
    else:
        sides: list[list[Operand]] = [[a, b.value], [a.value, b]]
        parts = [shared(Call(call.node, args, call.wanted, call.context)) for args in sides]
        jacobian = sum((part.jacobian for part in parts if is_jet(part)), Jacobian(value.shape))
        crossed = taylor.product(_in_full(a), _in_full(b), _span(call), call.bind)
    return JetArray.of(value, jacobian + Jacobian.of(value.shape, filter(None, [crossed])), None)


def _in_full(x: JetArray) -> Term | None:
    rows = taylor.rows_of(x.jacobian)
    return rows and rows.with_data(rows.expanded(x.shape))


@rule_for("div")
def quotient(call: Call) -> Result:
    if not is_jet(call.args[0]) or not is_jet(call.args[1]):
        return nested_jvp(call)
    out = interpreter.apply(lambda a, b: a * jax.lax.reciprocal(b), call.context, *call.args)
    return JetArray.of(call.primal(), out.jacobian, None)


rule_for(*(families.CURVED - {"div"}), "custom_linear_solve")(nested_jvp)


@rule_for("<multilinear>")
def product_group(call: Call) -> Result | Declined:
    form = call.node.op
    assert isinstance(form, Multilinear)
    is_linear = sum(x.varies for x, _ in form.factors) == 1
    return RULES.find(call.node)(call) if is_linear else second_order_group(call)


@rule_for("<dense>")
def dense_group(call: Call) -> Result | Declined:
    """The shared rule declines a curved activation, since the rows have no W."""
    out = RULES.find(call.node)(call)
    return second_order_group(call) if isinstance(out, Declined) else out


@rule_for("<picked>", "<softmax>", "<norm>", "<attention>", "<determinant>")
def second_order_group(call: Call) -> Declined:
    return Declined("it carries one second derivative only")
