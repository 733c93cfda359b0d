"""A sample's computation as a table of rows: vectors of features, which the kernel works on whole.

During translation an array is a NumPy array of elements, each of which names a row and a column. So slices,
broadcasts and the like cost nothing, and data moves only where a row that is needed does not exist yet.
"""

import bisect
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.strided import Strided

# An element is the integer `row * ROW_STEP + column`.
ROW_STEP = 1 << 32

Elements = np.ndarray
View = Elements | Strided  # These elements may not be listed yet.
Summand = tuple[float, tuple[int, ...]]  # A constant, and the numbers of the rows that it multiplies.

# This bounds the time to compile a program, at about a second.
MAX_INSTRUCTIONS = 30_000
# A row that takes more moves than this to put together is not worth a matrix product.
_MOST_MOVES_PER_ROW = 8


class Untranslatable(Exception):
    """Holds the reason why a graph cannot run in the kernel."""


class Run(NamedTuple):
    """Consecutive elements of a row, or one element repeated, and the place `at` which they are to go."""

    at: int
    row: int
    column: int
    length: int
    repeats: bool


class Submatrix(NamedTuple):
    """A matrix of evenly spaced elements within an operand or a result."""

    array: int  # The number of the operand's row, or the position of the result.
    start: int
    rows: int
    columns: int
    row_step: int
    column_step: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def transposed(self) -> "Submatrix":
        return Submatrix(self.array, self.start, self.columns, self.rows, self.column_step, self.row_step)


class SampleLayout(NamedTuple):
    """Says where the samples lie in an operand or a result.

    Attributes:
        shape: The shape of one entry of the batch.
        batched: Whether the entries of the batch differ.
        part_axis: If an entry holds several samples, its parts, this is the axis along which they lie.
    """

    shape: Shape
    batched: bool
    part_axis: int | None = None

    @property
    def is_common(self) -> bool:
        """Whether all samples share the operand, or are summed into the result."""
        return not self.batched and self.part_axis is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> int:
        return 1 if self.part_axis is None else self.shape[self.part_axis]

    @property
    def part_step(self) -> int:
        return 0 if self.part_axis is None else math.prod(self.shape[self.part_axis + 1 :])

    @property
    def sample_shape(self) -> Shape:
        return tuple(1 if axis == self.part_axis else size for axis, size in enumerate(self.shape))

    def elements(self, row: int) -> Strided:
        """Returns the elements of the first sample, if the whole array is the row of this number."""
        whole = Strided.counting(row * ROW_STEP, self.shape)
        return dataclasses.replace(whole, shape=self.sample_shape)


class RowRecipe(NamedTuple):
    """Says how one row is computed. Its kind decides which of the last four fields it uses."""

    kind: str  # "operand", "sum", "runs", "reduce", "product", or the name of a function.
    width: int  # A constant has the width 0, and fits any other.
    inputs: tuple[int, ...] = ()  # The numbers of all rows that it reads.
    summands: tuple[Summand, ...] = ()
    runs: tuple[Run, ...] = ()
    matrix: Submatrix | None = None
    operand: int = -1


def sum_recipe(width: int, summands: Sequence[Summand]) -> RowRecipe:
    inputs: list[int] = []
    for _, factors in summands:
        inputs += factors
    return RowRecipe("sum", width, tuple(inputs), tuple(summands))


def as_submatrix(elements: View) -> Submatrix | None:
    """Describes a matrix of elements by its steps. Returns None unless they are evenly spaced in one row."""
    rows, columns = elements.shape
    if isinstance(elements, Strided):
        first = elements.first
        row_step = elements.steps[0] if rows > 1 else 0
        column_step = elements.steps[1] if columns > 1 else 1
    else:
        first = int(elements[0, 0])
        row_step = int(elements[1, 0]) - first if rows > 1 else 0
        column_step = int(elements[0, 1]) - first if columns > 1 else 1
        evenly_spaced = first + row_step * np.arange(rows)[:, None] + column_step * np.arange(columns)
        is_in_one_row = elements[-1, -1] // ROW_STEP == first // ROW_STEP
        if not is_in_one_row or not np.array_equal(elements, evenly_spaced):
            return None
    array, start = divmod(first, ROW_STEP)
    return Submatrix(array, start, rows, columns, row_step, column_step)


def is_in_rows(elements: Elements) -> bool:
    """Tells whether each line of this matrix can be made into a row by a few moves."""
    steps = np.diff(elements)
    jumps = int(np.count_nonzero((steps != 0) & (steps != 1)))
    return jumps <= _MOST_MOVES_PER_ROW * len(elements)


