"""Refuses a JAX with a Flax that is too old for it, which the package's metadata cannot wholly rule out."""

import importlib.metadata
import re

import jax

from flaxlap._src import errors

# From each of these versions of JAX on, `flax.nnx` can be imported only with at least that version of Flax.
_OLDEST_FLAX = {(0, 11, 0): (0, 12, 7), (0, 11, 1): (0, 12, 9), (0, 11, 2): (0, 12, 10)}


def _release(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(map(int, numbers[:3]))


def check_pair(jax_version: str, flax_version: str) -> None:
    """Raises an error that names the remedy if this Flax cannot run on this JAX."""
    needed = [flax for since, flax in _OLDEST_FLAX.items() if _release(jax_version) >= since]
    if needed and _release(flax_version) < max(needed):
        oldest = ".".join(map(str, max(needed)))
        raise errors.MissingPackageError(
            f"Flax {flax_version} cannot run on JAX {jax_version}, which needs Flax {oldest} or later. "
            f'Run: pip install flaxlap "flax>={oldest}"'
        )


def check_installed() -> None:
    """Checks the installed pair. It reads Flax's version from its metadata, since Flax is slow to import."""
    try:
        flax_version = importlib.metadata.version("flax")
    except importlib.metadata.PackageNotFoundError:
        return  # Functions of plain JAX need no Flax.
    check_pair(jax.__version__, flax_version)
