"""Intercepts a module's calls by giving it a subclass. NNX has no hook for this.

Patching a class in place would change every instance, and poison the caches of `jax.jit`.
"""

import copyreg
import functools
import threading
from collections.abc import Callable
from typing import Any

# A handler takes a layer, its path, and the args and kwargs of a call, and returns the call's result. It
# runs in place of `original_class(layer).__call__`.
Handler = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]

# An intercepted layer keeps its `_Label` in this attribute.
_PATH = "_flaxlap_path"
_lock = threading.Lock()


class _Label:
    """Holds a layer's path in its model, for messages.

    All labels are equal, so that sibling layers keep equal graph definitions.
    """

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Label)

    def __hash__(self) -> int:
        return 0


def original_class(layer: Any) -> type:
    """Returns the class that the layer had before it was intercepted, if it ever was."""
    return vars(type(layer)).get("_flaxlap_original", type(layer))


def twin(layer: Any, cls: type) -> Any:
    """Returns the layer with another class. A write to either of the two is a write to both."""
    other: object = object.__new__(cls)
    object.__setattr__(other, "__dict__", vars(layer))
    return other


def unintercepted(layer: Any) -> Any:
    """Returns a twin of the layer that has the original class."""
    return twin(layer, original_class(layer))


def intercepted_twin(layer: Any, handler: Handler) -> Any:
    """Returns a twin of the layer whose calls go to `handler`."""
    return twin(layer, _subclass(type(layer), handler))


def _blank(base: type, handler: Handler) -> Any:
    """Makes an intercepted layer without attributes, for pickle to fill. Users' pickles hold this name."""
    return object.__new__(_subclass(base, handler))


@functools.cache
def _metaclass(base: type) -> type:
    """Returns a metaclass whose classes can be pickled, though no module holds them by name.

    A layer's class is pickled as part of a graph definition.
    """

    def reduce_class(cls: type) -> tuple[Any, ...]:
        return _subclass, (cls.__base__, vars(cls)["_flaxlap_handler"])

    metaclass: type = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, reduce_class)
    return metaclass


def subclass_with(base: type, members: dict[str, Any], metaclass: type | None = None) -> type:
    """Makes a subclass of an NNX module's class that has its name, and the given members."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    is_pytree = getattr(base, "_pytree__is_pytree", True)
    return (metaclass or type(base))(base.__name__, (base,), members | names, pytree=is_pytree)


@functools.cache
def _make_subclass(base: type, handler: Handler) -> type:
    """Makes a subclass that has the name of `base`, and sends each call to `handler`."""

    @functools.wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        label = vars(self).get(_PATH)
        path = label.text if label else ""
        return handler(self, path, args, kwargs)

    def reduce_layer(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, handler), self.__getstate__()

    members = {
        "__call__": call,
        "__reduce_ex__": reduce_layer,
        "_flaxlap_original": base,
        "_flaxlap_handler": handler,
    }
    return subclass_with(base, members, _metaclass(type(base)))


def _subclass(base: type, handler: Handler) -> type:
    """Returns the one subclass of `base` for this handler. Users' pickles hold this name."""
    # Without the lock, two threads could both miss the cache, and make a class each.
    with _lock:
        return _make_subclass(base, handler)


def install(root: Any, handler: Handler, selects: Callable[[type], bool]) -> None:
    """Sends the calls of the selected modules under `root` to `handler`, by changing them in place."""
    from flax import nnx

    for path, node in nnx.iter_graph(root, graph=True):
        if not isinstance(node, nnx.Module):
            continue
        base = original_class(node)
        if selects(base):
            object.__setattr__(node, "__class__", _subclass(base, handler))
            label = _Label("/".join(str(key) for key in path))
            setattr(node, _PATH, label)


def restore(layer: Any) -> None:
    """Gives one module its original class back. The modules inside it stay as they are."""
    object.__setattr__(layer, "__class__", original_class(layer))
