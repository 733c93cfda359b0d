"""The training benchmark, and the GPU benchmark's processes and time limit, on whichever device there is."""

import os
import subprocess
import sys

import pytest


def row_of(*flags):
    return last_row("benchmarks.gpu_models", "--models=pinn_3", "--walkers=8", *flags)


def last_row(*arguments):
    command = [sys.executable, "-m", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return output.splitlines()[-1].strip("| ").split(" | ")


def test_model_is_checked_and_timed():
    pytest.importorskip("folx")
    name, ratios, _, _, errors, _ = row_of()
    assert name == "pinn_3" and all(float(ratio) > 0 for ratio in ratios.split(", "))
    assert all(0 < float(error) < 1e-4 for error in errors.split(", "))


def test_model_that_gets_no_time_says_so():
    assert row_of("--seconds=0") == ["pinn_3"] + ["out of time"] * 5


def test_training_step_is_checked_and_timed():
    flags = ["--workloads=elasticity_64", "--points=8", "--chunks=2", "--rounds=1"]
    name, ratio, _, alternatives, *_ = last_row("benchmarks.training", *flags)
    assert name == "elasticity_64" and float(ratio) > 0 and "jet, 2" in alternatives
