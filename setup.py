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

import setuptools
from setuptools.command.build_py import build_py

KERNELS = pathlib.Path("flaxlap/_src/kernels")
CPU_LIBRARY = KERNELS / "libflaxlap_cpu.so"
KFAC_JAX = pathlib.Path("flaxlap/kfac/_kfac_jax")


def site_directory(distribution: str) -> pathlib.Path:
    return pathlib.Path(str(importlib.metadata.distribution(distribution).locate_file("")))


def compile_cpu_library(scratch: pathlib.Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = runpy.run_path("tools/flags.bzl")
    includes = ["-I.", "-isystem", str(site_directory("jaxlib") / "jaxlib/include")]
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
        vendor = [sys.executable, "third_party/kfac_jax/vendor.py", site_directory("kfac-jax"), KFAC_JAX]
        subprocess.run(vendor, check=True)

        CPU_LIBRARY.unlink(missing_ok=True)
        try:
            compile_cpu_library(pathlib.Path(self.get_finalized_command("build").build_temp))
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
