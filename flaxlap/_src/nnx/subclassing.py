"""Intercepts a module's calls by giving it a subclass. NNX has no hook for this.

Patching a class in place would change every instance, and poison the caches of `jax.jit`.
"""

import copyreg
import functools
import threading
from collections.abc import Callable
from typing import Any

# (layer, its path, args, kwargs) -> result. `original_class(layer).__call__` is the call being replaced.
Handler = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]

_PATH = "_flaxlap_path"
_lock = threading.Lock()


class _Label:
    """A path for messages. All labels are equal, so that sibling layers keep equal graph definitions."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Label)

    def __hash__(self) -> int:
        return 0


def original_class(layer: Any) -> type:
    return vars(type(layer)).get("_flaxlap_original", type(layer))


def unintercepted(layer: Any) -> Any:
    """The same layer under its own class: a write to either is a write to both."""
    twin: object = object.__new__(original_class(layer))
    object.__setattr__(twin, "__dict__", vars(layer))
    return twin


def _blank(base: type, handler: Handler) -> Any:
    return object.__new__(_subclass(base, handler))


@functools.cache
def _metaclass(base: type) -> type:
    """Lets a subclass be pickled, as part of a graph definition, though no module holds it by name."""
    metaclass: type = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, lambda cls: (_subclass, (cls.__base__, vars(cls)["_flaxlap_handler"])))
    return metaclass


@functools.cache
def _make_subclass(base: type, handler: Handler) -> type:
    @functools.wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        label = vars(self).get(_PATH)
        return handler(self, label.text if label else "", args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, handler), self.__getstate__()

    members: dict[str, object] = {"__call__": call, "__reduce_ex__": reduce}
    members |= {"_flaxlap_original": base, "_flaxlap_handler": handler}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    is_pytree = getattr(base, "_pytree__is_pytree", True)
    return _metaclass(type(base))(base.__name__, (base,), members, pytree=is_pytree)


def _subclass(base: type, handler: Handler) -> type:
    with _lock:
        return _make_subclass(base, handler)


def install(root: Any, handler: Handler, selects: Callable[[type], bool]) -> None:
    """Sends the calls of the selected modules under `root` to `handler`. Changes them in place."""
    from flax import nnx

    for path, node in nnx.iter_graph(root, graph=True):
        if isinstance(node, nnx.Module) and selects(original_class(node)):
            object.__setattr__(node, "__class__", _subclass(original_class(node), handler))
            setattr(node, _PATH, _Label("/".join(map(str, path))))


def restore(layer: Any) -> None:
    """Gives one module its own class back. The modules inside it stay as they are."""
    object.__setattr__(layer, "__class__", original_class(layer))
