"""Natural gradients of the energy, whose plain gradient is 2 Re mean(conj(E_L - E) d log psi)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import flaxlap
import flaxlap.kfac


class Kfac(flaxlap.kfac.Optimizer):
    """Its cost grows only linearly with the walkers."""

    def descend(self, model: nnx.Module, walkers: jax.Array, excess: jax.Array) -> None:
        """`excess` is E_L - E."""
        grads = nnx.grad(lambda model: 2 * jnp.mean(excess.conj() * jax.vmap(model)(walkers)).real)(model)
        self.update(model, grads, walkers)


class Spring(nnx.Module):
    """Stochastic reconfiguration that is damped towards its last step."""

    def __init__(
        self,
        model: nnx.Module,
        walkers: jax.Array,
        *,
        learning_rate: Callable[[jax.Array], jax.Array],
        damping: float,
        momentum: float,
        longest_move: float,
    ) -> None:
        self.learning_rate, self.longest_move = learning_rate, longest_move
        self.damping, self.momentum = damping, momentum
        self.step = nnx.Variable(jnp.zeros((), jnp.int32))
        self.previous = nnx.data(optax.tree.zeros_like(nnx.state(model, nnx.Param)))

    def descend(self, model: nnx.Module, walkers: jax.Array, excess: jax.Array) -> None:
        """`excess` is E_L - E."""
        self.previous = flaxlap.natural_gradient(
            lambda model, x: model(x),
            model,
            walkers,
            excess,
            damping=self.damping,
            center=True,
            previous=self.previous,
            momentum=self.momentum,
        )
        rate = self.learning_rate(self.step[...])
        rate = jnp.minimum(rate, self.longest_move / optax.tree.norm(self.previous))
        nnx.update(model, optax.tree.add_scale(nnx.state(model, nnx.Param), -rate, self.previous))
        self.step[...] += 1
