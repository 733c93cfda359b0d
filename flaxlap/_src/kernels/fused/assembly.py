"""Gives the rows of a schedule their memory, and writes the program that call.h and cpu.inc.h describe."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flaxlap._src.kernels.fused.primitives import FUNCTIONS
from flaxlap._src.kernels.fused.rows import Block, Inexpressible, Layout, Run
from flaxlap._src.kernels.fused.schedule import Schedule, Stage, Step, Store, Total

_CHUNKS, _SUM, _FUNCTION, _MOVE, _REDUCE, _PACK, _PRODUCT, _OUTER = range(8)
_SCRATCH, _TOTALS, _FIRST_OPERAND = range(3)

_VECTOR_BYTES = 64
# Of a row in elementwise code: it repays an instruction's decoding, and 32 fit the first-level cache.
_CHUNK_BYTES = 1024
# Of a product: enough to repay fetching its matrix, from the second-level cache or from further away.
_LINES, _LINES_FOR_LARGE_MATRICES = 48, 96
_LARGE_BYTES = 512 << 10
_MAX_SCRATCH = 1 << 28

Words = list[int]


class Program(NamedTuple):
    code: np.ndarray
    constants: np.ndarray


def _reads(schedule: Schedule, step: Step) -> Sequence[int]:
    if isinstance(step, int):
        return schedule.rows[step].inputs
    return [step.run.row if isinstance(step, Store) else step.row]


def _events(schedule: Schedule) -> Iterator[tuple[int, Sequence[int], Sequence[int]]]:
    """In order: the stage, or -1 outside elementwise code; the rows that are read; and those written."""
    for i, stage in enumerate(schedule.stages):
        for step in stage.steps:
            yield i, _reads(schedule, step), [step] if isinstance(step, int) else []
        for pairs in stage.outers.values():
            yield -1, [row for pair in pairs for row in pair], []
        for group in stage.products.values():
            yield -1, [schedule.rows[row].inputs[0] for row in group], group


class _Assembler:
    def __init__(
        self, schedule: Schedule, dtype: np.dtype, operands: Sequence[Layout], results: Sequence[Layout]
    ) -> None:
        self._schedule, self._rows, self._dtype = schedule, schedule.rows, dtype
        self._layouts, self._operands = [*operands, *results], len(operands)
        self._parts = max([1, *(x.shape[x.part_axis] for x in self._layouts if x.part_axis is not None)])
        self._constants: dict[str, int] = {}
        self._totals: dict[Block, int] = {}
        self._scratch = self._total_size = self._cost = 0
        self._places: dict[int, tuple[int, int]] = {}
        matrices = dict.fromkeys(matrix for stage in schedule.stages for matrix in stage.products)
        self._matrices = {
            matrix: self._take(matrix.rows * self._padded(matrix.columns)) for matrix in matrices
        }
        self._choose_sizes()
        self._place_rows()

    def _padded(self, width: int) -> int:
        return width + -width % (_VECTOR_BYTES // self._dtype.itemsize)

    def _pitch(self, row: int) -> int:
        return self._padded(self._rows[row].width)

    def _take(self, size: int) -> int:
        self._scratch += size
        return self._scratch - size

    def _choose_sizes(self) -> None:
        stages = self._schedule.stages
        pitches = [self._pitch(step) for stage in stages for step in stage.steps if isinstance(step, int)]
        usual = np.average(pitches, weights=pitches) if pitches else self._padded(1)
        groups = [
            (len(group), block.rows * block.columns)
            for stage in stages
            for work in (stage.products, stage.outers)
            for block, group in work.items()
        ]
        rows = np.average([n for n, _ in groups], weights=[n * size for n, size in groups]) if groups else 1
        large = sum(size for _, size in groups) * self._dtype.itemsize > _LARGE_BYTES
        samples = math.ceil((_LINES_FOR_LARGE_MATRICES if large else _LINES) / rows)
        self._chunk = 1 << max(0, round(math.log2(_CHUNK_BYTES / self._dtype.itemsize / usual)))
        self._tile = samples + -samples % self._chunk

    def _place_rows(self) -> None:
        for row in self._schedule.setup:
            self._places[row] = self._take(self._chunk * self._pitch(row)), 0
        events = list(_events(self._schedule))
        born = {row: stage for stage, _, written in events for row in written}
        last = {row: i for i, (_, read, _) in enumerate(events) for row in read if row in born}
        lasting = {row for stage, read, _ in events for row in read if stage < 0 or born.get(row) != stage}
        # A place goes only to a row of the same layout, in which a chunk lies where it did before.
        free: dict[tuple[int, int], list[int]] = collections.defaultdict(list)

        def release(read: Sequence[int], time: int) -> None:
            for row in read:
                if last.get(row) == time:
                    del last[row]
                    free[self._pitch(row), self._places[row][1]].append(self._places[row][0])

        for time, (_, read, written) in enumerate(events):
            if written and self._rows[written[0]].kind in ("sum", *FUNCTIONS):  # these may work in place
                release(read, time)
            for row in written:
                pitch = self._pitch(row)
                stride, samples = (pitch, self._tile) if row in lasting else (0, self._chunk)
                spare = free[pitch, stride]
                self._places[row] = spare.pop() if spare else self._take(samples * pitch), stride
            release(read, time)

    def _in_array(self, array: int, start: int) -> Words:
        layout = self._layouts[array]
        step = layout.part_step if self._parts > 1 else layout.size * layout.batched
        return [_FIRST_OPERAND + array, start, step, step]

    def _address(self, row: int, column: int = 0) -> Words:
        if self._rows[row].kind == "operand":
            return self._in_array(self._rows[row].operand, column)
        offset, stride = self._places[row]
        return [_SCRATCH, offset + column, stride, self._pitch(row)]

    def _total(self, block: Block) -> int:
        if block not in self._totals:
            self._totals[block] = self._total_size
            self._total_size += block.rows * self._padded(block.columns)
        return self._totals[block]

    def _move(self, to: Words, run: Run) -> Words:
        return [_MOVE, *to, *self._address(run.row, run.column), run.length, run.repeats, False]

    def _step(self, step: Step) -> Words:
        if isinstance(step, Store):
            return self._move(self._in_array(self._operands + step.result, step.run.at), step.run)
        if isinstance(step, Total):
            to = [_TOTALS, self._total(step.block), 0, 0]
            return [_MOVE, *to, *self._address(step.row), step.block.columns, False, True]
        row = self._rows[step]
        self._cost += 4 * self._pitch(step) * (1 + len(row.inputs))
        if row.kind == "runs":
            return [word for run in row.runs for word in self._move(self._address(step, run.at), run)]
        if row.kind == "reduce":
            return [
                _REDUCE,
                *self._address(step),
                *self._address(row.inputs[0]),
                self._rows[row.inputs[0]].width,
            ]
        head = [*self._places[step], self._pitch(step)]
        if row.kind != "sum":
            return [_FUNCTION, *head, FUNCTIONS.index(row.kind), *self._listed((row.inputs * 3)[:3])]
        terms: Words = []
        for scale, factors in row.terms:
            constant = self._constants.setdefault(scale.hex(), len(self._constants))
            terms += [constant, len(factors), *self._listed(factors)]
        return [_SUM, *head, len(terms), *terms]

    def _listed(self, rows: Sequence[int]) -> Words:
        return [word for row in rows for word in self._places[row]]

    def _stage(self, stage: Stage) -> Words:
        steps = [word for step in stage.steps for word in self._step(step)]
        words = [_CHUNKS, len(steps), *steps]
        for block, pairs in stage.outers.items():
            # The vectors run along the side that fills them best.
            best = min(
                block, block.transposed(), key=lambda b: (b.rows * self._padded(b.columns), b.column_step)
            )
            rows = [row for pair in pairs for row in (pair if best is block else pair[::-1])]
            words += [
                _OUTER,
                self._total(best),
                self._padded(best.columns),
                best.rows,
                best.columns,
                len(pairs),
            ]
            words += self._listed(rows)
            self._cost += len(pairs) * block.rows * block.columns
        for matrix, group in stage.products.items():
            words += [_PRODUCT, self._matrices[matrix], matrix.rows, matrix.columns, len(group)]
            words += self._listed([i for row in group for i in (self._rows[row].inputs[0], row)])
            self._cost += len(group) * matrix.rows * matrix.columns
        return words

    def program(self) -> Program:
        setup: Words = []
        for matrix, offset in self._matrices.items():
            setup += [_PACK, offset, _FIRST_OPERAND + self._rows[matrix.array].operand, *matrix[1:]]
        setup += [word for row in self._schedule.setup for word in self._step(row)]
        body = [word for stage in self._schedule.stages for word in self._stage(stage)]
        if self._scratch + self._total_size > _MAX_SCRATCH:
            raise Inexpressible("too much memory for each thread")
        words = [
            self._parts,
            self._tile,
            self._chunk,
            self._scratch,
            self._total_size,
            min(self._cost, 2**31 - 1),
        ]
        words += [
            self._operands,
            len(self._layouts) - self._operands,
            len(self._totals),
            len(setup),
            len(body),
        ]
        words += [word for x in self._layouts for word in (x.size, x.batched, x.part_step)]
        for block, offset in self._totals.items():
            words += [offset, self._padded(block.columns), block.rows, block.columns]
            words += [_FIRST_OPERAND + self._operands + block.array, block.start, *block[-2:]]
        constants = np.array([*map(float.fromhex, self._constants), 0])
        with np.errstate(over="ignore"):
            return Program(np.array(words + setup + body, np.int32), constants.astype(self._dtype))


def assemble(
    schedule: Schedule, dtype: np.dtype, operands: Sequence[Layout], results: Sequence[Layout]
) -> Program:
    return _Assembler(schedule, dtype, operands, results).program()
