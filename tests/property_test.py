"""Random programs against nested autodiff. FLAXLAP_PROGRAMS sets how many, and FLAXLAP_SEED which."""

import os

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies as st
from jax.experimental import sparse

import flaxlap
from tests.oracle import assert_derivatives_match, assert_matches_oracle, normal
from tests.random_programs import STEPS, operators, program

steps = st.tuples(
    st.sampled_from(list(STEPS)), st.integers(0, 2**16), st.sampled_from([0, 0, 0, 1]), st.integers(0, 3)
)


def weights_of(form, x, seed):
    full = normal(seed, x.size, x.size)
    thin = full * (normal(seed + 1, x.size, x.size) > 0.5)
    blocks = normal(seed, x.size // x.shape[-1], x.shape[-1], x.shape[-1])
    return {
        "identity": lambda: (None, None),
        "diagonal": lambda: (full[0].reshape(x.shape), np.diag(full[0])),
        "full": lambda: (full, full),
        "low_rank": lambda: (flaxlap.LowRank(full[:, :2]), full[:, :2] @ full[:, :2].T),
        "blocks": lambda: (flaxlap.BlockDiagonal(blocks), scipy.linalg.block_diag(*blocks)),
        "sparse": lambda: (
            sparse.BCOO((thin[thin != 0], jnp.asarray(np.argwhere(thin))), shape=thin.shape),
            thin,
        ),
    }[form]()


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


@pytest.mark.usefixtures("sparse_stays_sparse")
@programs(1)
@hypothesis.given(
    steps=st.lists(steps, min_size=2, max_size=5),
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3).filter(lambda shape: 2 <= np.prod(shape) <= 18),
    form=st.sampled_from(["identity", "diagonal", "full", "low_rank", "blocks", "sparse"]),
    seed=st.integers(0, 2**16),
)
def test_random_program(steps, shape, form, seed):
    x = normal(seed, *shape)
    weights, matrix = weights_of(form, x, seed)
    assert_matches_oracle(program(steps), x, weights=weights, matrix=matrix)


@programs(1 / 4)
@hypothesis.given(
    steps=st.lists(steps, min_size=2, max_size=3),
    shape=st.sampled_from([(2,), (3,), (2, 2), (3, 1, 2)]),
    seed=st.integers(0, 2**16),
)
def test_random_operators_on_a_random_program(steps, shape, seed):
    x = normal(seed, *shape)
    assert_derivatives_match(program(steps), operators(np.random.default_rng(seed), x.size), x)
