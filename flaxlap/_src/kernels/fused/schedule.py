"""Orders the rows of a program into stages: elementwise code, and then the products that it feeds."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flaxlap._src.kernels.fused.rows import Block, Results, Row, Rows, Run, Term

_MAX_FACTORS = 3  # of a term, in the kernel


class Store(NamedTuple):
    result: int
    run: Run


class Total(NamedTuple):
    block: Block
    row: int


Step = int | Store | Total  # a number stands for computing that row


@dataclasses.dataclass
class Stage:
    steps: list[Step] = dataclasses.field(default_factory=list)
    outers: dict[Block, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)
    products: dict[Block, list[int]] = dataclasses.field(default_factory=dict)


class Schedule(NamedTuple):
    rows: list[Row]
    setup: list[int]  # the rows that all samples share
    stages: list[Stage]


def _with_terms(row: Row, terms: Sequence[Term]) -> Row:
    return row._replace(terms=tuple(terms), inputs=tuple(i for _, factors in terms for i in factors))


def _merge_sums(graph: Rows, roots: Iterable[int]) -> list[Row]:
    """Takes sums and products that are read once into their reader. The order of additions stays."""
    rows, uses = list(graph.all), collections.Counter(roots)
    for number in reversed(range(len(rows))):
        if uses[number]:
            uses.update(rows[number].inputs)

    def terms_of(number: int, reader: int) -> tuple[Term, ...]:
        return rows[number].terms if graph.shared[number] == graph.shared[reader] else ()

    def flattened(term: Term, reader: int) -> Term:
        """The kernel multiplies from the left. A product must keep its order, which keeps it in range."""
        scale, factors = term
        for factor in term[1]:
            inner = terms_of(factor, reader)
            if len(inner) != 1:
                continue
            more, parts = inner[0]
            at = factors.index(factor)
            before, after = factors[:at], factors[at + 1 :]
            if len(parts) == 1:
                merged = (*before, *parts, *after)
            elif uses[factor] == 1 and len(factors) - 1 + len(parts) <= _MAX_FACTORS:
                merged = (*parts, *before, *after)
            else:
                continue
            # A very large or small constant is there to keep a product in range.
            is_moderate = all(2**-8 <= abs(constant) <= 2**8 for constant in (scale, more))
            if is_moderate or (scale == 1 and len(factors) == 1):
                scale, factors = scale * more, merged
        return scale, factors

    for number, row in enumerate(rows):
        if row.kind != "sum" or not uses[number]:
            continue
        terms = [flattened(term, number) for term in row.terms]
        for i, (scale, factors) in enumerate(row.terms[:2]):
            inner = terms_of(factors[0], number) if len(factors) == 1 and uses[factors[0]] == 1 else ()
            if len(inner) > 1 and abs(math.frexp(scale)[0]) == 0.5 and 2**-8 <= abs(scale) <= 2**8:
                terms = [(scale * more, parts) for more, parts in inner] + terms[:i] + terms[i + 1 :]
                break
        rows[number] = _with_terms(row, terms)
    return rows


def _postorder(rows: Sequence[Row], root: int, done: set[int]) -> Iterator[int]:
    """The rows that `root` still needs, each right before its first reader."""
    stack = [(root, False)]
    while stack:
        number, ready = stack.pop()
        if ready:
            yield number
        elif number not in done:
            done.add(number)
            stack += [(number, True), *((i, False) for i in reversed(rows[number].inputs))]


def schedule(graph: Rows, results: Results) -> Schedule:
    """Computes each row as late as it can, so that most live only within a chunk of one stage."""
    roots = [run.row for _, run in results.stores] + [row for _, row in results.totals]
    roots += [row for _, *pair in results.outers for row in pair]
    rows = _merge_sums(graph, roots)
    depth: list[int] = []  # the products in a row before it
    for row in rows:
        depth.append(max((depth[i] for i in row.inputs), default=0) + (row.kind == "product"))
    operands = {number for number, row in enumerate(rows) if row.kind == "operand"}
    seen = set(operands)
    needed = sorted(number for root in roots for number in _postorder(rows, root, seen))

    stages = [Stage() for _ in range(max((depth[root] for root in roots), default=0) + 1)]
    for number in needed:
        if matrix := rows[number].matrix:
            stages[depth[number] - 1].products.setdefault(matrix, []).append(number)
    for block, left, right in results.outers:
        # A stage later than it could be: the layer's input is then computed along with its derivatives.
        stage = stages[min(max(depth[left], depth[right]) + 1, len(stages) - 1)]
        stage.outers.setdefault(block, []).append((left, right))
    ends: list[list[tuple[int, Step | None]]] = [[] for _ in stages]
    for result, run in results.stores:
        ends[depth[run.row]].append((run.row, Store(result, run)))
    for block, number in results.totals:
        ends[depth[number]].append((number, Total(block, number)))

    setup = [number for number in needed if graph.shared[number]]
    done = {*operands, *setup, *(number for number in needed if rows[number].matrix)}
    for stage, own in zip(stages, ends):
        own += [(rows[number].inputs[0], None) for group in stage.products.values() for number in group]
        own += [(number, None) for pairs in stage.outers.values() for pair in pairs for number in pair]
        for root, end in own:
            stage.steps += [*_postorder(rows, root, done), *([] if end is None else [end])]
    return Schedule(rows, setup, stages)
