"""Finds the compiled kernel libraries, and registers their handlers with XLA."""

import contextlib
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

_REMEDIES = {
    "cpu": "Install the wheel, or install from source again with CXX set to a C++17 compiler that works.",
    "cuda": "Install the wheel, which has the CUDA library.",
    "rocm": "The manual's GPU page says how to build the library for ROCm.",
}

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
    """Returns a hash that differs between builds, whose calling conventions may differ."""
    return hashlib.sha256(_path(platform).read_bytes()).hexdigest() if load(platform) else ""


def _why_not_loaded(platform: str) -> str:
    """Says why the platform's library is not loaded, and what to do about it."""
    error = _open(platform)
    build_failure = _path(platform).with_suffix(".failure")  # setup.py leaves this in the library's place.
    if isinstance(error, OSError):
        problem = f"its kernel library for {platform} cannot be loaded ({error})"
    elif build_failure.exists():
        reason = build_failure.read_text("utf-8").strip()
        problem = f"this installation has no kernel library for {platform} ({reason})"
    else:
        problem = f"this installation has no kernel library for {platform}"
    remedy = _REMEDIES.get(platform, "flaxlap has no kernels for that platform.")
    return f"{problem}. {remedy}"


@functools.cache
def _warn_once(explanation: str) -> None:
    warnings.warn(
        f'flaxlap is on the slower XLA path, because {explanation} kernels="xla" silences this.',
        errors.EfficiencyWarning,
        stacklevel=2,
    )


def is_loaded(platform: str, kernels: str) -> bool:
    """Tells whether the platform's library is loaded. If it is not, kernels="native" raises an error."""
    if load(platform) is not None:
        return True
    explanation = _why_not_loaded(platform)
    if kernels == "native":
        raise errors.KernelError(
            f'kernels="native" was asked for at {errors.source_line()}, but {explanation} '
            'kernels="auto" runs without it.'
        )
    # An install from source never has a GPU library, so the lack of one is no news to the user.
    is_broken = isinstance(_open(platform), OSError)
    if is_broken or platform == "cpu":
        _warn_once(explanation)
    return False


def target(op: str, platform: str) -> str:
    """Returns the name of the op's custom call, and registers it on first use."""
    name = f"flaxlap_{op}"
    with _lock:
        if (name, platform) not in _registered:
            handler = jax.ffi.pycapsule(getattr(load(platform), name))
            jax.ffi.register_ffi_target(name, handler, platform=PLATFORMS[platform])
            _registered.add((name, platform))
    return name


def register_early(op: str) -> None:
    """Registers an op's CPU kernel when flaxlap is imported.

    A process may run a program that it never lowered: one from the persistent compilation cache, a serialised
    executable, or an export under kernels="native". A GPU's library is loaded only once a program needs it.
    """
    if hasattr(load("cpu"), f"flaxlap_{op}"):
        # If this JAX refuses the handler, kernels="xla" must still work. The first use reports the error.
        with contextlib.suppress(RuntimeError):
            target(op, "cpu")
