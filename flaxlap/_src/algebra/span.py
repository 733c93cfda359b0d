"""The fewest derivatives that some operators need: the span of all their formal derivatives.

That span is what the product rule asks for, so it is closed, and nothing smaller is. Each of its basis
operators, apart from the identity, is one row. A Jacobian holds those rows in place of first derivatives.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.operator import Monomial, Polynomial
from flaxlap._src.algebra.support import Index

MAX_ROWS = 2000
_COUNTED_ROWS = 5 * MAX_ROWS  # a refusal counts this far


class Table(NamedTuple):
    """Row out[n] of a product gets factor[n] a[left[n]] b[right[n]], beside the terms with a value."""

    out: np.ndarray
    left: np.ndarray
    right: np.ndarray
    factor: np.ndarray


def _formal_derivatives(polynomial: Polynomial) -> Iterable[Polynomial]:
    """Without their constant terms."""
    found: dict[int, dict[Monomial, Fraction]] = collections.defaultdict(dict)
    for monomial, factor in polynomial.items():
        for i in {*monomial} if len(monomial) > 1 else ():
            at = monomial.index(i)
            found[i][monomial[:at] + monomial[at + 1 :]] = factor * monomial.count(i)
    return found.values()


def _subtract(row: dict[Monomial, Fraction], factor: Fraction, other: Polynomial) -> None:
    for monomial, entry in other.items():
        if rest := row.get(monomial, 0) - factor * entry:
            row[monomial] = rest
        else:
            del row[monomial]


def _reduced_echelon_form(polynomials: Sequence[Polynomial]) -> dict[Monomial, dict[Monomial, Fraction]]:
    """A basis of the span, by pivot: each row has 1 at its own pivot, and 0 at the others'."""
    rows: dict[Monomial, dict[Monomial, Fraction]] = {}
    holders: dict[Monomial, set[Monomial]] = collections.defaultdict(set)  # the rows that may have each term
    waiting = collections.deque(polynomials)
    while waiting and len(rows) < _COUNTED_ROWS:
        given = waiting.popleft()
        row = {monomial: factor for monomial, factor in given.items() if monomial}
        for pivot in row.keys() & rows.keys():
            _subtract(row, row[pivot], rows[pivot])
        if not row:
            continue
        # The largest coefficient of the highest order, so that no row magnifies rounding errors.
        pivot = min(row, key=lambda monomial: (-len(monomial), -abs(row[monomial]), monomial))
        row = {monomial: factor / row[pivot] for monomial, factor in row.items()}
        changed = {other for other in holders.pop(pivot, ()) if pivot in rows[other]}
        for other in changed:
            _subtract(rows[other], rows[other][pivot], row)
        for monomial in row:
            holders[monomial] |= {pivot, *changed}
        rows[pivot] = row
        waiting += _formal_derivatives(given)
    return rows


def _splits(monomial: Monomial) -> Iterator[tuple[Monomial, Monomial, int]]:
    """The terms of Leibniz's rule."""
    counts = collections.Counter(monomial)
    for taken in itertools.product(*(range(n + 1) for n in counts.values())):
        left = collections.Counter(dict(zip(counts, taken)))
        yield (
            (*left.elements(),),
            (*(counts - left).elements(),),
            math.prod(map(math.comb, counts.values(), taken)),
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Span(Metric):
    """Takes the place of the metric. A rule that is only right to second order fails on asking it for W."""

    size: int
    pivots: dict[Monomial, int]
    rows: Sequence[Polynomial]

    @staticmethod
    def of(polynomials: Sequence[Polynomial]) -> "Span":
        rows = _reduced_echelon_form(polynomials)
        if len(rows) >= MAX_ROWS:
            count = f"{'more than ' * (len(rows) == _COUNTED_ROWS)}{len(rows) + 1}"
            raise errors.ArgumentValueError(
                f"The operators at {errors.source_line()} need {count} rows of derivatives, and the limit is "
                f"{MAX_ROWS}. Ask for fewer at once, or estimate them along random directions."
            )
        pivots = sorted(rows, key=lambda monomial: (len(monomial), monomial))
        return Span(
            len(rows), {pivot: i for i, pivot in enumerate(pivots)}, [rows[pivot] for pivot in pivots]
        )

    @property
    def order(self) -> int:
        return max(map(len, self.pivots), default=0)

    @functools.cached_property
    def table(self) -> Table:
        entries = [
            (i, self.pivots[left], self.pivots[right], float(factor * count))
            for i, row in enumerate(self.rows)
            for monomial, factor in row.items()
            for left, right, count in _splits(monomial)
            if left in self.pivots and right in self.pivots
        ]
        *rows, factors = np.array(entries, float).reshape(-1, 4).T
        return Table(rows[0].astype(int), rows[1].astype(int), rows[2].astype(int), factors)

    def _refuse(self, *_: object) -> NoReturn:
        raise errors.UnsupportedError(
            "A second-order rule was asked for other derivatives. Please report this."
        )

    lower = entries = _refuse  # type: ignore[assignment]

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> None:
        return None
