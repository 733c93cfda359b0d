"""The parts of the pip build that pyproject.toml cannot express: the CPU kernels and the patched kfac-jax.

Both are built in the source tree and copied from there. That serves editable installs, and also Python
started in a checkout, which imports the checkout rather than the installed package.
"""

import concurrent.futures
import importlib.metadata
import logging
import os
import pathlib
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile

import setuptools
from setuptools.command.build_py import build_py

KERNELS = pathlib.Path("flaxlap/_src/kernels")
CPU_LIBRARY = KERNELS / "libflaxlap_cpu.so"
# Says why there is no library. flaxlap/_src/kernels/runtime/library.py quotes it in its warning.
FAILURE_NOTE = CPU_LIBRARY.with_suffix(".failure")
KFAC_JAX = pathlib.Path("flaxlap/kfac/_kfac_jax")


def unpacked(lock: str, scratch: pathlib.Path, prefix: str = "") -> pathlib.Path:
    """A folder with the files under `prefix` of the one release in `lock`, fetched unless it is installed.

    As build requirements these releases would bring their own, which we do not use and which some Pythons
    cannot install. The files are the same for every Python, so we take the wheel for the oldest.
    """
    name, version = pathlib.Path(lock).read_text().split()[0].split("==")
    for installed in importlib.metadata.distributions(name=name):
        if installed.version == version:
            return pathlib.Path(str(installed.locate_file("")))
    folder = scratch / name
    options = ["--no-deps", "--require-hashes", "--only-binary=:all:", "--python-version=3.11"]
    download = [sys.executable, "-m", "pip", "download", *options, "--dest", folder, "-r", lock]
    # The user's constraints are on what is installed, and these are not.
    if subprocess.run(download, env=os.environ | {"PIP_CONSTRAINT": os.devnull}).returncode:
        sys.exit(f"The build could not fetch {name} {version}. Name a mirror in PIP_INDEX_URL or pip.conf.")
    [path] = folder.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder, [file for file in wheel.namelist() if file.startswith(prefix)])
    return folder


def vendor_kfac_jax(scratch: pathlib.Path) -> None:
    release = unpacked("third_party/kfac_jax/kfac_jax.lock", scratch)
    subprocess.run([sys.executable, "third_party/kfac_jax/vendor.py", release, KFAC_JAX], check=True)


class KernelsNotBuilt(Exception):
    """Holds the reason, in words for the user."""


def run_compiler(task: str, *arguments: str | pathlib.Path) -> None:
    """Runs the user's C++ compiler. `task` completes the words "the compiler failed to"."""
    compiler = os.environ.get("CXX") or "c++"
    command = [*shlex.split(compiler), *arguments]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError as error:
        raise KernelsNotBuilt(f"the build found no C++ compiler named {compiler}") from error
    except OSError as error:
        raise KernelsNotBuilt(f"the build could not start the compiler {compiler}: {error}") from error
    output = result.stdout + result.stderr
    sys.stderr.write(output)
    if result.returncode:
        error_lines = [line.strip() for line in output.splitlines() if "error" in line.lower()]
        detail = error_lines[0] if error_lines else f"exit status {result.returncode}"
        raise KernelsNotBuilt(f"the compiler {compiler} failed to {task}: {detail}")


def compile_cpu_library(scratch: pathlib.Path) -> None:
    jaxlib = unpacked("third_party/xla/xla.lock", scratch, "jaxlib/include/xla/ffi/")
    flags = runpy.run_path("tools/flags.bzl")
    options = [*flags["LANGUAGE"], *flags["HOST"], "-I.", "-isystem", jaxlib / "jaxlib/include"]
    sources = [path for path in sorted(KERNELS.rglob("*.cc")) if "cuda" not in path.parts]

    def compile_one(source: pathlib.Path) -> pathlib.Path:
        obj = scratch / source.with_suffix(".o")
        obj.parent.mkdir(parents=True, exist_ok=True)
        run_compiler(f"compile {source}", *options, "-c", source, "-o", obj)
        return obj

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    run_compiler("link the library", "-shared", "-pthread", *objects, "-o", CPU_LIBRARY)


class BuildPackage(build_py):
    def run(self) -> None:
        shutil.rmtree(KFAC_JAX, ignore_errors=True)
        CPU_LIBRARY.unlink(missing_ok=True)
        FAILURE_NOTE.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            vendor_kfac_jax(pathlib.Path(scratch))
            try:
                compile_cpu_library(pathlib.Path(scratch))
            except KernelsNotBuilt as reason:
                logging.warning("flaxlap will use the slower XLA path, because %s", reason)
                FAILURE_NOTE.write_text(f"{reason}\n", "utf-8")

        if self.editable_mode:
            return super().run()
        target = pathlib.Path(self.build_lib)
        shutil.rmtree(target / "flaxlap", ignore_errors=True)  # Files of an earlier build must not linger.
        super().run()
        self.copy_tree(str(KFAC_JAX), str(target / KFAC_JAX))
        for product in (CPU_LIBRARY, FAILURE_NOTE):
            if product.exists():
                self.copy_file(str(product), str(target / product))


class PlatformDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True  # The kernel library ties the wheel to a platform.


setuptools.setup(cmdclass={"build_py": BuildPackage}, distclass=PlatformDistribution)
