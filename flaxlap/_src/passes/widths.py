"""Estimates from a plan how wide its Jacobians will be, without running it.

The estimate only chooses between two ways to one result, so it may be rough.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from flaxlap._src import versions
from flaxlap._src.ir import build, calls, families
from flaxlap._src.ir.graph import Graph, Node, Value, is_differentiable
from flaxlap._src.passes import axes
from flaxlap._src.passes.marker import marker_p
from flaxlap._src.passes.plan.restarts import Finish, Restart
from flaxlap._src.passes.staging import Staged

# These pick some of an operand's elements.
_PICKS = ("dynamic_slice", "gather", "rev", "slice", "split", "unstack")
# Each element of their results is one element of an operand.
_MOVES = (*_PICKS, "concatenate", "dynamic_update_slice", "pad", "reshape", "stack", "tile")
# A sketch with more terms than this is summed up, so that a long sum takes no quadratic time.
_MOST_TERMS = 8


class _Pattern(NamedTuple):
    """Terms with equal patterns are taken to have equal supports, as those of a residual sum have."""

    # This counts the different supports along each axis. The features of N particles have (N, 1), since all
    # features of one particle depend on the same inputs.
    variety: tuple[int, ...]
    picked_as: Value | None = None  # This tells the supports of `x[1:]` from those of `x[:-1]`.


# A sketch of a Jacobian gives the width of each of its terms. It is empty for a constant.
_Sketch = dict[_Pattern, int]


def _dense(x: Value, width: int) -> _Sketch:
    return {_Pattern((1,) * x.ndim): width}


def _merged(*sketches: _Sketch) -> _Sketch:
    merged: _Sketch = {}
    for sketch in sketches:
        for pattern, width in sketch.items():
            merged[pattern] = max(width, merged.get(pattern, 0))
    return merged


def _as_new_supports(sketch: _Sketch, value: Value) -> _Sketch:
    """Joins the terms of each variety into one, whose supports are like no others."""
    joined: _Sketch = collections.Counter()
    for pattern, width in sketch.items():
        joined[_Pattern(pattern.variety, value)] += width
    return joined


def _fan_in(node: Node, operand: Value) -> float:
    """Returns how many positions of `operand` one element of the result reads, at most or on average."""
    if node.name in _MOVES:
        return 1
    if node.name in families.SCATTERS:
        return max(1, operand.size / max(1, node.results[0].size))
    if node.name in families.WINDOWS:
        return math.prod(node.params["window_dimensions"])
    if node.name == "conv_general_dilated" and operand is node.operands[0]:
        _, _, *window_axes = node.params["dimension_numbers"].rhs_spec
        return math.prod(node.operands[1].shape[axis] for axis in window_axes)
    return math.inf


def _through_primitive(node: Node, operands: Sequence[_Sketch], result: int) -> _Sketch:
    """A tied axis keeps its variety. Along the others, supports either merge or spread over the result."""
    ties = axes.ties_of(node.source.equation)
    y = node.results[result]
    terms = []
    has_picked = False
    for position, sketch in enumerate(operands):
        old_axis_of = {tie[len(operands) + result]: tie[position] for tie in ties}
        fan_in = _fan_in(node, node.operands[position])
        for (variety, picked_as), width in sketch.items():
            supports = math.prod(n for axis, n in enumerate(variety) if axis not in old_axis_of.values())
            has_picked = has_picked or (supports > 1 and node.name in _PICKS)
            to_spread = supports if supports > fan_in else 1
            new_variety = []
            for axis, size in enumerate(y.shape):
                if axis in old_axis_of:
                    old_axis = old_axis_of[axis]
                    new_variety.append(1 if old_axis is None else variety[old_axis])
                    continue
                new_variety.append(min(size, to_spread))
                if node.name != "gather":  # A table of positions may vary along each of its axes.
                    to_spread = math.ceil(to_spread / max(1, size))
            terms.append({_Pattern(tuple(new_variety), picked_as): math.ceil(width * min(supports, fan_in))})
    merged = _merged(*terms)
    return _as_new_supports(merged, y) if has_picked or len(merged) > _MOST_TERMS else merged


class _Survey:
    """Follows sketches through a plan, and adds up the sizes of its values and of their Jacobians."""

    def __init__(self, directions: int) -> None:
        self._directions = directions
        self.elements = 0
        self.derivatives = 0

    def run(self, graph: Graph, args: Sequence[_Sketch]) -> list[_Sketch]:
        return graph.evaluate(args, self._apply, lambda constant: {})

    def _through_scan(self, node: Node, operands: Sequence[_Sketch]) -> list[_Sketch]:
        body = build.as_written(node.params["jaxpr"])
        fixed_count, carry_count = versions.scan_counts(node.params, len(operands))
        fixed = operands[:fixed_count]
        carry = operands[fixed_count : fixed_count + carry_count]
        slices = []
        for sketch in operands[fixed_count + carry_count :]:
            slices.append({_Pattern(key.variety[1:], key.picked_as): width for key, width in sketch.items()})
        # Two steps show whether the carry keeps its structure.
        for _ in range(2):
            outputs = self.run(body, [*fixed, *carry, *slices])
            carry = [_merged(old, new) for old, new in zip(carry, outputs)]
        steps = node.params["length"]
        stacks = []
        for sketch in outputs[carry_count:]:
            stacks.append({_Pattern((steps, *key.variety), key.picked_as): n for key, n in sketch.items()})
        return [*carry, *stacks]

    def _apply(self, node: Node, operands: list[_Sketch]) -> list[_Sketch]:
        operands = [sketch if x in node.inputs else {} for x, sketch in zip(node.operands, operands)]
        eqn = node.source.equation
        first = node.results[0] if node.results else None
        if first is None or not any(operands):
            return [{} for _ in node.results]
        if isinstance(node.op, Restart):
            return [_dense(first, first.size), {}]
        if isinstance(node.op, Finish):
            return [_dense(first, self._directions)]
        if node.body:
            return self.run(node.body, operands)
        if isinstance(node.op, Staged):
            return [operands[0] if node.op.gives_jet and node.operands[0].shape == first.shape else {}]
        if node.op is marker_p or calls.kind_of(eqn):
            return self.run(build.as_written(calls.body_of(eqn)), operands)
        if node.name == "scan":
            return self._through_scan(node, operands)
        if node.name == "cond":
            outputs = [self.run(build.as_written(branch), operands[1:]) for branch in node.params["branches"]]
            return [_merged(*choices) for choices in zip(*outputs)]

        sketches = []
        for number, y in enumerate(node.results):
            sketch = _through_primitive(node, operands, number) if is_differentiable(y.aval) else {}
            sketch = {pattern: min(width, self._directions) for pattern, width in sketch.items()}
            if sketch:
                self.elements += y.size
                self.derivatives += y.size * min(self._directions, sum(sketch.values()))
            sketches.append(sketch)
        return sketches


def mean_width(plan: Graph) -> float:
    """Estimates how many derivatives each element of the plan's values has, if each input is a direction."""
    survey = _Survey(directions=sum(x.size for x in plan.inputs))
    survey.run(plan, [{_Pattern(x.shape, x): 1} for x in plan.inputs])
    return survey.derivatives / max(1, survey.elements)
