"""The derivatives of x[..., features] @ kernel, for a constant matrix `kernel`.

If x is a concatenation of features, it is kept in blocks, so that each keeps the sparsity of its Jacobian.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.einsum import Einsum, MatrixLabels
from flaxlap._src.algebra.jacobian import Jacobian, merge
from flaxlap._src.algebra.jet import (
    Derivatives,
    JetArray,
    MaybeArray,
    Operand,
    add,
    is_jet,
    linear,
    rearranged,
)
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import operands, picking
from flaxlap._src.interpret.context import Call, Context, Declined, Scope
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.dense import dense, product
from flaxlap._src.kernels.runtime.precision import at_precision
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.plan.products import Linear


def _times(x: jax.Array, kernel: jax.Array, precision: lax.PrecisionLike, context: Context) -> jax.Array:
    """Returns x @ kernel, from the native product where there is one."""
    product_op = at_precision(product, precision)
    (rows,) = product_op(context.kernels, rows=x.reshape(-1, len(kernel)), kernel=kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    """Some of the input features, and the part of the matrix that multiplies them.

    Attributes:
        repeat: Applies a gather that repeats the block's rows, if there is one. The gather is moved after
            the product, so that each row is multiplied only once.
    """

    jet: JetArray
    kernel: jax.Array
    precision: lax.PrecisionLike
    context: Context
    repeat: Callable[..., Derivatives] | None = None

    def derivatives(self, terms: Sequence[Term], with_laplacian: bool) -> Derivatives:
        """Multiplies some terms of the block's Jacobian by the matrix, and its Laplacian if that is asked."""
        x = self.jet
        dimension_numbers = (((x.ndim - 1,), (0,)), ((), ()))
        einsum = Einsum.of(dimension_numbers, [x.shape, self.kernel.shape], x.dtype, self.precision)
        shape = einsum.shape(einsum.out)

        jacobian = Jacobian(shape)
        laplacian = None
        # The Laplacian is multiplied along with the first term that suits, so that one read of the matrix
        # serves both.
        pending = x.laplacian if with_laplacian else None
        for term in Jacobian(x.shape, tuple(terms)).compact().terms:
            if pending is not None and self.fills_rows(term, shape[:-1]):
                data, laplacian = self._times_with_laplacian(term, pending)
                jacobian += Jacobian.of(shape, [term.with_data(data.reshape(term.width, *shape))])
                laplacian = laplacian.reshape(shape)
                pending = None
            elif self._is_plain_product(term):
                jacobian += Jacobian.of(shape, [term.with_data(self._times_kernel(term.data))])
            else:
                jacobian += Contraction(einsum, self.context.kernels).of_term(term, self.kernel)
        if pending is not None:
            laplacian = self._times_kernel(pending)

        if self.repeat:
            return self.repeat(jacobian, laplacian)
        return jacobian, laplacian

    def _times_kernel(self, x: jax.Array) -> jax.Array:
        return _times(x, self.kernel, self.precision, self.context)

    def _times_with_laplacian(self, term: Term, laplacian: jax.Array) -> Sequence[jax.Array]:
        """Multiplies a term's data and the Laplacian in one call. The results have one axis of rows."""
        dense_op = at_precision(dense, self.precision)
        return dense_op(
            self.context.kernels,
            jacobian=operands.slots_by_rows(term.data, self.jet.shape),
            kernel=self.kernel,
            laplacian=operands.as_rows(laplacian, self.jet.shape),
        )

    def _is_plain_product(self, term: Term) -> bool:
        """Tells whether `term` stores all features, and each of its slots has one direction for them all."""
        return term.index.shape[-1] == 1 and term.data.shape[-1] == len(self.kernel)

    def fills_rows(self, term: Term, rows: Shape) -> bool:
        """Tells whether `term` makes a plain matrix product, and stores every row of the value."""
        return self._is_plain_product(term) and term.data.shape[1:-1] == rows

    def is_worth_padding(self, terms: list[Term], index: Index) -> bool:
        """Tells whether the work on the slots that `terms` leave empty costs less than a separate pass."""
        empty_slots = len(index) - sum(term.width for term in terms)
        return empty_slots * len(self.kernel) <= tuning.COST_OF_A_PASS * len(index)


