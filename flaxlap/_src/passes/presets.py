"""Precision presets that reach float32's accuracy on NVIDIA's tensor cores.

JAX would round float64 products under them, run convolutions in TF32, and refuse two of them on a CPU. Here a
preset applies only to float32 matrix products on CUDA, and means full precision everywhere else.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors, versions
from flaxlap._src.algebra.einsum import PRESETS
from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.ir import calls
from flaxlap._src.trees import split_arrays

PLATFORM = "cuda"

# Of the program that is being made: whether it is for tensor cores, and the user's default precision.
_program = contextvars.ContextVar[tuple[bool, str | None]]("program", default=(False, None))


def _is_preset(name: str | None) -> bool:
    return name in [preset.name for preset in PRESETS]


def as_full_precision() -> contextlib.AbstractContextManager[object]:
    """Hides a preset that `jax.default_matmul_precision` has set."""
    is_set = _is_preset(jax.config.jax_default_matmul_precision)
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


def _may_multiply_later(eqn: versions.Equation) -> bool:
    """Whether it has a derivative rule with products of its own, which an outer `grad` would trace.

    The transform's default precision has ended by then, so the rule must carry it along.
    """
    kind = calls.kind_of(eqn)
    if kind is calls.Kind.CUSTOM_JVP:
        _, file = versions.definition_site(calls.body_of(eqn))
        return errors.package_of(file) != "jax"
    return kind is calls.Kind.CUSTOM_VJP


def _with_settled(jaxpr: versions.Jaxpr, on_tensor_cores: bool) -> versions.Jaxpr:
    change = functools.partial(_settled, on_tensor_cores=on_tensor_cores)
    default = _program.get()[1]
    if not (
        _is_preset(default) or holds_any(jaxpr) or any(map(_may_multiply_later, versions.equations(jaxpr)))
    ):
        return jaxpr
    of_rules = functools.partial(jax.default_matmul_precision, "highest" if _is_preset(default) else default)
    return versions.with_equations(jaxpr, change, of_rules)


def on_platform(
    compute: Callable[[versions.Jaxpr], Any], jaxpr: versions.Jaxpr, on_tensor_cores: bool
) -> Any:
    token = _program.set((on_tensor_cores, jax.config.jax_default_matmul_precision))
    try:
        with as_full_precision():
            return compute(_with_settled(jaxpr, on_tensor_cores))
    finally:
        _program.reset(token)


def trace(fn: Callable[..., Any], *args: Any) -> versions.Jaxpr:
    """For a rule, which is traced after the function that it stands in, and so must get its presets here."""
    on_tensor_cores, default = _program.get()
    with jax.default_matmul_precision(default) if on_tensor_cores else contextlib.nullcontext():
        return _with_settled(jax.make_jaxpr(fn)(*args), on_tensor_cores)


def on_each_platform(compute: Callable[[versions.Jaxpr], Any], jaxpr: versions.Jaxpr) -> Any:
    """compute(jaxpr), with or without its presets. The choice is made when the program is lowered."""
    if not holds_any(_with_settled(jaxpr, True)):
        return on_platform(compute, jaxpr, False)
    rebuilders = []

    def arrays(on_tensor_cores: bool) -> list[jax.Array]:
        traced, rebuild = split_arrays(on_platform(compute, jaxpr, on_tensor_cores))
        rebuilders.append(rebuild)
        return traced

    branches: dict[str, Any] = {PLATFORM: lambda: arrays(True), "default": lambda: arrays(False)}
    found = jax.lax.platform_dependent(**branches)
    return rebuilders[0](found)
