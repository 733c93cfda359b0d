"""flaxlap's kinetic energy beside NetKet's. A script, because importing NetKet sets a global mesh."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest
from flax import linen as nn

import flaxlap
from flaxlap.compat.netket import KineticEnergy

SPACE = nk.experimental.hilbert.Particle(N=2, geometry=nk.experimental.geometry.FreeSpace(d=2))
MASSES = np.array([1.0, 4.0])


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = jnp.tanh(nn.Dense(3, param_dtype=float)(x))
        return hidden[..., 0] * hidden[..., 1] + 1j * hidden[..., 2] - jnp.sum(x**2, -1)


class Gaussian(nn.Module):
    @nn.compact
    def __call__(self, x):
        return -jnp.sum(jnp.exp(self.param("log_widths", nn.initializers.ones, 4, float)) * x**2, -1) / 2


def state_of(model):
    sampler = nk.sampler.MetropolisGaussian(SPACE, sigma=0.5, n_chains=16, sweep_size=4)
    return nk.vqs.MCState(sampler, model, n_samples=256, seed=0, sampler_seed=1)


def expectations_equal_netkets():
    state = state_of(Network())
    for mass, for_netket, chunk_size in [(2, 2, None), (MASSES, MASSES.repeat(2), 48)]:
        state.chunk_size = None
        expected = state.expect(nk.operator.KineticEnergy(SPACE, for_netket))
        state.chunk_size = chunk_size
        found = state.expect(KineticEnergy(SPACE, mass))
        np.testing.assert_allclose([found.mean, found.variance], [expected.mean, expected.variance], 1e-11)


def vmc_finds_the_oscillators_ground_state():
    trap = nk.operator.PotentialEnergy(SPACE, lambda x: jnp.sum(x**2) / 2)
    hamiltonian, state = KineticEnergy(SPACE, MASSES) + trap, state_of(Gaussian())
    nk.driver.VMC(hamiltonian, optax.sgd(0.8), variational_state=state).run(100, show_progress=False)
    np.testing.assert_allclose(state.expect(hamiltonian).mean, np.sum(MASSES**-0.5), atol=1e-4)


def bad_masses_are_refused():
    for mass, message in [([1, 2, 3], "2 particles"), ([1, -1], "positive"), (1j, "real numbers")]:
        with pytest.raises(flaxlap.Error, match=message):
            KineticEnergy(SPACE, mass)


if __name__ == "__main__":
    assert jax.device_count() == 2
    bad_masses_are_refused()
    expectations_equal_netkets()
    vmc_finds_the_oscillators_ground_state()
