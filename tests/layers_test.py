"""Each layer rule over its options, against the primitive rules and nested autodiff."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from tests.oracle import assert_close, curved, nested_autodiff, normal

Z = normal(0, 3, 2)
MASK = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)
WEIGHTS = {
    "identity": (None, None),
    "diagonal": (Z, np.diag(Z.ravel())),
    "full": (normal(1, 6, 6),) * 2,
}


def features(z, *shape):
    """Row i depends on particle i."""
    return jnp.sin(curved(z) @ normal(2, 2, int(np.prod(shape)))).reshape(3, *shape)


def mixed(z, *shape):
    return features(z + jnp.sin(z).mean(0), *shape)


def attention(**options):
    return lambda **common: nnx.MultiHeadAttention(2, 6, decode=False, **options, **common)


def make(layer_type, *args, **options):
    return lambda **common: layer_type(*args, **options, **common)


def on(*shape, **kwargs):
    return lambda layer, z: layer(features(z, *shape), **kwargs)


# name -> (factory, call, whether the rule takes it)
CASES = {
    "linear": (make(nnx.Linear, 5, 9), on(2, 5), True),
    "linear_without_bias": (make(nnx.Linear, 5, 1, use_bias=False), on(5), True),
    "linear_complex": (make(nnx.Linear, 5, 3, dtype=jnp.complex128), on(5), True),
    "general": (make(nnx.LinearGeneral, (2, 4), (3, 2), axis=(-2, -1)), on(2, 4), True),
    "general_inner_axis": (make(nnx.LinearGeneral, 2, 5, axis=1), on(2, 4), True),
    "general_batched": (make(nnx.LinearGeneral, 4, 5, batch_axis={0: 3}), on(2, 4), True),
    "einsum": (make(nnx.Einsum, "nab,bcd->ncad", (4, 2, 3), (2, 3)), on(2, 4), True),
    "conv": (make(nnx.Conv, 2, 3, (2,), strides=2), on(5, 2), True),
    "conv_circular": (
        make(nnx.Conv, 4, 2, (3, 2), padding="CIRCULAR", feature_group_count=2),
        on(3, 4),
        True,
    ),
    "conv_causal": (make(nnx.Conv, 4, 3, (2,), padding="CAUSAL", kernel_dilation=2), on(4), True),
    "layer_norm": (make(nnx.LayerNorm, 11), on(11), True),
    "layer_norm_bare": (make(nnx.LayerNorm, 4, use_scale=False, use_bias=False, epsilon=0.1), on(2, 4), True),
    "layer_norm_axes": (make(nnx.LayerNorm, 2, reduction_axes=(0, 2), feature_axes=1), on(2, 4), True),
    "layer_norm_masked": (make(nnx.LayerNorm, 4), on(4, mask=np.array([[True, True, False, True]])), True),
    "layer_norm_complex": (make(nnx.LayerNorm, 4), lambda m, z: m(jnp.exp(1j * features(z, 4))), True),
    "layer_norm_epsilons": (make(nnx.LayerNorm, 4, epsilon=np.linspace(0.1, 1, 4)[None]), on(4), True),
    "group_norm_masked": (make(nnx.GroupNorm, 6, 2), on(6, mask=np.arange(6)[None] != 1), False),
    "rms_norm": (make(nnx.RMSNorm, 5), on(5), True),
    "rms_norm_axes": (make(nnx.RMSNorm, 4, reduction_axes=(1, 2)), on(2, 4), True),
    "group_norm": (make(nnx.GroupNorm, 6, num_groups=2), on(4, 6), True),
    "group_norm_flat": (make(nnx.GroupNorm, 6, num_groups=None, group_size=3), on(6), True),
    "attention": (attention(), on(6), True),
    "attention_dense": (attention(qkv_features=10, out_features=3), lambda m, z: m(mixed(z, 6)), True),
    "attention_masked": (attention(), on(6, mask=MASK), True),
    "attention_causal": (attention(), on(6, mask=MASK[None] | np.eye(3, dtype=bool), is_causal=True), True),
    "attention_batched": (attention(), on(2, 6), True),
    "attention_qk_norm": (attention(normalize_qk=True, use_bias=False), on(6), True),
    "attention_grouped": (attention(num_kv_heads=1), on(6), True),
    "attention_cross": (attention(in_kv_features=4), lambda m, z: m(features(z, 6)[:2], mixed(z, 4)), True),
    "attention_fixed_query": (
        attention(),
        lambda m, z: m(normal(3, 2, 6), features(z, 6), mixed(z, 6)),
        True,
    ),
}


@pytest.fixture
def softmax_in_float64(monkeypatch):
    """Flax takes attention's softmax in float32, which would blunt the oracle."""

    def exact(query, key, value, bias=None, mask=None, *, is_causal=False):
        key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
        weights = nnx.nn.attention.dot_product_attention_weights(query, key, bias, mask, is_causal=is_causal)
        return jnp.einsum("...hij,...jhd->...ihd", weights, value)

    monkeypatch.setattr(jax.nn, "dot_product_attention", exact)


