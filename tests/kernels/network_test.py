"""Networks of one point run as one kernel in both directions, however they are written."""

import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap._src import programs
from tests.kernels import cases

pytestmark = [
    pytest.mark.needs_kernels,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU"),
]
WIDTH = 18
_draw = np.random.default_rng(0).normal
PARAMS = [_draw(size=shape) / shape[0] ** 0.5 for shape in [(3, WIDTH), *[(WIDTH, WIDTH)] * 2, (WIDTH,)]]
POINTS = _draw(size=(5, 3))


def gated(p, x):
    angles = x @ p[0][:, : WIDTH // 2]
    h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])
    gate = jnp.tanh(h @ (p[1] * p[3][None]))
    return (gate * jnp.tanh(h @ p[2]) + (1 - gate) * h) @ p[3]


def swiglu(p, x):
    h = x @ p[0]
    a, b = jnp.split(p[1] @ h, 2)
    return (h + (jax.nn.silu(a) * b) @ p[2][: WIDTH // 2]) @ p[3]


def normed(p, x):
    return jax.nn.gelu(jax.nn.standardize(jax.nn.softplus(x @ p[0]) @ p[1]), approximate=False) @ p[3]


def embedded(p, x):
    """Other work before, beside and after the network."""
    features = jnp.stack([x[0], jnp.cumsum(x)[1], jnp.sin(x[2])])
    h = jax.nn.relu(features @ p[0]) ** 3
    return jnp.prod(x) * (jax.nn.elu(h @ p[1]) @ p[2])[0] + h[1]


def two_networks(p, x):
    return jnp.tanh(jnp.cumsum(jnp.tanh(x @ p[0]) @ p[1]) @ p[2]) @ p[3]


def compare(ours, exact, calls):
    step = lambda fn: jax.jit(
        jax.value_and_grad(lambda p, x: jnp.mean(jax.vmap(fn, (None, 0))(p, x) ** 2), (0, 1))
    )
    lowered = step(ours).lower(PARAMS, POINTS)
    assert lowered.as_text().count("custom_call @flaxlap_fused") == calls
    actual, expected = lowered.compile()(PARAMS, POINTS), step(exact)(PARAMS, POINTS)
    cases.assert_agree(jax.tree.leaves(actual), jax.tree.leaves(expected), np.float64)


@pytest.mark.parametrize(
    ("network", "calls", "weights"),
    [
        *[(network, 2, None) for network in (gated, swiglu, normed, embedded)],
        (two_networks, 4, None),
        (gated, 2, np.array([1.0, -2.0, 0.5])),
        (swiglu, 2, np.array([[1.0, 2.0, 0.0], [2.0, -1.0, 0.5], [0.0, 0.5, 3.0]])),
    ],
)
def test_laplacian_trains_in_the_kernel(network, calls, weights):
    matrix = np.eye(3) if weights is None else np.diag(weights) if weights.ndim == 1 else weights

    def ours(p, x):
        value, jacobian, laplacian = flaxlap.forward_laplacian(lambda x: network(p, x), weights=weights)(x)
        return laplacian + value * jacobian[1]

    def exact(p, x):
        return jnp.sum(jax.hessian(network, 1)(p, x) * matrix) + network(p, x) * jax.grad(network, 1)(p, x)[1]

    compare(ours, exact, calls)


@pytest.mark.parametrize("unrolled", [0, 1000], ids=["gathered", "unrolled"])
def test_higher_orders_train_in_the_kernel(monkeypatch, unrolled):
    monkeypatch.setattr(flaxlap._src.tuning, "MAX_UNROLLED_ROWS", unrolled)
    network = lambda p, x: jnp.sin(jnp.tanh(x @ p[0]) @ p[1]) @ p[3]
    t, x, _ = flaxlap.partials(3)

    def exact(p, z):
        third = jax.jacfwd(jax.jacfwd(jax.jacfwd(network, 1), 1), 1)(p, z)
        return third[0, 1, 1] + third[1, 1, 1]

    compare(lambda p, z: flaxlap.derivatives(lambda z: network(p, z), t * x**2 + x**3)(z), exact, 2)


def test_gated_network_trains_in_the_kernel_under_pmap():
    def gradient(laplacian):
        loss = lambda p, points: jnp.mean(jax.vmap(laplacian, (None, 0))(p, points) ** 2)
        return jax.pmap(jax.grad(jax.jit(loss)))

    ours = gradient(lambda p, x: flaxlap.forward_laplacian(gated, 1)(p, x).laplacian)
    exact = gradient(lambda p, x: jnp.trace(jax.hessian(gated, 1)(p, x)))
    args = jax.tree.map(lambda x: np.stack([x, -x]), (PARAMS, POINTS))
    assert ours.lower(*args).as_text().count("custom_call @flaxlap_fused") == 2
    cases.assert_agree(ours(*args), exact(*args), np.float64)


def on_each_point(network):
    return lambda p, x: jax.vmap(network, (None, 0))(p, x)


def residual_on_points(p, x):
    h = jax.nn.silu(x @ p[0] + p[3][None])
    return (h + jnp.tanh(jax.nn.standardize(h) @ p[1] + p[2][: len(x)])) @ p[2]


def mixing(mix):
    """The arrays have as many points as features, so their shapes do not tell what combines the points."""
    return lambda p, x: jnp.tanh(mix(p, jnp.tanh(x @ p[0]))) @ p[2]


# name -> (a network of x[points, 3], the number of points, W's diagonal, whether it is one kernel)
ON_POINTS = {
    "residual": (residual_on_points, 17, None, True),
    "weighted": (residual_on_points, 17, np.linspace(-1, 2, 51).reshape(17, 3), True),
    "mapped": (on_each_point(lambda p, x: jax.nn.relu(jnp.sin(x @ p[0]) @ p[1]) ** 3 @ p[2]), 16, None, True),
    "square": (mixing(lambda p, h: h @ p[1]), WIDTH, None, True),
    "transposed": (mixing(lambda p, h: h * h.T), WIDTH, None, False),
    "reversed": (mixing(lambda p, h: h[::-1]), WIDTH, None, False),
    "from_the_left": (mixing(lambda p, h: p[1] @ h), WIDTH, None, False),
}


@pytest.mark.parametrize("name", ON_POINTS)
def test_network_of_many_points(name):
    network, points, weights, is_fused = ON_POINTS[name]
    x = np.random.default_rng(1).normal(size=(2, points, 3))
    energy = lambda p, x: jnp.sum(jnp.sin(network(p, x)))

    def exact(p, x):
        curvatures = jnp.diagonal(jax.hessian(energy, 1)(p, x).reshape(x.size, x.size))
        laplacian = curvatures.sum() if weights is None else curvatures @ weights.ravel()
        return *jax.value_and_grad(energy, 1)(p, x), laplacian

    ours = lambda p, x: tuple(flaxlap.forward_laplacian(energy, 1, weights=weights)(p, x))
    lowered = jax.jit(jax.vmap(ours, (None, 0))).lower(PARAMS, x)
    assert ("custom_call @flaxlap_fused" in lowered.as_text()) == is_fused
    cases.assert_agree(
        lowered.compile()(PARAMS, x), jax.jit(jax.vmap(exact, (None, 0)))(PARAMS, x), np.float64
    )
    if name == "square":
        gradient = lambda fn: jax.jit(jax.grad(lambda p: fn(p, x[0])[2]))(PARAMS)
        cases.assert_agree(gradient(ours), gradient(exact), np.float64)


def deep_operator_network(p, function, x):
    trunk = jnp.tanh(jnp.tanh(x @ p[0]) @ p[1])
    return jnp.tanh(function @ p[2]) @ trunk


def modulated_rows(p, function, x):
    """The layers act on several rows, and so have a kernel each."""
    return jnp.tanh(jnp.tanh(jnp.outer(x, x) @ p[0]) @ p[1] + function).sum()


@pytest.mark.parametrize("points_inside", [True, False])
@pytest.mark.parametrize("network", [deep_operator_network, modulated_rows])
def test_no_kernel_repeats_what_one_vmap_shares(network, points_inside):
    functions = _draw(size=(7, WIDTH))
    inner, outer = [(None, 0, None), (None, None, 0)][:: -1 if points_inside else 1]

    def step(laplacian):
        grid = jax.vmap(jax.vmap(laplacian, inner), outer)
        return jax.jit(jax.value_and_grad(lambda p: jnp.sum(grid(p, functions, POINTS) ** 2)))

    ours = step(lambda *args: flaxlap.forward_laplacian(network, 2)(*args).laplacian)
    cases.assert_agree(
        jax.tree.leaves(ours(PARAMS)),
        jax.tree.leaves(step(lambda *args: jnp.trace(jax.hessian(network, 2)(*args)))(PARAMS)),
        np.float64,
    )
    # The shared layer's matrix must meet no kernel that runs on all pairs of a function and a point.
    for eqn in programs.equations(jax.make_jaxpr(ours)(PARAMS)):
        shapes = [x.aval.shape for x in eqn.invars]
        if eqn.primitive.name == "flaxlap_kernel" and any(x[-2:] == (WIDTH, WIDTH) for x in shapes):
            assert not any(math.prod(y.aval.shape[:2]) == 7 * len(POINTS) for y in eqn.outvars)


def test_translation_lists_no_weights():
    width = 1000
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(3, width), (width, width)]]
    network = lambda p, x: jnp.tanh(p[1] @ jnp.tanh(x @ p[0])).sum()
    residual = lambda p, x: flaxlap.forward_laplacian(network, 1)(p, x).laplacian
    step = jax.jit(jax.grad(lambda p, x: jax.vmap(residual, (None, 0))(p, x).sum()))
    tracemalloc.start()
    try:
        text = step.lower(shapes, jax.ShapeDtypeStruct((512, 3), np.float32)).as_text()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert text.count("custom_call @flaxlap_fused") == 2 and peak < 8 * width**2


def test_explain_names_the_kernel_or_the_reason():
    rows = flaxlap.explain(lambda x: gated(PARAMS, x), POINTS[0]).rows
    assert all("fused" in row.kernel for row in rows) and sum(row.operations > 0 for row in rows) > 2
    wide = flaxlap.explain(lambda x: jnp.tanh(x @ jnp.ones((300, 400))) @ jnp.ones(400), np.ones(300))
    assert "no network kernel: with 300 directions" in repr(wide)
