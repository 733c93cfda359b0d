"""Finds softmax(scale q k + bias) v written with plain products, and gives it the attention closed form."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jet import Derivatives, JetArray, is_jet, linear
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules.chain import compose
from flaxlap._src.rules.closed_forms import attention_derivatives
from flaxlap._src.rules.contraction import is_full
from flaxlap._src.rules.products import Contracted
from flaxlap._src.rules.shapes import Repeated, rearranged
from flaxlap._src.rules.softmax import Softmax, made_by, only_adds_or_drops_ones

# Bounds the search through sums of many jets, which branches.
_MAX_STEPS = 12


@dataclasses.dataclass(frozen=True, eq=False)
class _Labelled:
    """A jet or an array, with a label for each axis whose size is not 1."""

    x: Any
    labels: tuple[Hashable, ...]

    @staticmethod
    def of(x: Any, labels: Sequence[Hashable]) -> "_Labelled":
        return _Labelled(x, tuple(label for label, size in zip(labels, x.shape) if size != 1))

    @property
    def axes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, (axis for axis, size in enumerate(self.x.shape) if size != 1)))

    def before_layout_changes(self) -> "_Labelled":
        call = made_by(self.x, "transpose", "reshape", "squeeze", "broadcast_in_dim")
        if call and call.primitive.name == "transpose":
            order = sorted(self.labels, key=lambda label: call.params["permutation"][self.axes[label]])
            return _Labelled(call.args[0], tuple(order)).before_layout_changes()
        if call and only_adds_or_drops_ones(call):
            return _Labelled(call.args[0], self.labels).before_layout_changes()
        return self

    def grouped(self, *groups: Sequence[Hashable]) -> Any:
        """With one axis for each group of labels."""
        order = [self.axes[label] for group in groups for label in group]
        order += [axis for axis in range(self.x.ndim) if axis not in order]
        shape = [math.prod(self.x.shape[self.axes[label]] for label in group) for group in groups]
        return rearranged(self.x, order, tuple(shape))

    def varying_labels(self) -> set[Hashable]:
        terms = self.x.jacobian.terms if is_jet(self.x) else ()
        varying = {axis for term in terms for axis in support.varying_axes(term.index)}
        return {label for label, axis in self.axes.items() if axis in varying}


@dataclasses.dataclass(frozen=True, eq=False)
class _Scores:
    """Has the derivatives of scale (a b) + bias_scale bias where all masks are true, and none elsewhere."""

    factors: Sequence[_Labelled] = ()
    scale: Any = 1.0
    bias: _Labelled | None = None
    bias_scale: Any = 1.0
    masks: tuple[_Labelled, ...] = ()


def _factors(call: Call, product: _Labelled) -> list[_Labelled]:
    inner = Contracted.of(call).product
    names = {inner.out[axis]: label for label, axis in product.axes.items()}
    return [
        _Labelled.of(x, [names.get(label, ("depth", label)) for label in labels])
        for x, labels in zip(call.args, inner.labels)
    ]


def _read_scores(scores: _Labelled, found: _Scores, steps: int = _MAX_STEPS) -> _Scores | None:
    """Walks back to the product that made `scores`. `found` has the steps between them and the softmax."""
    scores = scores.before_layout_changes()
    shape = scores.x.shape
    call = made_by(scores.x, "dot_general", "mul", "div", "neg", "add", "sub", "select_n")
    if call is None or not steps or any(jet.dtype != scores.x.dtype for jet in call.jets):
        return None
    name = call.primitive.name
    if name == "dot_general":
        fits = len(call.jets) == 2 and is_full(call.params["precision"])
        return dataclasses.replace(found, factors=_factors(call, scores)) if fits else None

    def full(x: Any) -> _Labelled:
        return _Labelled(
            JetArray(scores.x.value, Repeated(x)) if is_jet(x) else jnp.broadcast_to(x, shape), scores.labels
        )

    def sign(position: int) -> int:
        return -1 if name == "neg" or (name == "sub" and position) else 1

    for position, x in enumerate(call.args):
        if not is_jet(x) or x.shape != shape:
            continue
        other, changes = call.args[position - 1], dict[str, Any](scale=sign(position) * found.scale)
        if name in ("mul", "div"):
            if is_jet(other) or jnp.size(other) != 1 or (name == "div" and position):
                return None
            factor = jnp.reshape(other, ())
            changes["scale"] = found.scale * factor if name == "mul" else found.scale / factor
        elif name == "select_n":
            # A bias that is added later would vary where the mask is false.
            if len(call.args) != 3 or len(call.jets) != 1 or found.bias:
                return None
            changes["masks"] = (*found.masks, full(jnp.asarray(call.args[0], bool) == bool(position - 1)))
        elif len(call.jets) == 2:
            if found.bias:
                return None
            changes |= {"bias": full(other), "bias_scale": sign(1 - position) * found.scale}
        if read := _read_scores(
            _Labelled(x, scores.labels), dataclasses.replace(found, **changes), steps - 1
        ):
            return read
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class _Attention:
    plain: Contracted  # the last product, for where the closed form declines
    probabilities: _Labelled
    query: _Labelled
    key: _Labelled
    value: _Labelled
    scores: _Scores

    @staticmethod
    def of(plain: Contracted, side: int) -> "_Attention | None":
        product = plain.product
        weights, value = (_Labelled.of(plain.operands[i], product.labels[i]) for i in (side, 1 - side))
        weights = weights.before_layout_changes()
        softmax = weights.x.recipe if made_by(weights.x, "div") else None
        summed = [label for label in weights.labels if label not in product.out]
        if not isinstance(softmax, Softmax) or [weights.axes[label] for label in summed] != [softmax.axis]:
            return None
        if not weights.x.dtype == value.x.dtype == product.dtype or not is_full(product.precision):
            return None
        scores = _read_scores(_Labelled(softmax.scores, weights.labels), _Scores())
        if scores is None:
            return None
        query, key = sorted(scores.factors, key=lambda factor: summed[0] in factor.labels)
        of_keys = set(key.labels) & set(weights.labels)
        if of_keys != set(value.labels) & set(weights.labels) or of_keys - set(query.labels) != set(summed):
            return None
        return _Attention(plain, _Labelled(weights.x.value, weights.labels), query, key, value, scores)

    @property
    def inputs(self) -> list[Any]:
        return [part.x for part in self._parts]

    @property
    def _parts(self) -> list[_Labelled]:
        return [self.query, self.key, self.value, *filter(None, [self.scores.bias])]

    def _scaled(self, x: JetArray, scale: Any) -> JetArray:
        scale = jnp.asarray(scale, x.dtype)
        return compose(x, self.plain.context, x.value * scale, scale, None)

    def derive(self) -> Derivatives:
        query, key, value, weights = (
            x.labels for x in (self.query, self.key, self.value, self.probabilities)
        )
        shared = [label for label in query if label in key and label in weights]
        # The closed form keeps sparsity along batch axes, and reads the heads where they lie.
        varying = set().union(*(part.varying_labels() for part in self._parts))
        batch, heads = ([label for label in shared if (label in varying) == flag] for flag in (True, False))
        rows, keys = ([x for x in weights if x not in other] for other in (key, query))
        depth, columns = ([x for x in own if x not in weights] for own in (query, value))
        pairs, scores, product = (batch, heads, rows, keys), self.scores, self.plain.product

        q = self.query.grouped(batch, rows, heads, depth)
        masks = [mask.grouped(*pairs) for mask in scores.masks]
        derivatives = attention_derivatives(
            self.plain.context,
            self.probabilities.grouped(*pairs),
            self._scaled(q, scores.scale * q.shape[-1] ** 0.5),  # the closed form divides by that root
            self.key.grouped(batch, keys, heads, depth),
            self.value.grouped(batch, keys, heads, columns),
            scores.bias and self._scaled(scores.bias.grouped(*pairs), scores.bias_scale),
            jnp.all(jnp.stack(masks), 0) if masks else None,
        )
        if derivatives is None:
            return self.plain.derive()
        labels = batch + rows + heads + columns

        def as_result(x: Any) -> Any:
            order = [labels.index(label) for label in product.out if label in labels]
            return x.reshape(product.shape(labels)).transpose(order).reshape(product.shape(product.out))

        return as_result(derivatives[0]), linear(as_result, derivatives[1])


@rule_for("dot_general")
def attention(call: Call) -> Any:
    if all(x.size for x in call.values):
        plain = Contracted.of(call)
        if found := _Attention.of(plain, 0) or _Attention.of(plain, 1):
            return JetArray(call.primal(), found)
    return NotImplemented
