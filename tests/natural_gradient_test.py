"""`natural_gradient` against a dense least-squares solve, with Jacobians from `jax.jacrev`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType

import flaxlap
from flaxlap._src.optimizers import float64, gram, jacobians

DAMPING = 0.03


def normal(*shape, seed=0, dtype=float):
    x = np.random.default_rng(seed).normal(size=(2, *shape))
    return jnp.asarray(x[0] + 1j * x[1] if dtype is complex else x[0])


def mlp(*sizes, dtype=float):
    return [
        {"w": normal(a, b, seed=i, dtype=dtype) / (2 * a) ** 0.5, "b": normal(b, seed=i + 9, dtype=dtype) / 4}
        for i, (a, b) in enumerate(itertools.pairwise(sizes))
    ]


def apply(params, x):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def as_reals(tree):
    return jnp.concatenate([jnp.stack([x.real, x.imag], -1).ravel() for x in jax.tree.leaves(tree)])


def dense(fns, params, batches, targets=None, center=False, start=None, weights=None):
    """Every number has an imaginary part here. That of a real parameter has a zero column."""
    leaves, tree = jax.tree.flatten(params)

    def unravel(vector):
        pairs = jnp.split(vector.reshape(-1, 2), np.cumsum([x.size for x in leaves]))
        own = [p @ jnp.array([1, 1j]) if jnp.iscomplexobj(x) else p[:, 0] for p, x in zip(pairs, leaves)]
        return tree.unflatten([p.reshape(x.shape) for p, x in zip(own, leaves)])

    rows = []
    for fn, batch, t, w in zip(fns, batches, targets or [None] * len(fns), weights or [None] * len(fns)):
        outputs = lambda vector, x, fn=fn: (as_reals(fn(unravel(vector), x)),) * 2
        j, values = jax.jit(jax.vmap(jax.jacrev(outputs, has_aux=True), (None, 0)))(as_reals(params), batch)
        both = np.concatenate([j, np.array(values if t is None else jax.vmap(as_reals)(t))[..., None]], -1)
        shares = np.full(len(both), 1 / len(both)) if w is None else w / np.sum(w)
        centred = both - center * np.tensordot(shares, both, 1)
        rows.append((centred * np.sqrt(shares)[:, None, None]).reshape(-1, both.shape[-1]))
    j, t = np.concatenate(rows)[:, :-1], np.concatenate(rows)[:, -1]
    start = np.zeros(j.shape[1]) if start is None else np.array(as_reals(start))
    u, s, vt = np.linalg.svd(j, full_matrices=False)
    return start + vt.T @ (s / (s**2 + DAMPING) * (u.T @ (t - j @ start)))


def jitted(fn, **options):
    return jax.jit(functools.partial(flaxlap.natural_gradient, fn, **{"damping": DAMPING} | options))


def assert_close(step, expected):
    np.testing.assert_allclose(as_reals(step), expected, rtol=1e-8, atol=1e-11)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Has the Gram matrices of these tests cut into tiles, as large ones are."""
    monkeypatch.setattr(gram, "_LEAST_CPU_TILE", 3)


@pytest.fixture
def factored(monkeypatch):
    """Has even small layers kept as rows, and lists the kernels that were."""
    found, choose = [], jacobians.cheaper_as_rows
    monkeypatch.setattr(jacobians, "_PASS_OVER_GRAM", -1e9)
    monkeypatch.setattr(jacobians, "cheaper_as_rows", lambda *a: (found.extend(own := choose(*a)), own)[1])
    return found


@pytest.mark.parametrize("rows", [3, 10])
def test_gram_matrices_from_overlapping_tiles(rows):
    """Five samples make three tiles. Ten rows are too many to share one product."""
    a, g = np.float32(normal(rows, 5, 1, 2)), np.float32(normal(rows, 5, 2, 3, seed=1))
    columns = np.float32(normal(1, 5, 2, 4, seed=2))
    lines = np.einsum("rsi,rsoj->soij", np.float64(a[:, :, 0]), g).reshape(10, -1)
    lines = np.concatenate([columns.reshape(10, -1), lines], 1)
    matrix, dtype = jax.tree.map(jnp.asarray, [[columns], [a, g]]), np.dtype(float)
    both = jax.jit(lambda m: (gram.symmetric(m, dtype, True), gram.between(m, m, dtype, True)))
    for found in both(matrix):
        np.testing.assert_allclose(found, lines @ lines.T, rtol=1e-10)


