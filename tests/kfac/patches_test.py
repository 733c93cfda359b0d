"""Each patch to kfac-jax, through kfac-jax's own interface."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.flatten_util import ravel_pytree

import flaxlap
from flaxlap.kfac import kfac_jax
from tests import oracle


def normal(*shape, seed=0):  # not tests.kfac.fisher's, since this file also runs where NNX cannot be imported
    return jnp.asarray(oracle.normal(seed, *shape))


X = normal(6, 2, seed=1)
DENSE = {"b": normal(3), "w": normal(2, 3)}


def dense(params, x):
    return x @ params["w"] + params["b"]


def estimate(model, params, x=X, updates=1, **options):
    def loss(params, x):
        y = model(params, x)
        kfac_jax.register_normal_predictive_distribution(y, jnp.zeros_like(y), variance=1.0)
        return jnp.sum(y**2)

    estimator = kfac_jax.BlockDiagonalCurvature(loss, default_estimation_mode="fisher_exact", **options)
    key = jax.random.PRNGKey(0)
    state = estimator.init(key, (params, x), None, -1)
    for _ in range(updates):
        state = estimator.update_curvature_matrix_estimate(state, 1.0, 1.0, 0.0, len(x), key, (params, x))
    return estimator, state


def kinds(estimator):
    return [type(block).__name__ for block in estimator.blocks]


def exact_fisher(model, params, x=X):
    vector, unravel = jax.flatten_util.ravel_pytree(params)
    jacobian = jax.jacfwd(lambda v: model(unravel(v), x).ravel())(vector)
    return jacobian.T @ jacobian / len(x)


def test_needs_no_other_package():
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["distrax", "tree", "immutabledict", "kfac_jax"]))
        import flaxlap
        assert not any(name.startswith("flaxlap.kfac") for name in sys.modules)
        import flaxlap.kfac
        assert list(flaxlap.kfac.kfac_jax.utils.per_parameter_norm({"a": [[1.0]]}, "n")) == ["n(a/0/0)"]
    """
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{program}"], check=True)


def test_distributions():
    logits, key = normal(3), jax.random.PRNGKey(0)
    many, soft = jnp.tile(logits, (20_000, 1)), scipy.special.softmax(logits)
    bits, expit = jnp.array([1.0, 0.0, 1.0]), scipy.special.expit(logits)
    cases = [
        (kfac_jax.NormalMeanNegativeLogProbLoss(many, variance=0.25), bits, logits),
        (kfac_jax.MultiBernoulliNegativeLogProbLoss(many), bits, expit),
        (kfac_jax.CategoricalLogitsNegativeLogProbLoss(many), jnp.array(1), soft @ np.arange(3)),
        (kfac_jax.OneHotCategoricalLogitsNegativeLogProbLoss(many), 1 - bits, soft),
    ]
    log_probs = [
        scipy.stats.norm(logits, 0.5).logpdf(bits).sum(),
        scipy.stats.bernoulli(expit).logpmf(bits),
        np.log(soft[1]),
        np.log(soft[1]),
    ]
    for (loss, value, mean), log_prob in zip(cases, log_probs):
        samples = loss.sample(key)
        np.testing.assert_allclose(loss.dist.log_prob(jnp.broadcast_to(value, samples.shape))[0], log_prob)
        np.testing.assert_allclose(samples.mean(0), mean, atol=0.03)  # 5 standard errors
    np.testing.assert_allclose(cases[0][0].sample(key).std(0), 0.5, atol=0.02)


@pytest.mark.parametrize("names", ["bw", "wb"])
def test_blocks_equal_the_exact_fisher(names):
    params = [DENSE[name] for name in names]
    model = lambda params, x: dense(dict(zip(names, params)), x)
    estimator, state = estimate(model, params)
    np.testing.assert_allclose(estimator.to_dense_matrix(state), exact_fisher(model, params), atol=1e-12)


