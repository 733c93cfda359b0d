"""Finds the compiled kernel libraries, and registers their handlers with XLA."""

import ctypes
import functools
import pathlib
import threading
import warnings

import jax

from flaxlap._src import errors

# JAX's name for each platform when lowering, and XLA's when registering.
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}

_lock = threading.Lock()
_registered: set[tuple[str, str]] = set()


@functools.cache
def load(platform: str) -> ctypes.CDLL | None:
    path = pathlib.Path(__file__).parents[1] / f"libflaxlap_{platform}.so"
    return ctypes.CDLL(str(path)) if platform in PLATFORMS and path.exists() else None


@functools.cache
def _warn_once(platform: str) -> None:
    warnings.warn(
        f"flaxlap was installed without its {platform} kernels, so it is on the slower XLA path. Install "
        'the wheel, or reinstall with a C++17 compiler on the PATH. kernels="xla" silences this.',
        errors.EfficiencyWarning,
        stacklevel=2,
    )


def is_loaded(platform: str, kernels: str) -> bool:
    if load(platform) is not None:
        return True
    if kernels == "native":
        raise errors.KernelError(
            f'kernels="native" was asked for at {errors.source_line()}, but this installation has no '
            f'kernel library for {platform}. Use kernels="auto", or install the wheel, which has the '
            "CPU and CUDA libraries."
        )
    if platform == "cpu":
        _warn_once(platform)
    return False


def target(op: str, platform: str) -> str:
    """The name of the op's custom call, which is registered on first use."""
    name = f"flaxlap_{op}"
    with _lock:
        if (name, platform) not in _registered:
            handler = jax.ffi.pycapsule(getattr(load(platform), name))
            jax.ffi.register_ffi_target(name, handler, platform=PLATFORMS[platform])
            _registered.add((name, platform))
    return name
