"""Layers in plain functions of pytrees, and in other libraries' models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree

import flaxlap
from flaxlap._src.optimizers.kfac import fisher
from flaxlap.kfac import Optimizer, blocks, scale_by_kfac
from tests.kfac.fisher import DAMPING, Model, flat, normal, random_like

X, MIX = normal(5, 4, seed=1), normal(6, 2, seed=5)


def preconditioned(fn, params, batch, grads):
    transformation = scale_by_kfac(params, batch, fn=fn, damping=DAMPING)
    return transformation.update(grads, transformation.init(params), params, batch=batch)


def assert_exact(fn, params, kinds, batch=X):
    """Within the kernel and bias of a layer, and on the diagonal elsewhere."""
    found = blocks(params, batch, fn=fn)
    assert " ".join(found.values()) == kinds
    vector, unravel = ravel_pytree(params)
    outputs = lambda vector, x: ravel_pytree(fn(unravel(vector), x))[0]
    j = np.asarray(jax.jit(jax.vmap(jax.jacfwd(outputs), (None, 0)))(vector, batch))
    sizes = [x.size for x in jax.tree.leaves(params)]
    whole = np.repeat([kind in ("dense", "conv", "embed") for kind in found.values()], sizes)
    matrix = (
        np.einsum("nop,noq->pq", j, j) / len(j) * (np.outer(whole, whole) | np.eye(len(vector), dtype=bool))
    )
    grads = random_like(params)
    expected = np.linalg.solve(matrix + DAMPING * np.eye(len(vector)), flat(grads))
    np.testing.assert_allclose(flat(preconditioned(fn, params, batch, grads)[0]), expected, rtol=1e-8)


def in_a_loop(p, x):
    step = lambda x, w: (jnp.cos(x), x @ w @ MIX)
    return jax.lax.scan(step, x, p["w"] * p["s"][:, None])[1]


SPELLINGS = {
    "kernel first": (lambda p, x: (p["w"] @ x + p["b"]) @ MIX, dict(b=(6,), w=(6, 4)), "dense dense"),
    "transposed": (lambda p, x: (p["b"] + x @ p["w"].T) @ MIX, dict(b=(6,), w=(6, 4)), "dense dense"),
    "from a vector": (lambda p, x: x @ p["w"].reshape(4, 6) @ MIX, dict(w=(24,)), "dense"),
    "heads merged": (lambda p, x: x @ p["w"].reshape(4, 6) @ MIX, dict(w=(4, 2, 3)), "dense"),
    "heads split": (
        lambda p, x: jnp.einsum("hi,iho->ho", x.reshape(2, 2), p["w"].reshape(2, 2, 3)) @ MIX[:3],
        dict(w=(2, 6)),
        "dense",
    ),
    "fused kernels": (lambda p, x: [x @ w for w in jnp.split(p["w"], 2, 1)], dict(w=(4, 6)), "dense"),
    "a number times": (lambda p, x: (x @ (p["w"] / 3) + p["b"]) @ MIX, dict(b=(6,), w=(4, 6)), "dense dense"),
    "scale times direction": (
        lambda p, x: (x @ (p["s"] * p["w"]) + p["b"]) @ MIX,
        dict(b=(6,), s=(6,), w=(4, 6)),
        "scale_and_shift scale_and_shift dense",
    ),
    "scaled inputs": (
        lambda p, x: x @ (p["w"] / jnp.exp(p["s"])[:, None]) @ MIX,
        dict(s=(4,), w=(4, 6)),
        "generic dense",
    ),
    "scaled stack": (in_a_loop, dict(s=(2, 6), w=(2, 4, 6)), "scale_and_shift dense"),
    "picked by the sample": (lambda p, x: x @ p["w"][jnp.argmax(x) % 3] @ MIX, dict(w=(3, 4, 6)), "dense"),
    "ensemble": (lambda p, x: jax.vmap(lambda w: x @ w @ MIX)(p["w"]), dict(w=(2, 4, 6)), "dense"),
    "table": (lambda p, x: (2 * p["w"])[jnp.argsort(x)[:2]] @ MIX, dict(w=(4, 6)), "embed"),
    "tied table": (lambda p, x: p["w"] @ p["w"][jnp.argsort(x)[:1]][0], dict(w=(4, 3)), "generic"),
    "masked": (lambda p, x: x @ (p["w"] * np.tri(4, 6)) @ MIX, dict(w=(4, 6)), "generic"),
    "bias read again": (
        lambda p, x: ((x @ p["w"] + p["b"]) @ MIX, p["b"] * x[0]),
        dict(b=(6,), w=(4, 6)),
        "scale_and_shift dense",
    ),
    "a bias for each row": (
        lambda p, x: x.reshape(2, 2) @ p["w"] + p["b"][:, None],
        dict(b=(2,), w=(2, 2)),
        "scale_and_shift dense",
    ),
    "product read before its bias": (
        lambda p, x: ((y := x @ p["w"]) @ MIX, (y + p["b"]) @ MIX),
        dict(b=(6,), w=(4, 6)),
        "scale_and_shift dense",
    ),
}


@pytest.mark.filterwarnings("ignore::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    fn, shapes, kinds = SPELLINGS[name]
    assert_exact(fn, {key: normal(*shape, seed=len(shape)) for key, shape in shapes.items()}, kinds)


def test_chunks_of_samples_and_of_outputs_add_up(monkeypatch):
    monkeypatch.setattr(fisher, "_CPU_CHUNK", 1500)
    monkeypatch.setattr(fisher, "_ACCELERATOR_CHUNK", 1500)
    fn = lambda p, x: ((x @ p["w"] + p["b"]) @ normal(6, 7), jnp.sin(p["s"] * x).prod(), x[0])
    assert_exact(fn, dict(b=normal(6), s=normal(4), w=normal(4, 6)), "dense scale_and_shift dense")


def test_cast_kernel():
    params = {"w": normal(4, 6).astype(jnp.float32)}
    assert blocks(params, X, fn=lambda p, x: x.astype(jnp.bfloat16) @ p["w"].astype(jnp.bfloat16)) == {
        ("w",): "dense"
    }


def test_weight_norm_leaves_out_the_derivative_of_the_norm():
    layer = linen.WeightNorm(linen.Dense(6, param_dtype=float), param_dtype=float)
    params = random_like(layer.init(jax.random.key(0), X[0]))
    fn = lambda p, x: layer.apply(p, x) @ MIX
    assert sorted(blocks(params, X, fn=fn).values()) == ["dense", "scale_and_shift", "scale_and_shift"]
    own = params["params"]["layer_instance"]["kernel"]
    gain = params["params"]["layer_instance/kernel/scale"] / jnp.linalg.norm(own, axis=0)
    block = preconditioned(fn, params, X, params)[1]["curvature"]["params"]["layer_instance"]["kernel"]
    np.testing.assert_allclose(block["inputs"] / block["rows"], X.T @ X / len(X))
    np.testing.assert_allclose(block["outputs"], (gain[:, None] * MIX) @ (gain[:, None] * MIX).T)


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            h = linen.Embed(5, 4)(jnp.argsort(x)) + linen.Conv(4, (2,))(x[:, None])
            h = linen.ConvTranspose(4, (2,), (2,))(h)
            return linen.Dense(1)(linen.LayerNorm()(linen.MultiHeadDotProductAttention(2)(h)))

    found = blocks(jax.eval_shape(Net().init, jax.random.key(0), X[0]), X, fn=Net().apply)
    kinds = dict(Embed="embed", Conv="conv", ConvTranspose="conv", LayerNorm="scale_and_shift")
    assert len(found) == 17
    assert found == {path: kinds.get(path[1].removesuffix("_0"), "dense") for path in found}


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(4, "scalar", 3, 1, key=jax.random.key(0))
    assert blocks(model, X) == {("layers", i, name): "dense" for i in range(2) for name in ("weight", "bias")}
    grads = eqx.filter_grad(lambda model: model(X[0]))(model)
    updates, state = preconditioned(None, model, X, grads)
    assert jax.tree.structure(updates) == jax.tree.structure(grads) and state["step"] == 1


def test_merge():
    fn = lambda merge, x: merge(x.reshape(2, 2), jnp.sin(x).reshape(2, 2))
    assert blocks(flaxlap.nn.Merge(2, 2, rngs=nnx.Rngs(0)), X, fn=fn) == {("tensor",): "dense"}


def test_warning_names_the_line_that_called_a_jitted_function():
    fn = lambda w, x: x @ jnp.where(np.tri(4, dtype=bool), w, 0)
    with pytest.warns(flaxlap.EfficiencyWarning, match=f"programs_test.py:{fn.__code__.co_firstlineno}\\b"):
        scale_by_kfac(normal(4, 4), X, fn=fn, damping=DAMPING)


def test_no_factor_is_out_of_all_proportion():
    fn = lambda w, x: jnp.einsum("ij,ij", jnp.outer(x, x), w)
    with pytest.warns(flaxlap.EfficiencyWarning, match="would need a factor of order 10000"):
        scale_by_kfac(jnp.ones((100, 100)), jnp.ones((1, 100)), fn=fn, damping=DAMPING)


def test_diagonal_block_needs_no_gradient_for_each_sample():
    w, batch = jnp.ones((256, 256)), jnp.ones((512, 256))
    with pytest.warns(flaxlap.EfficiencyWarning):
        transformation = scale_by_kfac(
            w, batch, fn=lambda w, x: jnp.sin(x @ jnp.sin(w)).sum(), damping=DAMPING
        )
    compiled = jax.jit(transformation.update).lower(w, transformation.init(w), w, batch=batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(batch) * w.nbytes / 4


# The first layer is wide enough for its rows to be stacked under kernels="xla".
NET = dict(first=normal(2, 8), w=normal(8, 4, seed=1) / 2, b=normal(4), last=normal(4, 1, seed=2))


def network(p, x):
    return (jnp.tanh(jnp.tanh(x @ p["first"]) @ p["w"] + p["b"]) @ p["last"])[0]


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_each_carried_derivative_is_a_row(kernels):
    def jet(f, rows):
        """Of an elementwise function, for the rows (value, two partials, Laplacian)."""
        first, second = jax.vmap(jax.grad(f))(rows[0]), jax.vmap(jax.hessian(f))(rows[0])
        return (rows * first).at[0].set(f(rows[0])).at[3].add(second * (rows[1:3] ** 2).sum(0))

    def by_hand(x):
        a = jet(jnp.tanh, jnp.vstack([x, jnp.eye(2), 0 * x]) @ NET["first"])
        residual = lambda z: (jet(jnp.tanh, z) @ NET["last"])[3, 0]
        return jnp.hstack([a, jnp.eye(4, 1)]), jax.grad(residual)((a @ NET["w"]).at[0].add(NET["b"]))

    batch = X[:, :2]
    fn = lambda p, x: flaxlap.forward_laplacian(lambda x: network(p, x), kernels=kernels)(x).laplacian
    assert {*blocks(NET, batch, fn=fn).values()} == {"dense"}
    block = preconditioned(fn, NET, batch, NET)[1]["curvature"]["w"]
    a, g = (rows.reshape(len(batch) * 4, -1) for rows in jax.jit(jax.vmap(by_hand))(batch))
    assert block["rows"] == 4
    np.testing.assert_allclose(block["inputs"], a.T @ a / len(batch), rtol=1e-9)
    np.testing.assert_allclose(block["outputs"], g.T @ g / len(batch), rtol=1e-9)


def test_rows_of_higher_derivatives():
    t, x = flaxlap.partials(2)
    fn = lambda p, point: flaxlap.derivatives(lambda point: network(p, point), t + x**3)(point)
    state = preconditioned(fn, NET, X[:, :2], NET)[1]
    assert all(blocks(NET, X[:, :2], fn=fn)[name,] == "dense" for name in ("first", "w", "last"))
    assert state["curvature"]["w"]["rows"] == 4  # the value, two derivatives by x, and the operator


def test_reverse_pass_gives_the_rows_of_the_forward_pass():
    direction, batch = jnp.array([0.3, -2.0]), X[:, :2]
    forward = lambda p, x: jax.jvp(lambda x: network(p, x), [x], [direction])[1]
    reverse = lambda p, x: jax.grad(network, 1)(p, x) @ direction
    steps = [flat(preconditioned(fn, NET, batch, NET)[0]) for fn in (forward, reverse)]
    np.testing.assert_allclose(*steps, rtol=1e-8)


def test_a_bias_joins_its_kernel_only_if_one_index_picks_both():
    params = {"b": normal(2, 3), "w": normal(2, 4, 3)}

    def kinds(bias_index):
        def fn(p, x):
            index = jnp.argmax(x[:2])
            return jnp.sin(x @ p["w"][index] + p["b"][bias_index(index)])

        return [*blocks(params, X, fn=fn).values()]

    assert kinds(lambda index: index) == ["dense", "dense"]
    assert kinds(lambda index: 1 - index) == ["scale_and_shift", "dense"]


def test_rows_with_biases_of_their_own_leave_both_diagonal():
    def fn(p, x):
        top, bottom = jnp.split(jnp.stack([x, x**2]) @ p["w"], 2)
        return jnp.tanh(top + p["a"]) * (bottom + p["b"])

    found = blocks(dict(a=normal(6), b=normal(6), w=normal(4, 6)), X, fn=fn)
    assert " ".join(found.values()) == "scale_and_shift scale_and_shift dense"


def test_paths_that_print_alike_are_told_apart():
    params = {"a/b": jnp.array(2.0), "a": {"b": jnp.array(3.0)}}
    step, _ = preconditioned(lambda p, x: p["a/b"] * p["a"]["b"] * x, params, jnp.ones(1), params)
    np.testing.assert_allclose([step["a/b"], step["a"]["b"]], [2 / (9 + DAMPING), 3 / (4 + DAMPING)])


def test_a_tuple_of_terms_adds_their_matrices():
    """Each term is linear with the same output gradient, so that the Kronecker product is exact."""
    params = {"b": normal(3), "s": normal(), "v": normal(4, 1), "w": normal(4, 3)}
    terms = (
        lambda p, x: (x @ p["w"]) @ MIX[:3] + 0 * p["s"],
        lambda p, x: ((x @ p["w"] + p["b"]) @ MIX[:3], p["s"] * x[0]),
        lambda p, x: x @ p["v"] + p["s"],
    )
    batch = X, normal(3, 4, seed=2), normal(2, 4, seed=3)
    vector, unravel = ravel_pytree(params)
    matrix = DAMPING * np.eye(len(vector))
    for term, x in zip(terms, batch):
        outputs = lambda vector, x, term=term: ravel_pytree(term(unravel(vector), x))[0]
        j = jax.vmap(jax.jacfwd(outputs), (None, 0))(vector, x)
        matrix += np.einsum("nop,noq->pq", j, j) / len(x)
    matrix[3, 4:8] = matrix[4:8, 3] = 0  # The shift is read twice, so it is no part of the kernel's block.
    assert [*blocks(params, batch, fn=terms).values()] == ["dense", "scale_and_shift", "dense", "dense"]
    np.testing.assert_allclose(
        flat(preconditioned(terms, params, batch, params)[0]), np.linalg.solve(matrix, vector)
    )


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)


def test_complex_parameters_step_as_pairs_of_real_ones():
    mix, batch = complex_normal(3, 2, seed=4), complex_normal(5, 2, seed=3)
    forward = lambda m, x: ((x @ m.w[...] + m.b[...]) @ mix, m.s[...] * x[0])
    model = Model(
        forward, **{k: nnx.Param(complex_normal(*s)) for k, s in dict(b=(3,), s=(), w=(2, 3)).items()}
    )
    graph, state = nnx.split(model)
    start, unravel = ravel_pytree(state)
    as_model = lambda pairs: nnx.merge(graph, unravel(pairs[:10] + 1j * pairs[10:]))
    outputs = lambda model: jax.vmap(lambda x: ravel_pytree(model(x))[0])(batch)
    loss = lambda model: jnp.mean(abs(outputs(model) - 1j) ** 2)
    pairs = jnp.concatenate([start.real, start.imag])
    j = jax.jacfwd(lambda pairs: outputs(as_model(pairs)))(pairs).reshape(-1, 20)
    matrix = (j.conj().T @ j).real / len(batch) + DAMPING * np.eye(20)
    step = np.linalg.solve(matrix, jax.grad(lambda pairs: loss(as_model(pairs)))(pairs))
    step *= (0.01 / (step @ matrix @ step)) ** 0.5

    optimizer = Optimizer(model, batch, learning_rate=1, damping=DAMPING, norm_constraint=0.01, momentum=0.5)
    optimizer.update(model, nnx.grad(loss)(model), batch)
    assert [*optimizer.blocks.values()] == ["dense", "scale_and_shift", "dense"]
    np.testing.assert_allclose(start - flat(nnx.state(model)), step[:10] + 1j * step[10:], rtol=1e-8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(fn=None), "cannot be called"),
        (dict(wrt=nnx.Param), "filters an `nnx.Module` only"),
        (dict(fn=(network, network)), "an entry for each"),
        (dict(norm_constraint=-1), "norm_constraint=-1"),
        (dict(params={"count": 3}), "holds no real or complex array"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(flaxlap.Error, match=message):
        scale_by_kfac(**dict(params=NET, batch=X[:, :2], fn=network, damping=DAMPING) | change)
