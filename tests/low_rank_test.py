"""Random estimates: their distribution, and that they cost the rank and not the number of inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap._src.passes import widths
from flaxlap._src.transform import tracing
from tests.oracle import assert_close, assert_matches_oracle, nested_autodiff, normal


@pytest.mark.parametrize(
    ("distribution", "rank"), [("axes", 3), ("axes", 7), ("rademacher", 3), ("normal", 3)]
)
def test_random_weights_average_to_the_identity(distribution, rank):
    draw = lambda key: flaxlap.LowRank.random(key, 5, rank, distribution).factor
    factors = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 20_000))
    np.testing.assert_allclose(
        np.einsum("nir,njr->ij", factors, factors) / len(factors), np.eye(5), atol=0.03
    )


def test_all_axes_give_the_exact_laplacian():
    factor = flaxlap.LowRank.random(jax.random.key(0), 6, 6).factor
    np.testing.assert_array_equal(factor @ factor.T, np.eye(6))


def network(first, x):
    return jnp.tanh(jnp.tanh(x["a"].ravel() @ first + x["b"]) @ normal(1, 8, 8)).sum()


def test_jet_and_its_gradient():
    x, factor = {"a": normal(0, 5, 4), "b": np.float64(0.3)}, normal(2, 21, 2)

    def gradient(transform):
        loss = lambda first: (
            sum(map(jnp.sum, jax.tree.leaves(jet := transform(lambda y: network(first, y))))),
            jet,
        )
        return jax.jit(jax.grad(loss, has_aux=True))(normal(3, 20, 8) / 4)

    ours = gradient(lambda fn: flaxlap.forward_laplacian(fn, weights=flaxlap.LowRank(factor))(x))
    assert_close(ours, gradient(lambda fn: nested_autodiff(fn, x, factor @ factor.T)))


def test_an_unread_jacobian_costs_nothing():
    first, factor = normal(0, 500, 8), normal(1, 501, 2)
    x = {"a": np.ones(500), "b": np.float64(0)}
    text = lambda fn: jax.jit(fn).lower(x).as_text()
    jet = flaxlap.forward_laplacian(
        lambda y: network(first, y), weights=flaxlap.LowRank(factor), kernels="xla"
    )
    assert "501x8x" in text(jet)
    assert "501x8x" not in text(lambda y: jet(y).laplacian)


def test_a_jacobian_that_is_narrower_than_the_rank_stays_so():
    factor, fn = normal(0, 24, 10), lambda r: jnp.tanh(r @ normal(1, 2, 8))
    x = normal(2, 12, 2)
    assert flaxlap.explain(fn, x, weights=flaxlap.LowRank(factor)).rows[-1].width == 2
    assert_matches_oracle(fn, x, weights=flaxlap.LowRank(factor), matrix=factor @ factor.T)


def _tree_of_pairs(r):
    h = jnp.tanh(r @ normal(1, 2, 8))
    while len(h) > 1:
        h = jnp.tanh((h[::2] - h[1::2]) @ normal(2, 8, 8))
    return h


def _layers_in_a_loop(r):
    layer = lambda h, kernel: (jnp.tanh(h @ kernel), None)
    return jax.lax.scan(layer, r.ravel().reshape(16, 2) @ normal(1, 2, 8), normal(2, 3, 8, 8))[0]


@pytest.mark.parametrize(("fn", "passes"), [(_tree_of_pairs, 2), (_layers_in_a_loop, 1)])
def test_the_plan_chooses_the_directions(monkeypatch, fn, passes):
    events = []

    def recorded(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or original(*args))

    recorded(widths, "mean_width")
    recorded(tracing.Program, "on_jets")
    jax.eval_shape(flaxlap.forward_laplacian(fn, weights=flaxlap.LowRank(normal(0, 32, 3))), normal(3, 16, 2))
    assert events == ["mean_width", *["on_jets"] * passes]


def test_effects_happen_once():
    calls = []

    def fn(x):
        jax.debug.callback(calls.append, x)
        return jnp.sin(x.sum())

    flaxlap.forward_laplacian(fn, weights=flaxlap.LowRank(np.ones((9, 1))))(np.ones(9))
    jax.effects_barrier()
    assert len(calls) == 1
