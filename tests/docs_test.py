"""Runs every code sample: the docstrings' examples, and the Python blocks of each page in order."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Each runs in a process of its own, with JAX's default settings, as a reader's would.
DOCTESTS = """
import doctest, importlib, pkgutil, sys, flaxlap
names = [module.name for module in pkgutil.walk_packages(flaxlap.__path__, "flaxlap.")]
names = [name for name in names if not any(word in name for word in ("_kfac_jax", "libflaxlap", "netket"))]
results = [doctest.testmod(importlib.import_module(name)) for name in names]
sys.exit(any(r.failed for r in results) or sum(r.attempted for r in results) < 30)
"""


def run(code, folder):
    import flaxlap

    paths = [str(pathlib.Path(flaxlap.__file__).parent.parent), *sys.path]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_docstrings(tmp_path):
    run(DOCTESTS, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_page(page, tmp_path):
    run("\n".join(samples(page)), tmp_path)


def test_api_page_lists_every_public_name():
    import flaxlap

    text = (ROOT / "docs" / "api.md").read_text()
    modules = [flaxlap, flaxlap.jets, flaxlap.nn, flaxlap.operators, flaxlap.kfac]
    assert [
        name for module in modules for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)
    ] == []
