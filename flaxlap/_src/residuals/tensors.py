"""A primitive that stands for all derivatives of one order of a field, at one point.

Its `jvp` contracts the next such tensor with the tangent. So JAX's own `grad`, `jacfwd` and `hessian` leave a
graph of these tensors and plain arithmetic, from which the operators can be read. No tensor is computed.

A tensor has one leading axis for each `vmap` around it, then one axis for each differentiation, and then the
axes of the field's output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import errors, trees, tuning, versions
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.kernels.runtime.op import jvp_through


class CallSite(NamedTuple):
    """A place in the user's code that calls a field. It is the same in every trace of the residual."""

    name: str
    stack: tuple[errors.Frame, ...]

    @property
    def line(self) -> str:
        return errors.describe(self.stack) if self.stack else errors.source_line()


class LeftToAutodiff(Exception):
    """Ends a trace of the residual, so that it is traced again with plain calls at `sites`."""

    def __init__(self, sites: Sequence[CallSite], reason: str) -> None:
        super().__init__(reason)
        self.sites = sites
        self.reason = reason


# While a residual is traced this holds the sites that are left to autodiff, and otherwise None. It is part of
# the key of `jit`'s cache, so a function that was traced on the other side of `one_pass` is traced again.
plain_sites = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class FieldProgram:
    """A traced field. Its inputs are all the arrays that it reads, and none of its outputs is complex."""

    key: Hashable = dataclasses.field(repr=False)
    jaxpr: versions.Jaxpr = dataclasses.field(compare=False, repr=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash


# This has an entry for each `vmap`, the outermost first, which tells the operands that it maps along axis 0.
Mapped = tuple[tuple[bool, ...], ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The primitive's one parameter."""

    program: FieldProgram
    site: CallSite
    output: int
    by: tuple[int, ...] = ()  # The operand that each axis of derivatives belongs to.
    mapped: Mapped = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape for one sample."""
        jaxpr = self.program.jaxpr
        sizes = [jaxpr.in_avals[operand].size for operand in self.by]
        return (*sizes, *jaxpr.out_avals[self.output].shape)

    def next_by(self, operand: int) -> "Tensor":
        """Returns the tensor of the next order, unless the call is better left to autodiff."""
        aval = self.program.jaxpr.in_avals[operand]
        if jnp.issubdtype(aval.dtype, jnp.complexfloating):
            raise LeftToAutodiff([self.site], "it is differentiated by a complex argument")
        higher = dataclasses.replace(self, by=(operand, *self.by))
        entries = math.prod(higher.shape)
        if entries > tuning.MAX_TENSOR_ENTRIES:
            reason = f"its derivatives of order {len(higher.by)} have {entries} entries, too many to trace"
            raise LeftToAutodiff([self.site], reason)
        return higher

    def check_inputs(self, operands: Sequence[int]) -> None:
        """Leaves a call to autodiff if it is differentiated by something as large as its weights."""
        count = sum(self.program.jaxpr.in_avals[operand].size for operand in operands)
        if count > tuning.MAX_COORDINATES or len(operands) > tuning.MAX_COORDINATE_ARRAYS:
            reason = (
                f"it is differentiated by {count} numbers in {len(operands)} arrays; if those are the "
                "weights, take that gradient outside `one_pass`"
            )
            raise LeftToAutodiff([self.site], reason)


class _TensorPrimitive(Primitive):
    def bind_with_trace(self, trace: Any, operands: Sequence[Any], *rest: Any) -> Any:
        """Tells the rule for `jet` which operands move. `jet` itself gives the others a series of zeros."""
        bind: Callable[..., Any] = super().bind_with_trace
        if not isinstance(trace, jet.JetTrace):
            return bind(trace, operands, *rest)
        moving = []
        for position, operand in enumerate(operands):
            _, series = trace.to_primal_terms_pair(operand)
            if series is not jet.zero_series and is_differentiable(operand):
                moving.append(position)
        if not moving:
            primals = [trace.to_primal_terms_pair(operand)[0] for operand in operands]
            return bind(trace, primals, *rest)
        *types, params = rest  # Newer versions of JAX pass the operands' types too.
        return bind(trace, operands, *types, {**params, "moving": moving})


tensor_p = _TensorPrimitive("flaxlap_field")


def over_samples(fn: Callable[..., Any], mapped: Mapped) -> Callable[..., Any]:
    """Maps a function of one sample's operands as the `vmap`s around a call do."""
    for flags in reversed(mapped):
        fn = jax.vmap(fn, in_axes=tuple(0 if flag else None for flag in flags))
    return fn


def batched_type(sample: versions.Type, avals: Sequence[versions.Type], mapped: Mapped) -> versions.Type:
    """Returns the type `sample` with an axis for each `vmap`, which is sharded as it is in the operands."""
    if not mapped:
        return sample
    flags = mapped[0]
    inner_avals = [versions.sample_type(aval) if flag else aval for aval, flag in zip(avals, flags)]
    return versions.batch_type(batched_type(sample, inner_avals, mapped[1:]), avals[flags.index(True)])


def _type(*avals: versions.Type, tensor: Tensor) -> versions.Type:
    sample = tensor.program.jaxpr.out_avals[tensor.output]
    for size in reversed(tensor.shape[: len(tensor.by)]):
        sample = versions.repeated_type(sample, size)
    return batched_type(sample, avals, tensor.mapped)


def _by_nested_autodiff(*operands: jax.Array, tensor: Tensor) -> jax.Array:
    """Computes the tensor. This runs only if JAX has kept a custom rule that was traced in a residual."""

    def of_sample(by: tuple[int, ...], *sample: jax.Array) -> jax.Array:
        if not by:
            return versions.as_function(tensor.program.jaxpr)(*sample)[tensor.output]

        def of_flat_operand(flat: jax.Array) -> jax.Array:
            operand = flat.reshape(jnp.shape(sample[by[0]]))
            return of_sample(by[1:], *trees.replaced(sample, by[:1], [operand]))

        return jnp.moveaxis(jax.jacfwd(of_flat_operand)(jnp.ravel(sample[by[0]])), -1, 0)

    return over_samples(functools.partial(of_sample, tensor.by), tensor.mapped)(*operands)


def _contracted(derivatives: jax.Array, tangent: jax.Array, operand: int, mapped: Mapped) -> jax.Array:
    """Sums the first axis of derivatives against a tangent of the operand that it belongs to."""

    def of_sample(derivatives: jax.Array, tangent: jax.Array) -> jax.Array:
        flat_tangent = jnp.ravel(tangent).astype(derivatives.dtype)
        return jax.lax.dot_general(flat_tangent, derivatives, (((0,), (0,)), ((), ())), precision="highest")

    flags = tuple((True, level[operand]) for level in mapped)
    return over_samples(of_sample, flags)(derivatives, tangent)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, tensor: Tensor) -> tuple[jax.Array, Any]:
    if plain_sites.value is None:
        return jvp_through(functools.partial(_by_nested_autodiff, tensor=tensor), primals, tangents)
    value = tensor_p.bind(*primals, tensor=tensor)
    moving = []
    for operand, tangent in enumerate(tangents):
        if not isinstance(tangent, ad.Zero) and is_differentiable(primals[operand]):
            moving.append(operand)
    if not moving or not is_differentiable(value):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())

    tensor.check_inputs(moving)
    terms = []
    for operand in moving:
        higher = tensor_p.bind(*primals, tensor=tensor.next_by(operand))
        terms.append(_contracted(higher, tangents[operand], operand, tensor.mapped))
    return value, functools.reduce(jnp.add, terms)


