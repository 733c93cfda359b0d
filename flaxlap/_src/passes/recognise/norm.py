"""Finds scale c / sqrt(a sum(c^2) + epsilon), where the deviation c is x less its mean, or x itself.

The statistics are expanded as polynomials in x and its sums, so that every way to write a variance counts.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.recognise.patterns import before_broadcast, kept_axes

# The labels of a value give, for each of its axes, the axis of x that it lines up with.
Labels = Sequence[int | None]

_LONGEST_SPELLING = 14  # The search follows at most this many nodes on the way back to x.
_MAX_MONOMIALS = 16  # A product of polynomials with more monomials than this is not expanded.
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}


@dataclasses.dataclass(frozen=True, eq=False)
class Norm(Form):
    """Computes a constant times deviation / sqrt(variance), with statistics over `axes` of `x`."""

    x: Value
    axes: tuple[int, ...]
    centred: bool  # Whether the mean is subtracted.
    deviation: Value  # This is c.
    variance: Value  # This is all that stands under the root, epsilon included.
    labels: Labels  # They label the axes of the variance.
    weight: float  # The factor of mean(c^2) in the variance.
    is_planned = False


class _Symbol(NamedTuple):
    """Stands for x^power, summed over `axes`.

    With power 0 it stands for an unknown constant that changes along `axes`.
    """

    power: int
    axes: tuple[int, ...] = ()
    constant: int = 0  # This tells unknown constants apart.


_X = _Symbol(1)

# A monomial is a sorted product of symbols, and a polynomial gives the coefficient of each of its monomials.
_Monomial = tuple[_Symbol, ...]
_Polynomial = dict[_Monomial, float]


class _NoMatch(Exception):
    """Ends an expansion that has met something that no norm contains."""


class _Variance(NamedTuple):
    """Describes weight * mean(c^2), where the mean is over `axes`."""

    axes: tuple[int, ...]
    weight: float
    centred: bool


class _PowerOfValue(NamedTuple):
    """Stands for value^power."""

    value: Value
    labels: Labels
    power: float


def _number(number: float) -> _Polynomial:
    return {(): number}


def _collected(summands: Iterable[tuple[Sequence[_Symbol], float]]) -> _Polynomial:
    """Adds up products of symbols with their coefficients, and drops those that cancel."""
    total: _Polynomial = collections.defaultdict(float)
    for symbols, coefficient in summands:
        total[tuple(sorted(symbols))] += coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _times(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    if len(a) * len(b) > _MAX_MONOMIALS:
        raise _NoMatch
    return _collected((left + right, a[left] * b[right]) for left, right in itertools.product(a, b))


def _count(x: Value, axes: Sequence[int]) -> int:
    """Returns how many elements of `x` enter one sum over `axes`."""
    return math.prod(x.shape[axis] for axis in axes)


def _summed(polynomial: _Polynomial, x: Value, axes: tuple[int, ...]) -> _Polynomial:
    """Sums a polynomial over `axes` of `x`."""
    summands = []
    for monomial, coefficient in polynomial.items():
        # Earlier sums over the same axes are constant along them, so they can stand before the new sum.
        others = [symbol for symbol in monomial if symbol != _X]
        if any(symbol.power == 0 or symbol.axes != axes for symbol in others):
            raise _NoMatch
        power = monomial.count(_X)
        if power:
            summands.append(([*others, _Symbol(power, axes)], coefficient))
        else:
            summands.append((others, coefficient * _count(x, axes)))
    return _collected(summands)


def _equal(a: _Polynomial, b: _Polynomial, x: Value) -> bool:
    """Compares two polynomials, up to the rounding of their coefficients in the dtype of `x`."""
    if a.keys() != b.keys():
        return False
    tolerance = 4 * float(jnp.finfo(x.dtype).eps)
    return all(math.isclose(a[monomial], b[monomial], rel_tol=tolerance) for monomial in a)


def _sum_of_squares(polynomial: _Polynomial) -> _Symbol | None:
    """Returns the first sum of x^2 that is a monomial by itself."""
    for monomial in polynomial:
        if len(monomial) == 1 and monomial[0].power == 2:
            return monomial[0]
    return None


def _as_variance(polynomial: _Polynomial, x: Value, allow_epsilon: bool) -> _Variance | None:
    """Reads a polynomial as a positive multiple of mean(c^2), plus a constant if `allow_epsilon` is set."""
    varying: _Polynomial = {}
    axes_of_epsilon: set[int] = set()
    for monomial, coefficient in polynomial.items():
        is_constant = all(symbol.power == 0 for symbol in monomial)
        if allow_epsilon and is_constant:
            for symbol in monomial:
                axes_of_epsilon.update(symbol.axes)
        else:
            varying[monomial] = coefficient

    squares = _sum_of_squares(varying)
    if squares is None or not axes_of_epsilon.isdisjoint(squares.axes):
        return None

    # With the mean subtracted, sum(c^2) = sum(x^2) - sum(x)^2 / count.
    coefficient = varying[(squares,)]
    count = _count(x, squares.axes)
    centred = len(varying) > 1
    expected: _Polynomial = {(squares,): coefficient}
    if centred:
        total = _Symbol(1, squares.axes)
        expected[(total, total)] = -coefficient / count
    if coefficient > 0 and _equal(varying, expected, x):
        return _Variance(squares.axes, coefficient * count, centred)
    return None


def _exponent(node: Node) -> float | None:
    """Returns the exponent, if the node raises its first operand to a known power."""
    if node.name == "pow":
        return node.operands[1].number
    if node.name == "integer_pow":
        return node.params["y"]
    return _EXPONENTS.get(node.name)


def _lines_up(x: Value, labels: Labels) -> bool:
    """Tells whether each axis of `x` lies where its label says, so that no broadcast has moved it."""
    return all(size == 1 or labels[axis] == axis for axis, size in enumerate(x.shape))


def _expand(
    graph: Graph, value: Value, labels: Labels, x: Value, steps: int = _LONGEST_SPELLING
) -> _Polynomial:
    """Writes `value` as a polynomial in `x` and its sums, or raises `_NoMatch`."""
    if value is not x:
        value, labels = before_broadcast(graph, value, labels)
    if value is x and _lines_up(x, labels):
        return {(_X,): 1}
    if not value.varies:
        return _expand_constant(value, labels)

    node = graph.producer(value)
    if value is x or steps == 0 or node is None or node.varying[0].dtype != x.dtype:
        raise _NoMatch
    if node.name == "reduce_sum":
        return _expand_sum(graph, node, labels, x, steps - 1)
    if node.name == "dot_general":
        return _expand_inner_product(graph, node, labels, x, steps - 1)
    if node.name in ("add", "sub", "mul", "div", "neg", "max") or _exponent(node) == 2:
        operands = [_expand(graph, operand, labels, x, steps - 1) for operand in node.operands]
        return _apply_elementwise(node, operands, x)
    raise _NoMatch


def _expand_constant(value: Value, labels: Labels) -> _Polynomial:
    number = value.number
    if number is not None:
        return _number(number)
    axes = tuple(label for label in labels if label is not None)
    unknown = _Symbol(0, axes, constant=id(value))
    return {(unknown,): 1}


def _check_sum(node: Node, axes: tuple[int, ...], labels: Labels, x: Value) -> None:
    """Raises `_NoMatch` unless the node sums arrays shaped like `x`, and its result lines up with `x`."""
    has_full_operands = all(operand.shape == x.shape for operand in node.operands)
    if not has_full_operands or not axes or labels != kept_axes(x, axes):
        raise _NoMatch


def _expand_sum(graph: Graph, node: Node, labels: Labels, x: Value, steps: int) -> _Polynomial:
    axes = tuple(sorted(int(axis) for axis in node.params["axes"]))
    _check_sum(node, axes, labels, x)
    summand = _expand(graph, node.operands[0], range(x.ndim), x, steps)
    return _summed(summand, x, axes)


def _expand_inner_product(graph: Graph, node: Node, labels: Labels, x: Value, steps: int) -> _Polynomial:
    """Expands a `dot_general` that is an elementwise product followed by a sum."""
    (left_summed, right_summed), (left_batch, right_batch) = node.params["dimension_numbers"]
    axes = tuple(sorted(left_summed))
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    pairs_equal_axes = left_summed == right_summed and left_batch == right_batch
    if not pairs_equal_axes or list(left_batch) != other_axes:
        raise _NoMatch
    _check_sum(node, axes, labels, x)
    left = _expand(graph, node.operands[0], range(x.ndim), x, steps)
    right = _expand(graph, node.operands[1], range(x.ndim), x, steps)
    return _summed(_times(left, right), x, axes)


def _apply_elementwise(node: Node, operands: Sequence[_Polynomial], x: Value) -> _Polynomial:
    """Does to the polynomials of a node's operands what the node does to the arrays."""
    first = operands[0]
    last = operands[-1]
    if node.name in ("add", "sub"):
        sign = 1 if node.name == "add" else -1
        signed = _times(last, _number(sign))
        return _collected([*first.items(), *signed.items()])
    if node.name == "neg":
        return _times(first, _number(-1))
    if node.name == "mul":
        return _times(first, last)
    if node.name == "div":
        is_number = list(last) == [()]
        if not is_number or last[()] == 0:
            raise _NoMatch
        return _times(first, _number(1 / last[()]))
    if node.name == "max":
        # The maximum of a variance and zero only guards against rounding, and so has no effect.
        nonzero = [operand for operand in operands if operand != _number(0)]
        if len(nonzero) != 1 or not _as_variance(nonzero[0], x, allow_epsilon=False):
            raise _NoMatch
        return nonzero[0]
    return _times(first, first)  # The node is a square.