class RowTable:
    """Numbers the rows of a program. Equal rows are made once, and a row's inputs have lower numbers.

    Attributes:
        shared: Tells for each row whether it is the same for every sample.
    """

    def __init__(self) -> None:
        self.recipes: list[RowRecipe] = []
        self.shared: list[bool] = []
        self._numbers: dict[Hashable, int] = {}
        self._instructions = 0

    def add(self, recipe: RowRecipe, shared: bool | None = None) -> int:
        """Returns the number of a row. Only an operand needs to say whether it is `shared`."""
        # 0.0 and -0.0 are equal as keys and a NaN is unequal to itself, so the constants count by their bits.
        summands = tuple((float(scale).hex(), factors) for scale, factors in recipe.summands)
        key = recipe._replace(summands=()), summands
        if key not in self._numbers:
            if shared is None:
                # The kernel runs products only on tiles of samples, so their results never count as shared.
                shared = recipe.kind != "product" and all(self.shared[i] for i in recipe.inputs)
            self._numbers[key] = len(self.recipes)
            self.recipes.append(recipe)
            self.shared.append(shared)
            self._count_instruction()
        return self._numbers[key]

    def _count_instruction(self) -> None:
        self._instructions += 1
        if self._instructions > MAX_INSTRUCTIONS:
            raise Untranslatable("too many rows for each sample")

    def constant(self, value: float) -> int:
        return self.add(sum_recipe(0, [(value, ())]))

    def value_of(self, number: int) -> float | None:
        """Returns the value of a constant, and None for any other row."""
        recipe = self.recipes[number]
        if recipe.width:
            return None
        ((value, _),) = recipe.summands
        return value

    def sized(self, number: int, width: int) -> int:
        """Makes a constant into a row of this width, which has a place in memory. Any other row stays."""
        recipe = self.recipes[number]
        return number if recipe.width else self.add(recipe._replace(width=width))

    def elements(self, numbers: Sequence[int], width: int) -> Elements:
        """Returns the matrix whose lines are these rows. A constant repeats its one element."""
        starts = np.array(numbers, np.int64) * ROW_STEP
        has_columns = np.array([self.recipes[number].width > 0 for number in numbers])
        return starts[:, None] + has_columns[:, None] * np.arange(width)

    def runs(self, elements: Elements) -> tuple[Run, ...]:
        """Cuts a vector of elements into runs, each as long as it can be."""
        steps = np.diff(elements)
        # A run that starts before one of these positions has its last element there.
        changes = [*(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
        runs = []
        at = 0
        while at < len(elements):
            step = steps[at] if at < len(steps) else None
            last = changes[bisect.bisect(changes, at)] if step in (0, 1) else at
            row, column = divmod(int(elements[at]), ROW_STEP)
            runs.append(Run(at, self.sized(row, 1), column, last - at + 1, repeats=bool(step == 0)))
            self._count_instruction()
            at = last + 1
        return tuple(runs)

    def rows_of(self, elements: Elements) -> list[int]:
        """Returns the rows that hold the lines of a matrix of elements, and makes those that are missing."""
        width = elements.shape[1]
        first_rows = elements[:, :1] // ROW_STEP
        is_in_order = (elements == first_rows * ROW_STEP + np.arange(width)).all(1).tolist()
        is_repeated = (elements == elements[:, :1]).all(1).tolist()
        numbers = first_rows[:, 0].tolist()
        made: dict[bytes, int] = {}
        for line, number in enumerate(numbers):
            recipe = self.recipes[number]
            # An operand lies outside the scratch memory, so it is copied even where it is a whole line.
            is_whole_row = is_in_order[line] and recipe.width == width and recipe.kind != "operand"
            is_constant = is_repeated[line] and not recipe.width
            if is_whole_row or is_constant:
                continue
            key = elements[line].tobytes()
            if key not in made:
                runs = self.runs(elements[line])
                made[key] = self.add(RowRecipe("runs", width, tuple(run.row for run in runs), runs=runs))
            numbers[line] = made[key]
        return numbers

    def _with_constants_folded(self, summand: Summand) -> Summand:
        scale, factors = summand
        rows = []
        for factor in factors:
            value = self.value_of(factor)
            if value is None:
                rows.append(factor)
            else:
                scale *= value
        return scale, tuple(rows)

    def sum(self, width: int, summands: Iterable[Summand]) -> int:
        folded = [self._with_constants_folded(summand) for summand in summands]
        if not any(factors for _, factors in folded):
            return self.constant(sum((scale for scale, _ in folded), -0.0))
        nonzero = [summand for summand in folded if summand != (0, ())]
        scale, factors = nonzero[0]
        if len(nonzero) == 1 and scale == 1 and len(factors) == 1:
            return factors[0]
        return self.add(sum_recipe(width, nonzero))

    def function(self, name: str, width: int, *inputs: int) -> int:
        return self.add(RowRecipe(name, width, tuple(self.sized(i, width) for i in inputs)))

    def product(self, number: int, matrix: Submatrix) -> int:
        """Returns the row that is a given one times a matrix."""
        if self.value_of(number) == 0:
            return number
        factor = self.sized(number, matrix.rows)
        return self.add(RowRecipe("product", matrix.columns, (factor,), matrix=matrix))


class Store(NamedTuple):
    """Copies a run into the result at this position, for each sample."""

    result: int
    run: Run

    @property
    def row(self) -> int:
        return self.run.row


class Total(NamedTuple):
    """Sums a row over the samples, into part of a result."""

    target: Submatrix
    row: int


class OuterTotal(NamedTuple):
    """Sums the outer product of two rows over the samples, into part of a result."""

    target: Submatrix
    left: int
    right: int


class Deliveries(NamedTuple):
    """Says how the rows of a program reach its results."""

    stores: list[Store]
    totals: list[Total]
    outers: list[OuterTotal]
