"""Arrays whose elements are sums of a field's derivatives, as sparse tables of terms.

A term is a number, times one derivative of one component of the field, times some traced factors. Every
linear operation on such arrays is a list of links, each of which adds a multiple of an old element to a new
one.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from flaxlap._src.residuals.elements import NO_SYMBOL, Elements

# A term that holds no derivative has this in place of a component.
NO_COMPONENT = -1


class TooManyTerms(Exception):
    """An operation would take more terms than it was allowed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """One sample of an array, flattened. The attributes but `size` have an entry for each term."""

    size: int
    element: np.ndarray  # The element that the term belongs to, in ascending order.
    number: np.ndarray
    component: np.ndarray
    monomial: np.ndarray  # The inputs by which the component is differentiated, as `Pass` encodes them.
    factors: np.ndarray  # A row of symbols, in the order in which they were applied, padded at its end.

    @staticmethod
    def of_plain(plain: Elements) -> "Sums":
        element = np.flatnonzero(plain.numbers)
        symbols = plain.symbols.ravel()[element]
        factors = np.empty((len(element), 0), int) if plain.is_known else symbols[:, None]
        component = np.full(len(element), NO_COMPONENT)
        monomial = np.zeros(len(element), int)
        return Sums(plain.numbers.size, element, plain.numbers.ravel()[element], component, monomial, factors)

    def __len__(self) -> int:
        return len(self.element)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The number of terms of each element."""
        return np.bincount(self.element, minlength=self.size)

    def only(self, terms: np.ndarray) -> "Sums":
        """Keeps the terms that a mask or a list of positions chooses."""
        columns = [self.element, self.number, self.component, self.monomial, self.factors]
        return Sums(self.size, *(column[terms] for column in columns))

    def with_numbers(self, number: np.ndarray) -> "Sums":
        return dataclasses.replace(self, number=number).only(number != 0)

    def linked(
        self, old: np.ndarray, new: np.ndarray, size: int, most_terms: int, weights: Elements | None = None
    ) -> "Sums":
        """Returns the array in which element new[i] sums weights[i] times this array's element old[i]."""
        old, new = old.ravel(), new.ravel()
        counts = self.counts[old]
        if weights is not None:
            counts = np.where(weights.numbers.ravel() == 0, 0, counts)
        if counts.sum() > most_terms:
            raise TooManyTerms

        # Each link copies all terms of its old element.
        link = np.repeat(np.arange(len(old)), counts)
        place_in_link = np.arange(len(link)) - (np.cumsum(counts) - counts)[link]
        first_terms = np.cumsum(self.counts) - self.counts
        copied = self.only(first_terms[old][link] + place_in_link)
        copied = dataclasses.replace(copied, size=size, element=new[link])
        if weights is not None:
            copied = copied._times(weights.numbers.ravel()[link], weights.symbols.ravel()[link])

        has_several_links = np.bincount(new[counts > 0], minlength=1).max() > 1
        if has_several_links:
            return copied._collected()
        return copied.only(np.argsort(copied.element, kind="stable"))

    def _times(self, numbers: np.ndarray, symbols: np.ndarray) -> "Sums":
        factors = self.factors
        if (symbols != NO_SYMBOL).any():
            first_free = (factors != NO_SYMBOL).sum(axis=1)
            factors = _padded(factors, max(factors.shape[1], first_free.max() + 1))
            factors[np.arange(len(self)), first_free] = symbols
        with np.errstate(all="ignore"):
            return dataclasses.replace(self, number=self.number * numbers, factors=factors)

    def _collected(self) -> "Sums":
        """Sorts the terms by their element, and adds up those that differ only in their number."""
        columns = np.column_stack([self.element, self.factors, self.component, self.monomial])
        order, starts = runs(columns)
        totals = np.add.reduceat(self.number[order], starts)
        return self.only(order[starts]).with_numbers(totals)


def runs(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts the rows of a table. Returns their order, and the places in it where a different row starts."""
    order = np.lexsort(columns.T[::-1])
    in_order = columns[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (in_order[1:] != in_order[:-1]).any(axis=1)
    return order, np.flatnonzero(is_new)


def _padded(factors: np.ndarray, width: int) -> np.ndarray:
    return np.pad(factors, [(0, 0), (0, width - factors.shape[1])], constant_values=NO_SYMBOL)


def concatenate(parts: Sequence[Sums]) -> Sums:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.size for part in parts)])
    width = max(part.factors.shape[1] for part in parts)
    return Sums(
        size=int(starts[-1]),
        element=np.concatenate([part.element + start for part, start in zip(parts, starts)]),
        number=np.concatenate([part.number for part in parts]),
        component=np.concatenate([part.component for part in parts]),
        monomial=np.concatenate([part.monomial for part in parts]),
        factors=np.concatenate([_padded(part.factors, width) for part in parts]),
    )
