"""Random residuals under `one_pass`, against the plain function in float64.

`FLAXLAP_PROGRAMS` and `FLAXLAP_SEED` set how many and which.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import jacfwd, jacrev, jvp, vmap

from flaxlap._src import tuning
from tests.oracle import normal
from tests.residual_checks import assert_same, net, rows, weights

pytestmark = pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")

COUNT = int(os.environ.get("FLAXLAP_PROGRAMS", 10))
FIRST = int(os.environ.get("FLAXLAP_SEED", 0))

MATRIX = np.array([[1.0, 0.0], [-2.0, 0.5]])
stop = jax.lax.stop_gradient


def metric(z):
    return jnp.outer(jnp.sin(z), z) + 1


def by_vjp(f, z):
    return jax.vjp(f, z)[1](jnp.cos(z))[0]


def by_scalars(f, z):
    return jacrev(lambda x, y: f(jnp.array([x, y])), 1)(*z)


# Each step makes one map of the plane from another.
DERIVATIVES = [
    lambda f, z: jacfwd(f)(z)[:, 0],
    lambda f, z: jacrev(f)(z)[1],
    lambda f, z: jnp.diag(jacfwd(f)(z)),
    lambda f, z: jnp.trace(jacrev(f)(z)) * jnp.array([1.0, -1.0]),
    lambda f, z: (jacfwd(f)(z) * metric(z)).sum(0),
    lambda f, z: jnp.einsum("ij,jk->k", jacrev(f)(z), MATRIX),
    lambda f, z: jvp(f, (z,), (jnp.array([2.0, 1.0]),))[1],
    lambda f, z: jax.linearize(f, z)[1](z[::-1]),
    lambda f, z: jnp.sum(metric(z) * jax.hessian(lambda z: f(z)[0])(z)) + z,
    lambda f, z: jnp.einsum("cii->c", jax.hessian(f)(z)),
    by_vjp,
    by_scalars,
]
OTHERS = [
    lambda f, z: f(z) * z[0],
    lambda f, z: f(z) / (2 + jnp.cos(z)),
    lambda f, z: metric(z) @ f(z) - 3,
    lambda f, z: MATRIX @ f(z) + z,
    lambda f, z: f(z) * f(z)[::-1],
    lambda f, z: jnp.tanh(f(z)) + f(z),
    lambda f, z: f(z) - f(z + 1),
    lambda f, z: f(jnp.array([z[0] * z[1], jnp.sin(z[1])])),
    lambda f, z: f(z @ MATRIX),
    lambda f, z: f(z).at[0].add(f(z)[1]),
    lambda f, z: f(z).at[1].set(z[0]),
    lambda f, z: jnp.pad(f(z), 1, constant_values=2)[np.array([3, 1])],
    lambda f, z: jnp.where(z > 0, f(z), -f(z)),
    lambda f, z: jnp.where(np.array([True, False]), f(z), z),
    lambda f, z: jnp.cumsum(f(z)),
    lambda f, z: (f(z) * (1 + 2j) * jnp.exp(1j * z)).imag + (f(z) * 3j).conj().imag,
    lambda f, z: f(z) * stop(f(z)) + f(stop(z)),
    lambda f, z: jax.jit(f)(z),
    lambda f, z: jax.checkpoint(f)(z),
    lambda f, z: jax.lax.cond(z[0] > z[1], f, lambda z: 2 * f(z), z),
    lambda f, z: vmap(f)(jnp.stack([z, -z, 2 * z])).mean(0),
]


def random_residual(seed):
    choices = random.Random(seed)
    steps = [*choices.choices(DERIVATIVES, k=2), *choices.choices(OTHERS, k=choices.randint(1, 3))]
    choices.shuffle(steps)

    def residual(p, z):
        f = lambda z: net(p, z)
        for step in steps:
            f = lambda z, step=step, inner=f: step(inner, z)
        return f(z)

    if choices.random() < 0.3:
        return lambda p, z: vmap(residual, (None, 0))(p, jnp.stack([z, z**2]))
    return residual


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_residual(seed, monkeypatch):
    # A residual that was left to autodiff for its cost would test nothing.
    monkeypatch.setattr(tuning, "PASS_ADVANTAGE", float("inf"))
    residual = random_residual(seed)
    args = weights(2, 2), jnp.asarray(normal(seed, 2))
    assert None not in rows(residual, *args)
    assert_same(residual, *args)