# This lists some terms of each of some blocks.
_TermsByBlock = dict[_Block, list[Term]]


def _repeat_rows(gather: Call, rows: Shape, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
    """Applies a gather of rows to the derivatives of a product, and gives the rows the shape `rows`."""
    jacobian, laplacian = picking.gather_derivatives(gather, jacobian, laplacian)
    shape = (*rows, jacobian.shape[-1])
    return jacobian.reshape(shape), linear(lambda lap: lap.reshape(shape), laplacian)


def _needs_gather(term: Term, index: Index) -> bool:
    """Tells whether moving `term` onto `index` takes a gather, rather than slices or a few selects."""
    if term.width <= tuning.MAX_SELECTS:
        return False
    slots = support.locate(index, term.index)
    return not support.is_uniform(support.squeezed(slots))


def _source_table(terms_by_block: _TermsByBlock, index: Index, rows: Shape) -> np.ndarray:
    """Returns table[slot, row, block, term], which says where each summand of `_side_by_side` lies.

    An entry counts through the rows of all slots of all terms, laid end to end. It is DEAD where a term
    lacks the slot's direction.
    """
    row_count = math.prod(rows)
    most_terms = max(len(terms) for terms in terms_by_block.values())
    table = np.full((len(index), row_count, len(terms_by_block), most_terms), support.DEAD)
    start = 0
    for block_number, terms in enumerate(terms_by_block.values()):
        for term_number, term in enumerate(terms):
            slots = support.locate(index, term.index)
            slots = np.broadcast_to(slots, (len(index), *rows, 1)).reshape(-1, row_count)
            sources = start + slots * row_count + np.arange(row_count)
            table[..., block_number, term_number] = np.where(slots == support.DEAD, slots, sources)
            start += term.width * row_count
    return table


def _side_by_side(terms_by_block: _TermsByBlock, index: Index, context: Context) -> jax.Array:
    """Adds up each block's terms on the slots of `index`, and joins the sums as [slots, rows, features]."""
    shapes = [block.jet.shape for block in terms_by_block]
    rows = shapes[0][:-1]
    features = shapes[0][-1]
    all_terms = list(itertools.chain.from_iterable(terms_by_block.values()))
    most_terms = max(len(terms) for terms in terms_by_block.values())
    table_size = len(index) * math.prod(rows) * len(terms_by_block) * most_terms

    # On a CPU, one kernel that sums rows from a table can replace the gathers, the sums and the join.
    by_table = (
        not context.expects_accelerator
        and any(_needs_gather(term, index) for term in all_terms)
        and all(shape == shapes[0] for shape in shapes)
        and features >= tuning.MIN_FEATURES
        and table_size <= tuning.MAX_HOST_TABLE
    )
    if by_table:
        table = _source_table(terms_by_block, index, rows)
        sources = jnp.concatenate([term.data.reshape(1, -1, features) for term in all_terms], 1)
        sums = picking.summed_rows(sources, 1, table, context.kernels)
        return sums.reshape(len(index), math.prod(rows), -1)

    pieces = []
    for block, terms in terms_by_block.items():
        merged = merge(terms, index)
        pieces.append(operands.slots_by_rows(merged.data, block.jet.shape))
    return jnp.concatenate(pieces, -1)


def _as_rows(x: Operand, einsum: Einsum, side: int, labels: MatrixLabels) -> Operand:
    """Lays out the operand on this side of the product as [*rows, features]."""
    order = [einsum.labels[side].index(label) for label in labels.rows + labels.features]
    feature_count = math.prod(einsum.shape(labels.features))
    return rearranged(x, order, (*einsum.shape(labels.rows), feature_count))


def _as_kernel(constant: jax.Array, einsum: Einsum, side: int, labels: MatrixLabels) -> jax.Array:
    """Lays out the operand on the other side of the product as [features, columns]."""
    order = [einsum.labels[1 - side].index(label) for label in labels.features + labels.columns]
    feature_count = math.prod(einsum.shape(labels.features))
    return lax.transpose(constant, order).reshape(feature_count, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """A product x @ kernel whose value is known, and whose derivatives are computed on request.

    That lets a group fuse the product's derivatives with those of the elementwise steps after it.
    """

    value: jax.Array
    kernel: jax.Array
    blocks: Sequence[_Block]
    precision: lax.PrecisionLike
    context: Context

    @staticmethod
    def of(x: JetArray, constant: jax.Array, einsum: Einsum, side: int, context: Context) -> "LinearMap":
        """Makes the product that `einsum` describes, with `x` on this side, as one block.

        The result has the rows of `einsum.as_matrix(side)`, and all its columns on one axis.
        """
        labels = einsum.as_matrix(side)
        assert labels
        rows = _as_rows(x, einsum, side, labels)
        assert is_jet(rows)
        kernel = _as_kernel(constant, einsum, side, labels)
        value = _times(rows.value, kernel, einsum.precision, context)
        block = _Block(rows, kernel, einsum.precision, context)
        return LinearMap(value, kernel, [block], einsum.precision, context)

    @staticmethod
    def of_group(call: Call) -> "LinearMap":
        """Makes the product of a group that has the form `Linear`."""
        form = call.node.op
        assert isinstance(form, Linear)
        scope = call.scope
        einsum = einsum_of(form.dot)
        side = form.dot.operands.index(form.x)
        constant = scope.value(form.dot.operands[1 - side])

        is_one_part = form.parts[0].origin is form.x
        if is_one_part:
            linear_map = LinearMap.of(scope.jet(form.x), constant, einsum, side, call.context)
        else:
            labels = einsum.as_matrix(side)
            assert labels
            kernel = _as_kernel(constant, einsum, side, labels)
            linear_map = LinearMap._of_parts(form, kernel, einsum.precision, scope, call.context)

        if form.dot.params["out_sharding"] is not None:
            # The user's equation gives the value the sharding that was asked for.
            return dataclasses.replace(linear_map, value=scope.value(form.dot.results[0]))
        return linear_map

    @staticmethod
    def _of_parts(
        form: Linear, kernel: jax.Array, precision: lax.PrecisionLike, scope: Scope, context: Context
    ) -> "LinearMap":
        """Makes a block for each part of x that has derivatives."""
        blocks = []
        factors = []  # The value is the sum of the products of these pairs.
        for part in form.parts:
            part_kernel = lax.slice_in_dim(kernel, part.start, part.start + part.shape[-1])
            factors.append((scope.value(part.value).reshape(part.shape), part_kernel))
            if part.gather:
                gather = scope.call(part.gather, context)
                repeat = functools.partial(_repeat_rows, gather, part.shape[:-1])
                blocks.append(_Block(scope.jet(part.origin), part_kernel, precision, context, repeat))
            elif part.value.varies:
                x = rearranged(scope[part.value], range(part.value.ndim), part.shape)
                if is_jet(x):
                    blocks.append(_Block(x, part_kernel, precision, context))

        # Multiplying part by part saves work on the value only if some part is broadcast along the rows.
        if all(part.shape[:-1] == form.x.shape[:-1] for part in form.parts):
            factors = [(scope.value(form.x), kernel)]
        products = (_times(rows, matrix, precision, context) for rows, matrix in factors)
        total = functools.reduce(jnp.add, products)
        value = jnp.broadcast_to(total, form.dot.results[0].shape)
        return LinearMap(value, kernel, blocks, precision, context)

    def derivatives(self) -> Derivatives:
        """Returns the derivatives of the product itself."""
        fused = self.fused(Slopes(self.value))
        if not isinstance(fused, Declined):
            return fused
        parts = [block.derivatives(block.jet.jacobian.terms, with_laplacian=True) for block in self.blocks]
        jacobians = [jacobian for jacobian, _ in parts]
        laplacians = [laplacian for _, laplacian in parts]
        return sum(jacobians, Jacobian(self.value.shape)), add(*laplacians)

    def fused(
        self, slopes: Slopes, residual: Term | None = None, scale: MaybeArray = None
    ) -> Derivatives | Declined:
        """Returns the derivatives of an elementwise function of the product, plus `scale` times `residual`.

        One call of the dense kernel multiplies the heavy terms, which are those that store every row. The
        light terms are multiplied apart, which costs less, and the kernel adds their products as an offset.
        """
        shape = self.value.shape
        if any(block.repeat for block in self.blocks):
            return Declined("the rows are multiplied before a gather repeats them")

        too_sparse = Declined("the Jacobian is sparse or shared between rows, which costs less")
        candidates = self._terms_that_fill_rows()
        if not candidates:
            return too_sparse
        index = self._covering_index()
        heavy = {block: terms for block, terms in candidates.items() if block.is_worth_padding(terms, index)}
        # With no function to apply, there is no gain in adding the light terms to the heavy ones.
        if not heavy or (slopes.first is None and not self._is_everything(heavy)):
            return too_sparse

        if residual and not support.same(residual.index, index):
            return Declined("the skip connection depends on other inputs than the branch")
        activation = (
            {} if slopes.first is None else slopes.operands(self.context.algebra.metric, index, shape)
        )
        if activation is None:
            return Declined("the weights are sparse or of low rank")

        product_operands = self._dense_operands(heavy, index)
        dense_op = at_precision(dense, self.precision)
        data, laplacian = dense_op(
            self.context.kernels,
            **product_operands,
            residual=None if residual is None else operands.slots_by_rows(residual.data, shape),
            residual_scale=scale,
            **activation,
        )
        jacobian = Jacobian.of(shape, [Term(data.reshape(len(index), *shape), index)])
        has_laplacian = "second" in activation or any(
            block.jet.laplacian is not None for block in self.blocks
        )
        return jacobian, laplacian.reshape(shape) if has_laplacian else None

    def _terms_that_fill_rows(self) -> _TermsByBlock:
        """Returns the terms that the dense kernel could multiply. Blocks that have none are left out."""
        rows = self.value.shape[:-1]
        found = {}
        for block in self.blocks:
            terms = [term for term in block.jet.jacobian.terms if block.fills_rows(term, rows)]
            if terms:
                found[block] = terms
        return found

    def _is_everything(self, terms_by_block: _TermsByBlock) -> bool:
        """Tells whether every block is listed, with all of its terms."""
        return all(terms_by_block.get(block) == list(block.jet.jacobian.terms) for block in self.blocks)

    def _covering_index(self) -> Index:
        """Returns an index that covers the terms of all blocks, and does not change along the features."""
        feature_axis = self.value.ndim - 1
        indices = []
        for block in self.blocks:
            for term in block.jet.jacobian.terms:
                indices.append(support.union_along(term.index, [feature_axis]))
        return support.union(indices)

    def _dense_operands(self, heavy: _TermsByBlock, index: Index) -> dict[str, MaybeArray]:
        """Returns those operands of the dense kernel that describe the product.

        The kernel has two inputs. The block with the most features is the main one, so that it is not
        copied, and the other heavy blocks are joined into the side input.
        """
        main, *sides = sorted(heavy, key=lambda block: -len(block.kernel))

        # The kernel multiplies the main block's Laplacian. Those of all other blocks go into the offset.
        light_terms: list[Term] = []
        light_laplacians = []
        for block in self.blocks:
            terms = [term for term in block.jet.jacobian.terms if term not in heavy.get(block, ())]
            jacobian, laplacian = block.derivatives(terms, with_laplacian=block is not main)
            light_terms += jacobian.terms
            light_laplacians.append(laplacian)

        arrays: dict[str, MaybeArray] = {
            "jacobian": _side_by_side({main: heavy[main]}, index, self.context),
            "kernel": main.kernel,
            "laplacian": operands.as_rows(main.jet.laplacian, main.jet.shape),
            "side_jacobian": None,
            "side_kernel": None,
        }
        if sides:
            arrays["side_jacobian"] = _side_by_side(
                {block: heavy[block] for block in sides}, index, self.context
            )
            arrays["side_kernel"] = jnp.concatenate([block.kernel for block in sides])
        arrays["jacobian_offset"] = self._jacobian_offset(light_terms, index)
        arrays["laplacian_offset"] = operands.as_rows(add(*light_laplacians), self.value.shape)
        return arrays

    def _jacobian_offset(self, terms: list[Term], index: Index) -> MaybeArray:
        """Returns the sum of `terms` as the kernel's operand. It has only one row if all rows are alike."""
        if not terms:
            return None
        data = merge(terms, index).data
        shape = self.value.shape
        rows_are_alike = math.prod(data.shape[1:-1]) == 1
        if rows_are_alike:
            shape = (1,) * (len(shape) - 1) + shape[-1:]
        return operands.slots_by_rows(data, shape)
