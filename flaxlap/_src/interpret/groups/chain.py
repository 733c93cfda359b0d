"""A chain of elementwise nodes: its derivatives are taken on values, and the Jacobian is passed over once."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, filled, linear, times
from flaxlap._src.interpret import picking, units
from flaxlap._src.interpret.context import Call, Scope, rule_for
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import Node
from flaxlap._src.passes import staging
from flaxlap._src.passes.plan.chains import Chain, Picked

# For each operand of a node: its derivatives by the chain's base, or None for a constant.
_Inputs = Sequence[Slopes | None]


def _kept_by_any(xs: Sequence[Slopes]) -> MaybeArray:
    keeps = [x.keep for x in xs if x.keep is not None]
    return None if len(keeps) < len(xs) else functools.reduce(jnp.logical_or, keeps)


def _selected(value: jax.Array, which: jax.Array, cases: _Inputs) -> Slopes:
    """Selects derivatives as it does values, so that NaNs of the other cases are dropped."""

    def select(options: Sequence[MaybeArray], like: jax.Array = value) -> MaybeArray:
        present = any(option is not None for option in options)
        return lax.select_n(filled(which, value), *(filled(x, like) for x in options)) if present else None

    keep, true = None, jnp.ones(value.shape, bool)
    if any(x is None or x.keep is not None for x in cases):
        keep = select([None if x is None else true if x.keep is None else x.keep for x in cases], true)
    first, second = (
        select([x.slope if x else None for x in cases]),
        select([x.second if x else None for x in cases]),
    )
    return Slopes(value, first, second, keep)


def _arithmetic(name: str, value: jax.Array, values: Sequence[jax.Array], inputs: _Inputs) -> Slopes | None:
    """The nodes that may leave a slope a mere number, or none at all."""
    a, b, sign = inputs[0], inputs[-1], jnp.asarray(-1 if name in ("sub", "neg") else 1, value.dtype)
    if name == "neg" and a:
        return a.then(value, sign)
    if name in ("add", "add_any", "sub") and a and b:
        return Slopes(
            value, a.slope + sign * b.slope, add(a.second, times(sign, b.second)), _kept_by_any([a, b])
        )
    if name in ("add", "add_any", "sub") and (x := a or b):
        return x.then(value, sign) if name == "sub" and b else Slopes(value, x.first, x.second, x.keep)
    if name == "mul" and a and b:
        second = add(times(b.value, a.second), times(a.value, b.second), 2 * a.slope * b.slope)
        return Slopes(value, b.value * a.slope + a.value * b.slope, second, _kept_by_any([a, b]))
    if name == "mul" and (x := a or b):
        return x.then(value, jnp.asarray(values[1] if a else values[0], value.dtype))
    if name == "div" and a and not b:  # dividing the slope, as JAX does, spares an overflow of 1 / b
        return Slopes(value, a.slope / values[1], linear(lambda second: second / values[1], a.second), a.keep)
    return None


def _step(node: Node, values: Sequence[jax.Array], inputs: _Inputs, masks: bool) -> Slopes:
    (value,), xs = node.apply(*values), [x for x in inputs if x]
    if node.op is staging.elementwise_p:
        return xs[0].then(value, *map(jnp.asarray, values[2:]))
    if node.name == "select_n":
        return _selected(value, values[0], inputs[1:])
    if found := _arithmetic(node.name, value, values, inputs):
        return found

    def tangent(at: list[jax.Array], along: list[jax.Array]) -> jax.Array:
        def fn(*varying: jax.Array) -> jax.Array:
            rest = iter(varying)
            return node.apply(*(next(rest) if x else constant for x, constant in zip(inputs, values)))[0]

        return jax.jvp(fn, at, along)[1]

    at, keep = [x.value for x in xs], _kept_by_any(xs)
    firsts, seconds = [filled(x.slope, x.value) for x in xs], [filled(x.second, x.value) for x in xs]
    if masks or (node.name == "custom_jvp_call" and any(x.keep is not None for x in xs)):
        # A custom rule drops the base's derivatives exactly where it drops a NaN.
        with jax.debug_nans(False):
            nan = jnp.full(value.shape, jnp.nan, value.dtype)
            probes = [nan if x.keep is None else jnp.where(filled(x.keep, nan), nan, 0) for x in xs]
            keep = jnp.isnan(tangent([*map(lax.stop_gradient, at)], probes))
    curved = any(x.second is not None for x in xs)
    if node.name in families.KINKED:
        return Slopes(value, tangent(at, firsts), tangent(at, seconds) if curved else None, keep)
    if curved:
        first, second = jax.jvp(tangent, (at, firsts), (firsts, seconds))
    else:
        first, second = jax.jvp(lambda y: tangent(y, firsts), (at,), (firsts,))
    return Slopes(value, first, second, keep)


def slopes_of(node: Node, scope: Scope) -> Slopes:
    """The derivatives of a chain by its base, in a unit that keeps them in range."""
    assert isinstance(node.op, Chain)
    if not node.op.needs_unit:
        return slopes_along(node, scope, None)
    base = jnp.asarray(scope.value(node.op.base))
    with jax.debug_nans(False), jax.debug_infs(False):
        change = slopes_along(node, scope, lax.stop_gradient(base)).slope
        unit = units.from_value(base, change).astype(base.dtype)
    return dataclasses.replace(slopes_along(node, scope, unit), unit=unit)


def slopes_along(node: Node, scope: Scope, tangent: MaybeArray) -> Slopes:
    """The derivatives of a chain as its base moves along `tangent`, for which None stands for ones."""
    body, form = node.body, node.op
    assert body and isinstance(form, Chain)
    values = dict(zip(body.inputs, map(scope.value, node.operands)))
    slopes = {form.base: Slopes(jnp.asarray(values[form.base]), tangent)}
    for step in body.nodes:
        args = [values[x] for x in step.operands]
        if body.is_active(step):
            inputs = [slopes.get(x) if i < len(step.inputs) else None for i, x in enumerate(step.operands)]
            slopes[step.results[0]] = found = _step(step, args, inputs, step in form.masking)
            values[step.results[0]] = found.value
        else:
            values.update(zip(step.results, step.apply(*args)))
    return slopes[body.outputs[0]]


def _stored(z: jax.Array, kernels: str) -> jax.Array:
    """A copy by a kernel. XLA's CPU compiler would take a phase's sine and cosine again for every slot."""
    if not jnp.iscomplexobj(z):
        return z
    parts = picking.summed_rows(
        jnp.stack([z.real, z.imag]).reshape(1, 1, -1), 1, np.zeros((1, 1), int), kernels
    )
    return lax.complex(*parts.reshape(2, *z.shape))


@rule_for("<chain>")
def chain(call: Call) -> JetArray:
    slopes, (x,) = slopes_of(call.node, call.scope), call.jets
    if slopes.second is not None and jnp.iscomplexobj(slopes.value) and x.size >= tuning.LONG_ROW:
        stored = functools.partial(_stored, kernels=call.context.kernels)
        slopes = dataclasses.replace(slopes, value=stored(slopes.value), first=linear(stored, slopes.first))
    return slopes.of(x, call.context)


@rule_for("<picked>")
def picked_chain(call: Call) -> JetArray:
    form, (base,) = call.node.op, call.jets
    assert isinstance(form, Picked)
    slopes = slopes_of(form.chain, call.scope)
    call.scope[form.chain.results[0]] = slopes.value
    gather = call.scope.call(form.gather, call.context)
    pick = lambda x: picking.gather_values(gather, jnp.broadcast_to(x, base.shape))
    few = JetArray.of(pick(base.value), *picking.gather_derivatives(gather, base.jacobian, base.laplacian))
    parts = (linear(pick, part) for part in (slopes.first, slopes.second, slopes.keep))
    # Where the gather fills in, the derivatives are zero, and any unit but zero will do.
    unit = linear(lambda unit: picking.gather_values(gather, unit, fill=None), slopes.unit)
    return dataclasses.replace(Slopes(gather.primal(), *parts), unit=unit).of(few, call.context)
