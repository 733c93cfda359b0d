"""Any linear differential operators with constant coefficients, in one pass."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, add, derivatives_of, filled, value_of
from flaxlap._src.algebra.metric import HIGHEST, Diagonal, Metric
from flaxlap._src.algebra.operator import Monomial, Operator, Polynomial, show
from flaxlap._src.algebra.span import MAX_ROWS, Span
from flaxlap._src.algebra.sparse import Sparse
from flaxlap._src.algebra.support import DEAD
from flaxlap._src.algebra.term import tidy
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.passes import staging
from flaxlap._src.passes.graph import is_differentiable
from flaxlap._src.transform import arguments, weights
from flaxlap._src.transform.tracing import Program, UserCall


def _quadratic(polynomial: Polynomial) -> Polynomial:
    return {monomial: factor for monomial, factor in polynomial.items() if len(monomial) == 2}


@dataclasses.dataclass(frozen=True)
class _Weighted:
    """The rows of `forward_laplacian`: each input that occurs, and tr(W H)."""

    pivots: dict[Monomial, int]
    rows: Sequence[Polynomial]
    form: Polynomial  # of W, with 1 as its first coefficient

    @staticmethod
    def of(polynomials: Sequence[Polynomial]) -> "_Weighted | None":
        """If the second derivatives in all of `polynomials` are multiples of one sum."""
        if any(len(monomial) > 2 for polynomial in polynomials for monomial in polynomial):
            return None
        forms = [
            {m: c / own[first] for m, c in own.items()}
            for own in filter(None, map(_quadratic, polynomials))
            for first in [min(own)]
        ]
        # First derivatives alone are taken along the operators, if those are few enough.
        if any(form != forms[0] for form in forms) or (not forms and len(polynomials) < MAX_ROWS):
            return None
        inputs = sorted({i for polynomial in polynomials for monomial in polynomial for i in monomial})
        rows: list[Polynomial] = [{(i,): Fraction(1)} for i in inputs]
        return _Weighted({(i,): n for n, i in enumerate(inputs)}, rows, forms[0] if forms else {})

    def metric(self, dtype: jnp.dtype) -> Metric:
        size, entries = len(self.rows), np.array([*map(float, self.form.values())])
        left, right = np.array([[self.pivots[i,] for i in pair] for pair in self.form], int).reshape(-1, 2).T
        if (left == right).all():
            diagonal = np.bincount(left, entries, size)
            return Diagonal(size, None if (diagonal == 1).all() else jnp.asarray(diagonal, dtype))
        rows, columns, halves = np.append(left, right), np.append(right, left), np.tile(entries / 2, 2)
        lists = jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32), jnp.asarray(halves, dtype)
        return Sparse(size, *lists).cheapest()


def _seeds(inputs: Sequence[jax.Array], rows: Sequence[Polynomial]) -> list[JetArray]:
    """Row b of input m is b applied to that input: b's coefficient of the m-th partial."""
    entries: list[list[tuple[int, float]]] = [[] for x in inputs for _ in range(x.size)]
    for row, polynomial in enumerate(rows):
        for monomial in (monomial for monomial in polynomial if len(monomial) == 1):
            entries[monomial[0]].append((row, float(polynomial[monomial])))
    seeds, rest = [], iter(entries)
    for x in inputs:
        slots = [*itertools.zip_longest(*itertools.islice(rest, x.size), fillvalue=(DEAD, 0.0))]
        index, data = np.moveaxis(np.array(slots).reshape(len(slots), *x.shape, 2), -1, 0)
        data = data if (data != 1).any() else np.ones((len(slots), *[1] * x.ndim))
        seeds.append(
            JetArray.of(x, Jacobian.of(x.shape, tidy(jnp.asarray(data, x.dtype), index.astype(int))), None)
        )
    return seeds


