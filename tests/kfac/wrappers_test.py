"""The optimizers inside optax's wrappers, and under JAX's strict promotion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxlap
from flaxlap.kfac import Optimizer, scale_by_kfac
from tests.kfac.fisher import Model, flat, normal

PARAMS = {"b": normal(3), "v": normal(3, 1, seed=1), "w": normal(2, 3, seed=2)}
X = normal(5, 2, seed=3)


def network(params, x):
    return jnp.tanh(x @ params["w"] + params["b"]) @ params["v"]


kfac = functools.partial(scale_by_kfac, PARAMS, X, fn=network)


def three_steps(transformation):
    """The parameters after three steps, with the parameters themselves as gradients."""

    def step(carry, _):
        params, state = carry
        updates, state = transformation.update(params, state, params, batch=X, model_state=params)
        return (optax.tree.add_scale(params, -0.1, updates), state), None

    return jax.lax.scan(step, (PARAMS, transformation.init(PARAMS)), length=3)[0][0]


def test_injected_settings_inside_other_wrappers():
    schedules = dict(damping=lambda step: 0.5**step, norm_constraint=lambda step: 2.0**step)
    settings = dict(curvature_ema=0.5, inverse_update_period=2, **schedules)
    injected = optax.inject_hyperparams(kfac, static_args="fn")(**settings)
    wrapped = optax.MultiSteps(optax.apply_if_finite(optax.chain(injected), 3), 1)
    np.testing.assert_allclose(flat(three_steps(wrapped)), flat(three_steps(kfac(**settings))), rtol=1e-9)


def test_partition_measures_at_the_newest_values_of_the_other_parameters():
    labels = {"b": "plain", "v": "plain", "w": "kfac"}
    parts = {"kfac": kfac(damping=0.1, curvature_ema=0), "plain": optax.identity(), "idle": kfac(damping=0.1)}
    partition, params = optax.partition(parts, labels), PARAMS
    for _ in range(3):
        # The block of `w` alone, from its inputs and from the gradients at its outputs.
        g = (1 - np.tanh(X @ params["w"] + params["b"]) ** 2) * params["v"][:, 0]
        matrix = np.kron(X.T @ X, g.T @ g) / len(X) ** 2 + 0.1 * np.eye(6)
        updates = params | {"w": np.linalg.solve(matrix, params["w"].ravel()).reshape(2, 3)}
        params = optax.tree.add_scale(params, -0.1, updates)
    np.testing.assert_allclose(flat(three_steps(partition)), flat(params), rtol=1e-9)
    with pytest.warns(flaxlap.EfficiencyWarning, match="hides b, v from K-FAC"):
        jax.eval_shape(lambda: partition.update(PARAMS, partition.init(PARAMS), PARAMS, batch=X))


def test_strict_promotion_changes_no_program():
    def steps(params):
        transformation = kfac(damping=0.1, norm_constraint=0.1)
        model = Model(lambda m, x: network(params | {"w": m.w[...]}, x), w=nnx.Param(params["w"]))
        Optimizer(model, X, learning_rate=0.1, damping=0.1).update(model, nnx.state(model), X)
        return (
            transformation.update(params, transformation.init(params), params, batch=X)[0],
            flaxlap.natural_gradient(network, params, X, damping=0.1, center=True),
            model.w[...],
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = jax.jit(steps).lower(PARAMS).as_text()
    assert strict == jax.jit(steps).lower(PARAMS).as_text()
