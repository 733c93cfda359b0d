"""Attention, whose jet takes one pass over the Jacobians of its query, key and value."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.einsum import Einsum, Label, is_accurate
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
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Context, Declined, rule_for
from flaxlap._src.interpret.groups.multilinear import bilinear
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.attention import attention as attention_op
from flaxlap._src.passes.recognise.attention import Attention, Labelled, Scale


def _grouped(x: Operand, part: Labelled, sizes: dict[Label, int], *groups: Sequence[Label]) -> Operand:
    """With one axis for each group of labels, repeated along the labels that `part` lacks."""
    labels, axes = [label for group in groups for label in group], part.axes
    order = [axes[label] for label in labels if label in axes]
    order += [axis for axis in range(x.ndim) if axis not in order]
    x = rearranged(x, order, tuple(sizes[label] if label in axes else 1 for label in labels))
    value = jnp.broadcast_to(value_of(x), [sizes[label] for label in labels])
    x = JetArray.of(value, *derivatives_of(x)) if is_jet(x) else value
    return rearranged(
        x, range(len(labels)), tuple(math.prod(sizes[label] for label in group) for group in groups)
    )


def _varying_labels(x: Operand, part: Labelled) -> set[Label]:
    varying = {axis for term in derivatives_of(x)[0].terms for axis in support.varying_axes(term.index)}
    return {label for label, axis in part.axes.items() if axis in varying}


def _scaled(x: JetArray, scale: Scale, times: float, call: Call) -> JetArray:
    """`x` times the scale. The usual scale cancels against `times`, which spares a pass over the Jacobian."""
    known = math.prod((y.number or math.nan) ** exponent for y, exponent in scale.factors)
    if math.isclose(scale.sign * times * known, 1, rel_tol=float(jnp.finfo(x.dtype).eps)):
        return x
    factor = jnp.asarray(scale.sign * times, x.dtype)
    for y, exponent in scale.factors:
        number = jnp.ravel(call.scope.value(y))[0]
        factor = factor * number if exponent > 0 else factor / number
    return call.context.compose(Slopes(x.value * factor, factor), x)


def _slots(query: Operand, key: Operand, value: Operand, bias: Operand | None) -> Index | None:
    """The kernel's slots; None if each query depends on far fewer inputs than all of them do."""
    query_axes = [(query, 1), (key, None), (value, None), (bias, 2)]
    live = [(x.jacobian, axis) for x, axis in query_axes if is_jet(x) and x.jacobian.terms]
    if not live:
        return None
    index = support.union([jacobian.cover([1, 2, 3]) for jacobian, _ in live])
    needed = sum(len(jacobian.cover({1, 2, 3} - {axis})) for jacobian, axis in live)
    return index if len(index) <= 2 * needed else None


def _scores_as_bias(query: Operand, key: Operand, bias: Operand | None, context: Context) -> JetArray:
    """The derivatives of q k / sqrt(D) + bias. The kernel reads no value of a bias."""
    sizes: dict[Label, int] = dict(zip("bihdbjhd", query.shape + key.shape))
    einsum = Einsum(("bihd", "bjhd"), "bhij", sizes, query.dtype, None)
    jacobian, laplacian = bilinear(einsum, [query, key], context)
    scaled = lambda x: x * sizes["d"] ** -0.5
    jacobian, laplacian = jacobian.map_data(scaled), linear(scaled, laplacian)
    if is_jet(bias):
        jacobian, laplacian = jacobian + bias.jacobian, add(laplacian, bias.laplacian)
    return JetArray.of(jnp.zeros(jacobian.shape, query.dtype), jacobian, laplacian)


@rule_for("<attention>")
def attention(call: Call) -> JetArray | Declined:
    form, scope, context = call.node.op, call.scope, call.context
    assert isinstance(form, Attention) and form.scores.product
    scores, mix = form.scores, form.mix
    if not is_accurate(mix.precision) or not is_accurate(form.scores.product.params["precision"]):
        return Declined("a product has a precision of its own")
    parts = [part for part in (form.query, form.key, form.value, form.probabilities, scores.bias) if part]
    query, key, value, weights = (part.labels for part in parts[:4])
    sizes = {label: part.value.shape[axis] for part in parts for label, axis in part.axes.items()}
    shared = [label for label in query if label in key and label in weights]
    # The closed form keeps sparsity along batch axes, and reads the heads where they lie.
    varying = set().union(*(_varying_labels(scope[part.value], part) for part in parts))
    batch, heads = ([label for label in shared if (label in varying) == flag] for flag in (True, False))
    rows, keys = ([x for x in weights if x not in other] for other in (key, query))
    depth, columns = ([x for x in own if x not in weights] for own in (query, value))

    def arranged(
        part: Labelled, *groups: Sequence[Label], scale: Scale | None = None, times: float = 1
    ) -> Operand:
        x = scope[part.value]
        x = _scaled(x, scale, times, call) if scale and is_jet(x) else x
        return _grouped(x, part, sizes, batch, *groups)

    root = math.prod(sizes[label] for label in depth) ** 0.5  # the kernel divides by it
    jets = {
        "query": arranged(form.query, rows, heads, depth, scale=scores.scale, times=root),
        "key": arranged(form.key, keys, heads, depth),
        "value": arranged(form.value, keys, heads, columns),
    }
    bias = arranged(scores.bias, heads, rows, keys, scale=scores.bias_scale) if scores.bias else None
    if (index := _slots(jets["query"], jets["key"], jets["value"], bias)) is None:
        return Declined("each query depends on few inputs, which costs less")
    metric = operands.diagonal_weights(context.metric, index, mix.dtype)
    if metric is None or (metric and not support.is_uniform(index)):
        return Declined("the weights are not one diagonal for all rows")

    # Sparse queries and keys are multiplied as they are, and the kernel gets zeros of depth 1 in their place.
    width = sum(derivatives_of(jets[name])[0].width for name in ("query", "key"))
    if 0 < tuning.PADDING_ALLOWED * width <= len(index):
        bias = _scores_as_bias(jets["query"], jets["key"], bias, context)
        jets |= {name: jnp.zeros_like(value_of(jets[name])[..., :1]) for name in ("query", "key")}

    arrays = {name: value_of(x) for name, x in jets.items()}
    arrays["probabilities"] = value_of(arranged(form.probabilities, heads, rows, keys))
    for name, x in (jets | ({} if bias is None else {"bias": bias})).items():
        arrays[f"{name}_jacobian"] = derivatives_of(x)[0].onto(index, mix.dtype)
        arrays[f"{name}_laplacian"] = full_laplacian(x)
    if masks := [
        value_of(arranged(mask, heads, rows, keys)).astype(bool) == bool(on) for mask, on in scores.masks
    ]:
        arrays["mask"] = functools.reduce(jnp.logical_and, masks)
    axes = {name: int("jacobian" in name) for name in arrays}
    kernel = jax.vmap(lambda named: attention_op(context.kernels, **metric, **named), (axes,), (1, 0))
    data, laplacian = kernel(arrays)

    labels = batch + rows + heads + columns
    order, shape = [labels.index(x) for x in mix.out if x in labels], mix.shape(mix.out)
    split: Shape = mix.shape(labels)
    jacobian = (
        Jacobian.of(laplacian.shape, [Term(data, index)]).reshape(split).transpose(order).reshape(shape)
    )
    return JetArray.of(
        scope.value(call.node.results[0]), jacobian, laplacian.reshape(split).transpose(order).reshape(shape)
    )