def test_matches_a_normalisation_layer():
    def model(params, x):
        return x * (jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * params["scale"]) + params["shift"]

    params = {"scale": normal(2), "shift": normal(2, seed=2)}
    estimator, state = estimate(model, params)
    assert kinds(estimator) == ["ScaleAndShiftDiagonal"]
    np.testing.assert_allclose(
        np.diag(estimator.to_dense_matrix(state)), np.diag(exact_fisher(model, params))
    )


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint, lambda f: jax.jit(jax.checkpoint(f))])
def test_layers_in_calls_keep_their_blocks(call):
    estimator, state = estimate(call(dense), DENSE)
    np.testing.assert_allclose(estimator.to_dense_matrix(state), exact_fisher(dense, DENSE), atol=1e-12)


def tagged_dense(params, x):
    return kfac_jax.register_dense(dense(params, x), x, params["w"], params["b"])


@pytest.mark.parametrize("layer", [dense, tagged_dense])
@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: jax.lax.scan(lambda h, _: (jnp.tanh(f(h)[:, :2]), None), x, length=2)[0],
        lambda f, x: jax.lax.cond(x.sum() < 100, f, lambda x: jnp.ones((len(x), 3)), x),
    ],
)
def test_parameters_in_loops_and_branches_are_generic(around, layer):
    model = lambda params, x: around(lambda h: layer(params, h), x)
    with pytest.warns(flaxlap.EfficiencyWarning, match=r"only diagonal blocks for params\['w'\]"):
        estimator, state = estimate(model, DENSE, X[:1])
    assert kinds(estimator) == ["NaiveDiagonal"] * 2
    expected = np.diag(exact_fisher(model, DENSE, X[:1]))
    np.testing.assert_allclose(np.diag(estimator.to_dense_matrix(state)), expected, atol=1e-12)


def small_wave_function(params, r):
    """It has a repeated layer, a tagged one, a scale, and a parameter that is read twice."""
    h = jnp.tanh(dense(params["electrons"], r)).sum(0) * params["scale"]
    h = jnp.tanh(tagged_dense(params["tagged"], h[:2] * params["twice"] + params["twice"]))
    return h @ params["last"]


@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize(
    "over",
    [
        lambda f: lambda x: jax.lax.map(f, x, batch_size=2),
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: flaxlap.chunked_vmap(f, chunk_size=2),
    ],
    ids=["remainder", "single_samples", "padding"],
)
def test_a_chunked_batch_has_the_blocks_of_the_whole(over):
    params = dict(electrons=DENSE, tagged=DENSE, scale=normal(3), twice=normal(2), last=normal(3, 1))

    def blocks_and_matrix(over):
        found = []

        @jax.jit
        def matrix(params, x):
            model = lambda params, x: over(lambda r: small_wave_function(params, r))(x)
            estimator, state = estimate(model, params, x)
            found.extend(kinds(estimator))
            return estimator.to_dense_matrix(state)

        return found, matrix(params, normal(5, 3, 2))

    (whole_kinds, whole), (chunked_kinds, chunked) = map(blocks_and_matrix, (jax.vmap, over))
    assert chunked_kinds == whole_kinds and whole_kinds.count("NaiveDiagonal") == 1
    np.testing.assert_allclose(chunked, whole, atol=1e-12)


def test_a_map_that_is_not_over_the_batch_warns():
    model = lambda params, x: jax.lax.map(lambda h: dense(params, h), jnp.stack([x, 2 * x])).sum(0)
    with pytest.warns(flaxlap.EfficiencyWarning, match="only diagonal blocks"):
        assert kinds(estimate(model, DENSE, updates=0)[0]) == ["NaiveDiagonal"] * 2


def test_manual_tag_on_an_input_of_the_graph():
    def model(params, x):  # the caller has applied both layers, at zero, to x
        x = kfac_jax.register_scale_and_shift(x, x, shift=params[0])
        return jnp.sin(kfac_jax.register_scale_and_shift(x, x, shift=params[1]))

    estimator, state = estimate(model, [jnp.zeros(2), jnp.zeros(2)])
    np.testing.assert_allclose(
        np.diag(estimator.to_dense_matrix(state)), np.tile((np.cos(X) ** 2).mean(0), 2)
    )


