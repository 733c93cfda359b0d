"""Gives the rows of a schedule their memory, and writes the bytecode that call.h and cpu.inc.h describe.

The kernel takes a tile of samples through each matrix product, and a smaller chunk of them through all the
elementwise code of a stage. A row holds the features of those samples one after another, each padded to whole
vectors. The padded width is the row's pitch.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flaxlap._src.kernels.fused.primitives import FUNCTIONS
from flaxlap._src.kernels.fused.rows import Run, SampleLayout, Store, Submatrix, Total, Untranslatable
from flaxlap._src.kernels.fused.schedule import Action, Schedule, Stage

# These follow `Opcode` and `Array` in call.h.
_CHUNKS, _SUM, _FUNCTION, _MOVE, _REDUCE, _PACK, _PRODUCT, _OUTER = range(8)
_SCRATCH, _TOTALS, _FIRST_OPERAND = range(3)

_VECTOR_BYTES = 64
# A chunk of a row should be this large. It then repays an instruction's decoding, and 32 of them fit the
# first-level cache.
_CHUNK_BYTES = 1024
# A product should have so many lines, to repay fetching its matrix from the second-level cache.
_LINES = 48
# It needs more if the matrices together are too large for that cache.
_LINES_FOR_LARGE_MATRICES = 96
_LARGE_BYTES = 512 << 10
_MAX_SCRATCH = 1 << 28

Words = list[int]


class Bytecode(NamedTuple):
    code: np.ndarray
    constants: np.ndarray


class _Place(NamedTuple):
    """Where a row lies in scratch memory. The stride from sample to sample is 0 if it holds one chunk."""

    offset: int
    stride: int


class _Access(NamedTuple):
    """The rows that one instruction reads and writes."""

    stage: int | None  # This is None for a matrix product, which runs on the whole tile.
    read: Sequence[int]
    written: Sequence[int]


def _accesses(schedule: Schedule) -> Iterator[_Access]:
    """Yields the accesses of all instructions, in their order."""
    for number, stage in enumerate(schedule.stages):
        for action in stage.actions:
            if isinstance(action, int):
                yield _Access(number, schedule.recipes[action].inputs, [action])
            else:
                yield _Access(number, [action.row], [])
        for pairs in stage.outers.values():
            yield _Access(None, list(itertools.chain.from_iterable(pairs)), [])
        for products in stage.products.values():
            yield _Access(None, [schedule.recipes[row].inputs[0] for row in products], products)


def _lifetimes(accesses: Sequence[_Access]) -> tuple[dict[int, int], set[int]]:
    """Returns the time of each computed row's last read, and the rows that are read beyond their chunk."""
    stage_of: dict[int, int | None] = {}
    last_reads = {}
    lasting = set()
    for time, access in enumerate(accesses):
        for row in access.read:
            if row not in stage_of:
                continue  # Operands and shared rows keep their places.
            last_reads[row] = time
            if access.stage is None or access.stage != stage_of[row]:
                lasting.add(row)
        stage_of.update(dict.fromkeys(access.written, access.stage))
    return last_reads, lasting


