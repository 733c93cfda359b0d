"""A square plate, clamped on all sides: the biharmonic equation for its deflection w under a load q.

The network sees q alone. The solution, from which q is worked out by hand, only measures the error.

python examples/plate.py
"""

import functools
import pathlib

import _plot
import _runs
import jax
import jax.numpy as jnp
import optax
import tqdm
from absl import app, flags, logging
from flax import nnx

import flaxlap

flags.DEFINE_integer("steps", 4000, "Training steps.", lower_bound=1)
flags.DEFINE_integer("batch", 256, "New points in each step.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the parameters and the points.")
flags.DEFINE_string("output", "runs/plate", "The folder for the plot.")
FLAGS = flags.FLAGS

X, Y = flaxlap.partials(2)


def solution(z: jax.Array) -> jax.Array:
    """On the square from -1 to 1."""
    return jnp.prod(1 + jnp.cos(jnp.pi * z))


def load(z: jax.Array) -> jax.Array:
    a, b = jnp.cos(jnp.pi * z)
    return jnp.pi**4 * (a + b + 4 * a * b)


class Network(nnx.Module):
    """An MLP, times a factor that makes w and its slope vanish on the edge."""

    def __init__(self, rngs: nnx.Rngs, width: int = 32) -> None:
        self.first = nnx.Linear(2, width, bias_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.out = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, z: jax.Array) -> jax.Array:
        edge = (1 - z[0] ** 2) * (1 - z[1] ** 2)
        return edge**2 * self.out(jnp.tanh(self.second(jnp.tanh(self.first(z)))))[0]


def loss(model: Network, points: jax.Array) -> jax.Array:
    biharmonic = flaxlap.derivatives(model, (X**2 + Y**2) ** 2)
    return flaxlap.chunked_mean(lambda z: (biharmonic(z) - load(z)) ** 2)(points)


@functools.partial(jax.jit, static_argnames="count")
def learn(model: Network, optimizer: nnx.Optimizer, rngs: nnx.Rngs, count: int) -> tuple[nnx.Pytree, ...]:
    optimizer.update(model, nnx.grad(loss)(model, rngs.uniform((count, 2), minval=-1)))
    return model, optimizer, rngs


@jax.jit
def relative_error(model: Network) -> jax.Array:
    grid = jnp.mgrid[-1:1:25j, -1:1:25j].reshape(2, -1).T
    exact = jax.vmap(solution)(grid)
    return jnp.linalg.norm(jax.vmap(model)(grid) - exact) / jnp.linalg.norm(exact)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    _runs.claim(folder := pathlib.Path(FLAGS.output))
    _runs.set_aside(folder)
    rngs = nnx.Rngs(FLAGS.seed)
    model, errors = Network(rngs), []
    optimizer = nnx.Optimizer(
        model, optax.adam(optax.cosine_decay_schedule(1e-2, FLAGS.steps)), wrt=nnx.Param
    )
    for step in (bar := tqdm.trange(FLAGS.steps, desc="training")):
        model, optimizer, rngs = learn(model, optimizer, rngs, FLAGS.batch)
        errors.append(_runs.finite(relative_error(model), f"the error at step {step + 1}"))
        bar.set_postfix_str(f"error = {errors[-1]:.5f}", refresh=False)
    _plot.convergence(path := folder / _runs.PLOT, errors, "relative L2 error", 0)
    print(f"plot {path}\nrelative L2 error {errors[-1]:.6f}")


if __name__ == "__main__":
    app.run(main)
