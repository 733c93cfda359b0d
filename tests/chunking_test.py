import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import flaxlap
from benchmarks.workloads import Pinn
from flaxlap._src import tuning
from tests.oracle import assert_close, normal


@pytest.mark.parametrize(("batch", "chunk"), [(0, 2), (1, 4), (7, 3), (8, 4), (5, 1), (6, None)])
def test_equals_vmap(batch, chunk):
    def fn(p, shared, *, shift):
        return {"y": jnp.sin(p["a"] @ shared) * p["b"] + shift, "same": jnp.cos(shared), "n": 3}

    args = {"a": normal(0, 3, batch), "b": normal(1, batch)}, normal(2, 3, 2)
    axes = ({"a": -1, "b": 0}, None)
    found = flaxlap.chunked_vmap(fn, axes, chunk_size=chunk)(*args, shift=normal(3, batch))
    assert_close(found, jax.vmap(fn, axes)(*args, shift=normal(3, batch)))


def test_padding_gives_no_nan_gradient():
    loss = lambda mapping: jax.grad(lambda w: mapping(lambda x: jnp.log(w * x))(jnp.arange(1.0, 6)).sum())(
        2.0
    )
    assert loss(lambda fn: flaxlap.chunked_vmap(fn, chunk_size=3)) == pytest.approx(loss(jax.vmap))


MODEL = Pinn(6, 32, 3, nnx.Rngs(0))
POINTS = normal(0, 500, 6)


def residual(**options):
    def fn(model, x):
        one = lambda m, point: flaxlap.forward_laplacian(m)(point).laplacian
        return jnp.mean(flaxlap.chunked_vmap(one, (None, 0), **options)(model, x) ** 2)

    return fn


def compiled(fn):
    program = jax.jit(fn).lower(MODEL, POINTS).compile()
    return jax.tree.leaves(program(MODEL, POINTS)), program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["forward", "grad"])
def test_memory_limit_holds(transform, monkeypatch):
    if transform is not jax.grad:  # as one kernel, the forward pass has no intermediates to limit
        monkeypatch.setattr(tuning, "MAX_NETWORK_ROWS", 0)
    expected, unlimited = compiled(transform(residual(chunk_size=500)))
    found, limited = compiled(transform(residual(memory_limit=unlimited // 8)))
    assert limited <= unlimited // 8
    assert_close(found, expected, 1e-5)  # the parameters are float32


def test_chunk_size_bounds_the_gradients_memory():
    assert (
        compiled(jax.grad(residual(chunk_size=10)))[1] < compiled(jax.grad(residual(chunk_size=500)))[1] / 10
    )


def test_too_small_a_limit_says_what_a_sample_needs():
    with pytest.raises(flaxlap.Error, match=r"single sample needs [\d,]+ bytes"):
        residual(memory_limit=100)(MODEL, POINTS)


def test_default_chunk_follows_the_size_of_a_sample():
    def loops(size):
        text = (
            jax.jit(flaxlap.chunked_vmap(lambda x: jnp.outer(x, x).sum()))
            .lower(np.ones((64, size)))
            .as_text()
        )
        return "stablehlo.while" in text

    assert loops(512) and not loops(4)


def trace_of(weights):
    return flaxlap.forward_laplacian(lambda y: y @ jnp.roll(y, 1) + y @ y, weights=weights)(
        jnp.ones(3)
    ).laplacian


DENSE = normal(0, 5, 3, 3)
PATTERN = jnp.array([[[0, -1], [1, 1], [3, 0]]])
BATCHED = {
    "bcoo": lambda: (sparse.BCOO.fromdense(DENSE, n_batch=1), 0),
    "bcsr": lambda: (sparse.BCSR.fromdense(DENSE, n_batch=1), 0),
    "one_pattern": lambda: (sparse.BCOO((jnp.asarray(DENSE[:, 0]), PATTERN), shape=(5, 3, 3)), 0),
    "second_axis": lambda: (sparse.BCOO.fromdense(DENSE.swapaxes(0, 1), n_batch=2), 1),
}


@pytest.mark.parametrize("name", BATCHED)
def test_sparse_weights_for_each_sample(name):
    weights, axis = BATCHED[name]()
    expected = np.einsum("nab,ab", np.moveaxis(weights.todense(), axis, 0), 1 + np.eye(3))
    assert_close(flaxlap.chunked_vmap(trace_of, axis, chunk_size=2)(weights), expected)
    if name in ("bcoo", "bcsr"):  # all that `jax.vmap` takes
        assert_close(jax.jit(jax.vmap(trace_of))(weights), expected)


def test_sparse_results_and_axes_that_cannot_be_mapped():
    matrices = flaxlap.chunked_vmap(lambda x: sparse.BCOO.fromdense(x, nse=9), chunk_size=2)(DENSE)
    assert_close(matrices.todense(), DENSE)
    with pytest.raises(flaxlap.Error, match="0 batch axes"):
        flaxlap.chunked_vmap(trace_of)(sparse.BCOO.fromdense(DENSE))


MAPPINGS = {"vmap": flaxlap.chunked_vmap, "mean": flaxlap.chunked_mean}


@pytest.mark.parametrize("chunk", [3, None])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_export_with_a_symbolic_batch(mapping, chunk):
    one = lambda w, x: flaxlap.forward_laplacian(lambda x: jnp.log(x @ w @ x), kernels="xla")(x).laplacian
    mapped = MAPPINGS[mapping](one, (None, 0), chunk_size=chunk)
    fn = jax.value_and_grad(lambda w, x: mapped(w, x).mean())
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), jnp.float64)
    exported = jax.export.export(jax.jit(fn))(w := np.diag([1.0, 2.0]), batch)
    expected = jax.jit(jax.value_and_grad(lambda w, x: jax.vmap(one, (None, 0))(w, x).mean()))
    for x in (normal(0, 1, 2), normal(0, 7, 2)):
        assert_close(exported.call(w, x), expected(w, x))


@pytest.mark.parametrize(("shape", "options"), [("n, 2", {"memory_limit": 10**6}), ("4, d", {})])
def test_export_says_what_it_cannot_size(shape, options):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float64)
    with pytest.raises(flaxlap.Error, match=r"symbolic size.*Give `chunk_size`"):
        jax.export.export(jax.jit(flaxlap.chunked_vmap(jnp.sin, **options)))(batch)