def _step_back(graph: Graph, current: _PowerOfValue) -> _PowerOfValue | None:
    """Writes a power of a value as a constant times a power of an earlier value, if it can."""
    source, labels = before_broadcast(graph, current.value, current.labels)
    if source is not current.value:
        return _PowerOfValue(source, labels, current.power)
    node = graph.producer(source)
    if not node or len(node.varying) != 1:
        return None
    if node.name in ("mul", "div", "neg"):
        operand = node.varying[0]
        is_divisor = node.name == "div" and operand is node.operands[1]
        return _PowerOfValue(operand, labels, -current.power if is_divisor else current.power)
    if current.power not in (1, -1):
        return None
    exponent = _exponent(node)
    if exponent is None or exponent not in (0.5, -0.5, -1):
        return None
    return _PowerOfValue(node.operands[0], labels, current.power * exponent)


def _spellings(graph: Graph, value: Value, labels: Labels, power: float) -> list[_PowerOfValue]:
    """Lists the powers of ever earlier values that equal value^power up to a constant. The first is that."""
    spellings = [_PowerOfValue(value, labels, power)]
    while len(spellings) < _LONGEST_SPELLING:
        earlier = _step_back(graph, spellings[-1])
        if earlier is None:
            break
        spellings.append(earlier)
    return spellings


