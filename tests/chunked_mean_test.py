import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from tests.oracle import assert_close, normal

W, X = normal(0, 3, 3), normal(1, 7, 3)
ragged = functools.partial(flaxlap.chunked_mean, chunk_size=3)


def plain_mean(fn, in_axes=0):
    return lambda *args, **kwargs: jax.tree.map(lambda y: y.mean(0), jax.vmap(fn, in_axes)(*args, **kwargs))


def assert_same(build, *args, rtol=1e-12):
    """`build` makes a function out of a way to take means."""
    assert_close(*jax.jit(lambda *args: [build(mean)(*args) for mean in (ragged, plain_mean)])(*args), rtol)


@pytest.mark.parametrize(("batch", "chunk"), [(1, 4), (7, 3), (8, 4), (5, 1), (6, None)])
def test_equals_the_mean_of_vmap(batch, chunk):
    def fn(p, shared, *, shift):
        y = jnp.sin(p["a"] @ shared) * p["b"] + shift
        return {"y": y, "z": jnp.exp(1j * y[0]), "same": jnp.cos(shared), "n": 3, "positive": y > 0}

    args = {"a": normal(0, 3, batch), "b": normal(1, batch)}, normal(2, 3, 2)
    axes, shift = ({"a": -1, "b": 0}, None), normal(3, batch)
    found = flaxlap.chunked_mean(fn, axes, chunk_size=chunk)(*args, shift=shift)
    assert_close(found, plain_mean(fn, axes)(*args, shift=shift), 1e-7)  # a mean of bools is in float32


def terms(mean):
    def of_sample(w, x, scale):
        h = jnp.tanh(x @ (w / jnp.linalg.norm(w)))
        return scale * h @ h, jnp.sin(h).sum(), h, jnp.exp(1j * h[0]), jnp.argmax(h)

    return lambda w, x, scale: mean(lambda w, x: of_sample(w, x, scale), (None, 0))(w, x)


