"""Installs a wheel beside flaxlap's run-time dependencies, with no network, and runs the main job there."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def from_bazel(variable):
    """The path in an environment variable that Bazel sets for these tests."""
    if variable not in os.environ:
        pytest.skip("needs what Bazel builds: run tools/bazel test //tests/distribution/...")
    return pathlib.Path(os.environ[variable])


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_run(wheel, folder):
    runtime = from_bazel("FLAXLAP_RUNTIME_PINS").resolve().parent
    run(runtime / "bin/python3", "-m", "venv", "--without-pip", folder)
    [dependencies] = runtime.glob("lib/python3*/site-packages")
    site = folder / dependencies.relative_to(runtime)
    (site / "dependencies.pth").write_text(f"{dependencies}\n")
    python = folder / "bin/python3"
    # With no index, this also checks that the wheel asks for nothing but those dependencies.
    run(sys.executable, "-m", "pip", "--isolated", "--python", python, "install", "--no-index", wheel)
    found = json.loads(run(python, "-I", ROOT / "tests/distribution/main_job.py", cwd=folder))
    assert pathlib.Path(found["file"]).is_relative_to(site)
    assert found["kfac_jax"].startswith("flaxlap.kfac.")
    return found
