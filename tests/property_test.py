"""Random programs against nested autodiff. FLAXLAP_PROGRAMS sets how many, and FLAXLAP_SEED which.

In float32 the programs get their inputs in other units, and must be about as accurate as nested autodiff.
"""

import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies as st
from jax.experimental import sparse

import flaxlap
from tests.oracle import (
    assert_derivatives_match,
    assert_matches_oracle,
    by_nested_jvp,
    nested_autodiff,
    normal,
)
from tests.random_programs import STEPS, operators, program, units

steps = st.tuples(
    st.sampled_from(list(STEPS)), st.integers(0, 2**16), st.sampled_from([0, 0, 0, 1]), st.integers(0, 3)
)


FORMS = ["identity", "diagonal", "full", "low_rank", "blocks", "definite_blocks", "sparse"]
SAMPLES = 8


def weights_of(form, x, seed, unit=1.0):
    """Random weights for the input `unit * x`, and the matrix that they amount to for `x`."""
    unit = np.broadcast_to(unit, x.shape).ravel()
    squares, full = np.outer(unit, unit), normal(seed, x.size, x.size)
    if form == "identity":
        return None if (unit == 1).all() else (unit**2).reshape(x.shape), np.eye(x.size)
    if form == "diagonal":
        return (full[0] * unit**2).reshape(x.shape), np.diag(full[0])
    if form == "full":
        return full * squares, full
    if form == "low_rank":
        return flaxlap.LowRank(full[:, :2] * unit[:, None]), full[:, :2] @ full[:, :2].T
    if form == "sparse":
        thin = full * (normal(seed + 1, x.size, x.size) > 0.5)
        entries = (thin * squares)[thin != 0], jnp.asarray(np.argwhere(thin))
        return sparse.BCOO(entries, shape=thin.shape), thin
    blocks = normal(seed, x.size // x.shape[-1], x.shape[-1], x.shape[-1])
    if form == "definite_blocks":
        blocks = blocks @ blocks.mT
    unit = unit.reshape(-1, x.shape[-1])
    return flaxlap.BlockDiagonal(blocks * unit[:, None] * unit[..., None]), scipy.linalg.block_diag(*blocks)


def assert_as_accurate(ours, nested, xs, compiled):
    """`ours` may have ten times the error of `nested` in float32, beside a few roundings of the result."""
    exact = compiled(jax.vmap(nested))(xs.astype("f8"))
    with jax.enable_x64(False):
        found, yardstick = compiled(lambda xs: (jax.vmap(ours)(xs), jax.vmap(nested)(xs)))(xs)
    for a, b, c in zip(*map(jax.tree.leaves, (found, yardstick, exact)), strict=True):
        a, b, c = np.asarray(a), np.asarray(b), np.asarray(c)
        assert np.isfinite(c).all() and a.dtype == b.dtype
        roundings = 32 * np.finfo("f4").eps * abs(c).max(initial=1)
        if np.isfinite(b).all():
            assert abs(a - c).max() <= 10 * abs(b - c).max() + roundings


def check_laplacian_in_float32(steps, shape, form, seed, compiled=jax.jit):
    fn, xs = program(steps), normal(seed, SAMPLES, *shape).astype("f4")
    unit = units(np.random.default_rng(seed), shape, largest=40 * (seed % 4 > 0))
    matrix = weights_of(form, xs[0], seed)[1]

    def ours(x):
        weights = weights_of(form, x, seed, unit)[0]
        jet = flaxlap.forward_laplacian(lambda y: fn(y / unit), weights=weights)(x * unit)
        return jet._replace(jacobian=jax.tree.map(lambda slopes: slopes * unit, jet.jacobian))

    assert_as_accurate(ours, lambda x: nested_autodiff(fn, x, matrix), xs, compiled)


def check_operators_in_float32(steps, shape, seed, compiled=jax.jit):
    unit = units(np.random.default_rng(seed), shape, largest=[0, 13, 13, 40][seed % 4])
    fn = lambda y: program(steps)(y / unit.copy())
    partials = [size * partial for size, partial in zip(unit.ravel(), flaxlap.partials(unit.size))]
    chosen = operators(np.random.default_rng(seed), partials)
    xs = (normal(seed, SAMPLES, *shape) * unit).astype("f4")
    assert_as_accurate(flaxlap.derivatives(fn, chosen), lambda x: by_nested_jvp(fn, chosen, x), xs, compiled)


def programs(share):
    settings = hypothesis.settings(
        max_examples=int(share * int(os.environ.get("FLAXLAP_PROGRAMS", "40"))),
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(int(os.environ.get("FLAXLAP_SEED", "0")))(settings(test))


shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3).filter(lambda shape: 2 <= np.prod(shape) <= 18)
for_laplacians = hypothesis.given(
    steps=st.lists(steps, min_size=2, max_size=5),
    shape=shapes,
    form=st.sampled_from(FORMS),
    seed=st.integers(0, 2**16),
)
for_operators = hypothesis.given(
    steps=st.lists(steps, min_size=2, max_size=3),
    shape=st.sampled_from([(2,), (3,), (2, 2), (3, 1, 2)]),
    seed=st.integers(0, 2**16),
)


@pytest.mark.usefixtures("sparse_stays_sparse")
@programs(3 / 4)
@for_laplacians
def test_random_program(steps, shape, form, seed):
    x = normal(seed, *shape)
    weights, matrix = weights_of(form, x, seed)
    assert_matches_oracle(program(steps), x, weights=weights, matrix=matrix)


@programs(1 / 4)
@for_operators
def test_random_operators_on_a_random_program(steps, shape, seed):
    x = normal(seed, *shape)
    chosen = operators(np.random.default_rng(seed), flaxlap.partials(x.size))
    assert_derivatives_match(program(steps), chosen, x)


@programs(1 / 4)
@for_laplacians
def test_random_program_in_float32_and_other_units(steps, shape, form, seed):
    check_laplacian_in_float32(steps, shape, form, seed)


@programs(1 / 8)
@for_operators
def test_random_operators_in_float32_and_other_units(steps, shape, seed):
    check_operators_in_float32(steps, shape, seed)
