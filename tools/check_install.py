"""Installs flaxlap as a new user does, with no lock, so that a release which breaks the install shows.

The README's first command runs on the newest supported Python at hand, and each example on this Python.
"""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
SAMPLING = ["--steps=2", "--walkers=8", "--burn_in=1", "--evaluation_steps=1"]
EXAMPLES = {
    "burgers.py": ["--steps=2", "--batch=16", "--width=2"],
    "molecule.py": ["H2", *SAMPLING],
    "pinn.py": ["--steps=2", "--dimensions=3"],
    "plate.py": ["--steps=2"],
    "spins.py": ["--ring=4", *SAMPLING],
}
# Bytecode for all that is installed, and optimised programs, would take longer than these runs. Bytecode for
# what one run imports is kept for the next.
THRIFT = {"PIP_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
PRINT_REQUIREMENTS = """
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *project["optional-dependencies"]["examples"], sep="\\n")
"""


def run(folder: pathlib.Path, *command: str | pathlib.Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    result = subprocess.run(command, cwd=folder, env=environment | THRIFT | variables, **pipes)
    if result.returncode:
        sys.exit(f"{result.stdout}\nFAILED: {shlex.join(map(str, command))}")
    return result.stdout


def supported_pythons() -> dict[str, tuple[int, ...]]:
    """The versions of the interpreters on the PATH and in pyenv that we claim and that can make a venv."""
    claim = re.search(r'requires-python = ">=3\.(\d+),<3\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    candidates = [sys.executable, *map(str, pyenv.glob("versions/3.*/bin/python3"))]
    minors = range(int(claim[1]), int(claim[2]))
    candidates += filter(None, (shutil.which(f"python3.{minor}") for minor in minors))
    found = {}
    for python in candidates:
        probe = [python, "-c", "import ensurepip, sys; print(*sys.version_info[:3])"]
        version = tuple(map(int, subprocess.run(probe, capture_output=True).stdout.split()))
        if version and version[1] in minors:
            found[python] = version
    return found or sys.exit(f"FAILED: found no Python with venv that meets {claim[0]}")


def copy_sources(checkout: pathlib.Path) -> None:
    """Leaves out what earlier builds made, which could hide a build that no longer makes it."""
    ignored = [line.strip("/").rpartition("/")[2] for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".git", *ignored))


def check_readme(checkout: pathlib.Path, python: str) -> None:
    command = re.search(r"```sh\npython3 (.*)\n", (checkout / "README.md").read_text())[1]
    output = run(checkout, "sh", "-c", f"{shlex.quote(python)} {command}")
    found = re.search(r"(?s)Kernels of a hidden layer: (.+)median relative difference (\S+)", output)
    if not (found and "XLA" not in found[1] and float(found[2]) < 1e-3):
        sys.exit(f"{output}\nFAILED: the quickstart must agree with nested autodiff, on the native kernels.")


def check_examples(checkout: pathlib.Path, python: str) -> None:
    """Uses the package that the first install completed in the checkout, which spares a second build."""
    scripts = {path.name for path in checkout.glob("examples/[!_]*.py")}
    if missing := scripts - {"quickstart.py", *EXAMPLES}:
        sys.exit(f"FAILED: give {', '.join(missing)} the flags of a brief run in {__file__}.")
    run(checkout, python, "-m", "venv", "../examples")
    python = str(checkout.parent / "examples/bin/python")
    requirements = run(checkout, python, "-c", PRINT_REQUIREMENTS).splitlines()
    run(checkout, python, "-m", "pip", "install", *requirements)
    for script, arguments in EXAMPLES.items():
        run(checkout, python, f"examples/{script}", *arguments, PYTHONPATH=str(checkout))


def main() -> None:
    pythons = supported_pythons()
    newest = max(pythons, key=pythons.get)
    own = sys.executable if sys.executable in pythons else min(pythons, key=pythons.get)
    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(checkout := pathlib.Path(scratch, "flaxlap"))
        for check, python in [(check_readme, newest), (check_examples, own)]:
            check(checkout, python)
            print(f"{check.__name__} passed on Python {'.'.join(map(str, pythons[python]))}", flush=True)


if __name__ == "__main__":
    main()
