"""Functions with a `jax.custom_jvp` or `jax.custom_vjp` rule. That rule is what gets differentiated."""

from typing import Any

import jax
import jax.numpy as jnp

from flaxlap import _compat
from flaxlap.core import errors
from flaxlap.core.jet import JetArray
from flaxlap.core.registry import Call, rule_for
from flaxlap.rules import axes
from flaxlap.rules.axes import Tie
from flaxlap.rules.chain import Chain, differentiate, filled, shared_chains
from flaxlap.rules.generic import (
    DERIVATIVE_FAILURES,
    Arrays,
    Differentiable,
    TangentMap,
    no_derivative,
    tangent_map,
)


def _transposed_vjp(fn: Differentiable) -> TangentMap:
    def tangents_of(values: Arrays, tangents: Arrays) -> Arrays:
        results, pull = jax.vjp(fn, *values)
        return jax.linear_transpose(pull, results)(tuple(tangents))[0]

    return tangents_of


def _second_order(tangents_of: TangentMap, values: Arrays) -> _compat.Jaxpr:
    """All that the rule will compute, as a jaxpr of the values and two sets of tangents."""

    def both(x: Arrays, u: Arrays, v: Arrays) -> Any:
        return jax.jvp(lambda x: tangents_of(x, v), (x,), (u,))

    return jax.make_jaxpr(both)(values, values, values)


def _ties(program: _compat.Jaxpr, inputs: int, outputs: int) -> list[Tie]:
    ties = []
    for tie in axes.ties_through(program):
        firsts, seconds = tie[3 * inputs : 3 * inputs + outputs], tie[3 * inputs + outputs :]
        if all(b is None or a == b for a, b in zip(firsts, seconds)):
            ties.append((*tie[:inputs], *firsts))
    return ties


def _is_elementwise(arrays: list[Any], ties: list[Tie]) -> bool:
    like = arrays[0]
    alike = all(x.shape == like.shape and x.dtype == like.dtype for x in arrays)
    tied = all((axis,) * len(arrays) in ties for axis, size in enumerate(like.shape) if size > 1)
    return alike and tied and jnp.issubdtype(like.dtype, jnp.floating)


def _selects(jaxpr: _compat.Jaxpr) -> bool:
    return any(
        eqn.primitive.name in ("select_n", "cond") or any(map(_selects, _compat.sub_jaxprs(eqn)))
        for eqn in jaxpr.jaxpr.eqns
    )


def _extend_chain(fn: Differentiable, chains: list[Chain], program: _compat.Jaxpr) -> list[Any]:
    jets, (position,) = fn.call.jets, fn.varying

    def function(*x: jax.Array) -> jax.Array:
        return fn(*x)[0]

    first, second = differentiate(function, jets, chains, curved=True)
    keep = None
    if _selects(program) or any(chain.keep is not None for chain in chains):
        # The rule drops the base's derivatives exactly where it drops a NaN.
        nan = jnp.full(first.shape, jnp.nan, first.dtype)
        probes = [nan if x.keep is None else jnp.where(filled(x.keep, nan), nan, 0) for x in chains]
        values = [jax.lax.stop_gradient(jet.value) for jet in jets]
        keep = jnp.isnan(jax.jvp(function, values, probes)[1])
    jet = JetArray(fn.results[position], Chain(chains[0].base, fn.call.context, first, second, keep))
    return [jet if i == position else y for i, y in enumerate(fn.results)]


@rule_for("custom_jvp_call", "custom_vjp_call")
def custom_derivative(call: Call) -> Any:
    fn, jets = Differentiable(call), call.jets
    forward = call.primitive.name == "custom_jvp_call"
    if any(isinstance(arg, JetArray) for arg in call.args[: call.params["num_consts"]]):
        raise errors.UnsupportedError(
            "A function with a custom derivative closes over a value that depends on the input, "
            f"{call.where}. Its rule gives no derivative by that value. Pass the value as an argument."
        )
    tangents_of = tangent_map(fn) if forward else _transposed_vjp(fn)
    try:
        program = _second_order(tangents_of, [jet.value for jet in jets])
        ties = _ties(program, len(jets), len(fn.varying))
        results = [fn.results[i] for i in fn.varying]
        elementwise = forward and len(results) == 1 and _is_elementwise([*jets, *results], ties)
        if elementwise and (chains := shared_chains(jets, call.context)):
            return _extend_chain(fn, chains, program)
        return fn.push_forward(tangents_of, ties)
    except errors.Error:
        raise
    except DERIVATIVE_FAILURES as cause:
        raise no_derivative(call, cause) from cause
