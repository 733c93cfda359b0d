import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import flaxlap
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, nested_autodiff, normal

X = normal(0, 4, 3)
A = normal(1, 3, 3)


def shifting_scan(x):
    """The carry's support grows for many steps, and one carry reaches the result only through another."""

    def step(carry, _):
        a, b, count = carry
        return (jnp.sin(a * jnp.roll(a, 1)) + b, jnp.cos(b), count + 1), a[0]

    (a, _, _), ys = lax.scan(step, (x.ravel(), x.ravel()[::-1], 0), length=6)
    return a, ys


def nested_scan(x):
    inner = lambda h, entry: (jnp.tanh(h * entry + 1), h)
    return lax.scan(lambda h, row: lax.scan(inner, h, row, unroll=2), 0.5, x)


def newton(a):
    unfinished = lambda y: jnp.abs(y * y - a) > 1e-3
    return lax.while_loop(unfinished, lambda y: (y + a / y) / 2, a + 1)


def local_reference(x):
    total = jax.new_ref(jnp.ones(3))
    for row in x:
        total[...] = total[...] * jnp.sin(row)
    return total[...]


def printing(x):
    jax.debug.callback(lambda _: None, x)
    return lax.scan(lambda c, row: (jax.debug.callback(lambda _: None, row), (c * row, None))[1], x[0], x)[0]


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


# The rule mixes rows although the function does not.
straight_through.defjvp(lambda x, t: (straight_through(*x), t[0] * jnp.sin(x[0].sum(0)[None])))


@jax.custom_jvp
def pair(a, b):
    return a * b, (a > b).sum()


pair.defjvp(lambda x, t: (pair(*x), (3 * x[0] * t[1] + x[1] * t[0], np.zeros((), jax.dtypes.float0))))


def pallas_sine(x):
    def kernel(x_ref, y_ref):
        y_ref[...] = jnp.sin(x_ref[...]) * x_ref[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


CASES = {
    "scan_with_growing_support": shifting_scan,
    "scan_of_layers": lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum(1)), x, normal(2, 5, 3, 3)),
    "scan_in_scan": nested_scan,
    "scan_of_nothing": lambda x: lax.scan(lambda h, row: (h * row, h), x[0], x[:0]),
    "map": lambda x: lax.map(lambda row: jnp.outer(row, jnp.sin(row)), x),
    "associative_scan": lambda x: lax.associative_scan(jnp.multiply, x),
    "while": lambda x: newton(jnp.sum(x * x)),
    "while_for_each_row": lambda x: jax.vmap(newton)(jnp.exp(3 * x[:, 0]) * x[:, 1] ** 2),
    "fori_with_traced_bound": lambda x: lax.fori_loop(
        0, jnp.argmax(x[0]) + 2, lambda i, h: jnp.sin(h @ A) + x[i], x
    ),
    "switch": lambda x: [
        lax.switch(jnp.argmax(x[0]) * 0 + i, [jnp.sin, lambda y: y * y[::-1], jnp.zeros_like], x)
        for i in range(3)
    ],
    "cond_for_each_row": lambda x: jax.vmap(lambda r: lax.cond(r[0] > 0, jnp.cumprod, jnp.exp, r))(x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
    "remat": lambda x: jax.checkpoint(lambda h, g: (jnp.tanh(h @ A) * g, 1.0))(x, x[0])[0],
    "jit_with_unused_results": lambda x: jax.jit(lambda h: (h * h, jnp.cumprod(h), h))(x)[::2],
    "jit_with_constants": jax.jit(lambda x: jnp.sin(x @ A)),
    "debug_callback": printing,
    "custom_jvp_is_honoured": lambda x: jnp.sin(straight_through(x) * x),
    "custom_jvp_of_two": lambda x: pair(x, x[::-1])[0] + pair(x, jnp.ones_like(x))[0],
}


@pytest.mark.parametrize("weighted", [False, True], ids=["identity", "full"])
@pytest.mark.parametrize("name", CASES)
def test_control_flow(name, weighted):
    assert_matches_oracle(lambda x: CASES[name](curved(x)), X, weights=indefinite(X) if weighted else None)


def test_custom_vjp_is_honoured():
    @jax.custom_vjp
    def scaled(w, x):
        return jnp.sin(x @ w)

    scaled.defvjp(
        lambda w, x: (jnp.sin(x @ w), (w, x)),
        lambda saved, g: (None, 2 * (g * jnp.cos(saved[1] @ saved[0])) @ saved[0].T),
    )
    assert_matches_oracle(lambda x: scaled(A, curved(x)), X, weights=indefinite(X), reverse=True)


