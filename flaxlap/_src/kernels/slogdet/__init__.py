"""The jet of the log-determinant of G matrices, for a diagonal metric."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels import traces
from flaxlap._src.kernels.factors.inverses import split_inverse
from flaxlap._src.kernels.runtime.op import Op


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
        parts = dict(matrix=matrix, jacobian=jacobian, laplacian=laplacian)
        whole = {
            name: jax.lax.complex(x, imaginary[f"{name}_imag"]) for name, x in parts.items() if x is not None
        }
        weights = None if diagonal is None else diagonal.astype(whole["matrix"].dtype)
        sign, logarithm, moved, total = _compose(traces.reference, **whole, diagonal=weights)
        return sign.real, logarithm, moved.real, total.real, sign.imag, moved.imag, total.imag
    right, left, sign, logarithm = split_inverse(matrix)
    # left @ J @ right has the traces of A^-1 J, and is more accurate near a node.
    half_solved = jnp.einsum("kgij,gjl->kgil", jacobian, right, precision=HIGHEST)
    moved, squares = traces_of(transposed=left.mT, jacobian=half_solved)
    total = -jnp.sum(squares if diagonal is None else squares * diagonal[:, None], 0)
    if laplacian is not None:
        inverse = jnp.matmul(right, left, precision=HIGHEST)
        total += jnp.sum(inverse.mT * laplacian, (-2, -1))
    return sign, logarithm, moved, total


def _with_traces_kernel(kernels: str, **operands: jax.Array) -> tuple[jax.Array, ...]:
    return _compose(functools.partial(traces.traces, kernels), **operands)


def _fits_gpu(largest: int, shapes: Mapping[str, Shape]) -> bool:
    known = {"matrix", "jacobian", "laplacian", "diagonal"}
    return shapes.keys() <= known and shapes["matrix"][1] <= largest


slogdet = Op(
    "slogdet",
    ("matrix", "jacobian", "laplacian", "diagonal", "matrix_imag", "jacobian_imag", "laplacian_imag"),
    functools.partial(_compose, traces.reference),
    # kMaxSize in cuda.cu, and what fits in AMD's 64 KiB of shared memory.
    accepts={
        "cpu": lambda shapes: True,
        "cuda": functools.partial(_fits_gpu, 64),
        "rocm": functools.partial(_fits_gpu, 60),
    },
    composition=_with_traces_kernel,
    checks=[
        dict(matrix=(2, n, n), jacobian=(5, 2, n, n), laplacian=(2, n, n), diagonal=(5,)) for n in (7, 20)
    ],
    # Well conditioned, with the pivots off the diagonal.
    admissible=lambda name, x: 0.05 * x + np.roll(np.eye(x.shape[-1]), 1, 0) if name == "matrix" else x,
)
