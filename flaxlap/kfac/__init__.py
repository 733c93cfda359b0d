"""K-FAC for NNX models. `kfac_jax` is the whole of kfac-jax, patched for current JAX."""

import importlib

try:
    kfac_jax = importlib.import_module("flaxlap.kfac._kfac_jax")
except ModuleNotFoundError as error:
    if error.name == "flaxlap.kfac._kfac_jax":
        error.add_note("The build generates that package. In a source tree, run `pip install -e .` first.")
    raise

from flaxlap._src.optimizers.kfac.optax import scale_by_kfac
from flaxlap._src.optimizers.kfac.optimizer import Optimizer

__all__ = ["Optimizer", "kfac_jax", "scale_by_kfac"]
