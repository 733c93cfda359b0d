"""Attention whose scores each depend on few inputs, as when queries and keys belong to one particle each.

The probabilities P depend on all inputs, but only through their normalisation. So the result is written as a
quotient N / D, with N = sum_j E_j v_j and D = sum_j E_j, where E = exp(S) is scaled to have the value P. The
Jacobian of E is as narrow as that of the scores S. That leaves one product with a wide Jacobian, P J_v, where
the general form has three.

The arrays have the layouts of the attention kernel, with its batch axis in front.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, Operand, add, linear, times
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.groups.multilinear import bilinear
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.runtime.sums import summed_beside


def _centred(jacobian: Jacobian, probabilities: jax.Array) -> Jacobian:
    """Subtracts the mean over the keys, from those terms in which all keys have the same directions.

    The softmax ignores such a shift. Left in, its square would have to cancel between N and D.
    """
    terms = []
    for term in jacobian.terms:
        if term.index.shape[-1] == 1:
            mean = jnp.sum(probabilities[None] * term.data, -1, keepdims=True)
            terms.append(term.with_data(term.data - mean))
        else:
            terms.append(term)
    return Jacobian(jacobian.shape, tuple(terms))


def _sum_over_keys(weights: JetArray) -> Derivatives:
    """Sums [batch, heads, queries, keys] over the keys, and lays that out as [batch, queries, heads, 1]."""
    batch, heads, queries, _ = weights.shape
    shape = (batch, queries, heads, 1)
    jacobian = weights.jacobian.sum([3]).transpose([0, 2, 1]).reshape(shape)
    laplacian = linear(lambda lap: lap.sum(3).transpose(0, 2, 1).reshape(shape), weights.laplacian)
    return jacobian, laplacian


def _with_inner_product(a: Jacobian, b: Jacobian, context: Context) -> Derivatives:
    """Returns `a` and <a, W b>, from one pass if `a` is stored in full."""
    term = a.full_term
    if term is None or not b.terms:
        return a, context.metric.inner(a, b)
    parts = [context.metric.lower(other, term.index) for other in b.terms]
    lowered = functools.reduce(jnp.add, parts)
    data, product = summed_beside(term.data, term.data * lowered)
    return Jacobian(a.shape, (term.with_data(data),)), product


def mix(
    probabilities: jax.Array,
    scores: JetArray,
    mask: jax.Array | None,
    values: Operand,
    result: jax.Array,
    precision: PrecisionLike,
    context: Context,
) -> Derivatives:
    """Returns the derivatives of `result`, which is probabilities @ values.

    With D = 1, they are J = J_N - result J_D and L = L_N - result L_D - 2 <J, W J_D>.
    """
    jacobian = scores.jacobian
    laplacian = scores.laplacian
    if mask is not None:
        jacobian = jacobian.where(mask)
        laplacian = linear(lambda lap: jnp.where(mask, lap, 0), laplacian)
    shifted = JetArray(scores.value, _centred(jacobian, probabilities), laplacian)
    weights = context.compose(Slopes(probabilities, probabilities, probabilities), shifted)

    sizes: dict[Label, int] = dict(zip("bhijbjhe", weights.shape + values.shape))
    einsum = Einsum(("bhij", "bjhe"), "bihe", sizes, result.dtype, precision)
    top_jacobian, top_laplacian = bilinear(einsum, [weights, values], context)
    bottom_jacobian, bottom_laplacian = _sum_over_keys(weights)

    jacobian = (top_jacobian + bottom_jacobian.scale(-result)).compact(result.shape)
    jacobian, crossed = _with_inner_product(jacobian, bottom_jacobian, context)
    laplacian = add(top_laplacian, times(-result, bottom_laplacian), linear(lambda x: -2 * x, crossed))
    return jacobian, laplacian
