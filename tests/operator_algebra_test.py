"""The arithmetic of `partials`, its limits and its errors, and operators in extreme units."""

import itertools
import math
import operator
from fractions import Fraction

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from flaxlap._src.algebra import basis
from flaxlap._src.algebra import operator as operator_module
from tests.oracle import assert_close, assert_derivatives_match, by_nested_jvp, normal

X, Y, Z = flaxlap.partials(3)
POINT, WEIGHTS = normal(0, 3), normal(1, 3, 2)


def field(z):
    hidden = jnp.sin(z @ WEIGHTS.astype(z.dtype))
    return hidden * hidden[::-1]


def laplacian(inputs):
    return sum(d**2 for d in flaxlap.partials(inputs))


def carried(operators, inputs):
    return flaxlap.explain(jnp.sum, np.ones(inputs), operators=operators).carried


@pytest.mark.parametrize("number", [jnp.float32(2), jnp.int32(2), jnp.bfloat16(2), np.array(2), Fraction(2)])
def test_a_concrete_scalar_is_a_coefficient_on_either_side(number):
    def combined(c):
        return [c * X, X * c, c + X, X + c, c - X, X - c, X / c, X**c]

    assert combined(number) == combined(2)
    found = jax.jit(lambda z: flaxlap.derivatives(lambda z: z @ z, (number * X**2, number))(z))(POINT)
    assert_close(found, (np.float64(4), 2 * POINT @ POINT))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_traced_coefficient_is_refused(transform):
    with pytest.raises(flaxlap.Error, match=r"traced value.*coefficients that vary"):
        transform(lambda c: flaxlap.derivatives(jnp.sum, c * X)(POINT))(2.0)


def test_arrays_of_operators_give_stacked_values():
    gradient = np.array([X, Y, Z])
    operators = {
        "hessian": np.outer(gradient, gradient),
        "mixed": np.array([1, 1j * X]),
        "none": gradient[:0],
    }
    found = jax.jit(flaxlap.derivatives(lambda z: (field(z), jnp.argmax(z)), operators))(POINT)
    assert_close(found["hessian"][0], jnp.moveaxis(jax.jit(jax.hessian(field))(POINT), 0, -1))
    assert_close(found["mixed"][0], jnp.stack([field(POINT), 1j * jax.jacfwd(field)(POINT)[:, 0]]))
    assert found["mixed"][1].tolist() == [POINT.argmax(), 0] and found["none"][0].shape == (0, 2)


def test_an_operator_combines_with_each_of_an_array():
    pair = np.array([X, Y])
    assert list(Z * pair) == list(pair * Z) == [X * Z, Y * Z]
    assert list(Z - pair) == list(-(pair - Z)) == [Z - X, Z - Y]
    assert np.array([2.0, 3.0]) @ pair == 2 * X + 3 * Y


MISUSES = [
    *(lambda d, fn=fn: fn(d) for fn in (abs, float, int, complex, round, len, list, sum, range, math.sqrt)),
    *(lambda d, fn=fn: fn(d) for fn in (np.sin, jnp.sin, jnp.sum, jnp.asarray, jax.jit(lambda d: 0))),
    *(lambda d, fn=fn: fn(d, d) for fn in (operator.matmul, operator.truediv, operator.pow, operator.lt)),
    *(lambda d, fn=fn: fn(d, 2) for fn in (operator.getitem, operator.xor, operator.mod, operator.ge)),
    *(lambda d, fn=fn: fn(2, d) for fn in (operator.truediv, operator.pow, operator.floordiv, operator.lt)),
    lambda d: d(jnp.sin),
    lambda d: d * jnp.sin,
    lambda d: np.ones(2) * d,
    lambda d: jnp.ones(2) @ d,
    lambda d: np.float32(1) / d,
    lambda d: flaxlap.derivatives(d, jnp.sin),
]


def test_each_misuse_names_the_line():
    for misuse in MISUSES:
        with pytest.raises(flaxlap.Error, match=r"operator.*operator_algebra_test.py:\d+\. \w"):
            misuse(X)


