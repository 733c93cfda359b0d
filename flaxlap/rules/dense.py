"""x @ kernel for a constant matrix. It waits, so that the activation after it can join its kernel."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap.core import support
from flaxlap.core.context import Context
from flaxlap.core.jacobian import Jacobian, merge
from flaxlap.core.jet import Derivatives, JetArray, MaybeArray, add, is_jet
from flaxlap.core.registry import Call, rule_for
from flaxlap.core.support import Index, Shape
from flaxlap.core.term import Term
from flaxlap.kernels.dense import dense
from flaxlap.rules import operands
from flaxlap.rules.chain import Chain
from flaxlap.rules.products import Contraction
from flaxlap.rules.shapes import Joined

# Writing a product to memory and reading it back costs about this many multiply-adds per element.
_COST_OF_A_PASS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    """Some of the input features, and their rows of the kernel."""

    jet: JetArray
    kernel: jax.Array
    precision: Any

    def jacobian(self, terms: list[Term]) -> Jacobian:
        numbers = ((self.jet.ndim - 1,), (0,)), ((), ())
        product = Contraction.of(numbers, [self.jet.shape, self.kernel.shape], self.jet.dtype, self.precision)
        return product.of_jacobian(0, Jacobian(self.jet.shape, tuple(terms)), self.kernel)

    def laplacian(self) -> MaybeArray:
        lap = self.jet.laplacian
        return None if lap is None else jnp.dot(lap, self.kernel, precision=self.precision)

    def fills_rows(self, term: Term) -> bool:
        """Whether `term` makes a plain matrix product, with a row for each row of the value."""
        return term.data.shape[1:] == self.jet.shape and term.index.shape[-1] == 1


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    x: JetArray
    kernel: jax.Array
    precision: Any
    context: Context
    mixes_last_axis = True

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], self.kernel.shape[1])

    def _blocks(self, x: Any, start: int = 0) -> Iterator[_Block]:
        if not is_jet(x) or not x.shape[-1]:
            return
        if isinstance(x.recipe, Joined) and x.is_pending and x.recipe.axis == x.ndim - 1:
            for part in x.recipe.parts:
                yield from self._blocks(part, start)
                start += part.shape[-1]
        else:
            yield _Block(x, lax.slice_in_dim(self.kernel, start, start + x.shape[-1]), self.precision)

    def derive(self) -> Derivatives:
        if fused := self._fuse(None):
            return fused
        blocks = list(self._blocks(self.x))
        jacobian = sum(
            (block.jacobian([*block.jet.jacobian.terms]) for block in blocks), Jacobian(self.shape)
        )
        return jacobian, add(*(block.laplacian() for block in blocks))

    def derive_through(self, chain: Chain) -> Derivatives | None:
        """The derivatives of `chain`, whose base is this product; None if fusing would not pay."""
        return self._fuse(chain) if chain.has_shape_of_base else None

    def _fuse(self, chain: Chain | None) -> Derivatives | None:
        blocks = list(self._blocks(self.x))
        terms = {block: block.jet.jacobian.compact().terms for block in blocks}
        heavy = {
            block: full for block in blocks if (full := [t for t in terms[block] if block.fills_rows(t)])
        }
        if not heavy or not _is_full_precision(self.precision):
            return None
        last = [len(self.shape) - 1]
        index = support.union([support.union_along(t.index, last) for block in blocks for t in terms[block]])
        heavy = {block: full for block, full in heavy.items() if _is_worth_padding(block, full, index)}
        if not heavy or (chain is None and any(heavy.get(b) != [*terms[b]] for b in blocks)):
            return None
        activation = {} if chain is None else chain.operands(index)
        if activation is None:
            return None

        main, *sides = sorted(heavy, key=lambda block: -len(block.kernel))
        inputs = {b: operands.slots_by_rows(merge(heavy[b], index).data, b.jet.shape) for b in heavy}
        light = [
            block.jacobian([t for t in terms[block] if t not in heavy.get(block, ())]) for block in blocks
        ]
        jacobian, laplacian = dense(
            self.context.kernels,
            jacobian=inputs[main],
            kernel=main.kernel,
            laplacian=operands.as_rows(main.jet.laplacian, main.jet.shape),
            side_jacobian=jnp.concatenate([inputs[block] for block in sides], -1) if sides else None,
            side_kernel=jnp.concatenate([block.kernel for block in sides]) if sides else None,
            jacobian_offset=self._offset([term for part in light for term in part.terms], index),
            laplacian_offset=operands.as_rows(
                add(*(b.laplacian() for b in blocks if b is not main)), self.shape
            ),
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


def _is_full_precision(precision: Any) -> bool:
    """The kernels' own; a user who asked for another gets XLA's product."""
    return precision is None or precision == (lax.Precision.HIGHEST,) * 2


def _is_worth_padding(block: _Block, terms: list[Term], index: Index) -> bool:
    idle = len(index) - sum(term.width for term in terms)
    return idle * len(block.kernel) <= _COST_OF_A_PASS * len(index)


@rule_for("dot_general")
def dense_product(call: Call) -> Any:
    (summed, batch), side = call.params["dimension_numbers"], int(is_jet(call.args[1]))
    x, matrix = call.args[side], call.args[1 - side]
    if is_jet(matrix) or batch[0] or matrix.ndim != 2 or tuple(summed[side]) != (x.ndim - 1,):
        return NotImplemented
    value = call.primal()
    if (side and x.ndim > 1) or not x.dtype == matrix.dtype == value.dtype or not x.value.size * value.size:
        return NotImplemented
    kernel = jnp.asarray(matrix).T if summed[1 - side][0] else jnp.asarray(matrix)
    return JetArray(value, Product(x, kernel, call.params["precision"], call.context))
