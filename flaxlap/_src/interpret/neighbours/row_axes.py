"""Follows an axis through a node, or through all the nodes of a group.

Edges survive a node that treats all rows alike. Aliases multiply along the axes that a node mixes.
"""

from collections.abc import Iterator, Mapping

from flaxlap._src import programs, versions
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.passes import axes, staging
from flaxlap._src.passes.axes import Tie
from flaxlap._src.passes.plan.chains import second_derivative


def _primitive_nodes(node: Node) -> Iterator[Node]:
    """Yields the node itself or, if it is a group, the primitives within it at any depth."""
    if node.body is None:
        yield node
        return
    for inner in node.body.nodes:
        yield from _primitive_nodes(inner)


def _elementwise_ties(node: Node) -> list[Tie]:
    """Ties the axes of all operands and results from the last one backwards, as broadcasting does."""
    values = (*node.operands, *node.results)
    ties = []
    for from_end in range(node.results[0].ndim, 0, -1):
        ties.append(tuple(x.ndim - from_end if x.ndim >= from_end else None for x in values))
    return ties


def _is_elementwise_equation(eqn: versions.Equation) -> bool:
    """A call counts as elementwise, since the equations within it are judged separately."""
    if eqn.primitive.name in families.POINTWISE or calls.kind_of(eqn):
        return True
    return eqn.primitive.name == "broadcast_in_dim" and eqn.invars[0].aval.size == 1


def _treats_elements_alike(node: Node) -> bool:
    """Tells whether a `custom_jvp` function and its derivatives do the same to each element."""
    program = second_derivative(node) if node.varying else None
    if program is None:
        return False
    if any(x.size != 1 and x.shape != node.results[0].shape for x in node.operands):
        return False

    equations = list(programs.equations(program))
    constants = list(program.consts)
    for eqn in equations:
        for jaxpr in versions.sub_jaxprs(eqn):
            constants.extend(jaxpr.consts)
    if any(constant.size != 1 for constant in constants):
        return False
    return all(map(_is_elementwise_equation, equations))


def _ties(node: Node) -> list[Tie]:
    """Returns the ties along which a primitive may be run on any selection of rows."""
    eqn = node.source.equation
    if node.op in (staging.value_p, staging.elementwise_p):
        return _elementwise_ties(node)
    if node.name == "custom_jvp_call":
        return _elementwise_ties(node) if _treats_elements_alike(node) else []
    if node.name == "gather" or node.name in families.SCATTERS:
        # Their other ties leave out the positions, whose rows would have to be selected too.
        return axes.whole_axes(eqn)
    if axes.communicates(eqn):
        return []
    return axes.ties_of(eqn)


def _follow_rows(
    node: Node, ties: list[Tie], found: Mapping[Value, int], row_count: int
) -> dict[Value, int] | None:
    """Returns the row axes that follow at one primitive from those `found`, or None if it mixes the rows."""
    values = (*node.operands, *node.results)
    known = {position: found[x] for position, x in enumerate(values) if x in found}
    if not known:
        return {}

    matching_tie: Tie = ()
    for tie in ties:
        if all(tie[position] == axis for position, axis in known.items()):
            matching_tie = tie
            break
    if not matching_tie and node.name == "broadcast_in_dim" and 0 not in known:
        return {}  # The broadcast makes the axis, so all rows are equal and its operand has none.

    followed = {}
    for x, axis in zip(values, matching_tie):
        if axis is not None and x.shape[axis] == row_count:
            followed[x] = axis
    return followed if all(y in followed for y in node.results) else None


def row_axes(node: Node, given: Mapping[Value, int]) -> dict[Value, int] | None:
    """Returns the axis of the rows in each value that has one, if `node` does the same to each row.

    The node may then be run on any rows, picked along those axes. Otherwise this returns None.

    Args:
      node: A primitive or a group.
      given: The axis of the rows in some operands. They all have the same number of rows.
    """
    first_operand, first_axis = next(iter(given.items()))
    row_count = first_operand.shape[first_axis]
    ties = {inner: _ties(inner) for inner in _primitive_nodes(node)}

    # A sweep forwards finds the rows of results, and one backwards those of the other operands.
    found = dict(given)
    count_before = 0
    while count_before < len(found):
        count_before = len(found)
        for inner in [*ties, *reversed(ties)]:
            followed = _follow_rows(inner, ties[inner], found, row_count)
            if followed is None:
                return None
            found.update(followed)
    return found if all(y in found for y in node.results) else None


def mixed_axes(node: Node, operand: Value) -> list[int]:
    """Returns the axes of `operand` along which the node may combine elements."""
    # Each value that depends on the operand maps the operand's unmixed axes to the axes where it has them.
    unmixed = {operand: {axis: axis for axis in range(operand.ndim)}}
    for inner in _primitive_nodes(node):
        of_operands = [unmixed.get(x) for x in inner.operands]
        if all(kept is None for kept in of_operands):
            continue
        of_results: list[dict[int, int] | None]
        if isinstance(inner.op, staging.Staged):
            of_results = [next(filter(None, of_operands), {})]
        else:
            of_results = axes.propagate(inner.source.equation, of_operands)
        for result, kept in zip(inner.results, of_results):
            if kept is not None:
                unmixed[result] = kept

    dependent_results = [unmixed[result] for result in node.results if result in unmixed]
    mixed = []
    for axis in range(operand.ndim):
        if any(axis not in kept for kept in dependent_results):
            mixed.append(axis)
    return mixed
