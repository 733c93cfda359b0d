"""Builds a graph in which a parameter can be followed to the products that read it, wherever they are.

Calls are inlined. A scan or a cond stays one node, but its bodies become graphs that read the values around
them directly. Such a node cannot run on its operands alone: whoever evaluates the graph runs its bodies.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax
import numpy as np
from jax.extend.source_info_util import NameStack

from flaxlap._src import programs, versions
from flaxlap._src.ir import calls
from flaxlap._src.ir.build import Transcriber
from flaxlap._src.ir.graph import Form, Graph, Node, Source, Value
from flaxlap._src.kernels.runtime.op import kernel_p
from flaxlap._src.passes.marker import marker_p


@dataclasses.dataclass(frozen=True, eq=False)
class OpenScan(Form):
    """The node's inputs start the carry, and its results are the last carry and then the stacked outputs."""

    body: Graph  # It maps the step's number and the carry to the next carry and the step's outputs.
    length: int
    reverse: bool
    unroll: int | bool


@dataclasses.dataclass(frozen=True, eq=False)
class OpenCond(Form):
    """The node's one input is the number of the branch that gives its results."""

    branches: tuple[Graph, ...]


@dataclasses.dataclass(frozen=True)
class ScanSlice(Form):
    """The part of a scanned array that one step reads. The operands are that array and the step's number."""


@dataclasses.dataclass(frozen=True)
class DenseTag(Form):
    """A tag of kfac-jax's. It returns the first of its operands: a layer's output, input, kernel and bias."""


def bodies_of(node: Node) -> tuple[Graph, ...]:
    if isinstance(node.op, OpenScan):
        return (node.op.body,)
    return node.op.branches if isinstance(node.op, OpenCond) else ()


def _slice_at_step(scanned: jax.Array, step: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(scanned, step, keepdims=False)]


def _first_operand(output: jax.Array, *others: jax.Array) -> list[jax.Array]:
    return [output]


def _needs_its_bodies(*operands: jax.Array) -> NoReturn:
    raise AssertionError("The bodies of an opened scan or cond must be evaluated within the enclosing scope.")


def _touches_state(node: Node) -> bool:
    return any(versions.is_mutable(x.aval) for x in node.operands)


def _pruned(graph: Graph) -> Graph:
    """Drops dead nodes, whose reads would count as uses of a parameter. A printed message is dead too."""
    return graph.rewritten(must_run=_touches_state)


def _outer_values(body: Graph) -> list[Value]:
    """Returns the values that a body reads and does not define."""
    defined = set(body.inputs)
    read = list(body.outputs)
    for node in body.nodes:
        defined.update(node.results)
        read += node.operands
    return [x for x in read if x not in defined]


