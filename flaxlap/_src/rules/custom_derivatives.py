"""Functions with a `jax.custom_jvp` or `jax.custom_vjp` rule. That rule is what gets differentiated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import is_jet
from flaxlap._src.interpret import elementwise
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.failures import explaining_failures
from flaxlap._src.interpret.push_forward import Arrays, Mode, TangentMap, by_forward_mode, tangent_map
from flaxlap._src.ir import calls, families
from flaxlap._src.passes import axes
from flaxlap._src.passes.axes import Tie
from flaxlap._src.passes.plan.chains import second_derivative
from flaxlap._src.rules.generic import Differentiable

_NOT_LINEAR = (families.CURVED - {"div"}) | families.KINKED | families.FLAT | {"ge", "gt", "le", "lt"}


def _by_reverse_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    """The jvp as the transpose of the vjp, which is all that a custom_vjp has."""
    results, pull = jax.vjp(fn, values)
    return jax.linear_transpose(pull, results)((tangents,))[0]


def _check_linear(jaxpr: versions.Jaxpr, from_cotangents: list[bool]) -> None:
    """Raises if the cotangents pass a step such as a clip. A solver's loop is taken on trust."""
    tainted = {var for var, flag in zip(jaxpr.jaxpr.invars, from_cotangents) if flag}
    for eqn in jaxpr.jaxpr.eqns:
        flags, name = (
            [bool(tainted.intersection(versions.variables([x]))) for x in eqn.invars],
            eqn.primitive.name,
        )
        if any(flags) and (name in _NOT_LINEAR or (name == "div" and flags[1])):
            raise ValueError(f"its backward pass applies `{name}` to the cotangent, and so is not linear")
        if any(flags):
            tainted.update(eqn.outvars)
            for sub in (
                versions.sub_jaxprs(eqn)
                if name in ("scan", "cond") or calls.kind_of(eqn) in (calls.Kind.PLAIN, calls.Kind.CUSTOM_JVP)
                else ()
            ):
                _check_linear(sub, flags[len(flags) - len(sub.in_avals) :])


def _by_every_cotangent(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    """The jvp from one vjp for each result, as in `jax.jacrev`, for a backward pass with no transpose."""
    results, pull = jax.vjp(fn, values)
    _check_linear(jax.make_jaxpr(pull)(results), [True] * len(results))

    def along(i: int, unit: jax.Array) -> jax.Array:
        (pulled,) = pull([unit if j == i else jnp.zeros_like(y) for j, y in enumerate(results)])
        return jnp.stack(
            [jnp.sum(g * t).real.astype(unit.real.dtype) for g, t in zip(pulled, tangents)]
        ).sum()

    def tangent(i: int, y: jax.Array) -> jax.Array:
        units = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
        part = lambda phase: jax.vmap(functools.partial(along, i))(phase * units).reshape(y.shape)
        return jax.lax.complex(part(1), part(-1j)) if jnp.iscomplexobj(y) else part(1)

    return [tangent(i, y) for i, y in enumerate(results)]


def _both_derivatives(tangents_of: TangentMap, second: Mode, x: Arrays, u: Arrays, v: Arrays) -> Arrays:
    return tangents_of(x, v) + second(lambda y: tangents_of(y, v), x, u)


def _second_order(fn: Differentiable, values: Arrays) -> tuple[Mode, Mode, versions.Jaxpr]:
    """How to take the first and the second derivative, and both as a jaxpr of values and two tangents.

    Forward mode comes first, since only it passes a while loop. It fails where a custom_vjp is called.
    """
    forward = fn.call.node.name == "custom_jvp_call"
    modes = [(by_forward_mode,) * 2] * forward + [
        (_by_reverse_mode, by_forward_mode),
        (_by_reverse_mode,) * 2,
        (_by_every_cotangent,) * 2,
    ]
    failures: list[Exception] = []
    for first, second in modes:
        both = functools.partial(_both_derivatives, tangent_map(fn, first), second)
        try:
            program = jax.make_jaxpr(both)(values, values, values)
            if not versions.holds(program, "custom_lin"):  # stands for a jvp that does not exist
                return first, second, program
        except errors.DERIVATIVE_FAILURES as failure:
            failures.append(failure)
    raise failures[0]


def _ties(program: versions.Jaxpr, inputs: int, outputs: int) -> list[Tie]:
    ties = []
    for tie in axes.ties_through(program):
        firsts, seconds = tie[3 * inputs : 3 * inputs + outputs], tie[3 * inputs + outputs :]
        if all(b is None or a == b for a, b in zip(firsts, seconds)):
            ties.append((*tie[:inputs], *firsts))
    return ties


def check_closure(call: Call) -> None:
    if any(map(is_jet, call.args[: call.params["num_consts"]])):
        raise errors.UnsupportedError(
            "A function with a custom derivative closes over a value that depends on the input, "
            f"{call.node.source.where}. Its rule gives no derivative by that value. "
            "Pass the value as an argument."
        )


@rule_for("custom_jvp_call", "custom_vjp_call")
def custom_derivative(call: Call) -> Result:
    check_closure(call)
    # Nested `jvp` is as cheap up to second order, and beyond that it grows exponentially.
    if (
        call.context.algebra.order > 2
        and call.node.name == "custom_jvp_call"
        and second_derivative(call.node)
    ):
        with explaining_failures(call):
            return elementwise.jet_of(call, is_curved=True, may_drop=True)
    fn = Differentiable(call)
    with explaining_failures(call):
        first, second, program = _second_order(fn, [jet.value for jet in call.jets])
        return fn.push_forward(
            tangent_map(fn, first), _ties(program, len(call.jets), len(fn.varying)), second
        )
