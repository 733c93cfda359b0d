"""The Jacobian and the cross term of a product of two operands with labelled axes."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.aliases import Aliased
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.einsum import Einsum, Labels, is_full
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.term import Slotted, Term, take_slots
from flaxlap._src.kernels.grouped import grouped
from flaxlap._src.kernels.inner import inner


def _place(array: Slotted, labels: Labels, out: Labels) -> Slotted:
    """Orders the axes of data or an index as `out`. Axes that `out` lacks must have size 1."""
    order = [labels.index(label) + 1 for label in out if label in labels]
    ordered = array.transpose(0, *order, *(axis for axis in range(1, array.ndim) if axis not in order))
    return ordered.reshape(len(array), *(array.shape[labels.index(x) + 1] if x in labels else 1 for x in out))


@dataclasses.dataclass(frozen=True)
class Contraction:
    einsum: Einsum
    kernels: str

    def of_arrays(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._contract(a, self.einsum.labels[0], b, self.einsum.labels[1], self.einsum.out)

    def of_jets(self, a: JetArray, b: JetArray, metric: Metric) -> MaybeArray:
        """2 <J(a), W J(b)>, in full."""
        left, right = a.jacobian.terms, b.jacobian.terms
        total = add(*(self.cross(s, t, metric) for s in left for t in right))
        return None if total is None else jnp.broadcast_to(2 * total, self.einsum.shape(self.einsum.out))

    def _contract(
        self, a: jax.Array, a_labels: Labels, b: jax.Array, b_labels: Labels, out: Labels
    ) -> jax.Array:
        # The side that has the result's last axis gives the columns.
        sides = [(a, a_labels), (b, b_labels)]
        if out and dict(zip(b_labels, b.shape)).get(out[-1], 1) == 1:
            sides.reverse()
        if (result := self._grouped(*sides[0], *sides[1], out)) is not None:
            return result
        if (result := self._along_rows(*sides[0], *sides[1], out)) is not None:
            return result
        return contract(
            a, a_labels, b, b_labels, out, self.einsum.dtype, self.einsum.precision, self.einsum.sizes
        )

    def _along_rows(
        self, a: jax.Array, left: Labels, b: jax.Array, right: Labels, out: Labels
    ) -> jax.Array | None:
        """The product by the inner kernel, if it sums products of long rows. XLA would transpose both."""
        sizes = [
            {x: n for x, n in zip(labels, array.shape) if n > 1} for array, labels in ((a, left), (b, right))
        ]
        if len(sizes[0]) < len(sizes[1]):
            return self._along_rows(b, right, a, left, out)
        size, shared = sizes[0], [*sizes[1]]
        own, summed = [x for x in size if x not in shared], [x for x in shared if x not in out]
        if (
            not summed
            or [*size] != own + shared
            or size[shared[-1]] < tuning.LONG_ROW
            or shared[-1] in summed
        ):
            return None
        count = math.prod(n for x, n in (self.einsum.sizes | size).items() if x not in out)
        if count != math.prod(map(size.__getitem__, summed)) or not a.dtype == b.dtype == self.einsum.dtype:
            return None
        longest = max(summed, key=size.__getitem__)
        if size[longest] <= tuning.MAX_UNROLLED_BATCHED or jnp.finfo(a.dtype).bits < 32:
            return None
        shape = math.prod(size[x] for x in shared[: shared.index(longest)]), size[longest], 1, -1
        rows = lambda x, y: inner(self.kernels, left=x, right=y)[0]
        b = b.reshape(shape)
        result = jax.vmap(jax.vmap(rows), (0, None))(a.reshape(-1, *b.shape), b)
        kept = [x for x in size if x != longest]
        result = result.reshape([size[x] for x in kept]).sum([i for i, x in enumerate(kept) if x in summed])
        return _place(result[None], [x for x in kept if x in out], out)[0]

    def _grouped(
        self, a: jax.Array, left: Labels, b: jax.Array, right: Labels, out: Labels
    ) -> jax.Array | None:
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
        summed = math.prod(n for x, n in (self.einsum.sizes | size).items() if x not in out)
        if min(g, f, o) < 2 or summed != f or f * o > tuning.MAX_GROUP_MATRIX:
            return None
        if not (a.dtype == b.dtype == self.einsum.dtype and is_full(self.einsum.precision)):
            return None
        (result,) = grouped(
            self.kernels,
            jacobian=reshape(_place(a[None], left, rows + groups + features), (r, g, f)),
            kernel=reshape(_place(b[None], right, groups + features + columns), (g, f, o)),
        )
        labels = rows + groups + columns
        return _place(reshape(result, (1, *(size[x] for x in labels))), labels, out)[0]

    def _with_constant(self, term: Term, constant: jax.Array, out: Labels) -> Jacobian:
        own = self.einsum.labels[0]
        data = self._contract(term.data, ["slot", *own], constant, self.einsum.labels[1], ["slot", *out])
        return Jacobian.of(self.einsum.shape(out), [Term(data, _place(term.index, own, out))])

    def of_term(self, term: Term, constant: jax.Array) -> Jacobian:
        """The Jacobian of the product, where `term` is on the left and `constant` on the right."""
        own = self.einsum.labels[0]
        moving = [axis for axis in support.varying_axes(term.index) if own[axis] not in self.einsum.out]
        if not moving:
            return self._with_constant(term, constant, self.einsum.out)
        steady = support.agrees_along(term.index, moving)
        if steady.any() and not steady.all():
            slots = [np.flatnonzero(mask).reshape(-1, *[1] * len(own)) for mask in (steady, ~steady)]
            first, second = (Term(take_slots(term.data, s), term.index[s.ravel()]) for s in slots)
            return self.of_term(first, constant) + self.of_term(second, constant)
        union = len(support.union_along(term.index, moving))
        unfolded = term.width * math.prod(term.index.shape[axis + 1] for axis in moving)
        if (
            union <= tuning.PADDING_ALLOWED * term.width < unfolded
            or unfolded > tuning.PADDING_ALLOWED * union
        ):
            return self._with_constant(term.constant_along(moving), constant, self.einsum.out)
        # Each summand has inputs of its own, so the summed axes turn into slots.
        apart = self._with_constant(term, constant, [*(own[axis] for axis in moving), *self.einsum.out])
        return apart.sum(range(len(moving)))

    def of_jacobian(self, jacobian: Jacobian, constant: jax.Array) -> Jacobian:
        parts = (self.of_term(term, constant) for term in jacobian.terms)
        return sum(parts, Jacobian(self.einsum.shape(self.einsum.out)))

    def cross(self, a: Term, b: Term, metric: Metric) -> MaybeArray:
        """sum_kl W[a.index[k], b.index[l]] product(a.data[k], b.data[l])."""
        axes = list(self.einsum.sizes)
        left, right = (
            Term(_place(t.data, own, axes), _place(t.index, own, axes))
            for t, own in zip((a, b), self.einsum.labels)
        )
        if not metric.couples(left.index, right.index):
            return None

        def varies_alone(term: Term, other: Labels) -> bool:
            return any(axes[axis] not in other for axis in support.varying_axes(term.index))

        spreads = varies_alone(left, self.einsum.labels[1]), varies_alone(right, self.einsum.labels[0])
        if all(spreads) and (left.width * right.width <= metric.size or isinstance(metric, Aliased)):
            # Lowering would copy one side for each position of the other; pair the slots instead.
            block = metric.block(
                left.index, right.index, np.finfo(np.result_type(self.einsum.dtype, np.float32)).dtype
            )
            kept = [x for x, size in zip(axes, block.shape[2:]) if size > 1 and x not in self.einsum.out]
            paired = ["k", "l", *kept, *self.einsum.out]
            pairs = self._contract(left.data, ["k", *axes], right.data, ["l", *axes], paired)
            return contract(
                block,
                ["k", "l", *axes],
                pairs,
                paired,
                self.einsum.out,
                self.einsum.dtype,
                self.einsum.precision,
            )
        if all(spreads):
            right = right.constant_along(i for i, x in enumerate(axes) if x not in self.einsum.labels[0])
            spreads = True, False
        if any(spreads):
            kept_term, other = min(
                (left, right), (right, left), key=lambda pair: metric.cost(pair[1], pair[0].index)
            )
        else:
            kept_term, other = metric.choose_side(left, right)
        lowered = metric.lower(other, kept_term.index)
        return self._contract(kept_term.data, ["k", *axes], lowered, ["k", *axes], self.einsum.out)
