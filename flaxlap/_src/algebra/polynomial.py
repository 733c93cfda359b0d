"""Polynomials in the partial derivatives, with exact coefficients."""

import collections
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

Monomial = tuple[int, ...]  # It lists the input of each partial, in ascending order.
# Coefficients are exact, so that whether rows depend on each other is never a matter of rounding.
Exact = int | Fraction
Polynomial = Mapping[Monomial, Exact]

# A row is rescaled in steps of this many powers of two, so that rows in ordinary units stay as they are.
_RESCALING_STEP = 32


def simplest(number: Exact) -> Exact:
    """Returns a whole number as an int, whose arithmetic is many times as fast as a fraction's."""
    return number.numerator if number.denominator == 1 else number


def quotient(dividend: Exact, divisor: Exact) -> Exact:
    return simplest(dividend if divisor == 1 else Fraction(dividend, divisor))


def magnitude(number: Exact) -> Exact:
    """Returns the absolute value, whose type a checker cannot infer from `abs`."""
    return -number if number < 0 else number


def digits(number: Exact) -> int:
    """Counts the binary digits that store the number, on which the time of exact arithmetic depends."""
    return number.numerator.bit_length() + number.denominator.bit_length()


def binary_exponent(number: Exact) -> int:
    """Returns log2 |number| to within 1, also beyond the range of floats."""
    return number.numerator.bit_length() - number.denominator.bit_length()


def factorial(monomial: Monomial) -> int:
    """Returns the product of the factorials of the monomial's powers."""
    product = 1
    for i in set(monomial):
        product *= math.factorial(monomial.count(i))
    return product


def formal_derivatives(polynomial: Polynomial) -> Iterable[Polynomial]:
    """Differentiates the polynomial by each partial in it, and leaves out the constant terms."""
    by_input: dict[int, dict[Monomial, Exact]] = collections.defaultdict(dict)
    for monomial, factor in polynomial.items():
        if len(monomial) < 2:
            continue
        for i in set(monomial):
            place = monomial.index(i)
            lowered = monomial[:place] + monomial[place + 1 :]
            power = monomial.count(i)
            by_input[i][lowered] = factor if power == 1 else factor * power
    return by_input.values()


def largest_exponent(polynomials: Iterable[Polynomial]) -> int:
    """Returns the binary exponent of the largest coefficient, or 0 if that is more."""
    largest = 0
    for polynomial in polynomials:
        for factor in polynomial.values():
            largest = max(largest, binary_exponent(factor))
    return largest


def within_range(row: Polynomial, ceiling: int) -> Polynomial:
    """Multiplies a row by the power of two that best keeps it from overflow and underflow.

    The coefficients are centred on 1, so that the smallest survives in float32. But the largest is never
    lifted above 2**ceiling, the size of the user's own coefficients: a tiny term may as well be a negligible
    one, and must not make the others overflow.
    """
    exponents = [binary_exponent(factor) for factor in row.values()]
    largest = max(exponents)
    smallest = min(exponents)
    target = min((largest - smallest) // 2, ceiling)
    shift = _RESCALING_STEP * round((target - largest) / _RESCALING_STEP)
    if not shift:
        return row
    scale = Fraction(2) ** shift
    return {monomial: factor * scale for monomial, factor in row.items()}


def _show_term(monomial: Monomial, factor: Exact, unit: str, digits: int) -> str:
    words = []
    if not monomial or unit or abs(factor) != 1:
        try:
            words.append(f"{abs(float(factor)):.{digits}g}{unit}")
        except OverflowError:
            words.append(f"inf{unit}")
    for i, power in collections.Counter(monomial).items():
        words.append(f"d{i}" if power == 1 else f"d{i}**{power}")
    sign = "-" if factor < 0 else "+"
    return f"{sign} {'*'.join(words)}"


def show(real: Polynomial, imaginary: Polynomial | None = None, most: int = 12, digits: int = 12) -> str:
    """Writes the polynomial as Python code in d0, d1 and so on. The middle of a long sum is left out."""
    terms = [(monomial, factor, "") for monomial, factor in real.items()]
    terms += [(monomial, factor, "j") for monomial, factor in (imaginary or {}).items()]
    if not terms:
        return "0"
    terms.sort(key=lambda term: (-len(term[0]), term[0]))
    if len(terms) <= most:
        words = [_show_term(*term, digits) for term in terms]
    else:
        words = [_show_term(*term, digits) for term in terms[: most - 1]]
        words += ["+ ...", _show_term(*terms[-1], digits)]
    text = " ".join(words)
    return text[2:] if text[0] == "+" else "-" + text[2:]
