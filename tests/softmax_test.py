"""Softmax and attention in plain JAX: the spellings that get a closed form, and look-alikes that must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, nested_autodiff, normal

N, H, D = 4, 2, 4  # N equals D, so that mixing them up cannot fail on a shape
X = normal(0, N, 2)
CAUSAL = np.tri(N, dtype=bool)


def heads(x):
    """Query, key and value of shape [N, H, D]."""
    return [jnp.tanh(curved(x) @ normal(seed, 2, H * D)).reshape(N, H, D) for seed in (1, 2, 3)]


def pair_bias(x):
    return jnp.cos(x[:, None] - 0.5 * x[None]).sum(-1)


def by_hand(s, axis=-1):
    e = jnp.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def attention(change=lambda s, x: s, softmax=jax.nn.softmax, scores="ihd,jhd->hij", mix="hij,jhd->ihd"):
    def fn(x):
        q, k, v = heads(x)
        return jnp.einsum(mix, softmax(change(jnp.einsum(scores, q, k), x)), v)

    return fn


def with_matmul(x):
    q, k, v = (a.swapaxes(0, 1) for a in heads(x))
    return by_hand(q @ k.mT / 2) @ v


def one_head(x):
    q, k, v = (a[:, 0] for a in heads(x))
    return jax.nn.softmax(q[:3] @ k.T) @ v


def shared_keys(x):
    q, k, v = heads(x)
    return jnp.einsum("hij,jd->ihd", jax.nn.softmax(jnp.einsum("ihd,jd->hij", q, k[:, 0])), v[:, 1])


def constant_values(x):
    q, k, _ = heads(x)
    return jax.nn.softmax(q[:, 0] @ k[:, 0].T) @ normal(4, N, 3)


def within_each_row(x):
    q, k, v = heads(x)
    return jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v)(q, k, v)


def with_its_weights(x):
    q, k, v = (a[:, 0] for a in heads(x))
    weights = jax.nn.softmax(q @ k.T)
    return weights @ v + jnp.sin(weights)


FOUND = {
    "einsum": attention(),
    "scaled": attention(lambda s, x: -(0.3 * s) / 1.7 + 2),
    "by_hand": attention(softmax=by_hand),
    "no_shift": attention(softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1)[..., None]),
    "keys_first": attention(softmax=lambda s: by_hand(s, 0), scores="ihd,jhd->jih", mix="jih,jhd->dih"),
    "transposed": attention(lambda s, x: s.mT, lambda s: by_hand(s).mT, mix="hji,jhd->ihd"),
    "masked": attention(lambda s, x: jnp.where(CAUSAL, s / 2, -jnp.inf)),
    "masked_twice": attention(lambda s, x: jnp.where(CAUSAL.T[::-1], 0.1, jnp.where(CAUSAL, s, 0.5))),
    "biased": attention(lambda s, x: 0.7 * (pair_bias(x) - s)),
    "biased_then_masked": attention(lambda s, x: jnp.where(CAUSAL, s - pair_bias(x), 0.3)),
    "matmul": with_matmul,
    "one_head": one_head,
    "shared_keys": shared_keys,
    "constant_values": constant_values,
    "within_each_row": within_each_row,
    "with_its_weights": with_its_weights,
}
LOOK_ALIKES = {
    "over_the_queries": attention(softmax=lambda s: by_hand(s, 1)),
    "over_two_axes": attention(softmax=lambda s: by_hand(s, (1, 2))),
    "total_on_the_wrong_axis": attention(softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1)[:, None]),
    "total_of_another": attention(softmax=lambda s: jnp.exp(s) / jnp.exp(2 * s).sum(-1, keepdims=True)),
    "constant_total": attention(
        softmax=lambda s: (e := jnp.exp(s)) / jax.lax.stop_gradient(e.sum(-1, keepdims=True))
    ),
    "masked_then_biased": attention(lambda s, x: jnp.where(CAUSAL, s, 0.3) + pair_bias(x)),
    "scale_of_each_head": attention(lambda s, x: s * np.array([1.0, 2.0])[:, None, None]),
    "varying_scale": attention(lambda s, x: s * x[0, 0]),
    "reciprocal": attention(lambda s, x: 1 / (s + 9)),
    "capped": attention(lambda s, x: jnp.tanh(s)),
    "reshaped": attention(lambda s, x: s.reshape(N, H, N).swapaxes(0, 1)),
    "summed_over_heads_too": attention(mix="hij,jhd->id"),
}
# The shift differs along a row, so it is a bias and not the maximum.
FOUND["shifted_by_key"] = attention(
    softmax=lambda s: (e := jnp.exp(s - s.max(1, keepdims=True))) / e.sum(-1)[..., None]
)


def kernels_of(fn, x=X):
    return {name for row in flaxlap.explain(fn, x).rows for name in row.kernel.split(", ")}


@pytest.mark.parametrize("name", FOUND | LOOK_ALIKES)
def test_matches_nested_autodiff(name):
    assert_matches_oracle((FOUND | LOOK_ALIKES)[name], X)


@pytest.mark.needs_kernels
@pytest.mark.parametrize("name", FOUND)
def test_attention_gets_its_kernel(name):
    assert "attention" in kernels_of(FOUND[name])


@pytest.mark.needs_kernels
def test_library_attention_gets_its_kernel():
    def fn(x):
        return jax.nn.dot_product_attention(*heads(x), mask=CAUSAL)

    with jax.enable_x64(False):
        x = X.astype(np.float32)
        assert "attention" in kernels_of(fn, x)
        assert_matches_oracle(fn, x, rtol=2e-5)


@pytest.mark.parametrize("name", ["biased_then_masked", "within_each_row"])
def test_other_weights(name):
    diagonal = normal(5, *X.shape)
    assert_matches_oracle(FOUND[name], X, weights=diagonal, matrix=np.diag(diagonal.ravel()))
    assert_matches_oracle(FOUND[name], X, weights=indefinite(X))


def test_gradient():
    fn = FOUND["biased_then_masked"]
    ours = jax.grad(lambda x: jnp.sin(flaxlap.forward_laplacian(fn)(x).laplacian).sum())
    nested = jax.grad(lambda x: jnp.sin(nested_autodiff(fn, x).laplacian).sum())
    assert_close(*jax.jit(lambda x: (ours(x), nested(x)))(X))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_alone(axis):
    def fn(x):
        return jax.nn.softmax(jnp.stack([pair_bias(x), pair_bias(x).T ** 2]), axis)

    assert_matches_oracle(fn, X, weights=indefinite(X))


def test_softmax_with_where():
    assert_matches_oracle(lambda x: jax.nn.softmax(pair_bias(x), where=CAUSAL), X)


def test_queries_alone_stay_sparse_against_constant_keys():
    def fn(x):
        query = jnp.tanh(x @ normal(1, 3, H * D)).reshape(-1, H, D)
        return flaxlap.nn.attention(query, normal(2, 5, H, D), normal(3, 5, H, D))

    assert flaxlap.explain(fn, np.ones((20, 3))).rows[-1].width == 3
    assert_matches_oracle(fn, normal(0, 5, 3))
