"""Weighs each pass against the nested autodiff that it replaces, by counting floating-point operations."""

import collections
import math
import re
from collections.abc import Callable, Collection, Sequence

from flaxlap._src import tuning, versions
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.residuals import fields, reading
from flaxlap._src.residuals.rewriting import Choice
from flaxlap._src.residuals.tensors import CallSite
from flaxlap._src.transform import costs

_SCOPE = re.compile(r"flaxlap_field_\d+")


def _count(node: Node, repeats: int, outer_scope: str, by_scope: collections.Counter[str]) -> None:
    """Adds the node's operations to the call that it belongs to. Equal steps count once, as XLA runs them."""
    eqn = node.source.equation
    found = _SCOPE.search(str(node.source.names))
    scope = found[0] if found else outer_scope
    by_scope[scope] += repeats * costs.operations(eqn)
    for body in versions.sub_jaxprs(eqn):
        for inner in reading.read(body).nodes:
            _count(inner, repeats * eqn.params.get("length", 1), scope, by_scope)


def _of_pass(choice: Choice) -> int:
    """Estimates a pass as one evaluation of the field for each row. Steps on the weights alone run once."""
    graph = reading.read(choice.calls.first.program.jaxpr)
    varying: set[Value] = {graph.inputs[operand] for operand in choice.calls.inputs}
    evaluations = choice.way.rows * math.prod(choice.calls.batch_shape)
    by_scope: collections.Counter[str] = collections.Counter()
    for node in graph.nodes:
        varies = not varying.isdisjoint(node.operands)
        if varies:
            varying.update(node.results)
        _count(node, evaluations if varies else 1, "", by_scope)
    return choice.repeats * by_scope.total()


def _may_lose(choice: Choice) -> bool:
    """No spelling of a derivative of order k takes less than k + 1 evaluations of the field."""
    return choice.way.rows > tuning.PASS_ADVANTAGE * (choice.calls.order + 1)


def _sharing_sites(sites: Collection[CallSite], choices: Sequence[Choice]) -> list[Choice]:
    return [choice for choice in choices if any(site in sites for site in choice.calls.sites)]


def losing_sites(choices: Sequence[Choice], trace_plain: Callable[[], versions.Jaxpr]) -> dict[CallSite, str]:
    """Returns the sites at which nested autodiff is less work, each with the reason in words."""
    doubtful = [choice for choice in choices if _may_lose(choice)]
    if not doubtful:
        return {}
    plain: collections.Counter[str] = collections.Counter()
    for node in reading.read(trace_plain()).nodes:
        _count(node, 1, "", plain)

    losers = {}
    for choice in doubtful:
        # One line of code may serve several points. The work of plain calls is only known by line.
        together = _sharing_sites(choice.calls.sites, choices)
        sites = {site for other in together for site in other.calls.sites}
        own_work = sum(_of_pass(other) for other in together)
        plain_work = sum(plain[fields.scope_of(site)] for site in sites)
        if own_work > tuning.PASS_ADVANTAGE * plain_work:
            ratio = own_work / max(plain_work, 1)
            reason = f"one pass would carry {choice.way.rows} rows, and take {ratio:.1f} times the operations"
            losers.update(dict.fromkeys(choice.calls.sites, reason))
    return losers
