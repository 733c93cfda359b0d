"""NetKet's kinetic energy, run by flaxlap. It needs the extra `netket`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import flaxlap
from flaxlap._src import errors
from flaxlap._src.operators import inputs, kinetic

try:
    import netket
except ModuleNotFoundError as cause:
    if cause.name != "netket":
        raise
    raise errors.MissingPackageError(
        f"flaxlap.compat.netket, which {errors.source_line()} imports, needs `pip install netket`."
    ) from cause

__all__ = ["KineticEnergy"]


class KineticEnergy(netket.operator.KineticEnergy):
    """`netket.operator.KineticEnergy`, by one forward pass for each sample.

    Samples run in chunks that fit the cache, within the variational state's `chunk_size` if it has one.

    Args:
        hilbert: A continuous Hilbert space.
        mass: One positive number, or one for each particle, or one for each coordinate.
        dtype: The dtype in which the masses are stored.
    """

    def __init__(
        self, hilbert: netket.hilbert.AbstractHilbert, mass: ArrayLike, dtype: DTypeLike | None = None
    ) -> None:
        masses = inputs.real_array("mass", mass)
        particles = getattr(hilbert, "n_particles", hilbert.size)
        if masses.shape not in ((), (1,), (particles,), (hilbert.size,)):
            raise errors.ArgumentValueError(
                f"`mass` has shape {masses.shape} at {errors.source_line()}. Give one number, or one for "
                f"each of the {particles} particles or of the {hilbert.size} coordinates."
            )
        # The masses are checked now, since NetKet traces them from here on.
        kinetic.check_masses(masses)
        super().__init__(hilbert, mass, dtype)

    def _expect_kernel(self, logpsi: Callable[..., jax.Array], params: Any, x: jax.Array) -> jax.Array:
        def of_positions(positions: jax.Array) -> jax.Array:
            return jnp.squeeze(logpsi(params, positions))

        energy = flaxlap.operators.kinetic_energy(of_positions, masses=self.mass.real)
        return flaxlap.chunked_vmap(energy)(x)
