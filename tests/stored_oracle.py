"""Nested autodiff's results for the hard cases. They are stored, since compiling them is half of a test.

    python -m tests.stored_oracle

writes the file again. Each result is filed under a hash of the code and the numbers that it comes from, so a
case that is new or has changed finds nothing, and is computed afresh.
"""

import hashlib
import inspect
import pathlib

import jax
import numpy as np

import flaxlap
from tests import hard_cases, oracle

PATH = pathlib.Path(__file__).with_name("hard_cases.npz")


def weights_for(x, weighted):
    return oracle.indefinite(x) if weighted else None


def shared_source():
    """Returns the code that any case's result may depend on: hard_cases.py without the cases."""
    source = inspect.getsource(hard_cases)
    for factory in hard_cases.CASES.values():
        source = source.replace(inspect.getsource(factory), "")
    lines = [line for line in source.splitlines() if line]
    return "\n".join(lines) + inspect.getsource(oracle.nested_autodiff)


SHARED_SOURCE = shared_source()


def key(name, x, weights):
    digest = hashlib.sha256((SHARED_SOURCE + inspect.getsource(hard_cases.CASES[name])).encode())
    for leaf in jax.tree.leaves((x, weights)):
        digest.update(np.asarray(leaf).tobytes())
    return f"{name}_{digest.hexdigest()[:16]}"


def computed(name, fn, x, weights):
    reverse = name in hard_cases.REVERSE_ORACLE
    return jax.jit(lambda x: oracle.nested_autodiff(fn, x, weights, reverse))(x)


def stored(name, fn, x, weights):
    """Returns the stored jet, or None if there is none for this very case."""
    prefix = key(name, x, weights)
    with np.load(PATH) as archive:
        leaves = [archive[entry] for entry in sorted(archive.files) if entry.startswith(prefix)]
    if not leaves:
        return None
    value = jax.eval_shape(fn, x)
    jacobian = jax.tree.map(lambda _: x, value)
    return jax.tree.structure(flaxlap.Jet(value, jacobian, value)).unflatten(leaves)


def main():
    jax.config.update("jax_disable_most_optimizations", True)
    arrays = {}
    for name, factory in hard_cases.CASES.items():
        fn, x = factory()
        for weighted in (False, True):
            weights = weights_for(x, weighted)
            for number, leaf in enumerate(jax.tree.leaves(computed(name, fn, x, weights))):
                arrays[f"{key(name, x, weights)}_{number:03}"] = leaf
    np.savez_compressed(PATH, **arrays)


if __name__ == "__main__":
    main()