@pytest.fixture
def compilations():
    events = []
    listen = lambda event, *_, **__: events.extend([event] * ("backend_compile" in event))
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("options", [{"chunk_size": 2}, {"memory_limit": 10**6}], ids=["size", "limit"])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_warm_eager_calls_compile_nothing(mapping, options, compilations):
    def results(seed):
        w, x, t = jnp.asarray(normal(seed, 3)), normal(seed + 1, 5, 3), seed + 0.5
        one = lambda w, x: flaxlap.forward_laplacian(lambda x: jnp.sin(t * x @ w))(x).laplacian
        loss = lambda w: MAPPINGS[mapping](functools.partial(one, w), **options)(x).mean()
        value, gradient = loss(w), jax.grad(loss)(w)
        w = np.asarray(w)
        sines, cosines = np.sin(t * x @ w), np.cos(t * x @ w)
        assert_close(value, -(t**2) * (w @ w) * sines.mean())
        assert_close(gradient, -(t**2) * (2 * w * sines.mean() + t * (w @ w) * cosines @ x / 5))

    results(0)
    assert compilations
    compilations.clear()
    results(1)
    assert not compilations


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_warm_eager_calls_of_a_model_do_not_grow(mapping, compilations):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(6, 8, rngs=rngs), jax.nn.relu, nnx.Linear(8, 8, rngs=rngs))
    model = flaxlap.intercept(model)
    one = lambda x: jax.nn.softplus(model(x)) * flaxlap.forward_laplacian(model)(x).value
    mapped, x = MAPPINGS[mapping](one, chunk_size=2), POINTS[:4]

    def equations_alive():
        mapped(x), jax.jvp(mapped, (x,), (x,))
        gc.collect()
        return sum(type(x).__name__ == "JaxprEqn" for x in gc.get_objects())

    equations_alive()
    compilations.clear()
    assert equations_alive() >= equations_alive()
    assert not compilations


def test_eager_calls_tell_apart_programs_that_look_alike():
    x, mapped = jnp.arange(4.0), functools.partial(flaxlap.chunked_vmap, chunk_size=2)
    for scale in (1.0, 2.0):
        for table in (np.full(1000, scale), jnp.full(1000, scale)):
            assert mapped(jax.jit(lambda x, table=table: (x * table)[7]))(x)[1] == scale
        on_host = lambda x, scale=scale: jax.pure_callback(
            lambda x: x * scale, x, x, vmap_method="expand_dims"
        )
        assert mapped(on_host)(x)[1] == scale
    assert [mapped(lambda *xs, i=i: xs[i])(x, -x)[1] for i in range(2)] == [1, -1]
    slopes = [jax.grad(lambda x, f=f: mapped(f)(x).sum())(x)[1] for f in (lambda x: x, jax.lax.stop_gradient)]
    assert slopes == [1, 0]


def test_eager_calls_keep_none_of_the_callers_arrays():
    w, x = jnp.ones((3, 3)) + 1, jnp.ones((5, 3)) + 1
    alive = [weakref.ref(w), weakref.ref(x)]
    flaxlap.chunked_vmap(lambda w, x: jnp.arctan(x @ w), (None, 0), chunk_size=2)(w, x).block_until_ready()
    del w, x
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
