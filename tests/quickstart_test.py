import jax
import numpy as np
from flax import nnx

from examples import quickstart
from tests.oracle import normal


def test_both_kinetic_energies_agree():
    model, r = quickstart.FermiNet(nnx.Rngs(0), one=16, two=4, depth=2, determinants=2), normal(0, 14, 3)
    ours, theirs = (jax.jit(fn)(model, r) for fn in (quickstart.by_flaxlap, quickstart.by_nested_autodiff))
    np.testing.assert_allclose(ours, theirs, rtol=1e-8)
