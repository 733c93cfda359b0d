"""`partials` and `derivatives`, against nested jvp."""

import itertools
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import flaxlap
from flaxlap import jets
from flaxlap._src import tuning
from tests.oracle import assert_close, assert_derivatives_match, by_nested_jvp, normal

T, X = flaxlap.partials(2)
Z = normal(0, 2)
UP, A = normal(1, 2, 8), normal(2, 8, 8) / 3
THIRD = (1, T * X, T + X**3)


def hidden(z):
    return jnp.sin(z @ UP + 0.1)


def network(z, a=A):
    h = hidden(z)
    gate = jnp.tanh(h @ a)
    return (gate * h + (1 - gate) * jnp.cos(h)) @ a[:, :2]


def biharmonic(inputs):
    return sum(d**2 for d in flaxlap.partials(inputs)) ** 2


def carried(operators, inputs):
    return flaxlap.explain(jnp.sum, np.ones(inputs), operators=operators).carried


def test_only_the_needed_rows_are_carried():
    assert carried((1, T, X, X**3), 2) == ("1", "d0", "d1", "d1**2", "d1**3")
    assert len(carried((1, T, X, X**2, X**4), 2)) == 6
    assert [len(carried(biharmonic(n), n)) for n in (2, 3, 10)] == [9, 14, 77]
    assert len(carried((0.1 * T + 0.3 * X) ** 4, 2)) == 5
    assert "carries 3 rows: 1, d1, d1**2." in str(flaxlap.explain(jnp.sum, Z, operators=X**2))


OPERATORS = {
    "kuramoto": (T, 1, X, X**2, X**4),
    "elasticity": {"xx": T**2, "xy": T * X, "yy": X**2},
    "biharmonic": biharmonic(2),
    "one_polynomial": 2 - T + 0.3 * X**2 * T - X**3 / 7,
    "schroedinger": (1j * T + X**2 / 2, 2.5, 0 * X),
    "complex_weights": [T**2 + 1j * X**2],
    "coupled_weights": (T**2 - 3 * T * X, 6 * T * X - 2 * T**2 + X),
    "first_order": (T - 2 * X, np.float32(3)),
    "numbers": (1, -2),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_a_gated_network(name):
    assert_derivatives_match(network, OPERATORS[name], Z)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.cos(x) * g,))

