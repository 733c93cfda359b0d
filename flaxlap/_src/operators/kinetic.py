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
    """1 / m, with the rank of x. Masses line up with its leading axes, which count the particles."""
    if masses.ndim == x.ndim == 1 and 1 < masses.size < x.size and x.size % masses.size == 0:
        masses = masses.repeat(x.size // masses.size)  # flat positions, one particle after another
    if masses.ndim > x.ndim or any(n not in (1, m) for n, m in zip(masses.shape, x.shape)):
        raise errors.ArgumentValueError(
            f"`masses` has shape {masses.shape} at {errors.source_line()}, and the positions have shape "
            f"{x.shape}. Give masses of shape (particles,), and positions of shape (particles, dimensions) "
            "or (particles * dimensions,)."
        )
    check_masses(masses)
    inverse = 1 / jnp.asarray(masses, jnp.promote_types(x.dtype, jnp.float32))
    return inverse.reshape(masses.shape + (1,) * (x.ndim - masses.ndim)).astype(x.dtype)


def _check_sign(sign: jax.Array, energy: jax.Array) -> jax.Array:
    """Keeps an angle, or a pair in the other order, from passing for a real sign."""
    wrong = (sign != 1) & (sign != -1) & (sign != 0) & ~jnp.isnan(sign)
    if not isinstance(wrong, jax.core.Tracer) and wrong:
        raise errors.ArgumentValueError(
            f"`log_psi` returned the sign {sign} at {errors.source_line()}. Return `(sign, log)` in that "
            "order, or `log + 1j * angle` for a phase angle."
        )
    return jnp.where(wrong, np.nan, energy)


def _local_energy(jet: Jet, inverses: Sequence[jax.Array]) -> jax.Array:
    """From the jet of log psi, or of (sign, log)."""

    def inner(a: Jet, b: Jet) -> jax.Array:
        gradients = zip(inverses, jax.tree.leaves(a.jacobian), jax.tree.leaves(b.jacobian))
        return jnp.asarray(sum(jnp.sum(w * g * h) for w, g, h in gradients))

    is_pair = isinstance(jet.value, (tuple, list)) and len(jet.value) == 2
    if not (is_pair and getattr(jet.value[0], "shape", None) == ()):
        inputs.check_scalar(jet.value)
        return -(jet.laplacian + inner(jet, jet)) / 2
    sign, log = (Jet(*parts) for parts in zip(*jet))
    inputs.check_scalar(log.value)
    energy = _local_energy(log, inverses)
    if not jnp.iscomplexobj(sign.value):
        return _check_sign(sign.value, energy)
    return energy - (sign.laplacian / 2 + inner(sign, log)) / sign.value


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
            does, with a sign that is 1, -1 or complex.
        argnums: The position of the argument that holds the particles' positions.
        masses: A scalar, or shape `(N,)` for positions of shape `(N, d)` or `(N * d,)`, or a pytree of
            these like the positions. By default all are 1.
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
        with jax.numpy_dtype_promotion("standard"):  # real masses and moduli meet complex phases
            energy = _local_energy(out[0] if has_aux else out, inverses)
        return (energy, out[1]) if has_aux else energy

    return functools.update_wrapper(energy_of, log_psi, updated=())
