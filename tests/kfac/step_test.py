"""K-FAC steps on one device and on several. This file runs on every supported JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import flaxlap
from flaxlap.kfac import Optimizer, kfac_jax
from tests.kfac.fisher import flat, linear, normal, stacked


class Net(nnx.Module):
    def __init__(self):
        self.first = linear(2, 3)
        self.stack = stacked(lambda key: linear(3, 3, key), 2)
        self.query = linear(2, 3, 3)
        self.decay = nnx.Param(jnp.array([0.3, -0.2, 0.1]))

    def __call__(self, x):
        step = nnx.scan(lambda h, layer: jnp.tanh(layer(h)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        h = step(self.first(x), self.stack) * self.query(np.ones(2))  # a constant of the jaxpr
        return jnp.sum(h * jnp.exp(1j * self.decay[...]))


def train(place=lambda x: x, wrap=lambda step: step, axis_name=None):
    model, batch = Net(), place(normal(8, 2, 2))
    optimizer = Optimizer(
        model, batch, learning_rate=0.1, damping=0.01, norm_constraint=0.01, axis_name=axis_name
    )

    def loss(model, x):
        local = jnp.mean(abs(nnx.vmap(lambda m, x: m(x), in_axes=(None, 0))(model, x) - 1) ** 2)
        return jax.lax.pmean(local, axis_name) if axis_name else local

    def step(state, x):
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, nnx.grad(loss)(model, x), x)
        return nnx.state((model, optimizer))

    graph, state = nnx.split((model, optimizer))
    compiled = jax.jit(wrap(step)).lower(state, batch).compile()
    assert "all-gather" not in compiled.as_text()
    nnx.update((model, optimizer), compiled(state, batch))
    assert (optimizer.step[...], optimizer.skipped[...]) == (1, 0)
    assert optimizer.blocks["stack", "kernel"] == "dense"
    return flat(nnx.state(model))


@pytest.fixture(scope="module")
def one_device():
    return train()


def test_steps_on_one_device(one_device):
    assert np.all(one_device != flat(nnx.state(Net())))


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
def test_steps_alike_on_several_devices(one_device, how):
    mesh = jax.make_mesh((4,), ("walkers",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    place = lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("walkers")))
    by_hand = jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("walkers")), out_specs=jax.P())
    with jax.set_mesh(mesh):
        result = train(place, by_hand, "walkers") if how == "shard_map" else train(place)
    np.testing.assert_allclose(result, one_device, rtol=1e-9)


def test_unbound_axis_name_is_an_error():
    model, batch = linear(2, 1), normal(4, 2)
    optimizer = Optimizer(model, batch, learning_rate=0.1, damping=0.1, axis_name="walkers")
    with pytest.raises(flaxlap.Error, match="no `shard_map` binds"):
        optimizer.update(model, nnx.state(model), batch)


def test_kfac_jax_steps_alike_on_one_device_and_several():
    def loss(params, x):
        # Some devices see more ignored rows than others.
        h = jnp.tanh(x @ params["w"] + params["b"]) * (x[..., :1] > 0)
        y = h.sum(1) @ params["v"] * params["scale"]
        kfac_jax.register_squared_error_loss(y, jnp.ones_like(y))
        return jnp.mean((y - 1) ** 2)

    start = {"w": normal(2, 3), "b": normal(3), "v": normal(3, 1), "scale": jnp.array(0.7)}
    results = []
    for several in (False, True):
        optimizer = kfac_jax.Optimizer(
            jax.value_and_grad(loss),
            0.0,
            num_burnin_steps=0,
            estimation_mode="ggn_exact",
            multi_device=several,
        )
        params, key, batch = jax.tree.map(jnp.copy, start), jax.random.PRNGKey(0), normal(8, 3, 2, seed=1)
        if several:
            params, key = kfac_jax.utils.replicate_all_local_devices((params, key), optimizer.pmap_axis_name)
            batch = np.asarray(batch).reshape(4, 2, 3, 2)
        step = functools.partial(optimizer.step, learning_rate=0.1, damping=0.01, momentum=0.0)
        params, *_ = step(params, optimizer.init(params, key, batch), key, batch=batch, global_step_int=0)
        results.append({name: np.asarray(x)[-1] if several else x for name, x in params.items()})
    assert np.all(flat(results[0]) != flat(start))
    for name in ("w", "b", "v"):  # kfac-jax's generic block squares each device's summed gradient
        np.testing.assert_allclose(results[1][name], results[0][name], rtol=1e-9)