def _as_norm_of(graph: Graph, x: Value, deviation: Value, under_root: _PowerOfValue) -> Norm | None:
    """Returns the norm, if the deviation and the value under the root are the right statistics of `x`."""
    try:
        deviation_polynomial = _expand(graph, deviation, range(deviation.ndim), x)
        variance_polynomial = _expand(graph, under_root.value, under_root.labels, x)
    except _NoMatch:
        return None
    variance = _as_variance(variance_polynomial, x, allow_epsilon=True)
    if variance is None:
        return None

    expected: _Polynomial = {(_X,): 1}
    if variance.centred:
        total = _Symbol(1, variance.axes)
        expected[(total,)] = -1 / _count(x, variance.axes)
    if not _equal(deviation_polynomial, expected, x):
        return None
    return Norm(
        x=x,
        axes=variance.axes,
        centred=variance.centred,
        deviation=deviation,
        variance=under_root.value,
        labels=under_root.labels,
        weight=variance.weight,
    )


def _possible_inputs(graph: Graph, deviation: Value) -> list[Value]:
    """Lists the values that may be x: those from which a mean may be subtracted, and the deviation itself."""
    difference = graph.made_by(deviation, "sub", "add")
    if not difference:
        return [deviation]
    full_operands = [x for x in difference.varying if x.shape == deviation.shape]
    return [*full_operands, deviation]


def _find_norm(
    graph: Graph, top: Sequence[_PowerOfValue], bottom: Sequence[_PowerOfValue], shape: tuple[int, ...]
) -> Norm | None:
    """Looks for a deviation among the spellings of one factor, and for variance^-0.5 in the other's."""
    inverse_roots = [spelling for spelling in bottom if spelling.power == -0.5]
    if not inverse_roots:
        return None
    for deviation, labels, power in top:
        if power != 1 or deviation.shape != shape or not _lines_up(deviation, labels):
            continue
        for x in _possible_inputs(graph, deviation):
            norm = _as_norm_of(graph, x, deviation, inverse_roots[0])
            if norm:
                return norm
    return None


def _product_before_scaling(graph: Graph, result: Value) -> Node | None:
    """Walks back through constant factors, to a product or quotient of two varying values.

    Constant factors that come after a norm join it, unless the plain norm is needed too.
    """
    spellings = _spellings(graph, result, range(result.ndim), 1)
    for value, _, power in spellings[1:]:
        if power != 1 or value.shape != result.shape or len(graph.readers[value]) > 1:
            return None
    node = graph.made_by(spellings[-1].value, "mul", "div")
    return node if node and len(node.varying) == 2 else None


def _unless_shared(graph: Graph, root: Node, group: Node) -> Node:
    """Returns the group, or `root` with a note if the derivatives of a step within are needed outside."""
    assert group.body
    inside = set(group.body.nodes)
    for step in group.body.nodes[:-1]:
        if not all(graph.readers[x] <= inside for x in step.results):
            return dataclasses.replace(root, note="no norm kernel: an intermediate is used again")
    return group


def match(graph: Graph, root: Node) -> Node | None:
    if root.name not in ("mul", "div"):
        return None
    result = root.results[0]
    if not jnp.issubdtype(result.dtype, jnp.floating) or 0 in result.shape:
        return None
    product = _product_before_scaling(graph, result)
    if product is None:
        return None

    axes = range(result.ndim)
    left = _spellings(graph, product.operands[0], axes, 1)
    right = _spellings(graph, product.operands[1], axes, 1 if product.name == "mul" else -1)
    norm = _find_norm(graph, left, right, result.shape) or _find_norm(graph, right, left, result.shape)
    if norm is None:
        return None
    return _unless_shared(graph, root, graph.group(norm, root, [norm.x]))
