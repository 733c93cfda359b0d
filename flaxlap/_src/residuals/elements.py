"""Sees a plain array element by element: each is a number, or a number times an element of a traced array.

This shows which coefficients of a field's derivatives are zero, and which are copies of one traced number.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Graph, Node, Value, is_differentiable
from flaxlap._src.residuals import moves
from flaxlap._src.residuals.moves import BatchAxes, Placement

# A symbol is a number that names one element of a traced array. This one stands for no traced factor.
NO_SYMBOL = -1

_ARITHMETIC = ("add", "add_any", "div", "dot_general", "mul", "neg", "reduce_sum", "sub")
# On integers and booleans, NumPy does these exactly as JAX does.
_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "convert_element_type": np.copy,
    "eq": np.equal,
}
# An array is taken as it is beyond this many steps back, so that a long program cannot exhaust Python's
# stack.
_MAX_DEPTH = 64
# Products are multiplied out, and equal elements looked for, only among so many numbers.
_MOST_COMPARED = 1 << 16


class Traced(NamedTuple):
    """An array that is known only at run time, with its batch axes."""

    value: Value
    axes: BatchAxes
    is_divisor: bool = False


class Symbols:
    """Numbers the elements of one sample of each traced array."""

    def __init__(self) -> None:
        self.arrays: list[Traced] = []
        self._starts = [0]
        self._start_of: dict[Traced, int] = {}

    def of(self, array: Traced) -> np.ndarray:
        shape = moves.sample_shape(array.value.shape, array.axes)
        if array not in self._start_of:
            self._start_of[array] = self._starts[-1]
            self.arrays.append(array)
            self._starts.append(self._starts[-1] + int(np.prod(shape)))
        return moves.numbered(shape, self._start_of[array])

    def locate(self, symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each symbol's array, by its number in `arrays`, and its place there. No symbol gives -1."""
        arrays = np.searchsorted(self._starts, symbols, side="right") - 1
        return arrays, symbols - np.array(self._starts)[arrays]

    def as_divisors(self, symbols: np.ndarray) -> np.ndarray:
        """Returns the symbols that stand for the reciprocals of these."""
        arrays, places = self.locate(symbols)
        divisors = symbols.copy()
        for number in np.unique(arrays[arrays >= 0]):
            array = self.arrays[number]
            reciprocals = self.of(array._replace(is_divisor=not array.is_divisor)).ravel()
            divisors[arrays == number] = reciprocals[places[arrays == number]]
        return divisors

    def any_complex(self, symbols: np.ndarray) -> bool:
        arrays, _ = self.locate(symbols)
        return any(is_complex(self.arrays[number].value) for number in np.unique(arrays[arrays >= 0]))


