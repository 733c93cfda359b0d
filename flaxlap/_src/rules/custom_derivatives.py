"""The rule of functions with a `jax.custom_jvp` or `jax.custom_vjp`.

The user's rule gives the first derivative, and differentiating that rule gives the second.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flaxlap._src import errors, programs, versions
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

# A division is left out, because it is linear in its numerator.
_NOT_LINEAR = (families.CURVED - {"div"}) | families.KINKED | families.FLAT | {"ge", "gt", "le", "lt"}


def _by_reverse_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    """Computes the jvp as the transpose of the vjp, which is all that a `custom_vjp` has."""
    results, pull_back = jax.vjp(fn, values)
    push_forward = jax.linear_transpose(pull_back, results)
    return push_forward((tangents,))[0]


def _check_linear(jaxpr: versions.Jaxpr, from_cotangents: list[bool]) -> None:
    """Raises if a backward pass applies a step such as a clip to the cotangents.

    `from_cotangents` says which arguments of `jaxpr` depend on them. A solver's loop is taken on trust.
    """
    dependent = {var for var, depends in zip(jaxpr.jaxpr.invars, from_cotangents) if depends}
    for eqn in jaxpr.jaxpr.eqns:
        operand_depends = [not dependent.isdisjoint(programs.variables([atom])) for atom in eqn.invars]
        if not any(operand_depends):
            continue
        name = eqn.primitive.name
        divides_by_cotangent = name == "div" and operand_depends[1]
        if name in _NOT_LINEAR or divides_by_cotangent:
            raise ValueError(f"its backward pass applies `{name}` to the cotangent, and so is not linear")
        dependent.update(eqn.outvars)

        if name in ("scan", "cond") or calls.kind_of(eqn) in (calls.Kind.PLAIN, calls.Kind.CUSTOM_JVP):
            for body in versions.sub_jaxprs(eqn):
                # A body takes the last operands. Those of a `cond` begin with its predicate.
                skipped = len(operand_depends) - len(body.in_avals)
                _check_linear(body, operand_depends[skipped:])


def _by_every_cotangent(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    """Computes the jvp from one vjp for each element of the results, as `jax.jacrev` does.

    This is the last resort, for a backward pass that JAX cannot transpose.
    """
    results, pull_back = jax.vjp(fn, values)
    _check_linear(jax.make_jaxpr(pull_back)(results), [True] * len(results))

    def component(position: int, cotangent: jax.Array) -> jax.Array:
        """Returns the product of `cotangent` with the tangent of the result at `position`."""
        cotangents = [
            cotangent if other == position else jnp.zeros_like(y) for other, y in enumerate(results)
        ]
        (gradients,) = pull_back(cotangents)
        products = []
        for gradient, tangent in zip(gradients, tangents):
            products.append(jnp.sum(gradient * tangent).real.astype(cotangent.real.dtype))
        return jnp.stack(products).sum()

    def tangent_of_result(position: int, y: jax.Array) -> jax.Array:
        units = jnp.eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)

        def components(phase: complex) -> jax.Array:
            return jax.vmap(functools.partial(component, position))(phase * units).reshape(y.shape)

        if jnp.iscomplexobj(y):
            # The product takes the real part, so a cotangent of -i reads the imaginary part.
            return jax.lax.complex(components(1), components(-1j))
        return components(1)

    return [tangent_of_result(position, y) for position, y in enumerate(results)]


def _both_derivatives(tangents_of: TangentMap, second: Mode, x: Arrays, u: Arrays, v: Arrays) -> Arrays:
    """Returns the first derivatives at `x` along `v`, followed by the second ones along `v` and `u`."""
    first_derivatives = tangents_of(x, v)
    second_derivatives = second(lambda y: tangents_of(y, v), x, u)
    return first_derivatives + second_derivatives


def _choose_modes(fn: Differentiable, values: Arrays) -> tuple[Mode, Mode, versions.Jaxpr]:
    """Finds modes that can take the first and the second derivative, and traces `_both_derivatives` in them.

    Forward mode is tried first, since only it passes a while loop. It fails where a `custom_vjp` is called.
    """
    candidates: list[tuple[Mode, Mode]] = [
        (_by_reverse_mode, by_forward_mode),
        (_by_reverse_mode, _by_reverse_mode),
        (_by_every_cotangent, _by_every_cotangent),
    ]
    if fn.call.node.name == "custom_jvp_call":
        candidates.insert(0, (by_forward_mode, by_forward_mode))

    failures: list[Exception] = []
    for first, second in candidates:
        both = functools.partial(_both_derivatives, tangent_map(fn, first), second)
        try:
            program = jax.make_jaxpr(both)(values, values, values)
            # A `custom_lin` stands for a jvp that does not exist. It traces, but would fail when it runs.
            if not programs.holds(program, "custom_lin"):
                return first, second, program
        except errors.DERIVATIVE_FAILURES as failure:
            failures.append(failure)
    raise failures[0]


def _ties(program: versions.Jaxpr, input_count: int, output_count: int) -> list[Tie]:
    """Returns the ties of the function that hold for both its derivatives, which `program` computes."""
    argument_count = 3 * input_count  # The program takes the values and two sets of tangents.
    ties = []
    for tie in axes.ties_through(program):
        input_axes = tie[:input_count]
        first_axes = tie[argument_count : argument_count + output_count]
        second_axes = tie[argument_count + output_count :]
        if all(second is None or first == second for first, second in zip(first_axes, second_axes)):
            ties.append((*input_axes, *first_axes))
    return ties


def check_closure(call: Call) -> None:
    """Raises if the function closes over a jet, whose derivatives its rule would silently leave out."""
    closed_over = call.args[: call.params["num_consts"]]
    if any(map(is_jet, closed_over)):
        raise errors.UnsupportedError(
            "A function with a custom derivative closes over a value that depends on the input, "
            f"{call.node.source.where}. Its rule gives no derivative by that value. "
            "Pass the value as an argument."
        )


@rule_for("custom_jvp_call", "custom_vjp_call")
def custom_derivative(call: Call) -> Result:
    check_closure(call)
    # Up to second order, nested `jvp` is as cheap as the elementwise rule. Beyond, it grows exponentially.
    is_high_order = call.context.algebra.order > 2
    if is_high_order and call.node.name == "custom_jvp_call" and second_derivative(call.node):
        with explaining_failures(call):
            return elementwise.jet_of(call, is_curved=True, may_drop=True)

    fn = Differentiable(call)
    with explaining_failures(call):
        first, second, program = _choose_modes(fn, [jet.value for jet in call.jets])
        tangents_of = tangent_map(fn, first)
        ties = _ties(program, len(call.jets), len(fn.varying))
        return fn.push_forward(tangents_of, ties, second)
