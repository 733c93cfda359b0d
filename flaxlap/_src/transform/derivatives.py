"""Any linear differential operators with constant coefficients, in one pass."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, tuning
from flaxlap._src.algebra.basis import MAX_ROWS
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, add, derivatives_of, filled, value_of
from flaxlap._src.algebra.metric import HIGHEST, Diagonal, Metric
from flaxlap._src.algebra.operator import Operator
from flaxlap._src.algebra.polynomial import (
    Exact,
    Monomial,
    Polynomial,
    binary_exponent,
    largest_exponent,
    quotient,
    show,
    within_range,
)
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.sparse import Sparse
from flaxlap._src.algebra.support import DEAD
from flaxlap._src.algebra.term import tidy
from flaxlap._src.interpret.algebras.laplacian import LaplacianAlgebra
from flaxlap._src.interpret.algebras.operators import OperatorAlgebra
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.passes import staging
from flaxlap._src.transform import arguments, weights
from flaxlap._src.transform.tracing import Program, UserCall

# The rows' coefficients become floats, and may be somewhat larger than the user's.
_LARGEST_EXPONENT = 1000

_Parts = tuple[Polynomial, Polynomial]  # These are the real and the imaginary part of an operator.


def _quadratic_form(polynomial: Polynomial) -> Polynomial:
    """Returns the terms of second order, divided by the coefficient of the first of them."""
    terms = {monomial: factor for monomial, factor in polynomial.items() if len(monomial) == 2}
    if not terms:
        return {}
    first = terms[min(terms)]
    return {monomial: quotient(factor, first) for monomial, factor in terms.items()}


@dataclasses.dataclass(frozen=True)
class _Weighted:
    """The rows that `forward_laplacian` carries: the derivative by each input that occurs, and tr(W H).

    Attributes:
        pivots: The number of the row that holds each first derivative.
        rows: Those first derivatives, in the order of their numbers.
        form: W, as a polynomial of second order. It is empty if no operator has a second derivative.
    """

    pivots: dict[Monomial, int]
    rows: Sequence[Polynomial]
    form: Polynomial

    @staticmethod
    def of(polynomials: Sequence[Polynomial]) -> "_Weighted | None":
        """Returns None unless the second derivatives in all `polynomials` are multiples of one sum."""
        form: Polynomial = {}
        inputs: set[int] = set()
        for polynomial in polynomials:
            if max(map(len, polynomial)) > 2:
                return None
            own_form = _quadratic_form(polynomial)
            if form and own_form and own_form != form:
                return None
            form = form or own_form
            inputs.update(*polynomial)
        if form:
            form = within_range(form, largest_exponent(polynomials))
        elif len(polynomials) < MAX_ROWS:
            # First derivatives alone are taken along the operators, if those are few enough.
            return None
        pivots: dict[Monomial, int] = {(i,): row for row, i in enumerate(sorted(inputs))}
        return _Weighted(pivots, [{pivot: 1} for pivot in pivots], form)

    def metric(self, dtype: jnp.dtype) -> Metric:
        """Returns W as a symmetric matrix over the rows, in the cheapest form that holds it."""
        size = len(self.rows)
        entries = np.array([float(factor) for factor in self.form.values()])
        left = np.array([self.pivots[(i,)] for i, _ in self.form], int)
        right = np.array([self.pivots[(j,)] for _, j in self.form], int)
        if (left == right).all():
            diagonal = np.bincount(left, weights=entries, minlength=size)
            is_identity = (diagonal == 1).all()
            return Diagonal(size, None if is_identity else jnp.asarray(diagonal, dtype))
        # Half of each coefficient goes to W[i, j], and half to W[j, i].
        rows = jnp.asarray(np.append(left, right), jnp.int32)
        columns = jnp.asarray(np.append(right, left), jnp.int32)
        halves = jnp.asarray(np.tile(entries / 2, 2), dtype)
        return Sparse(size, rows, columns, halves).cheapest()


def _seed(x: jax.Array, entries: Sequence[Sequence[tuple[int, float]]]) -> JetArray:
    """Returns the jet of one input leaf, given the pairs (row, coefficient) of each of its elements."""
    # Slot k holds the k-th pair of every element, and is dead for an element that has fewer.
    slots = list(itertools.zip_longest(*entries, fillvalue=(DEAD, 0.0)))
    pairs = np.array(slots).reshape(len(slots), *x.shape, 2)
    index = pairs[..., 0].astype(int)
    data = pairs[..., 1]
    if (data == 1).all():
        data = np.ones((len(slots),) + (1,) * x.ndim)
    terms = tidy(jnp.asarray(data, x.dtype), index)
    return JetArray.of(x, Jacobian.of(x.shape, terms), None)


def _seeds(inputs: Sequence[jax.Array], rows: Sequence[Polynomial]) -> list[JetArray]:
    """Returns the jet of each input leaf.

    A row's operator, applied to the m-th input element, gives its own coefficient of the m-th partial.
    """
    size = sum(x.size for x in inputs)
    entries: list[list[tuple[int, float]]] = [[] for _ in range(size)]
    for row, polynomial in enumerate(rows):
        for monomial, factor in polynomial.items():
            if len(monomial) == 1:
                entries[monomial[0]].append((row, float(factor)))
    seeds = []
    start = 0
    for x in inputs:
        stop = start + x.size
        seeds.append(_seed(x, entries[start:stop]))
        start = stop
    return seeds


def _rules_up_to(order: int) -> staging.Session:
    """Returns a session that sets aside the users' rules which cannot serve operators of this order.

    Their rules give two derivatives, and `inner` needs one W. Beyond that, their functions are read.
    """
    unusable = [staging.inner_p, staging.add_to_laplacian_p]
    if order > 2:
        unusable += [staging.value_p, staging.elementwise_p]
    return staging.Session([primitive.name for primitive in unusable])


def _is_in_range(factor: Exact, dtype: jnp.dtype) -> bool:
    return abs(binary_exponent(factor)) < -jnp.finfo(dtype).minexp


def _times(factor: Exact, x: jax.Array) -> jax.Array:
    """Multiplies by an exact number, in several steps if only the product fits the dtype."""
    while not _is_in_range(factor, x.dtype):
        exponent = -jnp.finfo(x.dtype).minexp // 2
        step = Fraction(2) ** (exponent if binary_exponent(factor) > 0 else -exponent)
        # Without the barrier, XLA would join the steps again.
        x = jax.lax.optimization_barrier(float(step) * x)
        factor = factor / step
    return x if factor == 1 else float(factor) * x


def _stacked(values: Sequence[Any], shape: tuple[int, ...], like: Operand) -> jax.Array | np.ndarray:
    """Joins what an array of operators gives for one leaf of the function's result. Its axes come first."""
    if all(value.dtype == jax.dtypes.float0 for value in values):
        return np.zeros(shape + like.shape, like.dtype if is_differentiable(like) else jax.dtypes.float0)
    values = [jnp.zeros(like.shape, like.dtype) if x.dtype == jax.dtypes.float0 else x for x in values]
    with jax.numpy_dtype_promotion("standard"):  # Some of the operators may be complex.
        return jnp.stack(values).reshape(shape + like.shape)


