"""In float32 and in any units, the result is right wherever that of nested autodiff is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap import forward_laplacian as lap
from tests.oracle import assert_close, by_nested_jvp, nested_autodiff
from tests.oracle import normal as normal_in_float64


def normal(seed, *shape):
    """Constants in float32 leave the precision to the input."""
    return normal_in_float64(seed, *shape).astype("f4")


X = normal(0, 3)
UP, MIDDLE, DOWN = normal(1, 3, 8) / 2, normal(2, 8, 8) / 3, normal(3, 8) / 3


def assert_right_in_float32(ours, exact, x, rtol=2e-5):
    """Each leaf of the result is compared on its own scale."""
    expected = jax.jit(exact)(x.astype("f4").astype("f8"))
    found = jax.jit(ours)(x.astype("f4"))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == np.float32
        size = np.abs(b).max()
        assert_close(np.asarray(a, b.dtype) / size, np.asarray(b) / size, rtol)


def network(x):
    return jnp.tanh(jnp.tanh(x @ UP) @ MIDDLE) @ DOWN


def safe_root(x):
    root = jax.custom_jvp(jnp.sqrt)
    root.defjvps(lambda tangent, y, x: jnp.where(x > 0, tangent / (2 * y), 0))
    return root(x)


def log_by_rule(x):
    log = flaxlap.custom_laplacian(jnp.log)
    log.defrule(lambda x: flaxlap.jets.elementwise(x, jnp.log(x.value), 1 / x.value, -(x.value**-2)))
    return log(x)


# Each is a function of the input and of a unit, which it undoes.
RESCALED = {
    "norm": lambda x, unit: jnp.linalg.norm(unit * x) / unit,
    "inverse_distance": lambda x, unit: unit / jnp.linalg.norm(unit * jnp.sin(x)),
    "log_of_squares": lambda x, unit: jnp.log(jnp.sum((unit * x) ** 2)),
    "log_modulus": lambda x, unit: jnp.log(abs(unit * jnp.exp(1j * x.sum() - jnp.cos(x @ x)))),
    "complex_log": lambda x, unit: jnp.log(jnp.sum(unit * jnp.exp(1j * x)) * unit).imag,
    "quotient": lambda x, unit: jnp.sum(unit * jnp.sin(x)) / jnp.sum(unit * jnp.exp(x)),
    "angle": lambda x, unit: jnp.arctan2(*(unit * jnp.cos(x + x[0]))[1:]),
    "gaussian": lambda x, unit: jnp.exp(-jnp.sum((unit * x) ** 2) / unit**2),
    "custom_root": lambda x, unit: safe_root(jnp.sum((unit * x) ** 2)) / unit,
    "layers": lambda x, unit: jnp.tanh(jnp.sin(x @ UP) * unit @ (MIDDLE * unit) / unit**2) @ DOWN,
    "rows": lambda x, unit: jnp.tanh(jnp.sin(jnp.outer(x, x) @ UP) * unit @ (MIDDLE * unit) / unit**2),
}


@pytest.mark.parametrize("name", RESCALED)
def test_laplacian_of_rescaled_features(name):
    fn = RESCALED[name]
    over_units = lambda of: (
        lambda x: [of(lambda y, unit=unit: fn(y, unit), x) for unit in (2.0**-40, 2.0**40)]
    )
    assert_right_in_float32(over_units(lambda f, x: lap(f)(x)), over_units(nested_autodiff), X)


@pytest.mark.parametrize("name", ["norm", "log_modulus", "quotient", "angle", "gaussian"])
def test_higher_derivatives_of_rescaled_features(name):
    fn, (a, b, c) = RESCALED[name], flaxlap.partials(3)
    operators = a**4, a * b + c
    ours = lambda x: [flaxlap.derivatives(fn, operators)(x, unit) for unit in (2.0**-40, 2.0**40)]
    exact = lambda x: [by_nested_jvp(lambda y: fn(y, 1.0), operators, x)] * 2
    assert_right_in_float32(ours, exact, X, 2e-4)


@pytest.mark.parametrize("order", [2, 4])
def test_stacked_rows_of_rescaled_features(order):
    def fn(x, unit):
        return jnp.log((2 + jnp.sin(x @ UP)) * unit @ (abs(MIDDLE) * unit)) @ DOWN

    operator = sum(partial**order for partial in flaxlap.partials(3))
    stacked = flaxlap.derivatives(fn, operator, kernels="xla")
    ours = lambda x: [stacked(x, unit) for unit in (2.0**-40, 2.0**40)]
    exact = lambda x: [by_nested_jvp(lambda y: fn(y, 1.0), operator, x)] * 2
    assert_right_in_float32(ours, exact, X, 2e-4)


def test_gradient_of_a_laplacian_of_rescaled_features():
    fn = lambda w, x: jnp.log(jnp.sum(2.0**-60 * jnp.exp(w * x)))
    ours = jax.grad(lambda w: lap(fn, 1)(w, X).laplacian)
    assert_right_in_float32(
        ours, jax.grad(lambda w: nested_autodiff(lambda x: fn(w, x), X.astype("f8")).laplacian), X
    )


def test_users_rule_on_a_tiny_value():
    fn = lambda log: lambda x: log(jnp.sum(2.0**-62 * (1 + 1e-3 * jnp.sin(x))))
    assert_right_in_float32(lap(fn(log_by_rule)), lambda x: nested_autodiff(fn(jnp.log), x), X)


NEAR_ZERO = {
    "smooth": lambda x: jnp.sqrt(1 + x + x * x),
    "entropy": lambda x: x * jnp.log(x),
    "series_branch": lambda x: jnp.where(x < 1e-3, 1 + x - x * x / 6, jnp.log(x + 1)),
    "monomials": lambda x: normal(0, 5) @ x[:, None].T.repeat(5, 0) ** np.arange(5)[:, None],
}


@pytest.mark.parametrize("name", NEAR_ZERO)
def test_a_value_that_is_tiny_by_chance_is_no_unit(name):
    fn, x = NEAR_ZERO[name], np.array([1e-25])
    assert_right_in_float32(lap(fn), lambda x: nested_autodiff(fn, x), x)


def test_monomials_near_zero_at_a_high_order():
    c, (d,) = normal(0, 8), flaxlap.partials(1)
    ours = flaxlap.derivatives(lambda z: c @ z ** np.arange(8), d**6)
    assert_right_in_float32(ours, lambda z: jnp.polyval(np.polyder(c[::-1], 6), z), np.array(-4e-8))


CORRELATION = np.array([[1, -0.7, 0.1], [-0.7, 1, 0.3], [0.1, 0.3, 1]])
BLOCKS = {
    "definite": CORRELATION,
    "singular": np.outer([1, -2, 0.3], [1, -2, 0.3]),
    "indefinite": CORRELATION * [1, -1, 1] * np.eye(3) + 0.1,
    "no_diagonal": CORRELATION - np.eye(3),
}


@pytest.mark.parametrize("is_traced", [False, True], ids=["known", "traced"])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_of_unlike_units(name, is_traced):
    unit = np.array([2.0**-20, 2.0**12, 2.0**-5], "f4")

    def ours(x):
        blocks = (BLOCKS[name] * np.outer(unit, unit))[None] + (0 * x[0] if is_traced else 0)
        jet = lap(lambda y: network(y / unit), weights=flaxlap.BlockDiagonal(blocks))(x * unit)
        return jet.jacobian * unit, jet.laplacian

    exact = lambda x: nested_autodiff(network, x, BLOCKS[name])[1:]
    assert_right_in_float32(jax.vmap(ours), jax.vmap(exact), normal(0, 4, 3))


def test_a_tiny_weight_leaves_the_jacobian_as_it_is():
    block = CORRELATION * np.outer([1e-7, 1, 1e-3], [1e-7, 1, 1e-3])
    ours = lap(network, weights=flaxlap.BlockDiagonal(block[None]))
    assert_right_in_float32(ours, lambda x: nested_autodiff(network, x, block), X)


def test_samples_whose_blocks_need_different_methods():
    blocks = np.stack([[BLOCKS["definite"]], [BLOCKS["no_diagonal"]]])
    x = X.astype("f8")
    ours = jax.vmap(lambda w: lap(network, weights=flaxlap.BlockDiagonal(w))(x))
    exact = jax.vmap(lambda w: nested_autodiff(network, x, w[0]))
    assert_close(jax.jit(ours)(blocks), jax.jit(exact)(blocks))


@pytest.mark.parametrize("rescaled", ["features", "inputs", "inputs_and_weights"])
def test_restart_in_unlike_units(rescaled):
    of_features = 2.0 ** np.arange(-40, 40, 10) if rescaled == "features" else np.ones(8)
    of_inputs = np.ones(40) if rescaled == "features" else 2.0 ** np.arange(-40, 40, 2)
    of_features, of_inputs = of_features.astype("f4"), of_inputs.astype("f4")
    weights = of_inputs**2 if rescaled == "inputs_and_weights" else np.ones(40)
    first = normal(4, 40, 8) / 6 * of_features
    fn = lambda x: jnp.tanh(jnp.tanh(x @ first / of_features) @ MIDDLE) @ DOWN
    in_units = lambda y: fn(y / of_inputs)

    def ours(x):
        jet = lap(in_units, weights=None if (weights == 1).all() else weights)(x * of_inputs)
        return jet.jacobian * of_inputs, jet.laplacian

    exact = lambda x: nested_autodiff(fn, x, np.diag(weights / of_inputs**2))[1:]
    assert any(row.width == 8 for row in flaxlap.explain(in_units, np.ones(40, "f4")).rows)
    assert_right_in_float32(jax.vmap(ours), jax.vmap(exact), normal(5, 4, 40))


def test_higher_derivatives_where_inputs_and_features_both_have_unlike_units():
    of_inputs = np.array([2.0**32, 2.0**-37, 2.0**6], "f4")
    of_features = (2.0 ** np.arange(-32, 32, 8)).astype("f4")
    fn = lambda y: (
        jnp.tanh((jnp.sin(y / of_inputs) * 2.0**20) @ (UP * of_features / 2.0**20) / of_features) @ DOWN
    )
    a, b, c = (float(size) * partial for size, partial in zip(of_inputs, flaxlap.partials(3)))
    operators = a * b * c, a * c**2
    exact = lambda y: by_nested_jvp(fn, operators, y)
    assert_right_in_float32(flaxlap.derivatives(fn, operators), exact, X * of_inputs)


@pytest.mark.parametrize("unit", [1.0, 2.0**-40])
def test_restart_leaves_a_gradient_to_features_that_hardly_change(unit):
    """Weight decay leaves such columns in a kernel, and the result depends on them as on the others."""
    first = normal(4, 40, 8) / 6 * np.array([1, 1e-7, 1, 0, 1, 1e-3, 1, 1], "f4")
    fn = lambda first, x: jnp.tanh(jnp.tanh(x @ (first * unit) / unit + 0.3) @ MIDDLE) @ DOWN
    loss = lambda jet: jet.laplacian + jnp.sin(jet.jacobian).sum()
    x = normal(5, 40)
    ours = jax.value_and_grad(lambda first: loss(lap(fn, 1)(first, x)))
    exact = jax.value_and_grad(lambda first: loss(nested_autodiff(lambda y: fn(first, y), x.astype("f8"))))
    assert any(row.width == 8 for row in flaxlap.explain(fn, first, x, argnums=1).rows)
    assert_right_in_float32(ours, exact, first)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("layout", [(2, 1), (1, 2)], ids=["rows", "columns"])
def test_determinant_of_unlike_units_pivots_on_its_large_entries(layout, kernels):
    unit = np.array([2.0**9, 2.0**33], "f4").reshape(layout)
    fn = lambda x: jnp.linalg.slogdet((5 * np.eye(2, dtype="f4") + jnp.sin(normal(0, 2, 2, 3) @ x)) * unit)[1]
    ours = jax.vmap(lambda x: lap(fn, kernels=kernels)(x)[1:])
    assert_right_in_float32(ours, jax.vmap(lambda x: nested_autodiff(fn, x)[1:]), normal(1, 512, 3))