class _Opener(Transcriber):
    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        eqn = source.equation
        if eqn.primitive is kernel_p:
            return self.call(eqn.params["site"].reference, operands, source)
        if eqn.primitive is marker_p or calls.kind_of(eqn) in calls.TRANSPARENT:
            return self.inline(calls.body_of(eqn), operands, source)
        if eqn.primitive is jax.lax.scan_p:
            return self._add_scan(source, operands)
        if eqn.primitive is jax.lax.cond_p and eqn.params.get("branches_platforms") is None:
            return self._add_cond(source, operands)
        if hasattr(eqn.primitive, "layer_data"):  # This is a tag, from any copy of kfac-jax.
            return self._add_tag(source, operands)
        return super().add(source, operands)

    def _append(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        return node.results

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[list[Node]]:
        """Sends new nodes to a list of their own, for the body of a loop or a branch."""
        outer_nodes = self.nodes
        self.nodes = []
        yield self.nodes
        self.nodes = outer_nodes

    def _add_opened(
        self, form: Form, source: Source, inputs: Sequence[Value], results: Sequence[Value]
    ) -> None:
        node = Node(form, (), tuple(inputs), tuple(results), source, _needs_its_bodies)
        # What the bodies read from outside counts among the operands, so that it is not pruned.
        operands = list(inputs)
        for body in bodies_of(node):
            operands += _outer_values(body)
        self._append(dataclasses.replace(node, operands=tuple(operands)))

    def _add_tag(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        eqn = source.equation
        data = eqn.primitive.layer_data(operands, eqn.params)
        if eqn.params["meta"].variant not in ("dense", "repeated_dense"):
            return data.outputs
        ordered = (*data.outputs, *data.inputs, *data.params)
        result = Value(eqn.outvars[0].aval)
        return self._append(Node(DenseTag(), ordered, ordered, (result,), source, _first_operand))

    def _add_cond(self, source: Source, operands: Sequence[Value]) -> list[Value]:
        eqn = source.equation
        index, *args = operands
        nodes_by_branch = []
        outputs_by_branch = []
        for jaxpr in eqn.params["branches"]:
            with self._collecting() as nodes:
                outputs_by_branch.append(self.inline(jaxpr, args, source, NameStack()))
            nodes_by_branch.append(tuple(nodes))

        # Where all branches return one value from outside, the result is that value itself.
        results = list(outputs_by_branch[0])
        made = [i for i, choices in enumerate(zip(*outputs_by_branch)) if len(set(choices)) > 1]
        for i in made:
            results[i] = Value(eqn.outvars[i].aval)
        branches = []
        for branch_nodes, outputs in zip(nodes_by_branch, outputs_by_branch):
            branch_outputs = tuple(outputs[i] for i in made)
            branches.append(_pruned(Graph((), {}, branch_nodes, branch_outputs, ())))
        self._add_opened(OpenCond(tuple(branches)), source, [index], [results[i] for i in made])
        return results

    def _add_scan(self, source: Source, operands: Sequence[Value]) -> list[Value]:
        eqn = source.equation
        jaxpr = eqn.params["jaxpr"]
        fixed_count, carry_count = versions.scan_counts(eqn.params, len(operands))
        first_scanned = fixed_count + carry_count
        fixed = operands[:fixed_count]
        starts = operands[fixed_count:first_scanned]

        step = Value(jax.core.ShapedArray((), np.int32))
        slice_nodes = []
        for scanned, aval in zip(operands[first_scanned:], jaxpr.in_avals[first_scanned:]):
            pair = (scanned, step)
            slice_nodes.append(Node(ScanSlice(), pair, pair, (Value(aval),), source, _slice_at_step))
        scanned_by_slice = {node.results[0]: node.operands[0] for node in slice_nodes}

        # NNX hands a model's state through loops. A carry that comes back unchanged is the outer value
        # itself, so the body is read again with that value in its place.
        carry = {i: Value(jaxpr.in_avals[fixed_count + i]) for i in range(carry_count)}
        while True:
            carry_args = [carry.get(i, start) for i, start in enumerate(starts)]
            with self._collecting() as nodes:
                outputs = self.inline(jaxpr, [*fixed, *carry_args, *scanned_by_slice], source, NameStack())
            changing = {i: x for i, x in carry.items() if outputs[i] is not x}
            if len(changing) == len(carry):
                break
            carry = changing

        # Likewise, the stack of an array's slices is that array.
        results = []
        made = []
        for i, output in enumerate(outputs):
            if i < carry_count and i not in carry:
                results.append(starts[i])
            elif i >= carry_count and output in scanned_by_slice:
                results.append(scanned_by_slice[output])
            else:
                results.append(Value(eqn.outvars[i].aval))
                made.append(i)
        body_outputs = tuple(outputs[i] for i in made)
        body = _pruned(Graph((step, *carry.values()), {}, (*slice_nodes, *nodes), body_outputs, ()))
        form = OpenScan(body, eqn.params["length"], eqn.params["reverse"], eqn.params["unroll"])
        self._add_opened(form, source, [starts[i] for i in carry], [results[i] for i in made])
        return results


def opened(jaxpr: versions.Jaxpr) -> Graph:
    """Returns the graph of `jaxpr`. It holds the constants of all the bodies within it too."""
    hoisted, consts = versions.hoist_constants(jaxpr)
    builder = _Opener()
    known = [builder.constant(array, aval) for array, aval in zip(consts, hoisted.in_avals)]
    inputs = tuple(Value(aval) for aval in jaxpr.in_avals)
    outputs = builder.inline(programs.prune(hoisted), [*known, *inputs], None)
    return _pruned(Graph(inputs, builder.constants, tuple(builder.nodes), tuple(outputs), ()))
