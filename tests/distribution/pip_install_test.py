"""The build that pip runs, from a source distribution so that a file missing from it shows."""

import os
import shlex
import shutil
import sys

import pytest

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


def compiler_from(script, folder):
    (folder / "compiler.sh").write_text(script)
    return shlex.join(["sh", str(folder / "compiler.sh")])


def test_with_a_compiler_the_kernels_are_native(tmp_path):
    """Bazel has compiled these sources already, and tools/check_install.py does so through pip.

    So this compiler only preprocesses them, which finds any missing file, and hands over Bazel's library.
    """
    compiler, library = from_bazel("FLAXLAP_CXX"), from_bazel("FLAXLAP_CPU_LIBRARY")
    script = f"""
        for output; do :; done
        case "$output" in
          *.o) exec {shlex.quote(str(compiler))} -E "$@" ;;
          *) cat {shlex.quote(str(library))} > "$output" ;;
        esac
    """
    found = install_and_run(build_wheel(tmp_path, compiler_from(script, tmp_path)), tmp_path / "venv")
    assert found["native"]
    assert found["warnings"] == []


@pytest.mark.parametrize("exists", [False, True], ids=["no_compiler", "failing_compiler"])
def test_without_kernels_the_library_says_once_why_it_uses_xla(exists, tmp_path):
    failing = compiler_from("echo 'simd.h:1: error: unknown intrinsic' >&2; exit 1", tmp_path)
    compiler = failing if exists else tmp_path / "no-compiler"
    found = install_and_run(build_wheel(tmp_path, compiler), tmp_path / "venv")
    assert not found["native"]
    [warning] = found["warnings"]
    assert "XLA path" in warning
    assert ("found no C++ compiler" in warning) == (not exists)
    assert ("failed to compile" in warning and "unknown intrinsic" in warning) == exists
