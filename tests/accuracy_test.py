"""Rounding errors, precision settings and singular points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import flaxlap
from flaxlap import forward_laplacian as lap
from tests.oracle import assert_close, indefinite, nested_autodiff, normal

LATER = normal(2, 2, 8, 8).astype("f4") / 3
CANCELLATIONS = {
    "mean": (np.ones(8), lambda h: h - h.mean()),
    "difference": (np.ones(8), lambda h: h - jnp.roll(h, 1)),
    "product": (np.ones(8), lambda h: h @ (np.eye(8, dtype="f4") - np.float32(1 / 8))),
    "not_the_first_feature": (np.arange(8) > 0, lambda h: jnp.append(h[0], h[1:] - h[1:].mean())),
}


def restarts(fn, x):
    return any(row.width == 8 for row in flaxlap.explain(fn, x).rows)


@pytest.mark.parametrize("name", CANCELLATIONS)
def test_restart_is_about_as_accurate_as_nested_autodiff(name):
    large, cancel = CANCELLATIONS[name]
    first = (125 * normal(0, 64, 1) * large + normal(1, 64, 8) / 8).astype("f4")
    fn = lambda x: jnp.sum(jnp.tanh(jnp.tanh(cancel(x @ first)) @ LATER[0]) @ LATER[1])
    x, nested = normal(3, 16, 64).astype("f4"), jax.jit(jax.vmap(lambda x: jnp.trace(jax.hessian(fn)(x))))
    error = lambda y: abs(y - nested(x.astype("f8"))).max()
    assert restarts(fn, x[0])
    assert error(jax.jit(jax.vmap(lap(fn)))(x).laplacian) < 10 * error(nested(x))


@pytest.mark.parametrize("weights", [None, indefinite(np.ones(16))], ids=["identity", "full"])
def test_restart_has_two_derivatives_at_any_rank(weights):
    fn = lambda first, x: jnp.sum(jnp.tanh(jnp.tanh(jnp.sin(x) @ first + 0.3) @ LATER[0]) @ LATER[1])
    x, along = normal(0, 16), normal(1, 16, 8)

    def derivatives(transform):
        def loss(first):
            jet = transform(lambda x: fn(first, x))
            return jnp.sin(jet.laplacian) + jet.jacobian @ x

        return jax.jit(lambda first: jax.jvp(jax.grad(loss), [first], [along]))

    ours = derivatives(lambda f: lap(f, weights=weights)(x))
    theirs = derivatives(lambda f: nested_autodiff(f, x, weights))
    assert restarts(lambda x: fn(along, x), x)
    for rank in (0, 1, 7, 8):
        first = normal(2, 16, rank) @ normal(3, rank, 8) / 8
        assert_close(ours(first), theirs(first))


POWERS = {
    "array": lambda x: x ** np.arange(5),
    "floats": lambda x: x ** np.arange(5.0),
    "one_by_one": lambda x: jnp.stack([x ** float(n) for n in range(5)]),
    "float_power": lambda x: jnp.float_power(x, np.arange(5)),
    "complex": lambda x: ((1j * x) ** np.arange(5.0) / 1j ** np.arange(5)).real,
    "of_two_jets": lambda x: x ** (np.arange(5.0) + jax.lax.stop_gradient(x)),
}


@pytest.mark.parametrize("name", POWERS)
def test_whole_powers_are_finite_at_zero(name):
    c = normal(0, 5)
    jet = lambda x: jnp.stack(lap(lambda y: c @ POWERS[name](y))(x))
    found = jax.jit(lambda x: (jet(x), jax.jacrev(jet)(x)))(0.0)
    assert_close(found, (c[:3] * [1, 1, 2], c[1:4] * [1, 2, 6]))


def test_power_by_a_varying_exponent_that_is_zero():
    fn, x = lambda x: x[0] ** x[1], np.array([1.5, 0.0])
    assert_close(lap(fn, weights=indefinite(x))(x), nested_autodiff(fn, x, indefinite(x)))


@pytest.mark.parametrize("precisions", [("highest", "default"), ("default", "highest")])
def test_fused_products_keep_the_highest_precision(precisions):
    def fn(v):
        h = jnp.einsum("jkl,k->jl", normal(0, 16, 16, 16), jnp.sin(v), precision=precisions[0])
        return jnp.einsum("jl,l->j", h, jnp.cos(v), precision=precisions[1])

    text = jax.jit(lap(fn, kernels="xla")).lower(normal(1, 16)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_ode_solver():
    """y' = -y^2 has the solution y0 / (1 + y0 t)."""
    fn = lambda x: odeint(lambda y, t: -y * y, jnp.exp(x), np.array([0.0, 1.0]))[1]
    x = normal(0, 1)
    assert_close(jax.jit(lap(fn))(x), nested_autodiff(jax.nn.sigmoid, x), rtol=1e-6)


def test_float32_with_the_optimisations_of_xla():
    """The other tests turn these off to compile sooner."""

    def fn(x, dtype):
        up, a, b = (normal(*shape).astype(dtype) / 3 for shape in [(0, 3, 16), (1, 16, 16), (2, 16, 4)])
        h = jnp.tanh(x @ up)
        h = jax.nn.standardize(h + jax.nn.softmax(h @ a @ h.T / 4) @ h)
        h = (h + jax.nn.gelu(jnp.concatenate([h, jnp.tile(h.mean(0), (4, 1))], -1) @ np.vstack([a, a.T]))) / 2
        return jnp.linalg.slogdet(h @ b + 3 * np.eye(4, dtype=dtype))[1]

    x = normal(3, 5, 4, 3)
    expected = jax.jit(jax.vmap(lambda x: nested_autodiff(lambda y: fn(y, "f8"), x)))(x)
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        found = jax.jit(jax.vmap(lap(lambda y: fn(y, "f4"))))(x.astype("f4"))
    finally:
        jax.config.update("jax_disable_most_optimizations", True)
    assert found.laplacian.dtype == np.float32
    assert_close(jax.tree.map(lambda y: y.astype("f8"), found), expected, rtol=5e-5)


@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_products_of_a_custom_rule_keep_full_precision_under_grad(kind):
    layer = getattr(jax, f"custom_{kind}")(lambda x, w: jnp.sin(x) @ w)
    if kind == "vjp":
        backward = lambda saved, g: (jnp.cos(saved[0]) * (g @ saved[1].T), jnp.sin(saved[0]).T @ g)
        layer.defvjp(lambda x, w: (layer(x, w), (x, w)), backward)
    else:
        layer.defjvps(lambda t, _, x, w: (t * jnp.cos(x)) @ w, lambda t, _, x, w: jnp.sin(x) @ t)
    loss = lambda w, x: lap(lambda x: jnp.tanh(layer(x, layer(w, w))).sum(), kernels="xla")(x).laplacian
    text = jax.jit(jax.grad(loss)).lower(normal(0, 6, 6), normal(1, 6, 6)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
