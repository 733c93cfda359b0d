"""Compares a GPU kernel with its reference on this machine's devices, before anything relies on it.

The tests cannot cover every device and driver. The check runs once per process for each op and dtype that
is used, and looks only at numbers, never at times.
"""

import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.support import Shape

if TYPE_CHECKING:
    from flaxlap._src.kernels.runtime.op import Op

PLATFORMS = {"cuda", "rocm"}
UNTRIED = 'it has never run on this hardware, so it needs kernels="native"'

_SAMPLES = 3
_TOLERANCE = 1000  # in epsilons of the largest result

_lock = threading.Lock()
_verdicts: dict[tuple[str, str, np.dtype], str | None] = {}


def _draw(rng: np.random.Generator, op: "Op", name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    x = op.admissible(name, rng.normal(size=(_SAMPLES, *shape)))
    return x.astype(dtype) if x.dtype.kind == "f" else x


def _devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def _disagreement(op: "Op", dtype: np.dtype, device: Any) -> str | None:
    rng = np.random.default_rng(0)
    cases = [{name: _draw(rng, op, name, shape, dtype) for name, shape in case.items()} for case in op.checks]

    def run(fn: Callable[..., Any], device: Any) -> list[np.ndarray]:
        program = jax.jit(lambda cases: [y for case in cases for y in jax.vmap(fn)(**case)])
        with jax.enable_x64(dtype == np.float64), jax.transfer_guard("allow"):
            return jax.device_get(program(jax.device_put(cases, device)))

    try:
        results = run(functools.partial(op, "unchecked"), device)
    except (RuntimeError, FloatingPointError) as error:
        return f"it did not run ({error})"
    # The CPU compiles the reference sooner, if JAX may use it.
    for actual, expected in zip(results, run(op.reference, [*_devices("cpu"), device][0])):
        deviation = np.abs(actual - expected).max() / np.abs(expected).max()
        if not deviation <= _TOLERANCE * np.finfo(dtype).eps:
            return f"it is off by {deviation:.1e} of the largest result"
    return None


def _check(op: "Op", platform: str, dtype: np.dtype) -> str | None:
    devices = {device.device_kind: device for device in reversed(_devices(platform))}
    if not devices:
        return f"no {platform} device to check the kernel on"
    if platform == "cuda" and any(float(getattr(x, "compute_capability", 8)) < 8 for x in devices.values()):
        return UNTRIED
    for kind, device in devices.items():
        # A new thread is outside the caller's traces, meshes and other JAX contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            problem = pool.submit(_disagreement, op, dtype, device).result()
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


def obstacle(op: "Op", platform: str, dtype: np.dtype) -> str | None:
    """Why the op's kernel cannot be trusted here, or None if it can."""
    if platform not in PLATFORMS:
        return None
    with _lock:
        if (key := (op.name, platform, dtype)) not in _verdicts:
            _verdicts[key] = _check(op, platform, dtype)
        return _verdicts[key]
