"""A jaxpr with its calls inlined. The bodies of loops and branches read outer values directly."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import Literal

from flaxlap._src import programs, versions
from flaxlap._src.ir import calls


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    aval: jax.core.ShapedArray
    node: "Node | None" = None
    sources: Sequence["Value"] = ()
    constant: jax.typing.ArrayLike | None = None
    readers: list["Node | None"] = dataclasses.field(default_factory=list)  # None for the result


@dataclasses.dataclass(eq=False, repr=False)
class Body:
    nodes: list["Node"]
    results: list[Value]
    arguments: list[Value] = dataclasses.field(default_factory=list)  # a scan's counter and its carry


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    # A primitive of JAX's; "step" for a scan's slice of an operand; "tag" for a dense tag of kfac-jax's.
    name: str
    eqn: versions.Equation
    inputs: list[Value]
    within: tuple["Node", ...]  # the loops and branches around it
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: list[Body] = dataclasses.field(default_factory=list)
    callers: list[versions.Equation] = dataclasses.field(default_factory=list)  # inlined; innermost first

    @property
    def needs(self) -> list[Value]:
        return [*self.inputs, *(y for body in self.bodies for y in body.results)]

    def output(self, aval: jax.core.ShapedArray, sources: Sequence[Value]) -> Value:
        self.outputs.append(Value(aval, self, sources))
        return self.outputs[-1]


def _scan(node: Node, nodes: list[Node]) -> list[Value]:
    jaxpr, args = node.eqn.params["jaxpr"], node.inputs
    fixed, carried = versions.scan_counts(node.eqn.params, len(args))
    start, xs = args[fixed : fixed + carried], args[fixed + carried :]
    counter, within = Value(jax.core.ShapedArray((), np.int32)), (*node.within, node)
    steps = [Node("step", node.eqn, [x, counter], within) for x in xs]
    slices = {
        step.output(aval, step.inputs): step.inputs[0]
        for step, aval in zip(steps, jaxpr.in_avals[fixed + carried :])
    }
    # NNX hands a model's state through loops. What comes back unchanged is the outer value itself.
    changing = [*range(carried)]
    while True:
        carry = {i: Value(jaxpr.in_avals[fixed + i]) for i in changing}
        body = [*steps]
        out = _inline(jaxpr, [*args[:fixed], *map(carry.get, range(carried), start), *slices], body, within)
        if all(out[i] is not carry[i] for i in changing):
            break
        changing = [i for i in changing if out[i] is not carry[i]]
    for i in changing:
        carry[i].sources = [start[i], out[i]]
    made = changing + [i for i in range(carried, len(out)) if out[i] not in slices]
    node.inputs = [start[i] for i in changing]
    node.bodies = [Body(body, [out[i] for i in made], [counter, *carry.values()])]
    nodes.append(node)
    new = {
        i: node.output(node.eqn.outvars[i].aval, carry[i].sources if i in carry else [out[i]]) for i in made
    }
    return [new.get(i) or (start[i] if i < carried else slices[y]) for i, y in enumerate(out)]


def _cond(node: Node, nodes: list[Node]) -> list[Value]:
    (index, *operands), branches = node.inputs, node.eqn.params["branches"]
    node.inputs, node.bodies = [index], [Body([], []) for _ in branches]
    outs = [_inline(b, operands, body.nodes, (*node.within, node)) for b, body in zip(branches, node.bodies)]
    nodes.append(node)

    def merged(aval: jax.core.ShapedArray, *choices: Value) -> Value:
        if len({*choices}) == 1:
            return choices[0]
        for body, choice in zip(node.bodies, choices):
            body.results.append(choice)
        return node.output(aval, [index, *choices])

    return [*map(merged, (var.aval for var in node.eqn.outvars), *outs)]


def _add(
    eqn: versions.Equation, args: list[Value], nodes: list[Node], within: tuple[Node, ...]
) -> list[Value]:
    primitive = eqn.primitive
    node = Node(versions.name_of(eqn) if programs.is_jax_primitive(primitive) else "", eqn, args, within)
    if primitive.name == "flaxlap_kernel":
        reference = jax.make_jaxpr(eqn.params["site"].reference)(*(x.aval for x in args))
        return _inline(reference, args, nodes, within)
    if calls.kind_of(eqn) in calls.TRANSPARENT or primitive.name == "flaxlap_marker":
        first = len(nodes)
        results = _inline(versions.sub_jaxprs(eqn)[0], args, nodes, within)
        for inner in nodes[first:]:
            inner.callers.append(eqn)
        return results
    if node.name == "scan":
        return _scan(node, nodes)
    if node.name == "cond" and eqn.params.get("branches_platforms") is None:
        return _cond(node, nodes)
    if hasattr(primitive, "layer_data"):  # a tag from any copy of kfac-jax, which returns the layer's output
        data = primitive.layer_data(args, eqn.params)
        if eqn.params["meta"].variant not in ("dense", "repeated_dense"):
            return [*data.outputs]
        node.name, node.inputs = "tag", [*data.outputs, *data.inputs, *data.params]
    nodes.append(node)
    return [node.output(var.aval, node.inputs[:1] if node.name == "tag" else args) for var in eqn.outvars]


def _inline(
    jaxpr: versions.Jaxpr, args: Sequence[Value], nodes: list[Node], within: tuple[Node, ...]
) -> list[Value]:
    closed = versions.closed(jaxpr)
    env = {var: Value(var.aval, constant=x) for var, x in zip(closed.jaxpr.constvars, closed.consts)}
    env.update(zip(closed.jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Literal]) -> list[Value]:
        return [
            Value(cast(jax.core.ShapedArray, x.aval), constant=x.val) if isinstance(x, Literal) else env[x]
            for x in atoms
        ]

    for eqn in closed.jaxpr.eqns:
        env.update(zip(eqn.outvars, _add(eqn, read(eqn.invars), nodes, within), strict=True))
    return read(closed.jaxpr.outvars)


def _has_state(node: Node) -> bool:
    nested = (inner for body in node.bodies for inner in body.nodes)
    return any(versions.is_mutable(x.aval) for x in node.inputs) or any(map(_has_state, nested))


def _prune(body: Body) -> None:
    """Drops dead nodes, whose reads would count as uses, and tells each value of its readers."""
    live = []
    for node in reversed(body.nodes):
        if any(y.readers for y in node.outputs) or _has_state(node):
            live.append(node)
            for x in node.needs:
                x.readers.append(node)
            for inner in node.bodies:
                _prune(inner)
    body.nodes = live[::-1]


def _walk(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        for inner in node.bodies:
            yield from _walk(inner)
        yield node


class Graph:
    """The program of one sample, from a jaxpr of (parameters, other arrays, sample) with one result."""

    def __init__(self, jaxpr: versions.Jaxpr, params: int, rest: int) -> None:
        hoisted, consts = versions.hoist_constants(jaxpr)
        inputs = [Value(aval) for aval in jaxpr.in_avals]
        known = [Value(aval, constant=x) for aval, x in zip(hoisted.in_avals, consts)]
        nodes: list[Node] = []
        (self.result,) = _inline(programs.prune(hoisted), known + inputs, nodes, ())
        self.result.readers.append(None)
        self.body = Body(nodes, [self.result], inputs)
        _prune(self.body)
        self.nodes = [*_walk(self.body)]
        self.params = {value: i for i, value in enumerate(inputs[:params])}
        self.values = [
            value
            for node in self.nodes
            for value in (*(x for body in node.bodies for x in body.arguments), *node.outputs)
        ]
        seeds = dict.fromkeys(inputs[params + rest :], 1)
        self.per_sample = {value for value, bits in self.spread(seeds, lambda *_: -1).items() if bits}

    def spread(self, seeds: dict[Value, int], passes: Callable[[Value, int], int]) -> dict[Value, int]:
        """Carries bits from the seeds on. passes(value, i) masks those that come from its i-th source."""
        bits, changed = dict(seeds), True
        while changed:
            changed = False
            for value in self.values:
                new = old = bits.get(value, 0)
                for i, source in enumerate(value.sources):
                    if bits.get(source, 0) & ~new:
                        new |= bits[source] & passes(value, i)
                bits[value], changed = new, changed or new != old
        return bits
