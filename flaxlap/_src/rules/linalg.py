"""Closed forms for the log-determinant and for linear solves, which include the inverse."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, derivatives_of, linear, value_of
from flaxlap._src.algebra.metric import HIGHEST, Metric
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import interpreter
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.kernels.slogdet import invert
from flaxlap._src.kernels.slogdet import slogdet as slogdet_op
from flaxlap._src.rules import axes, operands
from flaxlap._src.rules.chain import compose
from flaxlap._src.rules.generic import push_forward


def is_library_function(jaxpr: Any, name: str, sibling: Callable[..., Any]) -> bool:
    """Whether `jaxpr` is of JAX's function `name`, from the file of `sibling`, and not of a namesake."""
    return versions.definition_site(jaxpr) == (name, inspect.getsourcefile(inspect.unwrap(sibling)))


def _trace_of_square(term: Term, inverse: jax.Array, metric: Metric) -> jax.Array:
    """sum_kl W_kl tr(A^-1 J_k A^-1 J_l), for an index that is constant within each matrix."""
    moved = jnp.matmul(inverse[None], term.expanded(inverse.shape), precision=HIGHEST)
    return jnp.sum(moved.mT * metric.lower(term.with_data(moved), term.index), (0, -2, -1))


def _trace_of_square_by_rows(term: Term, inverse: jax.Array, metric: Metric) -> jax.Array:
    """The same, where each row has inputs of its own: with M = J A^-1, the sum of W M_ij M_ji."""
    moved = jnp.matmul(term.expanded(inverse.shape), inverse[None], precision=HIGHEST)
    block = metric.block(term.index, term.index.swapaxes(-1, -2), jnp.finfo(inverse.dtype).dtype)
    labels = range(inverse.ndim)
    weighted = contract(block, ["k", "l", *labels], moved.mT, ["l", *labels], ["k", *labels], moved.dtype)
    return jnp.sum(moved * weighted, (0, -2, -1))


def _log_determinant(x: JetArray, metric: Metric) -> tuple[Jacobian, MaybeArray]:
    """J = tr(A^-1 J_A) and L = tr(A^-1 L_A) - <tr(A^-1 J_A A^-1 J_A)>."""
    inverse, rows, columns = invert(x.value), x.ndim - 2, x.ndim - 1
    jacobian = x.jacobian.scale(inverse.mT).sum([rows, columns])
    laplacian = linear(lambda lap: jnp.sum(inverse.mT * lap, (rows, columns)), x.laplacian)
    if not x.jacobian.terms:
        return jacobian, laplacian
    width = len(x.jacobian.cover([rows, columns]))
    if len(x.jacobian.cover([columns])) ** 2 < width * x.shape[-1]:
        square = _trace_of_square_by_rows(x.jacobian.single([columns]), inverse, metric)
    elif len(x.jacobian.cover([rows])) ** 2 < width * x.shape[-1]:
        transposed = x.jacobian.transpose([*range(rows), columns, rows])
        square = _trace_of_square_by_rows(transposed.single([columns]), inverse.mT, metric)
    else:
        square = _trace_of_square(x.jacobian.single([rows, columns]), inverse, metric)
    return jacobian, add(laplacian, -square)


def _slogdet_by_kernel(x: JetArray, context: Context) -> list[Any] | None:
    if not x.jacobian.terms or jnp.iscomplexobj(x.value):
        return None
    index = x.jacobian.cover([x.ndim - 2, x.ndim - 1])
    # Sparse rows or columns make the closed form cheaper than any pass over a dense Jacobian.
    if not support.is_uniform(index) or 2 * len(x.jacobian.cover()) < len(index):
        return None
    weights = operands.diagonal_weights(context.metric, index, x.dtype)
    if weights is None:
        return None
    batch, matrices = x.shape[:-2], (math.prod(x.shape[:-2]), *x.shape[-2:])
    sign, logarithm, jacobian, laplacian = slogdet_op(
        context.kernels,
        matrix=x.value.reshape(matrices),
        jacobian=x.jacobian.onto(index, x.dtype).reshape(len(index), *matrices),
        laplacian=linear(lambda lap: lap.reshape(matrices), x.laplacian),
        **weights,
    )
    term = Term(jacobian.reshape(len(index), *batch), index[..., 0, 0])
    derivatives = Jacobian.of(batch, [term]), laplacian.reshape(batch)
    return [sign.reshape(batch), JetArray(logarithm.reshape(batch), derivatives)]


