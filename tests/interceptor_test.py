import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from tests.oracle import assert_close, assert_matches_oracle, nested_autodiff, normal

X = normal(0, 2, 4)


def rules_used(fn, *args, **options):
    return {row.path: row.rule for row in flaxlap.explain(fn, *args, **options).rows if row.path}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(4, 4, param_dtype=jnp.float64, rngs=rngs)
        self.norm = nnx.LayerNorm(4, param_dtype=jnp.float64, rngs=rngs)

    def __call__(self, x):
        return self.norm(x + jnp.tanh(self.dense(x)))

    def twice(self, x):
        return self(self(x))


BLOCK_RULES = {"dense": "Linear rule", "norm": "LayerNorm rule"}


def test_ways_of_reaching_a_module():
    block = Block(nnx.Rngs(0))
    intercepted = flaxlap.intercept(block)
    assert rules_used(block, X) == rules_used(block.twice, X) == rules_used(block.__call__, X) == BLOCK_RULES
    assert rules_used(lambda x, models: models["a"](x), X, {"a": block}) == BLOCK_RULES
    assert rules_used(lambda x: intercepted(x), X) == BLOCK_RULES
    assert rules_used(lambda x: block(x), X) == {}
    for fn in (block.twice, lambda x: intercepted.twice(x), lambda x: block.twice(x)):
        assert_matches_oracle(fn, X)


def test_copy_behaves_like_the_original():
    block = Block(nnx.Rngs(0))
    copy = flaxlap.intercept(flaxlap.intercept(block))
    assert type(block.dense) is nnx.Linear and isinstance(copy.dense, nnx.Linear)
    assert copy.dense.kernel is not block.dense.kernel
    assert_close(nnx.state(copy), nnx.state(block))
    gradient = nnx.jit(nnx.value_and_grad(lambda model, x: jnp.sum(jnp.sin(jax.vmap(model)(x)))))
    assert_close(gradient(copy, X), gradient(block, X))
    assert_close(jax.jit(lambda model: model(X))(copy), block(X))
    transposed = lambda layer: jax.linear_transpose(layer, X)(X)
    layer = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    assert_close(transposed(flaxlap.intercept(layer)), transposed(layer))


def stacked():
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))


TRANSFORMED = {
    "scan": (
        stacked,
        lambda m, x: nnx.scan(lambda h, b: b(h), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, m),
    ),
    "vmap_of_parameters": (stacked, lambda m, x: nnx.vmap(lambda b, h: b(h), in_axes=(0, None))(m, x)),
    "vmap_of_inputs": (
        lambda: Block(nnx.Rngs(0)),
        lambda m, x: nnx.vmap(lambda b, h: b(h), in_axes=(None, 1))(m, x.T),
    ),
    "jit": (lambda: Block(nnx.Rngs(0)), nnx.jit(lambda m, x: m(x))),
    "remat": (lambda: Block(nnx.Rngs(0)), nnx.remat(lambda m, x: m(x))),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_rules_hold_under_nnx_transforms(name):
    make, fn = TRANSFORMED[name]
    model = make()
    assert rules_used(fn, model, X, argnums=1) == BLOCK_RULES
    expected = jax.jit(lambda m: nested_autodiff(lambda x: fn(nnx.clone(m), x), X))(model)
    assert_close(jax.jit(flaxlap.forward_laplacian(fn, 1))(model, X), expected)


class Counting(nnx.Module):
    """Has both state and a rule."""

    def __init__(self):
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.sin(x)


flaxlap.register_layer_rule(Counting)(lambda layer, x: flaxlap.jets.apply(jnp.sin, x))


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.counting = Counting()
        self.batch_norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, 4, dropout_rate=0.2, decode=False, deterministic=False, rngs=rngs
        )

    def __call__(self, x):
        return self.attention(self.dropout(self.batch_norm(self.counting(self.counting(x)))))


def plain_state(model):
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(nnx.state(model))]


def test_state_updates_survive_and_the_transform_changes_nothing():
    original = Stateful(nnx.Rngs(0))
    plain, intercepted, before = nnx.clone(original), flaxlap.intercept(original), plain_state(original)
    call = nnx.jit(lambda model, x: model(x))
    value = call(plain, X)
    assert_close(call(intercepted, X), value)
    assert_close(plain_state(intercepted), plain_state(plain))

    fn = lambda model, x: (model(x), model)
    jet, updated = jax.jit(flaxlap.forward_laplacian(fn, 1, has_aux=True))(original, X)
    assert_close(plain_state(updated), plain_state(plain), 1e-6)
    assert_close(jet, jax.jit(lambda m: nested_autodiff(lambda x: nnx.clone(m)(x), X))(original))
    flaxlap.explain(original, X)
    assert_close(plain_state(original), before, 0)
    assert rules_used(original, X)["counting"] == "Counting rule"


def test_sown_values_survive():
    layer = flaxlap.intercept(nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)))
    nnx.jit(lambda m, x: m(x, sow_weights=True))(layer, X)
    assert layer.attention_weights.get_value()[0].shape == (2, 2, 2)