def _row(y: Operand, number: int) -> jax.Array:
    """Returns one row of the derivatives of `y`, with zeros where none is stored."""
    jacobian, _ = derivatives_of(y)
    index = np.full((1,) * (y.ndim + 1), number)
    return jacobian.onto(index, y.dtype)[0]


def _wrong_size(expected: int, size: int, call: UserCall) -> errors.ArgumentValueError:
    """Explains why the operators do not fit the call. Most often `argnums` was forgotten."""
    likely = arguments.argnums_with_size(expected, call.args)
    remedy = f"use `flaxlap.partials({size})`, or map over a batch with `jax.vmap`."
    if likely is not None:
        remedy = f"You probably want `argnums={likely}`."
    elif len(call.args) + len(call.kwargs) > 1:
        remedy = f"Pass the coordinates by position, and select them with `argnums`. If it does, {remedy}"
    else:
        remedy = f"To differentiate by all of them, {remedy}"
    return errors.ArgumentValueError(
        f"The operators come from `partials({expected})`, but `argnums={call.argnums}` selects {size} "
        f"elements at {errors.source_line()}. {remedy}"
    )


class Request:
    """The operators of a call of `derivatives`, and the rows that they need."""

    def __init__(self, operators: Any) -> None:
        leaves, self._tree = jax.tree.flatten(operators)
        self._operators: list[Operator] = []
        # Each leaf is one operator or an array of them, and has its shape here.
        self._shapes: list[tuple[int, ...]] = []
        for leaf in leaves:
            if isinstance(leaf, np.ndarray):
                self._operators.extend(map(Operator.of, np.asarray(leaf).flat))
                self._shapes.append(leaf.shape)
            else:
                self._operators.append(Operator.of(leaf))
                self._shapes.append(())
        self._parts = [(operator.part(False), operator.part(True)) for operator in self._operators]
        polynomials = [part for part in itertools.chain(*self._parts) if part]
        if largest_exponent(polynomials) > _LARGEST_EXPONENT:
            raise errors.ArgumentValueError(
                f"An operator at {errors.source_line()} has a coefficient above 2**{_LARGEST_EXPONENT}, at "
                "the end of the range of floats. Choose other units."
            )
        self._basis = _Weighted.of(polynomials) or Span.of(polynomials)

    @property
    def rows(self) -> int:
        """The number of rows that each jet carries, with the value."""
        has_second = isinstance(self._basis, _Weighted) and bool(self._basis.form)
        return 1 + len(self._basis.rows) + has_second

    @property
    def carried(self) -> tuple[str, ...]:
        """The operator of each row as text, beginning with the value's."""
        polynomials = list(self._basis.rows)
        if isinstance(self._basis, _Weighted) and self._basis.form:
            polynomials.append(self._basis.form)
        return "1", *map(show, polynomials)

    def _applied(self, polynomial: Polynomial, y: Operand, row: Callable[[int], jax.Array]) -> jax.Array:
        """Puts a real operator together from the value and the rows of `y`."""
        basis = self._basis
        value = value_of(y)
        jacobian, laplacian = derivatives_of(y)
        terms = []
        if () in polynomial:
            terms.append(_times(polynomial[()], value))
        if isinstance(basis, _Weighted) and basis.form and laplacian is not None:
            first = min(basis.form)
            if first in polynomial:
                terms.append(_times(quotient(polynomial[first], basis.form[first]), laplacian))

        factors = {}
        for monomial, factor in polynomial.items():
            if monomial in basis.pivots:
                i = basis.pivots[monomial]
                factors[i] = quotient(factor, basis.rows[i][monomial])
        # Many rows are summed by one product. Factors that do not fit the dtype need steps of their own.
        together = {i: float(factor) for i, factor in factors.items() if _is_in_range(factor, y.dtype)}
        if len(together) > 4:
            index = np.reshape(list(together), (-1,) + (1,) * y.ndim)
            rows = jacobian.onto(index, y.dtype)
            coefficients = np.array(list(together.values()), y.dtype)
            terms.append(jnp.tensordot(coefficients, rows, 1, precision=HIGHEST))
            factors = {i: factor for i, factor in factors.items() if i not in together}
        terms += [_times(factor, row(i)) for i, factor in factors.items()]
        return filled(add(*terms), value)

    def _value(self, parts: _Parts, y: Operand, row: Callable[[int], jax.Array]) -> jax.Array | np.ndarray:
        """Applies one operator to one leaf of the function's result."""
        if not is_differentiable(y):
            is_identity = parts == ({(): 1}, {})
            return value_of(y) if is_identity else np.zeros(y.shape, jax.dtypes.float0)
        real, imaginary = parts
        value = self._applied(real, y, row)
        if not imaginary:
            return value
        dtype = jnp.complex128 if jnp.finfo(y.dtype).bits == 64 else jnp.complex64
        return value.astype(dtype) + 1j * self._applied(imaginary, y, row).astype(dtype)

    def _row_of(self, parts: _Parts) -> int | None:
        """Returns the row that is exactly this operator, if one is."""
        real, imaginary = parts
        for monomial in real.keys() & self._basis.pivots.keys():
            row = self._basis.pivots[monomial]
            if not imaginary and self._basis.rows[row] == real:
                return row
        return None

    def _array_of_values(
        self, operators: Sequence[_Parts], shape: tuple[int, ...], y: Operand, row: Callable[[int], jax.Array]
    ) -> jax.Array | np.ndarray:
        """Applies an array of operators. Neighbours that are rows, as in a gradient, are taken at once."""
        if not is_differentiable(y) or not operators:
            return _stacked([self._value(parts, y, row) for parts in operators], shape, y)
        blocks: list[jax.Array | np.ndarray] = []
        with_rows = [(parts, self._row_of(parts)) for parts in operators]
        for are_rows, members in itertools.groupby(with_rows, key=lambda member: member[1] is not None):
            run = list(members)
            if are_rows and len(run) > tuning.MAX_SLICED_RUNS:
                numbers = np.array([number for _, number in run])
                index = numbers.reshape((-1,) + (1,) * y.ndim)
                jacobian, _ = derivatives_of(y)
                blocks.append(jacobian.onto(index, y.dtype))
            else:
                values = [self._value(parts, y, row) for parts, _ in run]
                blocks.append(_stacked(values, (len(run),), y))
        with jax.numpy_dtype_promotion("standard"):
            return jnp.concatenate(blocks).reshape(shape + y.shape)

    def _results(self, outputs: Sequence[Operand], output_tree: jax.tree_util.PyTreeDef) -> Any:
        """Returns the pytree of operators, with each leaf replaced by its value on the function's result."""
        row_getters = [functools.cache(functools.partial(_row, y)) for y in outputs]
        results = []
        start = 0
        for shape in self._shapes:
            stop = start + math.prod(shape)
            leaves = []
            for y, row in zip(outputs, row_getters):
                if shape:
                    leaves.append(self._array_of_values(self._parts[start:stop], shape, y, row))
                else:
                    leaves.append(self._value(self._parts[start], y, row))
            results.append(output_tree.unflatten(leaves))
            start = stop
        return self._tree.unflatten(results)

    def evaluate(self, call: UserCall, kernels: str, journal: list[Step] | None = None) -> Any:
        """Applies the operators in one call of the user's function. Its steps are added to `journal`."""
        inputs = jax.tree.leaves(call.inputs())
        basis = self._basis
        size = sum(x.size for x in inputs)
        for operator in self._operators:
            if operator.inputs is not None and operator.inputs != size:
                raise _wrong_size(operator.inputs, size, call)
        if isinstance(basis, Span):
            context = Context(OperatorAlgebra(basis), kernels, journal, _rules_up_to(basis.order))
        else:
            metric = basis.metric(weights.dtype_for(inputs))
            context = Context(LaplacianAlgebra(metric), kernels, journal)

        def of_program(program: Program) -> Any:
            seeds = _seeds(inputs, basis.rows)
            outputs = program.on_jets(seeds, context)
            return self._results(outputs, program.tree)

        return call.run(of_program)


