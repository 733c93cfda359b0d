"""An array that depends on the inputs, with its Jacobian and its Laplacian."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import Shape

# None stands for zero, which is never stored.
MaybeArray = jax.Array | None
Derivatives = tuple[Jacobian, MaybeArray]


class Recipe(Protocol):
    """Derivatives that are not computed until asked for, so that a later rule can fuse with them."""

    @property
    def inputs(self) -> Sequence[Any]:
        """The jets whose derivatives `derive` reads; arrays may be among them."""

    def derive(self) -> Derivatives: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """A recipe that nothing fuses with. It keeps its inputs pending, for a rule that reads past it."""

    inputs: Sequence[Any]
    derive: Callable[[], Derivatives]


class JetArray:
    def __init__(self, value: jax.Array, derivatives: Derivatives | Recipe) -> None:
        self.value = jnp.asarray(value)
        self.recipe = None if isinstance(derivatives, tuple) else derivatives
        self._derivatives = self._shaped(derivatives) if isinstance(derivatives, tuple) else None
        self.origin = versions.remember_context()
        self._square: tuple[MaybeArray] | None = None
        self.call: Any = None  # the registry.Call that made it, while it is pending
        # How many recipes wait for each other, down from this one.
        self.depth: int = max((x.depth for x in self.pending_inputs()), default=0) + self.is_pending

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def is_pending(self) -> bool:
        return self._derivatives is None

    @property
    def has_square(self) -> bool:
        return self._square is not None

    @property
    def derivatives(self) -> Derivatives:
        if self._derivatives is None:
            assert self.recipe is not None
            with self.origin():
                self._derivatives = self._shaped(self.recipe.derive())
            self.call, self.depth = None, 0
        return self._derivatives

    def pending_inputs(self) -> list["JetArray"]:
        inputs = self.recipe.inputs if self.recipe and self.is_pending else ()
        return [x for x in inputs if is_jet(x) and x.is_pending]

    @property
    def jacobian(self) -> Jacobian:
        return self.derivatives[0]

    @property
    def laplacian(self) -> MaybeArray:
        return self.derivatives[1]

    def full_laplacian(self) -> jax.Array:
        return jnp.zeros_like(self.value) if self.laplacian is None else self.laplacian

    def square(self, metric: Metric) -> MaybeArray:
        """<J, W J>, computed once."""
        if self._square is None:
            with self.origin():
                known = getattr(self.recipe, "known_square", lambda: None)()
                self._square = (metric.inner(self.jacobian, self.jacobian) if known is None else known,)
        return self._square[0]

    def inner(self, other: "JetArray", metric: Metric) -> MaybeArray:
        return self.square(metric) if other is self else metric.inner(self.jacobian, other.jacobian)

    def _shaped(self, derivatives: Derivatives) -> Derivatives:
        jacobian, laplacian = derivatives
        if laplacian is not None and laplacian.shape != self.shape:
            laplacian = jnp.broadcast_to(laplacian, self.shape)
        return jacobian.broadcast_to(self.shape).compact(), laplacian


def is_jet(x: Any) -> bool:
    return isinstance(x, JetArray)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, JetArray) else x


def derivatives_of(x: Any) -> Derivatives:
    return x.derivatives if isinstance(x, JetArray) else (Jacobian(jnp.shape(x)), None)


def add(*parts: MaybeArray) -> MaybeArray:
    present = [part for part in parts if part is not None]
    return functools.reduce(jnp.add, present) if present else None


def times(*factors: Any) -> MaybeArray:
    return None if any(factor is None for factor in factors) else functools.reduce(jnp.multiply, factors)


def linear(fn: Callable[[jax.Array], jax.Array], x: MaybeArray) -> MaybeArray:
    return None if x is None else fn(x)
