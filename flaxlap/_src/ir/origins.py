"""Tells which traced arrays of integers are equal, by how they were made.

Each `x[table]` wraps the negative positions anew, yet all such gathers pick the same rows. Two arrays with
one origin hold the same numbers in the same order, whatever their shapes.
"""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np

from flaxlap._src import keys, versions
from flaxlap._src.ir import families
from flaxlap._src.ir.constants import Folded
from flaxlap._src.ir.graph import Node, Value


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped:
    """The origin of positions that equal those of the origin `raw` wherever these are not negative."""

    raw: Hashable


def _holds_integers(aval: versions.Type) -> bool:
    if not hasattr(aval, "dtype"):
        return False
    return jnp.issubdtype(aval.dtype, jnp.integer) or jnp.issubdtype(aval.dtype, bool)


def _origin(x: Value) -> Hashable:
    """A literal is its own origin, so that two uses of one number count as equal."""
    if x.constant and x.size == 1 and not isinstance(x.constant, Folded):
        return x.dtype, x.constant().item()
    return x.origin


def _keeps_elements(node: Node, result: versions.Type) -> bool:
    """Tells whether a change of shape leaves the same elements in the same order, or repeats a single one."""
    x = node.operands[0]
    axes = list(node.params.get("broadcast_dimensions", ()))
    is_transposed = axes != sorted(axes) or (node.name == "reshape" and node.params["dimensions"])
    return x.size == 1 or (x.size == result.size and not is_transposed)


def _key(name: str, dtype: np.dtype, params: object, *origins: Hashable) -> Hashable:
    return name, dtype, keys.key_of(params), *origins


class Origins:
    """Remembers the origins of one run."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, object] = {}

    def of(self, node: Node, result: versions.Type) -> Hashable:
        """Returns the origin of a result of `node`. It is new unless the result is known to equal another."""
        avals = [result, *(x.aval for x in node.operands)]
        if not node.operands or not all(map(_holds_integers, avals)):
            return object()
        if node.name in ("broadcast_in_dim", "reshape", "squeeze"):
            return _origin(node.operands[0]) if _keeps_elements(node, result) else object()
        if node.name not in families.POINTWISE or any(x.size not in (1, result.size) for x in node.operands):
            return object()

        origins = [_origin(x) for x in node.operands]
        key = _key(node.name, result.dtype, node.params, *origins)
        if key not in self._seen:
            is_wrap = node.name == "select_n" and origins[0] is self._is_negative(origins[1], result.dtype)
            self._seen[key] = Wrapped(origins[1]) if is_wrap else object()
        return self._seen[key]

    def _is_negative(self, origin: Hashable, dtype: np.dtype) -> object:
        """Returns the origin of `positions < 0`, if that has been computed."""
        return self._seen.get(_key("lt", np.dtype(bool), {}, origin, (dtype, 0)))