def randomized(layer):
    state = nnx.state(layer, nnx.Param)
    nnx.update(layer, jax.tree.map(lambda p: jnp.asarray(normal(p.size, *p.shape) / 2), state))
    return layer


def assert_layer_matches(layer, call):
    @jax.jit
    def run(z):
        fn = lambda z: call(layer, z)
        by_rule = [flaxlap.forward_laplacian(call, 1, weights=w)(layer, z) for w, _ in WEIGHTS.values()]
        value, jacobian, _ = nested_autodiff(fn, z)
        hessian = jax.jacfwd(jax.jacfwd(fn))(z).reshape(*value.shape, 6, 6)
        laplacians = [
            jnp.sum(hessian * (np.eye(6) if m is None else m), (-2, -1)) for _, m in WEIGHTS.values()
        ]
        expected = [flaxlap.Jet(value, jacobian, laplacian) for laplacian in laplacians]
        return [*by_rule, flaxlap.forward_laplacian(fn)(z)], [*expected, expected[0]]

    assert_close(*run(Z))


@pytest.mark.parametrize("name", CASES)
def test_flax_layer(name, softmax_in_float64):
    factory, call, has_rule = CASES[name]
    layer = randomized(factory(param_dtype=jnp.float64, rngs=nnx.Rngs(0)))
    kind = type(layer).__name__
    rules = {row.path: row.rule for row in flaxlap.explain(call, layer, Z, argnums=1).rows}
    assert rules[kind] == (f"{kind} rule" if has_rule else "primitives")
    assert_layer_matches(layer, lambda m, z: jnp.tanh(call(m, z)))


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
def test_pair_bias_attention(mask):
    layer = randomized(flaxlap.nn.PairBiasAttention(2, 6, 2, param_dtype=jnp.float64, rngs=nnx.Rngs(0)))
    assert_layer_matches(layer, lambda m, z: m(features(z, 6), jnp.cos(z[:, None] - z[None]), mask=mask))


def test_attention_equals_flax_and_maps(softmax_in_float64):
    q, k, v, bias = normal(1, 3, 2, 4), normal(2, 3, 2, 4), normal(3, 3, 2, 4), normal(4, 3, 3)
    assert_close(flaxlap.nn.attention(q, k, v, bias, MASK), jax.nn.dot_product_attention(q, k, v, bias, MASK))
    one = lambda x, z: flaxlap.nn.attention(x, k, v, z @ z.T)
    assert_layer_matches(None, lambda _, z: jax.vmap(one, (0, None))(features(z, 3, 2, 4), z))


