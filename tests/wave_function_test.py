"""The forms that spare a wave function passes over its Jacobian, against nested autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap._src import programs
from flaxlap._src.kernels.runtime import library
from tests import oracle
from tests.oracle import assert_close, assert_matches_oracle, normal


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Traces as for a GPU, and lets XLA's CPU compiler run that program without any kernel."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(library, "is_loaded", lambda platform, kernels: False)


def features(r, seed, *shape):
    """Gives each particle features that depend on it alone."""
    return jnp.tanh(r @ normal(seed, r.shape[1], np.prod(shape)) + 0.3).reshape(len(r), *shape)


def mixed_features(r, seed, *shape):
    return features(r + jnp.sin(r).sum() / 4, seed, *shape)


def plan_of(fn, x):
    return " ".join(step for row in flaxlap.explain(fn, x).rows for step in row.plan)


def equations_of(fn, x, **options):
    return list(programs.equations(jax.make_jaxpr(flaxlap.forward_laplacian(fn, **options))(x)))


@pytest.mark.parametrize("weights", ["identity", "full"])
@pytest.mark.parametrize("phase", [1, 1j])
def test_scores_of_single_particles(weights, phase):
    def scores(r):
        keys = (r @ normal(2, 2, 18)).reshape(3, 2, 9)  # These have no Laplacian.
        return jnp.einsum("ihd,jhd->hji", features(r, 1, 2, 9) * phase, keys * phase)

    r = normal(0, 3, 2)
    assert_matches_oracle(scores, r, weights=oracle.indefinite(r) if weights == "full" else None)


def test_scores_of_single_particles_take_one_product():
    def scores(r):
        return features(r, 1, 11) @ features(r, 2, 11).T

    products = [eqn for eqn in equations_of(scores, normal(0, 5, 2)) if eqn.primitive.name == "dot_general"]
    # The other one is the user's own, for the value.
    assert sum(11 in eqn.invars[0].aval.shape for eqn in products) == 2


def attention_with(values, has_extras):
    def fn(r):
        bias = jnp.sin(r - 2 * r.T) if has_extras else None
        mask = normal(4, 2, 17, 17) > -0.5 if has_extras else None
        return flaxlap.nn.attention(features(r, 1, 2, 9), features(r, 2, 2, 9), values(r), bias, mask)

    return fn


VALUES = {
    "constant": lambda r: normal(3, 17, 2, 3),
    "narrow": lambda r: features(r, 3, 2, 3),
    "wide": lambda r: mixed_features(r, 3, 2, 3),
}


@pytest.mark.parametrize(("values", "has_extras"), [("constant", False), ("narrow", True), ("wide", True)])
def test_attention_with_narrow_scores(values, has_extras):
    fn = attention_with(VALUES[values], has_extras)
    r = normal(0, 17, 1)
    assert_matches_oracle(fn, r, weights=normal(5, 17, 1), matrix=np.diag(normal(5, 17)), kernels="xla")
    kernels = [eqn.params["site"].op.name for eqn in equations_of(fn, r) if "site" in eqn.params]
    assert ("attention" in kernels) == (values == "wide")


def by_spin(h, cut):
    up, down = cut(h)
    first = jnp.tanh(up @ normal(2, 8, 5) + 1)
    reads_the_first = jnp.sin(first).sum()
    real = jnp.concatenate([first, down @ normal(3, 8, 5)])
    imaginary = jnp.concatenate([up @ normal(4, 8, 5), down @ normal(5, 8, 5) + 2])
    return real * imaginary + reads_the_first + up.sum()


@pytest.mark.parametrize(
    "cut", [lambda h: jnp.split(h, [3]), lambda h: (h[:3], h[3:])], ids=["split", "slices"]
)
def test_layers_for_each_spin(as_on_a_gpu, cut):
    def fn(r):
        return by_spin(mixed_features(r, 1, 8), cut)

    r = normal(0, 7, 1)
    assert plan_of(fn, r).count("rowblocks") == 2
    assert_matches_oracle(fn, r)


def test_layers_on_other_rows_stay_apart(as_on_a_gpu):
    def overlapping(r):
        return by_spin(mixed_features(r, 1, 8), lambda h: (h[:4], h[3:]))

    def narrow(r):
        return by_spin(jnp.sin(r), lambda h: (h[:3], h[3:]))

    assert "rowblocks" not in plan_of(overlapping, normal(0, 7, 1))
    assert_matches_oracle(narrow, normal(0, 7, 8))


@pytest.mark.parametrize("inputs", [2, 11], ids=["few_slots", "many_slots"])
def test_residual_layers_on_a_gpu(as_on_a_gpu, inputs):
    def fn(r, kernel):
        # The first layer has two narrow inputs, and the second a residual sum.
        joined = jnp.concatenate([mixed_features(r, 1, 2), mixed_features(r, 2, 3)], -1)
        h = jnp.tanh(joined @ kernel[:5])
        return ((h + jax.nn.elu(h @ kernel)) / 3).sum()

    def loss(jet_of, kernel):
        return jet_of(lambda r: fn(r, kernel))(normal(0, 3, inputs)).laplacian

    def nested(fn):
        return lambda r: oracle.nested_autodiff(fn, r)

    kernel = normal(3, 8, 8) / 3
    expected = jax.jit(jax.value_and_grad(lambda kernel: loss(nested, kernel)))(kernel)
    assert_close(jax.jit(lambda kernel: loss(flaxlap.forward_laplacian, kernel))(kernel), expected[0])
    assert_close(
        jax.jit(jax.grad(lambda kernel: loss(flaxlap.forward_laplacian, kernel)))(kernel), expected[1]
    )


def test_gradient_through_attention_on_a_gpu(as_on_a_gpu):
    def loss(laplacian_of, scale):
        def fn(r):
            x = features(r, 1, 1, 2) * scale
            return jnp.sin(flaxlap.nn.attention(x, 2 * x, x)).sum()

        return laplacian_of(fn, normal(0, 11, 3))

    def gradient(laplacian_of):
        return jax.jit(jax.value_and_grad(lambda scale: loss(laplacian_of, scale)))(0.7)

    found = gradient(lambda fn, r: flaxlap.forward_laplacian(fn)(r).laplacian)
    assert_close(found, gradient(lambda fn, r: oracle.nested_autodiff(fn, r).laplacian))
