"""Times a training step under kernels="xla" beside a tanh network's derivatives written by hand.

python -m benchmarks.stacked_rows

The versions by hand have the shape that XLA runs best. All rows of a layer are one array, so that a layer is
one product and one elementwise pass. Each takes an `Mlp` and a point, and returns what its equation needs.
"""

import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

from benchmarks import measure, training
from benchmarks.training_workloads import Mlp
from benchmarks.workloads import Workload

ROUNDS = 7

Rows = Sequence[jax.Array]
# An activation takes the first four derivatives of tanh and the rows of its input, and gives its own rows.
Activation = Callable[[Rows, Rows], Rows]


def _through(model: Mlp, z: jax.Array, higher_rows: int, activation: Activation) -> Rows:
    """Returns the value, the first derivatives and so many higher rows of the model's output."""
    stack = jnp.concatenate([z[None], jnp.eye(len(z)), jnp.zeros((higher_rows, len(z)))])
    for layer in model.layers:
        value, *rows = stack @ layer.kernel[...]
        y = jnp.tanh(value + layer.bias[...])
        g1 = 1 - y * y
        slopes = (g1, -2 * y * g1, g1 * (6 * y * y - 2), 8 * y * g1 * (2 - 3 * y * y))
        stack = jnp.stack([y, *activation(slopes, rows)])
    value, *rows = stack @ model.out.kernel[...]
    return value + model.out.bias[...], *rows


def _with_laplacian(slopes: Rows, rows: Rows) -> Rows:
    g1, g2, _, _ = slopes
    *gradient, laplacian = rows
    square = sum(row * row for row in gradient)
    return *(g1 * row for row in gradient), g1 * laplacian + g2 * square


def _with_four_in_space(slopes: Rows, rows: Rows) -> Rows:
    g1, g2, g3, g4 = slopes
    t, x1, x2, x3, x4 = rows
    second = g1 * x2 + g2 * x1 * x1
    third = g1 * x3 + 3 * g2 * x1 * x2 + g3 * x1**3
    fourth = g1 * x4 + g2 * (4 * x1 * x3 + 3 * x2 * x2) + 6 * g3 * x1 * x1 * x2 + g4 * x1**4
    return g1 * t, g1 * x1, second, third, fourth


def _with_bilaplacian(slopes: Rows, rows: Rows) -> Rows:
    """The last three rows are the Laplacian's derivatives by x and by y, and its Laplacian."""
    g1, g2, g3, g4 = slopes
    x, y, xx, xy, yy, lap_x, lap_y, lap_lap = rows
    lap = xx + yy
    square = x * x + y * y
    hessian_x = xx * x + xy * y  # These two are the Hessian times the gradient.
    hessian_y = xy * x + yy * y

    second = (g1 * xx + g2 * x * x, g1 * xy + g2 * x * y, g1 * yy + g2 * y * y)
    third_x = g1 * lap_x + g2 * (x * lap + 2 * hessian_x) + g3 * x * square
    third_y = g1 * lap_y + g2 * (y * lap + 2 * hessian_y) + g3 * y * square
    pairs = 4 * (x * lap_x + y * lap_y) + lap * lap + 2 * (xx * xx + 2 * xy * xy + yy * yy)
    triples = 2 * lap * square + 4 * (x * hessian_x + y * hessian_y)
    fourth = g1 * lap_lap + g2 * pairs + g3 * triples + g4 * square**2
    return g1 * x, g1 * y, *second, third_x, third_y, fourth


def flow(model: Mlp, z: jax.Array) -> Rows:
    return _through(model, z, 1, _with_laplacian)


def poisson(model: Mlp, z: jax.Array) -> Rows:
    return flow(model, z)[-1:]


def kuramoto(model: Mlp, z: jax.Array) -> Rows:
    u, u_t, u_x, u_xx, _, u_xxxx = _through(model, z, 3, _with_four_in_space)
    return u_t, u, u_x, u_xx, u_xxxx


def biharmonic(model: Mlp, z: jax.Array) -> Rows:
    return _through(model, z, 6, _with_bilaplacian)[-1:]


BY_HAND = {"flow_64": flow, "poisson_3": poisson, "kuramoto_128": kuramoto, "biharmonic_64": biharmonic}


def compare(name: str) -> dict[str, str]:
    model, x, pde = training.WORKLOADS[name]()
    programs, gradients = {}, {}
    for label, operators in {"flaxlap": training.ours(pde, "xla"), "by hand": BY_HAND[name]}.items():
        programs[label] = measure.build(training.step(pde, operators, chunks=1), Workload(model, x))
        gradients[label] = np.concatenate([leaf.ravel() for leaf in programs[label].run()])
    error = np.linalg.norm(gradients["flaxlap"] - gradients["by hand"]) / np.linalg.norm(gradients["by hand"])
    if not error < measure.MAX_ERROR:
        sys.exit(f"{name}: the two gradients differ by {error}")

    seconds = measure.best_seconds(programs, ROUNDS)
    return {
        "workload": name,
        "flaxlap ms": f"{1e3 * seconds['flaxlap']:.1f}",
        "by hand / flaxlap": f"{seconds['by hand'] / seconds['flaxlap']:.2f}",
        "temporary MiB (flaxlap, by hand)": ", ".join(
            f"{program.temporary_bytes / 2**20:.0f}" for program in programs.values()
        ),
    }


def main(_: list[str]) -> None:
    print(measure.table([compare(name) for name in BY_HAND]))


if __name__ == "__main__":
    app.run(main)
