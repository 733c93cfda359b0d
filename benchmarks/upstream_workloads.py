"""Other projects' own wave functions and kinetic energies, imported from their clones."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import flaxlap
from flaxlap.compat import folx as stand_in

Energy = Callable[[Any, jax.Array], jax.Array]  # of the parameters and one walker


class Model(NamedTuple):
    log_psi: Energy
    params: Any
    shape: tuple[int, ...]  # of a walker
    ours: Energy  # as docs/projects.md says to switch
    own: Energy  # the project's default


ATOMS = np.array([[0, 0, -1.03], [0, 0, 1.03]], np.float32)


def _system(electrons: int) -> tuple[tuple[int, int], jax.Array]:
    """The spins and the charges of a neutral diatomic molecule."""
    spins = (electrons - electrons // 2, electrons // 2)
    return spins, jnp.array(spins, jnp.float32)


def _ferminet(name: str, electrons: int) -> Model:
    try:
        importlib.import_module("kfac_jax")
    except (ImportError, AttributeError):  # missing, or too old for this JAX
        sys.modules["kfac_jax"] = importlib.import_module("flaxlap.kfac").kfac_jax
    from ferminet import base_config, hamiltonian, networks, psiformer

    (spins, charges), options = _system(electrons), base_config.default().network
    make = psiformer.make_fermi_net if name == "psiformer" else networks.make_fermi_net
    network = make(spins, charges, determinants=options.determinants, **options[name])
    fixed = dict(spins=jnp.asarray(np.repeat([1.0, -1.0], spins)), atoms=jnp.asarray(ATOMS), charges=charges)

    def energy(method: str, params: Any, x: jax.Array) -> jax.Array:
        kinetic = hamiltonian.local_kinetic_energy(network.apply, laplacian_method=method)
        with mock.patch.object(hamiltonian, "folx", stand_in):
            return kinetic(params, networks.FermiNetData(positions=x, **fixed))

    return Model(
        lambda params, x: network.apply(params, x, **fixed)[1],
        network.init(jax.random.key(0)),
        (3 * electrons,),
        functools.partial(energy, "folx"),
        functools.partial(energy, "default"),
    )


def _jaqmc(wf: Any, data: Any) -> Model:
    from jaqmc.estimator.kinetic import EuclideanKinetic

    def log_psi(params: Any, x: jax.Array) -> jax.Array:
        return wf.logpsi(params, data.merge({"electrons": x}))

    def own(params: Any, x: jax.Array) -> jax.Array:
        evaluate = EuclideanKinetic(f_log_psi=wf.logpsi).evaluate_single_walker
        return evaluate(params, data.merge({"electrons": x}), {}, None, None)[0]["energy:kinetic"]

    params = jax.jit(lambda key: wf.init_params(data, key))(jax.random.key(0))
    return Model(log_psi, params, data.electrons.shape, flaxlap.operators.kinetic_energy(log_psi, 1), own)


def _lapnet(electrons: int) -> Model:
    from jaqmc.app.molecule.data import MoleculeData
    from jaqmc.app.molecule.wavefunction.lapnet import LapNetWavefunction

    spins, charges = _system(electrons)
    data = MoleculeData(electrons=jnp.zeros((electrons, 3)), atoms=jnp.asarray(ATOMS), charges=charges)
    return _jaqmc(LapNetWavefunction(nspins=spins), data)


def _solid(electrons: int) -> Model:
    from jaqmc.app.solid.data import SolidData
    from jaqmc.app.solid.wavefunction import SolidWavefunction

    (spins, charges), atoms, lattice = _system(electrons), jnp.asarray(ATOMS), 6 * jnp.eye(3)
    klist = jax.random.uniform(jax.random.key(1), (electrons, 3), minval=-0.5, maxval=0.5)
    wf = SolidWavefunction(nspins=spins, klist=klist, simulation_lattice=lattice, primitive_lattice=lattice)
    positions = jnp.zeros((electrons, 3))
    return _jaqmc(wf, SolidData(electrons=positions, atoms=atoms, primitive_atoms=atoms, charges=charges))


# For each model: its project, and a function of the number of electrons.
MODELS: dict[str, tuple[str, Callable[[int], Model]]] = {
    "ferminet": ("ferminet", functools.partial(_ferminet, "ferminet")),
    "psiformer": ("ferminet", functools.partial(_ferminet, "psiformer")),
    "lapnet": ("jaqmc", _lapnet),
    "solid": ("jaqmc", _solid),
}