def two_outputs(params, x):
    y = apply(params, x)
    return {"phase": y[0] * jnp.exp(1j * y[1]), "size": abs(y) ** 2}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("samples", [4, 30])
def test_spring_in_both_spaces(factored, dtype, samples):
    params, x = mlp(2, 3, 2, dtype=dtype), normal(samples, 2, seed=3) / 3  # away from the poles of tanh
    targets = {"phase": normal(samples, dtype=complex), "size": normal(samples, 2, dtype=complex)}
    previous = jax.tree.map(jnp.sin, params)
    step = jitted(two_outputs, center=True, momentum=0.7)(params, x, targets, previous=previous)
    start = jax.tree.map(lambda p: 0.7 * p, previous)
    assert_close(step, dense([two_outputs], params, [x], [targets], True, start))
    assert jax.tree.map(jax.typeof, step) == jax.tree.map(jax.typeof, params)
    assert len(factored) == 2 * (samples == 4)


def by_forward_laplacian(params, x):
    jet = flaxlap.forward_laplacian(lambda x: apply(params, x))(x)
    return jet.laplacian + jet.value * jet.jacobian[:, 0] - x[0]


def by_derivatives(params, point):
    x, y = flaxlap.partials(2)
    u, u_x, laplacian = flaxlap.derivatives(lambda point: apply(params, point), (1, x, x**2 + y**2))(point)
    return laplacian + u * u_x - point[0]


def by_hessian(params, x):
    u = lambda x: apply(params, x)
    return jnp.trace(jax.hessian(u)(x), 0, -2, -1) + u(x) * jax.jacrev(u)(x)[:, 0] - x[0]


@pytest.mark.parametrize("interior", [by_forward_laplacian, by_derivatives, by_hessian])
def test_gauss_newton_on_interior_and_boundary(factored, interior):
    params, batch = mlp(2, 4, 3, 2), (normal(5, 2, seed=3), normal(3, 2, seed=4))
    assert_close(jitted((interior, apply))(params, batch), dense([by_hessian, apply], params, batch))
    assert {3, 5} <= {*factored}


def test_stacked_rows_share_a_product_but_not_its_bias(factored):
    params, batch = mlp(2, 8, 8, 1), normal(4, 2, seed=3)
    ours = lambda p, x: flaxlap.forward_laplacian(apply, 1, kernels="xla")(p, x).laplacian
    nested = lambda p, x: jnp.trace(jax.hessian(apply, 1)(p, x), 0, -2, -1)
    assert_close(jitted(ours)(params, batch), dense([nested], params, [batch]))
    assert {3, 5} <= {*factored}


def test_third_derivative(factored):
    t, x = flaxlap.partials(2)
    params, batch = mlp(2, 4, 3, 1), normal(4, 2, seed=3)
    ours = lambda p, point: flaxlap.derivatives(lambda point: apply(p, point), t + x**3)(point)
    first = jax.jacfwd(apply, 1)
    nested = lambda p, point: (
        first(p, point)[:, 0] + jax.jacfwd(jax.jacfwd(first, 1), 1)(p, point)[:, 1, 1, 1]
    )
    assert_close(jitted(ours)(params, batch), dense([nested], params, [batch]))
    assert 3 in factored


def recurrent(p, x):
    step = lambda h, row: (jnp.tanh(h @ p["w"] + row), h[0])
    return jax.lax.scan(step, x, jnp.outer(jnp.arange(3.0), p["v"]))[0].sum()


def branching(p, x):
    return jax.lax.cond(x[0] > 0, lambda: jnp.sin(x @ p["w"]) @ p["v"], lambda: jnp.cos(p["w"] @ x)[1])


def convolved(p, x):
    y = jax.lax.conv(jnp.outer(x[:2], x)[None], p["w"].reshape(4, 2, 2), (1,), "SAME")
    return jnp.sin(y).sum() * p["v"][0]


