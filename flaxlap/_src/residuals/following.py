"""Follows a field's derivatives through all that is linear in them, to the sums that the residual reads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from flaxlap._src import tuning
from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.residuals import elements, moves, sums
from flaxlap._src.residuals.elements import NO_SYMBOL, ElementReader, Elements, Symbols
from flaxlap._src.residuals.moves import BatchAxes, Placement
from flaxlap._src.residuals.passes import Pass, tensor_of
from flaxlap._src.residuals.sums import Sums


class LinearArray(NamedTuple):
    """An array that is linear in the field's derivatives."""

    sums: Sums
    axes: BatchAxes


@dataclasses.dataclass(frozen=True)
class Reads:
    """What the rest of the residual reads of a pass's derivatives."""

    arrays: dict[Value, LinearArray]
    symbols: Symbols
    met_traced_factor: bool  # Whether a product with a traced array was one of the readers.


class _NotFollowed(Exception):
    """The node has to read its operands as arrays."""


def place_from_operands(node: Node, axes_of: dict[int, BatchAxes]) -> Placement | None:
    """Returns a node's placement if it keeps the samples apart, and lines up those of the given operands."""
    position, axes = next(iter(axes_of.items()))
    placement = moves.place(node, position, axes)
    if placement is None or any(placement[other] != own for other, own in axes_of.items()):
        return None
    for result_axes in placement[len(node.operands) :]:
        if [axis is None for axis in result_axes] != [axis is None for axis in axes]:
            return None
    return placement


def _fits(terms: Sums, dtype: np.dtype) -> bool:
    """Tells whether the terms can be computed in `dtype` wherever the user's own steps can.

    A product of numbers may be out of range, though each is not. And a term's number is applied after its
    traced factors, so it must be of ordinary size if there are any.
    """
    has_factors = (terms.factors != NO_SYMBOL).any(axis=1)
    smallest = float(jnp.finfo(dtype).tiny) ** np.where(has_factors, 1 / 4, 1)
    sizes = np.abs(terms.number)
    return bool(((sizes >= smallest) & (sizes <= 1 / smallest)).all())


@dataclasses.dataclass(frozen=True)
class _LinearNode:
    """One node that reads linear arrays. Each method returns the sums of its results."""

    node: Node
    placement: Placement
    linear: dict[int, Sums]  # The operands that are linear, by their positions.
    reader: ElementReader
    check_factor: Callable[[Elements], None]

    @property
    def most_terms(self) -> int:
        given = sum(len(operand) for operand in self.linear.values())
        return max(tuning.MAX_TERM_GROWTH * given, tuning.FREE_TERMS)

    def _positions(self, index: int, start: int = 0) -> np.ndarray:
        """Numbers one sample of an operand or a result."""
        array = [*self.node.operands, *self.node.results][index]
        return moves.numbered(moves.sample_shape(array.shape, self.placement[index]), start)

    def _plain(self, operand: int) -> Elements:
        return self.reader.of(self.node.operands[operand], self.placement[operand])

    def _sums(self, operand: int) -> Sums:
        return self.linear[operand] if operand in self.linear else Sums.of_plain(self._plain(operand))

    def _one_linear_operand(self) -> int:
        if len(self.linear) > 1:
            raise _NotFollowed
        return next(iter(self.linear))

    def move(self) -> list[Sums]:
        moved = moves.moved_operands(self.node)
        sources = self.reader.sources(self.node, self.placement) if set(self.linear) <= set(moved) else None
        if sources is None:
            raise _NotFollowed
        joined = sums.concatenate([self._sums(operand) for operand in moved])
        most_terms = self.most_terms + len(joined)
        return [joined.linked(old, np.arange(old.size), old.size, most_terms) for old in sources]

    def add(self) -> list[Sums]:
        left, right = self._sums(0), self._sums(1)
        right_factor = {"complex": 1j, "sub": -1}.get(self.node.name, 1)
        joined = sums.concatenate([left, right.with_numbers(right_factor * right.number)])
        result = self._positions(2)
        old = [np.broadcast_to(self._positions(0), result.shape)]
        old.append(np.broadcast_to(self._positions(1, left.size), result.shape))
        most_terms = self.most_terms + result.size
        return [joined.linked(np.stack(old), np.stack([result, result]), result.size, most_terms)]

    def scatter_add(self) -> list[Sums]:
        targets = moves.targets_of_updates(self.node, self.placement)
        if targets is None:
            raise _NotFollowed
        operand = self._sums(0)
        joined = sums.concatenate([operand, self._sums(2)])
        new = np.concatenate([np.arange(operand.size), targets.ravel()])
        old = np.flatnonzero(new >= 0)
        return [joined.linked(old, new[old], operand.size, len(joined))]

    def reduce_sum(self) -> list[Sums]:
        old, result = self._positions(0), self._positions(1)
        new = np.broadcast_to(np.expand_dims(result, self.node.params["axes"]), old.shape)
        return [self.linear[0].linked(old, new, result.size, self.most_terms)]

    def of_numbers(self) -> list[Sums]:
        """Follows a node that acts on each term's number."""
        operand = self.linear[0]
        name = self.node.name
        if elements.keeps_values(self.node):
            return [operand]
        if name == "neg":
            return [operand.with_numbers(-operand.number)]
        if name == "convert_element_type":
            old, new = self.node.operands[0], self.node.results[0]
            if new.dtype != jnp.finfo(old.dtype).dtype:
                raise _NotFollowed
            name = "real"
        # The derivatives are real, so the number is all that is complex in a term, unless a factor is too.
        if self.reader.symbols.any_complex(operand.factors):
            raise _NotFollowed
        return [operand.with_numbers(getattr(np, name)(operand.number))]

    def multiply(self) -> list[Sums]:
        operand = self._one_linear_operand()
        if self.node.name == "div" and operand == 1:
            raise _NotFollowed
        factor = self._plain(1 - operand)
        self.check_factor(factor)
        if self.node.name == "div":
            with np.errstate(all="ignore"):
                factor = Elements(1 / factor.numbers, self.reader.symbols.as_divisors(factor.symbols))
        old, new, *weights = np.broadcast_arrays(self._positions(operand), self._positions(2), *factor)
        return [self.linear[operand].linked(old, new, new.size, self.most_terms, Elements(*weights))]

    def dot(self) -> list[Sums]:
        operand = self._one_linear_operand()
        factor = self._plain(1 - operand)
        self.check_factor(factor)
        old = elements.as_matrices(self._positions(operand), self.node, operand)
        numbers, symbols = factor.rearranged(lambda x: elements.as_matrices(x, self.node, 1 - operand))
        free_sizes = [old.shape[1], numbers.shape[1]] if operand == 0 else [numbers.shape[1], old.shape[1]]
        new = moves.numbered((len(old), *free_sizes))
        new = new if operand == 0 else new.transpose(0, 2, 1)

        # Only the factor's nonzero entries make links. It is most often an identity matrix of tangents.
        batch, free, summed = np.nonzero(numbers)
        if len(batch) * old.shape[1] > tuning.MAX_TENSOR_ENTRIES:
            raise _NotFollowed
        old = old[batch, :, summed]
        weights = [np.broadcast_to(x[batch, free, summed][:, None], old.shape) for x in (numbers, symbols)]
        found = self.linear[operand].linked(
            old, new[batch, :, free], new.size, self.most_terms, Elements(*weights)
        )
        return [found]


