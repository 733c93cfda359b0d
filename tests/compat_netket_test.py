import importlib
import importlib.util
import os
import subprocess
import sys

import pytest

import flaxlap


@pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="NetKet is an optional extra")
def test_expectations_and_a_vmc_run_on_two_devices():
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    script = os.path.join(os.path.dirname(__file__), "netket_runs.py")
    done = subprocess.run([sys.executable, "-P", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_netket_the_error_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "netket", None)
    with pytest.raises(flaxlap.Error, match="pip install netket"):
        importlib.import_module("flaxlap.compat.netket")
