"""The step, its options, its state, and the optax transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import flaxlap
from flaxlap.kfac import Optimizer, scale_by_kfac
from tests.kfac.fisher import Model, exact_fisher, flat, linear, normal, random_like, stacked, step_of

MIX = normal(3, 2, seed=5)
BATCHES = [normal(5, 2, seed=seed) for seed in range(4)]
X = BATCHES[0]


def simple():
    """K-FAC is exact for it, and its Fisher matrix does not depend on its parameters."""
    return Model(
        lambda m, x: (m.layer(x) @ MIX, m.scale[...] * x[0]),
        layer=linear(2, 3),
        scale=nnx.Param(jnp.ones(())),
    )


def network():
    def forward(m, x):
        return m.out(m.norm(jnp.tanh(m.layers[1](m.layers[0](x)))) * m.scale[...]).sum()

    layers, norm = nnx.List([linear(2, 3), linear(3, 3, 1)]), nnx.LayerNorm(3, rngs=nnx.Rngs(0))
    return Model(forward, layers=layers, norm=norm, out=linear(3, 1), scale=nnx.Param(jnp.ones(3)))


def gradient(model, x):
    return nnx.grad(lambda model: jnp.mean((jax.vmap(model)(x) - 1) ** 2))(model)


@nnx.jit
def train_step(model, optimizer, x):
    optimizer.update(model, gradient(model, x), x)


@pytest.fixture(scope="module")
def fishers():
    return [exact_fisher(simple(), x) for x in BATCHES]


def test_schedules_average_constraint_and_momentum(fishers):
    rate, damping, limit = (lambda t: 1 / (1 + t)), (lambda t: 0.1 + t), (lambda t: 0.5 * 100.0**t)
    model, move, bound = simple(), 0, []
    optimizer = Optimizer(
        model, X, learning_rate=rate, damping=damping, norm_constraint=limit, momentum=0.5, curvature_ema=0.8
    )
    for t, x in enumerate(BATCHES[:3]):
        grads = random_like(nnx.state(model), t)
        matrix = np.average(fishers[: t + 1], 0, 0.8 ** np.arange(t, -1, -1)) + damping(t) * np.eye(10)
        step = -rate(t) * np.linalg.solve(matrix, flat(grads))
        bound.append(step @ matrix @ step > limit(t))
        move = 0.5 * move + step * min(1, (limit(t) / (step @ matrix @ step)) ** 0.5)
        np.testing.assert_allclose(
            step_of(optimizer, model, grads, x), move, rtol=1e-6
        )  # 1 / (1 + t) is float32
    assert bound == [True, False, False]


def test_inverse_update_period(fishers):
    model = simple()
    optimizer = Optimizer(model, X, learning_rate=1, damping=0.1, curvature_ema=0, inverse_update_period=3)
    grads = random_like(nnx.state(model))
    for x, used in zip(BATCHES, [0, 0, 0, 3]):
        expected = -np.linalg.solve(fishers[used] + 0.1 * np.eye(10), flat(grads))
        np.testing.assert_allclose(step_of(optimizer, model, grads, x)[:9], expected[:9], rtol=1e-9)


@pytest.mark.parametrize("option", ["identity_init", "factored_damping"])
def test_options_for_the_factors(option):
    model = Model(lambda m, x: m.layer(x) @ MIX, layer=linear(2, 3, use_bias=False))
    a, g = X.T @ X / len(X), MIX @ MIX.T
    if option == "identity_init":  # each of the two outputs gives a row
        matrix = np.kron((0.9 * np.eye(2) + 0.2 * a) / 1.1, 0.9 * np.eye(3) + 0.1 * g) + 0.04 * np.eye(6)
    else:
        pi = (np.trace(a) / 2 / (np.trace(g) / 3)) ** 0.5
        matrix = np.kron(a + 0.2 * pi * np.eye(2), g + 0.2 / pi * np.eye(3))
    optimizer = Optimizer(model, X, learning_rate=1, damping=0.04, curvature_ema=0.9, **{option: True})
    grads = random_like(nnx.state(model))
    np.testing.assert_allclose(step_of(optimizer, model, grads, X), -np.linalg.solve(matrix, flat(grads)))


@pytest.mark.parametrize("factored", [False, True])
def test_degenerate_layers_are_damped_alone(factored):
    def forward(m, x):
        rows = jnp.stack([x, -x])
        dead, faint = nnx.relu(m.dead(rows) - 100).sum(), 1e-18 * m.faint(1e-18 * rows).sum()
        return m.zero(jnp.tanh(m.before(rows))).sum() + dead + faint

    parts = {name: linear(2, 3, param_dtype=jnp.float32) for name in ("before", "dead", "unused")}
    parts["faint"] = linear(2, 1, param_dtype=jnp.float32, use_bias=False)
    model = Model(
        forward, zero=linear(3, 1, param_dtype=jnp.float32, kernel_init=nnx.initializers.zeros), **parts
    )
    x, grads = X.astype(jnp.float32), random_like(nnx.state(model))
    optimizer = Optimizer(model, x, learning_rate=1, damping=0.1, factored_damping=factored)
    step = step_of(optimizer, model, grads, x)
    assert step.dtype == np.float32 and np.all(step[-4:] != 0) and np.isfinite(step).all()
    np.testing.assert_allclose(step[:-4], -10 * flat(grads)[:-4], rtol=1e-4)


def test_zero_gradient_under_a_constraint_is_a_step():
    model = simple()
    optimizer = Optimizer(model, X, learning_rate=1, damping=0.1, norm_constraint=0.1)
    assert not step_of(optimizer, model, jax.tree.map(jnp.zeros_like, nnx.state(model)), X).any()
    assert (optimizer.step[...], optimizer.skipped[...]) == (1, 0)


def test_non_finite_steps_change_nothing_and_are_counted():
    model = simple()
    options = dict(learning_rate=0.1, damping=0.1, momentum=0.5, inverse_update_period=2)
    optimizer, grads = Optimizer(model, X, **options), random_like(nnx.state(model))
    optimizer.update(model, grads, X)
    snapshot = lambda: flat(nnx.state((model, optimizer), nnx.Not(nnx.PathContains("skipped"))))
    before, spoilt = snapshot(), jax.tree.map(lambda g: g * jnp.inf if g.ndim == 1 else g, grads)
    for count, bad in enumerate([(spoilt, X), (grads, X.at[2, 1].set(jnp.nan)), (grads, X * 1e200)], 1):
        optimizer.update(model, *bad)
        np.testing.assert_array_equal(snapshot(), before)
        assert optimizer.skipped[...] == count
    assert str(optimizer).startswith("K-FAC at step 1, 3 skipped")


def test_resumes_from_orbax_bit_for_bit(tmp_path):
    rate = optax.linear_schedule(0.1, 0.01, 4)

    def fresh():
        model = network()
        options = dict(damping=0.1, momentum=0.5, norm_constraint=0.1, inverse_update_period=3)
        return {"model": model, "optimizer": Optimizer(model, X, learning_rate=rate, **options)}

    def run(both, batches):
        for x in batches:
            train_step(both["model"], both["optimizer"], x)
        return flat(nnx.state(both))

    first, second = fresh(), fresh()
    halfway = run(first, BATCHES[:2])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(first))
        checkpointer.wait_until_finished()
        nnx.update(second, checkpointer.restore(tmp_path / "state", nnx.state(second)))
    end = run(first, BATCHES[2:])
    assert first["optimizer"].step[...] == 4 and np.any(end != halfway)
    assert run(second, BATCHES[2:]).tobytes() == end.tobytes()


def test_format_of_the_state():
    """Old checkpoints hold exactly this. A change needs a way to read them."""
    layers = nnx.List([nnx.Embed(4, 2, rngs=nnx.Rngs(0)), stacked(lambda key: linear(2, 1, key), 5)])
    forward = lambda m, x: nnx.vmap(lambda layer: layer(m.layers[0](x)))(m.layers[1]) * m.scale[...]
    model = Model(forward, layers=layers, scale=nnx.Param(jnp.ones(6)))
    optimizer = Optimizer(model, jnp.arange(3), learning_rate=0.1, damping=0.1, momentum=0.9)
    found = {"/".join(map(str, path)): x.shape for path, x in nnx.to_flat_state(nnx.state(optimizer))}
    embed = dict(inputs=(4,), input_eigenvalues=(4,), rows=())
    embed |= dict(outputs=(2, 2), output_eigenvalues=(2,), output_eigenvectors=(2, 2))
    dense = dict(inputs=(5, 3, 3), input_eigenvalues=(5, 3), input_eigenvectors=(5, 3, 3), rows=(5,))
    dense |= dict(outputs=(5, 1, 1), output_eigenvalues=(5, 1), output_eigenvectors=(5, 1, 1))
    assert found == {
        **dict.fromkeys(["step", "skipped", "weight"], ()),
        **{f"curvature/layers/0/embedding/{name}": shape for name, shape in embed.items()},
        **{f"curvature/layers/1/kernel/{name}": shape for name, shape in dense.items()},
        "curvature/scale/diagonal": (6,),
        "velocity/layers/0/embedding": (4, 2),
        "velocity/layers/1/kernel": (5, 2, 1),
        "velocity/layers/1/bias": (5, 1),
        "velocity/scale": (6,),
    }


def test_other_state_and_narrow_parameters():
    def forward(m, x):
        m.calls[...] += 1
        return m.layer(m.dropout(x)).sum()

    dropout, calls = nnx.Dropout(0.1, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros((), int))
    model = Model(forward, layer=linear(2, 3, param_dtype=jnp.bfloat16), dropout=dropout, calls=calls)
    optimizer, kernel = Optimizer(model, X, learning_rate=1, damping=0.1), model.layer.kernel[...]
    optimizer.update(model, random_like(nnx.state(model, nnx.Param)), X)
    assert model.layer.kernel.dtype == jnp.bfloat16 and np.any(model.layer.kernel[...] != kernel)
    assert optimizer.curvature["layer"]["kernel"]["inputs"].dtype == jnp.float32
    assert model.calls[...] == 0 == model.dropout.rngs.count[...]


def test_optax_chain_equals_the_optimizer():
    ours, theirs = network(), flaxlap.intercept(network())
    options = dict(damping=0.1, inverse_update_period=2, norm_constraint=lambda step: 1e-3 * 100.0**step)
    optimizer = Optimizer(ours, X, learning_rate=0.1, momentum=0.5, **options)
    chain = optax.chain(optax.scale(-0.1), scale_by_kfac(theirs, X, **options), optax.trace(0.5))
    chained = nnx.Optimizer(theirs, chain, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, x: optimizer.update(model, gradient(model, x), batch=x))
    for x in BATCHES[:3]:
        train_step(ours, optimizer, x)
        step(theirs, chained, x)
    np.testing.assert_allclose(
        flat(nnx.state(theirs)), flat(nnx.state(ours)), rtol=1e-5
    )  # LayerNorm is float32


def test_a_variable_of_several_arrays_keeps_them_apart():
    forward = lambda m, x: m.w[...] * m.pair.get_value()[0] * x + m.pair.get_value()[1]
    model = Model(forward, w=nnx.Param(jnp.ones(())), pair=nnx.Variable((jnp.array(3.0), jnp.array(5.0))))
    x, params = jnp.ones(2), nnx.state(model, nnx.Param)
    transformation = scale_by_kfac(model, x, damping=1.0)
    state = transformation.init(params)
    assert flat(transformation.update(params, state, params, batch=x, model_state=nnx.state(model))[0]) == 0.1


def test_optax_reads_newer_state_and_skips():
    model = Model(
        lambda m, x: m.gain[...] * m.w[...] * x, w=nnx.Param(jnp.ones(())), gain=nnx.Variable(jnp.ones(()))
    )
    x, params = jnp.ones(2), nnx.state(model, nnx.Param)
    transformation = scale_by_kfac(model, x, damping=1.0)
    state = transformation.init(params)
    model.gain[...] = 3.0
    assert flat(transformation.update(params, state, params, batch=x)[0]) == 1 / 2
    assert (
        flat(transformation.update(params, state, params, batch=x, model_state=nnx.state(model))[0]) == 1 / 10
    )
    updates, after = transformation.update(params, state, params, batch=x * jnp.nan)
    assert flat(updates) == 0
    np.testing.assert_array_equal(flat(after), flat(state | {"skipped": 1}))
    with pytest.raises(flaxlap.Error, match="batch=batch"):
        transformation.update(params, state, params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model=jnp.sin), "nnx.Module"),
        (dict(model=Model(None, count=nnx.Param(jnp.arange(2)))), "count is not"),
        (dict(batch=(X, X[1:])), "same leading axis"),
        (dict(batch=1.0), "same leading axis"),
        (dict(batch=X[:0]), "at least one sample"),
        (dict(wrt=nnx.BatchStat), "selects no variable"),
        (dict(fn=lambda model, x: None), "no real or complex array"),
        (dict(damping=-1.0), "damping=-1.0"),
        (dict(damping=0), "positive damping"),
        (dict(damping=lambda step: -10.0), "-10.0 in float64 at step 0"),
        (dict(damping=1e-60, model=nnx.Linear(2, 1, rngs=nnx.Rngs(0))), "0.0 in float32"),
        (dict(learning_rate="fast"), "learning_rate='fast'"),
        (dict(norm_constraint=float("nan")), "norm_constraint=nan"),
        (dict(curvature_ema=1.0), "curvature_ema=1.0"),
        (dict(inverse_update_period=0), "at least 1"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(flaxlap.Error, match=message):
        Optimizer(**dict(model=simple(), batch=X, learning_rate=0.1, damping=0.1) | change)


def test_errors_name_the_users_line():
    for build in (scale_by_kfac, functools.partial(Optimizer, learning_rate=0.1)):
        for bad in (dict(damping=0.0), dict(damping=0.1, curvature_ema=2)):
            with pytest.raises(flaxlap.Error, match=r"at \S*optimizer_test.py:\d+\. "):
                build(simple(), X, **bad)


@pytest.mark.parametrize("factored", [False, True])
def test_no_step_on_damping_that_is_not_positive(factored):
    model = simple()
    grads, options = nnx.state(simple()), dict(factored_damping=factored)
    options["damping"] = lambda step: jnp.array([0.1, 0.0, -10.0])[step]
    optimizer = Optimizer(model, X, learning_rate=0.1, **options)
    transformation = scale_by_kfac(model, X, **options)
    for step in range(3):
        optimizer.step[...] = step
        assert step_of(optimizer, model, grads, X).any() == (step == 0)
        assert optimizer.skipped[...] == step
        state = transformation.init(grads) | {"step": jnp.int32(step)}
        updates, state = transformation.update(grads, state, grads, batch=X)
        assert flat(updates).any() == (step == 0) and state["skipped"] == (step > 0)


def test_complex_gradients_of_real_parameters_are_refused():
    model = simple()
    params, transformation = nnx.state(model), scale_by_kfac(model, X, damping=0.1)
    grads = jax.tree.map(lambda p: 1j * p, params)
    with pytest.raises(flaxlap.Error, match=r"complex gradient .* layer/bias at .*optimizer_test.py"):
        Optimizer(model, X, learning_rate=0.1, damping=0.1).update(model, grads, X)
    with pytest.raises(flaxlap.Error, match="complex gradient"):
        transformation.update(grads, transformation.init(params), params, batch=X)


def test_optimizer_built_under_jit_holds_its_arrays_as_data():
    options = dict(learning_rate=0.1, damping=optax.linear_schedule(0.1, 0.01, 5), momentum=0.5)
    build = lambda model: Optimizer(model, X, **options)
    with jax.checking_leaks():
        built = jax.jit(build)(simple())
    np.testing.assert_array_equal(flat(built), flat(build(simple())))


def test_bad_updates():
    model = simple()
    optimizer, grads = Optimizer(model, X, learning_rate=0.1, damping=0.1), nnx.state(model)
    with pytest.raises(flaxlap.Error, match="parameters at scale"):
        optimizer.update(model, {"layer": grads["layer"]}, X)
    with pytest.raises(flaxlap.Error, match="differs from the one"):
        optimizer.update(network(), grads, X)
    model.forward = lambda m, x: x @ jnp.sin(m.layer.kernel[...])
    with pytest.raises(flaxlap.Error, match="uses layer/kernel in another way"):
        optimizer.update(model, grads, X)
