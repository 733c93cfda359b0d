"""The helium benchmark, cut short."""

import jax

from benchmarks import kfac_helium


def test_kfac_passes_hartree_fock_in_sixty_steps():
    model = kfac_helium.train("K-FAC", 60, kfac_helium.KFAC_RATE, jax.random.key(0))
    above_exact, error, _ = kfac_helium.evaluate(model, 20, jax.random.key(1))
    assert -4 * error < above_exact < (-2.861680 - kfac_helium.EXACT) - 4 * error
