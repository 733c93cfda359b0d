import jax
import pytest

from flaxlap._src.interpret import interpreter
from flaxlap._src.kernels.runtime import library

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The programs here run once on tiny inputs, so compiling them is most of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def strict_promotion(monkeypatch):
    """All passes and rules run as they would for a user who allows no implicit promotion."""
    run = interpreter.run

    def strictly(*args, **kwargs):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return run(*args, **kwargs)

    monkeypatch.setattr(interpreter, "run", strictly)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_kernels: skipped in an installation without the CPU kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_kernels") and library.load("cpu") is None:
        pytest.skip("flaxlap was installed without its CPU kernels")