def test_an_operator_passes_through_transforms_as_static_data():
    class Residual(nnx.Module):
        def __init__(self):
            self.operator = X**2

    def apply(operator, z):
        return flaxlap.derivatives(lambda z: z @ z, operator)(z)

    assert jax.jit(apply, static_argnums=0)(X**2, POINT) == equinox.filter_jit(apply)(X**2, POINT) == 2
    assert nnx.jit(lambda model, z: apply(model.operator, z))(Residual(), POINT) == 2
    assert jax.vmap(apply, (None, 0))(X**2, POINT[None]) == 2
    assert flaxlap.chunked_vmap(apply, (None, 0))(X**2, POINT[None]) == 2
    assert jax.grad(apply, 1)(X, POINT)[0] == 2


@pytest.mark.parametrize(
    "args, advice",
    [
        ((np.ones(33), POINT), "probably want `argnums=1`"),
        ((np.ones(33), 0.5, np.ones(2)), r"probably want `argnums=\(1, 2\)`"),
        ((np.ones(33), np.ones(5)), "select them with `argnums`"),
    ],
)
def test_a_forgotten_argnums_is_named(args, advice):
    with pytest.raises(flaxlap.Error, match=advice):
        flaxlap.derivatives(lambda *args: 0.0, X)(*args)


@pytest.mark.parametrize(
    "build",
    [
        lambda: laplacian(100) ** 3,
        lambda: laplacian(1000) ** 2,
        lambda: laplacian(2000) ** 2,
        lambda: sum(flaxlap.partials(50)) ** 16,
    ],
)
def test_an_absurd_product_is_refused_before_it_is_multiplied_out(build, monkeypatch):
    product, pairs = operator_module._product, []

    def counted(left, right):
        pairs.append(len(left) * len(right))
        return product(left, right)

    monkeypatch.setattr(operator_module, "_product", counted)
    with pytest.raises(flaxlap.Error, match="the limit is"):
        build()
    assert sum(pairs) < 100_000


def test_a_large_product_with_few_rows_is_not_refused():
    assert len(carried(sum(flaxlap.partials(36)) ** 3, 36)) == 4


def dense(inputs, order):
    monomials = list(itertools.combinations_with_replacement(flaxlap.partials(inputs), order))
    return sum(factor * math.prod(m) for factor, m in zip(normal(0, len(monomials)), monomials))


def test_a_laborious_elimination_falls_back_on_monomials_or_is_refused(monkeypatch):
    assert len(carried(dense(3, 4), 3)) < 21
    monkeypatch.setattr(basis, "_FIXED_STEPS", 0)
    assert len(carried(dense(3, 4), 3)) == 21
    assert_derivatives_match(field, dense(3, 4), POINT)
    with pytest.raises(flaxlap.Error, match="no basis within the limit"):
        carried(dense(8, 8), 8)


# Each case has the unit of each coordinate, and the operators.
UNITS = {
    "weights": ([1e-6, 1e3, 1], 1e-12 * X**2 + 1e6 * Y**2 + Z),
    "ratio_of_weights_overflows": ([1e-15, 1e10, 1], 1e-30 * X**2 + 1e20 * Y**2 + Z),
    "ratio_of_operators_overflows": ([1, 1, 1], (1e-25 * (X**2 + 2 * Y**2), 1e25 * (X**2 + 2 * Y**2))),
    "ratio_in_a_row_underflows": ([1e-10, 1e7, 1], 1e-30 * X**3 + 1e21 * Y**3),
    "lower_order_overflows": ([1e-10, 1, 1e20], 1e-30 * X**3 + 1e20 * Z),
    "negligible_term": ([1e-4, 1, 1], X**3 + 1e-100 * Y**3),
    "coefficient_overflows": ([1e11, 1, 1], 1e44 * X**3),
    "rows_cancel": ([1, 1, 1e-8], (X + Y, Y + Z)),
    "factors_cancel": ([1, 1, 1e-8], (X + Y) * (Y + Z) ** 2),
}


@pytest.mark.parametrize("name", UNITS)
def test_float32_is_accurate_in_any_units(name):
    units, operators = UNITS[name]
    point = (POINT * units).astype(np.float32)

    def fn(z):
        return field(z * np.reciprocal(units, dtype=float).astype(z.dtype))

    found = jax.jit(flaxlap.derivatives(fn, operators))(point)
    expected = jax.jit(lambda z: by_nested_jvp(fn, operators, z))(point.astype(float))
    for ours, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, exact, rtol=2e-5)


def test_a_coefficient_beyond_all_floats_is_refused():
    with pytest.raises(flaxlap.Error, match="other units"):
        flaxlap.derivatives(jnp.sum, (1e200 * X) ** 2)
