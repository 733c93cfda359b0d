"""Gathers and dynamic slices. Sparsity survives them if their positions are known while tracing."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, linear
from flaxlap._src.algebra.support import DEAD, Shape
from flaxlap._src.algebra.term import Term, expand, tidy
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules.chain import Chain, chain_of
from flaxlap._src.rules.positions import has_long_rows, known_values, row_rank, summed_rows, whole_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Gathered:
    """Picked elements of `base`. A matrix product that would meet its rows many times takes `base` first."""

    base: JetArray
    call: Call
    shape: Shape

    @property
    def inputs(self) -> list[JetArray]:
        return [self.base]

    @property
    def repeats_rows(self) -> bool:
        keeps_rows = (self.base.ndim - 1, None, len(self.shape) - 1) in whole_axes(self.call)
        return keeps_rows and math.prod(self.shape) > self.base.value.size

    def derive(self) -> Derivatives:
        return self.of(*self.base.derivatives)

    def of(self, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
        """The same picks from these derivatives. With `repeats_rows`, their rows may have another length."""
        call, shape, positions = self.call, jacobian.shape, self.call.args[1]
        sizes, out = tuple(call.params["slice_sizes"]), self.shape
        if shape != self.base.shape:
            sizes, out = (*sizes[:-1], shape[-1]), (*out[:-1], shape[-1])

        def gather(operand: Any, positions: Any = positions, fill: int = 0) -> Any:
            # The operand may have size 1 along axes that are taken whole.
            params = call.params | {"slice_sizes": tuple(map(min, sizes, operand.shape)), "fill_value": fill}
            return versions.bind(call.primitive, [operand, positions], params)

        moved = set(range(len(shape))) - {tie[0] for tie in whole_axes(call)}
        rank = row_rank([(tie[0], tie[2]) for tie in whole_axes(call)], shape, out)
        constants = call.context.constants

        @functools.cache
        def table() -> np.ndarray:
            numbers = np.arange(math.prod(shape[:-rank]), dtype=np.int32).reshape(shape[:-rank] + (1,) * rank)
            picked = versions.on_host(
                functools.partial(gather, positions=constants.value(positions), fill=DEAD), numbers
            )
            return picked.reshape(*out[:-rank], 1)

        def picked(term: Term) -> jax.Array:
            if constants.is_known(positions) and has_long_rows(term.data, rank):
                return summed_rows(term.expanded(shape, range(len(shape) - rank)), rank, table(), call)
            return jax.vmap(gather)(term.expanded(shape, moved))

        terms = []
        for term in jacobian.terms:
            if support.is_uniform(term.index):
                index = term.index.reshape(-1, *[1] * len(out))
            else:
                pick = functools.partial(gather, positions=constants.value(positions), fill=DEAD)
                index = versions.on_host(jax.vmap(pick), expand(term.index, shape, moved).astype(np.int32))
            terms += tidy(picked(term), index.astype(int))
        return Jacobian.of(out, terms), linear(gather, laplacian)


@rule_for("gather")
def gather(call: Call) -> Any:
    x, positions = call.args
    known = call.context.constants.is_known(positions)
    if not known and not all(support.is_uniform(term.index) for term in x.jacobian.terms):
        return NotImplemented
    value = call.primal()
    if not value.size:
        return NotImplemented
    if not known:
        return JetArray(value, Gathered(x, call, value.shape).derive())
    chain = chain_of(x, call.context)
    if chain.second is None or not chain.has_shape_of_base or value.size >= x.value.size:
        return JetArray(value, Gathered(x, call, value.shape))

    def pick(array: jax.Array) -> jax.Array:
        params = call.params | {"fill_value": 0}
        return versions.bind(call.primitive, [jnp.broadcast_to(array, x.shape), positions], params)

    # Picking before the function is less work, and its poles among the other entries never meet W.
    base = JetArray(pick(chain.base.value), Gathered(chain.base, call, value.shape))
    parts = (linear(pick, part) for part in (chain.first, chain.second, chain.keep))
    return JetArray(value, Chain(base, call.context, *parts))


def _clamped_starts(call: Call, starts: list[Any], outer: Shape, inner: Shape) -> list[int] | None:
    known = known_values(call, starts)
    return None if known is None else [int(np.clip(s, 0, n - m)) for s, n, m in zip(known, outer, inner)]


@rule_for("dynamic_slice")
def dynamic_slice(call: Call) -> Any:
    x, sizes = call.args[0], call.params["slice_sizes"]
    if (starts := _clamped_starts(call, call.args[1:], x.shape, sizes)) is None:
        return NotImplemented
    jacobian = x.jacobian
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        jacobian = jacobian.slice(axis, start, start + size)
    return JetArray(call.primal(), (jacobian, linear(call.of_jets, x.laplacian)))
