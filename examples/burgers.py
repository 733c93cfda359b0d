"""Burgers' equation u_t + u u_x = viscosity u_xx, from u = -sin(pi x), by Gauss-Newton with no settings.

The residual is written with nested `jax.grad`, and `flaxlap.one_pass` computes it in one forward pass. The
exact solution only measures the error.

python examples/burgers.py
python examples/burgers.py --resume --steps 300
"""

import itertools
import pathlib

import _checkpoints
import _runs
import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from absl import app, flags, logging
from flax import nnx
from matplotlib.figure import Figure
from scipy.stats import qmc

import flaxlap

flags.DEFINE_float("viscosity", 0.01 / np.pi, "The less it is, the steeper the shock.", lower_bound=1e-3)
flags.DEFINE_integer("steps", 150, "Training steps.", lower_bound=1)
flags.DEFINE_integer("batch", 4096, "New points in each step.", lower_bound=2)
flags.register_validator("batch", lambda count: count.bit_count() == 1, "Sobol points need a power of two.")
flags.DEFINE_integer("width", 20, "Units in each of the four hidden layers.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the parameters and the points.", lower_bound=0)
flags.DEFINE_string("output", "runs/burgers", "The folder for the checkpoint and the picture.")
flags.DEFINE_integer("checkpoint_every", 25, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_bool("resume", False, "Go on from the checkpoint in --output, if there is one.")
FLAGS = flags.FLAGS

# The grid on which the error is measured and drawn.
TIMES, PLACES = np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256))


class Network(nnx.Module):
    """An MLP inside a formula that meets the initial and boundary conditions."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        kernel_init = nnx.initializers.glorot_normal()
        self.layers = nnx.List(
            nnx.Linear(ins, outs, kernel_init=kernel_init, param_dtype=float, rngs=rngs)
            for ins, outs in itertools.pairwise([2, width, width, width, width, 1])
        )

    def __call__(self, t: jax.Array, x: jax.Array) -> jax.Array:
        h = jnp.stack([t, x])
        for layer in self.layers[:-1]:
            h = jnp.tanh(layer(h))
        return t * (1 - x**2) * self.layers[-1](h)[0] - jnp.sin(jnp.pi * x)


@flaxlap.one_pass
def residual(u: Network, point: jax.Array) -> jax.Array:
    """A module among the arguments needs no `flaxlap.field`. A plain function would."""
    t, x = point
    u_t = jax.grad(u, 0)(t, x)
    u_x = jax.grad(u, 1)(t, x)
    u_xx = jax.grad(jax.grad(u, 1), 1)(t, x)
    return u_t + u(t, x) * u_x - FLAGS.viscosity * u_xx


def draw_points(step: int) -> np.ndarray:
    """The points (t, x) depend on the step's number alone, so a resumed run draws what it would have."""
    sobol = qmc.Sobol(2, seed=np.random.default_rng([FLAGS.seed, step]))
    points = sobol.random(FLAGS.batch) * [1, 2] - [0, 1]
    points[FLAGS.batch // 2 :, 1] **= 5  # Half of the points crowd towards the shock.
    return points


def exact_on_grid() -> np.ndarray:
    """Evaluates the integrals of Cole and Hopf by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    source = PLACES[..., None] - 2 * np.sqrt(FLAGS.viscosity * TIMES[..., None]) * nodes
    exponent = -np.cos(np.pi * source) / (2 * np.pi * FLAGS.viscosity)
    density = weights * np.exp(exponent - exponent.max(-1, keepdims=True))
    return -(np.sin(np.pi * source) * density).sum(-1) / density.sum(-1)


@jax.jit
def on_grid(model: Network) -> jax.Array:
    return jax.vmap(jax.vmap(model))(TIMES, PLACES)


def save_picture(path: pathlib.Path, found: np.ndarray, exact: np.ndarray, errors: list[float]) -> None:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    for place, (title, values) in enumerate([("u", found), ("u - exact", found - exact)], 1):
        axes = figure.add_subplot(1, 3, place, title=title, xlabel="t", ylabel="x")
        largest = abs(values).max()
        figure.colorbar(axes.pcolormesh(TIMES, PLACES, values, cmap="RdBu_r", vmin=-largest, vmax=largest))
    axes = figure.add_subplot(1, 3, 3, title="relative L2 error", xlabel="step", yscale="log")
    axes.plot(range(1, len(errors) + 1), errors)
    figure.savefig(path)


def train(checkpoints: _checkpoints.Checkpoints, exact: np.ndarray) -> tuple[Network, list[float]]:
    """Returns the model, and its error after each step."""
    model = Network(FLAGS.width, nnx.Rngs(FLAGS.seed))
    solver = flaxlap.GaussNewton(residual)
    state = solver.init(model)
    problem = f"Burgers' equation with viscosity {FLAGS.viscosity}, width {FLAGS.width}"
    errors: list[float] = []
    if checkpoints.latest_step() is not None:
        stored_problem, errors = checkpoints.read_notes()
        if stored_problem != problem:
            raise app.UsageError(f"{checkpoints.directory} is for {stored_problem}. Choose another --output.")
        params, state = checkpoints.read_arrays((nnx.state(model), state))
        nnx.update(model, params)
        print(f"resuming after step {len(errors)}", flush=True)
    elif FLAGS.resume:
        print(f"nothing to resume in {FLAGS.output}", flush=True)

    steps = range(len(errors) + 1, FLAGS.steps + 1)
    bar = tqdm.tqdm(steps, "training", initial=len(errors), total=FLAGS.steps)
    for step in bar:
        model, state = solver.step(model, state, draw_points(step))
        errors.append(float(np.linalg.norm(on_grid(model) - exact) / np.linalg.norm(exact)))
        bar.set_postfix_str(f"loss = {state.loss:.1e}, error = {errors[-1]:.1e}", refresh=False)
        if step % FLAGS.checkpoint_every == 0 or step == FLAGS.steps:
            checkpoints.write(problem, (nnx.state(model), state), errors)
    return model, errors


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_enable_x64", True)
    _runs.check_flags()
    folder = pathlib.Path(FLAGS.output)
    _runs.claim(folder)
    if not FLAGS.resume:
        _runs.set_aside(folder)
    exact = exact_on_grid()
    with _checkpoints.Checkpoints(folder / _runs.CHECKPOINTS) as checkpoints:
        model, errors = train(checkpoints, exact)
    save_picture(folder / _runs.PLOT, np.asarray(on_grid(model)), exact, errors)
    print(f"plot {folder / _runs.PLOT}")
    print(f"relative L2 error {errors[-1]:.2e}")


if __name__ == "__main__":
    app.run(main)
