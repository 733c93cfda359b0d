"""The immutable graph that the passes read and make, and the one way in which they rewrite it."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Primitive

from flaxlap._src import errors, versions
from flaxlap._src.algebra.einsum import Einsum
from flaxlap._src.algebra.support import Shape
from flaxlap._src.passes import families

Params = Mapping[str, Any]  # a primitive's own


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Where a node comes from: its equation, and the calls that were inlined around it."""

    equation: versions.Equation
    caller: "Source | None"
    names: source_info_util.NameStack  # within the graph
    layer: str = ""  # the path of the enclosing layer that has a rule
    rule: str = ""

    @functools.cached_property
    def stack(self) -> tuple[errors.Frame, ...]:
        # A traced call is cached, so the frames above it may be those of an earlier caller.
        own = errors.without_plumbing(versions.frames_within_trace(self.equation))
        return (*own, *(self.caller.stack if self.caller else ()))

    @property
    def scope(self) -> str:
        """The user's name scopes, without those that `einsum` adds."""
        runs_within = self.caller.scope if self.caller else ""
        own = [
            x for x in versions.scope_names(self.equation.source_info.name_stack) if not re.search("->|,", x)
        ]
        return "/".join(filter(None, [runs_within, *own]))

    @property
    def line(self) -> str:
        return errors.describe(self.stack) if self.stack else errors.source_line()

    @property
    def where(self) -> str:
        return f"at {errors.source_line(self.stack)}" + f" in layer {self.layer}" * bool(self.layer)

    def context(self) -> contextlib.AbstractContextManager[None]:
        return versions.equation_context(self.equation, self.names)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    aval: versions.Type
    varies: bool = False  # it may have derivatives by the inputs
    depends: bool = False  # on the inputs, if only as a mask or under stop_gradient
    constant: Callable[[], np.ndarray] | None = None  # its contents, if they follow from literals alone
    origin: Hashable = dataclasses.field(default_factory=object)  # shared by equal lists of positions

    @property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def number(self) -> float | None:
        """The contents, if they are one known real number."""
        known = self.constant and self.size == 1 and not jnp.issubdtype(self.dtype, jnp.complexfloating)
        return float(self.constant().item()) if self.constant and known else None


def is_differentiable(x: object) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jnp.inexact)


def _equations_within(eqn: versions.Equation, repeats: int) -> Iterator[tuple[versions.Equation, int]]:
    yield eqn, repeats
    for sub in versions.sub_jaxprs(eqn):
        for inner in sub.jaxpr.eqns:
            yield from _equations_within(
                inner, repeats * (2 if eqn.primitive.name in ("scan", "while") else 1)
            )


class Form:
    """What a group of nodes computes. Subclasses are plain data, which name values of the group's body."""

    is_planned = True  # else its body still needs a plan, should it have to run

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A primitive, or a group of nodes that may run as one."""

    op: Primitive | Form
    operands: tuple[Value, ...]
    inputs: tuple[Value, ...]  # the operands whose derivatives it reads
    results: tuple[Value, ...]
    source: Source
    function: Callable[..., Sequence[jax.Array]]  # from the operands' values to the results'
    params: Params = dataclasses.field(default_factory=dict)
    body: "Graph | None" = None  # of a group: what runs if the group declines
    restart: Value | None = None  # the innermost restart that the node comes after
    note: str = ""  # why a pass left it out of a group

    @functools.cached_property
    def name(self) -> str:
        """A group's name, or that of one of JAX's primitives. A user's namesake must not pass for either."""
        if isinstance(self.op, Form):
            return f"<{self.op.name}>"
        return self.op.name if versions.is_jax_primitive(self.op) else f"`{self.op.name}`"

    @property
    def varying(self) -> list[Value]:
        return [x for x in self.inputs if x.varies]

    @property
    def has_effects(self) -> bool:
        return self.body is None and bool(self.source.equation.effects)

    @property
    def references(self) -> list[int]:
        """The positions of the operands that are references."""
        return [i for i, x in enumerate(self.operands) if self.has_effects and versions.is_mutable(x.aval)]

    def equations(self) -> Iterator[tuple[versions.Equation, int]]:
        """At any depth, each with a guess at how often it runs."""
        if self.body is None:
            yield from _equations_within(self.source.equation, 1)
        for inner in self.body.nodes if self.body else ():
            yield from inner.equations()

    def apply(self, *values: jax.Array) -> Sequence[jax.Array]:
        with self.source.equation.ctx.manager:
            return self.function(*values)

    def __repr__(self) -> str:
        steps = [repr(node) for node in self.body.active] if self.body else []
        return self.op.name + f"({', '.join(steps)})" * bool(steps)


