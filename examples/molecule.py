"""The ground state of an atom or a molecule, in hartree and bohr.

python examples/molecule.py He
python examples/molecule.py --atoms "He 0 0 0; H 0 0 1.46" --charge 1
"""

import functools

import _optimizers
import _vmc
import jax
import jax.numpy as jnp
import numpy as np
from _molecule_network import Network
from absl import app, flags

import flaxlap

ELEMENTS = ["H", "He", "Li", "Be", "B", "C", "N", "O", "F", "Ne"]
MOLECULES = {  # the atoms, and the exact energy
    "He": ("He 0 0 0", -2.903724),
    "H2": ("H 0 0 0; H 0 0 1.4", -1.174476),
    "LiH": ("Li 0 0 0; H 0 0 3.015", -8.070548),
}
OPTIMIZERS = {  # the first is the default
    "spring": functools.partial(
        _optimizers.Spring,
        learning_rate=lambda step: 0.05 / (1 + step / 500),
        damping=1e-3,
        momentum=0.95,
        longest_move=0.1,
    ),
    "kfac": functools.partial(
        _optimizers.Kfac,
        learning_rate=lambda step: 0.1 / (1 + step / 300),
        damping=1e-3,
        norm_constraint=1e-2,
        inverse_update_period=5,
    ),
}

flags.DEFINE_string("atoms", None, 'Elements and coordinates in bohr, as in "H 0 0 0; H 0 0 1.4".')
flags.DEFINE_integer("charge", 0, "The net charge.")
flags.DEFINE_integer("spin", None, "Electrons up less electrons down. By default 0 or 1.", lower_bound=0)
flags.DEFINE_enum("optimizer", None, [*OPTIMIZERS], "By default spring, or that of the run to resume.")
FLAGS = flags.FLAGS
FLAGS.set_default("steps", 1500)
FLAGS.set_default("evaluation_steps", 600)


def parse(atoms: str) -> tuple[np.ndarray, np.ndarray]:
    """The charges and positions of the nuclei."""
    rows = [atom.split() for atom in atoms.split(";") if atom.strip()]
    try:
        charges = np.array([ELEMENTS.index(row[0]) + 1 for row in rows])
        nuclei = np.array([row[1:] for row in rows], float).reshape(len(rows), 3)
    except ValueError:
        raise app.UsageError(f'Write --atoms as "H 0 0 0; H 0 0 1.4", with elements of {ELEMENTS}.') from None
    if len(np.unique(nuclei, axis=0)) < len(nuclei) or not np.isfinite(nuclei).all():
        raise app.UsageError("Give each of the --atoms a finite position of its own.")
    return charges, nuclei


def coulomb(charges: np.ndarray, positions: jax.Array) -> jax.Array:
    i, j = np.triu_indices(len(charges), 1)
    return jnp.sum(charges[i] * charges[j] / jnp.linalg.norm(positions[i] - positions[j], axis=-1))


def molecule(name: str, atoms: str, exact_energy: float | None, optimizer: str) -> _vmc.Problem:
    charges, nuclei = parse(atoms)
    electrons = int(charges.sum()) - FLAGS.charge
    spin = electrons % 2 if FLAGS.spin is None else FLAGS.spin
    if electrons < max(spin, 1) or (electrons - spin) % 2:
        raise app.UsageError(f"{electrons} electrons cannot have --spin {spin}. Check --atoms and --charge.")
    up, down = (electrons + spin) // 2, (electrons - spin) // 2

    def local_energy(model: Network, r: jax.Array) -> jax.Array:
        potential = coulomb(np.append(charges, [-1] * electrons), jnp.concatenate([nuclei, r]))
        return flaxlap.operators.kinetic_energy(model)(r) + potential

    def draw(key: jax.Array) -> jax.Array:
        homes = np.resize(np.repeat(nuclei, charges, 0), (electrons, 3))
        return np.concatenate([homes[0::2], homes[1::2]]) + jax.random.normal(key, (electrons, 3))

    def stride(r: jax.Array) -> jax.Array:
        """Core electrons take short steps, and outer ones long steps."""
        return jnp.min(jnp.linalg.norm(r[:, None] - nuclei, axis=-1) + 0.5 / charges, 1, keepdims=True)

    def propose(key: jax.Array, r: jax.Array, reach: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = r + reach * stride(r) * jax.random.normal(key, r.shape)
        log_density = lambda to, start: jax.scipy.stats.norm.logpdf(to, start, reach * stride(start)).sum()
        return moved, log_density(r, moved) - log_density(moved, r)

    return _vmc.Problem(
        name=name,
        description=f"{atoms} with {up} + {down} electrons" + (" by SPRING" if optimizer == "spring" else ""),
        exact_energy=None if FLAGS.charge or spin else exact_energy,
        make_model=lambda rngs: Network(charges, nuclei, up, down, rngs),
        make_optimizer=OPTIMIZERS[optimizer],
        local_energy=local_energy,
        draw=draw,
        propose=propose,
        moves=5,
    )


def main(argv: list[str]) -> None:
    if FLAGS.atoms and len(argv) == 1:
        name, (atoms, exact_energy) = "molecule", (FLAGS.atoms, None)
    elif not FLAGS.atoms and len(argv) == 2 and argv[1] in MOLECULES:
        name, (atoms, exact_energy) = argv[1], MOLECULES[argv[1]]
    else:
        raise app.UsageError(f"Name one of {', '.join(MOLECULES)}, or give --atoms.")
    optimizers = [FLAGS.optimizer] if FLAGS.optimizer else OPTIMIZERS
    _vmc.solve([molecule(name, atoms, exact_energy, optimizer) for optimizer in optimizers])


if __name__ == "__main__":
    app.run(main)
