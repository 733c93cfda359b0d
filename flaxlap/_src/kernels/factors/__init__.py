"""Factors of small matrices. LAPACK's threads would spin afterwards, on the cores that XLA needs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.kernels.factors import inverses
from flaxlap._src.kernels.runtime.op import Op

_LARGEST = 512  # these kernels are not blocked, so two matrices should fit in the second-level cache


def _orthonormal(matrix: jax.Array) -> tuple[jax.Array]:
    """Rows, of which the first k span the first k of `matrix`."""
    return (jnp.linalg.qr(matrix.mT)[0].mT,)


def _cholesky(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The U of matrix = U^T U, and its inverse. They hold NaN if there is none."""
    upper = lax.linalg.cholesky(matrix, symmetrize_input=False).mT
    return upper, lax.linalg.triangular_solve(
        upper, jnp.eye(upper.shape[-1], dtype=upper.dtype)[None] + 0 * upper
    )


def _op(name: str, reference: Callable[..., tuple[jax.Array, ...]]) -> Op:
    """Returns an op that takes matrix[G, N, N]."""
    return Op(name, ("matrix",), reference, accepts={"cpu": lambda shapes: shapes["matrix"][1] <= _LARGEST})


inverse = _op("inverse", inverses.whole_inverse)
split_inverse = _op("split_inverse", inverses.split_inverse)
orthonormal = _op("orthonormal", _orthonormal)
cholesky = _op("cholesky", _cholesky)
