"""Follows an axis through a node, or through all the nodes of a group."""

from collections.abc import Iterator, Mapping

from flaxlap._src import versions
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.passes import axes, staging
from flaxlap._src.passes.axes import Tie
from flaxlap._src.passes.plan.chains import second_derivative


def _steps(node: Node) -> Iterator[Node]:
    if node.body is None:
        yield node
    for inner in node.body.nodes if node.body else ():
        yield from _steps(inner)


def _aligned(node: Node) -> list[Tie]:
    values, rank = (*node.operands, *node.results), node.results[0].ndim
    return [tuple(x.ndim + a if x.ndim + a >= 0 else None for x in values) for a in range(-rank, 0)]


def _treats_all_alike(node: Node) -> bool:
    """Whether a `custom_jvp` function and its derivatives do the same to each element."""
    program = second_derivative(node) if node.varying else None
    if program is None or any(x.size != 1 and x.shape != node.results[0].shape for x in node.operands):
        return False
    equations = [*versions.equations(program)]
    constants = [
        c
        for jaxpr in [program, *(j for e in equations for j in versions.sub_jaxprs(e))]
        for c in jaxpr.consts
    ]
    return all(c.size == 1 for c in constants) and all(
        e.primitive.name in families.POINTWISE
        or calls.kind_of(e)
        or (e.primitive.name == "broadcast_in_dim" and e.invars[0].aval.size == 1)
        for e in equations
    )


def _ties(node: Node) -> list[Tie]:
    eqn = node.source.equation
    if node.op in (staging.value_p, staging.elementwise_p):
        return _aligned(node)
    if node.name == "custom_jvp_call":
        return _aligned(node) if _treats_all_alike(node) else []
    if node.name in ("gather", *families.SCATTERS):  # their ties leave the positions out
        return axes.whole_axes(eqn)
    return [] if axes.communicates(eqn) else axes.ties_of(eqn)


def row_axes(node: Node, given: Mapping[Value, int]) -> dict[Value, int] | None:
    """If `node` does the same to each row of the `given` operands: the axis of the rows, in all that has one.

    It may then be run on any rows, picked along those axes.
    """
    found, count = dict(given), 0
    size, steps = (
        next(x.shape[axis] for x, axis in given.items()),
        {step: _ties(step) for step in _steps(node)},
    )
    while count < len(found):
        count = len(found)
        for step in [*steps, *reversed(steps)]:
            values = (*step.operands, *step.results)
            known = {i: found[x] for i, x in enumerate(values) if x in found}
            tie = next((tie for tie in steps[step] if all(tie[i] == a for i, a in known.items())), None)
            if not known or (not tie and step.name == "broadcast_in_dim" and 0 not in known):
                continue
            rows = {x: a for x, a in zip(values, tie or ()) if a is not None and x.shape[a] == size}
            if not rows.keys() >= {*step.results}:
                return None
            found |= rows
    return found if found.keys() >= {*node.results} else None


def mixed_axes(node: Node, x: Value) -> list[int]:
    """The axes of an operand along which the node may combine elements."""
    labels = {x: {axis: axis for axis in range(x.ndim)}}
    for step in _steps(node):
        own = [labels.get(y) for y in step.operands]
        if any(y is not None for y in own):
            is_staged = isinstance(step.op, staging.Staged)
            results = (
                [next(filter(None, own), {})] if is_staged else axes.propagate(step.source.equation, own)
            )
            labels |= {y: kept for y, kept in zip(step.results, results) if kept is not None}
    return [axis for axis in range(x.ndim) if any(axis not in labels.get(y, [axis]) for y in node.results)]
