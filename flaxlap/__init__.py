"""Exact forward Laplacians, and any weighted tr(W H), of Flax NNX models and JAX functions."""

import importlib
import typing

from flaxlap import _pickles, _requirements, jets, nn, operators  # noqa: F401
from flaxlap._src.algebra.operator import partials
from flaxlap._src.chunking.mapping import chunked_mean, chunked_vmap
from flaxlap._src.custom.custom_rules import custom_laplacian, register_primitive_rule
from flaxlap._src.errors import EfficiencyWarning, Error
from flaxlap._src.explain import explain
from flaxlap._src.nnx.interceptor import intercept
from flaxlap._src.nnx.registry import register_layer_rule
from flaxlap._src.residuals.fields import field
from flaxlap._src.residuals.one_pass import one_pass
from flaxlap._src.transform.check_rule import check_rule
from flaxlap._src.transform.derivatives import derivatives
from flaxlap._src.transform.laplacian import Jet, forward_laplacian
from flaxlap._src.transform.weights import BlockDiagonal, LowRank

if typing.TYPE_CHECKING:
    from flaxlap._src.optimizers.gauss_newton import GaussNewton
    from flaxlap._src.optimizers.natural_gradient import natural_gradient

_requirements.check_installed()

__version__ = "0.1.0"

__all__ = [
    "BlockDiagonal",
    "EfficiencyWarning",
    "Error",
    "GaussNewton",
    "Jet",
    "LowRank",
    "check_rule",
    "chunked_mean",
    "chunked_vmap",
    "custom_laplacian",
    "derivatives",
    "explain",
    "field",
    "forward_laplacian",
    "intercept",
    "jets",
    "natural_gradient",
    "nn",
    "one_pass",
    "operators",
    "partials",
    "register_layer_rule",
    "register_primitive_rule",
]


def __getattr__(name: str) -> typing.Any:
    """Loads the optimizers on first use. Most programs do without them, and K-FAC is slow to load."""
    if name == "kfac":
        return importlib.import_module("flaxlap.kfac")
    if name == "natural_gradient":
        return importlib.import_module("flaxlap._src.optimizers.natural_gradient").natural_gradient
    if name == "GaussNewton":
        return importlib.import_module("flaxlap._src.optimizers.gauss_newton").GaussNewton
    raise AttributeError(f"module 'flaxlap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
