"""The rules that differ where jets carry the rows of a `Span`. Linear rules take any rows, and are shared."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning, versions
from flaxlap._src.algebra import taylor
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, filled, is_jet, linear
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.support import Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import interpreter, units
from flaxlap._src.interpret.context import HIGHER_ORDERS, RULES, Call, Declined, Result
from flaxlap._src.interpret.groups.chain import slopes_along
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.interpret.tower import Tower
from flaxlap._src.ir import families
from flaxlap._src.kernels.polynomial import Monomial, Polynomials
from flaxlap._src.passes import staging
from flaxlap._src.passes.plan.chains import Chain, second_derivative
from flaxlap._src.passes.plan.products import Multilinear
from flaxlap._src.rules.generic import explaining_failures, nested_jvp

rule_for = HIGHER_ORDERS.of


def _span(call: Call) -> Span:
    assert isinstance(call.context.metric, Span)
    return call.context.metric


def _as_one_op(n: Term, shape: Shape, derivatives: Sequence[MaybeArray], call: Call) -> list[Term] | None:
    """`taylor.composed`, for the GPU kernel. That has never run on hardware, so it must be asked for."""
    span = _span(call)
    given = {order: x for order, x in enumerate(derivatives) if x is not None}
    if call.context.kernels != "native" or len(span.table.out) > tuning.MAX_UNROLLED_ROWS:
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
        terms = taylor.composed([Term(data, own_index)], lambda orders: own[orders[0] - 1], span)
        return [Jacobian.of(shape, terms).onto(index, data.dtype)]

    if not monomials:
        return None
    slopes = jnp.stack([jnp.broadcast_to(x, shape) for x in given.values()])
    (data,) = Polynomials(monomials, len(rows), 2, factored)("native", x0=n.expanded(shape), x1=slopes)
    return [Term(data, index)]


def _kept(jacobian: Jacobian, keep: MaybeArray) -> Jacobian:
    return jacobian if keep is None else jacobian.where(keep)


def _unit(x: JetArray, call: Call) -> MaybeArray:
    rows = taylor.rows_of(x.jacobian)
    unit = units.from_rows(rows, _span(call)) if rows else None
    return None if unit is None else unit.astype(x.dtype)


def _rows_in_unit(x: JetArray, unit: MaybeArray, keep: MaybeArray, like: jax.Array) -> Term | None:
    """The rows of x / unit where `keep` is true, at the rank and in the dtype of the result `like`."""
    jacobian = x.jacobian if unit is None else x.jacobian.scale(1 / unit)
    jacobian = jacobian.map_data(lambda data: data.astype(like.dtype))
    return taylor.rows_of(_kept(jacobian.broadcast_to(like.shape), keep))


def _function_of(x: JetArray, slopes: Slopes, derivatives: Sequence[MaybeArray], call: Call) -> JetArray:
    """The jet of g(x), from g', g'' and so on. `slopes` has the value, the mask and the unit."""
    shape = slopes.value.shape
    rows = _rows_in_unit(x, slopes.unit, slopes.keep, slopes.value)
    terms = _as_one_op(rows, shape, derivatives, call) if rows else []
    if terms is None:
        terms = taylor.composed([rows], lambda orders: derivatives[orders[0] - 1], _span(call))
    return JetArray.of(slopes.value, _kept(Jacobian.of(shape, terms), slopes.keep), None)


@rule_for("<chain>")
def chain(call: Call) -> Result:
    form, (x,), order = call.node.op, call.jets, _span(call).order
    assert isinstance(form, Chain)
    unit = _unit(x, call) if form.needs_unit else None
    slopes = slopes_along(call.node, call.scope, linear(lambda unit: filled(unit, x.value), unit))
    if slopes.second is None:
        return dataclasses.replace(slopes, unit=unit).of(x, call.context)
    derivatives: list[MaybeArray] = [slopes.slope, slopes.second]
    if order > 2:
        with explaining_failures(call):
            tower = Tower(call.of_jets, [x.value], [unit])
            derivatives = [tower.derivative((k,)) for k in range(1, order + 1)]
    return _function_of(x, dataclasses.replace(slopes, unit=unit), derivatives, call)


@rule_for(staging.elementwise_p)
def given_derivatives(call: Call) -> Result:
    return _function_of(call.jets[0], Slopes(call.primal()), [*map(jnp.asarray, call.values[2:])], call)


def _elementwise(
    call: Call, fn: Callable[..., jax.Array], jets: Sequence[JetArray], keeps: Sequence[MaybeArray]
) -> JetArray:
    """The jet of an elementwise `fn` of several jets. Each counts only where its entry of `keeps` is true."""
    value = call.primal()
    own_units = [_unit(x, call) for x in jets]
    rows = [_rows_in_unit(x, unit, keep, value) for x, unit, keep in zip(jets, own_units, keeps)]
    with explaining_failures(call):
        tower = Tower(fn, [x.value for x in jets], own_units)
        terms = taylor.composed(rows, tower.derivative, _span(call))
    return JetArray.of(value, Jacobian.of(value.shape, terms), None)


@rule_for(*(families.CURVED - {"div"}))
def elementwise(call: Call) -> Result:
    return _elementwise(call, call.of_jets, call.jets, [None] * len(call.jets))


@rule_for("abs", "sign")
def not_holomorphic(call: Call) -> Result | Declined:
    """For a complex number these are smooth functions of its real and imaginary parts."""
    (z,) = call.jets
    if not jnp.iscomplexobj(z.value):
        return RULES.find(call.node)(call)
    parts = [JetArray(part(z.value), z.jacobian.map_data(part), None) for part in (jnp.real, jnp.imag)]
    return _elementwise(call, lambda x, y: call.bind(lax.complex(x, y)), parts, [None, None])


@rule_for("custom_jvp_call")
def custom_function(call: Call) -> Result | Declined:
    """An elementwise one, such as `logaddexp`, does without nested `jvp`."""
    if second_derivative(call.node) is None:
        return RULES.find(call.node)(call)
    values = [x.value for x in call.jets]
    keeps = []
    for position, x in enumerate(values):
        # A custom rule drops an argument's derivatives exactly where it drops a NaN.
        of_one = lambda y, position=position: call.of_jets(*versions.replaced(values, [position], [y]))
        with jax.debug_nans(False):
            probe = jax.jvp(of_one, [lax.stop_gradient(x)], [jnp.full_like(x, jnp.nan)])[1]
            keeps.append(jnp.isnan(probe))
    return _elementwise(call, call.of_jets, call.jets, keeps)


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

    def as_product(a: jax.Array, b: jax.Array) -> jax.Array:
        # Both factors are free of the unit of b, whose powers might leave the range.
        unit = lax.stop_gradient(b)
        return (a / unit) * (unit / b)

    out = interpreter.apply(as_product, call.context, *call.args)
    return JetArray.of(call.primal(), out.jacobian, None)


rule_for("custom_linear_solve")(nested_jvp)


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
