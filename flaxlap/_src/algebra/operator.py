"""Linear differential operators with constant coefficients: polynomials in the partial derivatives."""

import cmath
import functools
import numbers
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra import basis, misuse
from flaxlap._src.algebra.polynomial import Exact, Monomial, Polynomial, quotient, show, simplest

MAX_ORDER = 16
# A product of two sums multiplies each term of one by each term of the other. This many pairs take seconds.
MAX_PAIRS = 1_000_000
# A product with more pairs than this is first tried on a few of the inputs.
_TRIAL_PAIRS = 20_000

Number = complex | Fraction | np.number | np.ndarray | jax.Array
_Key = tuple[Monomial, bool]  # The flag marks an imaginary part.
_Terms = Mapping[_Key, Exact]

# These functions of NumPy stand for arithmetic that operators have.
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.power, np.negative, np.positive, np.square)


def _collected(terms: Iterable[tuple[_Key, Exact]]) -> _Terms:
    """Adds up the terms that have the same key, and drops those that cancel."""
    total: dict[_Key, Exact] = {}
    for key, factor in terms:
        total[key] = total[key] + factor if key in total else factor
    return {key: simplest(factor) for key, factor in total.items() if factor}


def _over_one_denominator(terms: _Terms) -> tuple[_Terms, int]:
    """Makes the coefficients whole numbers if one's denominator serves for all, as it does among floats."""
    denominator = max((factor.denominator for factor in terms.values()), default=1)
    if denominator == 1 or any(denominator % factor.denominator for factor in terms.values()):
        return terms, 1
    whole = {key: factor.numerator * (denominator // factor.denominator) for key, factor in terms.items()}
    return whole, denominator


def _product(left: _Terms, right: _Terms) -> _Terms:
    """Multiplies two sums of terms. It works on whole numbers where it can, since fractions are slow."""
    left, left_denominator = _over_one_denominator(left)
    right, right_denominator = _over_one_denominator(right)
    total: dict[_Key, Exact] = {}
    for (left_monomial, left_imaginary), left_factor in left.items():
        for (right_monomial, right_imaginary), right_factor in right.items():
            monomial = tuple(sorted(left_monomial + right_monomial))
            key = (monomial, left_imaginary != right_imaginary)
            factor = left_factor * right_factor
            if left_imaginary and right_imaginary:
                factor = -factor
            total[key] = total[key] + factor if key in total else factor
    denominator = left_denominator * right_denominator
    return {key: quotient(factor, denominator) for key, factor in total.items() if factor}


def _real_and_imaginary(x: object, role: str) -> tuple[Exact, Exact]:
    """Reads a finite scalar of Python, NumPy or JAX exactly."""
    if isinstance(x, jax.core.Tracer):
        raise errors.ArgumentTypeError(
            f"An operator got a traced value as {role} at {errors.source_line()}, but must be known before "
            "the program runs. Compute a constant outside `jit`, or with NumPy. Multiply the results of "
            "`derivatives` by coefficients that vary or are learned."
        )
    if isinstance(x, (jax.Array, np.ndarray, np.generic)):
        if x.ndim:
            raise errors.ArgumentTypeError(
                f"An operator got an array of shape {x.shape} as {role} at {errors.source_line()}. Give a "
                "scalar, and multiply the results of `derivatives` by coefficients that vary. For an array "
                "of operators, use a NumPy array of dtype `object`."
            )
        x = x.item()
    if isinstance(x, numbers.Rational):
        return quotient(int(x.numerator), int(x.denominator)), 0
    if not isinstance(x, numbers.Complex):
        remedy = "Give a number."
        if callable(x) and not isinstance(x, Operator):
            remedy = "To apply an operator to a function, write `flaxlap.derivatives(fn, operator)`."
        raise errors.ArgumentTypeError(
            f"An operator got an object of type {type(x).__name__} as {role} at {errors.source_line()}. "
            + remedy
        )
    number = complex(x)
    if not cmath.isfinite(number):
        raise errors.ArgumentValueError(
            f"An operator got {x} as {role} at {errors.source_line()}. Give a finite number."
        )
    return simplest(Fraction(number.real)), simplest(Fraction(number.imag))


def _constant(real: Exact, imaginary: Exact) -> "Operator":
    """Returns the operator that multiplies by a complex number. Its monomial is the empty one."""
    terms: dict[_Key, Exact] = {((), False): real, ((), True): imaginary}
    return Operator(None, _collected(terms.items()))


def _check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise errors.ArgumentValueError(
            f"The operator at {errors.source_line()} has order {order}, and the limit is {MAX_ORDER}. "
            "Write the equation as a system of lower order, or nest `derivatives`."
        )


def _on_first_inputs(terms: _Terms, count: int) -> _Terms:
    """Drops the terms that hold a partial by any later input."""
    return {key: factor for key, factor in terms.items() if max(key[0], default=0) < count}


def _check_cost(left: "Operator", right: "Operator") -> None:
    """Refuses a product that is past the limits, before the time is spent to multiply it out."""
    order = left.order + right.order
    _check_order(order)
    left_terms = left._terms
    right_terms = right._terms
    pairs = len(left_terms) * len(right_terms)
    if pairs <= _TRIAL_PAIRS or not left.order or not right.order:
        return
    if pairs > MAX_PAIRS:
        raise errors.ArgumentValueError(
            f"The product of operators at {errors.source_line()} has {pairs} pairs of terms, and the limit "
            f"is {MAX_PAIRS}. Give a large second-order operator to `forward_laplacian` as `weights`, "
            "differentiate `lambda s: fn(x + s * v)` for a direction v, or estimate along random directions."
        )
    if order <= 2:  # Such an operator may run as `forward_laplacian` does, with no limit on the rows.
        return
    # Dropping inputs never adds a row. So if the product needs too many on a few inputs, it does on all.
    count = left.inputs or 0
    while len(left_terms) * len(right_terms) > _TRIAL_PAIRS:
        count = count * 3 // 4
        left_terms = _on_first_inputs(left_terms, count)
        right_terms = _on_first_inputs(right_terms, count)
    trial = Operator(count, _product(left_terms, right_terms))
    basis.check_rows([trial.part(False), trial.part(True)])


def _is_array_of_objects(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


class Operator(misuse.RefusesMisuse):
    """A polynomial in the results of `flaxlap.partials`. It has `+`, `-`, `*`, `/` by a number, and `**`."""

    def __init__(self, inputs: int | None, own: _Terms, *summands: "Operator") -> None:
        self.inputs = inputs  # This is the number of inputs, or None if the operator is a mere number.
        # A sum is collected on first use, or `sum` would take quadratic time.
        self._own = own
        self._summands = summands

    @staticmethod
    def of(x: object) -> "Operator":
        """Returns `x` if it is an operator. A number becomes that multiple of the identity."""
        if isinstance(x, Operator):
            return x
        real, imaginary = _real_and_imaginary(x, "a coefficient")
        return _constant(real, imaginary)

    @functools.cached_property
    def _terms(self) -> _Terms:
        """The terms of the whole sum. A loop collects them, since a long sum is too deep for recursion."""
        if not self._summands:
            return self._own
        terms: list[tuple[_Key, Exact]] = []
        waiting = [self]
        while waiting:
            part = waiting.pop()
            terms += part._own.items()
            waiting += reversed(part._summands)
        return _collected(terms)

    @functools.cached_property
    def order(self) -> int:
        return max((len(monomial) for monomial, _ in self._terms), default=0)

    def part(self, imaginary: bool) -> Polynomial:
        """Returns the imaginary part or the real part, as a polynomial with real coefficients."""
        return {monomial: factor for (monomial, flag), factor in self._terms.items() if flag == imaginary}

    def _inputs_with(self, other: "Operator") -> int | None:
        """Returns the number of inputs of a sum or product of the two, and refuses two that disagree."""
        if None not in (self.inputs, other.inputs) and self.inputs != other.inputs:
            raise errors.ArgumentValueError(
                f"Operators on {self.inputs} and on {other.inputs} inputs meet at {errors.source_line()}. "
                "Take all partials from one call of `flaxlap.partials`."
            )
        return other.inputs if self.inputs is None else self.inputs

    def __add__(self, other: "Operator | Number") -> Any:
        if _is_array_of_objects(other):
            return other + self
        other = Operator.of(other)
        # One side is collected now, or repeated doubling would take exponential time.
        inputs = self._inputs_with(other)
        if self._summands:
            return Operator(inputs, other._terms, self)
        return Operator(inputs, self._terms, other)

    def __mul__(self, other: "Operator | Number") -> Any:
        if _is_array_of_objects(other):
            return other * self
        other = Operator.of(other)
        inputs = self._inputs_with(other)
        _check_cost(self, other)
        return Operator(inputs, _product(self._terms, other._terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Operator":
        return self * -1

    def __pos__(self) -> "Operator":
        return self

    def __sub__(self, other: "Operator | Number") -> Any:
        if _is_array_of_objects(other):
            return -other + self
        return self + -Operator.of(other)

    def __rsub__(self, other: Number) -> "Operator":
        return -self + other

    def __truediv__(self, other: Number) -> "Operator":
        if isinstance(other, Operator):
            other.__rtruediv__(self)  # This raises the error that explains the misuse.
        real, imaginary = _real_and_imaginary(other, "a divisor")
        square = real**2 + imaginary**2
        if not square:
            raise errors.ArgumentValueError(
                f"An operator is divided by 0 at {errors.source_line()}. Divide by another number."
            )
        return self * _constant(quotient(real, square), quotient(-imaginary, square))

    def __pow__(self, exponent: Number, modulus: object = None) -> "Operator":
        # These two calls raise the errors that explain the misuse.
        if modulus is not None:
            self.__mod__(modulus)
        if isinstance(exponent, Operator):
            exponent.__rpow__(self)
        count, imaginary = _real_and_imaginary(exponent, "a power")
        if imaginary or count < 0 or not isinstance(count, int):
            raise errors.ArgumentValueError(
                f"An operator is raised to the power {exponent} at {errors.source_line()}, which is no "
                "differential operator. Give a whole power of 0 or more."
            )
        _check_order(count * max(1, self.order))
        if not count:
            return Operator(self.inputs, {((), False): 1})
        power = self
        for _ in range(count - 1):
            power = power * self
        return power

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Does the arithmetic when a NumPy number or an array of operators is on the left."""
        is_comparison = ufunc in (np.equal, np.not_equal)
        if ufunc not in _ARITHMETIC and not is_comparison:
            raise misuse.error(f"is passed to `numpy.{ufunc.__name__}`", misuse.APPLY_FIRST)
        arrays = []
        for operand in operands:
            if not (is_comparison or isinstance(operand, Operator) or _is_array_of_objects(operand)):
                _real_and_imaginary(operand, "a coefficient")  # This raises unless it is a scalar.
            arrays.append(np.asarray(operand).astype(object))
        return getattr(ufunc, method)(*arrays, **options)

    def __bool__(self) -> bool:
        return bool(self._terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and (self.inputs, self._terms) == (other.inputs, other._terms)

    def __hash__(self) -> int:
        return hash((self.inputs, frozenset(self._terms.items())))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Operator, (self.inputs, self._terms)

    def __repr__(self) -> str:
        return show(self.part(False), self.part(True))


def partials(count: int) -> tuple[Operator, ...]:
    """Returns the partial derivative by each of `count` inputs, for `flaxlap.derivatives`.

    The inputs are numbered in `ravel_pytree` order. The partials combine with each other and with numbers
    through `+`, `-`, `*`, `**` and `sum`. A number may be a scalar of Python, NumPy or JAX, as long as it is
    not traced.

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
    return tuple(Operator(int(count), {((i,), False): 1}) for i in range(count))
