"""The Jacobian and the cross term of a product of two operands with labelled axes.

Any array here may be stored with size 1 along an axis on which it is constant.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.einsum import Einsum, Label, Labels
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.term import Slotted, Term, take_slots
from flaxlap._src.interpret.neighbours.aliases import Aliased
from flaxlap._src.kernels.grouped import grouped
from flaxlap._src.kernels.inner import inner
from flaxlap._src.kernels.runtime.precision import at_precision


def place(array: Slotted, labels: Labels, out: Labels) -> Slotted:
    """Gives a term's data or index the axes `out` after the slots. Any other axis must have size 1."""
    kept_axes = [labels.index(label) + 1 for label in out if label in labels]
    dropped_axes = [axis for axis in range(1, array.ndim) if axis not in kept_axes]
    sizes = [array.shape[labels.index(label) + 1] if label in labels else 1 for label in out]
    return array.transpose(0, *kept_axes, *dropped_axes).reshape(len(array), *sizes)


def _place_term(term: Term, labels: Labels, out: Labels) -> Term:
    return Term(place(term.data, labels, out), place(term.index, labels, out))


def _stored_sizes(array: jax.Array, labels: Labels) -> dict[Label, int]:
    """Returns the sizes of the axes along which `array` is stored, in their order."""
    return {label: size for label, size in zip(labels, array.shape) if size > 1}


def _count(sizes: dict[Label, int], labels: Labels) -> int:
    """Returns the number of positions along these axes together."""
    return math.prod(sizes[label] for label in labels)


def _some_slots(term: Term, is_chosen: np.ndarray) -> Term:
    """Returns the term that has only the chosen slots."""
    slots = np.flatnonzero(is_chosen)
    rank = term.index.ndim - 1
    data = take_slots(term.data, slots.reshape(-1, *[1] * rank))
    return Term(data, term.index[slots])


