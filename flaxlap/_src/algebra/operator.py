"""Linear differential operators with constant coefficients: polynomials in the partial derivatives."""

import cmath
import collections
import functools
import itertools
from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from flaxlap._src import errors

MAX_ORDER = 16

Monomial = tuple[int, ...]  # the input of each partial, in ascending order
# Exact, so that whether rows depend on each other is never a matter of rounding.
Polynomial = Mapping[Monomial, Fraction]
Number = int | float | complex | np.number | np.ndarray
_Terms = Mapping[tuple[Monomial, bool], Fraction]  # the flag marks an imaginary part


def _collected(terms: Iterable[tuple[tuple[Monomial, bool], Fraction]]) -> _Terms:
    total: dict[tuple[Monomial, bool], Fraction] = {}
    for key, factor in terms:
        total[key] = total[key] + factor if key in total else factor
    return {key: factor for key, factor in total.items() if factor}


def _number(x: object, role: str) -> int | float | complex:
    x = x.item() if isinstance(x, (np.generic, np.ndarray)) and not x.ndim else x
    if not isinstance(x, (int, float, complex)):
        raise errors.ArgumentTypeError(
            f"An operator got a {type(x).__name__} as {role} at {errors.source_line()}. Give a Python or "
            "NumPy number, and multiply the results of `derivatives` by coefficients that vary."
        )
    if not cmath.isfinite(x):
        raise errors.ArgumentValueError(
            f"An operator got {x} as {role} at {errors.source_line()}. Give a finite number."
        )
    return x


def _check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise errors.ArgumentValueError(
            f"The operator at {errors.source_line()} has order {order}, and the limit is {MAX_ORDER}. "
            "Write the equation as a system of lower order, or nest `derivatives`."
        )


class Operator:
    """A polynomial in the results of `flaxlap.partials`. It has `+`, `-`, `*`, `/` by a number, and `**`."""

    __array_ufunc__ = None  # NumPy's numbers then leave the arithmetic to this class

    def __init__(self, inputs: int | None, own: _Terms, *summands: "Operator") -> None:
        self.inputs = inputs  # None for a mere number
        # A sum is collected on first use, or `sum` would take quadratic time.
        self._own, self._summands = own, summands

    @staticmethod
    def of(x: object) -> "Operator":
        if isinstance(x, Operator):
            return x
        number = _number(x, "a coefficient")
        return Operator(
            None, _collected([(((), False), Fraction(number.real)), (((), True), Fraction(number.imag))])
        )

    @functools.cached_property
    def _terms(self) -> _Terms:
        parts, waiting = [], [self]
        while waiting:
            part = waiting.pop()
            parts.append(part._own.items())
            waiting += reversed(part._summands)
        return _collected(itertools.chain(*parts))

    @property
    def order(self) -> int:
        return max((len(monomial) for monomial, _ in self._terms), default=0)

    def part(self, imaginary: bool) -> Polynomial:
        return {monomial: factor for (monomial, flag), factor in self._terms.items() if flag == imaginary}

    def _inputs_with(self, other: "Operator") -> int | None:
        if None not in (self.inputs, other.inputs) and self.inputs != other.inputs:
            raise errors.ArgumentValueError(
                f"Operators on {self.inputs} and on {other.inputs} inputs meet at {errors.source_line()}. "
                "Take all partials from one call of `flaxlap.partials`."
            )
        return other.inputs if self.inputs is None else self.inputs

    def __add__(self, other: "Operator | Number") -> "Operator":
        other = Operator.of(other)
        # One side is collected now, or repeated doubling would take exponential time.
        later, now = (self, other) if self._summands else (other, self)
        return Operator(self._inputs_with(other), now._terms, later)

    def __mul__(self, other: "Operator | Number") -> "Operator":
        other = Operator.of(other)
        _check_order(self.order + other.order)
        pairs = itertools.product(self._terms.items(), other._terms.items())
        products = (
            ((tuple(sorted(m + n)), i != j), -a * b if i and j else a * b)
            for ((m, i), a), ((n, j), b) in pairs
        )
        return Operator(self._inputs_with(other), _collected(products))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Operator":
        return self * -1

    def __pos__(self) -> "Operator":
        return self

    def __sub__(self, other: "Operator | Number") -> "Operator":
        return self + -Operator.of(other)

    def __rsub__(self, other: Number) -> "Operator":
        return -self + other

    def __truediv__(self, other: Number) -> "Operator":
        if not (divisor := _number(other, "a divisor")):
            raise errors.ArgumentValueError(
                f"An operator is divided by 0 at {errors.source_line()}. Divide by another number."
            )
        square = Fraction(divisor.real) ** 2 + Fraction(divisor.imag) ** 2
        return self * divisor.conjugate() * Operator(None, {((), False): 1 / square})

    def __pow__(self, exponent: Number) -> "Operator":
        power = _number(exponent, "a power")
        if power.imag or power.real < 0 or power.real % 1:
            raise errors.ArgumentValueError(
                f"An operator is raised to the power {power} at {errors.source_line()}, which is no "
                "differential operator. Give a whole power of 0 or more."
            )
        count = int(power.real)
        _check_order(count * max(1, self.order))
        return (
            functools.reduce(Operator.__mul__, [self] * count)
            if count
            else Operator(self.inputs, {((), False): Fraction(1)})
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and (self.inputs, self._terms) == (other.inputs, other._terms)

    def __hash__(self) -> int:
        return hash((self.inputs, frozenset(self._terms.items())))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Operator, (self.inputs, self._terms)

    def __repr__(self) -> str:
        return show(self.part(False), self.part(True))


def show(real: Polynomial, imaginary: Polynomial | None = None, most: int = 12) -> str:
    """As Python code in d0, d1 and so on. The middle of a long sum is left out."""
    terms = [(m, c, unit) for unit, part in (("", real), ("j", imaginary or {})) for m, c in part.items()]
    terms.sort(key=lambda term: (-len(term[0]), term[0]))
    words = []
    for monomial, factor, unit in terms if len(terms) <= most else terms[: most - 1] + terms[-1:]:
        powers = [f"d{i}" + f"**{n}" * (n > 1) for i, n in collections.Counter(monomial).items()]
        number = [] if powers and abs(factor) == 1 and not unit else [f"{float(abs(factor)):.12g}{unit}"]
        words.append(("- " if factor < 0 else "+ ") + "*".join(number + powers))
    if len(terms) > most:
        words.insert(-1, "+ ...")
    text = " ".join(words) or "+ 0"
    return text[2:] if text[0] == "+" else "-" + text[2:]


def partials(count: int) -> tuple[Operator, ...]:
    """The partial derivative by each of `count` inputs, in `ravel_pytree` order, for `flaxlap.derivatives`.

    They combine with each other and with numbers through `+`, `-`, `*`, `**` and `sum`.

    Example:
        >>> import flaxlap
        >>> x, y = flaxlap.partials(2)
        >>> (x**2 + y**2) ** 2 - 0.5
        d0**4 + 2*d0**2*d1**2 + d1**4 - 0.5
    """
    if not isinstance(count, (int, np.integer)) or isinstance(count, bool) or count < 1:
        raise errors.ArgumentValueError(
            f"`partials` got {count!r} at {errors.source_line()}. Give the number of elements of the "
            "differentiated arguments."
        )
    one = Fraction(1)
    return tuple(Operator(int(count), {((i,), False): one}) for i in range(count))