def loss(mean):
    return lambda *args: jnp.sin(terms(mean)(*args)[0])


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda m: jax.value_and_grad(loss(m), ALL),
    "grad_of_jit": lambda m: jax.grad(jax.jit(loss(m)), ALL),
    "grad_of_checkpoint": lambda m: jax.grad(jax.checkpoint(loss(m)), ALL),
    "second_scalar": lambda m: jax.grad(lambda *args: terms(m)(*args)[1], ALL),
    "two_scalars": lambda m: jax.grad(lambda *args: (y := terms(m)(*args))[0] * y[1], ALL),
    "vector_and_complex": lambda m: jax.grad(lambda *args: (y := terms(m)(*args))[2][1] * y[3].imag, ALL),
    "jvp": lambda m: lambda *args: jax.jvp(terms(m), args, args),
    "jacfwd": lambda m: jax.jacfwd(loss(m), ALL),
    "hessian": lambda m: jax.hessian(loss(m), (0, 2)),
    "reverse_twice": lambda m: jax.jacrev(jax.grad(loss(m), 1), 0),
    "forward_twice": lambda m: jax.jacfwd(jax.jacfwd(loss(m), 2), 2),
    "reverse_of_forward": lambda m: jax.grad(jax.jacfwd(loss(m), 2), 0),
    "grad_of_vmap": lambda m: jax.grad(
        lambda w, x, s: jax.vmap(loss(m), (None, None, 0))(w, x, s * w[0]).sum()
    ),
    "vmap_of_grad": lambda m: lambda w, x, s: jax.vmap(jax.grad(loss(m)), (None, None, 0))(w, x, w[0]),
    "grad_of_scan": lambda m: jax.grad(
        lambda w, x, s: jax.lax.fori_loop(0, 2, lambda _, s: loss(m)(w, x, s), s)
    ),
    "nested": lambda m: jax.grad(lambda w, x, s: m(lambda row: loss(m)(w, x * row, s))(x)),
    "laplacian": lambda m: flaxlap.forward_laplacian(loss(m), 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(name):
    assert_same(TRANSFORMS[name], W, X, 0.7)


@pytest.mark.parametrize("name", ["grad", "two_scalars", "jvp", "hessian"])
def test_eager_derivatives(name):
    assert_close(TRANSFORMS[name](ragged)(W, X, 0.7), jax.jit(TRANSFORMS[name](plain_mean))(W, X, 0.7))


def test_training_a_model_through_its_laplacian():
    options = dict(param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    model = nnx.Sequential(
        nnx.Linear(3, 8, **options), jnp.tanh, nnx.Linear(8, 8, **options), jnp.sin, jnp.sum
    )
    residual = lambda model, x: flaxlap.forward_laplacian(model)(x).laplacian ** 2
    assert_same(lambda mean: nnx.value_and_grad(mean(residual, (None, 0))), model, X)


def test_complex_parameters():
    assert_same(lambda mean: jax.grad(mean(lambda w, x: abs(x @ w).sum(), (None, 0))), W + 1j * W.T, X)


def count_in_gradient(mean, operation, extras):
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return h @ h, [jnp.sqrt(h @ w).sum() for _ in range(extras)]

    gradient = jax.jit(jax.value_and_grad(mean(loss, (None, 0)), has_aux=True))
    return gradient.lower(W, X).as_text().count(f"stablehlo.{operation}")


@pytest.mark.parametrize("extras", [0, 1])
def test_a_scalar_loss_recomputes_nothing(extras):
    assert count_in_gradient(ragged, "tanh", extras) == count_in_gradient(ragged, "while", extras) == 1
    assert count_in_gradient(ragged, "dot_general", extras) == count_in_gradient(
        plain_mean, "dot_general", extras
    )


@pytest.mark.parametrize("samples", [6, 7])
def test_each_sample_runs_once(samples):
    seen = []

    def loss(w, x):
        jax.debug.callback(seen.append, x[0])
        return jnp.sin(x @ w).sum()

    jax.block_until_ready(jax.grad(ragged(loss, (None, 0)))(W, X[:samples]))
    jax.effects_barrier()
    assert sorted(map(float, seen)) == sorted(X[:samples, 0])


def with_backward_pass(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, cotangent: (change(cotangent, x),))
    return identity


def mean_of_chunked_vmap(fn, in_axes):
    return lambda *args: flaxlap.chunked_vmap(fn, in_axes, chunk_size=3)(*args).mean(0)


CLIPPED = with_backward_pass(lambda g, x: jnp.clip(g, -0.5, 0.5))
NOT_LINEAR = {
    "clipped": lambda w, x: CLIPPED(x @ w),
    "shifted": lambda w, x: with_backward_pass(lambda g, x: g + x)(x @ w),
    "normalised": lambda w, x: jax.jit(with_backward_pass(lambda g, x: g / jnp.linalg.norm(g)))(x @ w),
    "weights_clipped": lambda w, x: CLIPPED(x @ CLIPPED(w)),
}


def scaled_gradient(layer):
    return lambda mean: jax.grad(
        lambda w, x: 10 * mean(lambda w, x: jnp.sin(layer(w, x)).sum(), (None, 0))(w, x), (0, 1)
    )


@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_backward_pass_that_is_not_linear(name):
    gradients = lambda *args: [
        scaled_gradient(NOT_LINEAR[name])(mean)(*args) for mean in (ragged, mean_of_chunked_vmap, plain_mean)
    ]
    *found, expected = jax.jit(gradients)(W, X)
    assert_close(found, [expected, expected], 1e-12)


def test_shared_value_that_is_clipped_inside_a_call():
    with pytest.warns(flaxlap.EfficiencyWarning, match="whole batch at once"):
        assert_same(scaled_gradient(jax.jit(lambda w, x: x @ CLIPPED(w))), W, X)


def test_linear_backward_pass_recomputes_nothing():
    masked = with_backward_pass(lambda g, x: jnp.where(x > 0, g * jnp.cos(x), 0) / 2)
    build = scaled_gradient(lambda w, x: masked(jnp.tanh(x @ w)))
    assert jax.jit(build(ragged)).lower(W, X).as_text().count("stablehlo.while") == 1
    assert_same(build, W, X)


def test_scaled_loss_keeps_a_float16_gradient_from_underflowing():
    loss = lambda w, x: (w * x * 2.0**-12 * 2.0**-12).astype(jnp.float32)
    build = lambda mean: jax.grad(lambda w, x: 2.0**15 * mean(loss, (None, 0))(w, x))
    assert build(ragged)(jnp.float16(1), jnp.ones(8, jnp.float16)) == 2.0**-9


def test_effect_that_reads_no_sample_happens_once():
    seen = []

    def loss(w, x):
        jax.debug.callback(seen.append, w[0, 0])
        return x @ w

    jax.block_until_ready(ragged(loss, (None, 0))(W, X))
    jax.effects_barrier()
    assert len(seen) == 1


def test_nans_of_other_results_and_of_reverse_mode_stay_out():
    with_extra = lambda w, x: (jnp.log(w * x), jnp.sqrt(w * x - w * x))
    positive = jnp.arange(1.0, 8)
    assert_same(lambda mean: jax.grad(mean(with_extra, (None, 0)), has_aux=True), 2.0, positive)
    guarded = lambda w, x: jnp.where(x > 0, jnp.sqrt(w * x), 0)
    assert_same(lambda mean: jax.jacfwd(mean(guarded, (None, 0))), 2.0, positive - 3.5)


def test_a_repeated_infinity_stays_infinite():
    loss = ragged(lambda w, x: w / x, (None, 0))
    assert jax.jit(jax.value_and_grad(loss))(1.0, jnp.arange(7.0) - 5) == (np.inf, np.inf)


def test_functions_with_only_one_mode():
    def halved(w, x):
        return jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, w * x * x)

    assert_same(lambda mean: jax.jacfwd(mean(halved, (None, 0))), 5.0, X[:, 0])
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    assert_same(lambda mean: jax.grad(mean(lambda w, x: clipped(w * x) ** 2, (None, 0))), 0.5, X[:, 0])


def test_a_named_axis_and_a_reference():
    summed = lambda mean: lambda w: mean(lambda x: jnp.sin(jax.lax.psum(w * x, "i")))(X[:, 0])
    assert_same(lambda mean: jax.grad(lambda w: jax.vmap(summed(mean), axis_name="i")(w).sum()), W[0])
    reference = jax.new_ref(jnp.asarray(W))
    assert_close(ragged(lambda x: x @ reference[...])(X), X.mean(0) @ W)


def test_half_precision_is_summed_in_32_bits():
    loss = flaxlap.chunked_mean(lambda w, x: w * x, (None, 0), chunk_size=1)
    found = jax.jit(jax.value_and_grad(loss))(jnp.bfloat16(3), jnp.ones(1024, jnp.bfloat16))
    assert found == (3, 1) and {y.dtype for y in found} == {jnp.dtype(jnp.bfloat16)}


def test_memory_is_bounded():
    w, x = normal(0, 3, 64), normal(1, 2000, 3)

    def temporary(**options):
        loss = flaxlap.chunked_mean(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w.T).sum(), (None, 0), **options)
        return jax.jit(jax.grad(loss)).lower(w, x).compile().memory_analysis().temp_size_in_bytes

    whole = temporary(chunk_size=2000)
    assert temporary(chunk_size=50) < whole / 20
    assert temporary(memory_limit=whole // 10) <= whole // 10


def test_default_chunk_bounds_what_a_gradient_keeps():
    loss = flaxlap.chunked_mean(lambda w, x: jnp.sin(jnp.tanh(w * x)).sum(), (None, 0))
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in [(1024,), (8191, 1024)]]
    assert jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**24


def test_a_result_with_no_mean():
    with pytest.raises(flaxlap.Error, match="has no mean"):
        ragged(jax.random.key)(jnp.arange(7))