def _varies_outside(term: Term, labels: Labels, other_labels: Labels) -> bool:
    """Tells whether the index of `term` changes along an axis that the other operand lacks."""
    return any(labels[axis] not in other_labels for axis in support.varying_axes(term.index))


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The product that `einsum` describes, applied to arrays, to Jacobians and to jets."""

    einsum: Einsum
    kernels: str

    def of_arrays(self, a: jax.Array, b: jax.Array) -> jax.Array:
        a_labels, b_labels = self.einsum.labels
        return self._contract(a, a_labels, b, b_labels, self.einsum.out)

    def of_jets(self, a: JetArray, b: JetArray, metric: Metric) -> MaybeArray:
        """Returns 2 <J(a), W J(b)>, the cross term of the product's Laplacian, in its full shape."""
        parts = []
        for a_term in a.jacobian.terms:
            for b_term in b.jacobian.terms:
                parts.append(self.cross(a_term, b_term, metric))
        total = add(*parts)
        if total is None:
            return None
        return jnp.broadcast_to(2 * total, self.einsum.shape(self.einsum.out))

    def of_jacobian(self, jacobian: Jacobian, constant: jax.Array) -> Jacobian:
        """Returns the Jacobian of the product, with `jacobian` on the left and `constant` on the right."""
        total = Jacobian(self.einsum.shape(self.einsum.out))
        for term in jacobian.terms:
            total += self.of_term(term, constant)
        return total

    def of_term(self, term: Term, constant: jax.Array) -> Jacobian:
        """Returns the Jacobian of the product, with `term` on the left and `constant` on the right.

        The data can be summed slot by slot only along axes on which each slot keeps its direction.
        """
        labels = self.einsum.labels[0]
        out = self.einsum.out
        # These are the summed axes along which some slot changes its direction.
        moving_axes = [axis for axis in support.varying_axes(term.index) if labels[axis] not in out]
        if not moving_axes:
            return self._slot_by_slot(term, constant, out)

        is_steady = support.agrees_along(term.index, moving_axes)
        if is_steady.any() and not is_steady.all():
            steady = _some_slots(term, is_steady)
            moving = _some_slots(term, ~is_steady)
            return self.of_term(steady, constant) + self.of_term(moving, constant)

        # Either all summands are padded to one index, or each of them keeps its slots.
        padded_width = len(support.union_along(term.index, moving_axes))
        summands = math.prod(term.index.shape[axis + 1] for axis in moving_axes)
        separate_width = term.width * summands
        padding_is_cheap = padded_width <= tuning.PADDING_ALLOWED * term.width < separate_width
        directions_repeat_often = separate_width > tuning.PADDING_ALLOWED * padded_width
        if padding_is_cheap or directions_repeat_often:
            return self._slot_by_slot(term.constant_along(moving_axes), constant, out)

        # The summands have different directions, so the sum turns the moving axes into slots.
        moving_labels = [labels[axis] for axis in moving_axes]
        unsummed = self._slot_by_slot(term, constant, [*moving_labels, *out])
        return unsummed.sum(range(len(moving_axes)))

    def _slot_by_slot(self, term: Term, constant: jax.Array, out: Labels) -> Jacobian:
        """Multiplies each slot by `constant`. The index must not change along the axes that `out` lacks."""
        labels, constant_labels = self.einsum.labels
        data = self._contract(term.data, ["slot", *labels], constant, constant_labels, ["slot", *out])
        index = place(term.index, labels, out)
        return Jacobian.of(self.einsum.shape(out), [Term(data, index)])

    def cross(self, a: Term, b: Term, metric: Metric) -> MaybeArray:
        """Returns sum_kl W[a.index[k], b.index[l]] product(a.data[k], b.data[l]), or None if that is zero.

        As a rule, the metric lowers one term onto the slots of the other, which leaves a sum over one k.
        """
        a_labels, b_labels = self.einsum.labels
        all_labels = list(self.einsum.sizes)
        left = _place_term(a, a_labels, all_labels)
        right = _place_term(b, b_labels, all_labels)
        if not metric.couples(left.index, right.index):
            return None

        # Lowering onto an index that spreads would copy the other term for each of its positions.
        left_spreads = _varies_outside(left, all_labels, b_labels)
        right_spreads = _varies_outside(right, all_labels, a_labels)
        if left_spreads and right_spreads:
            if left.width * right.width <= metric.size or isinstance(metric, Aliased):
                return self._cross_by_pairs(left, right, metric)
            axes_of_right_alone = [axis for axis, label in enumerate(all_labels) if label not in a_labels]
            right = right.constant_along(axes_of_right_alone)

        if not left_spreads and not right_spreads:
            kept, other = metric.choose_side(left, right)
        elif metric.cost(right, left.index) <= metric.cost(left, right.index):
            kept = left
            other = right
        else:
            kept = right
            other = left
        lowered = metric.lower(other, kept.index)
        return self._contract(kept.data, ["k", *all_labels], lowered, ["k", *all_labels], self.einsum.out)

    def _cross_by_pairs(self, left: Term, right: Term, metric: Metric) -> jax.Array:
        """Computes `cross` by multiplying every pair of slots, and then weighing the products by W."""
        einsum = self.einsum
        all_labels = list(einsum.sizes)
        real_dtype = np.finfo(np.result_type(einsum.dtype, np.float32)).dtype
        block = metric.block(left.index, right.index, real_dtype)
        # An axis along which the weights change can be summed only after they have been applied.
        block_sizes = zip(all_labels, block.shape[2:])
        summed_later = [label for label, size in block_sizes if size > 1 and label not in einsum.out]
        pair_labels = ["k", "l", *summed_later, *einsum.out]
        pairs = self._contract(left.data, ["k", *all_labels], right.data, ["l", *all_labels], pair_labels)
        block_labels = ["k", "l", *all_labels]
        return contract(block, block_labels, pairs, pair_labels, einsum.out, einsum.dtype, einsum.precision)

    def _contract(
        self, a: jax.Array, a_labels: Labels, b: jax.Array, b_labels: Labels, out: Labels
    ) -> jax.Array:
        """Multiplies two arrays and sums over the labels that `out` lacks, by a kernel if one suits."""
        # The kernels take the columns from their second operand, so that one has the result's last axis.
        b_sizes = dict(zip(b_labels, b.shape))
        if out and b_sizes.get(out[-1], 1) == 1:
            operands = (b, b_labels, a, a_labels)
        else:
            operands = (a, a_labels, b, b_labels)
        result = self._by_grouped_kernel(*operands, out)
        if result is None:
            result = self._by_inner_kernel(*operands, out)
        if result is None:
            einsum = self.einsum
            result = contract(a, a_labels, b, b_labels, out, einsum.dtype, einsum.precision, einsum.sizes)
        return result

    def _summand_count(self, stored_sizes: dict[Label, int], out: Labels) -> int:
        """Counts the summands in each element of the result, also along axes that neither operand stores."""
        sizes = self.einsum.sizes | stored_sizes
        return math.prod(size for label, size in sizes.items() if label not in out)

    def _by_grouped_kernel(
        self, a: jax.Array, a_labels: Labels, b: jax.Array, b_labels: Labels, out: Labels
    ) -> jax.Array | None:
        """Multiplies the rows of `a` by a batch of small matrices `b`. Returns None for any other product."""
        a_sizes = _stored_sizes(a, a_labels)
        b_sizes = _stored_sizes(b, b_labels)
        rows = [label for label in out if label in a_sizes and label not in b_sizes]
        columns = [label for label in out if label in b_sizes and label not in a_sizes]
        batch = [label for label in a_sizes if label in b_sizes and label in out]
        features = [label for label in a_sizes if label in b_sizes and label not in out]

        sizes = a_sizes | b_sizes
        row_count = _count(sizes, rows)
        column_count = _count(sizes, columns)
        batch_size = _count(sizes, batch)
        feature_count = _count(sizes, features)
        if min(batch_size, feature_count, column_count) < 2:
            return None
        if self._summand_count(sizes, out) != feature_count:
            return None
        if feature_count * column_count > tuning.MAX_GROUP_MATRIX:
            return None
        if not a.dtype == b.dtype == self.einsum.dtype:
            return None

        # `place` expects a leading axis of slots.
        a = place(a[None], a_labels, rows + batch + features)
        a = reshape(a, (row_count, batch_size, feature_count))
        b = place(b[None], b_labels, batch + features + columns)
        b = reshape(b, (batch_size, feature_count, column_count))
        (result,) = at_precision(grouped, self.einsum.precision)(self.kernels, jacobian=a, kernel=b)
        result_labels = rows + batch + columns
        result = reshape(result, (1, *(sizes[label] for label in result_labels)))
        return place(result, result_labels, out)[0]

    def _by_inner_kernel(
        self, a: jax.Array, a_labels: Labels, b: jax.Array, b_labels: Labels, out: Labels
    ) -> jax.Array | None:
        """Sums elementwise products of long rows. Returns None for any other product.

        XLA would transpose both operands for this. The axes of one operand must be the last ones of the
        other, and the very last one must not be summed.
        """
        sizes = _stored_sizes(a, a_labels)
        shared = list(_stored_sizes(b, b_labels))
        if len(sizes) < len(shared):
            return self._by_inner_kernel(b, b_labels, a, a_labels, out)
        only_in_a = [label for label in sizes if label not in shared]
        summed = [label for label in shared if label not in out]
        if not summed or list(sizes) != only_in_a + shared:
            return None
        features = shared[-1]
        if sizes[features] < tuning.LONG_ROW or features in summed:
            return None
        if self._summand_count(sizes, out) != _count(sizes, summed):
            return None
        if not a.dtype == b.dtype == self.einsum.dtype:
            return None
        longest = max(summed, key=lambda label: sizes[label])
        if sizes[longest] <= tuning.MAX_UNROLLED_BATCHED or jnp.finfo(a.dtype).bits < 32:
            return None

        def sum_of_products(x: jax.Array, y: jax.Array) -> jax.Array:
            return inner(self.kernels, left=x, right=y)[0]

        # The kernel sums over the longest axis. It is mapped over the shared axes before that one, and over
        # those that only `a` has.
        leading_size = _count(sizes, shared[: shared.index(longest)])
        b = b.reshape(leading_size, sizes[longest], 1, -1)
        a = a.reshape(-1, *b.shape)
        result = jax.vmap(jax.vmap(sum_of_products), in_axes=(0, None))(a, b)

        # XLA sums over the other axes.
        remaining = [label for label in sizes if label != longest]
        result = result.reshape([sizes[label] for label in remaining])
        result = result.sum([axis for axis, label in enumerate(remaining) if label in summed])
        result_labels = [label for label in remaining if label in out]
        return place(result[None], result_labels, out)[0]