def _taylor_series(
    primals: Sequence[jax.Array],
    series: Sequence[Sequence[jax.Array]],
    *,
    tensor: Tensor,
    moving: Sequence[int],
) -> tuple[jax.Array, Any]:
    """The rule for `jet`. The coefficients follow from y' = sum of (dy/dx) x' over the operands x."""

    @functools.cache
    def coefficient(tensor: Tensor, power: int) -> jax.Array:
        if power == 0:
            return tensor_p.bind(*primals, tensor=tensor)
        terms = []
        for operand in moving:
            for own_power in range(1, power + 1):
                higher = coefficient(tensor.next_by(operand), power - own_power)
                term = _contracted(higher, series[operand][own_power - 1], operand, tensor.mapped)
                terms.append(own_power / power * term)
        return functools.reduce(jnp.add, terms)

    value = coefficient(tensor, 0)
    if not is_differentiable(value):
        return value, jet.zero_series
    if plain_sites.value is not None:
        tensor.check_inputs(moving)
    order = len(series[0])
    return value, [coefficient(tensor, power) for power in range(1, order + 1)]


def _batch(
    axis: versions.BatchAxis, operands: Sequence[jax.Array], dims: Sequence[int | None], *, tensor: Tensor
) -> tuple[jax.Array, int | None]:
    flags = tuple(dim is not None for dim in dims)
    if not any(flags):
        return tensor_p.bind(*operands, tensor=tensor), None
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    batched = dataclasses.replace(tensor, mapped=(flags, *tensor.mapped))
    return tensor_p.bind(*moved, tensor=batched), 0


tensor_p.def_impl(_by_nested_autodiff)
tensor_p.def_abstract_eval(_type)
mlir.register_lowering(tensor_p, mlir.lower_fun(_by_nested_autodiff, multiple_results=False))
ad.primitive_jvps[tensor_p] = _jvp
jet.jet_rules[tensor_p] = cast(Any, _taylor_series)
versions.register_batching(tensor_p, _batch)
