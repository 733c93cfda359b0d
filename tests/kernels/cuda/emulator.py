"""Builds and calls emulation/main.cc, which runs the CUDA kernels' source on the host."""

import functools
import hashlib
import os
import pathlib
import shutil
import subprocess
import tempfile

import jax
import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[3]
FOLDER = pathlib.Path(__file__).parent / "emulation"
SANITIZERS = {
    "asan": ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"],
    "tsan": ["-fsanitize=thread"],
}


class Failure(Exception):
    """Holds what the emulator or its sanitizer printed."""


@functools.cache
def _can_sanitize(compiler, sanitizer):
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, *SANITIZERS[sanitizer], "-x", "c++", "-", "-o", f"{folder}/empty"]
        built = subprocess.run(command, input=b"int main() {}", capture_output=True)
        return not built.returncode and not subprocess.run(command[-1:], capture_output=True).returncode


@functools.cache
def binary(sanitizer):
    if given := os.environ.get(f"FLAXLAP_EMULATOR_{sanitizer.upper()}"):
        return os.path.abspath(given)
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if not compiler or not _can_sanitize(compiler, sanitizer):
        pytest.skip(f"needs a C++ compiler whose {sanitizer} runs here")
    sources = [
        path for folder in (FOLDER, ROOT / "flaxlap/_src/kernels") for path in sorted(folder.rglob("*"))
    ]
    sources = [p for p in sources if p.suffix in (".h", ".cu", ".cuh", ".cc") and not p.match("cpu*")]
    digest = hashlib.sha256(b"".join(p.read_bytes() for p in sources if p.parent.name != "cpu")).hexdigest()
    path = ROOT / "build" / f"emulator_{sanitizer}_{digest[:16]}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O1", "-g1", "-pthread", "-fno-strict-aliasing", *SANITIZERS[sanitizer]]
        includes = [f"-I{ROOT}", f"-I{FOLDER}", "-isystem", jax.ffi.include_dir()]
        subprocess.run([compiler, *flags, *includes, FOLDER / "main.cc", "-o", partial], check=True)
        partial.replace(path)
    return path


# The lanes of a warp, and the KiB of shared memory for a block.
DEVICES = {"ampere": (32, 99), "turing": (32, 64), "cdna": (64, 64)}


def call(sanitizer, op, arrays, results, handler=None, device="ampere"):
    """The op's results, shaped like `results`, for operands that all have their batch axes."""
    integers = lambda *values: np.array(values, np.int64).tobytes()
    header = lambda x: integers(-4 if x.dtype == np.int32 else x.dtype.itemsize, x.ndim, *x.shape)
    operands = arrays.values()
    message = integers(len(operands), len(results))
    message += b"".join([*(header(x) + x.tobytes() for x in operands), *map(header, results)])
    # LeakSanitizer cannot run in every sandbox, and the kernels allocate nothing.
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    command = [binary(sanitizer), handler or op.name, " ".join(arrays), *map(str, DEVICES[device])]
    done = subprocess.run(command, input=message, capture_output=True, env=os.environ | options, timeout=120)
    if done.returncode:
        raise Failure(done.stderr.decode())
    starts = np.cumsum([0, *(x.nbytes for x in results)])
    return [
        np.frombuffer(done.stdout, x.dtype, x.size, at).reshape(x.shape) for x, at in zip(results, starts)
    ]
