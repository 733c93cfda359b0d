"""Unrolls short loops around a neighbour list, because its sparsity cannot cross the border of a loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from flaxlap._src import programs, tuning, versions
from flaxlap._src.ir import calls
from flaxlap._src.ir.graph import Node, is_differentiable


def _uses_neighbour_list(eqn: versions.Equation, varies: Sequence[bool], is_traced: Sequence[bool]) -> bool:
    """Tells whether the equation, or one within it, gathers or scatters derivatives at many traced positions.

    `varies` tells the operands that have derivatives, and `is_traced` those that are only known at run time.
    """
    if eqn.primitive.name in ("gather", "scatter-add"):
        positions = eqn.invars[1]
        return any(varies) and is_traced[1] and positions.aval.size >= tuning.MIN_OPENED_LIST
    if eqn.primitive.name == "scan":
        varies, is_traced = _flags_within_scan(eqn, varies, is_traced)
    elif calls.kind_of(eqn) not in calls.TRANSPARENT:
        return False
    return _body_uses_neighbour_list(versions.sub_jaxprs(eqn)[0], varies, is_traced)


def _flags_within_scan(
    eqn: versions.Equation, varies: Sequence[bool], is_traced: Sequence[bool]
) -> tuple[list[bool], list[bool]]:
    """Turns the flags of a scan's operands into those of its body's inputs."""
    constant_count, carry_count = versions.scan_counts(eqn.params, len(varies))
    # After one step, a carry may have taken on the derivatives of any operand.
    varies_within = list(varies)
    varies_within[constant_count : constant_count + carry_count] = [any(varies)] * carry_count
    # All but the constants change from step to step, so the body cannot know them.
    is_traced_within = [flag or position >= constant_count for position, flag in enumerate(is_traced)]
    return varies_within, is_traced_within


def _are_among(atoms: Sequence[versions.Atom], variables: set[versions.Atom]) -> list[bool]:
    return [not isinstance(atom, Literal) and atom in variables for atom in atoms]


def _body_uses_neighbour_list(
    body: versions.Jaxpr, varies: Sequence[bool], is_traced: Sequence[bool]
) -> bool:
    inputs = body.jaxpr.invars
    varying = {var for var, flag in zip(inputs, varies) if flag and is_differentiable(var.aval)}
    traced = {var for var, flag in zip(inputs, is_traced) if flag}
    for eqn in body.jaxpr.eqns:
        operand_varies = _are_among(eqn.invars, varying)
        operand_is_traced = _are_among(eqn.invars, traced)
        if _uses_neighbour_list(eqn, operand_varies, operand_is_traced):
            return True
        if any(operand_varies):
            varying.update(var for var in eqn.outvars if is_differentiable(var.aval))
        if any(operand_is_traced):
            traced.update(eqn.outvars)
    return False


def is_worthwhile(node: Node) -> bool:
    """Tells whether the node is a short scan that uses a neighbour list, and holds no other scan."""
    if node.name != "scan" or node.has_effects:
        return False
    eqn = node.source.equation
    length = node.params["length"]
    is_short = isinstance(length, int) and 0 < length <= tuning.MAX_OPENED_STEPS
    if not is_short or programs.holds(versions.sub_jaxprs(eqn)[0], "scan"):
        return False
    varies = [x.varies for x in node.operands]
    is_traced = [not x.constant for x in node.operands]
    return _uses_neighbour_list(eqn, varies, is_traced)


def opened(node: Node, *args: jax.Array) -> list[jax.Array]:
    """Computes the results of a scan with a Python loop."""
    body = versions.as_function(node.params["jaxpr"])
    constant_count, carry_count = versions.scan_counts(node.params, len(args))
    constants = args[:constant_count]
    carry = args[constant_count : constant_count + carry_count]
    scanned = args[constant_count + carry_count :]

    steps = range(node.params["length"])
    order = reversed(steps) if node.params["reverse"] else steps
    outputs_of_step = {}
    for step in order:
        slices = [jax.lax.index_in_dim(x, step, keepdims=False) for x in scanned]
        results = body(*constants, *carry, *slices)
        carry = tuple(results[:carry_count])
        outputs_of_step[step] = results[carry_count:]

    outputs = [outputs_of_step[step] for step in steps]
    stacked = [jnp.stack(pieces) for pieces in zip(*outputs)]
    return [*carry, *stacked]
