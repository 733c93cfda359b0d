"""Compares K-FAC on helium with Adam, which gets five times the steps and a tuned learning rate.

    python -m benchmarks.kfac_helium [--steps 1000] [--seed 0]

Both train the same FermiNet-like model from the same start, with a cosine decay to zero. The final
models are evaluated on fresh samples, with an error bar over independent walkers.
"""

import argparse
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import flaxlap
import flaxlap.kfac

EXACT = -2.903724
ADAM_RATES = (0.01, 0.02, 0.04, 0.08, 0.16)
KFAC_RATE = 0.1
KFAC_SETTINGS: dict[str, Any] = dict(damping=1e-3, norm_constraint=3e-3, momentum=0.7, curvature_ema=0.8)
WALKERS = 512


class Helium(nnx.Module):
    """log psi for the singlet: two streams of one shared network, and an exponential envelope."""

    def __init__(self, rngs: nnx.Rngs, width: int = 16) -> None:
        self.first = nnx.Linear(8, width, rngs=rngs)
        self.second = nnx.Linear(2 * width, width, rngs=rngs)
        self.out = nnx.Linear(width, 1, use_bias=False, rngs=rngs)
        self.decay = nnx.Param(jnp.ones((), jnp.float32))

    def __call__(self, r: jax.Array) -> jax.Array:
        with_length = lambda v: jnp.concatenate([v, jnp.linalg.norm(v, axis=-1, keepdims=True)], -1)
        own = with_length(r)
        h = jnp.tanh(self.first(jnp.concatenate([own, with_length(r - r[::-1])], -1)))
        h = h + jnp.tanh(self.second(jnp.concatenate([h, h[::-1]], -1)))
        return self.out(h).sum() - self.decay[...] * own[:, 3].sum()


def local_energy(model: Helium, r: jax.Array) -> jax.Array:
    jet = flaxlap.forward_laplacian(model)(r)
    potential = 1 / jnp.linalg.norm(r[0] - r[1]) - (2 / jnp.linalg.norm(r, axis=-1)).sum()
    return potential - (jet.laplacian + (jet.jacobian**2).sum()) / 2


def local_energies(model: Helium, walkers: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(local_energy, model))(walkers)


def walk(model: Helium, walkers: jax.Array, key: jax.Array, moves: int = 10) -> jax.Array:
    """Metropolis moves that sample |psi|^2."""

    def move(state: Any, key: jax.Array) -> tuple[Any, None]:
        (old, old_log), (move_key, accept_key) = state, jax.random.split(key)
        new = old + 0.3 * jax.random.normal(move_key, old.shape, old.dtype)
        new_log = jax.vmap(model)(new)
        accept = jnp.log(jax.random.uniform(accept_key, old_log.shape)) < 2 * (new_log - old_log)
        return (jnp.where(accept[:, None, None], new, old), jnp.where(accept, new_log, old_log)), None

    return jax.lax.scan(move, (walkers, jax.vmap(model)(walkers)), jax.random.split(key, moves))[0][0]


def equilibrated(model: Helium, key: jax.Array) -> jax.Array:
    place_key, walk_key = jax.random.split(key)
    return walk(model, jax.random.normal(place_key, (WALKERS, 2, 3), jnp.float32), walk_key, 500)


def energy_gradient(model: Helium, walkers: jax.Array) -> Any:
    energies = local_energies(model, walkers)
    median = jnp.median(energies)
    reach = 5 * jnp.abs(energies - median).mean()
    clipped = jnp.clip(energies, median - reach, median + reach)
    return nnx.grad(lambda model: 2 * jnp.mean((clipped - clipped.mean()) * jax.vmap(model)(walkers)))(model)


@nnx.jit(static_argnums=(0, 1))
def train(method: str, steps: int, rate: float, key: jax.Array) -> Helium:
    model_key, start_key, key = jax.random.split(key, 3)
    model = Helium(nnx.Rngs(model_key))
    walkers = equilibrated(model, start_key)
    schedule = lambda step: rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2
    optimizer: Any
    if method == "Adam":
        optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    else:
        optimizer = flaxlap.kfac.Optimizer(model, walkers, learning_rate=schedule, **KFAC_SETTINGS)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(state: Any, key: jax.Array) -> Any:
        model, optimizer, walkers = state
        walkers = walk(model, walkers, key)
        batch = [] if method == "Adam" else [walkers]
        optimizer.update(model, energy_gradient(model, walkers), *batch)
        return model, optimizer, walkers

    return run((model, optimizer, walkers), jax.random.split(key, steps))[0]


@nnx.jit(static_argnums=1)
def evaluate(model: Helium, rounds: int, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The energy above the exact one, its standard error, and the variance of the local energy."""

    def measure(walkers: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        walkers = walk(model, walkers, key)
        return walkers, local_energies(model, walkers) - EXACT

    start_key, key = jax.random.split(key)
    _, energies = jax.lax.scan(measure, equilibrated(model, start_key), jax.random.split(key, rounds))
    return energies.mean(), energies.mean(0).std(ddof=1) / WALKERS**0.5, energies.var()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="of each Adam run")
    parser.add_argument("--rounds", type=int, default=2000, help="of each evaluation")
    parser.add_argument("--rates", type=float, nargs="+", default=ADAM_RATES, help="to try for Adam")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    train_key, test_key = jax.random.split(jax.random.key(options.seed))

    def run(method: str, steps: int, rate: float) -> tuple[float, float]:
        energy, error, variance = evaluate(train(method, steps, rate, train_key), options.rounds, test_key)
        print(
            f"{method:<6} {rate:>5} {steps:>6} {1e3 * energy:>13.2f} +- {1e3 * error:.2f} {variance:>16.4f}"
        )
        return 1e3 * float(jnp.nan_to_num(energy, nan=jnp.inf)), 1e3 * float(error)

    print("method  rate  steps  above exact (mHa)     variance (Ha^2)")
    adam, adam_error = min(run("Adam", options.steps, rate) for rate in options.rates)
    kfac, kfac_error = run("K-FAC", options.steps // 5, KFAC_RATE)
    print(f"K-FAC minus the best Adam: {kfac - adam:.2f} +- {math.hypot(kfac_error, adam_error):.2f} mHa")


if __name__ == "__main__":
    main()
