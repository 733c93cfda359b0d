"""A chain of elementwise operations is one function, whose derivatives are taken on values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, add, times
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.interpret.context import Context
from flaxlap._src.kernels.elementwise import elementwise as elementwise_op
from flaxlap._src.rules import operands


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """g(base): J = g' J_base and L = g' L_base + g'' <J_base, W J_base>."""

    base: JetArray
    context: Context
    first: MaybeArray = None  # None is 1
    second: MaybeArray = None  # None is 0
    keep: MaybeArray = None  # false where a select dropped the base, NaNs and all; None is true

    @property
    def inputs(self) -> Sequence[Any]:
        return [self.base]

    @property
    def mixes_last_axis(self) -> bool:
        return self.first is None and getattr(self.base.recipe, "mixes_last_axis", False)

    def slope(self) -> jax.Array:
        return jnp.ones((), self.base.dtype) if self.first is None else self.first

    @property
    def has_shape_of_base(self) -> bool:
        shapes = [x.shape for x in (self.first, self.second, self.keep) if x is not None]
        return self.base.ndim > 0 and np.broadcast_shapes(self.base.shape, *shapes) == self.base.shape

    def known_square(self) -> MaybeArray:
        if self.keep is not None or not self.base.has_square:
            return None
        return times(self.slope(), self.slope(), self.base.square(self.context.metric))

    def operands(self, index: Index) -> dict[str, Any] | None:
        """The function as operands of a kernel, for derivatives in the slots of `index`."""
        base = self.base
        parts = {"first": self.slope(), "second": self.second, "keep": self.keep}
        weights = (
            {}
            if self.second is None
            else operands.weights(self.context.metric, index, base.shape, base.dtype)
        )
        if weights is None:
            return None
        return weights | {name: operands.as_rows(x, base.shape) for name, x in parts.items() if x is not None}

    def _in_one_pass(self) -> Derivatives | None:
        base = self.base
        if self.second is None or not self.has_shape_of_base or base.has_square:
            return None
        term = base.jacobian.compact(base.shape).full_term
        if term is None or term.index.shape[-1] > 1 or base.shape[-1] < operands.MIN_FEATURES:
            return None
        index = term.index
        if (function := self.operands(index)) is None:
            return None
        jacobian, laplacian = elementwise_op(
            self.context.kernels,
            jacobian=operands.slots_by_rows(term.data, base.shape),
            laplacian=operands.as_rows(base.laplacian, base.shape),
            **function,
        )
        term = Term(jacobian.reshape(len(index), *base.shape), index)
        return Jacobian.of(base.shape, [term]), laplacian.reshape(base.shape)

    def derive(self) -> Derivatives:
        fuse = getattr(self.base.recipe, "derive_through", None)
        if fuse and self.first is not None and self.context.liveness.is_only_reader(self, self.base):
            with self.base.origin():
                if fused := fuse(self):
                    return fused
        if fused := self._in_one_pass():
            return fused
        # Masking before the products too keeps a dropped NaN out of the gradients of g' and g''.
        jacobian, laplacian = self._kept(self.base.jacobian), self._kept(self.base.laplacian)
        curvature = None
        if self.second is not None:
            curvature = times(self.second, self._kept(self.base.square(self.context.metric)))
        if self.first is not None:
            jacobian, laplacian = jacobian.scale(self.first), times(self.first, laplacian)
        return self._kept(jacobian), self._kept(add(laplacian, curvature))

    def _kept(self, x: Any) -> Any:
        if self.keep is None or x is None:
            return x
        return x.where(self.keep) if isinstance(x, Jacobian) else masked(x, self.keep)


def chain_of(jet: JetArray, context: Context) -> Chain:
    return jet.recipe if isinstance(jet.recipe, Chain) and jet.is_pending else Chain(jet, context)


def shared_chains(jets: Sequence[JetArray], context: Context) -> list[Chain] | None:
    """Each jet as a function of one base, if they have one."""
    chains = [chain_of(jet, context) for jet in jets]
    return chains if all(chain.base is chains[0].base for chain in chains) else None


def _kept_by_any(chains: Sequence[Chain]) -> MaybeArray:
    keeps = [chain.keep for chain in chains if chain.keep is not None]
    return None if len(keeps) < len(chains) else functools.reduce(jnp.logical_or, keeps)


def extend(chains: Sequence[Chain], value: jax.Array, first: MaybeArray, second: MaybeArray) -> JetArray:
    return JetArray(value, Chain(chains[0].base, chains[0].context, first, second, _kept_by_any(chains)))


def compose(
    jet: JetArray, context: Context, value: jax.Array, first: jax.Array, second: MaybeArray
) -> JetArray:
    """g(jet), from g, g' and g'' at its value."""
    chain = chain_of(jet, context)
    if chain.first is None:
        return extend([chain], value, first, second)
    curvature = add(times(first, chain.second), times(second, chain.first, chain.first))
    return extend([chain], value, first * chain.first, curvature)


def filled(x: MaybeArray, value: jax.Array) -> jax.Array:
    return jnp.zeros_like(value) if x is None else jnp.broadcast_to(x, value.shape)


def differentiate(
    fn: Callable[..., jax.Array], jets: Sequence[JetArray], chains: Sequence[Chain], curved: bool
) -> tuple[jax.Array, MaybeArray]:
    """The first and second derivative of the elementwise `fn` by the base that `chains` share."""
    values = [jet.value for jet in jets]
    firsts = [filled(chain.slope(), x) for chain, x in zip(chains, values)]
    seconds = [filled(chain.second, x) for chain, x in zip(chains, values)]

    def tangent(x: list[jax.Array], t: list[jax.Array]) -> jax.Array:
        return jax.jvp(fn, x, t)[1]

    bent = any(chain.second is not None for chain in chains)
    if curved and bent:
        return jax.jvp(tangent, (values, firsts), (firsts, seconds))
    if curved:
        return jax.jvp(lambda x: tangent(x, firsts), (values,), (firsts,))
    return tangent(values, firsts), tangent(values, seconds) if bent else None
