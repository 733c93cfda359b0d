"""What one run of the transform shares between its rules."""

import contextlib
import dataclasses
import warnings
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import Primitive

from flaxlap._src import errors, versions
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.interpret.liveness import Liveness


class Observer(Protocol):
    """Is told about each operation on jets, for `explain`."""

    def scope(self, call: Any) -> contextlib.AbstractContextManager[None]: ...

    def saw(self, call: Any, rule: str, results: list[Any]) -> None: ...

    def credit(self, call: Any, name: str) -> None: ...


class Constants:
    """Remembers which traced arrays follow from literals alone, so that indices can be read."""

    def __init__(self) -> None:
        # By id; each entry holds its array, so that the id is not used again.
        self._recipes: dict[int, tuple[Any, Primitive, list[Any], dict[str, Any], int]] = {}
        self._values: dict[int, np.ndarray] = {}

    def is_known(self, x: Any) -> bool:
        return not isinstance(x, jax.core.Tracer) or id(x) in self._recipes

    def record(
        self, primitive: Primitive, args: list[Any], params: dict[str, Any], results: list[Any]
    ) -> None:
        if all(map(self.is_known, args)):
            for position, result in enumerate(results):
                self._recipes.setdefault(id(result), (result, primitive, args, params, position))

    def value(self, x: Any) -> np.ndarray | None:
        """The contents of `x`, or None if they are only known at run time."""
        if not isinstance(x, jax.core.Tracer):
            return np.asarray(x)
        if id(x) in self._recipes and id(x) not in self._values:
            self._values[id(x)] = versions.on_host(lambda: self._replay(x, {}))
        return self._values.get(id(x))

    def _replay(self, x: Any, done: dict[int, Any]) -> Any:
        if not isinstance(x, jax.core.Tracer):
            return x
        if id(x) not in done:
            _, primitive, args, params, position = self._recipes[id(x)]
            out = versions.bind(primitive, [self._replay(arg, done) for arg in args], params)
            done[id(x)] = out[position] if primitive.multiple_results else out
        return done[id(x)]


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    metric: Metric
    kernels: str
    constants: Constants = dataclasses.field(default_factory=Constants)
    liveness: Liveness = dataclasses.field(default_factory=Liveness)
    owner: object = dataclasses.field(default_factory=object)  # tells nested transforms apart
    overwritten: dict[int, Any] = dataclasses.field(default_factory=dict)  # references, by id
    warned: list[str] = dataclasses.field(default_factory=list)
    observer: Observer | None = None
    path: str = ""  # of the layer being evaluated

    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned.append(message)
            warnings.warn(message, errors.EfficiencyWarning, stacklevel=2)

    def replace(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, **changes)
