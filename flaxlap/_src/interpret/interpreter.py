"""Evaluates a jaxpr on jets."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import JetArray, is_jet, value_of
from flaxlap._src.algebra.layout import settled
from flaxlap._src.interpret import bottleneck, registry
from flaxlap._src.interpret.context import Context

# Deriving a jet recurses through the recipes that it waits for, and Python's stack is limited.
_MAX_DEPTH = 32


def is_differentiable(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def _mutable_operands(eqn: versions.Equation) -> list[int]:
    return [i for i, var in enumerate(eqn.invars) if versions.is_mutable(var.aval)] if eqn.effects else []


def _guard_references(eqn: versions.Equation, args: list[Any], wanted: list[bool], context: Context) -> None:
    """A reference from outside the function holds values only, so reading a jet back would lose its parts."""
    references = [args[i] for i in _mutable_operands(eqn)]
    if any(wanted) and any(id(reference) in context.overwritten for reference in references):
        raise errors.UnsupportedError(
            f"A value that depends on the input is stored in outside state and read back at "
            f"{errors.source_line(eqn.source_info)}, which would drop its derivatives. "
            "Pass the module that owns the state as an argument, or create the reference inside the function."
        )
    looks_inside = any(wanted) and versions.sub_jaxprs(eqn)
    if any(map(is_jet, args)) and not looks_inside:
        context.overwritten.update((id(reference), reference) for reference in references)


def wanted_variables(jaxpr: Any, wanted: Sequence[bool]) -> set[Any]:
    """The variables whose derivatives reach a wanted output."""
    needed = {var for var, want in zip(jaxpr.outvars, wanted) if want and not isinstance(var, Literal)}
    for eqn in reversed(jaxpr.eqns):
        feeds = any(var in needed and is_differentiable(var.aval) for var in eqn.outvars)
        stops = eqn.primitive.name == "stop_gradient" and versions.is_jax_primitive(eqn.primitive)
        if (feeds and not stops) or _mutable_operands(eqn):
            needed.update(versions.variables(eqn.invars))
    return {var for var in needed if is_differentiable(var.aval)}


def _apply_rules(call: registry.Call) -> list[Any]:
    observer = call.context.observer
    with observer.scope(call) if observer else contextlib.nullcontext():
        for rule in registry.rules(call.primitive):
            if (out := rule(call)) is not NotImplemented:
                break
        results = list(out) if call.primitive.multiple_results else [out]
        if observer:
            observer.saw(call, rule.__name__, results)
    for x in filter(is_jet, results):
        if x.is_pending and x.call is None:
            x.call = call
        if x.depth > _MAX_DEPTH:
            settled(x.pending_inputs())
            x.depth = 1
    return [
        x.value if is_jet(x) and not x.is_pending and not x.jacobian.terms and x.laplacian is None else x
        for x in results
    ]


def _evaluate(eqn: versions.Equation, args: list[Any], wanted: list[bool], context: Context) -> list[Any]:
    _guard_references(eqn, args, wanted, context)
    varies = any(map(is_jet, args))
    if varies and any(wanted):
        return _apply_rules(registry.Call(eqn, args, wanted, context))
    values = [value_of(arg) for arg in args]
    out = versions.bind(eqn.primitive, values, eqn.params)
    results = list(out) if eqn.primitive.multiple_results else [out]
    if not varies and not eqn.effects and not any(map(versions.varying_mesh_axes, results)):
        context.constants.record(eqn.primitive, values, eqn.params, results)
    return results


def _literal(literal: Any) -> Any:
    return literal.val if hasattr(literal.val, "shape") else np.asarray(literal.val, literal.aval.dtype)


def run(jaxpr: Any, args: Sequence[Any], context: Context, wanted: Sequence[bool] | None = None) -> list[Any]:
    """The outputs of `jaxpr`: jets for the wanted ones that vary, and arrays or jets for the rest."""
    closed = versions.closed(jaxpr)
    body = closed.jaxpr
    needed = wanted_variables(body, [True] * len(body.outvars) if wanted is None else wanted)
    env = dict(zip([*body.constvars, *body.invars], [*closed.consts, *args], strict=True))
    carrying = [(i, eqn) for i, eqn in enumerate(body.eqns) if not needed.isdisjoint(eqn.outvars)]
    last_read = versions.last_uses(carrying, body.outvars, len(body.eqns))
    live = {var for var, x in env.items() if is_jet(x)}
    restarts, position = bottleneck.Restarts(context), 0

    def read(var: Any) -> Any:
        return _literal(var) if isinstance(var, Literal) else env[var]

    def to_be_read(now_too: bool) -> list[JetArray]:
        return [env[var] for var in live if last_read.get(var, -1) > position - now_too]

    with context.liveness.entering(to_be_read):
        for position, eqn in enumerate(body.eqns):
            with versions.equation_context(eqn):
                wants, operands = [var in needed for var in eqn.outvars], [*map(read, eqn.invars)]
                path = restarts.shared_by(operands)
                if any(wants):
                    operands = [restarts.back_to(path, x) for x in operands]
                results = _evaluate(eqn, operands, wants, restarts.context(path))
                restarts.record(results, path)
                env.update(zip(eqn.outvars, results, strict=True))
                live.update(var for var in eqn.outvars if is_jet(env[var]))
                live = {var for var in live if last_read.get(var, -1) > position}
                for var in filter(live.__contains__, eqn.outvars):
                    ahead = (later for i, later in carrying if i > position)
                    env[var] = restarts.consider(env[var], var, live - {var}, ahead)
    return [restarts.back_to((), read(var)) for var in body.outvars]


def only_wanted(wanted: Sequence[bool], xs: Sequence[Any]) -> list[Any]:
    """Drops the derivatives of the others."""
    return [x if want else value_of(x) for want, x in zip(wanted, xs)]


def run_to_the_end(jaxpr: Any, args: Sequence[Any], context: Context, wanted: Sequence[bool]) -> list[Any]:
    """The same, with nothing left pending, and with arrays for the outputs that are not wanted."""
    outputs = only_wanted(wanted, run(jaxpr, args, context, wanted))
    with context.liveness.entering(lambda _: filter(is_jet, outputs)):
        return settled(outputs)


def trace(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[versions.Jaxpr, Any]:
    """`fn` as a jaxpr of the jets among the leaves of `args`, and the tree of its result."""
    leaves, tree = jax.tree.flatten(args)

    def of_jets(*values: jax.Array) -> Any:
        rest = iter(values)
        return fn(*jax.tree.unflatten(tree, [next(rest) if is_jet(leaf) else leaf for leaf in leaves]))

    jaxpr, shapes = jax.make_jaxpr(of_jets, return_shape=True)(*(x.value for x in leaves if is_jet(x)))
    return jaxpr, jax.tree.structure(shapes)


def apply(fn: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Evaluates a JAX function on pytrees of jets and arrays."""
    jaxpr, tree = trace(fn, args)
    return jax.tree.unflatten(tree, run(jaxpr, [*filter(is_jet, jax.tree.leaves(args))], context))