class _Assembler:
    def __init__(
        self,
        schedule: Schedule,
        dtype: np.dtype,
        operands: Sequence[SampleLayout],
        results: Sequence[SampleLayout],
    ) -> None:
        self._schedule = schedule
        self._recipes = schedule.recipes
        self._dtype = dtype
        self._layouts = [*operands, *results]
        self._operand_count = len(operands)
        self._parts = max(layout.parts for layout in self._layouts)

        self._constants: dict[str, int] = {}  # The position of each, by its exact spelling.
        self._totals: dict[Submatrix, int] = {}  # The offset of each among a thread's totals.
        self._totals_size = 0
        self._scratch_size = 0
        self._cost = 0  # This counts the multiply-adds of one sample.

        self._packed_matrices: dict[Submatrix, int] = {}  # The offset of each in scratch memory.
        for stage in schedule.stages:
            for matrix in stage.products:
                if matrix not in self._packed_matrices:
                    self._packed_matrices[matrix] = self._allocate(self._padded_size(matrix))
        self._chunk = self._samples_per_chunk()
        self._tile = math.ceil(self._samples_per_product() / self._chunk) * self._chunk
        self._places: dict[int, _Place] = {}
        self._place_rows()

    def _padded(self, width: int) -> int:
        lanes = _VECTOR_BYTES // self._dtype.itemsize
        return width + -width % lanes

    def _padded_size(self, matrix: Submatrix) -> int:
        return matrix.rows * self._padded(matrix.columns)

    def _pitch(self, row: int) -> int:
        return self._padded(self._recipes[row].width)

    def _allocate(self, size: int) -> int:
        offset = self._scratch_size
        self._scratch_size += size
        return offset

    def _samples_per_chunk(self) -> int:
        """Returns the power of two that brings a typical row nearest to `_CHUNK_BYTES`."""
        pitches = []
        for stage in self._schedule.stages:
            pitches += [self._pitch(action) for action in stage.actions if isinstance(action, int)]
        typical_pitch = np.average(pitches, weights=pitches) if pitches else self._padded(1)
        samples = _CHUNK_BYTES / self._dtype.itemsize / typical_pitch
        return 1 << max(0, round(math.log2(samples)))

    def _samples_per_product(self) -> int:
        """Returns the number of samples that gives a typical product enough lines."""
        line_counts: list[int] = []
        matrix_sizes = []
        for stage in self._schedule.stages:
            line_counts += map(len, stage.products.values())
            line_counts += map(len, stage.outers.values())
            matrix_sizes += [matrix.size for matrix in [*stage.products, *stage.outers]]
        if not line_counts:
            return _LINES
        typical_lines = np.average(line_counts, weights=np.multiply(line_counts, matrix_sizes))
        is_large = sum(matrix_sizes) * self._dtype.itemsize > _LARGE_BYTES
        return math.ceil((_LINES_FOR_LARGE_MATRICES if is_large else _LINES) / typical_lines)

    def _place_rows(self) -> None:
        """Gives each row a place, and reuses the places of rows that nothing will read again."""
        for row in self._schedule.setup:
            self._places[row] = _Place(self._allocate(self._chunk * self._pitch(row)), 0)
        accesses = list(_accesses(self._schedule))
        last_reads, lasting = _lifetimes(accesses)
        # A place goes only to a row of the same pitch and stride, in which a chunk lies where it did before.
        free_offsets: dict[tuple[int, int], list[int]] = collections.defaultdict(list)

        def release(rows: Sequence[int], time: int) -> None:
            for row in rows:
                if last_reads.get(row) == time:
                    del last_reads[row]
                    offset, stride = self._places[row]
                    free_offsets[self._pitch(row), stride].append(offset)

        for time, (_, read, written) in enumerate(accesses):
            may_work_in_place = written and self._recipes[written[0]].kind in ("sum", *FUNCTIONS)
            if may_work_in_place:
                release(read, time)
            for row in written:
                pitch = self._pitch(row)
                stride, samples = (pitch, self._tile) if row in lasting else (0, self._chunk)
                free = free_offsets[pitch, stride]
                offset = free.pop() if free else self._allocate(samples * pitch)
                self._places[row] = _Place(offset, stride)
            release(read, time)

    def _address_in_array(self, array: int, start: int) -> Words:
        layout = self._layouts[array]
        sample_step = layout.part_step if self._parts > 1 else layout.size * layout.batched
        return [_FIRST_OPERAND + array, start, sample_step, sample_step]

    def _address(self, row: int, column: int = 0) -> Words:
        recipe = self._recipes[row]
        if recipe.kind == "operand":
            return self._address_in_array(recipe.operand, column)
        offset, stride = self._places[row]
        return [_SCRATCH, offset + column, stride, self._pitch(row)]

    def _places_of(self, rows: Sequence[int]) -> Words:
        words: Words = []
        for row in rows:
            words += self._places[row]
        return words

    def _offset_of_total(self, target: Submatrix) -> int:
        if target not in self._totals:
            self._totals[target] = self._totals_size
            self._totals_size += self._padded_size(target)
        return self._totals[target]

    def _copy(self, destination: Words, run: Run) -> Words:
        adds = False
        return [_MOVE, *destination, *self._address(run.row, run.column), run.length, run.repeats, adds]

    def _action(self, action: Action) -> Words:
        if isinstance(action, Store):
            destination = self._address_in_array(self._operand_count + action.result, action.run.at)
            return self._copy(destination, action.run)
        if isinstance(action, Total):
            destination = [_TOTALS, self._offset_of_total(action.target), 0, 0]
            repeats = False
            adds = True
            return [_MOVE, *destination, *self._address(action.row), action.target.columns, repeats, adds]
        return self._computation(action)

    def _computation(self, row: int) -> Words:
        """Returns the instructions that compute a row which is no matrix product."""
        recipe = self._recipes[row]
        pitch = self._pitch(row)
        # Reading or writing an element takes about as long as four multiply-adds of a product.
        self._cost += 4 * pitch * (1 + len(recipe.inputs))
        words: Words = []
        if recipe.kind == "runs":
            for run in recipe.runs:
                words += self._copy(self._address(row, run.at), run)
            return words
        if recipe.kind == "reduce":
            (source,) = recipe.inputs
            return [_REDUCE, *self._address(row), *self._address(source), self._recipes[source].width]
        if recipe.kind == "sum":
            for scale, factors in recipe.summands:
                constant = self._constants.setdefault(scale.hex(), len(self._constants))
                words += [constant, len(factors), *self._places_of(factors)]
            return [_SUM, *self._places[row], pitch, len(words), *words]
        # The instruction always has three arguments, and ignores those that the function does not take.
        arguments = self._places_of((recipe.inputs * 3)[:3])
        return [_FUNCTION, *self._places[row], pitch, FUNCTIONS.index(recipe.kind), *arguments]

    def _outer_products(self, target: Submatrix, pairs: Sequence[tuple[int, int]]) -> Words:
        self._cost += len(pairs) * target.size
        # The vectors run along the side that fills them best.
        transposed = target.transposed()
        if (self._padded_size(transposed), transposed.column_step) < (
            self._padded_size(target),
            target.column_step,
        ):
            target = transposed
            pairs = [(right, left) for left, right in pairs]
        pitch = self._padded(target.columns)
        words = [_OUTER, self._offset_of_total(target), pitch, target.rows, target.columns, len(pairs)]
        for pair in pairs:
            words += self._places_of(pair)
        return words

    def _products(self, matrix: Submatrix, rows: Sequence[int]) -> Words:
        self._cost += len(rows) * matrix.size
        words = [_PRODUCT, self._packed_matrices[matrix], matrix.rows, matrix.columns, len(rows)]
        for row in rows:
            (factor,) = self._recipes[row].inputs
            words += self._places_of([factor, row])
        return words

    def _stage(self, stage: Stage) -> Words:
        elementwise: Words = []
        for action in stage.actions:
            elementwise += self._action(action)
        words = [_CHUNKS, len(elementwise), *elementwise]
        for target, pairs in stage.outers.items():
            words += self._outer_products(target, pairs)
        for matrix, rows in stage.products.items():
            words += self._products(matrix, rows)
        return words

    def _setup(self) -> Words:
        """Returns what each thread runs once: it packs the matrices, and computes the shared rows."""
        words: Words = []
        for matrix, offset in self._packed_matrices.items():
            array = _FIRST_OPERAND + self._recipes[matrix.array].operand
            words += [_PACK, offset, array, matrix.start, matrix.rows, matrix.columns]
            words += [matrix.row_step, matrix.column_step]
        for row in self._schedule.setup:
            words += self._computation(row)
        return words

    def _header(self, setup: Words, body: Words) -> Words:
        """Returns the `ProgramHeader` of call.h, and the `Extent`s and `Delivery`s that follow it."""
        result_count = len(self._layouts) - self._operand_count
        cost = min(self._cost, 2**31 - 1)
        words = [self._parts, self._tile, self._chunk, self._scratch_size, self._totals_size, cost]
        words += [self._operand_count, result_count, len(self._totals), len(setup), len(body)]
        for layout in self._layouts:
            words += [layout.size, layout.batched, layout.part_step]
        for target, offset in self._totals.items():
            array = _FIRST_OPERAND + self._operand_count + target.array
            words += [offset, self._padded(target.columns), target.rows, target.columns]
            words += [array, target.start, target.row_step, target.column_step]
        return words

    def bytecode(self) -> Bytecode:
        setup = self._setup()
        body: Words = []
        for stage in self._schedule.stages:
            body += self._stage(stage)
        if self._scratch_size + self._totals_size > _MAX_SCRATCH:
            raise Untranslatable("too much memory for each thread")
        code = np.array(self._header(setup, body) + setup + body, np.int32)
        # The last zero keeps the array from being empty.
        constants = np.array([*map(float.fromhex, self._constants), 0])
        with np.errstate(over="ignore"):
            return Bytecode(code, constants.astype(self._dtype))


def assemble(
    schedule: Schedule, dtype: np.dtype, operands: Sequence[SampleLayout], results: Sequence[SampleLayout]
) -> Bytecode:
    return _Assembler(schedule, dtype, operands, results).bytecode()
