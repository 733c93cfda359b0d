"""A sample's computation as a graph of rows: vectors of features, which the kernel works on whole.

An array is a NumPy array of elements, each of which names a row and a column. So slices, broadcasts and the
like cost nothing, and data moves only where a row that is needed does not exist yet.
"""

import bisect
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.strided import Strided

Elements = np.ndarray  # of row number << 32 | column
View = Elements | Strided  # elements that may not be listed yet
Term = tuple[float, tuple[int, ...]]  # a constant times the product of some rows

# Bounds the time to compile a program, at about a second.
MAX_INSTRUCTIONS = 30_000


class Inexpressible(Exception):
    """Holds the reason why a jaxpr cannot run in the kernel."""


class Run(NamedTuple):
    """Consecutive elements of a row, or one element repeated, and where they go."""

    at: int
    row: int
    column: int
    length: int
    repeats: bool


class Block(NamedTuple):
    """A matrix within an operand or a result."""

    array: int
    start: int
    rows: int
    columns: int
    row_step: int
    column_step: int

    def transposed(self) -> "Block":
        return Block(self.array, self.start, self.columns, self.rows, self.column_step, self.row_step)


class Layout(NamedTuple):
    """Where the samples lie in an operand or a result."""

    shape: Shape  # of one entry of the batch
    batched: bool
    part_axis: int | None = None  # if an entry is several samples, and they differ here

    @property
    def is_common(self) -> bool:
        """Whether all samples share the operand, or are summed into the result."""
        return not self.batched and self.part_axis is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def part_step(self) -> int:
        return 0 if self.part_axis is None else math.prod(self.shape[self.part_axis + 1 :])

    @property
    def sample_shape(self) -> Shape:
        return tuple(1 if axis == self.part_axis else size for axis, size in enumerate(self.shape))

    def elements(self, row: int) -> Strided:
        """The elements of the first sample, if the array is the row of this number."""
        return dataclasses.replace(Strided.counting(row << 32, self.shape), shape=self.sample_shape)


class Row(NamedTuple):
    kind: str  # "operand", "sum", "runs", "reduce", "product", or the name of a function
    width: int  # 0 for a constant, which fits any
    inputs: tuple[int, ...] = ()
    terms: tuple[Term, ...] = ()
    runs: tuple[Run, ...] = ()
    matrix: Block | None = None
    operand: int = -1


def block_of(elements: View) -> Block | None:
    """The block that holds this matrix of elements, if they are evenly spaced in one row."""
    rows, columns = elements.shape
    if isinstance(elements, Strided):
        row_step = elements.steps[0] if rows > 1 else 0
        column_step = elements.steps[1] if columns > 1 else 1
        return Block(*divmod(elements.first, 1 << 32), rows, columns, row_step, column_step)
    first = int(elements[0, 0])
    row_step = int(elements[1, 0]) - first if rows > 1 else 0
    column_step = int(elements[0, 1]) - first if columns > 1 else 1
    even = first + row_step * np.arange(rows)[:, None] + column_step * np.arange(columns)
    if elements[-1, -1] >> 32 != first >> 32 or not np.array_equal(elements, even):
        return None
    return Block(first >> 32, first & 0xFFFFFFFF, rows, columns, row_step, column_step)


def is_in_rows(elements: Elements) -> bool:
    """Whether the rows of this matrix can be had in a few moves each."""
    steps = np.diff(elements)
    return int(np.count_nonzero((steps != 0) & (steps != 1))) <= 8 * len(elements)