PROGRAMS = {  # and whether the kernel's rows are its whole gradient
    "loop": (recurrent, True),
    "branches": (branching, True),
    "convolution": (convolved, True),
    "cut": (lambda p, x: jnp.sin(x[:3] @ p["w"][1:, :2]).sum() * (x[:2] @ p["w"][:2]) @ p["v"], True),
    "rescaled": (lambda p, x: jnp.sin(x @ (p["v"][:, None] * p["w"] / (5 + p["v"]))), True),
    "complex input": (lambda p, x: jnp.sin(jnp.exp(1j * x) @ p["w"]) @ p["v"], True),
    "normalised": (lambda p, x: jnp.sin(x @ (p["w"] * (p["v"] / jnp.linalg.norm(p["w"], axis=0)))), False),
    "read again": (lambda p, x: jnp.sin(x @ p["w"]) * jnp.cos(p["w"][0] * p["v"]), False),
    "stacked": (
        lambda p, x: jnp.sin(jnp.einsum("si,sio->so", x.reshape(2, 2), p["w"].reshape(2, 2, 4))[0]),
        False,
    ),
    "looked up": (lambda p, x: jnp.sin(p["w"][jnp.argsort(x)[:2]] @ x), False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_rows_stand_in_only_where_they_are_exact(factored, name):
    (fn, as_rows), x = PROGRAMS[name], normal(4, 4, seed=3)
    params = {"v": normal(4, seed=1), "w": normal(4, 4) / 2}
    assert_close(jitted(fn)(params, x), dense([fn], params, [x]))
    assert factored == [1] * as_rows


def test_terms_with_networks_of_their_own(factored):
    params, batch = [mlp(2, 3, 1), mlp(2, 2, 1)], (normal(3, 2), normal(4, 2, seed=1))
    fns = (lambda p, x: apply(p[0], x)), (lambda p, x: apply(p[1], x) * apply(p[0], x))
    targets = None, normal(4, 1)
    assert_close(jitted(fns, center=True)(params, batch, targets), dense(fns, params, batch, targets, True))
    assert len(factored) == 4


@pytest.mark.parametrize("samples", [4, 20])
def test_sample_weights_leave_out_bad_samples(factored, samples):
    params, batch = mlp(2, 3, 1), (normal(samples, 2, seed=3), normal(3, 2, seed=4))
    targets, weights = (normal(samples, 1, seed=5), None), (np.arange(samples), np.array([True, False, True]))
    expected = dense([apply, apply], params, batch, targets, True, weights=weights)
    batch, targets = (batch[0].at[0].set(jnp.nan), batch[1]), (targets[0].at[0].set(jnp.inf), None)
    assert_close(
        jitted((apply, apply), center=True)(params, batch, targets, sample_weights=weights), expected
    )


def nearly_singular_problem(samples):
    """A float32 network on a narrow strip, and its exact step as a function of a damping relative to tr F."""
    params = jax.tree.map(np.float32, mlp(2, 12, 1))
    x = np.float32(normal(samples, 2, seed=3)) * np.float32([0.5, 0.05])
    fn = lambda params, x: apply(params, x)[0] - jnp.sin(x[0])
    flat = lambda x: (fn(params, x), ravel_pytree(jax.grad(fn)(params, x))[0])
    t, j = (np.asarray(y, float) / samples**0.5 for y in jax.jit(jax.vmap(flat))(x))
    u, s, vt = np.linalg.svd(j, full_matrices=False)
    trace = np.sum(j**2)
    return fn, params, x, trace, lambda relative: vt.T @ (s / (s**2 + relative * trace) * (u.T @ t))


@pytest.mark.parametrize("samples", [40, 100])
def test_float32_is_right_at_small_dampings(factored, samples):
    """The dampings need a plain solve, iterations and float64 in turn. The `vmap` comes after the `jit`."""
    fn, params, x, trace, exact = nearly_singular_problem(samples)
    relative = np.array([1e-3, 1e-5, 2e-7, 1e-8])
    with jax.enable_x64(False):
        step = jax.jit(
            lambda damping: ravel_pytree(flaxlap.natural_gradient(fn, params, x, damping=damping))[0]
        )
        *steps, undamped = np.asarray(jax.vmap(step)(np.float32([*relative, 0]) * np.float32(trace)))
    for found, expected in zip(steps, map(exact, relative)):
        np.testing.assert_allclose(found, expected, atol=5e-3 * abs(expected).max())
    np.testing.assert_allclose(undamped, exact(1e-9), atol=0.1 * abs(exact(1e-9)).max())


def test_walkers_next_to_a_node_need_no_float64(monkeypatch):
    """A few of J's lines are thousands of times as long as the others, which SPRING's damping must bear."""
    params, x, t = jax.tree.map(np.float32, (mlp(2, 16, 1), normal(40, 2, seed=3), normal(40, seed=4)))
    lengths = np.float32([1e3, 3e2] + [1] * 38)
    fn = lambda params, sample: sample[1] * apply(params, sample[0])[0]
    step = lambda *args: ravel_pytree(jitted(fn, damping=1e-4, center=True)(*args))[0]
    expected = step(*jax.tree.map(np.float64, (params, (x, lengths), t)))
    no_step = dict(enumerate(map(np.zeros_like, jax.tree.leaves(params))))
    monkeypatch.setattr(float64, "call", lambda _: no_step)
    with jax.enable_x64(False):
        found = step(params, (x, lengths), t)
    np.testing.assert_allclose(found, expected, atol=5e-3 * abs(expected).max())


def test_float32_in_chunks_on_a_mesh():
    fn, params, x, trace, exact = nearly_singular_problem(40)
    with jax.enable_x64(False), jax.set_mesh(jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))):
        step = jitted(fn, damping=1e-8 * trace, memory_limit=75_000)(
            params, jax.device_put(x, jax.P("batch"))
        )
    found = ravel_pytree(jax.device_get(step))[0]
    np.testing.assert_allclose(found, exact(1e-8), atol=5e-3 * abs(exact(1e-8)).max())


