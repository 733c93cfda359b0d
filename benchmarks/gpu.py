"""Runs the kernel tests and both benchmarks on a GPU, and writes the tables.

python benchmarks/gpu.py [--out=gpu.md] [--sanitize]

It ends within 10 minutes, and writes each part as soon as it has it. It measures the flaxlap that is
installed, with the extras `test` and `benchmark`.
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

ROOT = pathlib.Path(__file__).parents[1]
TESTS = [f"tests/kernels/{name}_test.py" for name in ("ops", "cuda/device", "cuda/self_check")]
SECONDS = 580
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]

_DESCRIBE = """
import jax, sys
from flaxlap._src.kernels.runtime import library
if jax.default_backend() != "gpu":
    sys.exit("JAX finds no GPU. Install jax[cuda] on a machine that has one.")
if library.load("cuda") is None:
    sys.exit(f"{library.__file__} has no CUDA library beside it. Install the wheel.")
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.")
"""


def _run(folder: str, *command: str, **variables: str) -> str:
    """The command's output. A failure ends this program too."""
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    print(f"{done.stdout}[{time.perf_counter() - start:.0f} s]\n", flush=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout.strip()


def _test(folder: str, *arguments: str, under: Sequence[str] = ()) -> str:
    """The summary line. The workers share the GPU, so each takes only the memory that it needs."""
    workers = str(min(8, os.cpu_count() or 1))
    command = [*under, sys.executable, "-m", "pytest", "-q", "-n", workers, *arguments]
    output = _run(folder, *command, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    return next(line for line in reversed(output.splitlines()) if " passed" in line)


def _sanitize(folder: str) -> Iterator[str]:
    for tool in SANITIZER_TOOLS:
        # JAX probes the driver with calls that fail by design.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--kernel-name", "kns=flaxlap"]
        sanitizer += ["--error-exitcode=1", "--target-processes=all", "--report-api-errors=no"]
        summary = _test(folder, f"{TESTS[1]}::test_kernel_matches_reference", under=sanitizer)
        yield f"compute-sanitizer {tool}: no errors; {summary}."


def _measure(folder: str, deadline: float) -> Iterator[str]:
    yield f"Kernel tests: {_test(folder, *TESTS)}."
    yield _run(folder, sys.executable, "-m", "benchmarks.gpu_kernels")
    left = f"--seconds={deadline - time.monotonic():.0f}"
    yield _run(folder, sys.executable, "-m", "benchmarks.gpu_models", left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="gpu.md", help="where the tables go")
    parser.add_argument("--sanitize", action="store_true", help="run only compute-sanitizer")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    # In the checkout, its own flaxlap would hide the installed one.
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tests", "benchmarks"):
            shutil.copytree(ROOT / name, pathlib.Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        text = _run(folder, sys.executable, "-c", _DESCRIBE) + "\n"
        for part in _sanitize(folder) if options.sanitize else _measure(folder, deadline):
            text += f"\n{part}\n"
            options.out.write_text(text)


if __name__ == "__main__":
    main()
