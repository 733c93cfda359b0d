"""Times `flaxlap.nn.slogpfaffian` beside a Pfaffian that is written with its own pivoting.

python -m benchmarks.pfaffians [--electrons=14,32]
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from absl import app, flags
from flax import nnx

import flaxlap
from benchmarks import measure
from benchmarks.workloads import Workload, normal

_ELECTRONS = flags.DEFINE_list("electrons", ["14", "32"], "The orders of the matrices.")
_WALKERS = 16

Pfaffian = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


@jax.vmap
def with_own_pivoting(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eliminates two rows and columns in each step, after swapping the first row's largest entry forward."""
    a = (a - a.T) / 2
    sign = jnp.ones((), a.dtype)
    logarithm = jnp.zeros((), a.dtype)
    while len(a):
        largest = 1 + jnp.argmax(jnp.abs(a[0, 1:]))
        order = jnp.arange(len(a)).at[1].set(largest).at[largest].set(1)
        a = a[order][:, order]
        pivot = a[0, 1]
        sign *= jnp.where(largest == 1, 1, -1) * jnp.sign(pivot)
        logarithm += jnp.log(jnp.abs(pivot))
        update = jnp.outer(a[1, 2:], a[0, 2:] / pivot)
        a = a[2:, 2:] + update - update.T
    return sign, logarithm


class Pairing(nnx.Module):
    """A sum of four Pfaffians, of orbitals that depend on all electrons."""

    def __init__(self, pfaffian: Pfaffian, rngs: nnx.Rngs, width: int = 64):
        self.pfaffian = pfaffian
        self.embed = nnx.Linear(3, width, rngs=rngs)
        self.orbitals = nnx.Linear(2 * width, width, rngs=rngs)
        self.pairs = nnx.Param(jax.random.normal(rngs.params(), (4, width, width)))

    def __call__(self, r: jax.Array) -> jax.Array:
        h = jnp.sin(3 * self.embed(r))
        pooled = jnp.broadcast_to(h.mean(0), h.shape)
        orbitals = jnp.tanh(self.orbitals(jnp.concatenate([h, pooled], -1)))
        sign, logarithm = self.pfaffian(jnp.einsum("ia,gab,jb->gij", orbitals, self.pairs[...], orbitals))
        return jax.nn.logsumexp(logarithm, b=sign, return_sign=True)[0]


def compare(electrons: int) -> dict[str, str]:
    walkers = normal(_WALKERS, electrons, 3)
    ours = Workload(Pairing(flaxlap.nn.slogpfaffian, nnx.Rngs(0)), walkers)
    by_hand = Workload(Pairing(with_own_pivoting, nnx.Rngs(0)), walkers)
    programs = {
        "slogpfaffian": measure.build(measure.ours(jax.vmap), ours),
        "own pivoting": measure.build(measure.ours(jax.vmap), by_hand),
        "own pivoting, nested autodiff": measure.build(measure.nested_autodiff, by_hand),
    }
    expected = jax.device_get(programs["own pivoting, nested autodiff"].run())
    measure.checked_errors(f"slogpfaffian of order {electrons}", programs["slogpfaffian"].run(), expected)
    row = {"electrons": str(electrons)}
    for name, seconds in measure.best_seconds(programs, 5).items():
        row[f"{name}: ms"] = f"{1e3 * seconds:.1f}"
    return row


def main(_: list[str]) -> None:
    print(measure.table([compare(int(electrons)) for electrons in _ELECTRONS.value]))


if __name__ == "__main__":
    app.run(main)