def einsum_of(node: Node) -> Einsum:
    shapes = [x.shape for x in node.operands]
    return Einsum.of(
        node.params["dimension_numbers"], shapes, node.results[0].dtype, node.params["precision"]
    )


# Returns the node that is to take the place of the given one, or None.
Matcher = Callable[["Graph", Node], Node | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    constants: Mapping[Value, jax.Array]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    goals: tuple[Value, ...]  # the outputs whose derivatives are asked for

    @functools.cached_property
    def _producers(self) -> dict[Value, Node]:
        return {result: node for node in self.nodes for result in node.results}

    @functools.cached_property
    def _positions(self) -> dict[Node | None, int]:
        return {None: -1} | {node: i for i, node in enumerate(self.nodes)}

    @functools.cached_property
    def wanted(self) -> set[Value]:
        """The values whose derivatives would reach a goal."""
        wanted = {x for x in self.goals if is_differentiable(x.aval)}
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.results) or node.references:
                wanted.update(x for x in node.inputs if is_differentiable(x.aval))
        return wanted

    def is_active(self, node: Node) -> bool:
        """Whether `node` needs a rule, and not just its value."""
        return bool(node.varying) and not self.wanted.isdisjoint(node.results)

    @property
    def active(self) -> Iterator[Node]:
        return filter(self.is_active, self.nodes)

    @functools.cached_property
    def readers(self) -> dict[Value, set[Node | None]]:
        """The nodes that read each value's derivatives; None stands for the graph's caller."""
        readers: dict[Value, set[Node | None]] = collections.defaultdict(set, {x: {None} for x in self.goals})
        for node in self.active:
            for x in node.inputs:
                readers[x].add(node)
        return readers

    def producer(self, x: Value) -> Node | None:
        return self._producers.get(x)

    def position(self, x: Value) -> int:
        return self._positions[self.producer(x)]

    def made_by(self, x: Value, *names: str, alone: bool = False) -> Node | None:
        """The node of one of these names that made the varying `x`; with `alone`, if `x` has one reader."""
        node = self._producers.get(x) if x.varies and not (alone and len(self.readers[x]) > 1) else None
        return node if node and node.name in names else None

    def group(self, form: Form, root: Node, inputs: Sequence[Value], source: Source | None = None) -> Node:
        """One node for all that leads from `inputs` to `root`, with the masks that are made on the way."""
        first = min(map(self.position, inputs))
        seen, stack = {(root, True)}, [(root, True)]
        while stack:
            node, carries = stack.pop()
            for x in node.operands:
                maker, follows = self.producer(x), carries and x.varies and x in node.inputs
                if x in inputs or not maker or self._positions[maker] <= first or maker.has_effects:
                    continue
                if (follows or (x.depends and maker.name in families.CHEAP)) and (maker, follows) not in seen:
                    seen.add((maker, follows))
                    stack.append((maker, follows))
        nodes = tuple(sorted({node for node, _ in seen}, key=self._positions.__getitem__))
        inside = {x for node in nodes for x in node.results}
        assert inside.isdisjoint(inputs), "an input of a group must not be made in it"
        operands = tuple(dict.fromkeys(x for node in nodes for x in node.operands if x not in inside))
        body = Graph(operands, {}, nodes, root.results, root.results)
        read = tuple(x for x in operands if x in inputs or (not x.varies and x in body.wanted))
        return Node(
            form, operands, read, root.results, source or root.source, body.values, {}, body, root.restart
        )

    def rewritten(self, *matchers: Matcher) -> "Graph":
        """Offers each active node that is still used to the matchers, from last to first. Dead nodes go."""
        used, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or not used.isdisjoint(node.results):
                matches = (match(self, node) for match in matchers if self.is_active(node))
                nodes.append(next(filter(None, matches), node))
                used.update(nodes[-1].operands)
        return dataclasses.replace(self, nodes=tuple(reversed(nodes)))

    def values(self, *args: jax.Array) -> list[jax.Array]:
        env = {**self.constants, **dict(zip(self.inputs, args, strict=True))}
        for node in self.nodes:
            env.update(zip(node.results, node.apply(*(env[x] for x in node.operands))))
        return [env[x] for x in self.outputs]
