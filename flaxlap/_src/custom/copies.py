"""Copies of users' pytrees and NNX objects, on which a call can run without changing the originals.

`jax.tree.map` and `nnx.clone` will not do: they share NumPy arrays and static containers with the original,
and sort the keys of a dict. Nothing here imports NNX, since a user who holds its objects has imported it.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxlap._src import versions


def nnx_class(name: str) -> type | tuple[()]:
    """Returns a class of NNX, for `isinstance` and `issubclass`. Until NNX is loaded, it matches nothing."""
    return getattr(sys.modules.get("flax.nnx"), name, ())


def is_module(x: object) -> bool:
    return isinstance(x, nnx_class("Module"))


def is_variable(x: object) -> bool:
    return isinstance(x, nnx_class("Variable"))


def is_nnx_object(x: object) -> bool:
    return isinstance(x, nnx_class("Pytree")) or is_variable(x)


class _Container(NamedTuple):
    """One level of a pytree, taken apart."""

    children: list[Any]
    structure: Hashable  # This is all that the container holds besides its children, such as a dict's keys.
    rebuild: Callable[[list[Any]], Any]  # This makes a container of the same structure from other children.


def _as_container(x: Any) -> _Container | None:
    """Takes the outermost level of `x` apart. Returns None if `x` is a leaf."""
    if type(x) is dict:
        # JAX would sort the keys.
        return _Container(list(x.values()), tuple(x), lambda values: dict(zip(x, values)))
    if type(x) is set:
        # JAX would take a set for a leaf, which the copy would share with the original.
        return _Container([], frozenset(x), lambda _: set(x))
    children, structure = jax.tree.flatten(x, is_leaf=lambda child: child is not x)
    if structure.num_nodes == structure.num_leaves:
        return None
    return _Container(children, structure, structure.unflatten)


def leaves(tree: Any) -> Iterator[Any]:
    """Yields the leaves of a pytree. An NNX object counts as a leaf."""
    container = None if is_nnx_object(tree) else _as_container(tree)
    if container is None:
        yield tree
        return
    for child in container.children:
        yield from leaves(child)


def holders_of_nnx_objects(trees: Sequence[Any]) -> dict[int, Any]:
    """Returns the pytrees that are or hold an NNX object, by their positions."""
    holders = {}
    for position, tree in enumerate(trees):
        if any(is_nnx_object(leaf) for leaf in leaves(tree)):
            holders[position] = tree
    return holders


def fingerprint(tree: Any) -> object:
    """Returns a value that changes with any write into a container of `tree`.

    It tells leaves apart by their ids, so it is valid only while the old leaves are alive. An NNX object
    counts as a leaf.
    """
    container = None if is_nnx_object(tree) else _as_container(tree)
    if container is None:
        return id(tree)
    return container.structure, [fingerprint(child) for child in container.children]


class Copy:
    """A deep copy, in which what was one object is still one. Leaves other than NumPy arrays are shared.

    Args:
        tree: What to copy.
        replace: Is called on each leaf, and returns the leaf that the copy holds in its place.
        plain: Whether hijax and ref variables become ordinary ones. If not, they are shared.

    Attributes:
        tree: The copy.
        mutables: The copy's NNX objects and NumPy arrays. Every copy of a tree lists them in one order.
        originals: The object that each of the mutables is a copy of.
    """

    def __init__(self, tree: Any, replace: Callable[[Any], Any] = lambda x: x, plain: bool = True) -> None:
        self._replace = replace
        self._plain = plain
        # This maps an original's id to the original and its copy. It holds the original so that Python
        # cannot give the id to another object.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self.originals: list[Any] = []
        self.mutables: list[Any] = []
        self.tree = self._visit(tree)

    def _visit(self, x: Any) -> Any:
        """Returns the copy of `x`, which is made on the first visit."""
        if id(x) in self._seen:
            _, copied = self._seen[id(x)]
            return copied
        copied = self._copy(x)
        self._seen[id(x)] = (x, copied)
        if copied is not x and (is_nnx_object(x) or type(x) is np.ndarray):
            self.originals.append(x)
            self.mutables.append(copied)
        return copied

    def _copy(self, x: Any) -> Any:
        if isinstance(x, nnx_class("Pytree")):
            return self._copy_by_attributes(x)
        if is_variable(x) and (x.hijax or x.ref):
            if not self._plain:
                return x
            return self._copy(versions.with_plain_variables(x))
        container = _as_container(x)
        if container is None:
            return self._copy_leaf(x)
        children = [self._visit(child) for child in container.children]
        return container.rebuild(children)

    def _copy_by_attributes(self, x: Any) -> Any:
        copied = object.__new__(type(x))
        # The object may hold itself, so its copy has to be known before its attributes are visited.
        self._seen[id(x)] = (x, copied)
        attributes = {name: self._visit(value) for name, value in vars(x).items()}
        vars(copied).update(attributes)
        return copied

    def _copy_leaf(self, x: Any) -> Any:
        replacement = self._replace(x)
        if replacement is x and type(x) is np.ndarray and x.flags.writeable:
            return x.copy()
        return replacement

    def overwritten(self) -> list[np.ndarray]:
        """Returns the original of each NumPy array that has been written into in the copy."""
        changed = []
        for original, copied in zip(self.originals, self.mutables):
            if type(copied) is np.ndarray and copied.tobytes() != original.tobytes():
                changed.append(original)
        return changed
