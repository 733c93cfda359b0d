"""The rules for all that JAX can differentiate and that has no closed form here."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import JetArray, derivatives_of, is_jet
from flaxlap._src.algebra.span import Span
from flaxlap._src.interpret.context import Call, Result, Rules, rule_for
from flaxlap._src.interpret.push_forward import (
    MAX_NESTED_OPERATIONS,
    Arrays,
    Derivative,
    TangentMap,
    TooManyOperations,
    by_forward_mode,
    push_forward,
    tangent_map,
)
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.passes import axes
from flaxlap._src.passes.axes import Tie

# Smaller losses of sparsity cost too little to mention.
_WARN_WIDTH, _WARN_GROWTH = 24, 4


def _warn_if_widened(call: Call, results: Sequence[JetArray]) -> None:
    """For the losses of sparsity that the user can avoid."""
    before, after = (max((x.jacobian.width for x in side), default=0) for side in (call.jets, results))
    name = call.node.plain_name
    if after < max(_WARN_WIDTH, _WARN_GROWTH * before):
        return
    if name in ("gather", *families.SCATTERS):
        remedy = "Its positions are traced. If they are fixed, close over them as a NumPy array."
    elif name in ("custom_vjp_call", "pallas_call") or name != call.node.name:
        remedy = "If it treats rows separately, a `flaxlap.custom_laplacian` rule keeps the sparsity."
    else:
        return
    message = f"`{name}` {call.node.source.where} widens the Jacobian from {before} to {after}. {remedy}"
    call.context.session.warn_once(message)


class Differentiable:
    """A call, seen as a function from its jets to the results whose derivatives are wanted."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.results = call.primals()
        self.varying = [i for i, y in enumerate(self.results) if call.wanted[i] and is_differentiable(y)]

    def __call__(self, *values: jax.Array) -> Arrays:
        results = self.call.node.apply(*self.call.with_jets_at(values))
        return [results[i] for i in self.varying]

    def ties(self) -> list[Tie]:
        args = self.call.args
        places = [i for i, arg in enumerate(args) if is_jet(arg)] + [len(args) + i for i in self.varying]
        return [tuple(tie[i] for i in places) for tie in axes.ties_of(self.call.node.source.equation)]

    def push_forward(
        self, tangents_of: TangentMap, ties: Sequence[Tie], curvature: Derivative | None
    ) -> Result:
        varying = [jnp.asarray(self.results[i]) for i in self.varying]
        jets = push_forward(tangents_of, self.call.jets, varying, ties, self.call.context.metric, curvature)
        _warn_if_widened(self.call, jets)
        return versions.replaced(self.results, self.varying, jets)


def no_derivative(call: Call, cause: Exception) -> errors.UnsupportedError:
    if any(eqn.primitive.name == "call_exported" for eqn, _ in call.node.equations()):
        return errors.UnsupportedError(
            f"A function from `jax.export` is called {call.node.source.where}. It is a finished program, "
            "which JAX can neither batch nor differentiate in forward mode. Apply flaxlap to the Python "
            "function that it was made from, and export the result."
        )
    reason, stack = str(cause).strip().partition("\n")[0] or type(cause).__name__, call.node.source.stack
    remedy = (
        "Give the function that holds it a rule, as in\n"
        "    g = flaxlap.custom_laplacian(g)\n"
        "    g.defrule(lambda x: flaxlap.jets.elementwise(x, g(x.value), dg(x.value), d2g(x.value)))\n"
        "or use `jax.custom_jvp` or `flaxlap.register_primitive_rule`. "
    )
    times = "twice"
    if isinstance(metric := call.context.metric, Span):
        times = f"{metric.order} times"
        remedy = "Give it a `jax.custom_jvp` rule: one in `flaxlap.jets` does not reach these derivatives. "
    if stack and (package := errors.package_of(stack[0][0])):
        remedy = (
            f"The call comes from {package}. Choose an option of that library which allows forward mode or "
            "second derivatives, or give your call a rule with `flaxlap.custom_laplacian`. "
        )
    return errors.UnsupportedError(
        f"JAX cannot differentiate `{call.node.plain_name}` {times} {call.node.source.where} "
        f"({reason}). {remedy}If its derivative should count as zero, wrap its input in "
        "`jax.lax.stop_gradient`."
    )


@contextlib.contextmanager
def explaining_failures(call: Call) -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except TooManyOperations as cause:
        raise errors.UnsupportedError(
            f"These derivatives of `{call.node.plain_name}` {call.node.source.where} need nested `jvp` with "
            f"about {cause.args[0]:,} operations, and the limit is {MAX_NESTED_OPERATIONS:,}. Lower the "
            "order, or write that step with products and elementwise functions, which have no such limit."
        ) from None
    except errors.DERIVATIVE_FAILURES as cause:
        raise no_derivative(call, cause) from cause


@rule_for(*families.GENERIC, *families.FLAT)
def nested_jvp(call: Call, curved: bool = True) -> Result:
    fn = Differentiable(call)
    with explaining_failures(call):
        return fn.push_forward(tangent_map(fn), fn.ties(), by_forward_mode if curved else None)


@rule_for(*families.PIECEWISE_LINEAR)
def linear_map(call: Call) -> Result:
    return nested_jvp(call, curved=False)


@rule_for(*families.BILINEAR)
def bilinear_map(call: Call) -> Result:
    return nested_jvp(call, curved=len(call.jets) > 1)


@rule_for("triangular_solve")
def linear_in_right_side(call: Call) -> Result:
    return nested_jvp(call, curved=is_jet(call.args[0]))


@rule_for(Rules.FALLBACK)
def unknown(call: Call) -> Result:
    """A tag of kfac-jax, whichever copy of it is in use, returns some of its operands."""
    name = call.node.plain_name
    if name not in ("layer_tag", "loss_tag") or "kfac_jax" not in type(call.node.op).__module__:
        return nested_jvp(call)
    meta = call.params["meta"]
    places = (
        meta.outputs_index
        if name == "layer_tag"
        else map(meta.argument_names.index, meta.parameter_dependants)
    )
    return [
        JetArray.of(y, *derivatives_of(call.args[i])) for y, i in zip(call.primals(), places, strict=True)
    ]
