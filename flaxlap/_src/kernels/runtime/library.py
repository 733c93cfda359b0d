"""Finds the compiled kernel libraries, and registers their handlers with XLA."""

import ctypes
import functools
import hashlib
import pathlib
import threading
import warnings

import jax

from flaxlap._src import errors

# JAX's name for each platform when lowering, and XLA's when registering.
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}

_REMEDY = (
    "Install the wheel, which has the CPU and CUDA libraries, or reinstall with a C++17 compiler on the "
    "PATH. The manual's GPU page says how to build one for ROCm."
)

_lock = threading.Lock()
_registered: set[tuple[str, str]] = set()


def _path(platform: str) -> pathlib.Path:
    return pathlib.Path(__file__).parents[1] / f"libflaxlap_{platform}.so"


@functools.cache
def _open(platform: str) -> ctypes.CDLL | OSError | None:
    if platform not in PLATFORMS or not _path(platform).exists():
        return None
    try:
        return ctypes.CDLL(str(_path(platform)))
    except OSError as error:
        return error


def load(platform: str) -> ctypes.CDLL | None:
    library = _open(platform)
    return library if isinstance(library, ctypes.CDLL) else None


@functools.cache
def fingerprint(platform: str) -> str:
    """Differs between builds, whose calling conventions may differ."""
    return hashlib.sha256(_path(platform).read_bytes()).hexdigest() if load(platform) else ""


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(
        f'flaxlap is on the slower XLA path, because {problem}. {_REMEDY} kernels="xla" silences this.',
        errors.EfficiencyWarning,
        stacklevel=2,
    )


def is_loaded(platform: str, kernels: str) -> bool:
    if load(platform) is not None:
        return True
    broken = isinstance(error := _open(platform), OSError)
    problem = f"this installation has no kernel library for {platform}"
    if broken:
        problem = f"its kernel library for {platform} cannot be loaded ({error})"
    if kernels == "native":
        raise errors.KernelError(
            f'kernels="native" was asked for at {errors.source_line()}, but {problem}. {_REMEDY} '
            'kernels="auto" runs without it.'
        )
    if broken or platform == "cpu":
        _warn_once(problem)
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
