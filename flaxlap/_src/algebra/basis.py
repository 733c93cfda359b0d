"""Finds a basis of some polynomials and all their formal derivatives, by exact Gauss-Jordan elimination."""

import collections
import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence

from flaxlap._src import errors
from flaxlap._src.algebra.polynomial import (
    Exact,
    Monomial,
    Polynomial,
    digits,
    factorial,
    formal_derivatives,
    magnitude,
    quotient,
    simplest,
)

MAX_ROWS = 2000  # The value's row counts as one of them.

# Each row is filed under its pivot, a monomial that has coefficient 1 there and occurs in no other row.
Basis = Mapping[Monomial, Polynomial]

# The elimination may take a fixed number of steps, about a second's worth, and some more for each term that
# it is given. A step is one operation on a coefficient, and counts as several if the numbers are long.
_FIXED_STEPS = 300_000
_STEPS_PER_TERM = 12
_DIGITS_PER_STEP = 256

# A sum of rows counts as cancelling if a coefficient is this many times smaller than its summands.
_MOST_CANCELLATION = 32


class _GaveUp(Exception):
    """The elimination reached its limit of rows or of steps."""


class _Elimination:
    """Keeps a basis in reduced echelon form, while polynomials are added to its span."""

    def __init__(self, most_rows: int, polynomials: Sequence[Polynomial]) -> None:
        self.rows: dict[Monomial, dict[Monomial, Exact]] = {}
        self.most_rows = most_rows
        self._steps_left = _FIXED_STEPS + _STEPS_PER_TERM * sum(map(len, polynomials))
        # This maps each monomial to the pivots of the rows that may hold it.
        self._holders: dict[Monomial, set[Monomial]] = collections.defaultdict(set)

    def _spend(self, terms: int, factor: Exact = 1) -> None:
        """Counts the steps of multiplying so many terms by `factor`, and gives up when none are left."""
        self._steps_left -= terms * (1 + digits(factor) // _DIGITS_PER_STEP)
        if self._steps_left < 0:
            raise _GaveUp

    def _eliminate(self, row: dict[Monomial, Exact], pivot: Monomial) -> None:
        """Subtracts the multiple of the pivot's row that removes the pivot from `row`."""
        factor = row[pivot]
        other = self.rows[pivot]
        self._spend(len(other), factor)
        for monomial, entry in other.items():
            rest = row.get(monomial, 0) - factor * entry
            if rest:
                row[monomial] = simplest(rest)
            else:
                del row[monomial]

    def _add(self, polynomial: Polynomial) -> bool:
        """Adds one polynomial without its derivatives, and says whether the span grew."""
        self._spend(len(polynomial))
        row = {monomial: factor for monomial, factor in polynomial.items() if monomial}
        for pivot in sorted(row.keys() & self.rows.keys()):
            self._eliminate(row, pivot)
        if not row:
            return False

        # The pivot is the largest term of the highest order, so that the rows seldom cancel each other.
        order = max(map(len, row))
        candidates = [monomial for monomial in row if len(monomial) == order]
        pivot = max(sorted(candidates), key=lambda monomial: magnitude(row[monomial]) * factorial(monomial))
        self._spend(len(row), row[pivot])
        self.rows[pivot] = {monomial: quotient(factor, row[pivot]) for monomial, factor in row.items()}

        changed = [other for other in self._holders.pop(pivot, ()) if pivot in self.rows[other]]
        for other in changed:
            self._eliminate(self.rows[other], pivot)
        for monomial in row:
            self._holders[monomial].update(changed, [pivot])
        if len(self.rows) >= self.most_rows:
            raise _GaveUp
        return True

    def add_with_derivatives(self, polynomials: Iterable[Polynomial]) -> None:
        """Takes the shortest polynomials first: they are cheap, and they keep the other rows short."""
        arrival = itertools.count()
        waiting = [(len(polynomial), next(arrival), polynomial) for polynomial in polynomials]
        heapq.heapify(waiting)
        while waiting:
            _, _, polynomial = heapq.heappop(waiting)
            if self._add(polynomial):
                for derivative in formal_derivatives(polynomial):
                    heapq.heappush(waiting, (len(derivative), next(arrival), derivative))

    def _cancelling_part(self, polynomial: Polynomial, shared: Basis) -> Polynomial:
        """Writes the polynomial as a sum of rows, and returns the terms of one row that cancel in it."""
        pivots = sorted(polynomial.keys() & shared.keys())
        if len(pivots) < 2:
            return {}
        sizes: dict[Monomial, Exact] = collections.defaultdict(int)
        for pivot in pivots:
            self._spend(len(shared[pivot]), polynomial[pivot])
            for monomial, entry in shared[pivot].items():
                sizes[monomial] += magnitude(polynomial[pivot] * entry)
        for pivot in pivots:
            part = {}
            for monomial, entry in shared[pivot].items():
                if sizes[monomial] > _MOST_CANCELLATION * magnitude(polynomial.get(monomial, 0)):
                    part[monomial] = entry
            if part:
                return part
        return {}

    def cancelling_parts(self, polynomials: Sequence[Polynomial]) -> list[Polynomial]:
        """Finds what cancels when the results, or the product rule's factors, are put together from rows."""
        counts: collections.Counter[Monomial] = collections.Counter()
        for row in self.rows.values():
            counts.update(row.keys())
        # Only a term that several rows hold can cancel.
        shared = {}
        for pivot, row in self.rows.items():
            terms = {monomial: entry for monomial, entry in row.items() if counts[monomial] > 1}
            if terms:
                shared[pivot] = terms
        if not shared:
            return []
        sums = list(polynomials)
        for row in self.rows.values():
            self._spend(len(row))
            sums += formal_derivatives(row)
        parts = [self._cancelling_part(polynomial, shared) for polynomial in sums]
        return [part for part in parts if part]


def _without_cancellation(elimination: _Elimination, polynomials: Sequence[Polynomial]) -> Basis:
    """Splits rows until no result is a small difference of large rows.

    The fewest rows for x + y and y + z are x - z and y + z, whose sum gives x + y. But the derivative by z
    may be of any size, depending on the unit of z, and would then drown the other two. So z gets a row of
    its own. Dense operators of high order always cancel here and there, and splitting them has no end: they
    keep their fewest rows.
    """
    fewest = {pivot: dict(row) for pivot, row in elimination.rows.items()}
    elimination.most_rows = min(MAX_ROWS, 2 * len(fewest) + 8)
    try:
        parts = elimination.cancelling_parts(polynomials)
        while parts:
            elimination.add_with_derivatives(parts)
            parts = elimination.cancelling_parts(polynomials)
    except _GaveUp:
        return fewest
    return elimination.rows


def _lower_monomials(polynomials: Sequence[Polynomial]) -> list[Polynomial]:
    """Lists each monomial of the first formal derivatives as a polynomial of its own."""
    monomials: set[Monomial] = set()
    for polynomial in polynomials:
        for derivative in formal_derivatives(polynomial):
            monomials.update(derivative)
    return [{monomial: 1} for monomial in sorted(monomials)]


def _too_many_rows(count: str) -> errors.ArgumentValueError:
    return errors.ArgumentValueError(
        f"The operators at {errors.source_line()} need {count} rows of derivatives, and the limit is "
        f"{MAX_ROWS}. Ask for fewer at once, or estimate them along random directions."
    )


def _eliminated(polynomials: Sequence[Polynomial], most_rows: int) -> _Elimination:
    """Runs the elimination to its end, or refuses the polynomials."""
    elimination = _Elimination(most_rows, polynomials)
    try:
        elimination.add_with_derivatives(polynomials)
        return elimination
    except _GaveUp:
        if len(elimination.rows) >= MAX_ROWS:
            raise _too_many_rows(f"more than {len(elimination.rows)}") from None
    # The fractions of a dense operator grow without bound. A row for each lower monomial avoids them.
    elimination = _Elimination(MAX_ROWS, polynomials)
    try:
        elimination.add_with_derivatives([*_lower_monomials(polynomials), *polynomials])
        return elimination
    except _GaveUp:
        raise errors.ArgumentValueError(
            f"The operators at {errors.source_line()} have so many terms that no basis within the limit of "
            f"{MAX_ROWS} rows was found. Ask for fewer at once, or estimate them along random directions."
        ) from None


def check_rows(polynomials: Sequence[Polynomial]) -> None:
    """Refuses polynomials that need too many rows."""
    _eliminated(polynomials, MAX_ROWS)


def find(polynomials: Sequence[Polynomial]) -> Basis:
    """Returns the rows that the polynomials need, apart from the value's, or refuses them."""
    # The count goes on well past the limit, so that a refusal can say how far off the request is.
    elimination = _eliminated(polynomials, 5 * MAX_ROWS)
    if len(elimination.rows) >= MAX_ROWS:
        raise _too_many_rows(str(len(elimination.rows) + 1))
    return _without_cancellation(elimination, polynomials)
