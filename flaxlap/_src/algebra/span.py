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
    """Row out[n] of a product gets factor[n] a[left[n]] b[right[n]], beside the terms with a value."""

    out: np.ndarray
    left: np.ndarray
    right: np.ndarray
    factor: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """A basis of operators, and the table of the product rule for them."""

    size: int
    pivots: dict[Monomial, int]  # for each row, a monomial that no other row holds, and the row's number
    rows: Sequence[Polynomial]

    @staticmethod
    def of(polynomials: Sequence[Polynomial]) -> "Span":
        found = basis.find(polynomials)
        ceiling = polynomial.largest_exponent(polynomials)
        pivots = sorted(found, key=lambda monomial: (len(monomial), monomial))
        rows = [polynomial.within_range(found[pivot], ceiling) for pivot in pivots]
        return Span(len(rows), {pivot: i for i, pivot in enumerate(pivots)}, rows)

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
                        break  # the pivots are sorted by their order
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
                j, k = self.pivots[left], self.pivots[right]
                binomial = factorial(monomial) // (factorial(left) * factorial(right))
                scale = self.rows[j][left] * self.rows[k][right]
                entries.append((i, j, k, float(binomial * self.rows[i][monomial] / scale)))
        *rows, factors = np.array(sorted(entries), float).reshape(-1, 4).T
        return Table(rows[0].astype(int), rows[1].astype(int), rows[2].astype(int), factors)
