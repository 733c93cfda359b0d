"""The closed form of the log-determinant."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, add, linear
from flaxlap._src.algebra.metric import HIGHEST, Metric
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Context, rule_for
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.slogdet import invert
from flaxlap._src.kernels.slogdet import slogdet as slogdet_op


def _trace_of_square(term: Term, inverse: jax.Array, metric: Metric) -> jax.Array:
    """sum_kl W_kl tr(A^-1 J_k A^-1 J_l), for an index that is constant within each matrix."""
    solved = jnp.matmul(inverse[None], term.expanded(inverse.shape), precision=HIGHEST)
    return jnp.sum(solved.mT * metric.lower(term.with_data(solved), term.index), (0, -2, -1))


def _trace_of_square_by_rows(term: Term, inverse: jax.Array, metric: Metric) -> jax.Array:
    """The same, where each row has inputs of its own: with M = J A^-1, the sum of W M_ij M_ji."""
    solved = jnp.matmul(term.expanded(inverse.shape), inverse[None], precision=HIGHEST)
    block = metric.block(term.index, term.index.swapaxes(-1, -2), jnp.finfo(inverse.dtype).dtype)
    labels = range(inverse.ndim)
    weighted = contract(block, ["k", "l", *labels], solved.mT, ["l", *labels], ["k", *labels], solved.dtype)
    return jnp.sum(solved * weighted, (0, -2, -1))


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


def _slogdet_by_kernel(x: JetArray, context: Context) -> list[Operand] | None:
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
    jet = JetArray.of(logarithm.reshape(batch), Jacobian.of(batch, [term]), laplacian.reshape(batch))
    return [sign.reshape(batch), jet]


@rule_for("<determinant>")
def determinant(call: Call) -> list[Operand]:
    (x,) = call.jets
    if results := _slogdet_by_kernel(x, call.context):
        return results
    sign, logarithm = call.primals()
    jacobian, laplacian = _log_determinant(x, call.context.metric)
    if not jnp.iscomplexobj(sign):
        return [sign, JetArray.of(logarithm, jacobian, laplacian)]

    def imaginary_part(z: jax.Array) -> jax.Array:
        return lax.complex(jnp.zeros_like(z.imag), z.imag)

    angle = JetArray.of(sign, jacobian.map_data(imaginary_part), linear(imaginary_part, laplacian))
    return [
        Slopes(sign, sign, sign).of(angle, call.context),  # exp(i angle)
        JetArray.of(logarithm, jacobian.map_data(jnp.real), linear(jnp.real, laplacian)),
    ]