def _rules_up_to(order: int) -> staging.Session:
    """Users' rules give two derivatives, and `inner` needs one W. Beyond that their functions are read."""
    unusable = [staging.inner_p, staging.add_to_laplacian_p] + [staging.value_p, staging.elementwise_p] * (
        order > 2
    )
    return staging.Session([primitive.name for primitive in unusable])


class Request:
    """The operators of a call of `derivatives`, and the rows that they need."""

    def __init__(self, operators: Any) -> None:
        leaves, self._tree = jax.tree.flatten(operators)
        self._operators = [*map(Operator.of, leaves)]
        self._parts = [(operator.part(False), operator.part(True)) for operator in self._operators]
        polynomials = [*filter(None, itertools.chain(*self._parts))]
        self._basis = _Weighted.of(polynomials) or Span.of(polynomials)

    @property
    def carried(self) -> tuple[str, ...]:
        second = [self._basis.form] if isinstance(self._basis, _Weighted) and self._basis.form else []
        return "1", *map(show, [*self._basis.rows, *second])

    def _applied(self, polynomial: Polynomial, y: Operand, row: Callable[[int], jax.Array]) -> jax.Array:
        basis, value = self._basis, value_of(y)
        terms: list[tuple[Fraction, jax.Array | None]] = [(polynomial.get((), Fraction(0)), value)]
        if isinstance(basis, _Weighted) and basis.form:
            terms.append((polynomial.get(min(basis.form), Fraction(0)), derivatives_of(y)[1]))
        factors = {basis.pivots[m]: factor for m, factor in polynomial.items() if m in basis.pivots}
        if len(factors) > 4:
            rows = derivatives_of(y)[0].onto(np.reshape([*factors], (-1, *[1] * y.ndim)), y.dtype)
            weights = np.array([*map(float, factors.values())], y.dtype)
            terms.append((Fraction(1), jnp.tensordot(weights, rows, 1, precision=HIGHEST)))
        else:
            terms += [(factor, row(i)) for i, factor in factors.items()]
        return filled(add(*(x if c == 1 else float(c) * x for c, x in terms if c and x is not None)), value)

    def _values(self, y: Operand) -> list[jax.Array | np.ndarray]:
        """Each operator applied to one leaf of the function's result."""
        if not is_differentiable(y):
            zeros = np.zeros(y.shape, jax.dtypes.float0)
            return [value_of(y) if parts == ({(): 1}, {}) else zeros for parts in self._parts]
        row = functools.cache(
            lambda i: derivatives_of(y)[0].onto(np.full((1,) * (y.ndim + 1), i), y.dtype)[0]
        )
        dtype = jnp.complex128 if jnp.finfo(y.dtype).bits == 64 else jnp.complex64
        values: list[jax.Array | np.ndarray] = []
        for real, imaginary in self._parts:
            value = self._applied(real, y, row)
            values.append(
                value.astype(dtype) + 1j * self._applied(imaginary, y, row).astype(dtype)
                if imaginary
                else value
            )
        return values

    def evaluate(self, call: UserCall, kernels: str, journal: list[Step] | None = None) -> Any:
        inputs, basis = jax.tree.leaves(call.inputs()), self._basis
        size = sum(x.size for x in inputs)
        if wrong := {operator.inputs for operator in self._operators} - {None, size}:
            raise errors.ArgumentValueError(
                f"The operators come from `partials({wrong.pop()})`, but the differentiated arguments at "
                f"{errors.source_line()} have {size} elements. Use `flaxlap.partials({size})`, and map "
                "over a batch with `jax.vmap`."
            )
        if isinstance(basis, Span):
            context = Context(basis, kernels, journal, _rules_up_to(basis.order))
        else:
            context = Context(basis.metric(weights.dtype_for(inputs)), kernels, journal)

        def of_program(program: Program) -> Any:
            by_leaf = [*map(self._values, program.on_jets(_seeds(inputs, basis.rows), context))]
            return self._tree.unflatten(
                program.tree.unflatten([values[i] for values in by_leaf]) for i in range(len(self._parts))
            )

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
