"""x[..., features] @ kernel, for a constant matrix and an x that may come in parts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.einsum import Einsum, MatrixLabels, is_accurate, is_full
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
from flaxlap._src.interpret.context import Call, Context, Declined
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.dense import dense, dense_under, product
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.plan.products import Linear


def _times(x: jax.Array, kernel: jax.Array, precision: lax.PrecisionLike, context: Context) -> jax.Array:
    if not is_full(precision):
        return jnp.dot(x, kernel, precision=precision)
    (rows,) = product(context.kernels, rows=x.reshape(-1, len(kernel)), kernel=kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


@dataclasses.dataclass(frozen=True, eq=False)
class _Block:
    """Some of the input features, and their rows of the kernel."""

    jet: JetArray
    kernel: jax.Array
    precision: lax.PrecisionLike
    context: Context
    repeat: Callable[..., Derivatives] | None = None  # a gather of the rows, which comes after the product

    def derivatives(self, terms: Sequence[Term], with_laplacian: bool) -> Derivatives:
        """Of the product, from some of the jet's terms. The Laplacian joins one, to read the kernel once."""
        x, kernels = self.jet, self.context.kernels
        waiting, laplacian = x.laplacian if with_laplacian else None, None
        einsum = Einsum.of(
            (((x.ndim - 1,), (0,)), ((), ())), [x.shape, self.kernel.shape], x.dtype, self.precision
        )
        times = functools.partial(_times, kernel=self.kernel, precision=self.precision, context=self.context)
        total = Jacobian(shape := einsum.shape(einsum.out))
        for term in Jacobian(x.shape, tuple(terms)).compact().terms:
            if waiting is not None and self.fills_rows(term, shape[:-1]) and is_accurate(self.precision):
                data, laplacian = dense_under.get(self.precision, dense)(
                    kernels,
                    jacobian=operands.slots_by_rows(term.data, x.shape),
                    kernel=self.kernel,
                    laplacian=operands.as_rows(waiting, x.shape),
                )
                total += Jacobian.of(shape, [term.with_data(data.reshape(term.width, *shape))])
                waiting, laplacian = None, laplacian.reshape(shape)
            elif term.index.shape[-1] == 1 and term.data.shape[-1] == len(self.kernel):
                total += Jacobian.of(shape, [term.with_data(times(term.data))])
            else:
                total += Contraction(einsum, kernels).of_term(term, self.kernel)
        derivatives = total, add(laplacian, linear(times, waiting))
        return self.repeat(*derivatives) if self.repeat else derivatives

    def fills_rows(self, term: Term, rows: Shape) -> bool:
        """Whether `term` makes a plain matrix product, with a row for each row of the value."""
        return term.data.shape[1:] == (*rows, len(self.kernel)) and term.index.shape[-1] == 1

    def is_worth_padding(self, terms: list[Term], index: Index) -> bool:
        idle = len(index) - sum(term.width for term in terms)
        return idle * len(self.kernel) <= tuning.COST_OF_A_PASS * len(index)


def _repeated(gather: Call, rows: Shape, jacobian: Jacobian, laplacian: MaybeArray) -> Derivatives:
    jacobian, laplacian = picking.gather_derivatives(gather, jacobian, laplacian)
    shape = (*rows, jacobian.shape[-1])
    return jacobian.reshape(shape), linear(lambda lap: lap.reshape(shape), laplacian)


def _side_by_side(blocks: Sequence[tuple[Shape, Sequence[Term]]], index: Index, kernels: str) -> jax.Array:
    """[K, R, all features]: the sum of each block's terms, on `index`."""
    shape, most = blocks[0][0], max(len(terms) for _, terms in blocks)
    count, terms = math.prod(shape[:-1]), [term for _, own in blocks for term in own]
    is_gather = any(
        term.width > tuning.MAX_SELECTS
        and not support.is_uniform(support.squeezed(support.locate(index, term.index)))
        for term in terms
    )
    is_alike = all(own == shape for own, _ in blocks) and shape[-1] >= tuning.MIN_FEATURES
    if not (is_gather and is_alike and len(index) * count * len(blocks) * most <= tuning.MAX_HOST_TABLE):
        return jnp.concatenate(
            [operands.slots_by_rows(merge(own, index).data, size) for size, own in blocks], -1
        )
    table, start = np.full((len(index), count, len(blocks), most), support.DEAD), 0
    for i, (_, own) in enumerate(blocks):
        for j, term in enumerate(own):
            slots = np.broadcast_to(support.locate(index, term.index), (len(index), *shape[:-1], 1)).reshape(
                -1, count
            )
            table[..., i, j] = np.where(
                slots == support.DEAD, slots, start + slots * count + np.arange(count)
            )
            start += term.width * count
    rows = jnp.concatenate([term.data.reshape(1, -1, shape[-1]) for term in terms], 1)
    return picking.summed_rows(rows, 1, table, kernels).reshape(len(index), count, -1)


def _as_rows(x: Operand, einsum: Einsum, side: int, labels: MatrixLabels) -> Operand:
    shape = (*einsum.shape(labels.rows), math.prod(einsum.shape(labels.features)))
    return rearranged(x, [*map(einsum.labels[side].index, labels.rows + labels.features)], shape)


