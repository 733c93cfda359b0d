"""Postponed derivatives: what joins the dense kernel, and that waiting never changes or repeats a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap._src import programs, versions
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, normal

X = normal(0, 3, 2)
UP, A, B = normal(1, 2, 9), normal(2, 9, 9) / 3, normal(3, 9, 9) / 3
SOURCES, TARGETS = np.array([0, 2, 2, 1, 0, 1, 7]), np.array([1, 1, 0, 3, 9, 0, 1])


def hidden(x):
    return jnp.tanh(curved(x) @ UP)


def dense_calls(fn):
    """The operand names of each call of the dense op on a matrix like A."""
    jaxpr = versions.hoist_constants(jax.make_jaxpr(flaxlap.forward_laplacian(lambda x: fn(hidden(x))))(X))[0]
    calls = [
        eqn
        for eqn in programs.prune(jaxpr).jaxpr.eqns
        if str(getattr(eqn.params.get("site"), "op", "")) == "dense"
    ]
    return [eqn.params["site"].names for eqn in calls if eqn.invars[1].aval.shape == A.shape]


RESIDUALS = {
    "plain": lambda h: h + h @ A,
    "biased": lambda h: (h @ A + 1) + h,
    "activated": lambda h: h + jax.nn.gelu(h @ A),
    "masked": lambda h: h + jax.nn.relu(h @ A),
    "scaled": lambda h: (h + jnp.tanh(h @ A)) / 2**0.5,
    "subtracted": lambda h: h - jnp.sin(h @ A),
    "from_two_axes": lambda h: h + jnp.einsum("nab,abf->nf", h.reshape(3, 3, 3), A.reshape(3, 3, 9)),
    "in_a_call": lambda h: jax.jit(jnp.add)(h, jnp.sin(h @ A)),
}
SHARED = {
    "two_activations": lambda h: jnp.concatenate([jnp.sin(z := h @ A), jnp.cos(z)]),
    "skip_from_the_product": lambda h: jnp.cumsum(jnp.tanh(z := h @ A), 0) * z,
    "branch_read_again": lambda h: jnp.cumsum(h + (y := jnp.tanh(h @ A)), 0) * y,
    "sum_read_again": lambda h: jnp.cumsum((y := h + jnp.tanh(h @ A)) / 2, 0) * y,
}
OTHERS = {
    "wider_skip": lambda h: h.sum(0) + jnp.tanh(h @ A),
    "broadcast_branch": lambda h: h + jnp.tanh(h[:1] @ A),
    "curved_after_the_sum": lambda h: jnp.sin(h + h @ A),
    "scaled_by_feature": lambda h: (h + jnp.tanh(h @ A)) * A[0],
    "two_branches": lambda h: jnp.tanh(h @ A) + jnp.sin(h @ B),
    "gated": lambda h: jnp.tanh(h @ A) * (h @ B) / jnp.sqrt(1 + (h * h).sum(-1, keepdims=True)),
    "edges": lambda h: jnp.tanh(
        jnp.concatenate([h[SOURCES % 3], h.at[SOURCES].get(mode="fill", fill_value=2)], -1) @ normal(4, 18, 5)
    ),
    "edges_of_mixed_rows": lambda h: jnp.sin(jnp.cumsum(h, 0)[SOURCES.reshape(1, 7) % 3] @ A),
    "segments": lambda h: jax.ops.segment_sum(jnp.sin(h[SOURCES % 3]), TARGETS, 5),
    "clipped_segments": lambda h: h.at[TARGETS].add(jnp.cumsum(h, 0)[SOURCES % 3], mode="clip"),
    "one_crowded_segment": lambda h: jax.ops.segment_sum(h[SOURCES % 3], np.zeros(7, int), 40),
    "filtered_messages": lambda h: jnp.einsum("ijf,jf->if", jnp.sin(h[:, None] - h[None]), jnp.cumsum(h, 0)),
}
CASES = RESIDUALS | SHARED | OTHERS


@pytest.mark.parametrize("name", CASES)
def test_matches_nested_autodiff(name):
    weights = indefinite(X) if list(CASES).index(name) % 2 else None
    assert_matches_oracle(lambda x: CASES[name](hidden(x)), X, weights=weights)


@pytest.mark.parametrize("name", RESIDUALS)
def test_residual_joins_the_kernel(name):
    (call,) = dense_calls(RESIDUALS[name])
    assert "residual" in call


@pytest.mark.parametrize("name", SHARED)
def test_product_with_two_readers_is_computed_once(name):
    assert len(dense_calls(SHARED[name])) == 1


def test_gathered_rows_are_multiplied_before_they_repeat():
    edges, kernel, x = np.arange(64) % 4, np.ones((32, 32)), np.ones((4, 32))
    rows = flaxlap.explain(lambda x: jnp.cumsum(jnp.cumsum(x, 0), 1)[edges] @ kernel, x).rows
    on_every_edge = 2 * x.size * len(edges) * kernel.size
    assert sum(row.operations for row in rows) < on_every_edge / 4


def test_sum_over_pairs_needs_no_scatter():
    def fn(r):
        diff = r[:, None] - r[None]
        pairs = jnp.concatenate([diff, jnp.sum(diff**2, -1, keepdims=True)], -1)
        return jnp.tanh(pairs @ np.ones((4, 5)))[:4].sum(0)

    assert "scatter" not in str(jax.make_jaxpr(flaxlap.forward_laplacian(fn))(np.ones((9, 3))))


@pytest.mark.parametrize(
    "layer", [lambda h: jnp.tanh(h @ A), lambda h: h.T.T + h[::-1] / 300], ids=["dense", "sum"]
)
def test_depth_is_not_limited_by_the_python_stack(layer):
    def unrolled(x):
        h = hidden(x)
        for _ in range(200):
            h = layer(h)
        return h

    def looped(x):
        return jax.lax.fori_loop(0, 200, lambda _, h: layer(h), hidden(x))

    # Run eagerly, since compiling so long a program would take longer.
    assert_close(flaxlap.forward_laplacian(unrolled)(X), jax.jit(flaxlap.forward_laplacian(looped))(X))