class Rows:
    """Equal rows are made once. A row's inputs have lower numbers."""

    def __init__(self) -> None:
        self.all: list[Row] = []
        self.shared: list[bool] = []  # whether a row is the same for every sample
        self._numbers: dict[Hashable, int] = {}
        self._instructions = 0

    def add(self, row: Row, shared: bool | None = None) -> int:
        # 0.0 and -0.0 are equal as keys and a NaN is unequal to itself, so the constants count by their bits.
        key = (row._replace(terms=()), *((float(scale).hex(), factors) for scale, factors in row.terms))
        if key not in self._numbers:
            self._numbers[key] = len(self.all)
            self.all.append(row)
            if shared is None:
                shared = row.kind != "product" and all(self.shared[i] for i in row.inputs)
            self.shared.append(shared)
            self.spend(1)
        return self._numbers[key]

    def spend(self, instructions: int) -> None:
        self._instructions += instructions
        if self._instructions > MAX_INSTRUCTIONS:
            raise Inexpressible("too many rows for each sample")

    def constant(self, value: float) -> int:
        return self.add(Row("sum", 0, terms=((value, ()),)))

    def value_of(self, number: int) -> float | None:
        """A constant's value."""
        row = self.all[number]
        return None if row.width else row.terms[0][0]

    def sized(self, number: int, width: int) -> int:
        row = self.all[number]
        return number if row.width else self.add(row._replace(width=width))

    def elements(self, numbers: Sequence[int], width: int) -> Elements:
        moving = np.array([self.all[number].width > 0 for number in numbers])
        return (np.array(numbers, np.int64) << 32)[:, None] + moving[:, None] * np.arange(width)

    def runs(self, elements: Elements) -> tuple[Run, ...]:
        steps = np.diff(elements)
        changes = [*(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
        found, at = [], 0
        while at < len(elements):
            step = steps[at] if at < len(steps) else None
            length = changes[bisect.bisect(changes, at)] - at + 1 if step in (0, 1) else 1
            row, column = divmod(int(elements[at]), 1 << 32)
            found.append(Run(at, self.sized(row, 1), column, length, bool(step == 0)))
            self.spend(1)
            at += length
        return tuple(found)

    def of(self, elements: Elements) -> list[int]:
        """The rows that hold a matrix of elements."""
        width, first = elements.shape[1], elements[:, :1]
        whole = (elements == (first >> 32 << 32) + np.arange(width)).all(1).tolist()
        repeated = (elements == first).all(1).tolist()
        numbers, made = (first[:, 0] >> 32).tolist(), {}
        for i, number in enumerate(numbers):
            row = self.all[number]
            if (whole[i] and row.width == width and row.kind != "operand") or (repeated[i] and not row.width):
                continue
            if (key := elements[i].tobytes()) not in made:
                runs = self.runs(elements[i])
                made[key] = self.add(Row("runs", width, tuple(run.row for run in runs), runs=runs))
            numbers[i] = made[key]
        return numbers

    def sum(self, width: int, terms: Iterable[Term]) -> int:
        kept: list[Term] = []
        for scale, factors in terms:
            rows = []
            for factor in factors:
                if (value := self.value_of(factor)) is None:
                    rows.append(factor)
                else:
                    scale *= value
            kept.append((scale, tuple(rows)))
        if not any(factors for _, factors in kept):
            return self.constant(sum((scale for scale, _ in kept), -0.0))
        kept = [term for term in kept if term != (0, ())]
        if len(kept) == 1 and kept[0][0] == 1 and len(kept[0][1]) == 1:
            return kept[0][1][0]
        return self.add(Row("sum", width, tuple(i for _, factors in kept for i in factors), tuple(kept)))

    def function(self, name: str, width: int, *inputs: int) -> int:
        return self.add(Row(name, width, tuple(self.sized(i, width) for i in inputs)))

    def product(self, number: int, matrix: Block) -> int:
        if self.value_of(number) == 0:
            return number
        return self.add(Row("product", matrix.columns, (self.sized(number, matrix.rows),), matrix=matrix))


class Results(NamedTuple):
    """What a program leaves behind."""

    stores: list[tuple[int, Run]]  # into the result of that number, for each sample
    totals: list[tuple[Block, int]]  # a row, summed over the samples
    outers: list[tuple[Block, int, int]]  # the outer product of two rows, summed over the samples
