"""Imports the packages that tests use, where they are installed, so that Python writes their bytecode."""

import contextlib
import importlib

for name in [
    "absl.app",
    "flax.nnx",
    "hypothesis.strategies",
    "jax.experimental.pallas",
    "jax.experimental.sparse",
    "jax.scipy.linalg",
    "matplotlib.figure",
    "netket",
    "optax",
    "orbax.checkpoint",
    "pip._internal.commands.install",
    "pytest",
    "setuptools",
]:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
