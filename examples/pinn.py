"""Poisson's equation in the 100-dimensional unit ball: -Laplacian u = f inside, and u = 0 on the sphere.

The network sees f alone. The solution, from which f is worked out by hand, only measures the error.

python examples/pinn.py
python examples/pinn.py --optimizer gauss_newton
"""

import pathlib

import _plot
import _runs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from absl import app, flags, logging
from flax import nnx

import flaxlap

STEPS = {"adam": 9000, "gauss_newton": 1500}

flags.DEFINE_enum("optimizer", "adam", [*STEPS], "Gauss-Newton takes fewer steps, and dearer ones.")
flags.DEFINE_integer("dimensions", 100, "Of the ball.", lower_bound=1)
flags.DEFINE_integer("steps", None, f"Training steps. By default {STEPS}.", lower_bound=1)
flags.DEFINE_integer("batch", 128, "New points in each step.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the parameters and the points.")
flags.DEFINE_string("output", "runs/pinn", "The folder for the plot.")
FLAGS = flags.FLAGS

PHASES = np.arange(4.0)


def waves(dimensions: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(len(PHASES), dimensions))


def solution(x: jax.Array) -> jax.Array:
    return (1 - x @ x) * jnp.sin(waves(len(x)) @ x + PHASES).sum()


def source(x: jax.Array) -> jax.Array:
    k = waves(len(x))
    sines, cosines = jnp.sin(k @ x + PHASES), jnp.cos(k @ x + PHASES)
    return (2 * len(x) + (1 - x @ x) * (k * k).sum(1)) @ sines + 4 * (k @ x) @ cosines


class Network(nnx.Module):
    """An MLP, times a factor that meets the boundary condition."""

    def __init__(self, dimensions: int, rngs: nnx.Rngs, width: int = 32) -> None:
        self.first = nnx.Linear(dimensions, width, bias_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.out = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = nnx.silu(self.first(x * len(x) ** 0.5 / 4))
        return (1 - x @ x) * self.out(nnx.silu(self.second(h)))[0]


def points(key: jax.Array, count: int, spread: int) -> jax.Array:
    """Random directions, with radius^spread uniform: the volume's own measure if spread is the dimension."""
    keys = jax.random.split(key)
    x = jax.random.normal(keys[0], (count, FLAGS.dimensions))
    radii = jax.random.uniform(keys[1], (count, 1)) ** (1 / spread)
    return radii * x / jnp.linalg.norm(x, axis=1, keepdims=True)


@jax.jit
def relative_error(model: Network, x: jax.Array) -> jax.Array:
    exact = jax.vmap(solution)(x)
    return jnp.linalg.norm(jax.vmap(model)(x) - exact) / jnp.linalg.norm(exact)


def residual(model: Network, x: jax.Array) -> jax.Array:
    return flaxlap.forward_laplacian(model)(x).laplacian + source(x)


loss = flaxlap.chunked_mean(lambda model, x: residual(model, x) ** 2, in_axes=(None, 0))


def gauss_newton(model: Network, x: jax.Array) -> nnx.State:
    # Far from the solution the linear model is poor, so the damping follows the loss down.
    damping = 0.1 * loss(model, x) + 1e-3
    return flaxlap.natural_gradient(residual, model, x, damping=damping)


@jax.jit
def learn(
    model: Network, optimizer: nnx.Optimizer, rngs: nnx.Rngs
) -> tuple[Network, nnx.Optimizer, nnx.Rngs]:
    direction = nnx.grad(loss) if FLAGS.optimizer == "adam" else gauss_newton
    # Nearly all of the volume lies next to the sphere, so training draws more from the inside.
    optimizer.update(model, direction(model, points(rngs(), FLAGS.batch, spread=10)))
    return model, optimizer, rngs


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    _runs.check_flags()
    _runs.claim(folder := pathlib.Path(FLAGS.output))
    _runs.set_aside(folder)
    rngs = nnx.Rngs(FLAGS.seed)
    model = Network(FLAGS.dimensions, rngs)
    steps = FLAGS.steps or STEPS[FLAGS.optimizer]
    rule, rate = (optax.adam, 1e-2) if FLAGS.optimizer == "adam" else (optax.sgd, 1.0)
    optimizer = nnx.Optimizer(model, rule(optax.cosine_decay_schedule(rate, steps)), wrt=nnx.Param)
    watched, errors = points(rngs(), 512, FLAGS.dimensions), []
    for step in (bar := tqdm.trange(steps, desc="training")):
        model, optimizer, rngs = learn(model, optimizer, rngs)
        errors.append(_runs.finite(relative_error(model, watched), f"the error at step {step + 1}"))
        bar.set_postfix_str(f"error = {errors[-1]:.4f}", refresh=False)
    _plot.convergence(path := folder / _runs.PLOT, errors, "relative L2 error", 0)
    print(f"plot {path}")
    print(f"with uniform radii {relative_error(model, points(rngs(), 50_000, 1)):.6f}")
    print(f"relative L2 error {relative_error(model, points(rngs(), 50_000, FLAGS.dimensions)):.6f}")


if __name__ == "__main__":
    app.run(main)
