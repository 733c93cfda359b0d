"""Turns JAX's failure to differentiate a node into an error that names the user's line and a remedy."""

import contextlib
from collections.abc import Iterator

from flaxlap._src import errors
from flaxlap._src.interpret.context import Call
from flaxlap._src.interpret.push_forward import TooManyOperations


def _remedy(call: Call) -> str:
    stack = call.node.source.stack
    package = errors.package_of(stack[0][0]) if stack else None
    if package:
        return (
            f"The call comes from {package}. Choose an option of that library which allows forward mode or "
            "second derivatives, or give your call a rule with `flaxlap.custom_laplacian`."
        )
    if call.context.algebra.metric is None:
        return "Give it a `jax.custom_jvp` rule: one in `flaxlap.jets` does not reach these derivatives."
    return (
        "Give the function that holds it a rule, as in\n"
        "    g = flaxlap.custom_laplacian(g)\n"
        "    g.defrule(lambda x: flaxlap.jets.elementwise(x, g(x.value), dg(x.value), d2g(x.value)))\n"
        "or use `jax.custom_jvp` or `flaxlap.register_primitive_rule`."
    )


def _no_derivative(call: Call, cause: Exception) -> errors.UnsupportedError:
    node = call.node
    order = call.context.algebra.order
    if any(eqn.primitive.name == "call_exported" for eqn, _ in node.equations()):
        return errors.UnsupportedError(
            f"A function from `jax.export` is called {node.source.where}. It is a finished program, "
            "which JAX can neither batch nor differentiate in forward mode. Apply flaxlap to the Python "
            "function that it was made from, and export the result."
        )
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    times = {1: "once", 2: "twice"}.get(order, f"{order} times")
    name = node.source.equation.primitive.name if node.body else node.plain_name
    return errors.UnsupportedError(
        f"JAX cannot differentiate `{name}` {times} {node.source.where} ({reason}). {_remedy(call)} "
        "If its derivative should count as zero, wrap its input in `jax.lax.stop_gradient`."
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
            f"about {cause.args[0]:,} operations, and the limit is {cause.LIMIT:,}. Lower the order, or "
            "write that step with products and elementwise functions, which have no such limit."
        ) from None
    except errors.DERIVATIVE_FAILURES as cause:
        raise _no_derivative(call, cause) from cause
