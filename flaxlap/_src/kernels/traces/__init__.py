"""The costly part of a determinant's jet, for matrices whose inverse exceeds a GPU's shared memory."""

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.kernels.runtime.op import Op


def reference(
    transposed: jax.Array,  # [G, N, N], the transpose of a matrix B
    jacobian: jax.Array,  # [K, G, N, N]
) -> tuple[jax.Array, jax.Array]:
    """Returns tr M and tr(M M), each [K, G], for M = B J."""
    moved = jnp.einsum("gji,kgjl->kgil", transposed, jacobian, precision=HIGHEST)
    return jnp.trace(moved, axis1=-2, axis2=-1), jnp.sum(moved * moved.mT, (-2, -1))


traces = Op(
    "traces",
    ("transposed", "jacobian"),
    reference,
    accepts={"cuda": lambda shapes: shapes["transposed"][1] <= 256},  # kMaxSize in cuda.cu
    has_run=lambda shapes: False,
    checks=[dict(transposed=(2, n, n), jacobian=(3, 2, n, n)) for n in (67, 100)],
)
