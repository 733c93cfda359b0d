"""`GaussNewton` on small problems whose minimum is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import flaxlap
from flaxlap._src.optimizers import gauss_newton


def run(solver, params, batch, steps):
    """The last parameters, and the loss after each step."""

    def step(carry, _):
        params, state = solver.step(*carry, batch)
        return (params, state), state.loss

    (params, _), losses = jax.lax.scan(step, (params, solver.init(params)), length=steps)
    return params, np.asarray(losses)


def loss_of(fn, params, batch):
    return jnp.sum(abs(jax.vmap(fn, (None, 0))(params, batch)) ** 2) / len(batch)


@pytest.mark.parametrize(("has_x64", "least_loss"), [(True, 1e-14), (False, 1e-10)])
def test_solves_a_boundary_value_problem(has_x64, least_loss):
    def u(params, x):
        return jnp.tanh(x * params["w"] + params["b"]) @ params["v"]

    def interior(params, x):
        return flaxlap.forward_laplacian(u, 1)(params, x).laplacian + jnp.sin(x)

    with jax.enable_x64(has_x64):
        params = dict(zip("wbv", jnp.asarray(np.random.default_rng(0).normal(size=(3, 6)))))
        solver = flaxlap.GaussNewton((interior, lambda params, x: u(params, x) - jnp.sin(x)))
        params, losses = run(solver, params, (jnp.linspace(-1, 1, 24), jnp.array([-1.0, 1.0])), 100)
        x = jnp.linspace(-1, 1, 17)
        np.testing.assert_allclose(u(params, x[:, None]), np.sin(x), atol=least_loss**0.5)
    assert np.all(np.diff(losses) <= 0) and losses[-1] < least_loss


def test_acceleration_follows_a_curved_valley(monkeypatch):
    valley = lambda p, _: jnp.stack([1000 * (p[1] - p[0] ** 2), 1 - p[0]])
    last_loss = lambda: run(flaxlap.GaussNewton(valley), jnp.array([-1.2, 1.0]), jnp.ones(1), 30)[1][-1]
    assert last_loss() < 1e-20
    monkeypatch.setattr(gauss_newton, "_MOST_CORRECTIONS", 0)
    assert last_loss() > 1e-2


def test_refuses_a_step_that_is_lower_only_by_luck():
    """The plain step ends on a plateau that is a little lower, and from which no later step would return."""
    solver = flaxlap.GaussNewton(lambda p, _: jnp.where(p > 5, 0.99, jnp.exp(p) - 1))
    end, losses = run(solver, jnp.array(-5.0), jnp.ones(1), 20)
    assert abs(end) < 1e-9 and losses[-1] < 1e-18


def test_resolves_a_direction_below_the_rounding_of_a_steep_one():
    """The two squared slopes are 1e20 apart, which is more than float64 holds."""
    solver = flaxlap.GaussNewton(lambda p, slopes: slopes * (p - 1))
    end, _ = run(solver, jnp.zeros(2), jnp.array([[1e5, 1e-5]]), 60)
    np.testing.assert_allclose(end, 1, rtol=1e-9)


def test_takes_back_steps_that_are_not_finite_and_ignores_the_units_of_the_loss():
    """The plain step from 100 would end below zero, where the logarithm is NaN."""
    solver = flaxlap.GaussNewton(lambda p, unit: unit * jnp.log(p))
    units = 2.0 ** jnp.array([[0], [-40], [40]])
    ends, losses = jax.vmap(
        lambda unit: jax.lax.scan(
            lambda carry, _: (solver.step(*carry, unit), carry[1].loss),
            (100.0, solver.init(100.0)),
            length=15,
        )
    )(units)
    np.testing.assert_allclose(ends[0], 1, rtol=1e-12)
    assert np.all(np.diff(losses[0]) <= 0)
    np.testing.assert_array_equal(losses / units**2, np.tile(losses[0], (3, 1)))


def wave(params, x):
    return params["size"] * jnp.exp(1j * x @ params["k"]) - (1 + 2j) * jnp.exp(0.3j * x.sum())


WAVE = {"size": np.complex128(1), "k": np.zeros(8)}


def points(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 8))


@pytest.mark.parametrize(("samples", "how"), [(4, "shard_map"), (32, "explicit"), (4, "automatic")])
def test_steps_alike_in_chunks_on_a_mesh(samples, how):
    x, whole = points(samples), flaxlap.GaussNewton(wave)
    expected, state = whole.step(WAVE, whole.init(WAVE), x)
    np.testing.assert_allclose(state.loss, loss_of(wave, expected, x), rtol=1e-9)
    assert state.loss < loss_of(wave, WAVE, x)
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    step = flaxlap.GaussNewton(wave, "batch" if how == "shard_map" else None, memory_limit=12_000).step
    if how == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("batch")), out_specs=jax.P())
    with jax.set_mesh(mesh):
        found = jax.jit(step)(WAVE, whole.init(WAVE), jax.device_put(x, jax.P("batch")))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-7), found, (expected, state))


def test_a_module_resumes_from_a_checkpoint(tmp_path):
    model = nnx.Sequential(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), jnp.tanh, jnp.sum)
    solver, x = flaxlap.GaussNewton(lambda model, x: model(x) - jnp.sin(x[0])), np.float32(points(30))
    before = np.array(model.layers[0].kernel[...])
    moved, state = solver.step(model, solver.init(model), x)
    assert type(moved) is type(model) and np.all(moved.layers[0].kernel[...] != before)
    np.testing.assert_array_equal(model.layers[0].kernel[...], before)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", solver.init(model))
    assert solver.step(moved, restored, -x)[1] == solver.step(moved, state, -x)[1]


def test_a_start_that_is_not_finite():
    def boundary(p, x):
        return jnp.sqrt(p * x)

    solver, ones = flaxlap.GaussNewton((jnp.subtract, boundary)), jnp.ones(2)
    state = solver.init(2.0)
    with pytest.raises(flaxlap.Error, match=r"term 1, `boundary`, is nan .*gauss_newton_test.py"):
        solver.step(2.0, state, (ones, -ones))
    with pytest.raises(flaxlap.Error, match="its derivative by the parameters is not"):
        solver.step(0.0, state, (ones, ones))
    params, state = jax.jit(solver.step)(2.0, state, (ones, -ones))
    assert params == 2 and np.isnan(state.loss)
    assert solver.step(params, state, (ones, ones))[1].loss < 3


def test_bad_arguments():
    with pytest.raises(flaxlap.Error, match="Pass a function"):
        flaxlap.GaussNewton(None)
    with pytest.raises(flaxlap.Error, match="number of bytes"):
        flaxlap.GaussNewton(wave, memory_limit="1GB")
    with pytest.raises(flaxlap.Error, match="got a dict for its state"):
        flaxlap.GaussNewton(wave).step(WAVE, {}, points(2))
