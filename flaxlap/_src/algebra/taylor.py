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
from flaxlap._src.algebra.term import Term

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]
Orders = tuple[int, ...]  # How often a function is differentiated by each of its arguments.


def lowered_once(orders: Orders, argument: int) -> Orders:
    return tuple(order - (i == argument) for i, order in enumerate(orders))


def rows_of(jacobian: Jacobian) -> Term | None:
    return jacobian.single(range(len(jacobian.shape))) if jacobian.terms else None


def _as_term(rows: Iterable[int], data: jax.Array) -> Term:
    return Term(data, np.array([*rows]).reshape(-1, *[1] * (data.ndim - 1)))


def _slots(term: Term, span: Span) -> np.ndarray:
    """For each row of the span, the slot of `term` that holds it, or -1."""
    slots = np.full(span.size + 1, -1)
    slots[term.index.ravel()] = np.arange(term.width)
    return slots[:-1]


def _summed_by_row(rows: np.ndarray, factors: np.ndarray, parts: jax.Array) -> Term:
    found, places = np.unique(rows, return_inverse=True)
    weighted = parts * factors.astype(parts.dtype).reshape(-1, *[1] * (parts.ndim - 1))
    return _as_term(found, jax.ops.segment_sum(weighted, places, len(found)))


def product(a: Term | None, b: Term | None, span: Span, times: Bilinear = jnp.multiply) -> Term | None:
    """The rows of times(a, b), where neither has a value row. Rows that are known to be zero are left out."""
    if a is None or b is None:
        return None
    out, left, right, factor = span.table
    if a is b and times is jnp.multiply:
        factor = factor * (np.sign(right - left) + 1)
    left, right = _slots(a, span)[left], _slots(b, span)[right]
    live = (left >= 0) & (right >= 0) & (factor != 0)
    out, left, right, factor = out[live], left[live], right[live], factor[live]
    if not live.any():
        return None
    if len(out) > tuning.MAX_UNROLLED_ROWS:
        return _summed_by_row(out, factor, jax.vmap(times)(a.data[left], b.data[right]))
    row = functools.cache(lambda side, slot: lax.index_in_dim((a, b)[side].data, slot, keepdims=False))
    pair = functools.cache(lambda j, k: times(row(0, j), row(1, k)))
    sums = collections.defaultdict(list)
    for i, j, k, c in zip(out.tolist(), left.tolist(), right.tolist(), factor.tolist()):
        sums[i].append(pair(j, k) if c == 1 else c * pair(j, k))
    return _as_term(sums, jnp.stack([functools.reduce(jnp.add, parts) for parts in sums.values()]))


def composed(
    rows: Sequence[Term | None], derivative: Callable[[Orders], MaybeArray], span: Span
) -> list[Term]:
    """The rows of g(u + n) for an elementwise g, by Taylor's series in the `rows` n of each argument.

    With one argument that is the sum of g^(k)(u) n^k / k!. `derivative` gives None for one that is zero.
    """
    powers: dict[Orders, Term | None] = {}
    parts = []
    for count in range(1, span.order + 1):
        for chosen in itertools.combinations_with_replacement(range(len(rows)), count):
            orders = tuple(chosen.count(i) for i in range(len(rows)))
            last = chosen[-1]
            power = (
                rows[last] if count == 1 else product(powers[lowered_once(orders, last)], rows[last], span)
            )
            powers[orders] = power
            factor = derivative(orders) if power else None
            if power is None or factor is None:
                continue
            repeats = math.prod(map(math.factorial, orders))
            if repeats > 1:
                factor = factor * (1 / repeats)
            parts.append(power.with_data(power.data * lift(factor, power.data.ndim - 1)))
    return [merge(parts)] if parts else []


def symmetric_powers(
    present: Sequence[int], span: Span
) -> Iterator[dict[tuple[int, tuple[int, ...]], float]]:
    """For k = 1, 2, ...: the factor of each product of k rows of n, in each row of n^k / k!."""
    by_left: dict[int, list[tuple[int, int, float]]] = collections.defaultdict(list)
    for i, j, k, c in zip(*(column.tolist() for column in span.table)):
        by_left[j] += [(i, k, c)] * (k in present)
    power: dict[tuple[int, tuple[int, ...]], float] = {(i, (i,)): 1.0 for i in present}
    while power:
        yield power
        last, power = power, collections.defaultdict(float)
        for (j, rows), factor in last.items():
            for i, k, c in by_left[j]:
                power[i, tuple(sorted((*rows, k)))] += factor * c / (len(rows) + 1)


def expanded(
    derivative: Callable[[list[list[jax.Array]]], list[jax.Array]], jets: Sequence[JetArray], span: Span
) -> list[list[Term]]:
    """The rows of each result of any function, given its k-th derivative along k tangents of the `jets`."""
    present = sorted(
        {int(i) for jet in jets for term in jet.jacobian.terms for i in term.index.flat if i >= 0}
    )
    data = [
        jet.jacobian.onto(np.array(present).reshape(-1, *[1] * jet.ndim), jet.dtype)
        for jet in jets
        if present
    ]
    orders = []
    for power in symmetric_powers(present, span):
        products = {rows: n for n, rows in enumerate(dict.fromkeys(rows for _, rows in power))}
        tangents = [[x[slots] for x in data] for slots in np.searchsorted(present, [*products]).T]
        out, picks = np.array([(i, products[rows]) for i, rows in power]).T
        factors = np.array([*power.values()])
        orders.append([_summed_by_row(out, factors, y[picks]) for y in jax.vmap(derivative)(tangents)])
    return [[merge(terms)] for terms in zip(*orders)]
