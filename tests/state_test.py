"""State and literals reach layers and custom rules as they would without us, and modules never change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from flaxlap import jets
from tests.oracle import assert_close, assert_matches_oracle, nested_autodiff, normal

X = normal(0, 3, 4)


def uses_rule(name, fn, *args, **options):
    return f"{name} rule" in {row.rule for row in flaxlap.explain(fn, *args, **options).rows}


def in_numpy(model, kind):
    nnx.update(model, jax.tree.map(np.array, nnx.state(model, kind)))
    return model


def dropout_attention():
    return nnx.MultiHeadAttention(2, 4, dropout_rate=0.5, deterministic=False, decode=False, rngs=nnx.Rngs(0))


FLAX_STATE = {
    "attention": (dropout_attention, nnx.RngCount),
    "dropout": (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.RngCount),
    "batch_norm": (lambda: nnx.BatchNorm(4, dtype=jnp.float32, rngs=nnx.Rngs(0)), nnx.BatchStat),
}


@pytest.mark.parametrize("name", FLAX_STATE)
def test_state_held_in_numpy(name):
    make, kind = FLAX_STATE[name]
    model, twice = in_numpy(make(), kind), lambda model, x: model(model(x))
    value = jax.jit(lambda x: flaxlap.forward_laplacian(twice, 1)(model, x).value)(X)
    assert_close(value, jax.jit(twice)(make(), X), 1e-6)
    assert_close(nnx.state(model, kind), nnx.state(make(), kind), 0)


def test_state_made_inside_the_function():
    model, fn = dropout_attention(), lambda model, x: model(x, rngs=nnx.Rngs(dropout=3)).sum()
    expected = jax.jit(lambda x: nested_autodiff(lambda x: fn(nnx.clone(model), x), x))(X)
    assert_close(jax.jit(flaxlap.forward_laplacian(fn, 1))(model, X), expected)


class Stepping(nnx.Module):
    """sin(n x) at its nth call."""

    def __init__(self, start):
        self.n = start

    def read(self):
        n = self.n.get_value() if isinstance(self.n, nnx.Variable) else self.n
        return len(n) if isinstance(n, (list, str)) else n

    def __call__(self, x):
        y = jnp.sin(self.read() * x)
        if not isinstance(self.n, nnx.Variable):
            self.n += [0] if isinstance(self.n, list) else 1
        elif isinstance(n := self.n.get_value(), (int, str)):
            self.n.set_value(n + ("." if isinstance(n, str) else 1))
        else:
            self.n[...] += 1
        return y


flaxlap.register_layer_rule(Stepping)(lambda layer, x: jets.apply(lambda x: jnp.sin(layer.read() * x), x))

STARTS = {
    "array": lambda: jnp.ones(()),
    "numpy": lambda: np.ones(()),
    "int": lambda: 1,
    "list": lambda: [0],
    "array_variable": lambda: nnx.Variable(jnp.ones(())),
    "numpy_variable": lambda: nnx.Variable(np.ones(())),
    "int_variable": lambda: nnx.Variable(1),
    "str_variable": lambda: nnx.Variable("."),
}


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "made_inside"])
@pytest.mark.parametrize("start", STARTS)
def test_each_call_sees_the_state_that_the_last_left(start, inside):
    if inside and "numpy" in start:
        pytest.skip("JAX itself keeps no snapshot of a NumPy array that is written while tracing")
    model = Stepping(STARTS[start]())

    def fn(model, x):
        model = flaxlap.intercept(Stepping(STARTS[start]())) if inside else model
        return model(model(x)), model.read()

    jet, n = flaxlap.forward_laplacian(fn, 1, has_aux=True)(model, 0.3)
    assert_close(jet, nested_autodiff(lambda x: jnp.sin(2 * jnp.sin(x)), 0.3))
    assert (n, model.read()) == (3, 1)
    assert isinstance(n, int) == (start.split("_")[0] in ("int", "list", "str"))
    assert uses_rule("Stepping", fn, model, 0.3, argnums=1, has_aux=True) == (start != "list")


def test_numpy_state_that_is_only_read_stays_numpy():
    class Sliced(nnx.Module):
        def __init__(self):
            self.ends = nnx.Variable(np.array([1, 3]))

        def __call__(self, x):
            return jnp.sin(x[:, int(self.ends[0]) : int(self.ends[1])])

    flaxlap.register_layer_rule(Sliced)(lambda layer, x: jets.apply(layer, x))
    assert uses_rule("Sliced", Sliced(), X)
    assert_matches_oracle(Sliced(), X)


def test_tracer_in_a_static_attribute():
    """Where `nnx.is_data` is False for a tracer, an array attribute set under `jit` is static."""

    class Wave(nnx.Module):
        def __call__(self, x):
            return jnp.sin(self.n * x)

    flaxlap.register_layer_rule(Wave)(lambda layer, x: jets.apply(layer, x))

    def laplacian(n):
        model = Wave()
        object.__setattr__(model, "n", n)
        assert uses_rule("Wave", model, X)
        return flaxlap.forward_laplacian(model)(X).laplacian

    assert_close(jax.jit(laplacian)(2.0), -4 * np.sin(2 * X))


def with_own_code_as_rule(fn):
    wrapped = flaxlap.custom_laplacian(fn)
    wrapped.defrule(lambda *args, **kwargs: jets.apply(fn, *args, **kwargs))
    return wrapped


def test_rule_sees_an_array_as_it_was_at_the_call():
    scaled = with_own_code_as_rule(lambda x, c: jnp.sin(float(c[0]) * x))

    def fn(x):
        c = np.ones(1)
        y = scaled(x, c)
        c[0] = 2
        return y * scaled(x, c)

    assert_matches_oracle(fn, X)


def test_literals_reach_a_rule_as_they_were_passed():
    seen = []

    @flaxlap.custom_laplacian
    def shifted(x, *constants):
        return jnp.sin(x + constants[0].at[()].add(1))

    @shifted.defrule
    def rule(x, *constants):
        seen.append([isinstance(constants[0], jax.Array), *map(type, constants[1:])])
        return jets.apply(shifted, x, *constants)

    assert_matches_oracle(lambda x: shifted(x, jnp.float64(2), 2, 2.0, np.float32(2), np.ones(2), "a"), X)
    assert seen == [[True, int, float, np.float32, np.ndarray, str]]


def test_dicts_keep_their_order_and_results_their_types():
    @flaxlap.custom_laplacian
    def joined(parts):
        return {"z": jnp.concatenate([*parts.values()]), "count": len(parts), "a": "label"}

    @joined.defrule
    def rule(parts):
        return {"z": jets.apply(lambda *xs: jnp.concatenate(xs), *parts.values()), "count": 2, "a": "label"}

    def fn(x):
        y, count, label = joined({"b": jnp.sin(x), "a": x * x}).values()
        assert (count, label) == (2, "label")
        return y

    assert uses_rule("joined", fn, X)
    assert_close(flaxlap.forward_laplacian(fn)(X).value, np.concatenate([np.sin(X), X * X]))


def test_function_with_a_rule_updates_a_module():
    step = with_own_code_as_rule(lambda x, model: Stepping.__call__(model, x))
    fn = lambda x, model: step(step(x, model), model)
    model = Stepping(nnx.Variable(jnp.ones(())))
    expected = nested_autodiff(lambda x: jnp.sin(2 * jnp.sin(x)), 0.3)
    assert_close(flaxlap.forward_laplacian(fn)(0.3, model), expected)
    assert uses_rule("<lambda>", fn, 0.3, model)


def test_function_with_a_rule_is_unchanged_elsewhere():
    branching = with_own_code_as_rule(lambda x: x * x if x > 0 else -x)
    assert jax.grad(branching)(3.0) == 6

    def noisy(x, wrap):
        rngs = nnx.Rngs(0)
        add_noise = wrap(lambda x: x + rngs.normal(()))
        return add_noise(add_noise(x))

    run = jax.jit(noisy, static_argnums=1)
    assert run(1.0, with_own_code_as_rule) == run(1.0, lambda fn: fn)
