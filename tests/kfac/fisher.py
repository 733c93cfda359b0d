"""The exact Fisher matrix from Jacobians, and K-FAC's from the steps that it takes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

from flaxlap.kfac import Optimizer

DAMPING = 0.1


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def linear(ins, outs, seed=0, **options):
    options = dict(bias_init=nnx.initializers.normal(1.0), param_dtype=jnp.float64) | options
    return nnx.Linear(ins, outs, rngs=nnx.Rngs(seed), **options)


def stacked(make, *sizes, axis=0):
    """`make(key)` for many keys, with the parameters stacked."""
    for _ in sizes:
        make = nnx.vmap(make, out_axes=axis)
    return make(jax.random.split(jax.random.key(0), sizes))


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


class Model(nnx.Module):
    """Holds the given parts, and calls `forward(self, x)`."""

    def __init__(self, forward, **parts):
        self.forward = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, x):
        return self.forward(self, x)


def exact_fisher(model, batch, fn=lambda model, x: model(x), wrt=nnx.Param):
    graph, params, rest = nnx.split(model, wrt, ..., graph=True)
    vector, unravel = ravel_pytree(params)

    def outputs(vector, sample):
        return ravel_pytree(fn(nnx.merge(graph, unravel(vector), rest, copy=True), sample))[0]

    jacobians = np.asarray(jax.jit(jax.vmap(jax.jacfwd(outputs), (None, 0)))(vector, batch))
    return np.einsum("nop,noq->pq", jacobians.conj(), jacobians).real / len(jacobians)


def block_part(fisher, model, label, wrt=nnx.Param):
    """Keeps the entries between scalars of equal `label(path, index)`; None stands alone."""
    params = nnx.to_flat_state(nnx.state(model, wrt, graph=True))
    labels = [label(path, index) for path, p in params for index in np.ndindex(p.shape)]
    same = np.array([[a is not None and a == b for b in labels] for a in labels])
    return fisher * (same | np.eye(len(labels), dtype=bool))


def random_like(tree, seed=0):
    vector, unravel = ravel_pytree(tree)
    return unravel(normal(len(vector), seed=seed).astype(vector.dtype))


def step_of(optimizer, model, grads, batch, wrt=nnx.Param):
    before = flat(nnx.state(model, wrt, graph=True))
    optimizer.update(model, grads, batch)
    return flat(nnx.state(model, wrt, graph=True)) - before


def assert_steps_by(fisher, model, batch, wrt=nnx.Param, **options):
    """A random gradient is preconditioned by this matrix. Returns the optimizer."""
    model = nnx.clone(model, graph=True)
    optimizer = Optimizer(model, batch, learning_rate=1.0, damping=DAMPING, wrt=wrt, **options)
    grads = random_like(nnx.state(model, wrt, graph=True))
    expected = -np.linalg.solve(fisher + DAMPING * np.eye(len(fisher)), flat(grads))
    np.testing.assert_allclose(step_of(optimizer, model, grads, batch, wrt), expected, rtol=1e-8, atol=1e-10)
    return optimizer