def twice_reversed(fn, x):
    return flaxlap.Jet(fn(x), jax.grad(fn)(x), jnp.trace(jax.jacrev(jax.grad(fn))(x)))


def test_custom_vjp_that_calls_itself():
    @jax.custom_vjp
    def root(a):  # of y + y**3 = a
        return lax.while_loop(
            lambda y: abs(y + y**3 - a) > 1e-14, lambda y: y - (y + y**3 - a) / (1 + 3 * y * y), a
        )

    root.defvjp(lambda a: (root(a),) * 2, lambda y, g: (g / (1 + 3 * y * y),))
    fn = lambda x: root(jnp.sin(x).prod()) * x[0]
    assert_close(*jax.jit(lambda x: (flaxlap.forward_laplacian(fn)(x), twice_reversed(fn, x)))(X[0]))


def test_backward_pass_that_is_not_linear_is_refused():
    clipped = jax.custom_vjp(jnp.sin)
    clipped.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (jnp.clip(g * slope, -1, 1),))
    with pytest.raises(flaxlap.Error, match="custom_vjp_call"):
        flaxlap.forward_laplacian(clipped)(X)


def test_scan_is_not_unrolled():
    def equations(length):
        fn = lambda x: lax.scan(lambda h, _: (jnp.tanh(h @ A), None), x, length=length)[0]
        return str(jax.make_jaxpr(flaxlap.forward_laplacian(fn))(X)).count("\n")

    assert equations(50) == equations(5)


def test_local_reference():
    expected = nested_autodiff(lambda x: jnp.sin(x).prod(0), X)
    assert_close(flaxlap.forward_laplacian(local_reference)(X), expected)


def test_reading_back_outside_state_is_refused():
    store = jax.new_ref(jnp.zeros((4, 3)))

    def fn(x):
        store[...] = x * x
        return store[...].sum()

    with pytest.raises(flaxlap.Error, match="read back"):
        flaxlap.forward_laplacian(fn)(X)


def test_pallas_kernel_with_a_derivative():
    sine = jax.custom_jvp(pallas_sine)
    sine.defjvp(lambda x, t: (sine(*x), (jnp.sin(x[0]) + x[0] * jnp.cos(x[0])) * t[0]))
    assert_matches_oracle(lambda x: sine(curved(x)), X)


def test_bare_pallas_kernel_is_right_or_refused():
    expected = flaxlap.forward_laplacian(lambda x: jnp.sin(x) * x)(X).laplacian
    try:
        np.testing.assert_allclose(flaxlap.forward_laplacian(pallas_sine)(X).laplacian, expected)
    except flaxlap.Error as error:
        assert "custom_laplacian" in str(error)


def test_pallas_kernel_with_a_rule():
    sine = flaxlap.custom_laplacian(pallas_sine)

    @sine.defrule
    def _(x):
        v = x.value
        return flaxlap.jets.elementwise(
            x, sine(v), jnp.sin(v) + v * jnp.cos(v), 2 * jnp.cos(v) - v * jnp.sin(v)
        )

    flaxlap.check_rule(sine, X, reference=lambda x: jnp.sin(x) * x)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_map_over_particles_is_as_wide_as_one_step(weighted):
    x = normal(0, 6, 2)
    one = lambda row: jnp.cumsum(jnp.sin(row)) * row.sum()
    alike = lambda x: lax.map(one, x[::-1], batch_size=2)
    pairs = lambda x: lax.map(lambda rows: one(rows[0] * rows[1]), (x, jnp.roll(x, 1, 0)))
    unlike = lambda x: lax.map(lambda rows: one(rows[0] * rows[1]), (x, x[np.array([0, 0, 1, 3, 2, 5])]))
    weights = normal(1, 6, 2) if weighted else None
    matrix = np.diag(weights.ravel()) if weighted else None
    assert_matches_oracle(lambda x: (alike(x), pairs(x), unlike(x)), x, weights=weights, matrix=matrix)
    widths = [
        flaxlap.explain(lambda x, f=f: jnp.exp(f(x)), x, weights=weights).rows[-1].width
        for f in (alike, pairs)
    ]
    assert widths == [2, 4]
