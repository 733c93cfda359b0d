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


def compile_cpu_library(scratch: pathlib.Path) -> None:
    jaxlib = unpacked("third_party/xla/xla.lock", scratch, "jaxlib/include/xla/ffi/")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = runpy.run_path("tools/flags.bzl")
    includes = ["-I.", "-isystem", str(jaxlib / "jaxlib/include")]
    sources = [path for path in sorted(KERNELS.rglob("*.cc")) if "cuda" not in path.parts]

    def compile_one(source: pathlib.Path) -> pathlib.Path:
        obj = scratch / source.with_suffix(".o")
        obj.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [*compiler, *flags["LANGUAGE"], *flags["HOST"], *includes, "-c", source, "-o", obj], check=True
        )
        return obj

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([*compiler, "-shared", "-pthread", *objects, "-o", CPU_LIBRARY], check=True)


class BuildPackage(build_py):
    def run(self) -> None:
        shutil.rmtree(KFAC_JAX, ignore_errors=True)
        CPU_LIBRARY.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            vendor_kfac_jax(pathlib.Path(scratch))
            try:
                compile_cpu_library(pathlib.Path(scratch))
            except (OSError, subprocess.CalledProcessError) as error:
                logging.warning("The CPU kernels were not built, so flaxlap will use the XLA path: %s", error)

        if self.editable_mode:
            return super().run()
        target = pathlib.Path(self.build_lib)
        shutil.rmtree(target / "flaxlap", ignore_errors=True)  # Files of an earlier build must not linger.
        super().run()
        self.copy_tree(str(KFAC_JAX), str(target / KFAC_JAX))
        if CPU_LIBRARY.exists():
            self.copy_file(str(CPU_LIBRARY), str(target / CPU_LIBRARY))


class PlatformDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True  # The kernel library ties the wheel to a platform.


setuptools.setup(cmdclass={"build_py": BuildPackage}, distclass=PlatformDistribution)
