"""Precision presets that reach float32's accuracy on NVIDIA's tensor cores.

JAX would round float64 products under them, run convolutions in TF32, and refuse two of them on a CPU. Here a
preset applies only to float32 matrix products on CUDA, and means full precision everywhere else.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.algebra.einsum import PRESETS
from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.passes import marker

PLATFORM = "cuda"


def as_full_precision() -> contextlib.AbstractContextManager[object]:
    """Hides a preset that `jax.default_matmul_precision` has set."""
    is_set = jax.config.jax_default_matmul_precision in [preset.name for preset in PRESETS]
    return jax.default_matmul_precision("highest") if is_set else contextlib.nullcontext()


def _settled(eqn: versions.Equation, on_tensor_cores: bool) -> versions.Equation:
    if eqn.params.get("precision") not in PRESETS:
        return eqn
    is_single = all(x.aval.dtype == jnp.float32 for x in [*eqn.invars, *eqn.outvars])
    if on_tensor_cores and is_single and eqn.primitive.name == "dot_general":
        return eqn
    return eqn.replace(params=eqn.params | {"precision": (HIGHEST, HIGHEST)})


def holds_any(jaxpr: versions.Jaxpr) -> bool:
    return any(eqn.params.get("precision") in PRESETS for eqn in versions.equations(jaxpr))


def settled(jaxpr: versions.Jaxpr, on_tensor_cores: bool) -> versions.Jaxpr:
    return versions.with_equations(jaxpr, functools.partial(_settled, on_tensor_cores=on_tensor_cores))


def on_each_platform(compute: Callable[[versions.Jaxpr], Any], jaxpr: versions.Jaxpr) -> Any:
    """compute(jaxpr), with or without its presets. The choice is made when the program is lowered."""
    if not holds_any(fast := settled(jaxpr, True)):
        return compute(fast)
    rebuilders = []

    def arrays(jaxpr: versions.Jaxpr) -> list[jax.Array]:
        traced, rebuild = marker.split_arrays(compute(jaxpr))
        rebuilders.append(rebuild)
        return traced

    branches: dict[str, Any] = {
        PLATFORM: lambda: arrays(fast),
        "default": lambda: arrays(settled(jaxpr, False)),
    }
    found = jax.lax.platform_dependent(**branches)
    return rebuilders[0](found)
