"""An array that depends on the inputs, with its Jacobian and its Laplacian."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp

from flaxlap._src import meshes, versions
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.split import SplitJacobian
from flaxlap._src.algebra.support import Shape

# None stands for zero, which is never stored.
MaybeArray = jax.Array | None
Derivatives = tuple[Jacobian, MaybeArray]


@dataclasses.dataclass(frozen=True, eq=False)
class JetArray:
    value: jax.Array
    jacobian: Jacobian
    laplacian: MaybeArray
    known_square: MaybeArray = None  # This is <J, W J>, if the rule that made the jet had it for free.

    @staticmethod
    def of(
        value: jax.Array, jacobian: Jacobian, laplacian: MaybeArray, square: MaybeArray = None
    ) -> "JetArray":
        """Makes a jet from derivatives that only have to broadcast to `value`."""
        value = jnp.asarray(value)
        if laplacian is not None and laplacian.shape != value.shape:
            laplacian = jnp.broadcast_to(laplacian, value.shape)
        return JetArray(value, jacobian.broadcast_to(value.shape).compact(), laplacian, square)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def dtype(self) -> jnp.dtype:
        return self.value.dtype

    def map_arrays(self, fn: Callable[[jax.Array], jax.Array]) -> "JetArray":
        """Returns the same structure, with `fn` applied to each stored array, always in the same order."""
        return JetArray(fn(self.value), self.jacobian.map_data(fn), linear(fn, self.laplacian))

    def inner(self, other: "JetArray", metric: Metric) -> MaybeArray:
        if other is self and self.known_square is not None:
            return self.known_square
        a = self.jacobian
        b = other.jacobian
        if isinstance(a, SplitJacobian) and isinstance(b, SplitJacobian) and a.shape == b.shape:
            return a.inner(b, metric)
        return metric.inner(a, b)


# What a rule gets and gives: a plain array is a constant.
Operand = JetArray | jax.Array


def is_jet(x: object) -> TypeGuard[JetArray]:
    return isinstance(x, JetArray)


def value_of(x: Operand) -> jax.Array:
    return x.value if isinstance(x, JetArray) else x


def derivatives_of(x: Operand) -> Derivatives:
    return (x.jacobian, x.laplacian) if isinstance(x, JetArray) else (Jacobian(jnp.shape(x)), None)


def arrays_of(xs: Sequence[Operand]) -> list[jax.Array]:
    """Returns all the arrays that the operands store."""
    found: list[jax.Array] = []

    def collect(array: jax.Array) -> jax.Array:
        found.append(array)
        return array

    map_arrays(collect, xs)
    return found


def with_arrays(xs: Sequence[Operand], arrays: Iterable[jax.Array]) -> list[Operand]:
    """Returns the operands with other arrays in place of `arrays_of(xs)`."""
    rest = iter(arrays)
    return map_arrays(lambda _: next(rest), xs)


def map_arrays(fn: Callable[[jax.Array], jax.Array], xs: Sequence[Operand]) -> list[Operand]:
    return [x.map_arrays(fn) if isinstance(x, JetArray) else fn(x) for x in xs]


def full_laplacian(x: Operand) -> jax.Array:
    return filled(derivatives_of(x)[1], value_of(x))


def rearranged(x: Operand, order: Sequence[int], shape: Shape) -> Operand:
    """Returns the operand transposed to `order`, and then reshaped."""
    if list(order) == sorted(order) and shape == x.shape:
        return x

    def move(array: Any) -> Any:
        return array.transpose(order).reshape(shape)

    if not is_jet(x):
        return move(x)
    return JetArray.of(move(x.value), move(x.jacobian), linear(move, x.laplacian))


def filled(x: MaybeArray, like: jax.Array) -> jax.Array:
    """Returns `x`, or zeros for None, in a form fit to be a tangent of `like`, also inside `shard_map`."""
    full = jnp.zeros_like(like) if x is None else jnp.broadcast_to(x, like.shape)
    return meshes.vary_over(full, versions.varying_mesh_axes(like))


def add(*parts: MaybeArray) -> MaybeArray:
    present = [part for part in parts if part is not None]
    return functools.reduce(jnp.add, present) if present else None


def total(parts: Sequence[Derivatives]) -> Derivatives:
    """Adds up derivatives that broadcast against each other."""
    jacobian = functools.reduce(operator.add, (part[0] for part in parts))
    return jacobian, add(*(part[1] for part in parts))


def times(*factors: MaybeArray) -> MaybeArray:
    present = [factor for factor in factors if factor is not None]
    return functools.reduce(jnp.multiply, present) if len(present) == len(factors) else None


def linear(fn: Callable[[jax.Array], jax.Array], x: MaybeArray) -> MaybeArray:
    return None if x is None else fn(x)
