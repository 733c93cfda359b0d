"""The ground state of a Heisenberg antiferromagnet, H = sum_ij J_ij S_i . S_j.

python examples/spins.py --ring 16
python examples/spins.py --square 4 --j2 0.5
"""

import functools

import _optimizers
import _vmc
import jax
import jax.numpy as jnp
import numpy as np
from _spin_networks import Pairs, Tree
from absl import app, flags
from flax import nnx

import flaxlap

EXACT = {
    "ring8": -3.651093,
    "ring16": -7.142296,
    "square4": -11.228483,
    "square4_j2_0.5": -8.457923,
}
OPTIMIZERS = {  # for each ansatz
    "pairs": functools.partial(
        _optimizers.Spring,
        learning_rate=lambda step: 0.1 / (1 + step / 400),
        damping=1e-3,
        momentum=0.8,
        longest_move=0.5,
    ),
    "tree": functools.partial(
        _optimizers.Kfac,
        learning_rate=lambda step: 0.05 / (1 + step / 400),
        damping=1e-3,
        norm_constraint=5e-2,
        inverse_update_period=10,
    ),
}

flags.DEFINE_integer("ring", None, "The number of sites on a ring.", lower_bound=3)
flags.DEFINE_integer("square", None, "The side of a periodic square.", lower_bound=3)
flags.DEFINE_float("j2", 0.0, "The exchange between second neighbours. That between nearest ones is 1.")
flags.DEFINE_enum(
    "ansatz",
    None,
    [*OPTIMIZERS],
    "By default that of the run to resume, or pairs on a square of even side with no --rank, or else tree.",
)
flags.DEFINE_integer("rank", 12, "The most states that a subtree of the tree keeps.", lower_bound=1)
flags.mark_flags_as_mutual_exclusive(["ring", "square"], required=True)
FLAGS = flags.FLAGS
FLAGS.set_default("walkers", 256)


def bonds(grid: np.ndarray, shifts: list[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.stack([grid, np.roll(grid, s, (0, 1))], -1).reshape(-1, 2) for s in shifts])


def square(side: int) -> np.ndarray:
    """Site numbers in Z order, so that each subtree is a compact block."""
    spread = np.array([int(f"{i:b}", 4) for i in range(side)])
    return np.argsort(np.argsort(2 * spread[:, None] + spread, None)).reshape(side, side)


def magnet(ansatz: str) -> _vmc.Problem:
    if FLAGS.ring:
        name, grid = f"ring{FLAGS.ring}", np.arange(FLAGS.ring)[None]
        nearest, second = bonds(grid, [(0, 1)]), bonds(grid, [(0, 2)])
    else:
        name, grid = f"square{FLAGS.square}", square(FLAGS.square)
        nearest, second = bonds(grid, [(0, 1), (1, 0)]), bonds(grid, [(1, 1), (1, -1)])
    name += f"_j2_{FLAGS.j2:g}" if FLAGS.j2 else ""
    edges, exchange = np.concatenate([nearest, second]), np.repeat([1, FLAGS.j2], len(nearest))

    def local_energy(model: nnx.Module, u: jax.Array) -> jax.Array:
        return flaxlap.operators.spin_energy(model, exchange=exchange, edges=edges)(u)

    def draw(key: jax.Array, sites: int = grid.size) -> jax.Array:
        """The first rows of uniformly random SU(2) matrices."""
        u = jax.random.normal(key, (sites, 2), complex)
        return u / jnp.linalg.norm(u, axis=1, keepdims=True)

    def propose(key: jax.Array, u: jax.Array, reach: jax.Array) -> tuple[jax.Array, float]:
        """Draws two sites anew."""
        which, what = jax.random.split(key)
        sites = jax.random.randint(which, (), 0, len(u)) + np.array([0, len(u) // 2])
        return u.at[sites % len(u)].set(draw(what, 2)), 0.0

    return _vmc.Problem(
        name=name,
        description=f"{name} of rank {FLAGS.rank}" if ansatz == "tree" else f"{name} in pairs",
        exact_energy=EXACT.get(name),
        make_model=lambda rngs: (
            Tree(grid.size, FLAGS.rank, rngs) if ansatz == "tree" else Pairs(grid.size, rngs)
        ),
        make_optimizer=OPTIMIZERS[ansatz],
        local_energy=local_energy,
        draw=draw,
        propose=propose,
        moves=grid.size // 2,
    )


def ansatzes() -> list[str]:
    """Those that the flags allow, with the default first."""
    can_pair = (FLAGS.ring or FLAGS.square) % 2 == 0 and not FLAGS["rank"].present
    if FLAGS.ansatz == "pairs" and not can_pair:
        raise app.UsageError("Pairs need an even number of sites, and have no --rank. Use --ansatz tree.")
    if FLAGS.ansatz or not can_pair:
        return [FLAGS.ansatz or "tree"]
    return ["pairs", "tree"] if FLAGS.square else ["tree", "pairs"]


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    _vmc.solve([magnet(ansatz) for ansatz in ansatzes()])


if __name__ == "__main__":
    app.run(main)
