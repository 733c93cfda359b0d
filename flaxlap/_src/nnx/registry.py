"""Finds the rule of a layer. A rule holds only for the code that it was written against."""

import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from flaxlap._src import errors
from flaxlap._src.custom import copies

LayerRule = Callable[..., Any]
# Members map each name to all of its definitions along a class's bases, since `super()` reaches them all.
Members = dict[str, list[object]]
_R = TypeVar("_R", bound=LayerRule)

# Each user's rule is stored with the members that its class had when the rule was registered.
_registered: dict[type, tuple[LayerRule, Members]] = {}
# Python and Flax set members with these prefixes on every class. A call uses only those in `_CALLED`.
_BOOKKEEPING = ("__", "_abc_", "_pytree__")
_CALLED = ("__call__", "__getattr__", "__getattribute__")


def _members(layer_type: type) -> Members:
    """Collects the members of a class that can take part in a call of a layer."""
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
        _registered[layer_type] = (rule, _members(layer_type))
        return rule

    return register


def _is_method(member: object, name: str) -> bool:
    """Tells a method from a function that is the default of a field."""
    return inspect.isfunction(member) and member.__qualname__.endswith(f".{name}")


def _are_same_objects(found: Sequence[object], expected: Sequence[object]) -> bool:
    return len(found) == len(expected) and all(map(operator.is_, found, expected))


def _nearest_rule(layer_type: type) -> tuple[LayerRule, Members] | None:
    """Returns the rule of the first class along the bases that has one, and the members that it expects."""
    from flaxlap._src.nnx import stock_rules

    for base in layer_type.__mro__:
        if base in _registered:
            return _registered[base]
        if base in stock_rules.RULES:
            # Stock rules load late, perhaps while the class is patched, so no record of its members could
            # be trusted. Each of them checks for itself whether the code is Flax's.
            return stock_rules.RULES[base], _members(base)
    return None


def rule_of(layer_type: type, attributes: Collection[str] = ()) -> LayerRule | None:
    """Returns the rule for a layer of this class, whose instance has attributes of these names.

    There is none if a subclass, a patch or an attribute now replaces a member that the rule expects.
    """
    nearest = _nearest_rule(layer_type)
    if nearest is None:
        return None
    rule, expected_members = nearest
    members = _members(layer_type)
    for name, expected in expected_members.items():
        if not _are_same_objects(members.get(name, ()), expected):
            return None
        hides_method = name in attributes and any(_is_method(member, name) for member in expected)
        if hides_method:
            return None
    return rule
