"""Finds scale c / sqrt(a sum(c^2) + epsilon), where c is x less its mean, or x itself.

The statistics are expanded as polynomials in x and its sums, so that every way to write a variance counts.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.recognise.patterns import before_broadcast, kept_axes

Labels = Sequence[int | None]  # for each axis of a value, the one of x that it lines up with
_LONGEST_SPELLING = 14  # in nodes from the root to x
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}


@dataclasses.dataclass(frozen=True, eq=False)
class Norm(Form):
    x: Value
    axes: tuple[int, ...]
    centred: bool
    deviation: Value  # c
    variance: Value  # under the root
    labels: Labels  # of the variance
    weight: float  # of mean(c^2) in the variance
    is_planned = False


class _Symbol(NamedTuple):
    """x^power summed over `axes`. Power 0 stands for an unknown constant that changes along `axes`."""

    power: int
    axes: tuple[int, ...] = ()
    constant: int = 0  # tells such constants apart


_Polynomial = dict[tuple[_Symbol, ...], float]
_X = _Symbol(1)


class _NoMatch(Exception):
    pass


def _collected(terms: Iterator[tuple[Sequence[_Symbol], float]]) -> _Polynomial:
    total: _Polynomial = collections.defaultdict(float)
    for symbols, factor in terms:
        total[tuple(sorted(symbols))] += factor
    return {symbols: factor for symbols, factor in total.items() if factor}


def _times(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    if len(a) * len(b) > 16:
        raise _NoMatch
    return _collected((s + t, a[s] * b[t]) for s, t in itertools.product(a, b))


def _summed(a: _Polynomial, x: Value, axes: tuple[int, ...]) -> Iterator[tuple[Sequence[_Symbol], float]]:
    for symbols, factor in a.items():
        rest, power = [s for s in symbols if s != _X], symbols.count(_X)
        if any(not s.power or s.axes != axes for s in rest):
            raise _NoMatch
        yield ([*rest, _Symbol(power, axes)], factor) if power else (rest, factor * _count(x, axes))


def _count(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _exponent(node: Node) -> float | None:
    if node.name == "pow":
        return node.operands[1].number
    return node.params["y"] if node.name == "integer_pow" else _EXPONENTS.get(node.name)


def _expand(
    graph: Graph, value: Value, labels: Labels, x: Value, steps: int = _LONGEST_SPELLING
) -> _Polynomial:
    if value is not x:
        value, labels = before_broadcast(graph, value, labels)
    if value is x and _lines_up(x, labels):
        return {(_X,): 1}
    if not value.varies:
        along = tuple(label for label in labels if label is not None)
        return {(_Symbol(0, along, id(value)),): 1} if (number := value.number) is None else {(): number}
    if value is x or not steps or not (node := graph.producer(value)) or node.varying[0].dtype != x.dtype:
        raise _NoMatch
    if node.name == "reduce_sum":
        (y,), axes = node.operands, tuple(sorted(map(int, node.params["axes"])))
        if y.shape != x.shape or not axes or labels != kept_axes(x, axes):
            raise _NoMatch
        return _collected(_summed(_expand(graph, y, range(x.ndim), x, steps - 1), x, axes))
    if node.name == "dot_general":
        (summed, others), (batch, other_batch) = node.params["dimension_numbers"]
        axes, alike = tuple(sorted(summed)), all(y.shape == x.shape for y in node.operands)
        is_inner = (summed, batch) == (others, other_batch) and [*batch] == sorted({*range(x.ndim)} - {*axes})
        if not (alike and axes and is_inner and labels == kept_axes(x, axes)):
            raise _NoMatch
        a, b = (_expand(graph, y, range(x.ndim), x, steps - 1) for y in node.operands)
        return _collected(_summed(_times(a, b), x, axes))
    if node.name not in ("add", "sub", "mul", "div", "neg", "max") and _exponent(node) != 2:
        raise _NoMatch
    parts = [_expand(graph, y, labels, x, steps - 1) for y in node.operands]
    a, b = parts[0], parts[-1]
    if node.name in ("add", "sub"):
        return _collected(
            itertools.chain(a.items(), _times(b, {(): 1 if node.name == "add" else -1}).items())
        )
    if node.name == "max":  # guards a variance against rounding, and so has no effect
        others = [part for part in parts if part != {(): 0}]
        if len(others) != 1 or not _fit(others[0], x, offset=False):
            raise _NoMatch
        return others[0]
    if node.name == "div" and ([*b] != [()] or not b[()]):
        raise _NoMatch
    if node.name in ("neg", "div"):
        return _times(a, {(): 1 / b[()] if node.name == "div" else -1})
    return _times(a, b if node.name == "mul" else a)


def _equal(a: _Polynomial, b: _Polynomial, x: Value) -> bool:
    tolerance = 4 * float(jnp.finfo(x.dtype).eps)
    return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=tolerance) for key in a)


def _fit(variance: _Polynomial, x: Value, offset: bool) -> tuple[tuple[int, ...], float, bool] | None:
    """For weight mean(c^2), and maybe an offset: the axes, the weight, and whether c is centred."""
    constant = [key for key in variance if offset and not any(symbol.power for symbol in key)]
    varying = {key: factor for key, factor in variance.items() if key not in constant}
    squares = next((key[0] for key in varying if len(key) == 1 and key[0].power == 2), None)
    if not squares or any({*symbol.axes} & {*squares.axes} for key in constant for symbol in key):
        return None
    factor, count, centred = varying[(squares,)], _count(x, squares.axes), len(varying) > 1
    expected: _Polynomial = {(_Symbol(1, squares.axes),) * 2: -factor / count} if centred else {}
    fits = factor > 0 and _equal(varying, expected | {(squares,): factor}, x)
    return (squares.axes, factor * count, centred) if fits else None


def _factors(
    graph: Graph, value: Value, labels: Labels, power: float
) -> Iterator[tuple[Value, Labels, float]]:
    """Values of which value^power is a constant times a power: each with its labels and that power."""
    for _ in range(_LONGEST_SPELLING):
        yield value, labels, power
        source, labels = before_broadcast(graph, value, labels)
        node = graph.producer(source)
        if source is not value:
            value = source
        elif not node or len(node.varying) != 1:
            return
        elif node.name in ("mul", "div", "neg"):
            value = node.varying[0]
            power = -power if node.name == "div" and value is node.operands[1] else power
        elif power in (1, -1) and (exponent := _exponent(node)) in (0.5, -0.5, -1):
            value, power = node.operands[0], power * exponent
        else:
            return


def _as_norm(graph: Graph, c: Value, variance: Value, labels: Labels) -> Iterator[Norm]:
    difference = graph.made_by(c, "sub", "add")
    for x in [*(y for y in (difference.varying if difference else ()) if y.shape == c.shape), c]:
        try:
            deviation, fit = (
                _expand(graph, c, range(c.ndim), x),
                _fit(_expand(graph, variance, labels, x), x, True),
            )
        except _NoMatch:
            continue
        if fit:
            axes, weight, centred = fit
            mean: _Polynomial = {(_Symbol(1, axes),): -1 / _count(x, axes)} if centred else {}
            if _equal(deviation, mean | {(_X,): 1}, x):
                yield Norm(x, axes, centred, c, variance, labels, weight)


def _unless_shared(graph: Graph, root: Node, group: Node) -> Node:
    assert group.body
    steps = group.body.nodes
    if all(graph.readers[x] <= {*steps} for node in steps[:-1] for x in node.results):
        return group
    return dataclasses.replace(root, note="no norm kernel: an intermediate is used again")


def match(graph: Graph, root: Node) -> Node | None:
    shape = root.results[0].shape
    if (
        root.name not in ("mul", "div")
        or not jnp.issubdtype(root.results[0].dtype, jnp.floating)
        or 0 in shape
    ):
        return None
    axes = range(len(shape))
    # Constant factors that come after the norm join it, unless the plain norm is needed too.
    scaled = [*_factors(graph, root.results[0], axes, 1)]
    if any(power != 1 or x.shape != shape or len(graph.readers[x]) > 1 for x, _, power in scaled[1:]):
        return None
    node = graph.made_by(scaled[-1][0], "mul", "div")
    if not node or len(node.varying) != 2:
        return None
    powers = 1, 1 if node.name == "mul" else -1
    sides = [[*_factors(graph, x, axes, power)] for x, power in zip(node.operands, powers)]
    for top, bottom in (sides, sides[::-1]):
        deviations = [c for c, own, p in top if p == 1 and c.shape == shape and _lines_up(c, own)]
        for c, (variance, labels, _) in itertools.product(
            deviations, [f for f in bottom if f[2] == -0.5][:1]
        ):
            for norm in _as_norm(graph, c, variance, labels):
                return _unless_shared(graph, root, graph.group(norm, root, [norm.x]))
    return None


def _lines_up(x: Value, labels: Labels) -> bool:
    return all(size == 1 or labels[axis] == axis for axis, size in enumerate(x.shape))
