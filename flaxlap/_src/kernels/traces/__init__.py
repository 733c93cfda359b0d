"""The costly part of a determinant's jet, for matrices whose inverse exceeds a GPU's shared memory."""

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.kernels.runtime.op import Op

_MAX_SIZE = 256  # This equals kMaxSize in cuda.cu.


def reference(
    transposed: jax.Array,  # [G, N, N], the transpose of a matrix B
    jacobian: jax.Array,  # [K, G, N, N]
) -> tuple[jax.Array, jax.Array]:
    """Returns tr M and tr(M M), each [K, G], for M = B J."""
    solved = jnp.einsum("gji,kgjl->kgil", transposed, jacobian, precision=HIGHEST)
    return jnp.trace(solved, axis1=-2, axis2=-1), jnp.sum(solved * solved.mT, (-2, -1))


traces = Op(
    "traces",
    ("transposed", "jacobian"),
    reference,
    accepts={"cuda": lambda shapes: shapes["transposed"][1] <= _MAX_SIZE},
    has_run=lambda shapes: False,
    checks=[dict(transposed=(2, n, n), jacobian=(3, 2, n, n)) for n in (67, 100)],
)
