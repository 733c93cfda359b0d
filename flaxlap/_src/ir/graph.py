"""An immutable graph of a traced program, its evaluator, and the one way in which passes rewrite it."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Primitive

from flaxlap._src import errors, programs, versions
from flaxlap._src.ir import families

Params = Mapping[str, Any]  # The parameters of a primitive.
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Where a node comes from: its equation, and the calls that were inlined around it."""

    equation: versions.Equation
    caller: "Source | None"
    names: source_info_util.NameStack  # The name scopes within the graph.
    layer: str = ""  # The path of the enclosing layer, if that has a rule.
    rule: str = ""  # How `explain` names the rule of that layer.

    @functools.cached_property
    def stack(self) -> tuple[errors.Frame, ...]:
        """The user's frames, innermost first."""
        # A traced call is cached, so the frames above it may be those of an earlier caller.
        frames = errors.without_plumbing(versions.frames_within_trace(self.equation))
        outer_frames = self.caller.stack if self.caller else ()
        return (*frames, *outer_frames)

    @property
    def scope(self) -> str:
        """The user's name scopes, without those that `einsum` adds."""
        names = [self.caller.scope] if self.caller else []
        for name in versions.scope_names(self.equation.source_info.name_stack):
            if not re.search("->|,", name):
                names.append(name)
        return "/".join(filter(None, names))

    @property
    def line(self) -> str:
        return errors.describe(self.stack) if self.stack else errors.source_line()

    @property
    def where(self) -> str:
        """The place, in words that fit into an error message."""
        layer = f" in layer {self.layer}" if self.layer else ""
        return f"at {errors.source_line(self.stack)}{layer}"

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Within this context, new operations get the source line and the name scopes of the node."""
        # A layer's rule is traced later than the user's code, so a profile should show the layer's call.
        call = self
        while call.caller and call.caller.rule:
            call = call.caller
        return programs.equation_context(self.equation, self.names, call.equation)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array of the program. Values compare by identity."""

    aval: versions.Type
    varies: bool = False  # It may have derivatives by the graph's inputs.
    depends: bool = False  # It depends on those inputs, if only as a mask or under `stop_gradient`.
    constant: Callable[[], np.ndarray] | None = None  # Gives its contents, if they follow from literals.
    origin: Hashable = dataclasses.field(default_factory=object)  # Equal arrays of positions share this.

    @property
    def shape(self) -> tuple[int, ...]:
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
        if not self.constant or self.size != 1 or jnp.issubdtype(self.dtype, jnp.complexfloating):
            return None
        return float(self.constant().item())


def is_differentiable(x: object) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jnp.inexact)


def _equations_within(eqn: versions.Equation, repeats: int) -> Iterator[tuple[versions.Equation, int]]:
    yield eqn, repeats
    if eqn.primitive.name in ("scan", "while"):
        repeats *= 2
    for jaxpr in versions.sub_jaxprs(eqn):
        for inner in jaxpr.jaxpr.eqns:
            yield from _equations_within(inner, repeats)


class Form:
    """Says what a group of nodes computes. Subclasses are plain data, which name values of its body."""

    is_planned = True  # False if the body still needs a plan, should it have to run node by node.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A primitive, or a group of nodes that may run as one."""

    op: Primitive | Form
    operands: tuple[Value, ...]
    inputs: tuple[Value, ...]  # The operands whose derivatives it reads.
    results: tuple[Value, ...]
    source: Source
    function: Callable[..., Sequence[jax.Array]]  # From the arrays of the operands to those of the results.
    params: Params = dataclasses.field(default_factory=dict)
    body: "Graph | None" = None  # The nodes that a group stands for.
    restart: Value | None = None  # The innermost restart that the node comes after.
    plan_of_body: "Callable[[], Graph] | None" = None  # For a body that has no plan yet.
    note: str = ""  # Why a pass left the node out of a group.

    @functools.cached_property
    def plain_name(self) -> str:
        """The name of the group or the primitive, as messages give it."""
        is_own_equation = self.op is self.source.equation.primitive
        return versions.name_of(self.source.equation) if is_own_equation else self.op.name

    @functools.cached_property
    def name(self) -> str:
        """The name by which passes and rules match the node.

        A group's is in angle brackets. That of a user's primitive is in backticks, so that it cannot pass for
        one of JAX's with the same name.
        """
        if isinstance(self.op, Form):
            return f"<{self.op.name}>"
        return self.plain_name if programs.is_jax_primitive(self.op) else f"`{self.op.name}`"

    @property
    def fallback(self) -> "Graph":
        """The plan that runs in place of a group whose rule declines."""
        assert self.body
        return self.plan_of_body() if self.plan_of_body else self.body

    @property
    def varying(self) -> list[Value]:
        return [x for x in self.inputs if x.varies]

    @property
    def has_effects(self) -> bool:
        return self.body is None and bool(self.source.equation.effects)

    @property
    def references(self) -> list[int]:
        """The positions of the operands that are mutable references."""
        if not self.has_effects:
            return []
        return [i for i, x in enumerate(self.operands) if versions.is_mutable(x.aval)]

    def equations(self) -> Iterator[tuple[versions.Equation, int]]:
        """Yields the node's equations at any depth, each with a guess at how often it runs."""
        if self.body is None:
            yield from _equations_within(self.source.equation, 1)
            return
        for inner in self.body.nodes:
            yield from inner.equations()

    def apply(self, *values: jax.Array) -> Sequence[jax.Array]:
        with self.source.equation.ctx.manager:
            return self.function(*values)

    def replay(self, *values: jax.Array) -> Sequence[jax.Array]:
        """Runs the node as `apply` does, but the new operations keep its source line and name scopes."""
        with self.source.context():
            return self.function(*values)

    def __repr__(self) -> str:
        steps = [repr(node) for node in self.body.active] if self.body else []
        return f"{self.plain_name}({', '.join(steps)})" if steps else self.plain_name