FUNCTIONS = {
    "activations": lambda h: [act(h) for act in (jax.nn.gelu, jax.nn.softplus, jax.nn.elu, jax.nn.relu)],
    "powers": lambda h: (h**3, (2 + h) ** 1.5, (2 + h) ** h[::-1], 1 / (2 + h), h / (2 + h[0])),
    "two_arguments": lambda h: (jnp.arctan2(h, 2 + h[::-1]), jnp.maximum(h, h[::-1] / 2)),
    "masked_nan": lambda h: jnp.where(np.arange(8) > 0, jnp.sqrt((h - h[0]) ** 2), 0),
    "norm": jax.nn.standardize,
    "attention": lambda h: jax.nn.softmax((m := h.reshape(4, 2)) @ m.T) @ m,
    "determinant": lambda h: jnp.linalg.slogdet(h[:4].reshape(2, 2) + 3 * np.eye(2))[1],
    "solve": lambda h: jnp.linalg.solve(h[:4].reshape(2, 2) + 3 * np.eye(2), h[4:6]),
    "merge": lambda h: flaxlap.nn.merge(normal(3, 2, 2, 2, 2), h[:4].reshape(2, 2), h[4:].reshape(2, 2)),
    "indexing": lambda h: jnp.sort(jnp.exp(h)[np.array([3, 0, 3])]).at[0].add(h[jnp.argmax(h)]).cumprod(),
    "complex": lambda h: (jnp.exp(1j * h) * h[::-1], jnp.abs(3 + jnp.fft.fft(h))),
    "scan": lambda h: lax.scan(lambda c, x: (jnp.sin(c * x + 1), c), 0.5, h[:3]),
    "while_and_cond": lambda h: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, lax.cond(c[0] > 0, jnp.cos, jnp.square, c[1])), (0, h)
    )[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_third_derivatives(name):
    assert_derivatives_match(lambda z: FUNCTIONS[name](hidden(z)), THIRD, Z)


def test_custom_vjp():
    found = jax.jit(flaxlap.derivatives(lambda z: sine(hidden(z)), THIRD))(Z)
    assert_close(found, jax.jit(lambda z: by_nested_jvp(lambda y: jnp.sin(hidden(y)), THIRD, z))(Z))


def test_high_order():
    (d,) = flaxlap.partials(1)
    found = jax.jit(flaxlap.derivatives(lambda x: (1 / (1 - x), jnp.exp(x) * jnp.sin(x)), d**12))(0.25)
    np.testing.assert_allclose(found, [math.factorial(12) / 0.75**13, -64 * np.exp(0.25) * np.sin(0.25)])


def test_many_rows_are_multiplied_by_gathers(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_UNROLLED_ROWS", 0)
    assert_derivatives_match(lambda z: (h := network(z)) @ h, biharmonic(2), Z)


def test_pytrees_several_arguments_and_aux():
    def fn(t, scale, x):
        return {"u": scale * jnp.sin(t * x["a"]).prod() * x["b"], "count": jnp.argmax(x["a"])}, "label"

    d, x = flaxlap.partials(4), {"a": Z, "b": 0.7}
    operators = [1, d[0] * d[3] * d[1], d[2] ** 2 + d[0]]
    found, aux = flaxlap.derivatives(fn, operators, (0, 2), has_aux=True)(0.3, 2.0, x)
    expected = by_nested_jvp(lambda args: fn(args[0], 2.0, args[1])[0]["u"], operators, (0.3, x))
    assert_close([own["u"] for own in found], expected)
    assert aux == "label" and found[0]["count"] == 0 and found[1]["count"].dtype == jax.dtypes.float0


def test_training_step_on_a_batch():
    def gradient(apply):
        residual = lambda a, z: sum(apply(lambda y: network(y, a), OPERATORS["kuramoto"], z))
        return jax.jit(jax.grad(lambda a: jnp.sum(jax.vmap(residual, (None, 0))(a, normal(4, 5, 2)) ** 2)))(A)

    assert_close(gradient(lambda fn, ops, z: flaxlap.derivatives(fn, ops)(z)), gradient(by_nested_jvp))


def test_layers_and_float32():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.silu)
    assert_derivatives_match(model, THIRD, Z.astype("f4"), rtol=1e-4)


def test_a_rule_gives_two_derivatives_and_its_function_the_rest():
    fn = flaxlap.custom_laplacian(jnp.sin)
    fn.defrule(lambda x: jets.elementwise(x, jnp.sin(x.value), 5.0, 7.0))
    assert flaxlap.derivatives(lambda z: fn(z[0] + 2 * z[1]), (T**2, T * X))(Z) == (7, 14)
    assert_derivatives_match(lambda z: fn(hidden(z)), THIRD, Z)
    fn.defrule(lambda x: jets.add_to_laplacian(jets.linear(lambda t: t, x), jets.inner(x, x)))
    assert_derivatives_match(lambda z: fn(hidden(z)), OPERATORS["elasticity"], Z)


def test_heat_equation_in_many_dimensions_keeps_its_restart():
    t, *space = flaxlap.partials(10_001)
    heat, first = t - sum(d**2 for d in space), normal(0, 10_001, 8) / 100
    fn, z = lambda z: jnp.tanh(jnp.tanh(z @ first) @ A) @ A[0], normal(1, 10_001)
    assert flaxlap.explain(fn, z, operators=heat).rows[-1].width == 8
    jet = flaxlap.forward_laplacian(fn, weights=np.minimum(np.arange(10_001.0), 1))
    found, expected = jax.jit(lambda z: (flaxlap.derivatives(fn, heat)(z), jet(z)))(z)
    assert_close(found, expected.jacobian[0] - expected.laplacian)


def test_many_coupled_inputs():
    d, z = flaxlap.partials(600), normal(0, 600)
    chain = sum(a * b for a, b in itertools.pairwise(d)) + sum(d[:5])
    found = jax.jit(flaxlap.derivatives(lambda z: jnp.sum(z[1:] ** 2 * z[:-1]), chain))(z)
    assert_close(found, 2 * z[1:].sum() + (z[1:6] ** 2).sum() + 2 * z[1:5] @ z[:4])


def test_operators_are_values_that_print_readably():
    assert repr(np.float64(2) * T * X - (X + 1j) ** 2) == "2*d0*d1 - d1**2 - 2j*d1 + 1"
    assert (T + X) * (T - X) == T**2 - X**2 == pickle.loads(pickle.dumps(-(X**2) + T**2.0))
    assert repr(T - T) == "0" and "..." in repr(sum(flaxlap.partials(100)))


MISTAKES = {
    "negative_power": (lambda: X**-1, ValueError, "whole power"),
    "fractional_power": (lambda: X**0.5, ValueError, "whole power"),
    "order": (lambda: X**9 * T**9, ValueError, "order 18.*16"),
    "rows": (lambda: flaxlap.derivatives(jnp.sum, biharmonic(70)), ValueError, "2627 rows.*2000"),
    "inputs": (lambda: flaxlap.derivatives(jnp.sum, X)(np.ones(3)), ValueError, r"partials\(3\)"),
    "mixed_partials": (lambda: X + flaxlap.partials(3)[0], ValueError, "one call"),
    "array_coefficient": (lambda: jnp.ones(2) * X, TypeError, "coefficients that vary"),
    "nan_coefficient": (lambda: X * np.nan, ValueError, "finite"),
    "no_operator": (lambda: flaxlap.derivatives(jnp.sum, "xx"), TypeError, "str"),
    "count": (lambda: flaxlap.partials(0), ValueError, "number of elements"),
    "no_third_derivative": (
        lambda: flaxlap.derivatives(lambda z: jax.pure_callback(np.sin, z, z), X**3)(Z),
        NotImplementedError,
        "pure_callback. 3 times",
    ),
    "distribution": (lambda: flaxlap.LowRank.random(jax.random.key(0), 4, 2, "sphere"), ValueError, "axes"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    mistake, builtin, words = MISTAKES[name]
    with pytest.raises(flaxlap.Error, match=words) as caught:
        mistake()
    assert isinstance(caught.value, builtin) and "derivatives_test.py:" in str(caught.value)


def test_a_rule_that_is_all_there_is_cannot_be_dropped():
    fn = flaxlap.custom_laplacian(lambda x: jnp.sin(jnp.arange(9.0))[x.astype(int)])
    fn.defrule(lambda x: jets.elementwise(x, jnp.sin(x.value), jnp.cos(x.value), -jnp.sin(x.value)))
    with pytest.raises(flaxlap.Error, match="custom_jvp"):
        flaxlap.derivatives(fn, flaxlap.partials(1)[0] ** 3)(jnp.ones(1))


OF_TWO_JETS = {
    "arctan2": lambda z: jnp.arctan2(z[0], z[1]),
    "power": lambda z: z[0] ** z[1],
    "logaddexp": lambda z: jnp.logaddexp(z[0], z[1]),
    "modulus": lambda z: abs(z[0] + 1j * z[1]),
}


@pytest.mark.parametrize("name", OF_TWO_JETS)
def test_elementwise_function_of_two_jets_grows_as_a_power_of_the_order(name):
    fn, (a, b), z = OF_TWO_JETS[name], flaxlap.partials(2), np.array([1.3, 0.6])
    low, high = (len(jax.make_jaxpr(flaxlap.derivatives(fn, (a + b) ** n))(z).eqns) for n in (4, 8))
    assert high < 16 * low
    assert_derivatives_match(fn, [a**3 * b, a * b**2 + b], z)


def test_order_that_nested_jvp_cannot_reach_is_refused():
    fn = lambda z: jnp.linalg.cholesky(z * np.eye(2) + 1)
    with pytest.raises(flaxlap.Error, match=r"`cholesky` at .*derivatives_test.py.* the limit is 200,000"):
        flaxlap.derivatives(fn, flaxlap.partials(1)[0] ** 12)(1.0)


def test_chain_that_is_longer_than_pythons_stack():
    coefficients = 1 / np.arange(1, 301)

    def horner(z):
        total = 0.0
        for coefficient in coefficients:
            total = total * z + coefficient
        return total

    found = flaxlap.derivatives(horner, flaxlap.partials(1)[0] ** 3)(0.3)
    assert_close(found, np.polyval(np.polyder(coefficients, 3), 0.3))
