import jax
import pytest

from flaxlap._src.kernels.runtime import library

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The programs here run once on tiny inputs, so compiling them is most of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_kernels: skipped in an installation without the CPU kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_kernels") and library.load("cpu") is None:
        pytest.skip("flaxlap was installed without its CPU kernels")
