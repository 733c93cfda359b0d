"""A user's first program, run against an installed flaxlap. It prints what it found, as JSON."""

import importlib.metadata
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flaxlap


class WaveFunction(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 32, rngs=rngs)
        self.deeper = nnx.Linear(32, 32, rngs=rngs)
        self.orbitals = nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, electrons):
        h = jnp.tanh(self.hidden(electrons))
        h = jnp.tanh(self.deeper(h + h.mean(0)))
        return jnp.linalg.slogdet(self.orbitals(h))[1]


def main():
    jax.config.update("jax_enable_x64", True)
    model = WaveFunction(nnx.Rngs(0))
    walkers = jax.random.normal(jax.random.key(1), (3, 4, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = jax.jit(jax.vmap(lambda x: flaxlap.forward_laplacian(model)(x).laplacian))
        program = ours.lower(walkers).as_text()
        laplacians = ours(walkers)
        ours.lower(walkers[:2])
    expected = jax.jit(jax.vmap(lambda x: jnp.einsum("iaia", jax.hessian(model)(x))))(walkers)
    np.testing.assert_allclose(laplacians, expected, rtol=1e-9)

    assert "flaxlap.kfac" not in sys.modules
    assert importlib.metadata.version("flaxlap") == flaxlap.__version__
    found = {
        "file": flaxlap.__file__,
        "kfac_jax": flaxlap.kfac.kfac_jax.__name__,
        "native": "custom_call @flaxlap" in program,
        "version": flaxlap.__version__,
        "warnings": [str(w.message) for w in caught if w.category is flaxlap.EfficiencyWarning],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
