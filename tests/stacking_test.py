"""Where XLA runs a network with few directions, each layer is one product on stacked rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from tests import oracle

WIDTH = 16
SHAPES = [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 2)]
PARAMS = [oracle.normal(seed, *shape) / shape[0] ** 0.5 for seed, shape in enumerate(SHAPES)]
POINTS = oracle.normal(9, 3, 2)
T, X = flaxlap.partials(2)


def plain(p, x):
    return jnp.tanh(jnp.tanh(jnp.tanh(x @ p[0] + 0.1) @ p[1] + p[2][0]) @ p[2]) @ p[3]


def gated(p, x):
    angles = x @ p[0][:, : WIDTH // 2]
    h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])
    gate = jnp.tanh(h @ p[1])
    return (gate * jnp.tanh(h @ p[2]) - (1 - gate) * h) @ p[3]


def swiglu(p, x):
    h = jnp.sin(x @ p[0])
    a, b = jnp.split(p[1] @ h, 2)
    return (h + (jax.nn.silu(a) * b) @ p[2][: WIDTH // 2]) @ p[3]


def normed(p, x):
    return jax.nn.gelu(jax.nn.standardize(jnp.sin(x @ p[0]) @ p[1])) @ p[3]


def kinked(p, x):
    """The select drops NaNs, and the quotient and the factor have several jets as operands."""
    h = jnp.sin(x @ p[0]) @ p[1]
    h = jnp.where(h > 0, jnp.log(jnp.where(h > 0, h, 1)), jax.nn.relu(h + 1) ** 3)
    return (x[0] * h / (2 + jnp.cos(h @ p[2]))) @ p[3]


def separate(p, x):
    """The parts of one product's input carry different directions, and a part of the next is constant."""
    h = jnp.concatenate([jnp.sin(x[0] * p[0][0, :8]), x[1] * p[0][1, :8]]) @ p[1][:, :8]
    return jnp.tanh(jnp.concatenate([jnp.cos(p[2][0, :8]), jnp.tanh(h)]) @ p[2]) @ p[3]


def complex_pair(p, x):
    h = jnp.exp(1j * jnp.stack([x @ p[0], x[::-1] @ p[0]]))
    return (jnp.tanh(h @ (0.2j * p[1])) @ p[3].astype(complex)).imag


def with_gradients(operators):
    def loss(p, x):
        values = jax.vmap(operators, (None, 0))(p, x)
        return sum(jnp.mean(jnp.sin(y)) for y in jax.tree.leaves(values)), values

    return jax.value_and_grad(loss, (0, 1), has_aux=True)


def assert_trains_alike(ours, exact):
    both = jax.jit(lambda p, x: (with_gradients(ours)(p, x), with_gradients(exact)(p, x)))
    oracle.assert_close(*both(PARAMS, POINTS))


@pytest.mark.parametrize(
    ("network", "weights"),
    [
        (gated, None),
        (swiglu, np.array([[1.0, 2.0], [2.0, -1.0]])),
        (kinked, np.array([1.0, -2.0])),
        (separate, None),
        (normed, None),
        (complex_pair, None),
    ],
)
def test_laplacian_and_its_gradients(network, weights):
    matrix = weights if weights is None or weights.ndim == 2 else np.diag(weights)
    assert_trains_alike(
        flaxlap.forward_laplacian(network, 1, weights=weights, kernels="xla"),
        lambda p, x: oracle.nested_autodiff(lambda y: network(p, y), x, matrix),
    )


@pytest.mark.parametrize(
    ("network", "operators"),
    [(plain, [(T**2 + X**2) ** 2]), (gated, [T + X**3]), (kinked, [T**2, T * X]), (separate, [T * X**2])],
)
def test_operators_and_their_gradients(network, operators):
    assert_trains_alike(
        flaxlap.derivatives(network, operators, 1, kernels="xla"),
        lambda p, x: oracle.by_nested_jvp(lambda y: network(p, y), operators, x),
    )


@pytest.mark.parametrize(
    ("network", "operator"), [(plain, T + X**3), (gated, T**2 + X**2), (swiglu, T + X**3)]
)
@pytest.mark.parametrize(("backend", "kernels"), [("cpu", "xla"), ("gpu", "auto")])
def test_each_layer_is_one_product_and_no_slots_are_summed(monkeypatch, backend, kernels, network, operator):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    ours = flaxlap.derivatives(network, operator, 1, kernels=kernels)
    text = jax.jit(jax.vmap(ours, (None, 0))).lower(PARAMS, POINTS).as_text()
    assert text.count("stablehlo.dot_general") + text.count("@flaxlap_product") == len(PARAMS)
    assert "gather" not in text and "scatter" not in text and "stablehlo.reduce" not in text


def test_sparse_jacobian_stays_sparse():
    report = flaxlap.explain(lambda x: jnp.tanh(jnp.sin(x)), np.ones(12), kernels="xla")
    assert report.rows[0].width == 1
