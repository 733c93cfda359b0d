"""What the first pass can tell of a value's contents: the numbers themselves, or that it equals another."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.passes import families
from flaxlap._src.passes.graph import Node, Value


@dataclasses.dataclass(eq=False)
class Fold:
    """A node on constants. It is computed when first asked for."""

    function: Callable[..., Sequence[jax.Array]]
    operands: Sequence[Value]
    contents: list[np.ndarray] | None = None

    def compute(self) -> list[np.ndarray]:
        waiting = [self]  # a chain of constants may be longer than Python's stack
        while self.contents is None:
            constants = [x.constant for x in waiting[-1].operands if x.constant]
            if earlier := [c.fold for c in constants if isinstance(c, Folded) and c.fold.contents is None]:
                waiting += earlier
            elif (fold := waiting.pop()).contents is None:
                fold.contents = versions.on_host(fold.function, *(constant() for constant in constants))
        return self.contents


@dataclasses.dataclass(frozen=True)
class Folded:
    fold: Fold
    result: int

    def __call__(self) -> np.ndarray:
        return self.fold.compute()[self.result]


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped:
    """The origin of positions that equal those of `raw` wherever these are not negative."""

    raw: Hashable


class Origins:
    """Names arrays of integers by how they were made, apart from their shape.

    Each `x[table]` wraps the negative positions anew, yet all such gathers pick the same rows.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, object] = {}

    def of(self, node: Node, result: versions.Type) -> Hashable:
        if not node.operands or not all(_is_whole(x) for x in [result, *(x.aval for x in node.operands)]):
            return object()
        x, order = node.operands[0], [*node.params.get("broadcast_dimensions", ())]
        if node.name in ("broadcast_in_dim", "reshape", "squeeze"):
            in_order = order == sorted(order) and not (node.name == "reshape" and node.params["dimensions"])
            return _origin(x) if x.size == 1 or (in_order and x.size == result.size) else object()
        if node.name not in families.POINTWISE or any(x.size not in (1, result.size) for x in node.operands):
            return object()
        origins = [_origin(x) for x in node.operands]
        key = node.name, result.dtype, tuple(node.params.items()), *origins
        if key not in self._seen:
            is_wrap = node.name == "select_n" and origins[0] is self._is_negative(origins[1], result.dtype)
            self._seen[key] = Wrapped(origins[1]) if is_wrap else object()
        return self._seen[key]

    def _is_negative(self, origin: Hashable, dtype: np.dtype) -> object:
        """The origin of `positions < 0`, if that has been computed."""
        return self._seen.get(("lt", np.dtype(bool), (), origin, (dtype, 0)))


def _is_whole(aval: versions.Type) -> bool:
    return hasattr(aval, "dtype") and any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.integer, bool))


def _origin(x: Value) -> Hashable:
    is_literal = x.constant and x.size == 1 and not isinstance(x.constant, Folded)
    return (x.dtype, x.constant().item()) if x.constant and is_literal else x.origin
