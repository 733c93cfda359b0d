import os
import pathlib
import subprocess
import sys

import flaxlap

WITHOUT_NNX = """
import sys
import jax
import jax.numpy as jnp
import flaxlap
from flaxlap import *

cube = flaxlap.custom_laplacian(lambda x: x**3)
cube.defrule(lambda x: flaxlap.jets.apply(cube, x))

def fn(x):
    h = flaxlap.nn.merge(jnp.ones((1, 2, 2, 2)), x, cube(x))
    return flaxlap.nn.attention(h, h, h).sum()

x = jnp.ones((2, 1, 2))
flaxlap.explain(fn, x)
flaxlap.check_rule(cube, 1.0)
jax.eval_shape(flaxlap.chunked_vmap(flaxlap.operators.kinetic_energy(fn)), x[None])
assert not [name for name in sys.modules if name.split(".")[0] == "flax"]

# The stock rules load while the class is patched, and must neither trust the patch nor be lost by it.
from flax import nnx
layer, stock = nnx.GroupNorm(2, 1, rngs=nnx.Rngs(0)), nnx.GroupNorm.__call__
nnx.GroupNorm.__call__ = lambda self, x: 2 * stock(self, x)
assert "GroupNorm rule" not in str(flaxlap.explain(layer, x))
nnx.GroupNorm.__call__ = stock
assert "GroupNorm rule" in str(flaxlap.explain(layer, x))
assert issubclass(flaxlap.nn.Merge, nnx.Module)
"""


def test_nnx_loads_only_when_a_module_needs_it():
    paths = [pathlib.Path(flaxlap.__file__).parent.parent, *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    done = subprocess.run([sys.executable, "-c", WITHOUT_NNX], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
