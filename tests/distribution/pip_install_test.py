"""The build that pip runs, from a source distribution so that a file missing from it shows."""

import os
import shutil
import sys

from tests.distribution.installing import ROOT, from_bazel, install_and_run, run


def build_wheel(folder, compiler):
    sites = [from_bazel(name) for name in ["FLAXLAP_XLA_SITE", "FLAXLAP_KFAC_JAX_SITE"]]
    variables = {"CXX": str(compiler), "PYTHONPATH": os.pathsep.join(map(str, sites))}
    shutil.copytree(ROOT, folder / "checkout")
    make_sdist = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", make_sdist, cwd=folder / "checkout")
    [sdist] = folder.glob("*.tar.gz")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "--isolated", "wheel", *options, sdist, cwd=folder, **variables)
    [wheel] = folder.glob("*.whl")
    return wheel


def test_with_a_compiler_the_kernels_are_native(tmp_path):
    found = install_and_run(build_wheel(tmp_path, from_bazel("FLAXLAP_CXX")), tmp_path / "venv")
    assert found["native"]
    assert found["warnings"] == []


def test_without_a_compiler_the_library_says_once_that_it_uses_xla(tmp_path):
    found = install_and_run(build_wheel(tmp_path, tmp_path / "no-compiler"), tmp_path / "venv")
    assert not found["native"]
    [warning] = found["warnings"]
    assert "XLA path" in warning