# A matcher returns the node that is to take the place of the given one, or None.
Matcher = Callable[["Graph", Node], Node | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    constants: Mapping[Value, jax.Array]
    nodes: tuple[Node, ...]  # Each comes after those whose results it reads.
    outputs: tuple[Value, ...]
    goals: tuple[Value, ...]  # The outputs whose derivatives are asked for.

    def evaluate(
        self,
        args: Sequence[_T],
        apply: Callable[[Node, list[_T]], Sequence[_T]],
        of_constant: Callable[[jax.Array], Any] = lambda array: array,
        scope: dict[Value, _T] | None = None,
    ) -> list[_T]:
        """Runs the graph on any kind of object, such as arrays or jets.

        `apply` gives the objects for a node's results from those for its operands, and `of_constant` gives
        the object for a constant. If the graph reads values of an enclosing one, `scope` holds their objects.
        It also receives the object of each value, as soon as that is made.
        """
        objects = {} if scope is None else scope
        objects.update({x: of_constant(array) for x, array in self.constants.items()})
        objects.update(zip(self.inputs, args, strict=True))
        for node in self.nodes:
            results = apply(node, [objects[x] for x in node.operands])
            objects.update(zip(node.results, results, strict=True))
        return [objects[x] for x in self.outputs]

    def replay(self, *args: jax.Array) -> list[jax.Array]:
        """Runs the graph on arrays, and keeps the source line and the name scopes of each node."""
        return self.evaluate(args, lambda node, arrays: node.replay(*arrays))

    def values(self, *args: jax.Array) -> list[jax.Array]:
        """Runs the graph on arrays."""
        return self.evaluate(args, lambda node, arrays: node.apply(*arrays))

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
        """Tells whether the derivatives of `node` are needed, and not just its value."""
        return bool(node.varying) and not self.wanted.isdisjoint(node.results)

    @property
    def active(self) -> Iterator[Node]:
        return filter(self.is_active, self.nodes)

    @functools.cached_property
    def readers(self) -> dict[Value, set[Node | None]]:
        """The nodes that read each value's derivatives. None stands for the graph's caller."""
        readers: dict[Value, set[Node | None]] = collections.defaultdict(set)
        for x in self.goals:
            readers[x].add(None)
        for node in self.active:
            for x in node.inputs:
                readers[x].add(node)
        return readers

    def producer(self, x: Value) -> Node | None:
        return self._producers.get(x)

    def position(self, x: Value) -> int:
        """Returns the number of the node that makes `x`, or -1 for an input or a constant."""
        return self._positions[self.producer(x)]

    def made_by(self, x: Value, *names: str, alone: bool = False) -> Node | None:
        """Returns the node that makes `x`, if `x` varies and the node has one of these names.

        With `alone`, it is None too if several nodes read the derivatives of `x`.
        """
        if not x.varies or (alone and len(self.readers[x]) > 1):
            return None
        node = self.producer(x)
        return node if node and node.name in names else None

    def _between(self, inputs: Sequence[Value], root: Node) -> tuple[Node, ...]:
        """Returns the nodes that carry derivatives from `inputs` to `root`, and cheap ones for masks."""
        first = min(map(self.position, inputs))
        seen = {(root, True)}
        waiting = [(root, True)]
        while waiting:
            node, carries_derivatives = waiting.pop()
            for x in node.operands:
                maker = self.producer(x)
                if x in inputs or not maker or self._positions[maker] <= first or maker.has_effects:
                    continue
                maker_carries = carries_derivatives and x.varies and x in node.inputs
                makes_mask = x.depends and maker.name in families.CHEAP
                if (maker_carries or makes_mask) and (maker, maker_carries) not in seen:
                    seen.add((maker, maker_carries))
                    waiting.append((maker, maker_carries))
        return tuple(sorted({node for node, _ in seen}, key=self._positions.__getitem__))

    def group(self, form: Form, root: Node, inputs: Sequence[Value], source: Source | None = None) -> Node:
        """Makes one node of all that leads from `inputs` to `root`."""
        nodes = self._between(inputs, root)
        inside = {x for node in nodes for x in node.results}
        assert inside.isdisjoint(inputs), "an input of a group must not be made in it"
        operands = tuple(dict.fromkeys(x for node in nodes for x in node.operands if x not in inside))
        body = Graph(operands, {}, nodes, root.results, root.results)
        read = tuple(x for x in operands if x in inputs or (not x.varies and x in body.wanted))
        source = source or root.source
        return Node(form, operands, read, root.results, source, body.values, body=body, restart=root.restart)

    def _replacement(self, node: Node, matchers: Sequence[Matcher]) -> Node:
        if not self.is_active(node):
            return node
        for match in matchers:
            found = match(self, node)
            if found:
                return found
        return node

    def rewritten(
        self, *matchers: Matcher, must_run: Callable[[Node], bool] = lambda node: node.has_effects
    ) -> "Graph":
        """Offers each active node to the matchers, from last to first, and drops what is then unused.

        `must_run` tells the nodes that stay even if nothing reads their results.
        """
        used = set(self.outputs)
        nodes = []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.results) or must_run(node):
                kept = self._replacement(node, matchers) if matchers else node
                nodes.append(kept)
                used.update(kept.operands)
        return dataclasses.replace(self, nodes=tuple(reversed(nodes)))
