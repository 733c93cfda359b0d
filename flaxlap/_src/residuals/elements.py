"""Sees a plain array element by element: each is a number, or a number times an element of a traced array.

This shows which coefficients of a field's derivatives are zero, and which are copies of one traced number.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.residuals import moves
from flaxlap._src.residuals.moves import BatchAxes, Placement

# A symbol is a number that names one element of a traced array. This one stands for no traced factor.
NO_SYMBOL = -1

_ARITHMETIC = ("add", "add_any", "div", "mul", "neg", "sub")
# An array is taken as it is beyond this many steps back, so that a long program cannot exhaust Python's
# stack.
_MAX_DEPTH = 64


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

    def _traced(self, x: Value, axes: BatchAxes, is_zero: np.ndarray | bool = False) -> Elements:
        symbols = np.where(is_zero, NO_SYMBOL, self.symbols.of(Traced(x, axes)))
        return Elements(np.where(symbols == NO_SYMBOL, 0.0, 1.0), symbols)

    def _of_constant(self, x: Value, axes: BatchAxes) -> Elements | None:
        if not x.constant:
            return None
        numbers = moves.one_sample(x.constant(), axes)
        if numbers is None:
            return None
        numbers = np.asarray(numbers, complex if is_complex(x) else float)
        return Elements(numbers, np.full(numbers.shape, NO_SYMBOL))

    def _through_producer(self, x: Value, axes: BatchAxes) -> Elements | None:
        node = self._graph.producer(x)
        if node is None or any(operand in self._hidden for operand in node.operands):
            return None
        is_move = bool(moves.moved_operands(node))
        is_arithmetic = node.name in _ARITHMETIC and jnp.issubdtype(x.dtype, jnp.inexact)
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
        if found is None:
            return None
        shape = moves.sample_shape(x.shape, axes)
        return Elements(np.broadcast_to(found.numbers, shape), np.broadcast_to(found.symbols, shape))

    def _of_move(self, node: Node, placement: Placement, result: int) -> Elements | None:
        sources = self.sources(node, placement)
        if sources is None:
            return None
        moved = [self.of(node.operands[i], placement[i]) for i in moves.moved_operands(node)]
        numbers = np.concatenate([part.numbers.ravel() for part in moved])
        symbols = np.concatenate([part.symbols.ravel() for part in moved])
        return Elements(np.asarray(numbers[sources[result]]), np.asarray(symbols[sources[result]]))

    def _of_arithmetic(self, node: Node, operands: Sequence[Elements], axes: BatchAxes) -> Elements | None:
        """Keeps the symbols under a known factor. Otherwise it keeps only the knowledge of zeros."""
        (result,) = node.results
        left, right = operands[0], operands[-1]
        if node.name in ("convert_element_type", "neg"):
            return Elements(-left.numbers if node.name == "neg" else left.numbers, left.symbols)
        if node.name == "mul" and (left.is_known or right.is_known):
            numbers = left.numbers * right.numbers
            return Elements(
                numbers, np.where(numbers == 0, NO_SYMBOL, np.maximum(left.symbols, right.symbols))
            )
        if node.name == "div" and right.is_known:
            return Elements(left.numbers / right.numbers, left.symbols)
        if result.constant:
            return None
        if node.name == "mul":
            return self._traced(result, axes, (left.numbers == 0) | (right.numbers == 0))
        if node.name == "div":
            return self._traced(result, axes, left.numbers == 0)
        return self._traced(result, axes, (left.numbers == 0) & (right.numbers == 0))
