"""The local kinetic energy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.operators import inputs
from flaxlap._src.transform.laplacian import Jet, forward_laplacian


def check_masses(masses: np.ndarray | jax.Array) -> None:
    if isinstance(masses, np.ndarray) and not (masses > 0).all():
        raise errors.ArgumentValueError(
            f"`masses` holds {masses.min()} at {errors.source_line()}. Give positive masses, "
            "and `inf` for a particle that is held fixed."
        )


def _inverse_masses(masses: Any, x: jax.Array) -> jax.Array:
    """Returns 1 / m, with the rank of x. Masses line up with its leading axes, which count the particles."""
    if masses.ndim == x.ndim == 1 and 1 < masses.size < x.size and x.size % masses.size == 0:
        masses = masses.repeat(x.size // masses.size)  # Flat positions hold one particle after another.
    if masses.ndim > x.ndim or any(n not in (1, m) for n, m in zip(masses.shape, x.shape)):
        raise errors.ArgumentValueError(
            f"`masses` has shape {masses.shape} at {errors.source_line()}, and the positions have shape "
            f"{x.shape}. Give masses of shape (particles,), and positions of shape (particles, dimensions) "
            "or (particles * dimensions,)."
        )
    check_masses(masses)
    inverse = 1 / jnp.asarray(masses, jnp.promote_types(x.dtype, jnp.float32))
    inverse = inputs.nan_unless((masses > 0).all(), inverse)
    return inverse.reshape(masses.shape + (1,) * (x.ndim - masses.ndim)).astype(x.dtype)


def _check_sign(sign: jax.Array, energy: jax.Array) -> jax.Array:
    """Keeps an angle, or a pair in the other order, from passing for a real sign."""
    is_sign = (sign == 1) | (sign == -1) | (sign == 0) | jnp.isnan(sign)
    if not isinstance(is_sign, jax.core.Tracer) and not np.all(is_sign):
        raise errors.ArgumentValueError(
            f"`log_psi` returned the sign {sign} at {errors.source_line()}. Return `(sign, log)` in that "
            "order, `log + 1j * angle` for a phase angle, or one stacked array for several states."
        )
    return inputs.nan_unless(is_sign, energy)


def _is_sign_and_log(value: Any) -> bool:
    """Says whether `log_psi` returned a pair with one sign for all states, or with one for each."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    sign, log = value
    return hasattr(sign, "shape") and hasattr(log, "shape") and sign.shape in ((), log.shape)


def _gradient_product(a: Jet, b: Jet, inverse_masses: Sequence[jax.Array]) -> jax.Array:
    """Returns sum_i grad_i a . grad_i b / m_i for each state."""
    parts = []
    for inverse, left, right in zip(inverse_masses, jax.tree.leaves(a.jacobian), jax.tree.leaves(b.jacobian)):
        position_axes = range(-inverse.ndim, 0)
        parts.append(jnp.sum(inverse * left * right, position_axes))
    return functools.reduce(jnp.add, parts)


def _local_energy(jet: Jet, inverse_masses: Sequence[jax.Array]) -> jax.Array:
    """Computes the energy of each state from the jet of log psi, or of (sign, log)."""
    if not _is_sign_and_log(jet.value):
        inputs.check_log_psi(jet.value, may_be_vector=True)
        return -(jet.laplacian + _gradient_product(jet, jet, inverse_masses)) / 2
    sign, log = (Jet(*parts) for parts in zip(*jet))
    energy = _local_energy(log, inverse_masses)
    if not jnp.iscomplexobj(sign.value):
        return _check_sign(sign.value, energy)
    # A complex sign varies with the positions, so psi = sign * exp(log) needs the product rule.
    return energy - (sign.laplacian / 2 + _gradient_product(sign, log, inverse_masses)) / sign.value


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
            real psi, or the complex log psi. It may also return `(sign, log)`, as `jnp.linalg.slogdet`
            does, with a sign that is 1, -1 or complex. For several states, the log and the sign are vectors.
        argnums: The position of the argument that holds the particles' positions.
        masses: A scalar, or shape `(N,)` for positions of shape `(N, d)` or `(N * d,)`, or a pytree of
            these like the positions. By default all are 1.
        has_aux: Whether `log_psi` returns `(value, aux)`. The result is then `(energy, aux)`.
        kernels: As for `flaxlap.forward_laplacian`.

    Returns:
        A function with the arguments of `log_psi`. Its result has the shape of log psi, and is complex if
        psi is.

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
        # Real masses and moduli meet complex phases, and all states share the masses.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            energy = _local_energy(out[0] if has_aux else out, inverses)
        return (energy, out[1]) if has_aux else energy

    return functools.update_wrapper(energy_of, log_psi, updated=())
