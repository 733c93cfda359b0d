import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.experimental import sparse

import flaxlap
from tests.oracle import assert_close, assert_matches_oracle, indefinite, nested_autodiff, normal

X = normal(0, 4, 3)
FULL = indefinite(X)
THIN = FULL * (normal(1, 12, 12) > 0.6)
FACTOR, BLOCKS = normal(2, 12, 2), normal(6, 4, 3, 3)
pytestmark = pytest.mark.usefixtures("sparse_stays_sparse")


def model(r):
    """One-particle, pair, block and dense Jacobians, and a determinant."""
    h = jnp.tanh(jnp.tanh(r @ normal(3, 3, 8)) @ normal(4, 8, 8))
    pairs = jnp.sin(h @ h.T / 8)
    halves = jnp.exp(0.1 * h[0::2] * h[1::2])
    dense = jnp.tanh((pairs @ h) @ normal(5, 8, 8) / 8)
    return pairs, halves, dense.sum(0), jnp.linalg.slogdet(h[:, :4] + 2 * np.eye(4))[1]


def with_duplicates_and_padding():
    indices = np.array([[0, 5], [0, 5], [7, 7], [11, 2], [12, 12]])
    return sparse.BCOO((jnp.array([1.0, 2, -3, 4, 5]), jnp.asarray(indices)), shape=(12, 12))


FORMS = {
    "scalar": lambda: (-2.5, -2.5 * np.eye(12)),
    "per_particle": lambda: (X[:, :1], np.diag(np.repeat(X[:, 0], 3))),
    "per_coordinate": lambda: (X, np.diag(X.ravel())),
    "matrix": lambda: (FULL, FULL),
    "tensor": lambda: (FULL.reshape(4, 3, 4, 3), FULL),
    "singular": lambda: (np.ones((12, 12), int), np.ones((12, 12))),
    "low_rank": lambda: (flaxlap.LowRank(FACTOR), FACTOR @ FACTOR.T),
    "high_rank": lambda: (flaxlap.LowRank(FULL), FULL @ FULL.T),
    "blocks": lambda: (flaxlap.BlockDiagonal(BLOCKS), scipy.linalg.block_diag(*BLOCKS)),
    "blocks_across_rows": lambda: (
        flaxlap.BlockDiagonal(b := normal(6, 3, 4, 4)),
        scipy.linalg.block_diag(*b),
    ),
    "bcoo": lambda: (sparse.BCOO.fromdense(THIN), THIN),
    "bcoo_by_rows": lambda: (sparse.BCOO.fromdense(THIN, n_batch=1), THIN),
    "bcsr": lambda: (sparse.BCSR.fromdense(THIN), THIN),
    "bcoo_untidy": lambda: (w := with_duplicates_and_padding(), np.asarray(w.todense())),
    "bcoo_empty": lambda: (sparse.BCOO.fromdense(np.zeros((12, 12))), np.zeros((12, 12))),
}


@pytest.fixture(scope="module")
def hessians():
    return jax.jit(jax.jacfwd(jax.jacfwd(lambda v: model(v.reshape(4, 3)))))(X.ravel())


def traces(hessians, matrix):
    return jax.tree.map(lambda h: np.einsum("...ab,ab", np.asarray(h), matrix), hessians)


@pytest.mark.parametrize("form", FORMS)
def test_traced_weights(form, hessians):
    weights, matrix = FORMS[form]()
    jet = jax.jit(lambda x, w: flaxlap.forward_laplacian(model, weights=w)(x))(X, weights)
    assert_close(jet.laplacian, traces(hessians, matrix))


@pytest.mark.parametrize("form", ["per_coordinate", "matrix", "low_rank", "blocks", "bcoo"])
def test_weights_for_each_sample(form, hessians):
    weights, matrix = FORMS[form]()
    doubled = jax.tree.map(
        lambda a: jnp.stack([a, 2 * a if a.dtype.kind == "f" else a]), jax.tree.leaves(weights)
    )

    def one(leaves):
        return flaxlap.forward_laplacian(model, weights=jax.tree.structure(weights).unflatten(leaves))(
            X
        ).laplacian

    both = jax.jit(jax.vmap(one))(doubled)
    assert_close(
        jax.tree.map(lambda y: y[1], both), traces(hessians, (4 if form == "low_rank" else 2) * matrix)
    )


def test_pytree_of_weights():
    x = {"r": X[:2], "t": 0.3}
    fn = lambda p: jnp.sin(p["r"] * p["t"]).prod()
    weights = {"r": np.array([[2.0], [-1.0]]), "t": 0.0}
    assert_matches_oracle(fn, x, weights=weights, matrix=np.diag([2.0, 2, 2, -1, -1, -1, 0]))
    assert_matches_oracle(fn, x, weights=indefinite(x))


