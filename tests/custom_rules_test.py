import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import flaxlap
from flaxlap import jets
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, nested_autodiff, normal

X = normal(0, 4, 3)


def primitive(name, fn):
    """With no derivative, like a foreign call."""
    p = Primitive(name)
    p.def_impl(fn)
    p.def_abstract_eval(lambda x, *_, **params: x)
    mlir.register_lowering(p, mlir.lower_fun(fn, multiple_results=False))
    batching.defvectorized(p)
    return p


def test_primitive_rule_gets_its_parameters():
    power_p = primitive("power", lambda x, n: x**n)

    @flaxlap.register_primitive_rule(power_p)
    def _(x, *, n):
        v = x.value
        return jets.elementwise(x, power_p.bind(v, n=n), n * v ** (n - 1), n * (n - 1) * v ** (n - 2))

    flaxlap.check_rule(lambda x: power_p.bind(x, n=3), X, reference=lambda x: x**3)


def test_namesake_of_a_jax_primitive_is_not_captured():
    with pytest.raises(flaxlap.Error, match="cannot differentiate `neg`"):
        flaxlap.forward_laplacian(primitive("neg", jnp.cos).bind)(X)


def test_linear_map_needs_no_derivative():
    sums_p = primitive("sums", lambda x: jnp.cumsum(x, x.ndim - 1))
    flaxlap.register_primitive_rule(sums_p)(lambda x: jets.linear(sums_p.bind, x))
    flaxlap.check_rule(sums_p.bind, X, reference=lambda x: jnp.cumsum(x, -1))


def product_with_rule():
    """A closed form from a linear map and an inner product."""
    fn = flaxlap.custom_laplacian(lambda a, b, scale=1.0: scale * a * b)

    @fn.defrule
    def _(a, b, scale=1.0):
        if not (jets.is_jet(a) and jets.is_jet(b)):
            return NotImplemented
        u, v = a.value, b.value
        tangent = jets.apply(lambda y: scale * (y - u * v), jets.linear(lambda da, db: da * v + u * db, a, b))
        return jets.add_to_laplacian(tangent, 2 * scale * jets.inner(a, b))

    return fn


def test_closed_form_under_vmap_scan_and_grad():
    def network(product, w, x):
        x = curved(x) * w
        x = jax.vmap(product, (1, None), 1)(x, x[:, 0]) + product(x, np.ones(3), scale=2.0)
        return jax.lax.scan(lambda h, row: (product(jnp.sin(h), row, scale=0.5), None), x[0], x)[0]

    def run(transform, product):
        def loss(w, x):
            jet = transform(lambda y: network(product, w, y), x)
            return jnp.sum(jet.laplacian**2), jet

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(X[::-1], X)

    ours = lambda fn, x: flaxlap.forward_laplacian(fn, weights=indefinite(X))(x)
    theirs = lambda fn, x: nested_autodiff(fn, x, indefinite(X))
    assert_close(run(ours, product_with_rule()), run(theirs, lambda a, b, scale=1.0: scale * a * b))


def test_rules_hold_when_the_transform_is_nested():
    product = product_with_rule()
    u = lambda x, product=product: product(jnp.sin(x), jnp.exp(x[::-1])).sum()
    twice = flaxlap.forward_laplacian(lambda x: flaxlap.forward_laplacian(u)(x).laplacian)
    expected = nested_autodiff(lambda x: jnp.trace(jax.hessian(u)(x, jnp.multiply)), X[0])
    assert_close(jax.jit(twice)(X[0]), expected)


def test_rule_is_used_by_the_transform_alone():
    fn = flaxlap.custom_laplacian(jnp.sin)
    fn.defrule(lambda x: jets.elementwise(x, jnp.sin(x.value), 5.0, 7.0))
    assert flaxlap.forward_laplacian(jax.jit(fn))(1.0)[1:] == (5, 7)
    assert jax.jit(jax.grad(fn))(1.0) == pytest.approx(np.cos(1))
    assert_matches_oracle(jax.grad(fn), 1.0)


@pytest.mark.filterwarnings("ignore:.*closes over a value:flaxlap.EfficiencyWarning")
def test_function_and_rule_close_over_traced_values():
    def outer(x, w):
        scale = 2 * w
        fn = flaxlap.custom_laplacian(lambda y: jnp.sin(scale * y))

        @fn.defrule
        def _(y):
            s, c = jnp.sin(scale * y.value), jnp.cos(scale * y.value)
            return jets.elementwise(y, s, scale * c, -(scale**2) * s)

        return fn(x)

    expected = nested_autodiff(lambda x: jnp.sin(2 * X * x), X)
    assert_close(jax.jit(flaxlap.forward_laplacian(outer))(X, X), expected)
    assert_close(jax.jit(flaxlap.forward_laplacian(lambda x: jax.vmap(outer)(x, X)))(X), expected)
    assert_matches_oracle(lambda x: outer(x, x[::-1]), X)


def test_rule_may_close_over_values_from_outside_the_transform():
    def run(slope):
        fn = flaxlap.custom_laplacian(jnp.sin)
        fn.defrule(lambda x: jets.elementwise(x, jnp.sin(x.value), slope, 0.0))
        return flaxlap.forward_laplacian(fn)(1.0).jacobian

    assert jax.jit(jax.vmap(run))(jnp.array([5.0, 6.0])).tolist() == [5, 6]


@pytest.mark.parametrize(("wrong", "words"), [(0, "value"), (1, "first"), (2, "second")])
def test_checker_finds_each_kind_of_mistake(wrong, words):
    class Sine(nnx.Module):
        def __call__(self, x):
            return jnp.sin(x)

    @flaxlap.register_layer_rule(Sine)
    def _(layer, x):
        parts = [jnp.sin(x.value), jnp.cos(x.value), -jnp.sin(x.value)]
        parts[wrong] *= 1 + 1e-6
        return jets.elementwise(x, *parts)

    with pytest.raises(flaxlap.Error, match=words):
        flaxlap.check_rule(Sine(), X)


def test_value_is_constant_inside_a_linear_map():
    sine = flaxlap.custom_laplacian(jnp.sin)

    @sine.defrule
    def _(x):
        tangent = jets.linear(lambda t: t * jnp.cos(x.value), x)
        y = jets.apply(lambda t: t - tangent.value + jnp.sin(x.value), tangent)
        return jets.add_to_laplacian(y, -jnp.sin(x.value) * jets.inner(x, x))

    flaxlap.check_rule(sine, X)
    sine.defrule(lambda x: jets.linear(lambda t: t * jets.inner(x, x), x))
    with pytest.raises(flaxlap.Error, match="rule's own body"):
        flaxlap.forward_laplacian(sine)(X)


def test_rule_gets_defaults_and_may_call_its_function():
    fn = flaxlap.custom_laplacian(lambda x, scale=2.0: jnp.sin(scale * x))
    fn.defrule(lambda y, factor: jets.apply(fn, y, factor))
    assert_matches_oracle(lambda x: fn(x) * fn(x=x, scale=3.0), X)


def test_apply_keeps_the_order_of_a_dict():
    plain = lambda parts: jnp.concatenate([*parts.values()])
    fn = flaxlap.custom_laplacian(lambda x: plain({"b": jnp.sin(x), "a": x * x}))
    fn.defrule(lambda x: jets.apply(plain, jets.apply(lambda y: {"b": jnp.sin(y), "a": y * y}, x)))
    assert_matches_oracle(fn, X)
