"""A small FermiNet whose cusps are exact, so that the network only has to learn what is smooth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Linear = functools.partial(nnx.Linear, param_dtype=float)  # float64 under JAX_ENABLE_X64


def soft_length(vectors: jax.Array, core: float | jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(vectors**2, -1) + core**2)


class Orbitals(nnx.Module):
    """The determinants of the electrons of one spin."""

    def __init__(
        self, count: int, charges: np.ndarray, width: int, determinants: int, rngs: nnx.Rngs
    ) -> None:
        # Orbital k starts about the k-th tightest shell: n on each atom has the decay rate Z / n^2.
        rates = np.array([charges / n**2 for n in (1, 2, 2, 2, 2, *[3] * count)])
        shells, atoms = np.unravel_index(np.argsort(-rates, None, kind="stable")[:count], rates.shape)
        weights = np.where(np.arange(len(charges))[:, None] == atoms, 1.0, 0.2)
        decay = np.where(weights == 1, np.maximum(rates[shells, atoms], 0.7), charges[:, None])
        self.weights = nnx.Param(jnp.tile(weights, determinants))
        self.log_decay = nnx.Param(jnp.tile(np.log(decay), determinants))
        small, ones = nnx.initializers.normal(0.3 / width**0.5), nnx.initializers.ones
        self.linear = Linear(width, determinants * count, kernel_init=small, bias_init=ones, rngs=rngs)

    def __call__(self, h: jax.Array, distances: jax.Array) -> tuple[jax.Array, jax.Array]:
        envelopes = self.weights[...] * jnp.exp(-jnp.exp(self.log_decay[...]) * distances[..., None])
        orbitals = self.linear(h) * envelopes.sum(1)
        return jnp.linalg.slogdet(orbitals.reshape(len(h), -1, len(h)).swapaxes(0, 1))


class Network(nnx.Module):
    """log |psi| of positions r[electrons, 3], of which the first `up` have spin up."""

    def __init__(
        self,
        charges: np.ndarray,
        nuclei: np.ndarray,
        up: int,
        down: int,
        rngs: nnx.Rngs,
        width: int = 32,
        pair_width: int = 8,
        depth: int = 2,
        determinants: int = 4,
    ) -> None:
        # On some Pythons NNX takes an unmarked array that is made under `jit` for a static value.
        self.charges = nnx.data(jnp.asarray(charges, float))
        self.nuclei = nnx.data(jnp.asarray(nuclei, float))
        self.spins = ((0, up), (up, up + down)) if down else ((0, up),)
        inputs = [4 * len(charges)] + [width] * (depth - 1)
        sizes = [own + len(self.spins) * (own + pair_width) for own in inputs]
        self.single = nnx.List(Linear(size, width, rngs=rngs) for size in sizes)
        self.pair = nnx.List(Linear(size, pair_width, rngs=rngs) for size in [4] + [pair_width] * (depth - 1))
        self.orbitals = nnx.List(Orbitals(b - a, charges, width, determinants, rngs) for a, b in self.spins)
        self.jastrow = Linear(width, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def cusps(self, r: jax.Array, distances: jax.Array) -> jax.Array:
        """Has slope -Z at a nucleus, and 1/2 where two electrons meet, or 1/4 if their spins are alike."""
        nuclear = self.charges * (distances - soft_length(r[:, None] - self.nuclei, 0))
        i, j = np.triu_indices(len(r), 1)
        up = self.spins[0][1]
        slopes = np.where((i < up) == (j < up), 0.25, 0.5)
        return nuclear.sum() - jnp.sum(slopes * 4 / (2 + soft_length(r[i] - r[j], 0)))

    def __call__(self, r: jax.Array) -> jax.Array:
        offsets, gaps = r[:, None] - self.nuclei, r[:, None] - r
        distances = soft_length(offsets, 1 / self.charges)
        h = jnp.concatenate([offsets, distances[..., None]], -1).reshape(len(r), -1) / 2
        g = jnp.concatenate([gaps, soft_length(gaps, 0.5)[..., None]], -1) / 2
        for depth, (single, pair) in enumerate(zip(self.single, self.pair)):
            g = jnp.tanh(pair(g)) + (g if depth else 0)
            means = [jnp.broadcast_to(h[a:b].mean(0), h.shape) for a, b in self.spins]
            pairs = [g[a:b].mean(0) for a, b in self.spins]
            h = jnp.tanh(single(jnp.concatenate([h, *means, *pairs], -1))) + (h if depth else 0)
        signs, logs = zip(*(own(h[a:b], distances[a:b]) for own, (a, b) in zip(self.orbitals, self.spins)))
        log_sum, _ = jax.nn.logsumexp(sum(logs), b=functools.reduce(jnp.multiply, signs), return_sign=True)
        return log_sum + self.jastrow(h).sum() + self.cusps(r, distances)