def one_step(model, params, x, **options):
    def loss(params, x):
        y = model(params, x).reshape(len(x), -1)
        kfac_jax.register_normal_predictive_distribution(y, jnp.ones_like(y), variance=1.0)
        return jnp.mean((y - 1) ** 2)

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss), 0.0, num_burnin_steps=0, estimation_mode="fisher_exact", **options
    )
    key, params = jax.random.PRNGKey(0), jax.tree.map(jnp.copy, params)
    state = optimizer.init(params, key, x)
    settings = dict(learning_rate=0.1, damping=0.01, momentum=0.0, global_step_int=0)
    return optimizer.step(params, state, key, batch=x, **settings)[:2]


@pytest.mark.parametrize("x", [X, X[:, None]])
def test_identity_init(x):
    estimator, state = estimate(dense, DENSE, x, updates=0, identity_init=True)
    np.testing.assert_array_equal(estimator.to_dense_matrix(state), np.eye(9))
    _, state = one_step(dense, DENSE, x, identity_init=True, curvature_ema=1.0)
    rows = np.column_stack([x.reshape(-1, 2), np.ones(6)])
    inputs = state.estimator_state.blocks_states[0].factors[0].value
    np.testing.assert_allclose(inputs, (np.eye(3) + rows.T @ rows / len(x)) / 2)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1e-37])
@pytest.mark.parametrize("order", [1, 2])
def test_tiny_factors_give_the_damping_alone(size, order):
    factors = (size * jnp.eye(n, dtype=jnp.float32) for n in (3, order))
    inverses = kfac_jax.utils.pi_adjusted_kronecker_inverse(*factors, damping=0.01)
    np.testing.assert_allclose(jnp.kron(*inverses), 100 * np.eye(3 * order), rtol=1e-5)


def test_layer_before_a_zero_layer_steps_finitely():
    model = lambda params, x: jnp.tanh(dense(params, x)).sum(1) @ params["zero"]
    params, _ = one_step(model, DENSE | {"zero": jnp.zeros((3, 1))}, X.reshape(3, 2, 2))
    assert np.isfinite(ravel_pytree(params)[0]).all() and np.all(params["zero"] != 0)


def test_tags_pass_through_forward_laplacian():
    def model(x, tags):
        h = jnp.tanh((tagged_dense if tags else dense)(DENSE, jnp.sin(x)))
        if tags:
            h = kfac_jax.register_scale_and_shift(h, x, shift=kfac_jax.register_generic(DENSE["b"]))
            h = h + kfac_jax.register_scale_and_shift(jnp.zeros_like(h), x, shift=DENSE["b"])
            kfac_jax.register_squared_error_loss(h, jnp.cos(h))
            [h] = kfac_jax.layers_and_loss_tags.loss_tag.bind(h, jnp.cos(h), meta=meta)
        return jnp.sum(h**2)

    meta = kfac_jax.layers_and_loss_tags.LossMetaData(
        loss_class=kfac_jax.NormalMeanNegativeLogProbLoss,
        parameter_dependants=("mean",),
        parameter_independants=("targets",),
        argument_names=("mean", "targets"),
    )
    tagged = flaxlap.forward_laplacian(lambda x: model(x, True))
    plain = flaxlap.forward_laplacian(model)(X, False)
    np.testing.assert_allclose(ravel_pytree(tagged(X))[0], ravel_pytree(plain)[0], rtol=1e-12)
    np.testing.assert_allclose(jax.vmap(tagged)(X[None]).laplacian, tagged(X).laplacian, rtol=1e-12)
    assert str(jax.make_jaxpr(tagged)(X)).count("layer_tag") == 4  # on the values alone


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("devices", [0, 1, 2])
def test_get_first_uses_nothing_deprecated(devices):
    rows = jnp.arange(3.0 * max(devices, 1)).reshape(-1, 3)
    placed = jax.pmap(lambda row: row)(rows) if devices else rows
    np.testing.assert_array_equal(kfac_jax.utils.get_first(placed), rows[0], strict=True)


def test_an_array_that_is_already_on_a_mesh_can_be_replicated():
    mesh = jax.sharding.Mesh(jax.local_devices(), ("walkers",))
    copies = kfac_jax.utils.replicate_all_local_devices(jax.device_put(X, jax.NamedSharding(mesh, jax.P())))
    total = jax.pmap(lambda x: jax.lax.psum(x, "walkers"), "walkers")(copies)
    np.testing.assert_allclose(total, np.stack([mesh.size * X] * mesh.size))