def _as_kernel(constant: jax.Array, einsum: Einsum, side: int, labels: MatrixLabels) -> jax.Array:
    ordered = lax.transpose(constant, [*map(einsum.labels[1 - side].index, labels.features + labels.columns)])
    return ordered.reshape(math.prod(einsum.shape(labels.features)), -1)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    value: jax.Array
    blocks: Sequence[_Block]
    precision: lax.PrecisionLike
    context: Context

    @staticmethod
    def of(x: JetArray, constant: jax.Array, einsum: Einsum, side: int, context: Context) -> "LinearMap":
        """The result has the rows of `einsum.as_matrix(side)`, and all its columns on one axis."""
        labels = einsum.as_matrix(side)
        rows = labels and _as_rows(x, einsum, side, labels)
        assert labels and is_jet(rows)
        kernel, precision = _as_kernel(constant, einsum, side, labels), einsum.precision
        value = _times(rows.value, kernel, precision, context)
        return LinearMap(value, [_Block(rows, kernel, precision, context)], precision, context)

    @staticmethod
    def of_group(call: Call) -> "LinearMap":
        form, scope, context = call.node.op, call.scope, call.context
        assert isinstance(form, Linear)
        einsum, side = einsum_of(form.dot), form.dot.operands.index(form.x)
        constant, precision = scope.value(form.dot.operands[1 - side]), einsum.precision
        if form.parts[0].origin is form.x:
            whole = LinearMap.of(scope.jet(form.x), constant, einsum, side, context)
            value, blocks = whole.value, [*whole.blocks]
        else:
            labels = einsum.as_matrix(side)
            assert labels
            kernel, blocks, pieces = _as_kernel(constant, einsum, side, labels), [], []
            for part in form.parts:
                rows = lax.slice_in_dim(kernel, part.start, part.start + part.shape[-1])
                pieces.append((scope.value(part.value).reshape(part.shape), rows))
                if part.gather:
                    repeat = functools.partial(_repeated, scope.call(part.gather, context), part.shape[:-1])
                    blocks.append(_Block(scope.jet(part.origin), rows, precision, context, repeat))
                elif part.value.varies and is_jet(
                    x := rearranged(scope[part.value], range(part.value.ndim), part.shape)
                ):
                    blocks.append(_Block(x, rows, precision, context))
            if all(part.shape[:-1] == form.x.shape[:-1] for part in form.parts):
                pieces = [(scope.value(form.x), kernel)]
            total = functools.reduce(jnp.add, (_times(x, rows, precision, context) for x, rows in pieces))
            value = jnp.broadcast_to(total, form.dot.results[0].shape)
        if form.dot.params["out_sharding"] is not None:
            value = scope.value(form.dot.results[0])
        return LinearMap(value, blocks, precision, context)

    def derivatives(self) -> Derivatives:
        if not isinstance(fused := self.fused(Slopes(self.value)), Declined):
            return fused
        parts = [block.derivatives(block.jet.jacobian.terms, True) for block in self.blocks]
        return sum((part[0] for part in parts), Jacobian(self.value.shape)), add(*(part[1] for part in parts))

    def fused(
        self, slopes: Slopes, residual: Term | None = None, scale: MaybeArray = None
    ) -> Derivatives | Declined:
        """The derivatives of an elementwise function of the product, plus `scale` times `residual`."""
        shape, blocks = self.value.shape, self.blocks
        if not is_accurate(self.precision):
            return Declined(f"the product has the precision {self.precision}")
        if any(block.repeat for block in blocks):
            return Declined("the rows are multiplied before a gather repeats them")
        terms = {block: block.jet.jacobian.terms for block in blocks}
        heavy = {b: full for b in blocks if (full := [t for t in terms[b] if b.fills_rows(t, shape[:-1])])}
        if heavy:
            index = support.union(
                [support.union_along(t.index, [len(shape) - 1]) for b in blocks for t in terms[b]]
            )
            heavy = {block: full for block, full in heavy.items() if block.is_worth_padding(full, index)}
        if not heavy or (slopes.first is None and any(heavy.get(b) != [*terms[b]] for b in blocks)):
            return Declined("the Jacobian is sparse or shared between rows, which costs less")
        if residual and not support.same(residual.index, index):
            return Declined("the skip connection depends on other inputs than the branch")
        activation = (
            {} if slopes.first is None else slopes.operands(self.context.algebra.metric, index, shape)
        )
        if activation is None:
            return Declined("the weights are sparse or of low rank")

        main, *sides = sorted(heavy, key=lambda block: -len(block.kernel))
        padded = lambda own: _side_by_side(
            [(b.jet.shape, heavy[b]) for b in own], index, self.context.kernels
        )
        light = [
            b.derivatives([t for t in terms[b] if t not in heavy.get(b, ())], b is not main) for b in blocks
        ]
        jacobian, laplacian = dense_under.get(self.precision, dense)(
            self.context.kernels,
            jacobian=padded([main]),
            kernel=main.kernel,
            laplacian=operands.as_rows(main.jet.laplacian, main.jet.shape),
            side_jacobian=padded(sides) if sides else None,
            side_kernel=jnp.concatenate([block.kernel for block in sides]) if sides else None,
            jacobian_offset=self._offset([term for part in light for term in part[0].terms], index),
            laplacian_offset=operands.as_rows(add(*(part[1] for part in light)), shape),
            residual=None if residual is None else operands.slots_by_rows(residual.data, shape),
            residual_scale=scale,
            **activation,
        )
        curved = "second" in activation or any(block.jet.laplacian is not None for block in blocks)
        term = Term(jacobian.reshape(len(index), *shape), index)
        return Jacobian.of(shape, [term]), laplacian.reshape(shape) if curved else None

    def _offset(self, terms: list[Term], index: Index) -> MaybeArray:
        if not terms:
            return None
        data, shape = merge(terms, index).data, self.value.shape
        is_shared = math.prod(data.shape[1:-1]) == 1
        return operands.slots_by_rows(data, (1,) * (len(shape) - 1) + shape[-1:] if is_shared else shape)
