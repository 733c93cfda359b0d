"""The closed form of the log-determinant."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, add, linear
from flaxlap._src.algebra.metric import HIGHEST, Diagonal, Metric
from flaxlap._src.algebra.support import Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Context, rule_for
from flaxlap._src.interpret.neighbours.aliases import Aliased, base_of
from flaxlap._src.interpret.neighbours.determinant import by_entries, entries_of
from flaxlap._src.interpret.neighbours.edges import EdgeJet
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels import factors
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.slogdet import slogdet as slogdet_op


class _LogDetJet(NamedTuple):
    """The sign and log |det| of some matrices, with the derivatives of log det."""

    sign: jax.Array
    logarithm: jax.Array
    jacobian: Jacobian
    laplacian: MaybeArray


def _traces(solved: Term, shape: Shape) -> Jacobian:
    """Returns tr M for each input, where `solved` holds M for matrices of `shape`.

    Near a node, (tr M)^2 nearly cancels tr(M M). Their rounding errors cancel too only if both come from the
    same M, so this does not take the shorter way of summing J times the inverse.
    """
    diagonals = jnp.diagonal(solved.data, axis1=-2, axis2=-1)
    by_row = Jacobian.of(shape[:-1], [Term(diagonals, solved.index[..., 0])])
    return by_row.sum([len(shape) - 2])


def _dense(term: Term, right: jax.Array, left: jax.Array, metric: Metric) -> tuple[Jacobian, jax.Array]:
    """Returns tr M_k and sum_kl W_kl tr(M_k M_l), for an index that is constant within each matrix.

    M is left @ J @ right, which has the traces of A^-1 J and is more accurate near a node.
    """
    shape = right.shape
    half_solved = jnp.matmul(term.expanded(shape), right[None], precision=HIGHEST)
    solved = term.with_data(jnp.matmul(left[None], half_solved, precision=HIGHEST))
    square = jnp.sum(solved.data.mT * metric.lower(solved, term.index), (0, -2, -1))
    return _traces(solved, shape), square


def _by_rows(term: Term, inverse: jax.Array, metric: Metric) -> tuple[Jacobian, jax.Array]:
    """Returns the same where each row has inputs of its own: with M = J A^-1, the sum is of W M_ij M_ji."""
    solved = jnp.matmul(term.expanded(inverse.shape), inverse[None], precision=HIGHEST)
    block = metric.block(term.index, term.index.swapaxes(-1, -2), jnp.finfo(inverse.dtype).dtype)
    labels = range(inverse.ndim)
    weighted = contract(block, ["k", "l", *labels], solved.mT, ["l", *labels], ["k", *labels], solved.dtype)
    return _traces(term.with_data(solved), inverse.shape), jnp.sum(solved * weighted, (0, -2, -1))


def _invert(op: Op, matrices: jax.Array, context: Context) -> list[jax.Array]:
    """Runs an op of `factors`, which takes one batch axis, on matrices that have any number."""
    batch = matrices.shape[:-2]
    results = op(context.kernels, matrix=matrices.reshape(math.prod(batch), *matrices.shape[-2:]))
    return [result.reshape((*batch, *result.shape[1:])) for result in results]


def _laplacian(x: JetArray, inverse: jax.Array, square: MaybeArray) -> MaybeArray:
    """Returns tr(A^-1 L_A) - square."""
    trace = linear(lambda laplacian: jnp.sum(inverse.mT * laplacian, (-2, -1)), x.laplacian)
    return add(trace, linear(jnp.negative, square))


def _by_closed_form(x: JetArray, context: Context) -> _LogDetJet:
    """Computes J = tr(A^-1 J_A) and L = tr(A^-1 L_A) - <tr(A^-1 J_A A^-1 J_A)> in the cheapest way."""
    rows = x.ndim - 2
    columns = x.ndim - 1
    metric = context.metric
    base = base_of(context.metric)
    if isinstance(base, Diagonal):
        found = entries_of(x, context)
        if found is not None:
            is_by_columns, entries = found
            inverse, sign, logarithm = _invert(factors.inverse, x.value, context)
            jacobian, square = by_entries(*entries, inverse.mT if is_by_columns else inverse, base)
            return _LogDetJet(sign, logarithm, jacobian, _laplacian(x, inverse, square))
    if not x.jacobian.terms:
        inverse, sign, logarithm = _invert(factors.inverse, x.value, context)
        return _LogDetJet(sign, logarithm, Jacobian(sign.shape), _laplacian(x, inverse, None))

    slopes = x.jacobian
    if isinstance(metric, Aliased):
        narrowest = min(len(slopes.cover([rows])), len(slopes.cover([columns])))
        if narrowest**2 >= metric.size * x.shape[-1]:
            slopes = metric.aliases.resolved(slopes)
    dense_cost = len(slopes.cover([rows, columns])) * x.shape[-1]
    if len(slopes.cover([columns])) ** 2 < dense_cost:
        inverse, sign, logarithm = _invert(factors.inverse, x.value, context)
        jacobian, square = _by_rows(slopes.single([columns]), inverse, metric)
    elif len(slopes.cover([rows])) ** 2 < dense_cost:
        inverse, sign, logarithm = _invert(factors.inverse, x.value, context)
        transposed = slopes.transpose([*range(rows), columns, rows])
        jacobian, square = _by_rows(transposed.single([columns]), inverse.mT, metric)
    else:
        right, left, sign, logarithm = _invert(factors.split_inverse, x.value, context)
        inverse = jnp.matmul(right, left, precision=HIGHEST)
        jacobian, square = _dense(slopes.single([rows, columns]), right, left, metric)
    if isinstance(metric, Aliased):
        jacobian = metric.aliases.resolved(jacobian)
    return _LogDetJet(sign, logarithm, jacobian, _laplacian(x, inverse, square))


def _by_kernel(x: JetArray, context: Context) -> _LogDetJet | None:
    """Runs the slogdet op, or returns None where the closed form is needed or cheaper."""
    if not x.jacobian.terms or isinstance(x, EdgeJet):
        return None
    index = x.jacobian.cover([x.ndim - 2, x.ndim - 1])
    # Sparse rows or columns make the closed form cheaper than any pass over a dense Jacobian.
    if not support.is_uniform(index) or 2 * len(x.jacobian.cover()) < len(index):
        return None
    weights = operands.diagonal_weights(context.metric, index, jnp.finfo(x.dtype).dtype)
    if weights is None:
        return None
    batch = x.shape[:-2]
    matrices = (math.prod(x.shape[:-2]), *x.shape[-2:])
    arrays = dict(
        matrix=x.value.reshape(matrices),
        jacobian=x.jacobian.onto(index, x.dtype).reshape(len(index), *matrices),
        laplacian=linear(lambda lap: lap.reshape(matrices), x.laplacian),
    )
    parts = {name: linear(jnp.real, array) for name, array in arrays.items()}
    if jnp.iscomplexobj(x.value):
        parts |= {f"{name}_imag": linear(jnp.imag, array) for name, array in arrays.items()}
    sign, logarithm, data, laplacian, *imaginary = slogdet_op(context.kernels, **parts, **weights)
    if imaginary:
        sign, data, laplacian = map(lax.complex, (sign, data, laplacian), imaginary)
    jacobian = Jacobian.of(batch, [Term(data.reshape(len(index), *batch), index[..., 0, 0])])
    return _LogDetJet(sign.reshape(batch), logarithm.reshape(batch), jacobian, laplacian.reshape(batch))


@rule_for("<determinant>")
def determinant(call: Call) -> list[Operand]:
    (x,) = call.jets
    sign, logarithm, jacobian, laplacian = _by_kernel(x, call.context) or _by_closed_form(x, call.context)
    if not jnp.iscomplexobj(sign):
        return [sign, JetArray.of(logarithm, jacobian, laplacian)]

    def imaginary_part(z: jax.Array) -> jax.Array:
        return lax.complex(jnp.zeros_like(z.imag), z.imag)

    angle = JetArray.of(sign, jacobian.map_data(imaginary_part), linear(imaginary_part, laplacian))
    return [
        call.context.compose(Slopes(sign, sign, sign), angle),  # exp(i angle)
        JetArray.of(logarithm, jacobian.map_data(jnp.real), linear(jnp.real, laplacian)),
    ]
