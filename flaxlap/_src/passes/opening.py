"""Unrolls short loops around a neighbour list, whose sparsity cannot cross their borders."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import tuning, versions
from flaxlap._src.ir import calls
from flaxlap._src.ir.graph import Node, is_differentiable


def _holds_list(eqn: versions.Equation, moving: Sequence[bool], traced: Sequence[bool]) -> bool:
    """Whether the body gathers or scatters what moves with the input, at many positions that are traced."""
    if eqn.primitive.name in ("gather", "scatter-add"):
        return any(moving) and traced[1] and eqn.invars[1].aval.size >= tuning.MIN_OPENED_LIST
    if eqn.primitive.name != "scan" and calls.kind_of(eqn) not in calls.TRANSPARENT:
        return False
    body = versions.sub_jaxprs(eqn)[0].jaxpr
    if eqn.primitive.name == "scan":  # all but its constants change from step to step
        consts, carried = versions.scan_counts(eqn.params, len(moving))
        moving = [any(moving) if consts <= i < consts + carried else x for i, x in enumerate(moving)]
        traced = [x or i >= consts for i, x in enumerate(traced)]
    movers = {var for var, flag in zip(body.invars, moving) if flag and is_differentiable(var.aval)}
    unknown = {var for var, flag in zip(body.invars, traced) if flag}
    for inner in body.eqns:
        own = {id(var): var for var in versions.variables(inner.invars)}
        moves, is_traced = ([own.get(id(x)) in found for x in inner.invars] for found in (movers, unknown))
        if _holds_list(inner, moves, is_traced):
            return True
        movers.update(var for var in inner.outvars if any(moves) and is_differentiable(var.aval))
        unknown.update(inner.outvars if any(is_traced) else ())
    return False


def is_worthwhile(node: Node) -> bool:
    if node.name != "scan" or node.has_effects:
        return False
    eqn, length = node.source.equation, node.params["length"]
    is_short = isinstance(length, int) and 0 < length <= tuning.MAX_OPENED_STEPS
    if not is_short or versions.holds(versions.sub_jaxprs(eqn)[0], "scan"):
        return False
    return _holds_list(eqn, [x.varies for x in node.operands], [not x.constant for x in node.operands])


def opened(node: Node, *args: jax.Array) -> list[jax.Array]:
    body = versions.as_function(node.params["jaxpr"])
    consts, carried = versions.scan_counts(node.params, len(args))
    steps: list[list[jax.Array]] = []
    carry, order = args[consts : consts + carried], -1 if node.params["reverse"] else 1
    for i in range(node.params["length"])[::order]:
        rows = (jax.lax.index_in_dim(x, i, keepdims=False) for x in args[consts + carried :])
        results = body(*args[:consts], *carry, *rows)
        carry, steps = tuple(results[:carried]), [*steps, results[carried:]]
    return [*carry, *map(jnp.stack, zip(*steps[::order]))]
