"""The local kinetic energy of a FermiNet for N2, by flaxlap and by nested autodiff."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flaxlap

NUCLEI = np.array([[0.0, 0.0, -1.034], [0.0, 0.0, 1.034]], np.float32)  # bohr
ELECTRONS, WALKERS = 14, 16


class FermiNet(nnx.Module):
    """log |psi| of 7 up and 7 down electrons. It is ordinary NNX code."""

    def __init__(
        self, rngs: nnx.Rngs, one: int = 256, two: int = 32, depth: int = 4, determinants: int = 16
    ) -> None:
        ones, twos = [4 * len(NUCLEI)] + [one] * (depth - 1), [4] + [two] * (depth - 1)
        self.single = nnx.List(nnx.Linear(3 * a + 2 * b, one, rngs=rngs) for a, b in zip(ones, twos))
        self.double = nnx.List(nnx.Linear(b, two, rngs=rngs) for b in twos[:-1])
        self.orbitals = nnx.List(nnx.Linear(one, determinants * ELECTRONS, rngs=rngs) for _ in range(2))
        self.decay = nnx.Param(jnp.ones((len(NUCLEI), determinants * ELECTRONS)))

    def __call__(self, r: jax.Array) -> jax.Array:
        eye = jnp.eye(ELECTRONS)[..., None]
        to_nuclei, to_electrons = r[:, None] - NUCLEI, r[:, None] - r[None]
        radii = jnp.linalg.norm(to_nuclei, axis=-1, keepdims=True)
        distances = jnp.linalg.norm(to_electrons + eye, axis=-1, keepdims=True) * (1 - eye)
        h = jnp.concatenate([to_nuclei, radii], -1).reshape(ELECTRONS, -1)
        g = jnp.concatenate([to_electrons, distances], -1)
        for i, single in enumerate(self.single):
            means = [jnp.broadcast_to(spin.mean(0), h.shape) for spin in jnp.split(h, 2)]
            pairs = [spin.mean(0) for spin in jnp.split(g, 2)]
            h = residual(h, jnp.tanh(single(jnp.concatenate([h, *means, *pairs], -1))))
            if i < len(self.double):
                g = residual(g, jnp.tanh(self.double[i](g)))
        orbitals = jnp.concatenate([layer(spin) for layer, spin in zip(self.orbitals, jnp.split(h, 2))])
        orbitals *= jnp.exp(-radii * self.decay[...]).sum(1)
        signs, logs = jnp.linalg.slogdet(orbitals.reshape(ELECTRONS, -1, ELECTRONS).swapaxes(0, 1))
        return jax.nn.logsumexp(logs, b=signs, return_sign=True)[0]


def residual(old: jax.Array, new: jax.Array) -> jax.Array:
    return (old + new) / 2**0.5 if old.shape == new.shape else new


def by_flaxlap(model: FermiNet, r: jax.Array) -> jax.Array:
    jet = flaxlap.forward_laplacian(model)(r)
    return -0.5 * (jet.laplacian + jnp.sum(jet.jacobian**2))


def by_nested_autodiff(model: FermiNet, r: jax.Array) -> jax.Array:
    gradient, push = jax.linearize(jax.grad(model), r)
    hessian = jax.vmap(push)(jnp.eye(r.size).reshape(-1, *r.shape))
    return -0.5 * (jnp.trace(hessian.reshape(r.size, r.size)) + jnp.sum(gradient**2))


def timed(kinetic: Callable[..., jax.Array], model: FermiNet, walkers: jax.Array) -> tuple[jax.Array, float]:
    run = jax.jit(flaxlap.chunked_vmap(kinetic, in_axes=(None, 0)))
    seconds = []
    for _ in range(4):  # the first run compiles
        start = time.perf_counter()
        energies = run(model, walkers).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return energies, min(seconds)


def main() -> None:
    model = FermiNet(nnx.Rngs(0))
    walkers = jax.random.normal(jax.random.key(1), (WALKERS, ELECTRONS, 3))
    kernel = next(row.kernel for row in flaxlap.explain(model, walkers[0]).rows if row.path == "single/1")
    print(f"FermiNet for N2, {WALKERS} walkers, float32. Kernels of a hidden layer: {kernel}")
    ours, our_seconds = timed(by_flaxlap, model, walkers)
    with jax.default_matmul_precision("highest"):
        theirs, their_seconds = timed(by_nested_autodiff, model, walkers)
    print(f"flaxlap          {1e3 * our_seconds:8.1f} ms   kinetic energies {np.asarray(ours[:3])} ... Ha")
    print(
        f"nested autodiff  {1e3 * their_seconds:8.1f} ms   kinetic energies {np.asarray(theirs[:3])} ... Ha"
    )
    print(f"median relative difference {jnp.median(jnp.abs(ours / theirs - 1)):.1e}")


if __name__ == "__main__":
    main()
