"""What a rule is given: one node with its arguments, and what the whole run shares."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive

from flaxlap._src.algebra.jet import JetArray, Operand, is_jet, value_of
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.algebras.laplacian import LaplacianAlgebra
from flaxlap._src.interpret.neighbours.aliases import Aliases
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.ir.graph import Node, Params, Source, Value
from flaxlap._src.ir.origins import Origins
from flaxlap._src.passes.staging import Session


@dataclasses.dataclass(frozen=True)
class Declined:
    """A group's answer if it is to run node by node."""

    reason: str


Result = Operand | Sequence[Operand]  # It is a sequence if the primitive has multiple results.
Rule = Callable[["Call"], Result | Declined]
Runner = Callable[["Call"], Sequence[Operand]]
_R = TypeVar("_R", bound=Rule)


class Rules(dict[str | Primitive, Rule]):
    """One rule for each name of a node. JAX does not export all of its primitives, so its own go by name."""

    FALLBACK = "*"

    def of(self, *keys: str | Primitive) -> Callable[[_R], _R]:
        def register(rule: _R) -> _R:
            assert self.keys().isdisjoint(keys), "one rule for each node"
            self.update(dict.fromkeys(keys, rule))
            return rule

        return register

    def find(self, node: Node) -> Rule:
        if isinstance(node.op, Primitive) and node.op in self:
            return self[node.op]
        # The fallback goes by one equation's axes, and would be wrong for a group of several.
        assert isinstance(node.op, Primitive) or node.name in self, f"no rule is registered for {node.name}"
        return self.get(node.name, self[self.FALLBACK])


RULES = Rules()
rule_for = RULES.of


@dataclasses.dataclass(eq=False)
class Step:
    """A node that ran on jets, for `explain`. Each jet is given by the indices of its terms."""

    node: Node
    directions: int
    operands: list[list[Index]]
    results: list[list[Index]] = dataclasses.field(default_factory=list)
    declined: str = ""
    on_edges: int = 0  # Each element of the results has this many further derivatives on edges, on average.

    @property
    def scope(self) -> str:
        return f"flaxlap_step_{id(self)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """What all the rules of one run share."""

    algebra: JetAlgebra
    kernels: str  # The user's choice: "auto", "xla" or "native".
    journal: list[Step] | None = None  # `explain` collects the steps here.
    session: Session = dataclasses.field(default_factory=Session)
    overwritten: dict[int, object] = dataclasses.field(default_factory=dict)  # References, by their id.
    aliases: Aliases | None = None  # None where traced positions must make a Jacobian dense.
    origins: Origins = dataclasses.field(default_factory=Origins)  # Tells which traced positions are equal.
    source: Source | None = None  # Where the node whose rule is running comes from.

    @property
    def metric(self) -> Metric:
        """W, for the rules that run only on jets with a Laplacian."""
        assert self.algebra.metric is not None
        return self.algebra.metric

    @property
    def expects_accelerator(self) -> bool:
        """Whether the program will probably run on a GPU or a TPU. A wrong guess costs only time."""
        return jax.default_backend() != "cpu"

    def with_algebra(self, algebra: JetAlgebra) -> "Context":
        return dataclasses.replace(self, algebra=algebra)

    def with_metric(self, metric: Metric) -> "Context":
        return self.with_algebra(LaplacianAlgebra(metric))

    def compose(self, slopes: Slopes, x: JetArray) -> JetArray:
        """Returns the jet of g(x) for an elementwise g, from the derivatives of g."""
        return self.algebra.compose(slopes, x, self.kernels)


class Scope(dict[Value, Operand]):
    """Operands by name. The values of the given nodes are computed when first asked for."""

    def __init__(self, known: Mapping[Value, Operand], nodes: Iterable[Node]) -> None:
        super().__init__(known)
        self._producers = {x: node for node in nodes for x in node.results}

    def __missing__(self, x: Value) -> Operand:
        waiting = [x]  # A chain of nodes may be longer than Python's stack.
        while waiting:
            node = self._producers[waiting[-1]]
            missing = [y for y in node.operands if y not in self]
            if missing:
                waiting += reversed(missing)
            elif waiting.pop() not in self:
                self.update(zip(node.results, node.apply(*map(self.value, node.operands))))
        return self[x]

    def value(self, x: Value) -> jax.Array:
        return value_of(self[x])

    def jet(self, x: Value) -> JetArray:
        found = self[x]
        assert is_jet(found)
        return found

    def call(self, node: Node, context: Context) -> "Call":
        return Call(node, [self[x] for x in node.operands], [True] * len(node.results), context)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One node, at least one of whose arguments is a jet."""

    node: Node
    args: list[Operand]
    wanted: list[bool]  # It tells for each result whether its derivatives are used.
    context: Context

    @property
    def params(self) -> Params:
        return self.node.params

    @property
    def values(self) -> list[jax.Array]:
        return [value_of(arg) for arg in self.args]

    @property
    def jets(self) -> list[JetArray]:
        return [arg for arg in self.args if is_jet(arg)]

    @functools.cached_property
    def scope(self) -> Scope:
        """The values of a group's body, which are computed from its arguments when they are asked for."""
        assert self.node.body
        return Scope(dict(zip(self.node.body.inputs, self.args)), self.node.body.nodes)

    def known(self, position: int) -> np.ndarray | None:
        """Returns the contents of an argument, or None if they are only known at run time."""
        x = value_of(self.args[position])
        if not isinstance(x, jax.core.Tracer):
            return np.asarray(x)
        constant = self.node.operands[position].constant
        return constant() if constant else None

    def bind(self, *args: jax.Array) -> jax.Array:
        """Applies a node that has one result to other arrays."""
        return self.node.apply(*args)[0]

    def primal(self) -> jax.Array:
        return self.bind(*self.values)

    def primals(self) -> list[jax.Array]:
        return [*self.node.apply(*self.values)]

    def with_jets_at(self, varying: Iterable[jax.Array]) -> list[jax.Array]:
        """Returns the arguments, with these values in place of the jets."""
        rest = iter(varying)
        return [next(rest) if is_jet(arg) else value_of(arg) for arg in self.args]

    def of_jets(self, *varying: jax.Array) -> jax.Array:
        return self.bind(*self.with_jets_at(varying))
