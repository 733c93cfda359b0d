"""Writes a symmetric block W as V diag(scales) V^T, in a way that the units of its coordinates do not affect.

Eigenvectors would add coordinates of unlike units to each other. Elimination adds to one coordinate only the
multiple of another that W itself gives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# An indefinite block is refused if its diagonal is the difference of terms this many times as large.
_MAX_GROWTH = 8
# What elimination leaves of an entry counts as zero below this many rounding errors.
_ROUNDING = 4


class Diagonalised(NamedTuple):
    scales: jax.Array  # It has shape [..., d].
    directions: jax.Array  # This is V, of shape [..., d, d].
    inverse: jax.Array  # This is the inverse of V.
    is_stable: jax.Array  # False if the other fields do not give W to full accuracy.


def _diagonalise_one(block: jax.Array) -> Diagonalised:
    size = len(block)
    identity = jnp.eye(size, dtype=block.dtype) + jnp.zeros_like(block)
    lengths = jnp.sqrt(abs(jnp.diagonal(block)))
    noise = _ROUNDING * float(jnp.finfo(block.dtype).eps) * jnp.outer(lengths, lengths)

    def eliminate(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rest, scales, directions, inverse = state
        diagonal = jnp.diagonal(rest)
        is_pivot = jnp.arange(size) == jnp.argmax(abs(diagonal))
        pivot = jnp.where(is_pivot, diagonal, 0).sum()
        column = jnp.where(is_pivot[None], rest, 0).sum(1)
        multiples = jnp.where(is_pivot | (pivot == 0), 0, column / jnp.where(pivot == 0, 1, pivot))

        is_done = (is_pivot[:, None] | is_pivot[None]) & (pivot != 0)
        rest = jnp.where(is_done, 0, rest - jnp.outer(multiples, column))
        # A pivot that is only rounding error would give multiples of any size.
        rest = jnp.where(abs(rest) <= noise, 0, rest)
        scales += jnp.where(is_pivot, pivot, 0)
        directions += jnp.where(is_pivot[None], multiples[:, None], 0)
        inverse -= jnp.outer(multiples, jnp.where(is_pivot[:, None], inverse, 0).sum(0))
        return rest, scales, directions, inverse

    start = block, jnp.zeros_like(lengths), identity, identity
    rest, scales, directions, inverse = lax.fori_loop(0, size, eliminate, start)
    terms = jnp.sum(directions * abs(scales)[None] * directions, 1)
    is_stable = jnp.all(rest == 0) & jnp.all(terms <= _MAX_GROWTH * abs(jnp.diagonal(block)))
    return Diagonalised(scales, directions, inverse, is_stable)


@jax.jit
def diagonalise(blocks: jax.Array) -> Diagonalised:
    """Takes blocks of shape [N, d, d]. Those that are semidefinite are always stable."""
    found = jax.vmap(_diagonalise_one)(blocks)
    return found._replace(is_stable=found.is_stable.all())
