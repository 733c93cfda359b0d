"""Starts the examples as a user does, and reads what they print."""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import flaxlap

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"
QUICK = ["--walkers=64", "--burn_in=10", "--evaluation_steps=20"]
# One compilation cache serves all runs of a test session, and is removed at its end.
CACHE = tempfile.TemporaryDirectory(prefix="flaxlap_examples_")


def start(folder, script, *arguments, **environment):
    """Starts an example in `folder`, on one device."""
    path = [str(pathlib.Path(flaxlap.__file__).parent.parent), *map(os.path.abspath, sys.path)]
    environment = {
        "PYTHONPATH": os.pathsep.join(path),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": CACHE.name,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    } | environment
    command = [sys.executable, str(EXAMPLES / f"{script}.py"), *arguments]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def energy(output):
    return tuple(map(float, re.fullmatch(r"energy (\S+) \+- (\S+)", output.splitlines()[-1]).groups()))


def history(folder, step):
    return json.loads((folder / f"checkpoints/{step}/notes/metadata").read_text())["history"]


def has_plot(folder):
    return (folder / "convergence.png").read_bytes().startswith(b"\x89PNG")
