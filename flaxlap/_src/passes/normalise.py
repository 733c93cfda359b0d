"""The first pass: inlines calls and users' rules, notes what is constant, and drops steps that do nothing."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.extend.source_info_util import NameStack

from flaxlap._src import errors, versions
from flaxlap._src.algebra.power import power
from flaxlap._src.kernels.runtime.op import kernel_p
from flaxlap._src.passes import families, opening, staging, unpacking
from flaxlap._src.passes.constants import Fold, Folded, Origins
from flaxlap._src.passes.graph import Graph, Node, Source, Value, is_differentiable
from flaxlap._src.passes.marker import marker_p
from flaxlap._src.passes.recognise import determinant, patterns, softmax


def _stops_derivatives(name: str, operands: Sequence[Value]) -> bool:
    # sign(z) = z / |z| is smooth for complex z.
    flat = name in families.FLAT and not jnp.issubdtype(operands[0].dtype, jnp.complexfloating)
    return flat or name == "stop_gradient"


def _top_k_by_gather(node: Node, x: jax.Array) -> list[jax.Array]:
    positions = node.function(jax.lax.stop_gradient(x))[1]
    return [jnp.take_along_axis(x, positions, node.params.get("axis", -1), "promise_in_bounds"), positions]


class _Builder:
    def __init__(self, session: staging.Session, origins: Origins) -> None:
        self.session = session
        self.nodes: list[Node] = []
        self.constants: dict[Value, jax.Array] = {}
        self.producers: dict[Value, Node] = {}
        self._seen: dict[Hashable, Sequence[Value]] = {}
        self._origins = origins

    def constant(self, array: jax.Array, aval: versions.Type, origin: Hashable = None) -> Value:
        known = not isinstance(array, jax.core.Tracer) and not versions.is_mutable(aval)
        contents = functools.partial(versions.to_host, array) if known else None
        value = Value(aval, constant=contents, origin=object() if origin is None else origin)
        self.constants[value] = array
        return value

    def inline(
        self, jaxpr: versions.Jaxpr, args: Sequence[Value], caller: Source | None, names: NameStack
    ) -> list[Value]:
        closed = versions.closed(jaxpr)
        body, (layer, rule) = closed.jaxpr, (caller.layer, caller.rule) if caller else ("", "")
        env = {var: self.constant(array, var.aval) for var, array in zip(body.constvars, closed.consts)}
        env.update(zip(body.invars, args, strict=True))

        def read(atoms: Sequence[versions.Atom]) -> list[Value]:
            return [
                self.constant(versions.literal_array(x), x.aval) if isinstance(x, Literal) else env[x]
                for x in atoms
            ]

        for eqn in body.eqns:
            source = Source(eqn, caller, names + eqn.source_info.name_stack, layer, rule)
            env.update(zip(eqn.outvars, self._equation(source, read(eqn.invars)), strict=True))
        return read(body.outvars)

    def _call(self, fn: Callable[..., object], args: Sequence[Value], source: Source) -> list[Value]:
        with source.equation.ctx.manager:
            jaxpr = jax.make_jaxpr(fn)(*(x.aval for x in args))
        return self.inline(jaxpr, args, source, source.names)

    def _marked(self, source: Source, operands: list[Value]) -> list[Value]:
        mark, jaxpr = source.equation.params["mark"], source.equation.params["jaxpr"]
        names = source.names.extend(mark.path or mark.name)
        source = dataclasses.replace(source, names=names, layer=mark.path or source.layer or mark.name)
        # The rule cannot see the derivatives of what the call closed over.
        args, ruled, rule = (
            operands[mark.closure :],
            dataclasses.replace(source, rule=f"{mark.name} rule"),
            None,
        )
        if not any(x.varies for x in operands[: mark.closure]):
            rule = staging.trace_rule(mark.rule, mark.name, args, ruled, self.session)
        if rule and self.session.can_use(rule):
            return self.inline(rule, args, ruled, names)
        results = self.inline(jaxpr, operands, dataclasses.replace(source, rule="primitives"), names)
        if rule and not any(x.varies for x in results):
            raise errors.UnsupportedError(
                f"The rule for {mark.name} {source.where} does not reach these derivatives, and to JAX the "
                "function itself is constant. Give it a `jax.custom_jvp` rule."
            )
        return results

    def _expanded(self, node: Node) -> Sequence[Value] | None:
        """The results of a node on varying operands, if simpler nodes or none at all can give them."""
        source, operands, eqn = node.source, list(node.operands), node.source.equation
        if node.op is marker_p:
            return self._marked(source, operands)
        if rule := staging.primitive_rules.get(eqn.primitive):
            own = functools.partial(rule, eqn)
            jaxpr = staging.trace_rule(own, f"`{node.op.name}`", operands, source, self.session)
            if jaxpr and self.session.can_use(jaxpr):
                return self.inline(jaxpr, operands, source, source.names)
        if node.op is kernel_p:
            return self._call(node.params["site"].reference, operands, source)
        if isinstance(node.op, staging.Staged) and node.params["session"] is not self.session:
            return self._call(node.op.meaning, operands, source)
        calls = node.name in families.PLAIN_CALLS and not determinant.is_slogdet(node)
        if calls or softmax.is_library_softmax(node):
            return self.inline(versions.sub_jaxprs(eqn)[0], operands, source, source.names)
        if opening.is_worthwhile(node):
            return self._call(functools.partial(opening.opened, node), operands, source)
        if node.name == "top_k":
            return self._call(functools.partial(_top_k_by_gather, node), operands, source)
        if node.name == "select_n" and (case := operands[0].number) is not None:
            return [operands[1 + int(case)]]
        if found := unpacking.simplified(node, self.producers):
            return self._call(*found, source)
        return patterns.unchanged(node, self.producers)

    def _folded(self, x: Value) -> Value:
        is_computed = x in self.producers and jnp.issubdtype(x.dtype, jnp.integer)
        return self.constant(cast(jax.Array, x.constant()), x.aval) if x.constant and is_computed else x

    def _equation(self, source: Source, operands: list[Value]) -> Sequence[Value]:
        if source.equation.primitive.name in families.POSITIONED and any(x.varies for x in operands):
            # XLA may round a fused `floor(i / n)` differently, so value and derivatives get the same array.
            operands = [*map(self._folded, operands)]
        node = self._node(source, tuple(operands))
        if node.varying and (results := self._expanded(node)) is not None:
            return results
        if node.varying and node.name in families.CHEAP:
            key = node.op, node.operands, tuple(node.params.items()), source.equation.ctx
            if self._seen.setdefault(key, node.results) is not node.results:
                return self._seen[key]
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.results, node))
        return node.results

    def _node(self, source: Source, operands: tuple[Value, ...]) -> Node:
        eqn = source.equation
        function = functools.partial(versions.bind_all, eqn)
        node = Node(eqn.primitive, operands, operands, (), source, function, eqn.params)
        varies, depends = any(x.varies for x in operands), any(x.depends for x in operands)
        if isinstance(node.op, staging.Staged) and node.params["session"] is self.session:
            inputs, varies = tuple(operands[node.op.inputs]), varies and node.op.gives_jet
            node = dataclasses.replace(node, inputs=inputs, function=node.op.meaning)
        elif _stops_derivatives(node.name, operands) and eqn.primitive not in staging.primitive_rules:
            node, varies = dataclasses.replace(node, inputs=()), False
        elif node.name == "pow" and varies:
            node = dataclasses.replace(node, function=lambda x, y: [power(x, y)])
        elif node.name in ("custom_jvp_call", "custom_vjp_call") and varies:
            # A rule that indexes its argument by a traced position would fail on a NumPy literal.
            node = dataclasses.replace(node, function=lambda *xs: function(*map(jnp.asarray, xs)))
        known = (
            all(x.constant for x in operands)
            and not eqn.effects
            and node.name not in families.OF_THE_RUN
            and "axis_name" not in eqn.params
        )
        fold = Fold(node.function, operands) if known else None

        def result(i: int, aval: versions.Type) -> Value:
            constant = Folded(fold, i) if fold and not versions.varying_mesh_axes(aval) else None
            origin = self._origins.of(node, aval)
            return Value(aval, varies and is_differentiable(aval), depends, constant, origin)

        node = dataclasses.replace(node, results=tuple(result(i, y.aval) for i, y in enumerate(eqn.outvars)))
        if varies and determinant.is_slogdet(node) and _stops_derivatives("sign", operands):
            sign, log = node.results
            return dataclasses.replace(node, results=(dataclasses.replace(sign, varies=False), log))
        return node


def normalise(
    jaxpr: versions.Jaxpr,
    fixed: Sequence[jax.Array | None],
    wanted: Sequence[bool],
    session: staging.Session,
    origins: Origins,
    caller: Source | None = None,
    outer: Sequence[Value] = (),
) -> Graph:
    """The graph of `jaxpr` as a function of the arguments for which `fixed` holds None.

    `outer` has the arguments as values of an enclosing graph, if that graph shares `origins` with this one.
    """
    builder = _Builder(session, origins)
    args = []
    for position, (x, aval) in enumerate(zip(fixed, versions.closed(jaxpr).in_avals)):
        origin = outer[position].origin if outer else None
        args.append(Value(aval, True, True) if x is None else builder.constant(x, aval, origin))
    outputs = tuple(builder.inline(jaxpr, args, caller, NameStack()))
    goals = tuple(x for x, want in zip(outputs, wanted, strict=True) if want)
    inputs = tuple(x for x in args if x.varies)
    return Graph(inputs, builder.constants, tuple(builder.nodes), outputs, goals).rewritten()