@pytest.mark.parametrize("hijax", [False, True])
def test_mutable_variables(hijax):
    if hijax and jax.__version_info__ < (0, 9):
        pytest.skip("Flax 0.12.6 cannot make a hijax variable on JAX 0.8.3")
    plain = nnx.Sequential(Block(nnx.Rngs(0)), Counting())
    expected = jax.jit(flaxlap.forward_laplacian(plain))(X)
    model = getattr(nnx, "with_vars", nnx.vars_as)(plain, hijax=hijax, ref=not hijax)
    assert_close(jax.jit(flaxlap.forward_laplacian(model))(X), expected)
    assert model.layers[1].calls[...] == 0
    intercepted = flaxlap.intercept(model)
    # Flax lets only a reference be updated from inside a transform.
    closure = (lambda x: jnp.sin(intercepted.layers[0](x))) if hijax else (lambda x: intercepted(x))
    assert_close(jax.jit(flaxlap.forward_laplacian(closure))(X), expected)
    assert intercepted.layers[1].calls[...] == (not hijax) and model.layers[1].calls[...] == 0


def test_changed_layers_do_not_get_the_stock_rule():
    class Renamed(nnx.LayerNorm):
        pass

    class Cubed(nnx.LayerNorm):
        def __call__(self, x):
            return super().__call__(x) ** 3

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        Renamed(4, rngs=rngs),
        Cubed(4, rngs=rngs),
        nnx.Linear(4, 4, dot_general=lambda x, w, *_, **__: jnp.sin(x @ w), rngs=rngs),
        nnx.MultiHeadAttention(2, 4, decode=False, attention_fn=lambda q, k, v, **_: q * k * v, rngs=rngs),
    )
    rules = rules_used(model, X)
    assert [rules.get(f"layers/{i}") for i in range(4)] == ["Renamed rule", None, "Linear rule", "primitives"]
    assert_matches_oracle(model, X)


def test_parameters_that_depend_on_the_input():
    block = Block(nnx.Rngs(0))
    graph, state = nnx.split(flaxlap.intercept(block))
    assert_matches_oracle(lambda x: nnx.merge(graph, jax.tree.map(lambda p: p + x[0], state))(x), X)


def test_sibling_layers_still_stack():
    model = flaxlap.intercept(nnx.Sequential(*(Block(nnx.Rngs(i)) for i in range(2))))
    assert jax.tree.map(lambda *xs: np.stack(xs), *model.layers).dense.kernel.shape == (2, 4, 4)


def test_subclass_that_changes_a_helper_loses_the_rule():
    class Base(nnx.Module):
        def activation(self, x):
            return jnp.sin(x)

        def __call__(self, x):
            return self.activation(x)

    class Changed(Base):
        def activation(self, x):
            return jnp.exp(x)

    flaxlap.register_layer_rule(Base)(lambda layer, x: flaxlap.jets.apply(jnp.sin, x))
    assert_matches_oracle(Changed(), X)


def test_writes_into_arguments_survive():
    def logging(x, log):
        log["h"] = jnp.sin(x)
        return x

    class Logging(nnx.Module):
        def __call__(self, x, log):
            return logging(x, log)

    flaxlap.register_layer_rule(Logging)(lambda layer, x, log: x)
    function = flaxlap.custom_laplacian(logging)
    function.defrule(lambda x, log: x)
    for call in (flaxlap.intercept(Logging()), function):
        assert_matches_oracle(lambda x, call=call: call(x, log := {"h": 0.0}) * log["h"], X)


def doubling(cls):
    stock = cls.__call__
    return functools.wraps(stock)(lambda self, x: 2 * stock(self, x))


STOCK = {
    nnx.Linear: lambda **common: (nnx.Linear(4, 2, **common), "Linear rule"),
    nnx.GroupNorm: lambda **common: (nnx.GroupNorm(4, 1, **common), "GroupNorm rule"),
    nnx.MultiHeadAttention: lambda **common: (
        nnx.MultiHeadAttention(2, 4, decode=False, **common),
        "MultiHeadAttention rule",
    ),
}


@pytest.mark.parametrize("cls", STOCK)
def test_patched_stock_class(cls, monkeypatch):
    layer, rule = STOCK[cls](rngs=nnx.Rngs(0))
    with monkeypatch.context() as patch:
        patch.setattr(cls, "__call__", doubling(cls))
        assert_close(jax.jit(flaxlap.forward_laplacian(layer))(X).value, layer(X), 1e-6)
    assert rule in rules_used(layer, X).values()


@pytest.mark.parametrize("patch", ["call", "helper", "base", "instance", "mixin", "during_the_call"])
def test_users_rule_declines_for_a_patched_class(patch, monkeypatch):
    class Base(nnx.Module):
        def __call__(self, x):
            return self.activation(x)

    class Layer(Base):
        def activation(self, x):
            return jnp.sin(x)

        def __call__(self, x):
            return super().__call__(x)

    class Mixin(Base):
        __call__ = doubling(Base)

    flaxlap.register_layer_rule(Layer)(lambda layer, x: flaxlap.jets.apply(jnp.sin, x))
    layer = flaxlap.intercept(type("Mixed", (Layer, Mixin), {})() if patch == "mixin" else Layer())
    if patch in ("call", "base"):
        cls = Layer if patch == "call" else Base
        cls.__call__ = doubling(cls)
    if patch in ("helper", "instance"):
        (Layer if patch == "helper" else layer).activation = staticmethod(lambda x: 2 * jnp.sin(x))

    def fn(x):
        with monkeypatch.context() as briefly:
            if patch == "during_the_call":
                briefly.setattr(Layer, "__call__", doubling(Layer))
            return layer(x)

    assert_close(flaxlap.forward_laplacian(fn)(X).laplacian, -2 * np.sin(X))


def test_subclass_with_an_attribute_that_the_layer_never_reads():
    class Norm(nnx.RMSNorm):
        def __init__(self):
            super().__init__(4, rngs=nnx.Rngs(0))
            self.bias = nnx.Param(jnp.ones(4))

    assert_matches_oracle(Norm(), X)
