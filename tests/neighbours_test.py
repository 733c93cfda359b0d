"""Neighbour lists that are found at run time: tables and edge lists."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.experimental import sparse

import flaxlap
from flaxlap import forward_laplacian as lap
from tests.oracle import assert_close, assert_matches_oracle, indefinite, nested_autodiff, normal

N = 12
X, UP, MIX, OUT = normal(0, N, 2), normal(1, 2, 8), normal(2, 8, 8) / 3, normal(3, 8, N) / 3
# Repeated, negative and out of range; node 0 has most edges, some its own, and several nodes have none.
TABLE = np.array(
    [[1, 1], [1, -1], [N, 0], [-N - 3, 2], *np.random.default_rng(0).integers(N, size=(N - 4, 2))]
)
TO, SOURCE = np.array(
    [[0, 0, 0, 0, 0, 0, 3, -1, N, 5, 5, -N - 1, 7], [0, 1, 1, 2, 9, -2, N, 4, 3, 6, 5, 2, 8]]
)


def take(x, at, mode):
    return jnp.asarray(x).at[at].get(mode=mode, fill_value=0.5)


def by_table(x, h, lists, mode="fill"):
    return (jnp.sin((take(x, lists[0], mode) - x[:, None]) @ UP) * take(h, lists[0], mode)).sum(1)


def by_edges(x, h, lists, mode="fill"):
    _, to, source = lists
    messages = jnp.sin((take(x, source, mode) - take(x, to, mode)) @ UP) * take(h, source, mode)
    return jax.ops.segment_sum(messages, to, N, mode=mode)


def embedded(spelling, x, lists, mode="fill"):
    h = jnp.tanh(x @ UP)
    return h + spelling(x, h, lists, mode)


def orbitals(h):
    return jnp.sin(h @ OUT) + 3 * np.eye(N)


AFTER = {
    "dense": lambda x, h: h + 0.5 * jax.nn.silu(h @ MIX + 0.1),
    "custom_jvp": lambda x, h: jax.nn.softplus(h) * jax.nn.relu(h[:, ::-1]),
    "own_row_constant": lambda x, h: jnp.sin(h * OUT.T) / (2 + jnp.cos(x[:, :1])),
    "norm": lambda x, h: jax.nn.standardize(h),
    "softmax": lambda x, h: jax.nn.softmax(h),
    "joined": lambda x, h: jnp.tanh(jnp.concatenate([h, x], -1) @ normal(4, 10, 8)),
    "sliced": lambda x, h: jnp.sin(h[2:9]) * jnp.cos(h)[2:9],
    "spins": lambda x, h: jnp.sin(
        jnp.concatenate([(up := jnp.split(h, [5]))[0] @ MIX, up[1] ** 2, jnp.tile(x[:2], 4)])
    ),
    "rejoined": lambda x, h: jnp.sin(jnp.concatenate([jnp.cos(h[:5]), h[5:] @ MIX])) * h,
    "overlapping": lambda x, h: jnp.sin(jnp.concatenate([h[3:], h[:6]]) * h[0]) + h[2:7][1:3].sum(0),
    "sum": lambda x, h: jnp.sin(h.sum(0)) + jnp.sin(OUT[0] @ h),
    "determinant": lambda x, h: jnp.linalg.slogdet(orbitals(h) * jnp.exp(x[:, :1]))[1],
    "determinant_by_columns": lambda x, h: jnp.linalg.slogdet(orbitals(h).T)[1],
    "complex_determinants": lambda x, h: jnp.linalg.slogdet(
        jnp.exp(1j * h[:, 0, None]) * orbitals(h) + np.ones((2, 1, 1))
    ),
    "attention": lambda x, h: jax.nn.softmax(h @ h.T / 8) @ h,
    "loop": lambda x, h: lax.scan(lambda c, row: (jnp.sin(c + row), None), h[0], h)[0],
    "cumulative": lambda x, h: jnp.cumsum(jnp.cumsum(h, 0) ** 2, 1),
}
LISTS = TABLE, TO, SOURCE
spellings = pytest.mark.parametrize("spelling", [by_table, by_edges])


def assert_exact(fn, weights=None, matrix=None):
    """The lists are arguments of `jit`, and so are traced."""
    both = lambda x, lists: (
        lap(fn, weights=weights)(x, lists),
        nested_autodiff(lambda y: fn(y, lists), x, matrix),
    )
    assert_close(*jax.jit(both)(X, LISTS))


def rows_of(fn, x=X):
    return flaxlap.explain(fn, x, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in LISTS]).rows


@spellings
def test_what_follows_the_messages(spelling):
    def fn(x, lists):
        h = embedded(spelling, x, lists)
        return {name: after(x, h) for name, after in AFTER.items()}

    assert_exact(fn)


def in_chunks(x, h, lists, reverse=False):
    """As FiRE sums its messages: into a carry, under a checkpoint."""

    @jax.checkpoint
    def add(total, edges):
        to, source = edges
        messages = jnp.sin(take(h, source, "fill") * take(h, to, "fill"))
        return total.at[to].add(messages, mode="drop"), messages.sum()

    total, sums = lax.scan(add, h, [jnp.resize(a, (2, 16)) for a in lists[1:]], reverse=reverse)
    return jnp.tanh(total), sums


@pytest.mark.parametrize("reverse", [False, True])
def test_edges_pass_a_short_loop_and_a_checkpoint(reverse):
    fn = lambda x, lists: in_chunks(x, jnp.tanh(x @ UP), lists, reverse)
    assert_exact(fn)
    assert rows_of(lambda x, lists: fn(x, lists)[0])[-1].structure.startswith("edges")


def test_a_checkpoint_around_a_table_saves_memory_and_keeps_the_jacobian_narrow():
    r, table = normal(1, 64, 2), np.random.default_rng(0).integers(0, 64, (64, 2))
    layer = lambda h, w, t: h + jnp.tanh(jnp.tanh((h[t] - h[:, None]) @ w) @ w).mean(1)

    def net(wrap, r, weights, t):
        h = jnp.tanh(r @ UP)
        for w in weights:
            h = wrap(layer)(h, w, t)
        return h

    def run(wrap):
        fn, weights = functools.partial(net, wrap), [normal(2, 8, 8) / 3] * 2
        loss = lambda weights, t: flaxlap.forward_laplacian(fn)(r, weights, t).laplacian.sum()
        widths = jax.eval_shape(lambda t: np.zeros(flaxlap.explain(fn, r, weights, t).rows[-1].width), table)
        saved = jax.eval_shape(lambda weights, t: jax.vjp(lambda w: loss(w, t), weights)[1], weights, table)
        return (
            widths.size,
            sum(x.size for x in jax.tree.leaves(saved)),
            jax.jit(jax.grad(loss))(weights, table),
        )

    plain, checkpointed = run(lambda fn: fn), run(jax.checkpoint)
    assert checkpointed[0] == plain[0] < r.size / 4 and checkpointed[1] < plain[1] / 4
    assert_close(checkpointed[2], plain[2])


def test_positions_that_differ_only_in_a_parameter_are_told_apart():
    fn = lambda r, t: jnp.sum(jnp.sin(r[t**2]) * jnp.cos(r[t**3]))
    r, t = normal(0, 40, 2), np.arange(4)
    assert_close(
        jax.jit(flaxlap.forward_laplacian(fn))(r, t),
        jax.jit(lambda r: nested_autodiff(lambda y: fn(y, t), r))(r),
    )


@pytest.mark.parametrize("wraps", [False, True])
def test_a_receivers_own_slots_leave_the_edges(wraps):
    def fn(x, lists, mode="drop"):
        to = lists[1].astype(jnp.int32)
        messages = jnp.sin(take(x, to, "clip") @ UP)
        if wraps:
            return jnp.tanh(jnp.zeros((N, 8)).at[to].add(messages, mode=mode))
        return jnp.tanh(jax.ops.segment_sum(messages, to, N, mode=mode))

    assert_exact(lambda x, lists: (fn(x, lists), fn(x, lists, "clip")))
    assert (rows_of(fn)[-1].structure, rows_of(fn)[-1].width) == ("sparse", 2)


@spellings
@pytest.mark.parametrize("name", [*AFTER][:9])
def test_structure_survives(spelling, name):
    rows = rows_of(lambda x, lists: AFTER[name](x, embedded(spelling, x, lists)))
    assert rows[-1].structure.startswith(("neighbours", "edges"))
    assert not any("dense" in row.structure for row in rows)


@pytest.mark.needs_kernels
@spellings
def test_dense_layer_keeps_its_kernel_and_its_bound(spelling):
    row = rows_of(lambda x, lists: jnp.tanh(embedded(spelling, x, lists) @ MIX))[-1]
    assert "dense" in row.kernel and not row.declined
    assert row.width == (2 + 2 * 2 if spelling is by_table else 2 + 2 * 4)


def weights_of(form):
    full, blocks = indefinite(X), normal(5, N, 2, 2)
    thin = full * (indefinite(X, 1) > 0.8)
    return {
        "diagonal": (full[0].reshape(X.shape), np.diag(full[0])),
        "full": (full, full),
        "low_rank": (flaxlap.LowRank(full), full @ full.T),
        "blocks": (flaxlap.BlockDiagonal(blocks), scipy.linalg.block_diag(*blocks)),
        "sparse": (sparse.BCOO.fromdense(thin), thin),
    }[form]


@pytest.mark.usefixtures("sparse_stays_sparse")
@pytest.mark.parametrize("form", ["diagonal", "full", "low_rank", "blocks", "sparse"])
def test_every_form_of_weights(form):
    def fn(x, lists):
        hidden = [jnp.tanh(embedded(spelling, x, lists, "clip") @ MIX) for spelling in (by_table, by_edges)]
        return [jnp.linalg.slogdet(orbitals(h))[1] for h in hidden]

    assert_exact(fn, *weights_of(form))


def over_neighbours(x, lists):
    h = jnp.tanh(x @ UP)
    keys = h[lists[0]]
    return jnp.einsum("nk,nkf->nf", jax.nn.softmax(jnp.einsum("nf,nkf->nk", h, keys)), keys)


def nearest(x, lists):
    distances = jnp.linalg.norm(x[:, None] - x + 9 * np.eye(N)[..., None], axis=-1)
    closest, table = lax.top_k(-distances, 2)
    return (
        jnp.sin(closest.sum(1))
        * jnp.take_along_axis(distances, jnp.argsort(distances)[:, :1], 1)[:, 0]
        * x[table[:, 0], 0]
    )


def both_ways(x, lists):
    _, to, source = lists
    force = jnp.sin(x[to, 0] * x[source, 1])
    return jnp.sin(x[:, 0].at[to].add(force).at[source].subtract(force))


OTHERS = {
    "softmax_over_neighbours": over_neighbours,
    "nearest": nearest,
    "second_round": lambda x, lists: jnp.sin(by_table(x, embedded(by_table, x, lists), lists)),
    "both_ways": both_ways,
    "table_and_edges": lambda x, lists: jnp.sin(embedded(by_table, x, lists) * embedded(by_edges, x, lists)),
    "windows": lambda x, lists: jnp.sin(
        jax.vmap(lambda i: lax.dynamic_slice(x, (i, 0), (2, 1)).prod())(lists[1])
    ),
    "two_axes": lambda x, lists: jnp.sin(x[lists[1], lists[2] % 2] * x[lists[2], 0]),
}


def test_other_spellings():
    second_on_edges = lambda x, lists: by_edges(x, embedded(by_edges, x, lists), lists)
    assert_exact(lambda *args: [fn(*args) for fn in (*OTHERS.values(), second_on_edges)])


@pytest.mark.parametrize("name", OTHERS)
def test_other_spellings_stay_sparse(name):
    assert not any("dense" in row.structure for row in rows_of(OTHERS[name]))


def test_dropped_edge_takes_its_nan_along():
    def fn(x):
        to, source = jnp.nonzero(jnp.abs(x[:, :1] - x[:, 0]) + np.eye(N) < 0.05, size=N, fill_value=N)
        lengths = jnp.linalg.norm(take(x, to, "fill") - take(x, source, "fill"), axis=-1)
        return jnp.sin(jax.ops.segment_sum(lengths, to, N))

    assert_matches_oracle(fn, X)


@spellings
def test_gradient_and_lists_that_differ_by_sample(spelling):
    fn = lambda x, up, lists: jnp.linalg.slogdet(orbitals(jnp.tanh(embedded(spelling, x, lists) @ up)))[1]
    batch = [np.stack([a, a[::-1]]) for a in LISTS]

    def gradient(of_jet):
        one = lambda up, lists: of_jet(lambda x: fn(x, up, lists)).laplacian
        return jax.jit(jax.grad(lambda up: jnp.sum(jax.vmap(one, (None, 0))(up, batch) ** 2)))(MIX)

    assert_close(gradient(lambda f: lap(f)(X)), gradient(lambda f: nested_autodiff(f, X)))
