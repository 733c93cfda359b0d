import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import flaxlap
from benchmarks.workloads import Pinn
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
def test_memory_limit_holds(transform):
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


def test_sparse_weights_for_each_sample():
    weights = sparse.BCOO.fromdense(np.arange(1.0, 6)[:, None, None] * np.eye(3), n_batch=1)
    one = lambda w, x: flaxlap.forward_laplacian(lambda y: y @ y, weights=w)(x).laplacian
    assert flaxlap.chunked_vmap(one, chunk_size=2)(weights, np.ones((5, 3))).tolist() == [6, 12, 18, 24, 30]
