"""Which rule a layer has. A rule holds only for the code that it was written against."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from flaxlap._src import errors
from flaxlap._src.custom import copies

LayerRule = Callable[..., Any]
# For each name, every definition along the class's bases, since `super()` reaches them all.
Members = dict[str, list[object]]
_R = TypeVar("_R", bound=LayerRule)

_registered: dict[type, tuple[LayerRule, Members]] = {}
# Python and Flax set members with these prefixes on every class. Of them, a call uses only `_CALLED`.
_BOOKKEEPING = ("__", "_abc_", "_pytree__")
_CALLED = ("__call__", "__getattr__", "__getattribute__")


def _members(layer_type: type) -> Members:
    members: Members = {name: [] for name in _CALLED}
    for base in layer_type.__mro__:
        for name, member in vars(base).items():
            if name in _CALLED or not name.startswith(_BOOKKEEPING):
                members.setdefault(name, []).append(member)
    return members


def register_layer_rule(layer_type: type) -> Callable[[_R], _R]:
    """Gives a class of NNX layers a closed-form rule, in place of any that it had.

    The rule is called as `rule(layer, *args, **kwargs)`, with a jet for each argument that depends on
    the input, and builds the layer's result with `flaxlap.jets`. If it returns `NotImplemented`, the
    primitive rules apply. Subclasses inherit it unless they override a member other than `__init__`.
    It does not apply while a member of the class is patched.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> class Sine(nnx.Module):
        ...     def __call__(self, x):
        ...         return jnp.sin(x)
        >>> @flaxlap.register_layer_rule(Sine)
        ... def _rule(layer, x):
        ...     s, c = jnp.sin(x.value), jnp.cos(x.value)
        ...     return flaxlap.jets.elementwise(x, s, c, -s)
        >>> print(flaxlap.forward_laplacian(Sine())(jnp.pi / 2).laplacian)
        -1.0
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, copies.nnx_class("Module"))):
        raise errors.ArgumentTypeError(
            f"`register_layer_rule` got {layer_type!r} at {errors.source_line()}, which is not a subclass of "
            "`nnx.Module`. Write `@flaxlap.register_layer_rule(MyLayer)`; for a function, use "
            "`custom_laplacian`."
        )

    def register(rule: _R) -> _R:
        _registered[layer_type] = rule, _members(layer_type)
        return rule

    return register


def _is_method(member: object, name: str) -> bool:
    """Tells a method from a function that is the default of a field."""
    return inspect.isfunction(member) and member.__qualname__.endswith(f".{name}")


def rule_of(layer_type: type, attributes: Collection[str] = ()) -> LayerRule | None:
    """The rule for a layer of this class, with these instance attributes, as the class is now."""
    from flaxlap._src.nnx import stock_rules

    owner = next((b for b in layer_type.__mro__ if b in _registered or b in stock_rules.RULES), None)
    if owner is None:
        return None
    # A stock rule loads late, perhaps under a patch, so it tells for itself whether the code is Flax's.
    rule, expected = _registered.get(owner) or (stock_rules.RULES[owner], _members(owner))
    found = _members(layer_type)
    for name, definitions in expected.items():
        if [*map(id, found.get(name, ()))] != [*map(id, definitions)]:
            return None
        if name in attributes and any(_is_method(member, name) for member in definitions):
            return None
    return rule
