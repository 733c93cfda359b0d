"""Finds the differential operators in the sums that a residual reads.

The terms of one element that share their traced factors and their component are one operator, applied to that
component. Operators that are multiples of each other count as one.
"""

import dataclasses
from collections.abc import Hashable
from fractions import Fraction

import numpy as np

from flaxlap._src import errors, tuning
from flaxlap._src.algebra.operator import Operator
from flaxlap._src.algebra.polynomial import simplest
from flaxlap._src.ir.graph import Value
from flaxlap._src.residuals import sums
from flaxlap._src.residuals.following import Reads
from flaxlap._src.residuals.passes import Pass
from flaxlap._src.residuals.sums import NO_COMPONENT, Sums
from flaxlap._src.transform.derivatives import Request

# Ratios of coefficients that agree to this many bits differ only by the rounding of that division.
_COMPARED_BITS = 50


@dataclasses.dataclass(frozen=True)
class Reading:
    """The operators that a pass applies, and the arrays that the residual reads in terms of them."""

    reads: Reads
    operators: list[Operator]
    request: Request
    # In these sums, a term's monomial is the number of an operator.
    applied: dict[Value, Sums]

    @property
    def rows(self) -> int:
        return self.request.rows


class _Collector:
    def __init__(self, calls: Pass) -> None:
        self.operators: list[Operator] = []
        self._calls = calls
        self._numbers: dict[Hashable, int] = {}

    def _number_of(self, monomials: np.ndarray, ratios: np.ndarray) -> int:
        """Returns the number of the operator with these terms, which is new unless it was seen before."""
        mantissas, exponents = np.frexp(ratios)
        key = monomials.tobytes(), np.round(mantissas * 2**_COMPARED_BITS).tobytes(), exponents.tobytes()
        if key not in self._numbers:
            terms = {}
            for monomial, ratio in zip(monomials.tolist(), ratios.tolist()):
                terms[self._calls.decoded(monomial), False] = simplest(Fraction(ratio))
            self._numbers[key] = len(self.operators)
            self.operators.append(Operator(self._calls.input_count, terms))
        return self._numbers[key]

    def applied(self, terms: Sums) -> Sums:
        """Turns each run of terms with real numbers that makes one operator into a single term."""
        terms = terms.only(np.argsort(terms.monomial, kind="stable"))
        order, starts = sums.runs(np.column_stack([terms.element, terms.factors, terms.component]))
        if len(starts) > tuning.MAX_OPERATORS_READ:
            raise sums.TooManyTerms
        terms = terms.only(order)
        scales = np.empty(len(starts))
        operators = np.empty(len(starts), int)
        for run, (start, stop) in enumerate(zip(starts, [*starts[1:], len(terms)])):
            numbers = terms.number[start:stop]
            scales[run] = numbers[np.argmax(np.abs(numbers))]
            operators[run] = self._number_of(terms.monomial[start:stop], numbers / scales[run])
        return dataclasses.replace(terms.only(starts), number=scales, monomial=operators)


def _in_terms_of_operators(array: Sums, collector: _Collector) -> Sums:
    derivatives = array.only(array.component != NO_COMPONENT)
    parts = [array.only(array.component == NO_COMPONENT)]
    parts.append(collector.applied(derivatives.with_numbers(derivatives.number.real)))
    if np.iscomplexobj(derivatives.number):
        imaginary = collector.applied(derivatives.with_numbers(derivatives.number.imag))
        parts.append(imaginary.with_numbers(1j * imaginary.number))
    joined = sums.concatenate(parts)
    added = dataclasses.replace(joined, size=array.size, element=joined.element % max(array.size, 1))
    return added.only(np.argsort(added.element, kind="stable"))


def find(reads: Reads, calls: Pass) -> Reading | None:
    """Returns the operators that give all that is read, or None if they are more than one pass can carry."""
    collector = _Collector(calls)
    try:
        applied = {x: _in_terms_of_operators(linear.sums, collector) for x, linear in reads.arrays.items()}
        request = Request((1, np.array(collector.operators, object)))
    except (sums.TooManyTerms, errors.ArgumentValueError):
        return None
    return Reading(reads, collector.operators, request, applied)
