"""The Pfaffian, written so that all of its derivatives are taken through a determinant.

The square of the Pfaffian is the determinant, so the two differ only by a root and a choice of sign. That
choice has no derivatives, so the elimination that makes it runs on values alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flaxlap._src import errors


class _PivotState(NamedTuple):
    """The state of an elimination that removes two rows and the same two columns in each step."""

    matrix: jax.Array  # What is left to eliminate. The removed rows and columns hold rounding errors.
    is_left: jax.Array  # Which rows are left.
    sign: jax.Array  # The sign or phase of the Pfaffian, as far as the removed rows give it.


def _eliminate_pair(state: _PivotState, _: None) -> tuple[_PivotState, None]:
    """Removes the rows and columns of the largest entry. Any smaller pivot might be a rounding error."""
    matrix, is_left, sign = state
    order = len(matrix)
    rows = jnp.arange(order)
    is_candidate = is_left[:, None] & is_left[None] & (rows[:, None] < rows[None])
    sizes = jnp.abs(matrix.real) + jnp.abs(matrix.imag)
    first, second = jnp.divmod(jnp.argmax(jnp.where(is_candidate, sizes, -1)), order)
    first_row = matrix[first]
    second_row = matrix[second]
    pivot = first_row[second]

    # Moving the two rows next to each other flips the sign once for each row that is left between them.
    rows_between = jnp.sum(is_left & (first < rows) & (rows < second))
    flip = 1 - 2 * (rows_between % 2)
    sign = sign * flip.astype(sign.dtype) * jnp.sign(pivot)

    multipliers = first_row / jnp.where(pivot == 0, 1, pivot)
    update = second_row[:, None] * multipliers[None]
    is_left = is_left & (rows != first) & (rows != second)
    return _PivotState(matrix + (update - update.T), is_left, sign), None


@jax.jit
def _sign_by_elimination(matrices: jax.Array) -> jax.Array:
    """Returns the sign or phase of the Pfaffian of each antisymmetric matrix, or zero if it is singular."""
    if matrices.ndim > 2:
        return jax.vmap(_sign_by_elimination)(matrices)
    start = _PivotState(matrices, jnp.ones_like(matrices[0], bool), jnp.ones_like(matrices[0, 0]))
    end, _ = lax.scan(_eliminate_pair, start, length=len(matrices) // 2)
    return end.sign


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise errors.ArgumentValueError(
            f"`slogpfaffian` got the shape {shape} at {errors.source_line()}, which is not that of square "
            "matrices. Give an array [..., N, N]."
        )
    if shape[-1] % 2:
        raise errors.ArgumentValueError(
            f"`slogpfaffian` got matrices of the odd order {shape[-1]} at {errors.source_line()}, whose "
            "Pfaffian is always zero. Add a row and a column, as for an unpaired orbital."
        )


def slogpfaffian(a: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the sign and the logarithm of the Pfaffian of (a - a^T) / 2, as `jnp.linalg.slogdet` does.

    Its derivatives are half of those of the log-determinant, and use the same closed forms and kernels.

    Args:
        a: Real or complex matrices of shape `[..., N, N]`, for an even N.

    Returns:
        The sign and log |Pf|, each of shape `[...]`. The sign of a complex matrix is a phase, and has
        derivatives. A singular matrix gives 0 and `-inf`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> sign, log = flaxlap.nn.slogpfaffian(jnp.array([[0.0, -1.0], [1.0, 0.0]]))
        >>> float(sign), float(log)
        (-1.0, 0.0)
    """
    a = jnp.asarray(a)
    _check_shape(a.shape)
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        a = a.astype(float)
    if jnp.finfo(a.dtype).bits < 32:
        # JAX has no factorisation in half precision.
        sign, logarithm = slogpfaffian(a.astype(jnp.float32))
        return sign.astype(a.dtype), logarithm.astype(a.dtype)
    if a.size == 0:
        batch_shape = a.shape[:-2]
        return jnp.ones(batch_shape, a.dtype), jnp.zeros(batch_shape, a.real.dtype)

    antisymmetric = (a - a.mT) / 2
    determinant_sign, log_determinant = jnp.linalg.slogdet(antisymmetric)
    sign = _sign_by_elimination(lax.stop_gradient(antisymmetric))

    # Rounding may show a singular matrix to only one of the two factorisations, so each informs the other.
    is_regular = sign != 0
    logarithm = log_determinant / 2 + jnp.log(is_regular.astype(log_determinant.dtype))
    if not jnp.iscomplexobj(a):
        return sign * jnp.abs(determinant_sign), logarithm
    # This quotient is 1 but for rounding, so its root is smooth. It brings in the phase's derivatives.
    quotient = determinant_sign * jnp.conj(sign * sign)
    return sign * jnp.sqrt(quotient), logarithm
