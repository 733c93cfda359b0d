"""Factors of small matrices. LAPACK's threads would spin afterwards, on the cores that XLA needs."""

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.kernels.runtime.op import Op

_LARGEST = 512  # these kernels are not blocked, so two matrices should fit in the second-level cache


def invert(matrix: jax.Array) -> jax.Array:
    """`jnp.linalg.inv` cannot be batched over an explicit mesh axis, because its identity is not."""
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return jnp.linalg.solve(matrix, identity + 0 * lax.stop_gradient(matrix))


def _inverse(matrix: jax.Array) -> tuple[jax.Array, ...]:
    """The inverse, the sign and log |det|."""
    return invert(matrix), *jnp.linalg.slogdet(matrix)


def _orthonormal(matrix: jax.Array) -> tuple[jax.Array]:
    """Rows, of which the first k span the first k of `matrix`."""
    return (jnp.linalg.qr(matrix.mT)[0].mT,)


def _cholesky(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The U of matrix = U^T U, and its inverse. They hold NaN if there is none."""
    upper = lax.linalg.cholesky(matrix, symmetrize_input=False).mT
    return upper, lax.linalg.triangular_solve(
        upper, jnp.eye(upper.shape[-1], dtype=upper.dtype)[None] + 0 * upper
    )


# Each takes matrix[G, N, N].
inverse, orthonormal, cholesky = (
    Op(name, ("matrix",), reference, accepts={"cpu": lambda shapes: shapes["matrix"][1] <= _LARGEST})
    for name, reference in dict(inverse=_inverse, orthonormal=_orthonormal, cholesky=_cholesky).items()
)