def test_a_float64_solve_in_a_float32_program_has_a_gradient():
    x = np.float32([[1, 1], [1, 1.0001], [1, 0.9999], [1, 1]])  # The weights 1/2 of four samples are exact.
    first = lambda t: flaxlap.natural_gradient(jnp.dot, jnp.ones(2), x, t, damping=1e-7)[0]
    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(first))(jnp.ones(4))
    j = x.astype(float)
    np.testing.assert_allclose(gradient, np.linalg.solve(j.T @ j + 4e-7 * np.eye(2), j.T)[0], rtol=1e-4)


def temporary_bytes(step, *args):
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_wide_layers_need_no_gradient_for_each_sample():
    params, x = mlp(2, 128, 128, 1), normal(64, 2)
    assert temporary_bytes(jitted(by_forward_laplacian), params, x) < 64 * 128 * 128 * 8


@pytest.mark.parametrize(
    ("sizes", "samples", "limit"), [((2, 40, 40, 1), 23, 150_000), ((2, 3, 1), 203, 20_000)]
)
def test_memory_limit(sizes, samples, limit):
    params, x = mlp(*sizes), normal(samples, 2, seed=3)
    fn = lambda params, x: apply(params, jnp.outer(jnp.arange(1.0, 4.0), x)).sum()
    options = dict(center=True, previous=params, momentum=1.0)
    limited = jitted(fn, memory_limit=limit, **options).lower(params, x).compile()
    assert limited.memory_analysis().temp_size_in_bytes <= limit < temporary_bytes(jitted(fn), params, x)
    assert_close(limited(params, x), dense([fn], params, [x], None, True, params))


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize(("samples", "limit"), [(12, None), (12, 33_000), (60, None)])
def test_sharded_batch(factored, how, samples, limit):
    params, x, t = mlp(2, 6, 2), normal(samples, 2, seed=3), normal(samples, 2, seed=4)
    expected = dense([apply], params, [x], [t], True, params, [np.exp(t[:, 0])])
    options = dict(center=True, momentum=1.0, memory_limit=limit)

    def step(p, x, t, **more):
        return jitted(apply, **options, **more)(p, x, t, previous=p, sample_weights=jnp.exp(t[:, 0]))

    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    if how == "shard_map":
        specs = dict(in_specs=(jax.P(), jax.P("batch"), jax.P("batch")), out_specs=jax.P())
        step = jax.jit(jax.shard_map(functools.partial(step, axis_name="batch"), mesh=mesh, **specs))
    with jax.set_mesh(mesh):
        found = step(params, *jax.device_put((x, t), jax.NamedSharding(mesh, jax.P("batch"))))
    assert_close(jax.device_get(found), expected)


