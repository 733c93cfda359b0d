"""Intercepts NNX's layers, and tags each call as rows of inputs and outputs."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from flaxlap._src.nnx import subclassing
from flaxlap._src.optimizers.kfac import tags
from flaxlap._src.optimizers.kfac.tags import Product

NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.BatchNorm)


def _claimed(layer: Any, x: Any, names: Sequence[str]) -> tuple[Any, jax.Array, list[jax.Array]]:
    """An ordinary copy of the layer that holds claimed parameters, the input, and the parameters."""
    names = [name for name in names if getattr(layer, name) is not None]
    params = [getattr(layer, name)[...] for name in names]
    x, *claimed = tags.claim_p.bind(jnp.asarray(x), *params)
    copy = nnx.clone(layer, graph=True)
    subclassing.restore(copy)
    for name, value in zip(names, claimed):
        setattr(copy, name, nnx.Param(value))
    return copy, x, params


def _tag_contraction(y: jax.Array, x: jax.Array, params: list[jax.Array], labels: Sequence[Any]) -> jax.Array:
    """`labels` names the axes of x, the kernel and y, as einsum does."""
    left, kernel, out = map(list, labels)
    rows = [a for a in out if a not in kernel]
    stack = [a for a in kernel if a in left and a in out]
    ins = [a for a in kernel if a not in out]
    outs = [a for a in out if a not in left]

    def as_rows(v: jax.Array, own: list[Any], features: list[Any]) -> jax.Array:
        v = v.transpose([own.index(a) for a in rows + stack + features])
        kept = v.ndim - len(features)
        return v.reshape(*v.shape[:kept], 1, math.prod(v.shape[kept:]))

    if [a for a in out if a in kernel] != stack + outs:  # the bias is laid out as y is
        params = params[:1]
    in_axes, out_axes = (tuple(kernel.index(a) - len(kernel) for a in axes) for axes in (ins, outs))
    product = Product("dense", in_axes, out_axes)
    tagged = tags.tag(as_rows(y, out, outs), as_rows(x, left, ins), params, len(stack) + 1, product)
    order = rows + stack + outs
    return tagged.reshape([y.shape[out.index(a)] for a in order]).transpose([order.index(a) for a in out])


def _linear(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if layer.dot_general is not lax.dot_general or layer.kernel[...].ndim != 2:
        return NotImplemented
    copy, x, params = _claimed(layer, inputs, ["kernel", "bias"])
    rows = range(x.ndim - 1)
    return _tag_contraction(copy(x, *args, **kwargs), x, params, ([*rows, "i"], "io", [*rows, "o"]))


def _linear_general(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if layer.dot_general not in (None, lax.dot_general) or layer.dot_general_cls is not None:
        return NotImplemented
    copy, x, params = _claimed(layer, inputs, ["kernel", "bias"])
    stack, ins = (sorted(a % x.ndim for a in axes) for axes in (layer.batch_axis, layer.axis))
    rows = [a for a in range(x.ndim) if a not in stack + ins]
    outs = [*range(x.ndim, x.ndim + params[0].ndim - len(stack + ins))]
    labels = range(x.ndim), stack + ins + outs, stack + rows + outs
    return _tag_contraction(copy(x, *args, **kwargs), x, params, labels)


def _einsum_labels(formula: str, shapes: Sequence[Sequence[int]]) -> list[list[str]] | None:
    """The axes of both operands and the result, if the formula is a plain contraction."""
    operands, _, result = formula.replace(" ", "").partition("->")
    terms = operands.split(",")
    if len(terms) != 2:
        return None
    spare = "".join(letter for letter in string.ascii_letters if letter not in formula)
    widths = [len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, shapes)]
    left, kernel, out = (
        [*term.replace("...", spare[len(spare) - width :])]
        for term, width in zip([*terms, result], [*widths, max(widths)])
    )
    sizes = {*zip(left, shapes[0]), *zip(kernel, shapes[1])}
    repeats = any(len({*axes}) < len(axes) for axes in (left, kernel))
    summed_alone = ({*left} ^ {*kernel}) - {*out}
    return None if repeats or summed_alone or len(sizes) > len({*left, *kernel}) else [left, kernel, out]


def _einsum(layer: Any, inputs: Any, einsum_str: str | None = None, *args: Any, **kwargs: Any) -> Any:
    labels = _einsum_labels(einsum_str or layer.einsum_str, [jnp.shape(inputs), layer.kernel[...].shape])
    if layer.einsum_op is not jnp.einsum or labels is None:
        return NotImplemented
    copy, x, params = _claimed(layer, inputs, ["kernel", "bias"])
    return _tag_contraction(copy(x, einsum_str, *args, **kwargs), x, params, labels)


def _conv(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if layer.conv_general_dilated is not lax.conv_general_dilated or layer.mask is not None:
        return NotImplemented
    copy, x, params = _claimed(layer, inputs, ["kernel", "bias"])
    patches = []

    def convolve(padded: jax.Array, kernel: jax.Array, *geometry: Any, **options: Any) -> jax.Array:
        layout = {name: options[name] for name in ("lhs_dilation", "rhs_dilation", "dimension_numbers")}
        layout["precision"] = lax.Precision.HIGHEST
        patches.append(lax.conv_general_dilated_patches(padded, kernel.shape[:-2], *geometry, **layout))
        return lax.conv_general_dilated(padded, kernel, *geometry, **options)

    copy.conv_general_dilated = convolve
    y, groups = copy(x, *args, **kwargs), layer.feature_group_count
    # A patch lists its channels first, then its positions.
    product = Product("conv", (-2, *range(-params[0].ndim, -2)), (-1,), groups)
    rows = (v.reshape(-1, groups, v.shape[-1] // groups) for v in (y, patches[0]))
    return tags.tag(next(rows), next(rows), params, 1, product).reshape(y.shape)


def _embed(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    copy, x, params = _claimed(layer, inputs, ["embedding"])
    y = copy(x, *args, **kwargs)
    indices = x if layer.num_embeddings > 1 else jnp.zeros_like(x)
    product = Product("embed", (-2,), (-1,))
    return tags.tag(y[..., None, :], indices[..., None, None], params, 1, product).reshape(y.shape)


_TAGGERS: dict[type, Callable[..., Any]] = {
    nnx.Linear: _linear,
    nnx.LinearGeneral: _linear_general,
    nnx.Einsum: _einsum,
    nnx.Conv: _conv,
    nnx.Embed: _embed,
}


def _tagger_of(layer_type: type) -> Callable[..., Any] | None:
    stock = (
        base for base in _TAGGERS if issubclass(layer_type, base) and layer_type.__call__ is base.__call__
    )
    return next((_TAGGERS[base] for base in stock), None)


def _tagged_call(layer: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layer_type = subclassing.original_class(layer)
    tagger = _tagger_of(layer_type)
    result = tagger(layer, *args, **kwargs) if tagger else NotImplemented
    return layer_type.__call__(layer, *args, **kwargs) if result is NotImplemented else result


def tag_in_place(model: Any) -> None:
    """Makes the layers of `model` tag their calls, in place of any Laplacian marks."""
    for _, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Module):
            subclassing.restore(node)
    subclassing.install(model, _tagged_call, lambda layer_type: _tagger_of(layer_type) is not None)


def norm_paths(model: Any) -> set[tuple[Any, ...]]:
    """Where the scales and biases of normalisation layers may be."""
    layers = (path for path, node in nnx.iter_graph(model, graph=True) if isinstance(node, NORMS))
    return {(*path, name) for path in layers for name in ("scale", "bias")}