def test_sparse_weights_stay_sparse():
    size = 3000
    ring = np.stack([np.arange(size), (np.arange(size) + 1) % size], 1)
    weights = sparse.BCOO((jnp.ones(size), jnp.asarray(ring)), shape=(size, size))
    jet_of = jax.jit(
        flaxlap.forward_laplacian(lambda x: jnp.sum(x) ** 2 + x @ jnp.roll(x, 1), weights=weights)
    )
    assert f"{size}x{size}" not in jet_of.lower(jnp.ones(size)).as_text()
    assert jet_of(jnp.ones(size)).laplacian == 3 * size


WIDE = normal(6, 40)


def wide_network(params, x):
    for kernel in params:
        x = jnp.tanh(x @ kernel)
    return x


@pytest.mark.parametrize("rank_lost", [False, True])
def test_gradients_through_a_bottleneck(rank_lost):
    params = [normal(7, 40, 8) / 6 * (np.arange(8) < 3 if rank_lost else 1), normal(8, 8, 8), normal(9, 8, 2)]
    assert [row.width for row in flaxlap.explain(wide_network, params, WIDE, argnums=1).rows][-1] == 8

    def loss(transform, params, x, w):
        jet = transform(lambda y: wide_network(params, y), x, w)
        return jnp.sum(jet.laplacian**2) + jnp.sum(jet.jacobian**2), jet

    ours = lambda fn, x, w: flaxlap.forward_laplacian(fn, weights=w)(x)
    found, expected = (
        jax.jit(jax.grad(loss, (1, 2, 3), has_aux=True), static_argnums=0)(
            transform, params, WIDE, indefinite(WIDE)
        )
        for transform in (ours, nested_autodiff)
    )
    assert_close(found, expected)


def test_no_restart_before_a_collective():
    kernels = normal(1, 2, 40, 4), normal(2, 2, 4, 4), normal(3, 2, 4, 2)

    def shard(params, x):
        return jnp.sin(jax.lax.psum(wide_network(params, x / 6), "shard"))

    found = jax.jit(jax.vmap(lambda p: flaxlap.forward_laplacian(shard, 1)(p, WIDE), axis_name="shard"))(
        kernels
    )
    whole = lambda x: jax.vmap(shard, (0, None), axis_name="shard")(kernels, x)
    assert_close(found, jax.jit(lambda x: nested_autodiff(whole, x))(WIDE))


def test_sparse_weights_with_narrow_indices():
    weights = sparse.BCOO((jnp.array([2.0]), jnp.array([[3, 3]], jnp.uint8)), shape=(256, 256))
    assert jax.jit(flaxlap.forward_laplacian(lambda x: x @ x, weights=weights))(jnp.ones(256)).laplacian == 4


def test_gradient_by_weights_ignores_poles_that_an_index_drops():
    def coulomb(r):
        return jnp.sum((1 / jnp.linalg.norm(r[:, None] - r[None], axis=-1))[np.triu_indices(len(r), 1)])

    x = normal(0, 3, 2)
    by_weights = jax.grad(lambda w: flaxlap.forward_laplacian(coulomb, weights=w)(x).laplacian)
    assert_close(by_weights(np.eye(6)), jax.jacfwd(jax.jacfwd(coulomb))(x).reshape(6, 6))


def test_restart_at_a_narrow_layer_drops_nan_columns():
    kernel = normal(1, 12, 4)
    kernel[:, 1] = np.nan

    def fn(x, keep=np.arange(4) != 1):
        h = jnp.where(keep, jnp.sin(x) @ kernel, 0.5)
        return jnp.tanh(jnp.tanh(h) @ normal(2, 4, 4)) @ normal(3, 4, 2)

    x = normal(0, 12)
    assert flaxlap.explain(fn, x).rows[-1].width == 4
    assert_matches_oracle(fn, x, weights=indefinite(x))
    jet = flaxlap.forward_laplacian(lambda x: fn(x, True))(x)
    assert np.isnan(jet.jacobian).all() and np.isnan(jet.laplacian).all()


def test_restart_makes_no_nan_of_its_own():
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(flaxlap.forward_laplacian(narrow_network)(normal(0, 20)).laplacian).all()


def narrow_network(x, seed=0):
    h = jnp.tanh(x @ normal(seed, len(x), 6) / 4)
    return jnp.sin(jnp.tanh(h @ normal(2, 6, 3)) @ normal(3, 3, 3)) @ normal(4, 3, 3) @ normal(5, 3, 1)


BESIDE_A_RESTART = {
    "boundary_factor": lambda x: narrow_network(x) * (1 - x @ x),
    "two_networks": lambda x: narrow_network(x) * narrow_network(x * x, 1),
    "first_layer_read_again": lambda x: narrow_network(h := x @ normal(6, 20, 7)) * jnp.sin(h * x[:7]),
    "result_from_each_part": lambda x: (jnp.cos(x), y := narrow_network(x), y * x),
    "mask_from_outside": lambda x: jnp.where(x[0] * (y := narrow_network(x)) > 0, y, y * y),
    "in_a_loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, v: v + narrow_network(v) * x, x),
}


