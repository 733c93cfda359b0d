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

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    JetArray,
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
from flaxlap._src.interpret.groups.multilinear import bilinear
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.attention import attention as attention_op
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.runtime.precision import at_precision
from flaxlap._src.passes.recognise.attention import Attention, Labelled, Scale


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


def _scores_as_bias(
    query: Operand, key: Operand, bias: Operand | None, precision: PrecisionLike, context: Context
) -> JetArray:
    """Returns a jet with the derivatives of q k / sqrt(D) + bias.

    Its value is zero, since the kernel does not read the value of a bias.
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


def _keep_scores_sparse(
    arranged: dict[str, Operand], index: Index, precision: PrecisionLike, context: Context
) -> dict[str, Operand]:
    """Multiplies the query and the key here, if they are so sparse that padding them would cost more.

    The kernel then gets their product as a bias, and zeros of depth 1 in their place.
    """
    query = arranged["query"]
    key = arranged["key"]
    query_jacobian, _ = derivatives_of(query)
    key_jacobian, _ = derivatives_of(key)
    width = query_jacobian.width + key_jacobian.width
    if width == 0 or tuning.PADDING_ALLOWED * width > len(index):
        return arranged
    bias = _scores_as_bias(query, key, arranged.get("bias"), precision, context)
    return {
        "query": jnp.zeros_like(value_of(query)[..., :1]),
        "key": jnp.zeros_like(value_of(key)[..., :1]),
        "value": arranged["value"],
        "bias": bias,
    }


def _kernel_arrays(
    form: Attention, layout: _Layout, arranged: dict[str, Operand], index: Index, scope: Scope
) -> dict[str, jax.Array]:
    """Returns those operands of the kernel that have a batch axis, by name."""
    arrays = {name: value_of(arranged[name]) for name in ("query", "key", "value")}
    probabilities = layout.arrange_like_scores(scope[form.probabilities.value], form.probabilities)
    arrays["probabilities"] = value_of(probabilities)
    for name, x in arranged.items():
        jacobian, _ = derivatives_of(x)
        arrays[f"{name}_jacobian"] = jacobian.onto(index, form.mix.dtype)
        arrays[f"{name}_laplacian"] = full_laplacian(x)

    # A score has derivatives only where every mask equals its flag.
    conditions = []
    for part, flag in form.scores.masks:
        mask = value_of(layout.arrange_like_scores(scope[part.value], part))
        conditions.append(mask.astype(bool) == bool(flag))
    if conditions:
        arrays["mask"] = functools.reduce(jnp.logical_and, conditions)
    return arrays


def _run_kernel(
    op: Op, arrays: dict[str, jax.Array], weights: dict[str, jax.Array], kernels: str
) -> Sequence[jax.Array]:
    """Maps the kernel over the batch axis, which in a Jacobian comes after the slots."""

    def run_sample(sample: dict[str, jax.Array]) -> Sequence[jax.Array]:
        return op(kernels, **weights, **sample)

    batch_axes = {name: 1 if name.endswith("_jacobian") else 0 for name in arrays}
    return jax.vmap(run_sample, in_axes=(batch_axes,), out_axes=(1, 0))(arrays)


@rule_for("<attention>")
def attention(call: Call) -> JetArray | Declined:
    """Takes the values from the user's equations, and the derivatives from the attention kernel."""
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

    arranged = _keep_scores_sparse(arranged, index, precision, context)
    arrays = _kernel_arrays(form, layout, arranged, index, scope)
    data, laplacian = _run_kernel(at_precision(attention_op, precision), arrays, weights, context.kernels)

    # The kernel's axes are split into the user's again, and put in the order of the user's result.
    labels = layout.batch + layout.queries + layout.heads + layout.columns
    split_shape = mix.shape(labels)
    order = [labels.index(label) for label in mix.out if label in labels]
    shape = mix.shape(mix.out)
    jacobian = Jacobian.of(laplacian.shape, [Term(data, index)])
    jacobian = jacobian.reshape(split_shape).transpose(order).reshape(shape)
    value = scope.value(call.node.results[0])
    laplacian = laplacian.reshape(split_shape).transpose(order).reshape(shape)
    return JetArray.of(value, jacobian, laplacian)
