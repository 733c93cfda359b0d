"""x @ kernel for a constant matrix. It waits, so that the activation after it can join its kernel."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian, merge
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, add, is_jet, linear, value_of
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Context
from flaxlap._src.kernels.dense import dense
from flaxlap._src.kernels.dense import product as product_op
from flaxlap._src.rules import operands
from flaxlap._src.rules.chain import Chain
from flaxlap._src.rules.contraction import Contraction, is_full
from flaxlap._src.rules.gathers import Gathered
from flaxlap._src.rules.shapes import Joined, Repeated

# Writing a product to memory and reading it back costs about this many multiply-adds per element.
_COST_OF_A_PASS = 64


def _times(x: jax.Array, kernel: jax.Array, precision: Any, context: Context) -> jax.Array:
    if not is_full(precision):
        return jnp.dot(x, kernel, precision=precision)
    (rows,) = product_op(context.kernels, rows=x.reshape(-1, len(kernel)), kernel=kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    """Some of the input features, and their rows of the kernel."""

    jet: JetArray
    kernel: jax.Array
    precision: Any
    context: Context

    def _times(self, x: jax.Array) -> jax.Array:
        return _times(x, self.kernel, self.precision, self.context)

    def derivatives(self, terms: Sequence[Term], with_laplacian: bool) -> Derivatives:
        """Of the product, from some of the jet's terms. The Laplacian joins one, to read the kernel once."""
        waiting, laplacian = self.jet.laplacian if with_laplacian else None, None
        numbers = ((self.jet.ndim - 1,), (0,)), ((), ())
        product = Contraction.of(
            numbers, [self.jet.shape, self.kernel.shape], self.jet.dtype, self.precision, self.context.kernels
        )
        shape = product.shape(product.out)
        total = Jacobian(shape)
        for term in Jacobian(self.jet.shape, tuple(terms)).compact().terms:
            if waiting is not None and self.fills_rows(term, shape[:-1]) and is_full(self.precision):
                data, laplacian = dense(
                    self.context.kernels,
                    jacobian=operands.slots_by_rows(term.data, self.jet.shape),
                    kernel=self.kernel,
                    laplacian=operands.as_rows(waiting, self.jet.shape),
                )
                total += Jacobian.of(shape, [term.with_data(data.reshape(term.width, *shape))])
                waiting, laplacian = None, laplacian.reshape(shape)
            elif term.index.shape[-1] == 1 and term.data.shape[-1] == len(self.kernel):
                total += Jacobian.of(shape, [term.with_data(self._times(term.data))])
            else:
                total += product.of_term(0, term, self.kernel)
        return total, add(laplacian, linear(self._times, waiting))

    def all_derivatives(self) -> Derivatives:
        if gathered := _repeated_rows(self.jet):
            return gathered.of(*dataclasses.replace(self, jet=gathered.base).all_derivatives())
        return self.derivatives(self.jet.jacobian.terms, True)

    def fills_rows(self, term: Term, rows: Shape) -> bool:
        """Whether `term` makes a plain matrix product, with a row for each row of the value."""
        return term.data.shape[1:] == (*rows, len(self.kernel)) and term.index.shape[-1] == 1