@pytest.mark.parametrize("name", BESIDE_A_RESTART)
def test_restart_beside_other_uses_of_the_input(name):
    x, fn = normal(0, 20), BESIDE_A_RESTART[name]
    rows = flaxlap.explain(fn, x).rows
    assert any("tanh" in row.rule and row.width <= 7 for row in rows)
    assert_matches_oracle(fn, x)
    assert_matches_oracle(fn, x, weights=indefinite(x))


def bcoo(data, indices, dtype=np.int32, size=5):
    return sparse.BCOO((jnp.asarray(data), jnp.asarray(np.asarray(indices, dtype))), shape=(size, size))


def wild(*shape):
    """Indices with duplicates, from the end, and out of range on both sides."""
    return np.random.default_rng(0).integers(-7, 7, shape)


def compressed(kind):
    return kind(
        (jnp.asarray(normal(0, 9)), jnp.asarray(wild(9)), jnp.array([0, 2, 2, 5, 6, 8])), shape=(5, 5)
    )


LAYOUTS = {
    "entries": lambda: bcoo(normal(0, 40), wild(40, 2)),
    "by_rows": lambda: bcoo(normal(0, 5, 6), wild(5, 6, 1)),
    "rows_share_indices": lambda: bcoo(normal(0, 5, 6), wild(1, 6, 1)),
    "rows_share_data": lambda: bcoo(normal(0, 1, 6), wild(5, 6, 1)),
    "rows_share_both": lambda: bcoo(normal(0, 1, 6), wild(1, 6, 1)),
    "dense_rows": lambda: bcoo(normal(0, 9, 5), wild(9, 1)),
    "all_dense": lambda: bcoo(normal(0, 2, 5, 5), wild(2, 0)),
    "all_batch": lambda: bcoo(normal(0, 5, 1, 2), wild(1, 5, 2, 0)),
    "batch_and_dense": lambda: bcoo(normal(0, 5, 2, 5), wild(5, 2, 0)),
    "int8": lambda: bcoo(normal(0, 40), wild(40, 2), np.int8, 200),
    "uint32": lambda: bcoo(normal(0, 40), wild(40, 2), np.uint32),
    "int64": lambda: bcoo([1.0, 2.0], [[2**32 + 1, 1], [2, 3]], np.int64),
    "nan_in_padding": lambda: bcoo([1.0, np.nan], [[1, 2], [5, 5]]),
    "integers": lambda: bcoo(wild(40), wild(40, 2)),
    "bcsr": lambda: compressed(sparse.BCSR),
    "csr": lambda: compressed(sparse.CSR),
    "csc": lambda: compressed(sparse.CSC),
    "coo": lambda: sparse.COO((jnp.asarray(normal(0, 40)), *jnp.asarray(wild(2, 40))), shape=(5, 5)),
}


def quadratic_trace(weights):
    """tr(W H), for a Hessian H that is `symmetric(D)`."""
    hessian = symmetric(weights.shape[0])
    fn = lambda x: x @ hessian @ x / 2
    return flaxlap.forward_laplacian(fn, weights=weights)(jnp.ones(len(hessian))).laplacian


def symmetric(size):
    return normal(1, size, size) + normal(1, size, size).T


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_weights_mean_their_todense(layout):
    both = lambda w: (quadratic_trace(w), jnp.sum(w.todense() * symmetric(w.shape[0])))
    assert_close(*jax.jit(both)(LAYOUTS[layout]()))


def test_blocks_are_differentiable_where_eigenvalues_meet():
    fn = lambda x, scale: (jnp.sin(scale * x @ x.T).sum(), scale * x)

    def ours(blocks, scale):
        jet, aux = flaxlap.forward_laplacian(fn, weights=flaxlap.BlockDiagonal(blocks), has_aux=True)(
            X, scale
        )
        return jet.laplacian**2 + aux.sum() + jet.jacobian.sum()

    def nested(blocks, scale):
        jet = nested_autodiff(lambda x: fn(x, scale)[0], X, jax.scipy.linalg.block_diag(*blocks))
        return jet.laplacian**2 + (scale * X).sum() + jet.jacobian.sum()

    args = np.tile(np.eye(3), (4, 1, 1)), 0.7
    assert_close(*(jax.jit(jax.value_and_grad(loss, (0, 1)))(*args) for loss in (ours, nested)))


def test_known_blocks_on_a_pytree():
    x = {"a": X[0, :2], "b": X[1, 0], "c": X[2]}
    fn = lambda x: (jnp.sin(x["a"].prod() * x["b"] * x["c"]), jnp.argmax(x["c"]).astype(float))
    matrix = scipy.linalg.block_diag(*BLOCKS[:2])
    assert_matches_oracle(fn, x, weights=flaxlap.BlockDiagonal(BLOCKS[:2]), matrix=matrix)
