"""The first pass builds the graph. It inlines users' rules, and drops the steps that do nothing."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend.source_info_util import NameStack

from flaxlap._src import errors, versions
from flaxlap._src.algebra.power import power
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.build import Builder
from flaxlap._src.ir.graph import Graph, Node, Source, Value
from flaxlap._src.ir.origins import Origins
from flaxlap._src.kernels.runtime.op import kernel_p
from flaxlap._src.passes import opening, staging, unpacking
from flaxlap._src.passes.marker import marker_p
from flaxlap._src.passes.recognise import determinant, patterns, softmax


def _is_complex(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def _stops_derivatives(node: Node) -> bool:
    # sign(z) = z / |z| is smooth for a complex z.
    is_flat = node.name in families.FLAT and not _is_complex(node.operands[0])
    return (is_flat or node.name == "stop_gradient") and node.op not in staging.primitive_rules


def _top_k_by_gather(node: Node, x: jax.Array) -> list[jax.Array]:
    positions = node.function(jax.lax.stop_gradient(x))[1]
    axis = node.params.get("axis", -1)
    return [jnp.take_along_axis(x, positions, axis, "promise_in_bounds"), positions]


class _Normaliser(Builder):
    def __init__(self, session: staging.Session, origins: Origins) -> None:
        super().__init__(origins)
        self._session = session

    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        if source.equation.primitive.name in families.POSITIONED and any(x.varies for x in operands):
            # XLA may round a fused `floor(i / n)` differently, so value and derivatives get the same array.
            operands = [self._computed_now(x) for x in operands]
        return super().add(source, operands)

    def _computed_now(self, x: Value) -> Value:
        """Replaces integers that follow from literals by their contents."""
        if x.constant and x in self.producers and jnp.issubdtype(x.dtype, jnp.integer):
            return self.constant(cast(jax.Array, x.constant()), x.aval)
        return x

    def adjust(self, node: Node) -> tuple[Node, bool]:
        varies = bool(node.varying)
        if isinstance(node.op, staging.Staged) and node.params["session"] is self._session:
            node_of_rule = dataclasses.replace(
                node, inputs=node.operands[node.op.inputs], function=node.op.meaning
            )
            return node_of_rule, varies and node.op.gives_jet
        if _stops_derivatives(node):
            return dataclasses.replace(node, inputs=()), False
        if varies and node.name == "pow":
            return dataclasses.replace(node, function=lambda x, y: [power(x, y)]), True
        if varies and node.name in ("custom_jvp_call", "custom_vjp_call"):
            # A rule that indexes its argument by a traced position would fail on a NumPy literal.
            return dataclasses.replace(node, function=lambda *xs: node.function(*map(jnp.asarray, xs))), True
        return node, varies

    def make_node(self, source: Source, operands: tuple[Value, ...]) -> Node:
        node = super().make_node(source, operands)
        if node.varying and determinant.is_slogdet(node) and not _is_complex(operands[0]):
            sign, log = node.results
            return dataclasses.replace(node, results=(dataclasses.replace(sign, varies=False), log))
        return node

    def expand(self, node: Node) -> Sequence[Value] | None:
        source = node.source
        operands = node.operands
        if node.op is marker_p:
            return self._expand_marked_call(source, operands)
        results = self._expand_by_primitive_rule(node)
        if results is not None:
            return results
        if node.op is kernel_p:
            return self.call(node.params["site"].reference, operands, source)
        if isinstance(node.op, staging.Staged) and node.params["session"] is not self._session:
            return self.call(node.op.meaning, operands, source)
        if determinant.is_slogdet(node):
            return None  # The next pass needs the call whole.
        if softmax.is_library_softmax(node):
            return self.inline(calls.body_of(source.equation), operands, source)
        results = super().expand(node)
        return self._simplify(node) if results is None else results

    def _simplify(self, node: Node) -> Sequence[Value] | None:
        source = node.source
        operands = node.operands
        if opening.is_worthwhile(node):
            return self.call(functools.partial(opening.opened, node), operands, source)
        if node.name == "top_k":
            return self.call(functools.partial(_top_k_by_gather, node), operands, source)
        known_case = operands[0].number if node.name == "select_n" else None
        if known_case is not None:
            return [operands[1 + int(known_case)]]
        replacement = unpacking.simplified(node, self.producers)
        if replacement:
            return self.call(*replacement, source)
        return patterns.unchanged(node, self.producers)

    def _expand_by_primitive_rule(self, node: Node) -> Sequence[Value] | None:
        equation = node.source.equation
        if equation.primitive not in staging.primitive_rules:
            return None
        rule = functools.partial(staging.primitive_rules[equation.primitive], equation)
        jaxpr = staging.trace_rule(rule, f"`{node.op.name}`", node.operands, node.source, self._session)
        if jaxpr and self._session.can_use(jaxpr):
            return self.inline(jaxpr, node.operands, node.source)
        return None

    def _expand_marked_call(self, source: Source, operands: Sequence[Value]) -> list[Value]:
        """Inlines the rule of a layer or a function, or else the call itself."""
        mark = source.equation.params["mark"]
        names = source.names.extend(mark.path or mark.name)
        source = dataclasses.replace(source, names=names, layer=mark.path or source.layer or mark.name)
        closure = operands[: mark.closure]
        args = operands[mark.closure :]

        # The rule cannot see the derivatives of what the call closed over.
        rule = None
        within_rule = dataclasses.replace(source, rule=f"{mark.name} rule")
        if not any(x.varies for x in closure):
            rule = staging.trace_rule(mark.rule, mark.name, args, within_rule, self._session)
        if rule and self._session.can_use(rule):
            return self.inline(rule, args, within_rule)

        within_call = dataclasses.replace(source, rule="primitives")
        results = self.inline(source.equation.params["jaxpr"], operands, within_call)
        if rule and not any(x.varies for x in results):
            raise errors.UnsupportedError(
                f"The rule for {mark.name} {source.where} does not reach these derivatives, and to JAX the "
                "function itself is constant. Give it a `jax.custom_jvp` rule."
            )
        return results


def normalise(
    jaxpr: versions.Jaxpr,
    fixed: Sequence[jax.Array | None],
    wanted: Sequence[bool],
    session: staging.Session,
    origins: Origins,
    caller: Source | None = None,
    outer: Sequence[Value] = (),
) -> Graph:
    """Returns the graph of `jaxpr`, as a function of the arguments for which `fixed` holds None.

    `wanted` tells the outputs whose derivatives are asked for. `outer` has the arguments as values of an
    enclosing graph, if that graph shares `origins` with this one.
    """
    builder = _Normaliser(session, origins)
    args = []
    for position, aval in enumerate(versions.closed(jaxpr).in_avals):
        array = fixed[position]
        if array is None:
            args.append(Value(aval, varies=True, depends=True))
        else:
            args.append(builder.constant(array, aval, outer[position].origin if outer else None))
    outputs = builder.inline(jaxpr, args, caller, NameStack())
    goals = [x for x, is_wanted in zip(outputs, wanted, strict=True) if is_wanted]
    return builder.finish([x for x in args if x.varies], outputs, goals)
