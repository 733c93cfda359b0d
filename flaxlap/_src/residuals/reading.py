"""Turns a residual's jaxpr into a graph in which all equal steps are one.

Each of the user's `grad` calls repeats the steps that lead to the field. Merging them shows which calls are
at the same point, and which traced coefficients are the same number.
"""

from collections.abc import Hashable, Sequence

import jax

from flaxlap._src import keys, versions
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.build import Builder, key_of
from flaxlap._src.ir.graph import Graph, Node, Source, Value
from flaxlap._src.residuals.tensors import tensor_p


def _branch_outside_pallas(eqn: versions.Equation) -> versions.Jaxpr | None:
    """Sees through a choice by platform that only sets Pallas apart, such as the one in `jnp.diag`."""
    platforms = eqn.params.get("branches_platforms")
    if eqn.primitive.name != "cond" or not platforms or set(platforms) != {("mosaic",), None}:
        return None
    return eqn.params["branches"][platforms.index(None)]


class ResidualBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._constants_by_key: dict[Hashable, Value] = {}
        self._merged: dict[Hashable, Sequence[Value]] = {}

    def constant(self, array: jax.Array, aval: versions.Type, origin: Hashable = None) -> Value:
        key = keys.key_of(array), aval
        if key not in self._constants_by_key:
            self._constants_by_key[key] = super().constant(array, aval, origin)
        return self._constants_by_key[key]

    def make_node(self, source: Source, operands: tuple[Value, ...]) -> Node:
        node = super().make_node(source, operands)
        if node.op is not tensor_p:
            return node
        # A tensor must never be computed as a constant, even if all its operands are known.
        results = tuple(Value(result.aval) for result in node.results)
        return Node(node.op, operands, operands, results, source, node.function, node.params)

    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        eqn = source.equation
        if calls.kind_of(eqn) is calls.Kind.PLAIN:
            return self.inline(calls.body_of(eqn), operands, source)
        branch = _branch_outside_pallas(eqn)
        if branch is not None:
            return self.inline(branch, operands[1:], source)

        node = self.make_node(source, tuple(operands))
        if not node.has_effects and node.name not in families.OF_THE_RUN:
            results = self._merged.setdefault(key_of(node, node.operands), node.results)
            if results is not node.results:
                return results
        self.nodes.append(node)
        return node.results


def read(jaxpr: versions.Jaxpr) -> Graph:
    builder = ResidualBuilder()
    inputs = [Value(aval) for aval in versions.closed(jaxpr).in_avals]
    outputs = builder.inline(jaxpr, inputs, None)
    return builder.finish(inputs, outputs, outputs)
