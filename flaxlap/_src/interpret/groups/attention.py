"""Attention, whose jet takes one pass over the Jacobians of its query, key and value.

The kernel takes these layouts, after the batch axis that it is mapped over:

    query                        [queries, heads, depth]
    key                          [keys, heads, depth]
    value                        [keys, heads, columns]
    probabilities, bias, mask    [heads, queries, keys]
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    Derivatives,
    JetArray,
    MaybeArray,
    Operand,
    add,
    derivatives_of,
    full_laplacian,
    is_jet,
    linear,
    rearranged,
    value_of,
)
from flaxlap._src.algebra.precision import enough_for_both
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Context, Declined, Scope, rule_for
from flaxlap._src.interpret.groups import sparse_attention
from flaxlap._src.interpret.groups.multilinear import bilinear
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.attention import attention as attention_op
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.runtime.precision import at_precision
from flaxlap._src.passes.recognise.attention import Attention, Labelled, Scale

_Array = TypeVar("_Array", jax.Array, Jacobian)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The labels of the user's axes that make up each axis of the kernel."""

    sizes: dict[Label, int]
    batch: list[Label]
    heads: list[Label]
    queries: list[Label]
    keys: list[Label]
    depth: list[Label]
    columns: list[Label]

    def size(self, labels: Sequence[Label]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def arrange(self, x: Operand, part: Labelled, *kernel_axes: Sequence[Label]) -> Operand:
        """Gives `x`, which is labelled as `part`, the batch axis and then one axis for each list of labels.

        It is repeated along the labels that `part` lacks.
        """
        kernel_axes = (self.batch, *kernel_axes)
        labels = list(itertools.chain.from_iterable(kernel_axes))
        axis_of = part.axes
        labelled_axes = [axis_of[label] for label in labels if label in axis_of]
        other_axes = [axis for axis in range(x.ndim) if axis not in labelled_axes]
        stored_shape = tuple(self.sizes[label] if label in axis_of else 1 for label in labels)
        x = rearranged(x, labelled_axes + other_axes, stored_shape)

        value = jnp.broadcast_to(value_of(x), [self.sizes[label] for label in labels])
        x = JetArray.of(value, *derivatives_of(x)) if is_jet(x) else value
        kernel_shape = tuple(self.size(axis_labels) for axis_labels in kernel_axes)
        return rearranged(x, range(len(labels)), kernel_shape)

    def arrange_like_scores(self, x: Operand, part: Labelled) -> Operand:
        return self.arrange(x, part, self.heads, self.queries, self.keys)


def _varying_labels(x: Operand, part: Labelled) -> set[Label]:
    """Returns the labels of the axes along which the slots of `x` change their directions."""
    jacobian, _ = derivatives_of(x)
    varying_axes: set[int] = set()
    for term in jacobian.terms:
        varying_axes.update(support.varying_axes(term.index))
    return {label for label, axis in part.axes.items() if axis in varying_axes}


def _layout_of(form: Attention, scope: Scope) -> _Layout:
    """Tells the role of each label from the operands that have it."""
    parts = [form.query, form.key, form.value, form.probabilities]
    if form.scores.bias:
        parts.append(form.scores.bias)
    sizes = {}
    varying: set[Label] = set()
    for part in parts:
        for label, axis in part.axes.items():
            sizes[label] = part.value.shape[axis]
        varying |= _varying_labels(scope[part.value], part)

    query = form.query.labels
    key = form.key.labels
    scores = form.probabilities.labels
    shared = [label for label in query if label in key and label in scores]
    # A shared axis along which an index changes is a batch axis, since the closed form keeps sparsity along
    # those. The others count as heads, which the kernel reads where they lie.
    return _Layout(
        sizes,
        batch=[label for label in shared if label in varying],
        heads=[label for label in shared if label not in varying],
        queries=[label for label in scores if label not in key],
        keys=[label for label in scores if label not in query],
        depth=[label for label in query if label not in scores],
        columns=[label for label in form.value.labels if label not in scores],
    )


def _scaled(x: Operand, scale: Scale, extra_factor: float, call: Call) -> Operand:
    """Multiplies a jet by `scale` and `extra_factor`. A constant is returned as it is."""
    if not is_jet(x):
        return x
    # The usual scale cancels against the extra factor, which spares a pass over the Jacobian. A number that
    # is not known while tracing counts as NaN here, and so never cancels.
    known = math.prod((y.number or math.nan) ** exponent for y, exponent in scale.factors)
    if math.isclose(scale.sign * extra_factor * known, 1, rel_tol=float(jnp.finfo(x.dtype).eps)):
        return x
    factor = jnp.asarray(scale.sign * extra_factor, x.dtype)
    for y, exponent in scale.factors:
        number = jnp.ravel(call.scope.value(y))[0]
        factor = factor * number if exponent > 0 else factor / number
    return call.context.compose(Slopes(x.value * factor, factor), x)


def _arranged_operands(form: Attention, layout: _Layout, call: Call) -> dict[str, Operand]:
    """Returns the query, the key, the value and any bias by name, scaled and laid out for the kernel."""
    scope = call.scope
    scores = form.scores
    # The kernel divides the scores by the root of the depth, so the query is multiplied by it.
    root_of_depth = layout.size(layout.depth) ** 0.5
    query = _scaled(scope[form.query.value], scores.scale, root_of_depth, call)
    arranged = {
        "query": layout.arrange(query, form.query, layout.queries, layout.heads, layout.depth),
        "key": layout.arrange(scope[form.key.value], form.key, layout.keys, layout.heads, layout.depth),
        "value": layout.arrange(
            scope[form.value.value], form.value, layout.keys, layout.heads, layout.columns
        ),
    }
    if scores.bias:
        bias = _scaled(scope[scores.bias.value], scores.bias_scale, 1, call)
        arranged["bias"] = layout.arrange_like_scores(bias, scores.bias)
    return arranged


def _kernel_index(arranged: dict[str, Operand]) -> Index | None:
    """Returns the one index that the kernel uses for all operands. It changes along the batch axis only.

    The result is None if each query depends on far fewer directions than all of them together.
    """
    inner_axes = {1, 2, 3}
    axis_of_queries = {"query": 1, "bias": 2}
    covers = []
    width_for_one_query = 0
    for name, x in arranged.items():
        if is_jet(x) and x.jacobian.terms:
            covers.append(x.jacobian.cover(sorted(inner_axes)))
            width_for_one_query += len(x.jacobian.cover(inner_axes - {axis_of_queries.get(name)}))
    if not covers:
        return None
    index = support.union(covers)
    return index if len(index) <= 2 * width_for_one_query else None


def _scores(
    query: Operand, key: Operand, bias: Operand | None, precision: PrecisionLike, context: Context
) -> JetArray:
    """Returns a jet with the derivatives of q k / sqrt(D) + bias.

    Its value is zero, since only the probabilities are read.
    """
    sizes: dict[Label, int] = dict(zip("bihdbjhd", query.shape + key.shape))
    einsum = Einsum(("bihd", "bjhd"), "bhij", sizes, query.dtype, precision)
    jacobian, laplacian = bilinear(einsum, [query, key], context)

    def divide_by_root(x: jax.Array) -> jax.Array:
        return x * sizes["d"] ** -0.5

    jacobian = jacobian.map_data(divide_by_root)
    laplacian = linear(divide_by_root, laplacian)
    if is_jet(bias):
        jacobian += bias.jacobian
        laplacian = add(laplacian, bias.laplacian)
    return JetArray.of(jnp.zeros(jacobian.shape, query.dtype), jacobian, laplacian)


def _has_narrow_jacobian(factors: Sequence[Operand], index: Index) -> bool:
    """Tells whether the factors have derivatives, in so few slots that padding to `index` would cost more."""
    width = sum(derivatives_of(x)[0].width for x in factors)
    return 0 < tuning.PADDING_ALLOWED * width <= len(index)


def _prefers_quotient(values: Operand, index: Index, context: Context) -> bool:
    """Tells whether `sparse_attention` is faster than the kernel's op, for scores with a narrow Jacobian.

    The kernel reads a wide Jacobian of the values only once, which XLA cannot match. So it keeps that case
    wherever it runs.
    """
    jacobian, _ = derivatives_of(values)
    if tuning.PADDING_ALLOWED * jacobian.width <= len(index) or context.kernels == "xla":
        return True
    has_gpu_kernel = context.kernels == "native" or attention_op.has_run({"key": values.shape[1:]})
    return context.expects_accelerator and not has_gpu_kernel


def _with_scores_as_bias(arranged: dict[str, Operand], scores: JetArray) -> dict[str, Operand]:
    """Gives the kernel the finished scores as a bias, and zeros of depth 1 for the query and the key."""
    return {
        "query": jnp.zeros_like(value_of(arranged["query"])[..., :1]),
        "key": jnp.zeros_like(value_of(arranged["key"])[..., :1]),
        "value": arranged["value"],
        "bias": scores,
    }


def _mask(form: Attention, layout: _Layout, scope: Scope) -> MaybeArray:
    """Returns where the scores have derivatives, which is where every mask equals its flag."""
    conditions = []
    for part, flag in form.scores.masks:
        mask = value_of(layout.arrange_like_scores(scope[part.value], part))
        conditions.append(mask.astype(bool) == bool(flag))
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def _kernel_arrays(arranged: dict[str, Operand], index: Index) -> dict[str, jax.Array]:
    """Returns the values, Jacobians and Laplacians that the kernel takes, by name."""
    arrays = {name: value_of(arranged[name]) for name in ("query", "key", "value")}
    for name, x in arranged.items():
        jacobian, _ = derivatives_of(x)
        arrays[f"{name}_jacobian"] = jacobian.onto(index, x.dtype)
        arrays[f"{name}_laplacian"] = full_laplacian(x)
    return arrays


def _run_kernel(
    op: Op, arrays: dict[str, jax.Array], weights: dict[str, jax.Array], kernels: str
) -> Sequence[jax.Array]:
    """Maps the kernel over the batch axis, which in a Jacobian comes after the slots."""

    def run_sample(sample: dict[str, jax.Array]) -> Sequence[jax.Array]:
        return op(kernels, **weights, **sample)

    batch_axes = {name: 1 if name.endswith("_jacobian") else 0 for name in arrays}
    return jax.vmap(run_sample, in_axes=(batch_axes,), out_axes=(1, 0))(arrays)


def _in_kernel_layout(result: jax.Array, mix: Einsum, layout: _Layout) -> jax.Array:
    """Lays out the user's result as [batch, queries, heads, columns]."""
    kernel_axes = (layout.batch, layout.queries, layout.heads, layout.columns)
    labels = list(itertools.chain.from_iterable(kernel_axes))
    order = [mix.out.index(label) for label in labels]
    order += [axis for axis in range(result.ndim) if axis not in order]
    return result.transpose(order).reshape([layout.size(axis_labels) for axis_labels in kernel_axes])


def _in_users_layout(result: jax.Array, derivatives: Derivatives, mix: Einsum, layout: _Layout) -> JetArray:
    """Splits the kernel's axes into the user's again, and puts them in the order of the user's result."""
    labels = layout.batch + layout.queries + layout.heads + layout.columns
    order = [labels.index(label) for label in mix.out if label in labels]

    def restored(x: _Array) -> _Array:
        return x.reshape(mix.shape(labels)).transpose(order).reshape(result.shape)

    jacobian, laplacian = derivatives
    return JetArray.of(result, restored(jacobian), linear(restored, laplacian))


@rule_for("<attention>")
def attention(call: Call) -> JetArray | Declined:
    """Takes the values from the user's equations, and the derivatives from a closed form."""
    form = call.node.op
    assert isinstance(form, Attention) and form.scores.product
    scope = call.scope
    context = call.context
    mix = form.mix
    precision = enough_for_both(mix.precision, form.scores.product.params["precision"])

    layout = _layout_of(form, scope)
    arranged = _arranged_operands(form, layout, call)
    index = _kernel_index(arranged)
    if index is None:
        return Declined("each query depends on few inputs, which costs less")
    weights = operands.diagonal_weights(context.metric, index, mix.dtype)
    if weights is None or (weights and not support.is_uniform(index)):
        return Declined("the weights are not one diagonal for all rows")

    result = scope.value(call.node.results[0])
    probabilities = value_of(layout.arrange_like_scores(scope[form.probabilities.value], form.probabilities))
    mask = _mask(form, layout, scope)
    query = arranged["query"]
    key = arranged["key"]
    if _has_narrow_jacobian([query, key], index):
        scores = _scores(query, key, arranged.get("bias"), precision, context)
        if _has_narrow_jacobian([scores], index) and _prefers_quotient(arranged["value"], index, context):
            mixed = _in_kernel_layout(result, mix, layout)
            values = arranged["value"]
            derivatives = sparse_attention.mix(probabilities, scores, mask, values, mixed, precision, context)
            return _in_users_layout(result, derivatives, mix, layout)
        arranged = _with_scores_as_bias(arranged, scores)

    arrays = _kernel_arrays(arranged, index) | {"probabilities": probabilities}
    if mask is not None:
        arrays["mask"] = mask
    data, laplacian = _run_kernel(at_precision(attention_op, precision), arrays, weights, context.kernels)
    jacobian = Jacobian.of(laplacian.shape, [Term(data, index)])
    return _in_users_layout(result, (jacobian, laplacian), mix, layout)
