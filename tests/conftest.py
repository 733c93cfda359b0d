import contextlib
import gc
import re

import jax
import pytest

from flaxlap._src.algebra.sparse import Sparse
from flaxlap._src.interpret import pipeline
from flaxlap._src.kernels.runtime import library
from flaxlap._src.passes import staging

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The programs here run once on tiny inputs, so compiling them is most of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes many small objects, and by default Python would search them for cycles after every 700.
gc.set_threshold(50_000)


@contextlib.contextmanager
def promotion(of_dtypes, of_ranks):
    with jax.numpy_dtype_promotion(of_dtypes), jax.numpy_rank_promotion(of_ranks):
        yield


# All passes and rules run as for a user who allows no implicit promotion. The tests' own models may use it.
pipeline.run = promotion("strict", "raise")(pipeline.run)
staging.trace_rule = promotion("standard", "allow")(staging.trace_rule)


@pytest.fixture
def sparse_stays_sparse(monkeypatch):
    """At the sizes of these tests, a sparse W would be stored in full."""
    monkeypatch.setattr(Sparse, "cheapest", lambda self: self)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_kernels: skipped in an installation without the CPU kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_kernels") and library.load("cpu") is None:
        pytest.skip("flaxlap was installed without its CPU kernels")


# The cases that `pytest -m quick` runs, as regular expressions for their ids.
QUICK = [
    r"hard_cases_test.py::.*-identity",
    r"(errors|explain|primitive_list)_test.py",
]


def pytest_itemcollected(item):
    if any(re.search(pattern, item.nodeid) for pattern in QUICK):
        item.add_marker("quick")
