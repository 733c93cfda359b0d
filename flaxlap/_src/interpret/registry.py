"""Which rule handles which primitive."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import Primitive

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import JetArray, value_of
from flaxlap._src.interpret.context import Context


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One equation of a jaxpr, at least one of whose arguments is a jet."""

    equation: versions.Equation
    args: list[Any]
    wanted: list[bool]  # the results whose derivatives are used
    context: Context

    @property
    def primitive(self) -> Primitive:
        return self.equation.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def values(self) -> list[Any]:
        return [value_of(arg) for arg in self.args]

    @property
    def jets(self) -> list[JetArray]:
        return [arg for arg in self.args if isinstance(arg, JetArray)]

    @property
    def where(self) -> str:
        layer = f" in layer {self.context.path}" if self.context.path else ""
        return f"at {errors.source_line(self.equation.source_info)}{layer}"

    def bind(self, *args: Any) -> Any:
        return versions.bind(self.primitive, args, self.params)

    def primal(self) -> Any:
        return self.bind(*self.values)

    def of_jets(self, *varying: Any) -> Any:
        """The primitive as a function of the arguments that are jets."""
        rest = iter(varying)
        return self.bind(*(next(rest) if isinstance(arg, JetArray) else arg for arg in self.args))


# A rule returns what the primitive does, with jets for the results that vary, or NotImplemented.
Rule = Callable[[Call], Any]
_R = TypeVar("_R", bound=Rule)

FALLBACK = "*"

# JAX does not export all of its primitives, so its own go by name. A user's go by identity.
_by_name: dict[str, list[Rule]] = {}
_by_identity: dict[Primitive, Rule] = {}


def rule_for(*names: str) -> Callable[[_R], _R]:
    """Registers a rule for JAX's primitives of these names. Later rules are tried first."""

    def register(rule: _R) -> _R:
        for name in names:
            _by_name.setdefault(name, []).insert(0, rule)
        return rule

    return register


def set_rule(primitive: Primitive, rule: Rule) -> None:
    _by_identity[primitive] = rule


def has_rule(name: str) -> bool:
    return name in _by_name


def rules(primitive: Primitive) -> list[Rule]:
    """The rules to try, in order."""
    own = [_by_identity[primitive]] if primitive in _by_identity else []
    stock = _by_name.get(primitive.name, []) if versions.is_jax_primitive(primitive) else []
    return own + stock + _by_name[FALLBACK]


def credit(call: Call, name: str, results: Any) -> Any:
    """Tells the observer which of several ways a rule took."""
    if call.context.observer:
        call.context.observer.credit(call, name)
    return results