def test_module_and_pytree_with_other_leaves():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)), jnp.sum)
    model.eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    x = normal(5, 2)
    step = jitted(lambda model, x: model(x))(model, x)
    assert jax.tree.structure(step) == jax.tree.structure(params)
    wide = jax.tree.map(lambda p: p.astype(float), params)
    expected = dense([lambda p, x: nnx.merge(graph, p, rest)(x)], wide, [x])
    np.testing.assert_allclose(as_reals(step), expected, atol=1e-5)  # the module is float32

    mixed = {"activation": jnp.sin, "order": jnp.array([1, 0]), "w": normal(2)}
    fn = lambda p, x: p["activation"](p["w"][p["order"]] @ x)
    step = flaxlap.natural_gradient(fn, mixed, x, damping=DAMPING)
    assert step["activation"] is None and not step["order"].any()
    assert_close(step["w"], dense([lambda w, x: jnp.sin(w[::-1] @ x)], mixed["w"], [x]))


X = normal(4, 3, seed=1)
linear = lambda w, x: w @ x - 1


@pytest.mark.parametrize("samples", [2, 4])
def test_no_damping_solves_a_regular_system(samples):
    w, x = normal(3), X[:samples]
    np.testing.assert_allclose(jitted(linear, damping=0)(w, x), np.linalg.pinv(x) @ (x @ w - 1), rtol=1e-9)


@pytest.mark.parametrize("x", [jnp.stack([X[0], X[1], 2 * X[1] - X[0]]), X.at[:, 2].set(X[:, 0] / 3)])
def test_no_damping_solves_a_singular_system_too(x):
    w = normal(3)
    np.testing.assert_allclose(x @ jitted(linear, damping=0)(w, x), x @ np.linalg.pinv(x) @ (x @ w - 1))


@pytest.mark.parametrize(
    ("x", "damping"),
    [
        (X.at[1, 1].set(jnp.nan), 0.1),
        (X[:2] * 1e200, 0.1),
        (X, -1e-3),
        (X, jnp.inf),
    ],
)
def test_bad_system_gives_a_zero_step_or_an_error(x, damping):
    w = normal(3)
    assert not jitted(linear, momentum=0.9)(w, x, damping=damping, previous=w).any()
    with pytest.raises(flaxlap.Error, match=r"natural_gradient_test.py:\d+.* (not finite|not negative)"):
        flaxlap.natural_gradient(linear, w, x, damping=damping)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(fn=None), "Pass a function"),
        (dict(fn=(linear, linear)), "an entry for each"),
        (dict(fn=lambda w, x: jnp.argmax(x)), "no real or complex array"),
        (dict(params=jnp.arange(3)), "holds no real or complex array"),
        (dict(batch=X[:0]), "at least one sample"),
        (dict(targets=jnp.ones((4, 1))), r"batch axis first: \[\(4,\)\]"),
        (dict(damping=jnp.ones(2)), "`damping` is"),
        (dict(momentum=jnp.nan), "`momentum` is nan"),
        (dict(previous=jnp.ones(2)), "`previous` does not match"),
        (dict(sample_weights=jnp.ones((4, 1))), r"array of shape \(4,\)"),
        (dict(sample_weights=[1, 2, -1, 0]), "negative or not finite"),
        (dict(axis_name="batch"), "no `shard_map` binds"),
        (dict(memory_limit="1GB"), "number of bytes"),
        (dict(memory_limit=100), "order 3 needs about"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(flaxlap.Error, match=message):
        flaxlap.natural_gradient(**dict(fn=linear, params=normal(3), batch=X, damping=0.1) | change)
