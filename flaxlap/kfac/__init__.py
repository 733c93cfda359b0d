"""K-FAC for any model. `kfac_jax` is the whole of kfac-jax, patched for current JAX."""

import importlib
from typing import TYPE_CHECKING

try:
    kfac_jax = importlib.import_module("flaxlap.kfac._kfac_jax")
except ModuleNotFoundError as error:
    if error.name == "flaxlap.kfac._kfac_jax":
        error.add_note("The build generates that package. In a source tree, run `pip install -e .` first.")
    raise

from flaxlap._src.optimizers.kfac.layout import blocks
from flaxlap._src.optimizers.kfac.migration import migrate
from flaxlap._src.optimizers.kfac.optax import scale_by_kfac

if TYPE_CHECKING:
    from flaxlap._src.optimizers.kfac.optimizer import Optimizer

__all__ = ["Optimizer", "blocks", "kfac_jax", "migrate", "scale_by_kfac"]


def __getattr__(name: str) -> type:
    if name == "Optimizer":  # This is the one name that needs NNX.
        return importlib.import_module("flaxlap._src.optimizers.kfac.optimizer").Optimizer
    raise AttributeError(f"module 'flaxlap.kfac' has no attribute {name!r}")
