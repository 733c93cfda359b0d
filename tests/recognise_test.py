"""Norms, deep attention and packed streams: the spellings that are found, and near misses that are not."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flaxlap
from tests.oracle import assert_matches_oracle, curved, indefinite, normal

X = normal(0, 2, 2)
UP, GAIN = normal(1, 2, 64), normal(2, 8, 8)


def hidden(x):
    """Square, so that mixing up its axes cannot fail on a shape."""
    return jnp.tanh(curved(x) @ UP).sum(0).reshape(8, 8)


def mean(h, axis=-1):
    return h.mean(axis, keepdims=True)


def linen(layer):
    return lambda h: layer.apply(jax.tree.map(lambda p: p + GAIN[0], layer.init(jax.random.key(0), h)), h)


def equinox(name):
    return lambda h: jax.vmap(getattr(pytest.importorskip("equinox").nn, name)(8))(h)


LAYER_NORMS = {
    "linen": linen(flax.linen.LayerNorm()),
    "linen_two_pass": linen(flax.linen.LayerNorm(use_fast_variance=False)),
    "equinox": equinox("LayerNorm"),
    "standardize": jax.nn.standardize,
    "gain_first": lambda h: (GAIN[0] * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)) * (h - mean(h)),
    "divided": lambda h: (h - mean(h)) / jnp.sqrt(h.var(-1, ddof=1)[:, None] + 0.1) * GAIN,
    "by_std": lambda h: (h - mean(h)) / h.std(-1, keepdims=True),
    "by_power": lambda h: (c := h - h.sum(1)[:, None] / 8) * (mean(c * c) + GAIN[:, :1] ** 2) ** -0.5,
    "float_exponent": lambda h: (c := h - mean(h)) / jnp.sqrt(mean(c**2.0) + 1e-3),
    "by_inner_product": jax.vmap(lambda row: (c := row - row.mean()) / jnp.sqrt(c @ c / 8 + 1e-3)),
    "first_axis": lambda h: (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-3),
    "both_axes": lambda h: (h - h.mean()) * (1 / jnp.sqrt(h.var() + 1e-3)),
    "then_a_varying_gain": lambda h: jax.nn.standardize(h) * jnp.cos(h),
    "frozen_gain": lambda h: jax.nn.standardize(h) * lax.stop_gradient(h - mean(h)),
}
RMS_NORMS = {
    "linen_rms": linen(flax.linen.RMSNorm()),
    "equinox_rms": equinox("RMSNorm"),
    "broadcast_first": lambda h: h * GAIN[0] * lax.rsqrt(jnp.broadcast_to(mean(h**2), h.shape) + 1e-5),
    "unit_length": lambda h: h / jnp.linalg.norm(h, axis=-1, keepdims=True),
    "centred_on_another_axis": lambda h: (c := h - mean(h, 0)) / jnp.sqrt(mean(c * c)),
}
NEAR_MISSES = {
    "variance_of_another_axis": lambda h: (h - mean(h)) / jnp.sqrt(h.var(0, keepdims=True) + 0.1),
    "variance_on_the_wrong_axis": lambda h: (h - mean(h)) / jnp.sqrt(h.var(-1) + 0.1),
    "not_centred": lambda h: h / h.std(-1, keepdims=True),
    "not_quite_the_mean": lambda h: (h - 1.001 * mean(h)) / h.std(-1, keepdims=True),
    "frozen_mean": lambda h: (h - lax.stop_gradient(mean(h))) / h.std(-1, keepdims=True),
    "epsilon_of_each_feature": lambda h: h * lax.rsqrt(mean(h * h) + GAIN[0] ** 2),
    "varying_epsilon": lambda h: h * lax.rsqrt(mean(h * h) + h[:, :1] ** 2),
    "epsilon_outside": lambda h: (h - mean(h)) / (h.std(-1, keepdims=True) + 0.1),
    "floor": lambda h: h * lax.rsqrt(jnp.maximum(mean(h * h), 1.0)),
    "weighted": lambda h: h * lax.rsqrt(mean(GAIN**2 * h * h)),
    "twice_is_no_square": lambda h: h * lax.rsqrt(mean(h * h) + mean(h**2.0) - 2 * mean(h) + 9),
    "two_offsets": lambda h: h * lax.rsqrt(mean((h + GAIN[0] - GAIN[1]) ** 2)),
    "another_power": lambda h: h / mean(h * h),
    "used_twice": lambda h: h / (s := jnp.sqrt(mean(h * h))) + jnp.log(s),
    "varying_gain_inside": lambda h: h * (jnp.cos(h) * lax.rsqrt(mean(h * h))),
}
NORMS = LAYER_NORMS | RMS_NORMS | NEAR_MISSES


def plan_of(fn, x=X):
    return [step for row in flaxlap.explain(fn, x).rows for step in row.plan]


@pytest.mark.parametrize("weighted", [False, True], ids=["identity", "full"])
def test_norms_match_nested_autodiff(weighted):
    names = [*NORMS][:: 1 + 3 * weighted]
    fn = lambda x: {name: NORMS[name](h) for h in [hidden(x)] for name in names}
    assert_matches_oracle(fn, X, weights=indefinite(X) if weighted else None)


@pytest.mark.needs_kernels
@pytest.mark.parametrize("name", NORMS)
def test_norm_gets_its_kernel_and_a_near_miss_does_not(name):
    kernels = " ".join(row.kernel for row in flaxlap.explain(lambda x: NORMS[name](hidden(x)), X).rows)
    assert ("layer_norm" in kernels, "rms_norm" in kernels) == (name in LAYER_NORMS, name in RMS_NORMS)


def test_every_block_of_a_deep_stack_is_attention():
    def fn(x):
        h = hidden(x)
        for _ in range(20):
            h += jax.nn.softmax((h @ GAIN) @ (h @ GAIN.T).T) @ h
            h += jnp.tanh(h @ GAIN)
        return h

    assert sum(step.startswith("attention") for step in plan_of(fn)) == 20


PACKED = {
    "split": lambda a, b: jnp.split(jnp.concatenate([a, b], -1), 2, -1),
    "sliced": lambda a, b: ((both := jnp.concatenate([a, GAIN, b]))[:8], both[16:]),
    "indexed": lambda a, b: ((both := jnp.stack([a, b], 1))[:, 0], both[:, -1]),
    "unstacked": lambda a, b: jnp.unstack(jnp.stack([a, b])),
    "across_calls": lambda a, b: jax.jit(lambda both: (*both,))(jax.jit(jnp.stack)([a, b])),
}


def streams(pack):
    def fn(x):
        a, b = pack(h := hidden(x), jnp.sin(x[0, 0] * GAIN) + h[0])
        return jnp.tanh(a @ GAIN) * b

    return fn


@pytest.mark.parametrize("name", PACKED)
def test_packing_and_unpacking_leaves_no_step(name):
    assert plan_of(streams(PACKED[name])) == plan_of(streams(lambda a, b: (a, b)))


def test_slices_of_packed_streams_match_nested_autodiff():
    def fn(x):
        both = jnp.concatenate([x, jnp.sin(x), np.ones((2, 2)), x * x[::-1]])
        bounds = [(a, b, step) for a in (0, 1, 2, 4) for b in (a, a + 1, 6, 8) for step in (1, 3)]
        return [lax.slice(both, (a, 1), (b, 2), (step, 1)) for a, b, step in bounds], jnp.split(both, [1, 4])

    assert_matches_oracle(fn, X)


def test_a_value_that_reaches_a_product_twice():
    def fn(x):
        h = jnp.concatenate([jnp.sin(x), x * x], -1)
        senders = np.array([[0, 1, 1], [1, 0, 0]])
        edges = jnp.concatenate([jnp.broadcast_to(h[:, None], (2, 3, 4)), h[senders]], -1)
        gram = (tall := curved(x).reshape(4, 1) * GAIN[:4, :1]) @ tall.T
        return jnp.tanh(edges @ GAIN), jnp.einsum("ij,ij->", gram, gram)

    assert_matches_oracle(fn, X)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_newer_call_primitives_get_the_same_plan(flag):
    if flag not in jax.config.values:
        pytest.skip("this JAX has no such flag")

    def plan():
        sine = jax.custom_vjp(jnp.sin)
        sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
        layer = jax.checkpoint(lambda h: jax.nn.softplus(h @ normal(0, 3, 3)))
        fn = lambda x: jnp.linalg.slogdet(sine(layer(x)))[1]
        assert_matches_oracle(fn, normal(1, 3, 3), reverse=True)
        return [(row.plan, row.width) for row in flaxlap.explain(fn, normal(1, 3, 3)).rows]

    expected = plan()
    jax.config.update(flag, True)
    try:
        assert plan() == expected
    finally:
        jax.config.update(flag, False)
