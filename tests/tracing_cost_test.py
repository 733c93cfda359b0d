"""What a call costs before it runs. Work is counted, not timed."""

import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flaxlap
from flaxlap import forward_laplacian as lap
from tests.oracle import assert_matches_oracle, normal

A, ORDER = normal(0, 4, 4), np.array([2, 0, 1, 3])


def nested(wrap):
    return lambda x, n: wrap(lambda y: nested(wrap)(jnp.sin(y), n - 1), x) if n else x


def unrolled(layer):
    def fn(x, n):
        h = jnp.tanh(jnp.tile(x, 4) @ normal(1, 16, 4))
        for _ in range(8 * n):
            h = layer(h, x)
        return h

    return fn


def series(x, n):
    """Chebyshev's recurrence, each step of which feeds a chain of its own."""
    old, new, total = x, x * x, 0
    for _ in range(16 * n):
        old, new = new, 2 * x * new - old
        total += (0.5 * new) @ A
    return total


GROWING = {
    "series": series,
    "cond": nested(lambda fn, x: lax.cond(x[0] > 0, jnp.cos, fn, x)),
    "scan": nested(lambda fn, x: lax.scan(lambda h, _: (fn(h), None), x, length=2)[0]),
    "while": nested(lambda fn, x: lax.while_loop(lambda h: h[0] > 2, fn, x)),
    "chain": unrolled(lambda h, x: jnp.sin(h) * h),
    "residual": unrolled(lambda h, x: h + jnp.tanh(h @ A) * x),
}


def calls_to_trace(fn):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    jax.make_jaxpr(lap(fn))(np.ones(4))  # fills JAX's caches
    sys.setprofile(profile)
    try:
        jax.make_jaxpr(lap(fn))(np.ones(4))
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", GROWING)
def test_tracing_is_linear_in_the_size_of_the_program(name):
    assert calls_to_trace(lambda x: GROWING[name](x, 8)) < 2.3 * calls_to_trace(lambda x: GROWING[name](x, 4))


EAGER = {
    "gather": lambda x: x[ORDER] * x[(jnp.arange(4) + 1) % 4],
    "scatter": lambda x: jax.ops.segment_sum(jnp.sin(x), ORDER // 2, 2),
    "loop": lambda x: lax.scan(lambda h, _: (jax.nn.softplus(h @ A)[ORDER], None), x, length=2)[0],
    "branch": lambda x: lax.cond(x[0] > 0, jnp.cos, jnp.sin, x),
}


@pytest.mark.parametrize("name", EAGER)
def test_warm_eager_calls_compile_nothing_and_keep_no_array(name):
    events, call, x = [], lap(EAGER[name]), jnp.asarray(A[0])
    listener = lambda event, *_, **__: events.append(event)
    call(x), gc.collect()
    arrays = len(jax.live_arrays())
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        call(x), call(x), gc.collect()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in events if "backend_compile" in event]
    assert len(jax.live_arrays()) <= arrays


def test_known_positions_stay_known_inside_a_loop():
    def fn(x):
        order = (jnp.arange(30) + 1) % 30
        return lax.scan(lambda _, w: (None, jnp.sin(w * x[order] * x)), None, np.arange(2.0))[1]

    assert max(row.width for row in flaxlap.explain(fn, np.ones(30)).rows) == 2
    assert_matches_oracle(fn, normal(0, 30))


def test_positions_are_the_same_for_the_value_and_its_derivatives():
    """Fused, XLA multiplies by 1 / 41 and may round the other way."""
    jet = jax.jit(lap(lambda x: jnp.exp(x)[jnp.floor(jnp.arange(83.0) / 41).astype(int)]))(A[0, :3])
    np.testing.assert_allclose(jet.jacobian.sum(1), jet.value, rtol=1e-12)


def test_long_chains_need_no_recursion():
    def fn(x):
        order, whole = jnp.arange(4), x
        for _ in range(400):
            order, whole = order + 1, jnp.concatenate([whole, x[:1]])
        return x[order % 4] * whole[:4] * (whole @ np.ones((404, 4)))

    assert jax.eval_shape(lap(fn), A[0]).laplacian.shape == (4,)
