"""Compares a GPU kernel with its reference on this machine's devices, before kernels="auto" relies on it.

The tests cannot cover every device and driver. The check runs once per process for each op and dtype that
is used, and looks only at numbers, never at times.
"""

import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from flaxlap.core import errors

PLATFORMS = {"cuda"}

_SAMPLES = 3
_TOLERANCE = 1000  # in epsilons of the largest result

_NORM = dict(jacobian=(5, 3, 300), unit=(3, 300), inverse=(3, 1), laplacian=(3, 300), scale=(1, 300))
_QUERY, _KEY, _SCORES = (9, 2, 12), (19, 2, 12), (2, 9, 19)
# One sample's operands: a few blocks' worth, with ragged edges.
SHAPES: Mapping[str, Mapping[str, tuple[int, ...]]] = {
    "elementwise": dict.fromkeys(["first", "second", "laplacian", "keep"], (5, 36))
    | dict(jacobian=(11, 5, 36), diagonal=(5, 11)),
    "layer_norm": _NORM | dict(diagonal=(3, 5)),
    "rms_norm": _NORM | dict(diagonal=(1, 5)),
    "attention": dict.fromkeys(["query", "query_laplacian"], _QUERY)
    | dict.fromkeys(["key", "key_laplacian", "value", "value_laplacian"], _KEY)
    | dict.fromkeys(["probabilities", "bias_laplacian", "mask"], _SCORES)
    | dict(query_jacobian=(3, *_QUERY), key_jacobian=(3, *_KEY), value_jacobian=(3, *_KEY))
    | dict(bias_jacobian=(3, *_SCORES), diagonal=(3,)),
    "slogdet": dict(matrix=(2, 6, 6), jacobian=(5, 2, 6, 6), laplacian=(2, 6, 6), diagonal=(5,)),
}

_lock = threading.Lock()
_verdicts: dict[tuple[str, str, np.dtype], str | None] = {}


def _draw(rng: np.random.Generator, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    x = rng.normal(size=(_SAMPLES, *shape))
    if name in ("keep", "mask"):
        return x > -1
    if name == "matrix":  # well conditioned, with its pivots off the diagonal
        x = 0.1 * x + np.roll(np.eye(shape[-1]), 1, 0)
    return x.astype(dtype)


def _disagreement(op: Any, dtype: np.dtype, device: Any) -> str | None:
    rng = np.random.default_rng(0)
    operands = {name: _draw(rng, name, shape, dtype) for name, shape in SHAPES[op.name].items()}

    def run(fn: Callable[..., Any]) -> list[np.ndarray]:
        with jax.enable_x64(dtype == np.float64), jax.transfer_guard("allow"):
            return jax.device_get(jax.jit(jax.vmap(fn))(**jax.device_put(operands, device)))

    try:
        results = list(zip(run(functools.partial(op, "native")), run(op.reference)))
    except (RuntimeError, FloatingPointError) as error:
        return f"it did not run ({error})"
    for actual, expected in results:
        deviation = np.abs(actual - expected).max() / np.abs(expected).max()
        if not deviation <= _TOLERANCE * np.finfo(dtype).eps:
            return f"it is off by {deviation:.1e} of the largest result"
    return None


def _check(op: Any, platform: str, dtype: np.dtype) -> str | None:
    try:
        devices = {device.device_kind: device for device in reversed(jax.local_devices(backend=platform))}
    except RuntimeError:
        return f"no {platform} device to check the kernel on"
    for kind, device in devices.items():
        # A new thread is outside the caller's traces, meshes and other JAX contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            problem = pool.submit(_disagreement, op, dtype, device).result()
        if problem:
            warnings.warn(
                f"flaxlap's {dtype} {op.name} kernel failed its check on {kind}: {problem}. The slower XLA "
                "path runs in its place, so results are not affected. The kernels need compute capability "
                "8.0 and a driver for CUDA 13; if this machine has both, please report this. "
                'kernels="xla" silences this.',
                errors.EfficiencyWarning,
                stacklevel=2,
            )
            return "failed self-check"
    return None


def obstacle(op: Any, platform: str, dtype: np.dtype) -> str | None:
    """Why the op's kernel cannot be trusted here, or None if it can."""
    if platform not in PLATFORMS:
        return None
    with _lock:
        if (key := (op.name, platform, dtype)) not in _verdicts:
            _verdicts[key] = _check(op, platform, dtype)
        return _verdicts[key]
