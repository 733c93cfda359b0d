"""The Jacobian and the cross term of a product of two operands with labelled axes."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import Labels, contract
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add
from flaxlap._src.algebra.metric import HIGHEST, Metric
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import Shape
from flaxlap._src.algebra.term import Term, take_slots
from flaxlap._src.kernels.grouped import grouped

# A product that pads the slots up to this factor still beats elementwise work on the unpadded ones.
_PADDING_ALLOWED = 4
# The grouped kernel reads each matrix where it lies, so the matrix must fit the first-level cache.
_MAX_GROUP_MATRIX = 1 << 13


def is_full(precision: Any) -> bool:
    """Whether a product has the kernels' precision. A user who asked for another gets XLA's product."""
    return precision is None or precision == (HIGHEST, HIGHEST)


def _place(array: Any, labels: Labels, out: Labels) -> Any:
    """Orders the axes of data or an index as `out`. Axes that `out` lacks must have size 1."""
    order = [labels.index(label) + 1 for label in out if label in labels]
    moved = array.transpose(0, *order, *(axis for axis in range(1, array.ndim) if axis not in order))
    return moved.reshape(len(array), *(array.shape[labels.index(x) + 1] if x in labels else 1 for x in out))


@dataclasses.dataclass(frozen=True)
class Contraction:
    """A product of two operands, numbered 0 and 1, with labelled axes."""

    labels: tuple[Labels, Labels]
    out: Labels
    sizes: dict[Hashable, int]
    dtype: Any
    precision: Any
    kernels: str = "xla"

    @staticmethod
    def of(numbers: Any, shapes: Sequence[Shape], dtype: Any, precision: Any, kernels: str) -> "Contraction":
        summed, batch = numbers
        labels = []
        for side, shape in enumerate(shapes):
            shared = {a: ("sum", i) for i, a in enumerate(summed[side])}
            shared |= {a: ("batch", i) for i, a in enumerate(batch[side])}
            labels.append([shared.get(axis, (f"free{side}", axis)) for axis in range(len(shape))])
        sizes = dict(zip([*labels[0], *labels[1]], [*shapes[0], *shapes[1]]))
        out = sorted(label for label in sizes if label[0] != "sum")
        return Contraction((labels[0], labels[1]), out, sizes, dtype, precision, kernels)  # type: ignore[arg-type]

    def between(self, a: Labels, b: Labels, out: Labels) -> "Contraction":
        """Another product over some of the same axes."""
        sizes = {label: self.sizes[label] for label in (*a, *b)}
        return dataclasses.replace(self, labels=(a, b), out=out, sizes=sizes)

    def transposed(self, permutation: Sequence[int]) -> "Contraction":
        return dataclasses.replace(self, out=[self.out[axis] for axis in permutation])

    def of_arrays(self, a: Any, b: Any) -> jax.Array:
        return self._contract(a, self.labels[0], b, self.labels[1], self.out)

    def of_jets(self, a: JetArray, b: JetArray, metric: Metric) -> MaybeArray:
        """2 <J(a), W J(b)>, in full."""
        left, right = a.jacobian.terms, b.jacobian.terms
        total = add(*(self.cross(s, t, metric) for s in left for t in right))
        return None if total is None else jnp.broadcast_to(2 * total, self.shape(self.out))

    def shape(self, labels: Labels) -> Shape:
        return tuple(self.sizes[label] for label in labels)

    def _contract(self, a: Any, a_labels: Labels, b: Any, b_labels: Labels, out: Labels) -> jax.Array:
        # The side that has the result's last axis gives the columns.
        sides = [(a, a_labels), (b, b_labels)]
        if out and dict(zip(b_labels, b.shape)).get(out[-1], 1) == 1:
            sides.reverse()
        if (result := self._grouped(*sides[0], *sides[1], out)) is not None:
            return result
        return contract(a, a_labels, b, b_labels, out, self.dtype, self.precision, self.sizes)

    def _grouped(self, a: Any, left: Labels, b: Any, right: Labels, out: Labels) -> jax.Array | None:
        """The product by the grouped kernel, if it is a batch of small matrices times rows of `a`."""
        sizes = [
            {x: n for x, n in zip(labels, array.shape) if n > 1} for array, labels in ((a, left), (b, right))
        ]
        rows, columns = (
            [x for x in out if x in own and x not in other] for own, other in (sizes, sizes[::-1])
        )
        groups = [x for x in sizes[0] if x in sizes[1] and x in out]
        features = [x for x in sizes[0] if x in sizes[1] and x not in out]
        size = sizes[0] | sizes[1]
        r, g, f, o = (math.prod(size[x] for x in labels) for labels in (rows, groups, features, columns))
        summed = math.prod(n for x, n in (self.sizes | size).items() if x not in out)
        if min(g, f, o) < 2 or summed != f or f * o > _MAX_GROUP_MATRIX:
            return None
        if not (a.dtype == b.dtype == self.dtype and is_full(self.precision)):
            return None
        (result,) = grouped(
            self.kernels,
            jacobian=reshape(_place(a[None], left, rows + groups + features), (r, g, f)),
            kernel=reshape(_place(b[None], right, groups + features + columns), (g, f, o)),
        )
        labels = rows + groups + columns
        return _place(reshape(result, (1, *(size[x] for x in labels))), labels, out)[0]

    def _with_constant(self, side: int, term: Term, constant: jax.Array, out: Labels) -> Jacobian:
        own = self.labels[side]
        data = self._contract(term.data, ["slot", *own], constant, self.labels[1 - side], ["slot", *out])
        return Jacobian.of(self.shape(out), [Term(data, _place(term.index, own, out))])

    def of_term(self, side: int, term: Term, constant: jax.Array) -> Jacobian:
        """The Jacobian of the product, where `term` is on the given side and `constant` on the other."""
        own = self.labels[side]
        moving = [axis for axis in support.varying_axes(term.index) if own[axis] not in self.out]
        if not moving:
            return self._with_constant(side, term, constant, self.out)
        steady = support.agrees_along(term.index, moving)
        if steady.any() and not steady.all():
            slots = [np.flatnonzero(mask).reshape(-1, *[1] * len(own)) for mask in (steady, ~steady)]
            first, second = (Term(take_slots(term.data, s), term.index[s.ravel()]) for s in slots)
            return self.of_term(side, first, constant) + self.of_term(side, second, constant)
        union = len(support.union_along(term.index, moving))
        unfolded = term.width * math.prod(term.index.shape[axis + 1] for axis in moving)
        if union <= _PADDING_ALLOWED * term.width < unfolded or unfolded > _PADDING_ALLOWED * union:
            return self._with_constant(side, term.constant_along(moving), constant, self.out)
        # Each summand has inputs of its own, so the summed axes turn into slots.
        apart = self._with_constant(side, term, constant, [*(own[axis] for axis in moving), *self.out])
        return apart.sum(range(len(moving)))

    def of_jacobian(self, side: int, jacobian: Jacobian, constant: jax.Array) -> Jacobian:
        parts = (self.of_term(side, term, constant) for term in jacobian.terms)
        return sum(parts, Jacobian(self.shape(self.out)))

    def cross(self, a: Term, b: Term, metric: Metric) -> MaybeArray:
        """sum_kl W[a.index[k], b.index[l]] product(a.data[k], b.data[l])."""
        axes = list(self.sizes)
        left, right = (
            Term(_place(t.data, own, axes), _place(t.index, own, axes)) for t, own in zip((a, b), self.labels)
        )
        if not metric.couples(left.index, right.index):
            return None

        def varies_alone(term: Term, other: Labels) -> bool:
            return any(axes[axis] not in other for axis in support.varying_axes(term.index))

        spreads = varies_alone(left, self.labels[1]), varies_alone(right, self.labels[0])
        if all(spreads) and left.width * right.width <= metric.size:
            # Lowering would copy one side for each position of the other; pair the slots instead.
            block = metric.block(
                left.index, right.index, np.finfo(np.result_type(self.dtype, np.float32)).dtype
            )
            kept = [x for x, size in zip(axes, block.shape[2:]) if size > 1 and x not in self.out]
            paired = ["k", "l", *kept, *self.out]
            pairs = self._contract(left.data, ["k", *axes], right.data, ["l", *axes], paired)
            return contract(block, ["k", "l", *axes], pairs, paired, self.out, self.dtype, self.precision)
        if all(spreads):
            right = right.constant_along(i for i, x in enumerate(axes) if x not in self.labels[0])
            spreads = True, False
        if any(spreads):
            kept_term, moved = min(
                (left, right), (right, left), key=lambda pair: metric.cost(pair[1], pair[0].index)
            )
        else:
            kept_term, moved = metric.choose_side(left, right)
        lowered = metric.lower(moved, kept_term.index)
        return self._contract(kept_term.data, ["k", *axes], lowered, ["k", *axes], self.out)