def test_merge():
    layer = flaxlap.nn.Merge(2, 3, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    a, b = normal(1, 2, 3), normal(2, 2, 3)
    assert layer(a, b)[1, 2] == pytest.approx(a[1] @ layer.tensor[1, 2] @ b[1])
    assert_layer_matches(layer, lambda m, z: m(features(z, 2, 3)[:2], features(z, 2, 3)[1:]))


def test_mixed_precision_keeps_the_layers_dtypes():
    common = dict(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(nnx.Linear(2, 6, **common), nnx.LayerNorm(6, **common), attention()(**common))
    jet = jax.jit(flaxlap.forward_laplacian(model))(Z.astype(np.float32))
    assert {part.dtype for part in jet} == {jnp.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(jet.value.astype(float), model(Z).astype(float), atol=0.05)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def generated_group_norm(rng):
    shape = (*rng.integers(1, 4, rng.integers(1, 4)).tolist(), 4)
    usual = [*range(1, len(shape))]
    layer = nnx.GroupNorm(
        4,
        pick(rng, 1, 2, 4),
        epsilon=pick(rng, 0.1, 0.1, 1, np.float32(0.3), np.linspace(0.1, 1, 4)),
        dtype=pick(rng, None, None, jnp.float32, jnp.complex128),
        use_bias=pick(rng, True, False),
        use_scale=pick(rng, True, False),
        reduction_axes=pick(rng, None, None, usual[::-1], [a - len(shape) for a in usual], -1, (0, -1)),
        use_fast_variance=pick(rng, True, False),
        rngs=nnx.Rngs(0),
    )
    return layer, shape, lambda layer, x: layer(x)


def generated_attention(rng):
    batch, queries = pick(rng, (), (), (2,), (2, 1), (2, 3)), pick(rng, 1, 3)
    layer = nnx.MultiHeadAttention(
        2,
        4,
        num_kv_heads=pick(rng, 1, 2),
        dtype=pick(rng, None, None, jnp.float32),
        dropout_rate=pick(rng, 0.0, 0.0, 0.0, 0.5),
        deterministic=pick(rng, True, False),
        normalize_qk=pick(rng, True, False),
        decode=False,
        rngs=nnx.Rngs(0),
    )
    layer.set_attributes(epsilon=0.1, raise_if_not_found=False)  # a norm of 2 features needs it in float32
    last = [pick(rng, 1, n) for n in (2, queries, 3)]
    shape = pick(rng, last[2:], last[1:], last, [1, *last], [*batch, *last], [*batch[::-1], *last])
    mask = pick(rng, None, *[(rng.random(shape) > 0.4).astype(pick(rng, bool, float))] * 3)
    options = dict(
        mask=mask, is_causal=pick(rng, True, False), sow_weights=pick(rng, False, False, False, True)
    )
    return layer, (*batch, 3, 4), lambda layer, x: layer(x[..., :queries, :], x, **options)


@pytest.mark.parametrize("generate", [generated_group_norm, generated_attention])
def test_generated_options_give_the_layers_value(generate):
    """The rule's own code goes through the primitive rules, so where its value is right its jet is."""
    ruled = 0
    for seed in range(int(os.environ.get("FLAXLAP_LAYER_EXAMPLES", 12))):
        layer, shape, call = generate(np.random.default_rng(seed))
        layer, x = randomized(layer), normal(seed, *shape)
        fn = lambda layer, t, call=call, x=x: call(layer, t * x)
        plain = jax.jit(lambda t, fn=fn, layer=layer: fn(nnx.clone(layer), t))
        try:
            expected = plain(1.0)
        except (TypeError, ValueError, AssertionError):
            continue  # Flax refuses these options
        value = jax.jit(lambda t, fn=fn, layer=layer: flaxlap.forward_laplacian(fn, 1)(layer, t).value)(1.0)
        assert_close(value, expected, 1e-5)  # Flax's softmax is in float32
        rules = {row.rule for row in flaxlap.explain(fn, layer, 1.0, argnums=1).rows}
        ruled += f"{type(layer).__name__} rule" in rules
    assert ruled >= 2


def test_attention_is_exact_in_float64():
    """Flax's own softmax, in float32, is good to 1e-7."""
    layer = randomized(attention()(param_dtype=jnp.float64, rngs=nnx.Rngs(0)))
    x = normal(1, 3, 6)
    q, k, v = layer.query(x), layer.key(x), layer.value(x)
    exact = layer.out(jnp.einsum("hij,jhd->ihd", nnx.nn.attention.dot_product_attention_weights(q, k), v))
    assert_close(jax.jit(lambda x: flaxlap.forward_laplacian(layer)(x).value)(x), exact, 1e-13)


def test_bias_of_another_rank():
    layer = nnx.Linear(2, 4, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    layer.bias = nnx.Param(jnp.asarray(normal(1, 1, 4)))
    assert_layer_matches(layer, lambda m, z: jnp.sin(m(z)))


KERNELS = {
    "layer_norm": (make(nnx.LayerNorm, 16), "norm"),
    "rms_norm": (make(nnx.RMSNorm, 16), "norm"),
    "group_norm": (make(nnx.GroupNorm, 16, 2), "norm"),
    "attention": (make(nnx.MultiHeadAttention, 2, 16, decode=False), "attention"),
    "attention_with_dropout_off": (
        make(nnx.MultiHeadAttention, 2, 16, decode=False, dropout_rate=0.1, deterministic=True),
        "attention",
    ),
    "attention_masked": (
        lambda rngs: lambda h: flaxlap.nn.attention(*[h.reshape(3, 2, 8)] * 3, h[:, :3], MASK),
        "attention",
    ),
}


@pytest.mark.needs_kernels
@pytest.mark.parametrize("name", KERNELS)
def test_layer_reaches_its_kernel(name):
    factory, kernel = KERNELS[name]
    jet_of = flaxlap.forward_laplacian(lambda layer, z: layer(mixed(z, 16)), 1)
    text = jax.jit(lambda z: jet_of(factory(rngs=nnx.Rngs(0)), z)).lower(Z).as_text()
    assert re.search(rf"@flaxlap\w*{kernel}", text)
