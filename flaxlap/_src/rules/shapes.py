"""Operations that rearrange elements. Each does to the index what it does to the data."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian, concatenate
from flaxlap._src.algebra.jet import (
    Deferred,
    Derivatives,
    JetArray,
    MaybeArray,
    derivatives_of,
    is_jet,
    linear,
)
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import DEAD, Shape
from flaxlap._src.algebra.term import expand, tidy
from flaxlap._src.interpret.registry import Call, rule_for


def rearranged(x: Any, order: Sequence[int], shape: Shape) -> Any:
    """A jet or an array, transposed to `order` and then reshaped."""

    def move(array: Any) -> Any:
        return array.transpose(order).reshape(shape)

    if list(order) == sorted(order) and shape == x.shape:
        return x
    if not is_jet(x):
        return move(x)
    return JetArray(move(x.value), Deferred([x], lambda: (move(x.jacobian), linear(move, x.laplacian))))


def _moved(call: Call, value: jax.Array, jacobian: Jacobian) -> JetArray:
    return JetArray(value, (jacobian, linear(call.of_jets, call.args[0].laplacian)))


def deferred_linear(call: Call, of_jacobian: Callable[[Jacobian], Jacobian]) -> JetArray:
    """The result of a linear primitive with one operand."""
    (x,) = call.args
    return JetArray(
        call.primal(), Deferred([x], lambda: (of_jacobian(x.jacobian), linear(call.bind, x.laplacian)))
    )


@rule_for("reshape", "squeeze")
def reshape(call: Call) -> Any:
    order = call.params["dimensions"] if call.primitive.name == "reshape" else None
    shape = call.equation.outvars[0].aval.shape
    return deferred_linear(
        call, lambda jacobian: (jacobian.transpose(order) if order else jacobian).reshape(shape)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Repeated:
    """A broadcast of `base`, which has the same rank. A matrix product takes `base` instead."""

    base: JetArray

    @property
    def inputs(self) -> Sequence[Any]:
        return [self.base]

    def derive(self) -> Derivatives:
        return self.base.derivatives


@dataclasses.dataclass(frozen=True, eq=False)
class Reshaped:
    base: JetArray
    shape: Shape
    metric: Metric

    @property
    def inputs(self) -> Sequence[Any]:
        return [self.base]

    def derive(self) -> Derivatives:
        return self.base.jacobian.reshape(self.shape), linear(self._reshape, self.base.laplacian)

    def known_square(self) -> MaybeArray:
        """Squares the base, for which a later rule may want the same."""
        return linear(self._reshape, self.base.square(self.metric))

    def _reshape(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, self.base.shape).reshape(self.shape)


def _repeated(call: Call, value: jax.Array, shape: Shape) -> JetArray:
    """The operand, reshaped to `shape` and broadcast to the result."""
    x = call.args[0]
    if x.shape != shape:
        x = JetArray(x.value.reshape(shape), Reshaped(x, shape, call.context.metric))
    return x if x.shape == value.shape else JetArray(value, Repeated(x))


@rule_for("broadcast_in_dim")
def broadcast(call: Call) -> Any:
    value, x, axes = call.primal(), call.args[0], list(call.params["broadcast_dimensions"])
    if axes != sorted(axes):
        jacobian = x.jacobian.transpose(np.argsort(axes).tolist())
        return _moved(call, value, jacobian.place_axes(value.shape, sorted(axes)))
    return _repeated(call, value, tuple(dict(zip(axes, x.shape)).get(axis, 1) for axis in range(value.ndim)))


@rule_for("transpose")
def transpose(call: Call) -> Any:
    x = call.args[0]
    if x.is_pending and hasattr(x.recipe, "transposed"):
        return JetArray(call.primal(), x.recipe.transposed(call.params["permutation"]))
    return deferred_linear(call, lambda jacobian: jacobian.transpose(call.params["permutation"]))


@rule_for("rev")
def reverse(call: Call) -> Any:
    jacobian = call.args[0].jacobian
    for axis in call.params["dimensions"]:
        backwards = (slice(None),) * (axis + 1) + (slice(None, None, -1),)
        jacobian = jacobian.select(axis, jacobian.shape[axis], lambda array, at=backwards: array[at])
    return _moved(call, call.primal(), jacobian)


@rule_for("tile")
def tile(call: Call) -> Any:
    value, x = call.primal(), call.args[0]
    if all(1 in pair for pair in zip(call.params["reps"], x.shape)):
        return _repeated(call, value, x.shape)
    interleaved = tuple(itertools.chain(*zip(call.params["reps"], x.shape)))
    jacobian = x.jacobian.place_axes(interleaved, range(1, 2 * x.ndim, 2))
    return _moved(call, value, jacobian.reshape(value.shape))


@rule_for("slice")
def static_slice(call: Call) -> Any:
    jacobian, p = call.args[0].jacobian, call.params
    for axis, bounds in enumerate(zip(p["start_indices"], p["limit_indices"])):
        jacobian = jacobian.slice(axis, *bounds, p["strides"][axis] if p["strides"] else 1)
    return _moved(call, call.primal(), jacobian)


@rule_for("split", "unstack")
def split(call: Call) -> Any:
    values, x, axis = call.primal(), call.args[0], call.params["axis"]
    edges = np.cumsum([0, *call.params.get("sizes", [1] * len(values))]).tolist()
    laplacians = [None] * len(values) if x.laplacian is None else call.bind(x.laplacian)
    return [
        JetArray(value, (x.jacobian.slice(axis, start, stop).reshape(value.shape), laplacian))
        for value, laplacian, start, stop in zip(values, laplacians, edges, edges[1:])
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """A concatenation. A matrix product along its axis takes the parts one by one instead."""

    parts: Sequence[Any]
    axis: int
    dtype: Any

    @property
    def inputs(self) -> Sequence[Any]:
        return self.parts

    def derive(self) -> Derivatives:
        jacobians, laplacians = zip(*map(derivatives_of, self.parts))
        laplacian = None
        if any(lap is not None for lap in laplacians):
            full = [part.full_laplacian() if is_jet(part) else jnp.zeros_like(part) for part in self.parts]
            laplacian = lax.concatenate(full, self.axis)
        return concatenate(jacobians, self.axis, self.dtype), laplacian


@rule_for("concatenate")
def join(call: Call) -> Any:
    value = call.primal()
    return JetArray(value, Joined(call.args, call.params["dimension"], value.dtype))


def _with_axis(x: Any, axis: int) -> Any:
    insert = functools.partial(jnp.expand_dims, axis=axis)
    if not is_jet(x):
        return insert(x)
    value = insert(x.value)
    return JetArray(value, (x.jacobian.reshape(value.shape), linear(insert, x.laplacian)))


@rule_for("stack")
def stack(call: Call) -> Any:
    value, axis = call.primal(), call.params["axis"]
    return JetArray(value, Joined([_with_axis(x, axis) for x in call.args], axis, value.dtype))


@rule_for("pad")
def pad(call: Call) -> Any:
    value, (x, fill), config = call.primal(), call.args, call.params["padding_config"]
    jacobian, laplacian = Jacobian(value.shape), None
    zero = jnp.zeros((), value.dtype)
    padded_axes = [axis for axis, amounts in enumerate(config) if any(amounts)]
    for term in derivatives_of(x)[0].terms:
        data = lax.pad(term.expanded(x.shape, padded_axes), zero, [(0, 0, 0), *config])
        index = term.index
        for axis in padded_axes:
            if index.shape[axis + 1] > 1:
                low, _, gap = config[axis]
                source, rest = np.divmod(np.arange(value.shape[axis]) - low, gap + 1)
                inside = (rest == 0) & (source >= 0) & (source < x.shape[axis])
                inside = inside.reshape(-1, *[1] * (value.ndim - axis - 1))
                index = np.where(
                    inside, expand(index, x.shape, [axis]).take(source, axis + 1, mode="clip"), DEAD
                )
        jacobian += Jacobian.of(value.shape, tidy(data, index))
    if is_jet(fill):
        outside = lax.pad(jnp.zeros(x.shape, bool), True, config)
        jacobian += fill.jacobian.where(outside)
    if any(jet.laplacian is not None for jet in call.jets):
        laplacian = call.bind(*(a.full_laplacian() if is_jet(a) else jnp.zeros_like(a) for a in call.args))
    return JetArray(value, (jacobian, laplacian))