_RULES: dict[str, Callable[[_LinearNode], list[Sums]]] = {
    **dict.fromkeys(["add", "add_any", "complex", "sub"], _LinearNode.add),
    **dict.fromkeys(["conj", "convert_element_type", "imag", "neg", "real"], _LinearNode.of_numbers),
    **dict.fromkeys(["div", "mul"], _LinearNode.multiply),
    "dot_general": _LinearNode.dot,
    "reduce_sum": _LinearNode.reduce_sum,
    "scatter-add": _LinearNode.scatter_add,
}


class _Follower:
    def __init__(self, graph: Graph, through_traced_factors: bool) -> None:
        self.linear: dict[Value, LinearArray] = {}
        self.reader = ElementReader(graph, hidden=self.linear)
        self.met_traced_factor = False
        self._through_traced_factors = through_traced_factors

    def _check_factor(self, factor: Elements) -> None:
        if (factor.symbols != NO_SYMBOL).any():
            self.met_traced_factor = True
            if not self._through_traced_factors:
                raise _NotFollowed

    def follow(self, node: Node, operands: Sequence[int]) -> bool:
        """Records the sums of the node's results, given its linear operands. Returns whether it could."""
        rule = _LinearNode.move if moves.moved_operands(node) else _RULES.get(node.name)
        arrays = {position: self.linear[node.operands[position]] for position in operands}
        if rule is None or node.has_effects:
            return False
        placement = place_from_operands(node, {position: x.axes for position, x in arrays.items()})
        if placement is None:
            return False
        linear = {position: x.sums for position, x in arrays.items()}
        try:
            results = rule(_LinearNode(node, placement, linear, self.reader, self._check_factor))
        except (_NotFollowed, sums.TooManyTerms):
            return False
        if not all(_fits(result, node.results[0].dtype) for result in results):
            return False
        for value, result, axes in zip(node.results, results, placement[len(node.operands) :]):
            self.linear[value] = LinearArray(result, axes)
        return True


def follow(graph: Graph, calls: Pass, through_traced_factors: bool) -> Reads:
    """Finds the linear arrays that a nonlinear node, or the graph's caller, reads."""
    follower = _Follower(graph, through_traced_factors)
    for node in calls.nodes:
        if tensor_of(node).by:
            follower.linear[node.results[0]] = LinearArray(calls.sums_of(node), calls.batch_axes)

    read: list[Value] = []
    for node in graph.nodes:
        operands = [position for position, x in enumerate(node.operands) if x in follower.linear]
        if operands and not follower.follow(node, operands):
            read += [node.operands[position] for position in operands]
    read += [x for x in graph.outputs if x in follower.linear]
    arrays = {x: follower.linear[x] for x in read}
    return Reads(arrays, follower.reader.symbols, follower.met_traced_factor)
