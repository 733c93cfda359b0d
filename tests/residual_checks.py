"""Compares a residual under `one_pass` with the plain function, and reads what `explain` says of it."""

import re

import jax
import jax.numpy as jnp

import flaxlap
from tests.oracle import assert_close, normal


def weights(inputs, outputs, seed=0):
    return [jnp.asarray(normal(seed, inputs, 4)), jnp.asarray(normal(seed + 1, 4, outputs))]


@flaxlap.field
def net(params, z):
    return jnp.sin(z @ params[0] + 0.3) @ params[1]


def with_gradients(residual):
    """Gives the value, and the gradients of a function of it by all arguments."""

    def loss(*args):
        value = residual(*args)
        return sum(jnp.sum(jnp.abs(y + 0.5) ** 2) for y in jax.tree.leaves(value)), value

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def assert_same(residual, *args, kernels="xla"):
    ours = with_gradients(flaxlap.one_pass(residual, kernels))
    assert_close(*jax.jit(lambda *args: (ours(*args), with_gradients(residual)(*args)))(*args))


def findings(residual, *args):
    return "\n".join(flaxlap.explain(flaxlap.one_pass(residual, "xla"), *args).findings)


def rows(residual, *args):
    """Returns the rows of each pass, with None for each call that is left to autodiff."""
    text = findings(residual, *args)
    return sorted(map(int, re.findall(r"one pass of (\d+) rows", text))) + [None] * text.count("is left to")
