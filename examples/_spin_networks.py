"""Wave functions of spinors u[sites, 2]. Each returns log psi, for a psi that is linear in each site."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def isometries(key: jax.Array, shape: tuple[int, ...], dtype: type) -> jax.Array:
    return jnp.linalg.qr(jax.random.normal(key, shape, dtype))[0]


class Tree(nnx.Module):
    """A tree of bilinear merges."""

    def __init__(self, sites: int, rank: int, rngs: nnx.Rngs) -> None:
        self.leaves = 1 << (sites - 1).bit_length()
        self.merges = nnx.List()
        nodes, size = self.leaves // 2, 2
        while nodes:
            kept = min(rank, size * size) if nodes > 1 else 1
            options = dict(kernel_init=isometries, param_dtype=float, rngs=rngs)
            self.merges.append(nnx.Einsum("pnk,nkj->pnj", (nodes, size * size, kept), **options))
            nodes, size = nodes // 2, kept

    def __call__(self, u: jax.Array) -> jax.Array:
        u, log_scale = jnp.pad(u, [(0, self.leaves - len(u)), (0, 0)], constant_values=1), 0.0
        for merge in self.merges:
            pairs = (u[0::2, :, None] * u[1::2, None, :]).reshape(len(u) // 2, -1)
            u = jax.lax.complex(*merge(jnp.stack([pairs.real, pairs.imag])))
            # Any constant would cancel; this one keeps the numbers near 1.
            scale = jax.lax.stop_gradient(jnp.linalg.norm(u, axis=1, keepdims=True))
            u, log_scale = u / scale, log_scale + jnp.log(scale).sum()
        return jnp.log(u[0, 0]) + log_scale


class Pairs(nnx.Module):
    """Resonating valence bonds: the Pfaffian of f_ij times the singlet of sites i and j.

    That sums over all ways to pair the sites. So the total spin is 0, and unlike in a tree no rank limits the
    entanglement across a cut.
    """

    def __init__(self, sites: int, rngs: nnx.Rngs) -> None:
        # Real amplitudes would have to pass through zero to find their signs.
        self.amplitudes = nnx.Param(jax.random.normal(rngs.params(), (sites * (sites - 1) // 2,), complex))

    def __call__(self, u: jax.Array) -> jax.Array:
        f = jnp.zeros((len(u), len(u)), u.dtype).at[np.triu_indices(len(u), 1)].set(self.amplitudes[...])
        up_down = jnp.outer(u[:, 0], u[:, 1])
        phase, log_size = jnp.linalg.slogdet((f + f.T) * (up_down - up_down.T))
        # The determinant is the Pfaffian's square. The sign that is lost has no derivative and no weight.
        return (log_size + jnp.log(phase)) / 2