def _repeated_rows(x: JetArray) -> Gathered | None:
    """How `x` repeats the rows of another jet, as edges do those of their nodes, if it does."""
    return x.recipe if x.is_pending and isinstance(x.recipe, Gathered) and x.recipe.repeats_rows else None


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    x: JetArray
    kernel: jax.Array
    precision: Any
    context: Context
    mixes_last_axis = True

    @property
    def inputs(self) -> Sequence[Any]:
        return [self.x]

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], self.kernel.shape[1])

    def _parts(self, x: Any, start: int = 0) -> Iterator[tuple[Any, jax.Array]]:
        """The pieces that `x` was joined from, before they were repeated, with their rows of the kernel."""
        recipe = x.recipe if is_jet(x) else None
        if isinstance(recipe, Joined) and x.is_pending and recipe.axis == x.ndim - 1:
            for part in recipe.parts:
                yield from self._parts(part, start)
                start += part.shape[-1]
        elif isinstance(recipe, Repeated) and recipe.base.shape[-1] == x.shape[-1]:
            yield from self._parts(recipe.base, start)
        elif x.shape[-1]:
            yield x, lax.slice_in_dim(self.kernel, start, start + x.shape[-1])

    def _blocks(self) -> list[_Block]:
        return [
            _Block(x, kernel, self.precision, self.context) for x, kernel in self._parts(self.x) if is_jet(x)
        ]

    def value(self) -> jax.Array:
        parts = list(self._parts(self.x))
        if all(x.shape[:-1] == self.shape[:-1] for x, _ in parts):
            parts = [(self.x, self.kernel)]
        products = [_times(value_of(x), kernel, self.precision, self.context) for x, kernel in parts]
        return jnp.broadcast_to(functools.reduce(jnp.add, products), self.shape)

    def derive(self) -> Derivatives:
        if fused := self._fuse(None):
            return fused
        parts = [block.all_derivatives() for block in self._blocks()]
        return sum((part[0] for part in parts), Jacobian(self.shape)), add(*(part[1] for part in parts))

    def derive_through(self, chain: Chain) -> Derivatives | None:
        """The derivatives of `chain`, whose base is this product; None if fusing would not pay."""
        return self._fuse(chain) if chain.has_shape_of_base else None

    def derive_with_residual(self, chain: Chain, residual: Jacobian, scale: MaybeArray) -> Derivatives | None:
        """The same, with `residual` times `scale` added to the Jacobian."""
        if (term := residual.full_term) is None:
            return None
        return self._fuse(None if chain.first is None else chain, term, scale)

    def _fuse(
        self, chain: Chain | None, residual: Term | None = None, scale: MaybeArray = None
    ) -> Derivatives | None:
        blocks = self._blocks()
        if any(_repeated_rows(block.jet) for block in blocks):
            return None
        terms = {block: block.jet.jacobian.terms for block in blocks}
        heavy = {
            block: full
            for block in blocks
            if (full := [t for t in terms[block] if block.fills_rows(t, self.shape[:-1])])
        }
        if not heavy or not is_full(self.precision):
            return None
        last = [len(self.shape) - 1]
        index = support.union([support.union_along(t.index, last) for block in blocks for t in terms[block]])
        heavy = {block: full for block, full in heavy.items() if _is_worth_padding(block, full, index)}
        if not heavy or (chain is None and any(heavy.get(b) != [*terms[b]] for b in blocks)):
            return None
        if residual and not support.same(residual.index, index):
            return None
        activation = {} if chain is None else chain.operands(index)
        if activation is None:
            return None

        main, *sides = sorted(heavy, key=lambda block: -len(block.kernel))
        inputs = {b: operands.slots_by_rows(merge(heavy[b], index).data, b.jet.shape) for b in heavy}
        light = [
            b.derivatives([t for t in terms[b] if t not in heavy.get(b, ())], b is not main) for b in blocks
        ]
        jacobian, laplacian = dense(
            self.context.kernels,
            jacobian=inputs[main],
            kernel=main.kernel,
            laplacian=operands.as_rows(main.jet.laplacian, main.jet.shape),
            side_jacobian=jnp.concatenate([inputs[block] for block in sides], -1) if sides else None,
            side_kernel=jnp.concatenate([block.kernel for block in sides]) if sides else None,
            jacobian_offset=self._offset([term for part in light for term in part[0].terms], index),
            laplacian_offset=operands.as_rows(add(*(part[1] for part in light)), self.shape),
            residual=None if residual is None else operands.slots_by_rows(residual.data, self.shape),
            residual_scale=scale,
            **activation,
        )
        term = Term(jacobian.reshape(len(index), *self.shape), index)
        curved = "second" in activation or any(block.jet.laplacian is not None for block in blocks)
        return Jacobian.of(self.shape, [term]), laplacian.reshape(self.shape) if curved else None

    def _offset(self, terms: list[Term], index: Index) -> MaybeArray:
        if not terms:
            return None
        data = merge(terms, index).data
        shared = (1,) * (len(self.shape) - 1) + self.shape[-1:]
        return operands.slots_by_rows(data, shared if operands.is_shared_by_rows(data) else self.shape)


def _is_worth_padding(block: _Block, terms: list[Term], index: Index) -> bool:
    idle = len(index) - sum(term.width for term in terms)
    return idle * len(block.kernel) <= _COST_OF_A_PASS * len(index)
