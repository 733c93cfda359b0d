"""Copies of users' pytrees and NNX objects, on which a call can run without changing the originals.

`jax.tree.map` and `nnx.clone` will not do: they share NumPy arrays and static containers with the original,
and sort the keys of a dict. Nothing here imports NNX: nobody can hold its objects without having done so.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from flaxlap._src import versions


def nnx_class(name: str) -> type | tuple[()]:
    """For `isinstance` and `issubclass`; it matches nothing while NNX is not loaded."""
    return getattr(sys.modules.get("flax.nnx"), name, ())


def is_module(x: object) -> bool:
    return isinstance(x, nnx_class("Module"))


def is_variable(x: object) -> bool:
    return isinstance(x, nnx_class("Variable"))


def is_nnx_object(x: object) -> bool:
    return isinstance(x, nnx_class("Pytree")) or is_variable(x)


def _open(x: Any) -> tuple[list[Any], Hashable, Callable[[list[Any]], Any]] | None:
    """A container's children, its form, and how to build another. None for a leaf."""
    if type(x) is dict:
        return [*x.values()], tuple(x), lambda values: dict(zip(x, values))
    if type(x) is set:
        return [], frozenset(x), lambda _: set(x)
    children, form = jax.tree.flatten(x, lambda child: child is not x)
    return None if form.num_nodes == form.num_leaves else (children, form, form.unflatten)


def leaves(tree: Any) -> Iterator[Any]:
    """An NNX object counts as a leaf."""
    if is_nnx_object(tree) or (opened := _open(tree)) is None:
        yield tree
    else:
        for child in opened[0]:
            yield from leaves(child)


def fingerprint(tree: Any) -> object:
    """Differs after a write into a container, while the old leaves live. An NNX object counts as a leaf."""
    if is_nnx_object(tree) or (opened := _open(tree)) is None:
        return id(tree)
    return opened[1], [*map(fingerprint, opened[0])]


class Copy:
    """A deep copy, in which what was one object is still one. Leaves other than NumPy arrays are shared.

    Args:
        replace: May give another leaf for the copy to hold.
        plain: Whether hijax and ref variables become ordinary ones. If not, they are shared.

    Attributes:
        mutables: The copy's NNX objects and NumPy arrays. Every copy of a tree lists them in one order.
        originals: What each of those is a copy of.
    """

    def __init__(self, tree: Any, replace: Callable[[Any], Any] = lambda x: x, plain: bool = True) -> None:
        self._replace, self._plain = replace, plain
        self._seen: dict[int, tuple[Any, Any]] = {}  # holds each original, so that its id stays its own
        self.originals: list[Any] = []
        self.mutables: list[Any] = []
        self.tree = self._visit(tree)

    def _visit(self, x: Any) -> Any:
        if id(x) not in self._seen:
            new = self._copy(x)
            self._seen[id(x)] = x, new
            if new is not x and (is_nnx_object(x) or type(x) is np.ndarray):
                self.originals.append(x)
                self.mutables.append(new)
        return self._seen[id(x)][1]

    def _copy(self, x: Any) -> Any:
        if isinstance(x, nnx_class("Pytree")):
            new = object.__new__(type(x))
            self._seen[id(x)] = x, new  # it may hold itself
            vars(new).update({name: self._visit(value) for name, value in vars(x).items()})
            return new
        if is_variable(x) and (x.hijax or x.ref):
            return self._copy(versions.with_plain_variables(x)) if self._plain else x
        if opened := _open(x):
            return opened[2]([*map(self._visit, opened[0])])
        new = self._replace(x)
        return x.copy() if new is x and type(x) is np.ndarray and x.flags.writeable else new

    def overwritten(self) -> list[np.ndarray]:
        """The original of each NumPy array that has been written into."""
        pairs = zip(self.originals, self.mutables)
        return [old for old, new in pairs if type(new) is np.ndarray and new.tobytes() != old.tobytes()]
