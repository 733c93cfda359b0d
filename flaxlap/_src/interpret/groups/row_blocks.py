"""Layers on an array's blocks of rows, as one batched product with a matrix for each row."""

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.algebra.jet import JetArray, Operand, linear
from flaxlap._src.interpret.context import Call, Declined, Scope, rule_for
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.groups.chain import chain
from flaxlap._src.interpret.groups.multilinear import bilinear
from flaxlap._src.kernels.runtime.op import is_split_over_devices
from flaxlap._src.passes.plan.dense import DenseLayer
from flaxlap._src.passes.plan.products import Linear
from flaxlap._src.passes.plan.row_blocks import RowBlock, RowBlocks


def _matrix_for_each_row(form: RowBlocks, scope: Scope) -> jax.Array:
    pieces = []
    for block in form.blocks:
        pieces.append(lax.broadcast(scope.value(block.matrix), [block.stop - block.start]))
    return jnp.concatenate(pieces)


def _batched_product(form: RowBlocks) -> Einsum:
    """Describes x[..., row, ..., features] @ matrices[row, features, columns]."""
    first = form.blocks[0]
    assert isinstance(first.product.op, Linear)
    rows = list(range(form.x.ndim - 1))
    features, columns = first.matrix.shape
    sizes: dict[Label, int] = dict(zip(rows, form.x.shape))
    sizes |= {"features": features, "columns": columns}
    labels = ([*rows, "features"], [form.axis, "features", "columns"])
    precision = first.product.op.dot.params["precision"]
    return Einsum(labels, [*rows, "columns"], sizes, form.x.dtype, precision)


def _rows_of(whole: JetArray, axis: int, block: RowBlock) -> JetArray:
    def cut(array: jax.Array) -> jax.Array:
        return lax.slice_in_dim(array, block.start, block.stop, axis=axis)

    jacobian = whole.jacobian.slice(axis, block.start, block.stop)
    return JetArray.of(cut(whole.value), jacobian, linear(cut, whole.laplacian))


def _activated(product: JetArray, block: RowBlock, call: Call) -> Operand:
    """Applies the activation of the block's layer, if it has one."""
    form = block.layer.op
    if not isinstance(form, DenseLayer) or not form.activation:
        return product
    assert block.layer.body
    scope = Scope(call.scope, block.layer.body.nodes)
    scope[block.product.results[0]] = product
    return chain(scope.call(form.activation, call.context))


@rule_for("<rowblocks>")
def row_blocks(call: Call) -> list[Operand] | Declined:
    """Multiplies all rows at once. XLA fuses the slices of the result into whatever reads them."""
    form = call.node.op
    assert isinstance(form, RowBlocks)
    x = call.scope.jet(form.x)
    term = x.jacobian.full_term
    if term is None or term.index.shape[-1] > 1:
        return Declined("the Jacobian is not stored in full, so its blocks are cheap to copy")
    einsum = _batched_product(form)
    if einsum.sizes["columns"] > tuning.MAX_COLUMNS_PER_SLOT * term.width:
        return Declined("a matrix for each row would be larger than the Jacobian")
    if any(map(is_split_over_devices, call.values)):
        return Declined("an operand is split over devices")

    matrices = _matrix_for_each_row(form, call.scope)
    value = Contraction(einsum, call.context.kernels).of_arrays(x.value, matrices)
    value = jnp.broadcast_to(value, einsum.shape(einsum.out))
    whole = JetArray.of(value, *bilinear(einsum, [x, matrices], call.context))
    return [_activated(_rows_of(whole, form.axis, block), block, call) for block in form.blocks]