class Elements(NamedTuple):
    """One sample of an array. Each element is its number, times what its symbol names."""

    numbers: np.ndarray
    symbols: np.ndarray

    @property
    def is_known(self) -> bool:
        return bool((self.symbols == NO_SYMBOL).all())

    def rearranged(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Elements":
        return Elements(fn(self.numbers), fn(self.symbols))


def is_complex(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def keeps_values(node: Node) -> bool:
    """Tells whether the node changes a float's dtype without rounding it."""
    if node.name != "convert_element_type":
        return False
    old, new = node.operands[0], node.results[0]
    if not jnp.issubdtype(old.dtype, jnp.inexact) or not jnp.issubdtype(new.dtype, jnp.inexact):
        return False
    is_as_wide = old.dtype == new.dtype or jnp.finfo(new.dtype).bits >= max(32, jnp.finfo(old.dtype).bits)
    return is_as_wide and (is_complex(new) or not is_complex(old))


def as_matrices(array: np.ndarray, node: Node, operand: int) -> np.ndarray:
    """Arranges an operand of a `dot_general` as [batch, free, summed]."""
    summed, batch = (list(axes[operand]) for axes in node.params["dimension_numbers"])
    free = [axis for axis in range(array.ndim) if axis not in summed + batch]
    sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (batch, free, summed)]
    return array.transpose(batch + free + summed).reshape(sizes)


def _known(numbers: Sequence[float], shape: Shape) -> Elements:
    return Elements(np.broadcast_to(numbers, shape), np.broadcast_to(NO_SYMBOL, shape))


def _as_sums_of_products(node: Node, operands: Sequence[Elements], shape: Shape) -> list[Elements] | None:
    """Returns a left and a right factor, whose products add up along their last axis to the node's result."""
    if node.name in ("div", "mul"):
        return [x.rearranged(lambda array: np.broadcast_to(array, shape)[..., None]) for x in operands]
    if node.name == "dot_general":
        left = operands[0].rearranged(lambda array: as_matrices(array, node, 0)[:, :, None])
        right = operands[1].rearranged(lambda array: as_matrices(array, node, 1)[:, None])
        full = np.broadcast_shapes(left.numbers.shape, right.numbers.shape)
        if math.prod(full) > _MOST_COMPARED:
            return None
        spread = lambda array: np.broadcast_to(array, full).reshape(*shape, full[-1])
        return [left.rearranged(spread), right.rearranged(spread)]
    if node.name == "reduce_sum":
        summed = node.params["axes"]
        count = math.prod(node.operands[0].shape[axis] for axis in summed)
        last = range(-len(summed), 0)
        left = operands[0].rearranged(lambda array: np.moveaxis(array, summed, last).reshape(*shape, count))
        return [left, _known([1], left.numbers.shape)]
    numbers = np.stack([np.broadcast_to(x.numbers, shape) for x in operands], axis=-1)
    symbols = np.stack([np.broadcast_to(x.symbols, shape) for x in operands], axis=-1)
    return [Elements(numbers, symbols), _known([1, -1 if node.name == "sub" else 1], numbers.shape)]


def _first_equal(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns for each position the first one at which all the arrays have the same last axis."""
    positions = moves.numbered(columns[0].shape[:-1])
    if columns[0].size > _MOST_COMPARED:
        return positions
    table = np.concatenate(columns, axis=-1).reshape(positions.size, -1)
    _, first, kind = np.unique(table, return_index=True, return_inverse=True, axis=0)
    return first[kind].reshape(positions.shape)


class ElementReader:
    """Finds the elements of a graph's values. It does not look into nodes that read any of `hidden`."""

    def __init__(self, graph: Graph, hidden: Container[Value] = ()) -> None:
        self.symbols = Symbols()
        self._graph = graph
        self._hidden = hidden
        self._found: dict[tuple[Value, BatchAxes], Elements] = {}
        self._depth = 0

    def of(self, x: Value, axes: BatchAxes) -> Elements:
        if (x, axes) not in self._found:
            self._depth += 1
            found = self._through_producer(x, axes) if self._depth < _MAX_DEPTH else None
            self._depth -= 1
            self._found[x, axes] = found or self._of_constant(x, axes) or self._traced(x, axes)
        return self._found[x, axes]

    def sources(self, node: Node, placement: Placement) -> list[np.ndarray] | None:
        """Returns what `moves.sources` does, after it has looked up the choice of a `select_n`."""
        if node.name != "select_n":
            return moves.sources(node, placement, None)
        if not node.operands[0].constant:
            return None
        choice = self.of(node.operands[0], placement[0])
        return moves.sources(node, placement, choice.numbers if choice.is_known else None)

    def _traced(self, x: Value, axes: BatchAxes) -> Elements:
        symbols = self.symbols.of(Traced(x, axes))
        return Elements(np.ones(symbols.shape), symbols)

    def _contents(self, x: Value) -> np.ndarray:
        """Computes a constant. The steps of `jnp.eye` run in NumPy, since JAX would compile each of them."""
        assert x.constant
        node = self._graph.producer(x)
        if node and node.name == "iota":
            return np.broadcast_to(np.indices(x.shape, sparse=True)[node.params["dimension"]], x.shape)
        if node and node.name in _EXACT and not any(is_differentiable(y.aval) for y in node.operands):
            operands = [self._contents(y).astype(y.dtype) for y in node.operands]
            return np.broadcast_to(_EXACT[node.name](*operands).astype(x.dtype), x.shape)
        return x.constant()

    def _of_constant(self, x: Value, axes: BatchAxes) -> Elements | None:
        if not x.constant:
            return None
        numbers = moves.one_sample(self._contents(x), axes)
        if numbers is None:
            return None
        numbers = np.asarray(numbers, complex if is_complex(x) else float)
        return Elements(numbers, np.full(numbers.shape, NO_SYMBOL))

    def _through_producer(self, x: Value, axes: BatchAxes) -> Elements | None:
        node = self._graph.producer(x)
        if node is None or any(operand in self._hidden for operand in node.operands):
            return None
        is_move = bool(moves.moved_operands(node))
        is_arithmetic = node.name in _ARITHMETIC and is_differentiable(x.aval)
        if not (is_move or is_arithmetic or keeps_values(node)):
            return None
        result = node.results.index(x)
        placement = moves.place(node, len(node.operands) + result, axes)
        if placement is None:
            return None
        if is_move:
            return self._of_move(node, placement, result)

        operands = [self.of(operand, own) for operand, own in zip(node.operands, placement)]
        with np.errstate(all="ignore"):
            found = self._of_arithmetic(node, operands, axes)
        # NumPy gives scalars, and not arrays, for a result without axes.
        return found and Elements(np.asarray(found.numbers), np.asarray(found.symbols))

    def _of_move(self, node: Node, placement: Placement, result: int) -> Elements | None:
        sources = self.sources(node, placement)
        if sources is None:
            return None
        moved = [self.of(node.operands[i], placement[i]) for i in moves.moved_operands(node)]
        numbers = np.concatenate([part.numbers.ravel() for part in moved])
        symbols = np.concatenate([part.symbols.ravel() for part in moved])
        return Elements(np.asarray(numbers[sources[result]]), np.asarray(symbols[sources[result]]))

    def _of_arithmetic(self, node: Node, operands: Sequence[Elements], axes: BatchAxes) -> Elements | None:
        """Keeps an operand's symbol wherever the others are only a known factor, or a zero that is added."""
        (result,) = node.results
        if node.name in ("convert_element_type", "neg"):
            (operand,) = operands
            return Elements(-operand.numbers if node.name == "neg" else operand.numbers, operand.symbols)
        shape = moves.sample_shape(result.shape, axes)
        pairs = _as_sums_of_products(node, operands, shape)
        if pairs is None:
            return None

        left, right = pairs
        numbers = left.numbers / right.numbers if node.name == "div" else left.numbers * right.numbers
        left_symbols, right_symbols = (np.where(numbers == 0, NO_SYMBOL, x.symbols) for x in pairs)
        symbols = np.maximum(left_symbols, right_symbols).max(axis=-1, initial=NO_SYMBOL)
        # An element needs a symbol of its own if it adds a traced part to another, or multiplies two.
        is_sum = (symbols != NO_SYMBOL) & (np.count_nonzero(numbers, axis=-1) > 1)
        is_product = (right_symbols != NO_SYMBOL) & ((left_symbols != NO_SYMBOL) | (node.name == "div"))
        is_new = is_sum | is_product.any(axis=-1)
        totals = numbers.sum(axis=-1)
        if not is_new.any():
            return Elements(totals, symbols)
        first_equal = _first_equal([numbers.real, numbers.imag, left_symbols, right_symbols])
        own = self.symbols.of(Traced(result, axes)).ravel()[first_equal]
        return Elements(np.where(is_new, 1.0, totals), np.where(is_new, own, symbols))
