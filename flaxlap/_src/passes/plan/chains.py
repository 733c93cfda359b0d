"""Groups elementwise nodes of one base. They are one function, whose derivatives are taken on values."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, programs, trees, tuning, versions
from flaxlap._src.ir import families
from flaxlap._src.ir.constants import Folded
from flaxlap._src.ir.graph import Form, Graph, Matcher, Node, Value
from flaxlap._src.passes import axes, staging
from flaxlap._src.passes.recognise.patterns import before_broadcast

_STEPS = families.CURVED | families.KINKED | {"add", "add_any", "sub", "mul", "neg", "select_n"}
# The usual activations are made of these. Their derivatives are of ordinary size wherever their value is.
_ACTIVATIONS = frozenset(["cos", "erf", "erfc", "exp", "expm1", "logistic", "sin", "square", "tanh"])
# The derivatives of these grow without bound near zero.
_SINGULAR = ("atan2", "cbrt", "div", "log", "log2", "pow", "rsqrt", "sqrt")
_ORDINARY_FACTOR = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Chain(Form):
    """Elementwise nodes whose derivatives all come from one value, the base."""

    base: Value
    may_drop: bool = False  # A select in it may drop the base, with any NaNs in its derivatives.
    is_curved: bool = False  # Its second derivative may be other than zero.
    needs_unit: bool = False  # Its derivatives depend on the user's units. See interpret/units.py.


@dataclasses.dataclass(frozen=True, eq=False)
class Picked(Form):
    """A chain, and then a gather of few of its entries.

    Gathering first saves the work on the other entries. It also keeps their infinite derivatives, such as
    that of a particle's distance to itself, from turning the gradient by W into NaN.
    """

    chain: Node
    gather: Node


def second_derivative(node: Node) -> versions.Jaxpr | None:
    """Traces the second derivative of a `custom_jvp` function. None unless that is real and elementwise."""
    like, *others = node.results
    varying = [i for i, x in enumerate(node.operands) if x.varies]
    alike = all((x.shape, x.dtype) == (like.shape, like.dtype) for x in node.varying)
    if others or not alike or not jnp.issubdtype(like.dtype, jnp.floating):
        return None
    if varying[0] < node.params["num_consts"]:
        return None

    def both(
        operands: Sequence[jax.Array], x: list[jax.Array], u: list[jax.Array], v: list[jax.Array]
    ) -> object:
        fn = lambda *y: node.apply(*trees.replaced(operands, varying, y))
        return jax.jvp(lambda y: jax.jvp(fn, y, v)[1], [x], [u])

    operand_types = [x.aval for x in node.operands]
    varying_types = [x.aval for x in node.varying]
    try:
        program = jax.make_jaxpr(both)(operand_types, varying_types, varying_types, varying_types)
    except errors.DERIVATIVE_FAILURES:
        return None
    ties = axes.ties_through(program, constants=len(node.operands))
    tied = [tie[0] for tie in ties if tie[-2] is not None and {*tie} <= {tie[0], None}]
    elementwise = all(axis in tied for axis, size in enumerate(like.shape) if size > 1)
    elementwise = elementwise and not any(map(axes.communicates, programs.equations(program)))
    return program if elementwise and not programs.holds(program, "custom_lin") else None


def _is_ordinary_factor(graph: Graph, factor: Value) -> bool:
    """Tells whether the factor is a known constant of ordinary size, and so is no change of units."""
    factor, _ = before_broadcast(graph, factor, range(factor.ndim))
    if factor.constant is None or (isinstance(factor.constant, Folded) and factor.size > 1):
        return False
    sizes = np.abs(factor.constant()).astype(float)
    return bool(((sizes == 0) | ((sizes >= 1 / _ORDINARY_FACTOR) & (sizes <= _ORDINARY_FACTOR))).all())


def _is_curved(step: Node) -> bool:
    if step.name == "mul":
        return len(step.varying) == 2
    if step.name == "div":
        return step.operands[1].varies
    return step.name in families.CURVED or step.name == "custom_jvp_call" or step.op is staging.elementwise_p


def _sets_a_scale(graph: Graph, step: Node) -> bool:
    """Tells whether the step can make derivatives far larger or smaller than its result."""
    if step.name == "custom_jvp_call":
        return programs.holds(versions.sub_jaxprs(step.source.equation)[0], *_SINGULAR)
    if step.name in ("mul", "div") and not _is_curved(step):
        return not all(x.varies or _is_ordinary_factor(graph, x) for x in step.operands)
    if step.name == "integer_pow":
        return step.params["y"] < 0
    return step.name in families.CURVED - _ACTIVATIONS or step.op is staging.elementwise_p


def _long_and_shared(graph: Graph, steps: Collection[Node], ends: set[Value]) -> set[Value]:
    """Returns where to cut a recurrence that feeds many chains, each of which would repeat all of it."""
    # This maps each value to the ends that it leads to. Two are enough to show that it is shared.
    fed: dict[Value, set[Value]] = {}
    for node in reversed(list(steps)):
        y = node.results[0]
        later: set[Value] = set()
        for reader in graph.readers[y]:
            if reader and reader in steps:
                later.update(fed[reader.results[0]])
        fed[y] = {y} if y in ends else set(itertools.islice(later, 2))
    lengths: dict[Value, int] = {}
    cuts = set()
    for node in steps:
        y = node.results[0]
        length = 1 + max(lengths.get(x, 0) for x in node.varying)
        if len(fed[y]) > 1 and length > tuning.MAX_SHARED_STEPS:
            cuts.add(y)
        elif y not in ends:
            lengths[y] = length
    return cuts


def matcher(graph: Graph) -> Matcher:
    derivative = functools.cache(second_derivative)

    def is_step(node: Node) -> bool:
        if node.name == "custom_jvp_call":
            return derivative(node) is not None
        known = node.name in _STEPS or node.op is staging.elementwise_p
        return known and all(x.dtype == node.results[0].dtype for x in node.varying)

    def drops_base(step: Node) -> bool:
        if step.name == "custom_jvp_call":
            return programs.holds(derivative(step), "select_n", "cond")
        return step.name == "select_n" and not all(x.varies for x in step.operands[1:])

    def find_bases(cuts: set[Value]) -> dict[Node, Value]:
        """Maps each step whose operands all have one base to that base. A cut value is a base itself."""
        bases: dict[Node, Value] = {}
        for node in filter(is_step, graph.active):
            operand_bases = set()
            for x in node.varying:
                maker = None if x in cuts else graph.producer(x)
                operand_bases.add(bases.get(maker, x) if maker else x)
            if len(operand_bases) == 1:
                bases[node] = operand_bases.pop()
        return bases

    # What some other node reads exists in full anyway, so later steps start from there.
    longest = find_bases(set())
    ends = {x for x, readers in graph.readers.items() if not readers <= longest.keys()}
    bases = find_bases(ends | _long_and_shared(graph, find_bases(ends), ends))

    def match(graph: Graph, node: Node) -> Node | None:
        if node not in bases:
            return None
        group = graph.group(Chain(bases[node]), node, [bases[node]])
        assert group.body
        steps = list(group.body.active)
        may_drop = any(map(drops_base, steps))
        is_curved = any(map(_is_curved, steps))
        needs_unit = is_curved and any(_sets_a_scale(graph, step) for step in steps)
        return dataclasses.replace(group, op=Chain(bases[node], may_drop, is_curved, needs_unit))

    return match


def match_picked(graph: Graph, node: Node) -> Node | None:
    chain = graph.made_by(node.operands[0], "<chain>") if node.name == "gather" else None
    if not chain or not node.operands[1].constant or not 0 < node.results[0].size < chain.results[0].size:
        return None
    (base,) = chain.varying
    fits = base.shape == chain.results[0].shape
    return graph.group(Picked(chain, node), node, [base]) if fits else None
