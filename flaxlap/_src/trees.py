"""Separates the traced leaves of a pytree from the rest, for JAX functions that pass on only arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import versions


def split_arrays(tree: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Returns the traced leaves of `tree`, and a function that rebuilds it with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    # The function outlives the trace, so it must not hold the tracers.
    untraced = versions.replaced(leaves, places, [None] * len(places))

    def rebuild(arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(structure, versions.replaced(untraced, places, arrays))

    return [leaves[i] for i in places], rebuild