def _is_slogdet(call: Call) -> bool:
    """True also under vmap, but not for the derivative code that inherits the function's name."""
    if len(call.args) != 1 or not is_library_function(call.params["jaxpr"], "slogdet", jnp.linalg.slogdet):
        return False
    x, results = call.args[0], [var.aval for var in call.equation.outvars]
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or [aval.shape for aval in results] != [x.shape[:-2]] * 2:
        return False
    # Only the LU method is a custom_jvp. Its batch axes must be the leading ones.
    equations = call.params["jaxpr"].jaxpr.eqns
    inner = [eqn for eqn in equations if eqn.primitive.name == "custom_jvp_call"]
    if len(equations) != 1 or not inner or not x.value.size:
        return False
    if list(call.params["jaxpr"].jaxpr.outvars) != list(inner[0].outvars):
        return False
    return all(eqn.primitive.name != "transpose" for eqn in versions.sub_jaxprs(inner[0])[0].jaxpr.eqns)


@rule_for("jit")
def slogdet(call: Call) -> Any:
    if not _is_slogdet(call):
        return NotImplemented
    x = call.args[0]
    if results := _slogdet_by_kernel(x, call.context):
        return results
    sign, logarithm = call.primal()
    jacobian, laplacian = _log_determinant(x, call.context.metric)
    if not jnp.iscomplexobj(sign):
        return [sign, JetArray(logarithm, (jacobian, laplacian))]

    def imaginary_part(z: jax.Array) -> jax.Array:
        return lax.complex(jnp.zeros_like(z.imag), z.imag)

    angle = JetArray(
        jnp.zeros_like(sign), (jacobian.map_data(imaginary_part), linear(imaginary_part, laplacian))
    )
    return [
        compose(angle, call.context, sign, sign, sign),  # exp(i angle)
        JetArray(logarithm, (jacobian.map_data(jnp.real), linear(jnp.real, laplacian))),
    ]


@rule_for("custom_linear_solve")
def linear_solve(call: Call) -> Any:
    """For A x = b: J_x = A^-1 (J_b - J_A x), and L_x = A^-1 (L_b - L_A x - 2 <J_A, J_x>)."""
    lengths, jaxprs, context = call.params["const_lengths"], call.params["jaxprs"], call.context
    start = lengths.matvec + lengths.vecmat
    matrix, right = call.args[: lengths.matvec], call.args[sum(lengths) :]
    solver_args = call.values[start : start + lengths.solve]
    results = call.primal()
    solution = results[: len(right)]

    def solve(*sides: jax.Array) -> list[jax.Array]:
        # The whole primitive, not its solver alone, so that the result has the implicit derivative.
        return call.bind(*call.values[: sum(lengths)], *sides)[: len(right)]

    def residuals(xs: list[Any]) -> list[Any]:
        def residual(matrix: list[Any], xs: list[Any], right: list[Any]) -> list[jax.Array]:
            return [b - ax for b, ax in zip(right, versions.as_function(jaxprs.matvec)(*matrix, *xs))]

        return interpreter.apply(residual, context, matrix, xs, right)

    first = [JetArray(value_of(r), (derivatives_of(r)[0], None)) for r in residuals(solution)]
    solver = jax.make_jaxpr(lambda *b: versions.as_function(jaxprs.solve)(*solver_args, *b)[: len(b)])(
        *solution
    )
    ties = axes.ties_through(solver)
    moved = push_forward(lambda _, sides: solve(*sides), first, solution, ties, context.metric, bend=None)
    second = [derivatives_of(r)[1] for r in residuals(moved)]
    laplacians: list[Any] = second
    if any(lap is not None for lap in second):
        laplacians = solve(*(jnp.zeros_like(x) if lap is None else lap for x, lap in zip(solution, second)))
    return [JetArray(x.value, (x.jacobian, lap)) for x, lap in zip(moved, laplacians)] + results[len(right) :]
