"""The fewest derivatives that some operators need: the span of all their formal derivatives.

That span is what the product rule asks for, so it is closed, and nothing smaller is. Each of its basis
operators, apart from the identity, is one row. A Jacobian holds those rows in place of first derivatives.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flaxlap._src.algebra import basis, polynomial
from flaxlap._src.algebra.polynomial import Monomial, Polynomial, factorial


class Table(NamedTuple):
    """The product rule, as a list of summands.

    Summand n adds factor[n] * a[left[n]] * b[right[n]] to row out[n] of the product of the jets a and b. The
    summands in which one of the two gives its value are not listed.
    """

    out: np.ndarray
    left: np.ndarray
    right: np.ndarray
    factor: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """A basis of operators, and the table of the product rule for them."""

    size: int
    # Each row has a pivot, a monomial that no other row holds. This maps it to the number of the row.
    pivots: dict[Monomial, int]
    rows: Sequence[Polynomial]

    @staticmethod
    def of(polynomials: Sequence[Polynomial]) -> "Span":
        """Returns the span that the polynomials need, with its rows sorted by their order."""
        found = basis.find(polynomials)
        ceiling = polynomial.largest_exponent(polynomials)
        pivots = sorted(found, key=lambda monomial: (len(monomial), monomial))
        rows = [polynomial.within_range(found[pivot], ceiling) for pivot in pivots]
        row_of_pivot = {pivot: i for i, pivot in enumerate(pivots)}
        return Span(len(rows), row_of_pivot, rows)

    @property
    def order(self) -> int:
        return max(map(len, self.pivots), default=0)

    def _pairs_of_pivots(self) -> Iterator[tuple[Monomial, Monomial]]:
        """Yields the pairs whose product may be a term of some row."""
        # For each input, these are the inputs that share a term with it.
        partners: dict[int, set[int]] = collections.defaultdict(set)
        for row in self.rows:
            for monomial in row:
                for i in monomial:
                    partners[i].update(monomial)
        by_first_input = collections.defaultdict(list)
        for pivot in self.pivots:
            by_first_input[pivot[0]].append(pivot)
        order = self.order
        for left in self.pivots:
            for partner in partners[left[0]]:
                for right in by_first_input[partner]:
                    if len(left) + len(right) > order:
                        break  # The pivots are sorted by their order, so all later ones are too long.
                    yield left, right

    @functools.cached_property
    def table(self) -> Table:
        """Leibniz's rule for each row. A pair of rows has the factor that their two pivots have in it."""
        holders = collections.defaultdict(list)
        for i, row in enumerate(self.rows):
            for monomial in row:
                holders[monomial].append(i)
        entries = []
        for left, right in self._pairs_of_pivots():
            monomial = tuple(sorted(left + right))
            for i in holders.get(monomial, ()):
                j = self.pivots[left]
                k = self.pivots[right]
                binomial = factorial(monomial) // (factorial(left) * factorial(right))
                scale = self.rows[j][left] * self.rows[k][right]
                entries.append((i, j, k, float(binomial * self.rows[i][monomial] / scale)))
        columns = np.array(sorted(entries), float).reshape(-1, 4).T
        out_rows, left_rows, right_rows, factors = columns
        return Table(out_rows.astype(int), left_rows.astype(int), right_rows.astype(int), factors)
