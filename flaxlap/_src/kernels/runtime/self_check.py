"""Compares a GPU kernel with its reference on this machine's devices, before anything relies on it.

The tests cannot cover every device and driver. The check runs once per process for each op and dtype that
is used, and looks only at numbers, never at times.
"""

import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.support import Shape

PLATFORMS = {"cuda", "rocm"}
# The value of `kernels` under which the check itself calls a kernel.
UNCHECKED = "unchecked"

_SAMPLES = 3
_TOLERANCE = 1000  # A result may be off by so many epsilons of the largest one.

Shapes = Mapping[str, Shape]


class Checkable(Protocol):
    """What the check needs of an op. `Op` describes the members."""

    @property
    def name(self) -> str: ...
    @property
    def reference(self) -> Callable[..., tuple[jax.Array, ...]]: ...
    @property
    def has_run(self) -> Callable[[Shapes], bool]: ...
    @property
    def checks(self) -> Sequence[Shapes]: ...
    @property
    def admissible(self) -> Callable[[str, np.ndarray], np.ndarray]: ...
    def __call__(self, kernels: str, **operands: jax.Array | None) -> tuple[jax.Array, ...]: ...


_lock = threading.Lock()
_verdicts: dict[tuple[str, str, np.dtype, bool], str | None] = {}


def _draw(rng: np.random.Generator, op: Checkable, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    x = op.admissible(name, rng.normal(size=(_SAMPLES, *shape)))
    return x.astype(dtype) if x.dtype.kind == "f" else x


def _devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def has_old_cuda_device() -> bool:
    """Tells whether a GPU here is older than Ampere. No kernel has run on such a one."""
    return any(float(getattr(device, "compute_capability", 8)) < 8 for device in _devices("cuda"))


def _results_of_all(fn: Callable[..., Any], cases: Sequence[Mapping[str, jax.Array]]) -> list[jax.Array]:
    results = []
    for operands in cases:
        results += jax.vmap(fn)(**operands)
    return results


def _disagreement(op: Checkable, checks: Sequence[Shapes], dtype: np.dtype, device: Any) -> str | None:
    """Runs the kernel on random operands, and says how it differs from the reference, if it does."""
    rng = np.random.default_rng(0)
    cases = []
    for shapes in checks:
        cases.append({name: _draw(rng, op, name, shape, dtype) for name, shape in shapes.items()})

    def run(fn: Callable[..., Any], device: Any) -> list[np.ndarray]:
        program = jax.jit(functools.partial(_results_of_all, fn))
        with jax.enable_x64(dtype == np.float64), jax.transfer_guard("allow"):
            return jax.device_get(program(jax.device_put(cases, device)))

    try:
        results = run(functools.partial(op, UNCHECKED), device)
    except (RuntimeError, FloatingPointError) as error:
        return f"it did not run ({error})"
    # The CPU compiles the reference sooner, if JAX may use it.
    cpus = _devices("cpu")
    references = run(op.reference, cpus[0] if cpus else device)
    for actual, expected in zip(results, references):
        deviation = np.abs(actual - expected).max() / np.abs(expected).max()
        if not deviation <= _TOLERANCE * np.finfo(dtype).eps:
            return f"it is off by {deviation:.1e} of the largest result"
    return None


def _check(op: Checkable, platform: str, dtype: np.dtype, has_run: bool) -> str | None:
    # Shapes that have never run may take other code, which a check of the tried shapes must not launch.
    checks = [shapes for shapes in op.checks if op.has_run(shapes) == has_run]
    if not checks:
        return "no self-check covers this shape"
    # The first device of each kind stands for the others.
    devices = {device.device_kind: device for device in reversed(_devices(platform))}
    if not devices:
        return f"no {platform} device to check the kernel on"
    for kind, device in devices.items():
        # A new thread is outside the caller's traces, meshes and other JAX contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            problem = pool.submit(_disagreement, op, checks, dtype, device).result()
        if problem:
            warnings.warn(
                f"flaxlap's {dtype} {op.name} kernel failed its check on {kind}: {problem}. The slower XLA "
                "path runs in its place, so results are not affected. On NVIDIA the kernels need a driver "
                "for CUDA 12 or later; if that is not the cause, please report this. "
                'kernels="xla" silences this.',
                errors.EfficiencyWarning,
                stacklevel=2,
            )
            return "failed self-check"
    return None


def obstacle(op: Checkable, platform: str, dtype: np.dtype, shapes: Shapes) -> str | None:
    """Says why the op's kernel cannot be trusted here with operands of these shapes, if it cannot."""
    if platform not in PLATFORMS:
        return None
    has_run = op.has_run(shapes)
    key = (op.name, platform, dtype, has_run)
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = _check(op, platform, dtype, has_run)
        return _verdicts[key]
