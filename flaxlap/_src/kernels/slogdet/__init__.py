"""The jet of the log-determinant of G matrices, for a diagonal metric."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.kernels import traces
from flaxlap._src.kernels.factors.inverses import split_inverse
from flaxlap._src.kernels.runtime.op import Op, Shapes, any_shape


def _compose(
    traces_of: Callable[..., tuple[jax.Array, ...]],
    matrix: jax.Array,  # [G, N, N]
    jacobian: jax.Array,  # [K, G, N, N]
    laplacian: jax.Array | None = None,  # [G, N, N]
    diagonal: jax.Array | None = None,  # [K]
    **imaginary: jax.Array,  # matrix_imag, jacobian_imag and laplacian_imag, for complex matrices
) -> tuple[jax.Array, ...]:
    """Returns the sign [G], log |det| [G], and the Jacobian [K, G] and Laplacian [G] of log det.

    With M_k = A^-1 J_k: J'_k = tr M_k and L' = tr(A^-1 L) - sum_k w_k tr(M_k M_k). For complex matrices
    these are the real parts, and the imaginary parts of the sign, the Jacobian and the Laplacian follow.
    """
    if imaginary:
        return _from_parts(matrix, jacobian, laplacian, diagonal, imaginary)
    right, left, sign, logarithm = split_inverse(matrix)
    # left @ J @ right has the traces of A^-1 J, and is more accurate near a node.
    half_solved = jnp.einsum("kgij,gjl->kgil", jacobian, right, precision=HIGHEST)
    out_jacobian, squares = traces_of(transposed=left.mT, jacobian=half_solved)
    out_laplacian = -jnp.sum(squares if diagonal is None else squares * diagonal[:, None], 0)
    if laplacian is not None:
        inverse = jnp.matmul(right, left, precision=HIGHEST)
        out_laplacian += jnp.sum(inverse.mT * laplacian, (-2, -1))
    return sign, logarithm, out_jacobian, out_laplacian


def _from_parts(
    matrix: jax.Array,
    jacobian: jax.Array,
    laplacian: jax.Array | None,
    diagonal: jax.Array | None,
    imaginary: Mapping[str, jax.Array],
) -> tuple[jax.Array, ...]:
    """Joins the real and the imaginary parts, computes the jet of the complex matrices, and splits that."""
    matrix = jax.lax.complex(matrix, imaginary["matrix_imag"])
    jacobian = jax.lax.complex(jacobian, imaginary["jacobian_imag"])
    if laplacian is not None:
        laplacian = jax.lax.complex(laplacian, imaginary["laplacian_imag"])
    if diagonal is not None:
        diagonal = diagonal.astype(matrix.dtype)
    sign, logarithm, jacobian, laplacian = _compose(traces.reference, matrix, jacobian, laplacian, diagonal)
    return sign.real, logarithm, jacobian.real, laplacian.real, sign.imag, jacobian.imag, laplacian.imag


def _with_traces_kernel(kernels: str, **operands: jax.Array) -> tuple[jax.Array, ...]:
    return _compose(functools.partial(traces.traces, kernels), **operands)


def _fits_gpu(largest: int, shapes: Shapes) -> bool:
    return "matrix_imag" not in shapes and shapes["matrix"][1] <= largest


def _shapes_to_check(size: int) -> Shapes:
    slots = 5
    matrices = (2, size, size)
    return dict(matrix=matrices, jacobian=(slots, *matrices), laplacian=matrices, diagonal=(slots,))


def _admissible(name: str, x: np.ndarray) -> np.ndarray:
    """Makes a matrix well conditioned, with its pivots off the diagonal."""
    if name != "matrix":
        return x
    return 0.05 * x + np.roll(np.eye(x.shape[-1]), 1, 0)


slogdet = Op(
    "slogdet",
    ("matrix", "jacobian", "laplacian", "diagonal", "matrix_imag", "jacobian_imag", "laplacian_imag"),
    functools.partial(_compose, traces.reference),
    # The limit for CUDA is kMaxSize in cuda.cu. That for ROCm is what fits in 64 KiB of shared memory.
    accepts={
        "cpu": any_shape,
        "cuda": functools.partial(_fits_gpu, 64),
        "rocm": functools.partial(_fits_gpu, 60),
    },
    composition=_with_traces_kernel,
    checks=[_shapes_to_check(7), _shapes_to_check(20)],
    admissible=_admissible,
)
