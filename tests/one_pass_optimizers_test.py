"""The optimizers take the same steps for a residual under `one_pass` as for the plain one."""

import jax
import jax.numpy as jnp
from flax import nnx

import flaxlap
import flaxlap.kfac
from tests.oracle import assert_close, normal

POINTS = jnp.asarray(normal(0, 12, 2))


def network():
    options = {"param_dtype": float, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(nnx.Linear(2, 4, **options), jnp.tanh, nnx.Linear(4, 1, **options), jnp.sum)


def written(model, z):
    return jnp.trace(jax.hessian(model)(z)) + model(z) * jax.grad(model)(z)[0] - 1


def ported(model, z):
    value, gradient, laplacian = flaxlap.forward_laplacian(model)(z)
    return laplacian + value * gradient[0] - 1


def test_natural_gradient():
    def step(residual):
        return jax.jit(lambda model: flaxlap.natural_gradient(residual, model, POINTS, damping=1e-3))(
            network()
        )

    assert_close(step(flaxlap.one_pass(written)), step(written))


def test_kfac_finds_the_blocks_of_the_port():
    """Its factors depend on how the rows are laid out, so the port is the reference."""

    def preconditioned(residual):
        model = network()
        transform = flaxlap.kfac.scale_by_kfac(model, POINTS, fn=residual, damping=1e-3)
        update = jax.jit(lambda model: transform.update(model, transform.init(model), model, batch=POINTS)[0])
        return update(model)

    assert_close(preconditioned(flaxlap.one_pass(written)), preconditioned(ported))
