"""The ground state of a Heisenberg antiferromagnet, H = sum_ij J_ij S_i . S_j, as a tree network.

python examples/spins.py --ring 16
python examples/spins.py --square 4 --j2 0.5
"""

import _vmc
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

import flaxlap

EXACT = {
    "ring8": -3.651093,
    "ring16": -7.142296,
    "square4": -11.228483,
    "square4_j2_0.5": -8.457923,
}

flags.DEFINE_integer("ring", None, "The number of sites on a ring.", lower_bound=3)
flags.DEFINE_integer("square", None, "The side of a periodic square.", lower_bound=3)
flags.DEFINE_float("j2", 0.0, "The exchange between second neighbours. That between nearest ones is 1.")
flags.DEFINE_integer("rank", 12, "The most states that a subtree keeps.", lower_bound=1)
flags.mark_flags_as_mutual_exclusive(["ring", "square"], required=True)
FLAGS = flags.FLAGS
FLAGS.set_default("walkers", 256)


def isometries(key: jax.Array, shape: tuple[int, ...], dtype: type) -> jax.Array:
    return jnp.linalg.qr(jax.random.normal(key, shape, dtype))[0]


class Tree(nnx.Module):
    """log psi of spinors u[sites, 2]. Each merge is bilinear, so psi is linear in each site: spin 1/2."""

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


def bonds(grid: np.ndarray, shifts: list[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.stack([grid, np.roll(grid, s, (0, 1))], -1).reshape(-1, 2) for s in shifts])


def square(side: int) -> np.ndarray:
    """Site numbers in Z order, so that each subtree is a compact block."""
    spread = np.array([int(f"{i:b}", 4) for i in range(side)])
    return np.argsort(np.argsort(2 * spread[:, None] + spread, None)).reshape(side, side)


def magnet() -> _vmc.Problem:
    if FLAGS.ring:
        name, grid = f"ring{FLAGS.ring}", np.arange(FLAGS.ring)[None]
        nearest, second = bonds(grid, [(0, 1)]), bonds(grid, [(0, 2)])
    else:
        name, grid = f"square{FLAGS.square}", square(FLAGS.square)
        nearest, second = bonds(grid, [(0, 1), (1, 0)]), bonds(grid, [(1, 1), (1, -1)])
    name += f"_j2_{FLAGS.j2:g}" if FLAGS.j2 else ""
    edges, exchange = np.concatenate([nearest, second]), np.repeat([1, FLAGS.j2], len(nearest))

    def local_energy(model: Tree, u: jax.Array) -> jax.Array:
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
        description=f"{name} of rank {FLAGS.rank}",
        exact_energy=EXACT.get(name),
        make_model=lambda rngs: Tree(grid.size, FLAGS.rank, rngs),
        local_energy=local_energy,
        draw=draw,
        propose=propose,
        moves=grid.size // 2,
    )


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    _vmc.solve(
        magnet(),
        learning_rate=lambda step: 0.05 / (1 + step / 400),
        damping=1e-3,
        norm_constraint=5e-2,
        inverse_update_period=10,
    )


if __name__ == "__main__":
    app.run(main)
