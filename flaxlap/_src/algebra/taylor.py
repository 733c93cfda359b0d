"""Products and functions of jets that carry the rows of a `Span`.

Such a jet is u + n, where u is its value and n has no value row. Here n is one term with a uniform index.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jacobian import Jacobian, lift, merge
from flaxlap._src.algebra.jet import JetArray, MaybeArray
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.split import SplitJacobian
from flaxlap._src.algebra.support import Shape
from flaxlap._src.algebra.term import Term

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]
Orders = tuple[int, ...]  # How often a function is differentiated by each of its arguments.

_ORDINARY = 2.0**24  # Coefficients up to this size, and down to its inverse, come from no change of units.


def lowered_once(orders: Orders, argument: int) -> Orders:
    return tuple(order - (i == argument) for i, order in enumerate(orders))


def rows_of(jacobian: Jacobian) -> Term | None:
    return jacobian.single(range(len(jacobian.shape))) if jacobian.terms else None


def _as_term(rows: Iterable[int], data: jax.Array) -> Term:
    return Term(data, np.array([*rows]).reshape(-1, *[1] * (data.ndim - 1)))


def _slots(term: Term, span: Span) -> np.ndarray:
    """Returns the slot of `term` that holds each row of the span, or -1 for a row that it lacks."""
    slots = np.full(span.size + 1, -1)
    slots[term.index.ravel()] = np.arange(term.width)
    return slots[:-1]


def _summed_by_row(rows: np.ndarray, factors: np.ndarray, parts: jax.Array) -> Term:
    found, places = np.unique(rows, return_inverse=True)
    weighted = parts * factors.astype(parts.dtype).reshape(-1, *[1] * (parts.ndim - 1))
    return _as_term(found, jax.ops.segment_sum(weighted, places, len(found)))


def _add_to_row(rows: dict[int, jax.Array], row: int, part: jax.Array, factor: float = 1) -> None:
    if factor != 1:
        part = factor * part
    rows[row] = rows[row] + part if row in rows else part


def _row_reader(jacobian: Jacobian) -> Callable[[int], jax.Array]:
    """Returns a function that gives the array in a slot of the only term."""
    if isinstance(jacobian, SplitJacobian):
        return list(jacobian.rows.values()).__getitem__
    return functools.cache(lambda slot: lax.index_in_dim(jacobian.terms[0].data, slot, keepdims=False))


def _with_one_term(jacobian: Jacobian) -> Jacobian:
    """Returns the same derivatives, in at most one term with a uniform index."""
    term = rows_of(jacobian)
    if term is None or isinstance(jacobian, SplitJacobian):
        return jacobian
    return Jacobian(jacobian.shape, (term,))


def product(a: Jacobian, b: Jacobian, shape: Shape, span: Span, times: Bilinear = jnp.multiply) -> Jacobian:
    """Returns the rows of times(a, b), which has `shape`. Neither factor has a value row.

    Rows that are known to be zero are left out.
    """
    if not a.terms or not b.terms:
        return Jacobian(shape)
    out, left, right, factor = span.table
    if a is b and times is jnp.multiply:
        # A square has each pair of rows twice, so one of the two is doubled and the other dropped.
        factor = factor * (np.sign(right - left) + 1)
        a = b = _with_one_term(a)
    else:
        a = _with_one_term(a)
        b = _with_one_term(b)
    left = _slots(a.terms[0], span)[left]
    right = _slots(b.terms[0], span)[right]
    live = (left >= 0) & (right >= 0) & (factor != 0)
    out = out[live]
    left = left[live]
    right = right[live]
    factor = factor[live]
    if not live.any():
        return Jacobian(shape)
    if len(out) > tuning.MAX_UNROLLED_ROWS:
        products = jax.vmap(times)(a.terms[0].data[left], b.terms[0].data[right])
        return Jacobian.of(shape, [_summed_by_row(out, factor, products)])

    row_of_a = _row_reader(a)
    row_of_b = _row_reader(b)
    pair = functools.cache(lambda j, k: times(row_of_a(j), row_of_b(k)))
    rows: dict[int, jax.Array] = {}
    for i, j, k, c in zip(out.tolist(), left.tolist(), right.tolist(), factor.tolist()):
        _add_to_row(rows, i, pair(j, k), c)
    if isinstance(a, SplitJacobian) or isinstance(b, SplitJacobian):
        return SplitJacobian.of_rows(shape, rows)
    return Jacobian.of(shape, [_as_term(rows, jnp.stack(list(rows.values())))])


def composed(
    jacobians: Sequence[Jacobian], derivative: Callable[[Orders], MaybeArray], span: Span
) -> Jacobian:
    """Returns the rows of g(u + n) for an elementwise g, by Taylor's series in the rows n of each argument.

    With one argument that is the sum of g^(k)(u) n^k / k!. `derivative` gives None for one that is zero.
    The Jacobians all have the shape of the result.
    """
    shape = jacobians[0].shape
    if len(jacobians) == 1 and isinstance(jacobians[0], SplitJacobian):
        written_out = _row_by_row(jacobians[0], derivative, span)
        if written_out is not None:
            return written_out

    arguments = [_with_one_term(jacobian) for jacobian in jacobians]
    powers: dict[Orders, Jacobian] = {}
    parts = []
    for count in range(1, span.order + 1):
        for chosen in itertools.combinations_with_replacement(range(len(arguments)), count):
            orders = tuple(chosen.count(i) for i in range(len(arguments)))
            last = chosen[-1]
            power = arguments[last]
            if count > 1:
                power = product(powers[lowered_once(orders, last)], power, shape, span)
            powers[orders] = power
            factor = derivative(orders) if power.terms else None
            if factor is None:
                continue
            repeats = math.prod(map(math.factorial, orders))
            if repeats > 1:
                factor = factor * (1 / repeats)
            (term,) = power.terms
            parts.append(term.with_data(term.data * lift(factor, len(shape))))
    return Jacobian.of(shape, [merge(parts)] if parts else [])


def _row_by_row(n: SplitJacobian, derivative: Callable[[Orders], MaybeArray], span: Span) -> Jacobian | None:
    """Writes each row of g(u + n) as a polynomial in the rows of n.

    Powers of n would take fewer products, but XLA stores those that several rows read. The result is None if
    the polynomials are too long, or if the rows have such unlike units that a monomial might overflow.
    """
    powers = []
    for power in symmetric_powers(list(n.rows), span):
        powers.append(power)
        if sum(map(len, powers)) > tuning.MAX_UNROLLED_ROWS:
            return None
        if not all(1 / _ORDINARY < abs(coefficient) < _ORDINARY for coefficient in power.values()):
            return None

    @functools.cache
    def monomial(factors: tuple[int, ...]) -> jax.Array:
        last = n.rows[factors[-1]]
        return monomial(factors[:-1]) * last if len(factors) > 1 else last

    rows: dict[int, jax.Array] = {}
    for order, power in enumerate(powers, 1):
        slope = derivative((order,))
        if slope is None:
            continue
        rows_of_power: dict[int, jax.Array] = {}
        for (row, factors), coefficient in power.items():
            _add_to_row(rows_of_power, row, monomial(factors), coefficient)
        slope = jnp.broadcast_to(slope, n.shape)
        for row, polynomial in rows_of_power.items():
            _add_to_row(rows, row, slope * polynomial)
    return SplitJacobian.of_rows(n.shape, rows)


def symmetric_powers(
    present: Sequence[int], span: Span
) -> Iterator[dict[tuple[int, tuple[int, ...]], float]]:
    """Yields n^k / k! for k = 1, 2, ..., where n has only the rows in `present`.

    Each power maps (one of its rows, k rows of n) to the factor that the product of those k has in that row.
    """
    by_left: dict[int, list[tuple[int, int, float]]] = collections.defaultdict(list)
    columns = [column.tolist() for column in span.table]
    for i, j, k, c in zip(*columns):
        if k in present:
            by_left[j].append((i, k, c))
    power: dict[tuple[int, tuple[int, ...]], float] = {(i, (i,)): 1.0 for i in present}
    while power:
        yield power
        last = power
        power = collections.defaultdict(float)
        for (j, rows), factor in last.items():
            for i, k, c in by_left[j]:
                power[i, tuple(sorted((*rows, k)))] += factor * c / (len(rows) + 1)


def _present_rows(jets: Sequence[JetArray]) -> list[int]:
    """Returns the rows that any of the jets stores, in order."""
    rows: set[int] = set()
    for jet in jets:
        for term in jet.jacobian.terms:
            rows.update(int(i) for i in term.index.flat if i >= 0)
    return sorted(rows)


def expanded(
    derivative: Callable[[list[list[jax.Array]]], list[jax.Array]], jets: Sequence[JetArray], span: Span
) -> list[list[Term]]:
    """Returns the rows of each result of a function, given its k-th derivative along k tangents of `jets`."""
    present = _present_rows(jets)
    data = []
    if present:
        for jet in jets:
            index = np.array(present).reshape(-1, *[1] * jet.ndim)
            data.append(jet.jacobian.onto(index, jet.dtype))
    orders = []
    for power in symmetric_powers(present, span):
        # The derivative is taken once along each product of k rows, however many rows of the result need it.
        distinct = dict.fromkeys(rows for _, rows in power)
        products = {rows: n for n, rows in enumerate(distinct)}
        tangents = []
        for slots in np.searchsorted(present, list(products)).T:
            tangents.append([x[slots] for x in data])
        out, picks = np.array([(i, products[rows]) for i, rows in power]).T
        factors = np.array(list(power.values()))
        results = jax.vmap(derivative)(tangents)
        orders.append([_summed_by_row(out, factors, y[picks]) for y in results])
    return [[merge(terms)] for terms in zip(*orders)]
