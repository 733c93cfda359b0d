"""Swaps some entries of a list, or the traced leaves of a pytree, for others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

_T = TypeVar("_T")


def replaced(xs: Iterable[_T], positions: Iterable[int], new: Iterable[_T]) -> list[_T]:
    """Returns `xs`, with the entries of `new` at these positions."""
    others = dict(zip(positions, new, strict=True))
    return [others.get(i, x) for i, x in enumerate(xs)]


def split_arrays(tree: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Returns the traced leaves of `tree`, and a function that rebuilds it with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    # The function outlives the trace, so it must not hold the tracers.
    untraced = replaced(leaves, places, [None] * len(places))

    def rebuild(arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(structure, replaced(untraced, places, arrays))

    return [leaves[i] for i in places], rebuild
