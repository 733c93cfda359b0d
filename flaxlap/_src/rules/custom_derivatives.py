"""Functions with a `jax.custom_jvp` or `jax.custom_vjp` rule. That rule is what gets differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import JetArray
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules import axes
from flaxlap._src.rules.axes import Tie
from flaxlap._src.rules.chain import Chain, differentiate, filled, shared_chains
from flaxlap._src.rules.generic import (
    DERIVATIVE_FAILURES,
    Arrays,
    Derivative,
    Differentiable,
    TangentMap,
    by_forward_mode,
    no_derivative,
    tangent_map,
)


def _by_reverse_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    """The jvp as the transpose of the vjp, which is all that a custom_vjp has."""
    results, pull = jax.vjp(fn, values)
    return jax.linear_transpose(pull, results)((tangents,))[0]


def _both_derivatives(tangents_of: TangentMap, second: Derivative, x: Arrays, u: Arrays, v: Arrays) -> Any:
    return tangents_of(x, v), second(lambda y: tangents_of(y, v), x, u)


def _second_order(fn: Differentiable, values: Arrays) -> tuple[Derivative, Derivative, versions.Jaxpr]:
    """How to take the first and the second derivative, and both as a jaxpr of values and two tangents.

    Forward mode comes first, since only it passes a while loop. It fails where a custom_vjp is called.
    """
    forward = fn.call.primitive.name == "custom_jvp_call"
    modes = [(by_forward_mode,) * 2] * forward + [
        (_by_reverse_mode, by_forward_mode),
        (_by_reverse_mode,) * 2,
    ]
    failures: list[Exception] = []
    for first, second in modes:
        both = functools.partial(_both_derivatives, tangent_map(fn, first), second)
        try:
            program = jax.make_jaxpr(both)(values, values, values)
            if not versions.holds(program, "custom_lin"):  # stands for a jvp that does not exist
                return first, second, program
        except DERIVATIVE_FAILURES as failure:
            failures.append(failure)
    raise failures[0]


def _ties(program: versions.Jaxpr, inputs: int, outputs: int) -> list[Tie]:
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


def _extend_chain(fn: Differentiable, chains: list[Chain], program: versions.Jaxpr) -> list[Any]:
    jets, (position,) = fn.call.jets, fn.varying

    def function(*x: jax.Array) -> jax.Array:
        return fn(*x)[0]

    first, second = differentiate(function, jets, chains, curved=True)
    keep = None
    if versions.holds(program, "select_n", "cond") or any(chain.keep is not None for chain in chains):
        # The rule drops the base's derivatives exactly where it drops a NaN.
        with jax.debug_nans(False):
            nan = jnp.full(first.shape, jnp.nan, first.dtype)
            probes = [nan if x.keep is None else jnp.where(filled(x.keep, nan), nan, 0) for x in chains]
            values = [jax.lax.stop_gradient(jet.value) for jet in jets]
            keep = jnp.isnan(jax.jvp(function, values, probes)[1])
    jet = JetArray(fn.results[position], Chain(chains[0].base, fn.call.context, first, second, keep))
    return [jet if i == position else y for i, y in enumerate(fn.results)]


@rule_for("custom_jvp_call", "custom_vjp_call")
def custom_derivative(call: Call) -> Any:
    fn, jets = Differentiable(call), call.jets
    if any(isinstance(arg, JetArray) for arg in call.args[: call.params["num_consts"]]):
        raise errors.UnsupportedError(
            "A function with a custom derivative closes over a value that depends on the input, "
            f"{call.where}. Its rule gives no derivative by that value. Pass the value as an argument."
        )
    try:
        first, bend, program = _second_order(fn, [jet.value for jet in jets])
        forward = first is by_forward_mode
        ties = _ties(program, len(jets), len(fn.varying))
        results = [fn.results[i] for i in fn.varying]
        elementwise = forward and len(results) == 1 and _is_elementwise([*jets, *results], ties)
        if elementwise and (chains := shared_chains(jets, call.context)):
            return _extend_chain(fn, chains, program)
        return fn.push_forward(tangent_map(fn, first), ties, bend)
    except errors.Error:
        raise
    except DERIVATIVE_FAILURES as cause:
        raise no_derivative(call, cause) from cause