def derivatives(
    fn: Callable[..., Any],
    operators: Any,
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Callable[..., Any]:
    """Makes a function that applies linear differential operators to `fn`, exactly, in one forward pass.

    It carries only the derivatives that the operators need: at most 2,000 rows, up to order 16. One
    second-order operator beside first-order ones runs as `forward_laplacian` does, with no limit.

    Args:
        fn: As for `forward_laplacian`, like `argnums`, `has_aux` and `kernels`.
        operators: A pytree of polynomials in `flaxlap.partials`. A number is that multiple of the identity.
            A NumPy array of operators gives their values stacked, with its own axes first.

    Returns:
        A function with the arguments of `fn`. It returns `operators` with each replaced by its value, which
        has the structure of `fn`'s result.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> t, x = flaxlap.partials(2)
        >>> u = lambda z: z[0] * z[1] ** 4
        >>> print(*flaxlap.derivatives(u, (1, t * x, t + x**3))(jnp.array([1.0, 2.0])))
        16.0 32.0 64.0
    """
    arguments.check_options(fn, argnums, kernels)
    request = Request(operators)

    def applied(*args: Any, **kwargs: Any) -> Any:
        return request.evaluate(UserCall(fn, args, kwargs, argnums, has_aux), kernels)

    return functools.update_wrapper(applied, fn, updated=())
