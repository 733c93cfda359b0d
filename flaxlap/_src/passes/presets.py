"""Handles the precision presets that reach float32's accuracy on NVIDIA's tensor cores.

JAX would round float64 products under them, run convolutions in TF32, and refuse two of them on a CPU. Here a
preset applies only to float32 matrix products on CUDA, and means full precision everywhere else. To settle a
preset is to make that choice for one equation.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flaxlap._src import programs, versions
from flaxlap._src.algebra.precision import FULL, PRESETS, compilable
from flaxlap._src.ir import calls
from flaxlap._src.trees import split_arrays

PLATFORM = "cuda"


class _PrecisionSettings(NamedTuple):
    """The settings of the program that is being made."""

    on_tensor_cores: bool = False
    user_default: str | None = None  # What the user set with `jax.default_matmul_precision`.


_OUTSIDE_A_PROGRAM = _PrecisionSettings()
_settings = contextvars.ContextVar("flaxlap_precision", default=_OUTSIDE_A_PROGRAM)


def _is_preset(name: str | None) -> bool:
    return name in [preset.name for preset in PRESETS]


def as_full_precision() -> contextlib.AbstractContextManager[object]:
    """Hides a preset that `jax.default_matmul_precision` has set."""
    if _is_preset(jax.config.jax_default_matmul_precision):
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def _has_preset(eqn: versions.Equation) -> bool:
    return eqn.params.get("precision") in PRESETS


def holds_any(jaxpr: versions.Jaxpr) -> bool:
    """Tells whether any equation of the jaxpr, at any depth, has a preset."""
    return any(_has_preset(eqn) for eqn in programs.equations(jaxpr))


def _settled(eqn: versions.Equation, on_tensor_cores: bool) -> versions.Equation:
    """Replaces the equation's preset by full precision, unless it is a float32 product on tensor cores."""
    if not _has_preset(eqn):
        return eqn
    is_float32 = all(x.aval.dtype == jnp.float32 for x in [*eqn.invars, *eqn.outvars])
    if on_tensor_cores and is_float32 and eqn.primitive.name == "dot_general":
        shapes = [x.aval.shape for x in eqn.invars]
        precision = compilable(eqn.params["precision"], eqn.params["dimension_numbers"], *shapes)
    else:
        precision = FULL
    return eqn.replace(params=eqn.params | {"precision": precision})


def _with_settled(jaxpr: versions.Jaxpr, on_tensor_cores: bool) -> versions.Jaxpr:
    """Settles all presets of the jaxpr, and those of the derivative rules that will be traced from it."""
    user_default = _settings.get().user_default
    # An outer `grad` traces a custom rule when the transform's precision has ended, so the rule must carry
    # it.
    needs_change = _is_preset(user_default) or any(
        _has_preset(eqn) or calls.has_own_derivative(eqn) for eqn in programs.equations(jaxpr)
    )
    if not needs_change:
        return jaxpr
    settle = functools.partial(_settled, on_tensor_cores=on_tensor_cores)
    precision_of_rules = "highest" if _is_preset(user_default) else user_default
    context_of_rules = functools.partial(jax.default_matmul_precision, precision_of_rules)
    return programs.with_equations(jaxpr, settle, context_of_rules)


def on_platform(
    compute: Callable[[versions.Jaxpr], Any], jaxpr: versions.Jaxpr, on_tensor_cores: bool
) -> Any:
    """Calls `compute` on the jaxpr, with its presets settled for a platform that is already known."""
    token = _settings.set(_PrecisionSettings(on_tensor_cores, jax.config.jax_default_matmul_precision))
    try:
        with as_full_precision():
            return compute(_with_settled(jaxpr, on_tensor_cores))
    finally:
        _settings.reset(token)


def trace(fn: Callable[..., Any], *args: Any) -> versions.Jaxpr:
    """Traces a rule, and settles its presets.

    A rule is traced later than the function that it stands in, when `on_platform` has hidden the user's
    default precision. So it must get its presets here.
    """
    settings = _settings.get()
    precision: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if settings.on_tensor_cores:
        precision = jax.default_matmul_precision(settings.user_default)
    with precision:
        jaxpr = jax.make_jaxpr(fn)(*args)
        return _with_settled(jaxpr, settings.on_tensor_cores)


def on_each_platform(compute: Callable[[versions.Jaxpr], Any], jaxpr: versions.Jaxpr) -> Any:
    """Calls `compute` on the jaxpr with its presets and without. The choice is made when JAX lowers it."""
    keeps_presets_on_tensor_cores = holds_any(_with_settled(jaxpr, on_tensor_cores=True))
    if not keeps_presets_on_tensor_cores:
        return on_platform(compute, jaxpr, on_tensor_cores=False)

    # A branch can return only arrays, so the rest of its result is put back afterwards.
    rebuilders = []

    def branch(on_tensor_cores: bool) -> list[jax.Array]:
        arrays, rebuild = split_arrays(on_platform(compute, jaxpr, on_tensor_cores))
        rebuilders.append(rebuild)
        return arrays

    branches: dict[str, Any] = {
        PLATFORM: lambda: branch(on_tensor_cores=True),
        "default": lambda: branch(on_tensor_cores=False),
    }
    chosen_arrays = jax.lax.platform_dependent(**branches)
    return rebuilders[0](chosen_arrays)
