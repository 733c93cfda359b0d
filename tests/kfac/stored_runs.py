"""Two short runs. `python -m tests.kfac.stored_runs FOLDER` at commit 744598d wrote `stored_runs.zip`."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import nnx

from flaxlap.kfac import Optimizer
from tests.kfac.fisher import Model, linear, normal, stacked

X = normal(6, 3, 2, seed=1)


def stock_layers():
    """No kind of block differs from that commit's, except in name."""

    def forward(m, x):
        h = m.conv(x) + m.embed(jnp.argmax(x, 1))
        h = jnp.tanh(m.einsum(m.norm(h)) + m.general(h)).sum(1)
        h = nnx.scan(lambda h, layer: jnp.sin(layer(h)), out_axes=nnx.Carry)(h, m.stack)
        h = nnx.vmap(lambda layer: layer(h))(m.ensemble)
        return m.last(jnp.sin(m.bare(h) + m.shift[...]).sum(0)[None]).sum()

    options = dict(param_dtype=float, rngs=nnx.Rngs(0))
    return Model(
        forward,
        conv=nnx.Conv(2, 4, 2, feature_group_count=2, **options),
        embed=nnx.Embed(2, 4, **options),
        norm=nnx.LayerNorm(4, **options),
        einsum=nnx.Einsum("na,cab->nbc", (2, 4, 3), **options),
        general=nnx.LinearGeneral(4, (3, 2), **options),
        stack=stacked(lambda key: linear(2, 2, key), 2),
        ensemble=stacked(lambda key: linear(2, 2, key), 3),
        bare=linear(2, 2, use_bias=False),
        shift=nnx.Param(normal(2)),
        last=nnx.Einsum("nrk,nkj->nrj", (1, 2, 1), **options),
    )


def own_layers():
    """That commit gave `w` and `b` diagonal blocks, and `layer/bias` too, for the use without it."""

    def forward(m, x):
        h = jnp.tanh(x @ m.w[...] + m.b[...])
        return jnp.sin(m.layer(h) + m.twin(h * h)).sum() + m.single(jnp.zeros(1, int)).prod()

    layer, twin = linear(3, 2), linear(3, 2, use_bias=False)
    twin.kernel = layer.kernel
    single = nnx.Embed(1, 2, param_dtype=float, rngs=nnx.Rngs(0))
    return Model(
        forward, w=nnx.Param(normal(2, 3)), b=nnx.Param(normal(3)), layer=layer, twin=twin, single=single
    )


def start(make):
    model = make()
    options = dict(learning_rate=0.05, damping=0.1, momentum=0.5, inverse_update_period=2)
    return {"model": model, "optimizer": Optimizer(model, X, **options)}


def loss(model):
    return jnp.mean((nnx.vmap(lambda model, x: model(x), in_axes=(None, 0))(model, X) - 1) ** 2)


@nnx.jit
def step(run):
    run["optimizer"].update(run["model"], nnx.grad(loss)(run["model"]), X)


if __name__ == "__main__":
    assert jax.config.jax_enable_x64
    with ocp.StandardCheckpointer() as checkpointer:
        for make in (stock_layers, own_layers):
            run = start(make)
            for count in range(1, 6):
                step(run)
                if count in (3, 5):
                    checkpointer.save(
                        pathlib.Path(sys.argv[1], f"{make.__name__}_{count}").resolve(), nnx.state(run)
                    )
                    checkpointer.wait_until_finished()
