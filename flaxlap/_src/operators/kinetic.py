"""The local kinetic energy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.operators import inputs
from flaxlap._src.transform.laplacian import forward_laplacian


def _inverse_masses(masses: Any, x: jax.Array) -> jax.Array:
    """1 / m, with the rank of x. Masses line up with its leading axes, which count the particles."""
    if masses.ndim > x.ndim or any(n not in (1, m) for n, m in zip(masses.shape, x.shape)):
        raise errors.ArgumentValueError(
            f"`masses` has shape {masses.shape} at {errors.source_line()}, and the positions have shape "
            f"{x.shape}. Give positions of shape (particles, dimensions) and masses of shape (particles,)."
        )
    if isinstance(masses, np.ndarray) and not (masses > 0).all():
        raise errors.ArgumentValueError(
            f"`masses` holds {masses.min()} at {errors.source_line()}. Give positive masses, "
            "and `inf` for a particle that is held fixed."
        )
    inverse = 1 / jnp.asarray(masses, jnp.promote_types(x.dtype, jnp.float32))
    return inverse.reshape(masses.shape + (1,) * (x.ndim - masses.ndim)).astype(x.dtype)


def kinetic_energy(
    log_psi: Callable[..., Any],
    argnums: int = 0,
    *,
    masses: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Callable[..., Any]:
    """Makes a function that returns (T psi) / psi, for T = -sum_i Laplacian_i / (2 m_i) and hbar = 1.

    With f = log psi, that is -sum_i (Laplacian_i f + grad_i f . grad_i f) / (2 m_i).

    Args:
        log_psi: An `nnx.Module` or a function of one configuration that returns a scalar: log |psi| for a
            real psi, or the complex log psi.
        argnums: The position of the argument that holds the particles' positions.
        masses: A scalar, or shape `(N,)` for positions of shape `(N, d)`, or a pytree of these like the
            positions. By default all are 1.
        has_aux: Whether `log_psi` returns `(value, aux)`. The result is then `(energy, aux)`.
        kernels: As for `flaxlap.forward_laplacian`.

    Returns:
        A function with the arguments of `log_psi`. Its result is complex if log psi is.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> kinetic = flaxlap.operators.kinetic_energy(lambda r: -jnp.sum(r**2) / 2, masses=[1.0, 2.0])
        >>> print(kinetic(jnp.zeros((2, 3))))
        2.25
    """
    inputs.check_options(log_psi, argnums, kernels)

    def energy_of(*args: Any, **kwargs: Any) -> Any:
        x = inputs.coordinates(argnums, args)
        leaves, structure = jax.tree.flatten(x)
        given = inputs.for_each_leaf("masses", 1.0 if masses is None else masses, x)
        inverses = [*map(_inverse_masses, given, leaves)]
        weights = None if masses is None else structure.unflatten(inverses)
        transform = forward_laplacian(log_psi, argnums, weights=weights, has_aux=has_aux, kernels=kernels)
        out = transform(*args, **kwargs)
        jet = out[0] if has_aux else out
        inputs.check_scalar(jet.value)
        square = sum(jnp.sum(w * g * g) for w, g in zip(inverses, jax.tree.leaves(jet.jacobian)))
        energy = -(jet.laplacian + square) / 2
        return (energy, out[1]) if has_aux else energy

    return functools.update_wrapper(energy_of, log_psi, updated=())
