"""Pins what makes the benchmarks fast: Jacobian widths, operation counts and fusions. Nothing is timed."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import flaxlap
from benchmarks import spellings, workloads
from tests.oracle import assert_close, assert_matches_oracle, indefinite, normal


def rows_of(fn, *shape, **options):
    return flaxlap.explain(fn, jax.ShapeDtypeStruct(shape, jnp.float32), **options).rows


def layers_of(model, *shape):
    return {row.path: row for row in rows_of(model, *shape) if row.path}


def operations(fn, *shape, **options):
    return sum(row.operations for row in rows_of(fn, *shape, **options))


def width(fn, *shape):
    return rows_of(fn, *shape)[-1].width


def test_ferminet_keeps_pairs_sparse_and_means_unrepeated():
    n, one = 10, 64
    layers = layers_of(workloads.FermiNet(n, nnx.Rngs(0), one=one, two=4, depth=3, dets=1), n, 3)
    assert layers["double/0"].width == layers["double/1"].width == 6
    repeated = 2 * 3 * n * n * 3 * one * one
    assert layers["single/2"].operations < 0.55 * repeated


def test_wide_input_restarts_at_the_first_layer():
    layers = layers_of(workloads.Pinn(1000, 16, 4, nnx.Rngs(0)), 1000)
    assert [layers[f"layers/{i}"].width for i in range(4)] == [1000, 16, 16, 16]


def test_full_weights_cost_at_most_twice_the_identity():
    model = workloads.Pinn(32, 64, 4, nnx.Rngs(0))
    assert operations(model, 32, weights=np.ones((32, 32))) < 2 * operations(model, 32)


@pytest.mark.needs_kernels
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.mish, jax.nn.relu])
def test_any_activation_joins_the_dense_kernel(activation):
    model = nnx.Sequential(
        lambda x: jnp.sin(x * x[::-1]), nnx.Linear(8, 24, rngs=nnx.Rngs(0)), activation, jnp.sum
    )
    jaxpr = jax.make_jaxpr(flaxlap.forward_laplacian(lambda x: model(jnp.cumsum(x))))(np.ones(8, np.float32))
    writers = [
        eqn
        for eqn in jaxpr.eqns
        if any(var.aval.size >= 8 * 24 and var.aval.ndim == 3 for var in eqn.outvars)
    ]
    assert [eqn.params["site"].op.name for eqn in writers] == ["dense"]


@pytest.mark.needs_kernels
def test_psiformer_uses_every_closed_form():
    rows = rows_of(workloads.Psiformer(4, nnx.Rngs(0), width=16, depth=2, dets=2), 4, 3)
    assert {"attention", "dense", "layer_norm", "slogdet"} <= {
        name for row in rows for name in row.kernel.split(", ")
    }


def test_tree_with_local_weights_grows_as_n_log_n(sparse_stays_sparse):
    model = workloads.SpinTree(nnx.Rngs(0), groups=2, rank=4)

    def cost(n):
        bonds = np.stack([np.arange(3 * n - 3), np.arange(3, 3 * n)], 1)
        weights = sparse.BCOO((jnp.ones(len(bonds)), jnp.asarray(bonds)), shape=(3 * n, 3 * n))
        return sum(row.bytes for row in rows_of(model, n, 3, weights=weights))

    assert cost(128) < 16 * cost(16)


EDGES = np.array([[0, 1], [1, 2], [5, 2], [7, 3]])
WIDTHS = {
    "gather": (lambda r: r[EDGES[:, 0]] * r[EDGES[:, 1]], 2),
    "computed_positions": (lambda r: r[(jnp.arange(30) + 1) % 30] * r, 2),
    "segment_sum": (lambda r: jax.ops.segment_sum(r[EDGES[:, 0]], EDGES[:, 1], 30), 2),
    "softmax_of_rows": (jax.nn.softmax, 3),
    "sorted_rows": (lambda r: jnp.sort(jnp.cumsum(r, 1), 1), 3),
    "fft_of_rows": (jnp.fft.fft, 3),
    "matrices_of_rows": (lambda r: jnp.linalg.eigvalsh(r[:, None] * r[:, :, None]), 3),
    "solves_of_rows": (lambda r: jnp.linalg.inv(r[:, None] * r[:, :, None]), 3),
    "maximum_of_rows": (lambda r: r.max(1), 3),
    "pad": (lambda r: jnp.pad(r, 2, "wrap"), 1),
    "convolution": (lambda r: jax.lax.conv(r.T[None], jnp.ones((4, 3, 3), r.dtype), (1,), "SAME"), 9),
    "pooling": (lambda r: nnx.avg_pool(r, (2,)) + nnx.max_pool(r, (2,)), 2),
    "scan_of_layers": (
        lambda r: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), r, jnp.ones((4, 3, 3), r.dtype))[0],
        3,
    ),
    "odd_tree": (lambda r: flaxlap.nn.merge(jnp.ones((1, 3, 3, 3)), r[0:29:2, None], r[1:30:2, None]), 6),
}


@pytest.mark.parametrize("name", WIDTHS)
def test_sparsity_survives(name):
    fn, expected = WIDTHS[name]
    assert width(lambda r: jnp.copy(fn(r)), 30, 3) == expected


SMALL = {
    "ferminet": lambda rngs: workloads.FermiNet(4, rngs, one=16, two=8, depth=3, dets=2),
    "tree": lambda rngs: workloads.SpinTree(rngs, groups=2, rank=4),
    "einsum_attention": lambda rngs: spellings.WaveFunction(4, 8, [spellings.EinsumBlock(8, 2, rngs)], rngs),
    "message_passing": lambda rngs: spellings.WaveFunction(4, 8, [spellings.MessageBlock(4, 8, rngs)], rngs),
}


@pytest.mark.parametrize("name", SMALL)
def test_whole_models(name):
    x = normal(0, 4, 3)
    assert_matches_oracle(SMALL[name](nnx.Rngs(0)), x, weights=indefinite(x) if name == "tree" else None)


def test_psiformer_kernels_equal_xla():
    model = workloads.Psiformer(4, nnx.Rngs(0), width=16, depth=2, dets=2)
    both = jax.jit(
        lambda x: [jax.vmap(flaxlap.forward_laplacian(model, kernels=k))(x) for k in ("auto", "xla")]
    )
    assert_close(*both(normal(0, 2, 4, 3)))


def test_small_sparse_weights_cost_what_dense_ones_do():
    fn = lambda x: jax.nn.softmax(x @ x.T) @ jnp.sin(x)
    x, matrix = normal(0, 6, 3), normal(1, 18, 18) * (normal(2, 18, 18) > 1)
    plans = [
        [row.plan for row in flaxlap.explain(fn, x, weights=w).rows]
        for w in (matrix, sparse.BCOO.fromdense(matrix))
    ]
    assert plans[0] == plans[1]
    assert_matches_oracle(fn, x, weights=sparse.BCOO.fromdense(matrix), matrix=matrix)


def test_large_grid_traces_in_little_memory():
    grid = lambda axes: jnp.einsum("ir,jr,kr->ijk", *(jnp.tanh(a[:, None] * normal(0, 8)) for a in axes))
    tracemalloc.start()
    try:
        jax.eval_shape(flaxlap.forward_laplacian(grid), np.ones((3, 64)))
        assert tracemalloc.get_traced_memory()[1] < 64**3 * 150
    finally:
        tracemalloc.stop()
