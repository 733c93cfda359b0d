"""Orders the rows of a program into stages: elementwise code, and then the products that it feeds."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flaxlap._src.kernels.fused.rows import (
    Deliveries,
    RowRecipe,
    RowTable,
    Store,
    Submatrix,
    Summand,
    Total,
    sum_recipe,
)

_MAX_FACTORS = 3  # The kernel multiplies at most so many rows in one summand.

Action = int | Store | Total  # A number stands for computing that row.


@dataclasses.dataclass
class Stage:
    """Elementwise code, and the work with matrices that follows it.

    Attributes:
        outers: Has the pairs of rows whose outer products are summed into each part of a result.
        products: Has the rows that are products with each matrix.
    """

    actions: list[Action] = dataclasses.field(default_factory=list)
    outers: dict[Submatrix, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)
    products: dict[Submatrix, list[int]] = dataclasses.field(default_factory=dict)


class Schedule(NamedTuple):
    recipes: list[RowRecipe]
    setup: list[int]  # The rows that all samples share. Each thread computes them once.
    stages: list[Stage]


def _is_moderate(constant: float) -> bool:
    """Tells whether a constant may move. A very large or small one is there to keep a product in range."""
    return 2**-8 <= abs(constant) <= 2**8


class _SumMerger:
    """Takes sums and products that are read once into their reader, which saves a pass over memory."""

    def __init__(self, table: RowTable, roots: Sequence[int]) -> None:
        self._recipes = list(table.recipes)
        self._shared = table.shared
        self._uses = collections.Counter(roots)
        for number in reversed(range(len(self._recipes))):
            if self._uses[number]:
                self._uses.update(self._recipes[number].inputs)

    def merged_recipes(self) -> list[RowRecipe]:
        for number, recipe in enumerate(self._recipes):
            if recipe.kind == "sum" and self._uses[number]:
                self._recipes[number] = sum_recipe(recipe.width, self._merged_summands(number))
        return self._recipes

    def _summands_of(self, number: int, reader: int) -> tuple[Summand, ...]:
        """A shared row is computed only once, so it is never taken into the row of a sample."""
        return self._recipes[number].summands if self._shared[number] == self._shared[reader] else ()

    def _merged_summands(self, number: int) -> list[Summand]:
        """Opens a sum that is one of the first two summands, since then the order of additions stays."""
        summands = self._recipes[number].summands
        merged = [self._merged_factors(summand, number) for summand in summands]
        for position, (scale, factors) in enumerate(summands[:2]):
            if len(factors) != 1 or self._uses[factors[0]] != 1:
                continue
            inner = self._summands_of(factors[0], number)
            mantissa, _ = math.frexp(scale)
            # Only a power of two can be multiplied out without a change in rounding.
            if len(inner) > 1 and abs(mantissa) == 0.5 and _is_moderate(scale):
                opened = [(scale * inner_scale, inner_factors) for inner_scale, inner_factors in inner]
                return opened + merged[:position] + merged[position + 1 :]
        return merged

    def _merged_factors(self, summand: Summand, reader: int) -> Summand:
        """Opens the factors that are products themselves.

        The kernel multiplies from the left. An opened product goes first, so that it is still formed before
        the other factors meet it, which keeps it in range.
        """
        scale, factors = summand
        for factor in tuple(factors):
            inner = self._summands_of(factor, reader)
            if len(inner) != 1:
                continue
            ((inner_scale, inner_factors),) = inner
            position = factors.index(factor)
            before = factors[:position]
            after = factors[position + 1 :]
            if len(inner_factors) == 1:
                merged = (*before, *inner_factors, *after)
            elif self._uses[factor] == 1 and len(factors) - 1 + len(inner_factors) <= _MAX_FACTORS:
                merged = (*inner_factors, *before, *after)
            else:
                continue
            is_only_factor = scale == 1 and len(factors) == 1
            if is_only_factor or (_is_moderate(scale) and _is_moderate(inner_scale)):
                scale = scale * inner_scale
                factors = merged
        return scale, factors


def _rows_needed(recipes: Sequence[RowRecipe], root: int, done: set[int]) -> Iterator[int]:
    """Yields the rows that `root` still needs, each right before its first reader, and marks them done."""
    stack = [(root, False)]
    while stack:
        number, has_inputs = stack.pop()
        if has_inputs:
            yield number
        elif number not in done:
            done.add(number)
            stack.append((number, True))
            stack += [(i, False) for i in reversed(recipes[number].inputs)]


def _depths(recipes: Sequence[RowRecipe]) -> list[int]:
    """Counts the matrix products that lead to each row, one after another. Its own counts too."""
    depths: list[int] = []
    for recipe in recipes:
        deepest_input = max((depths[i] for i in recipe.inputs), default=0)
        depths.append(deepest_input + (recipe.kind == "product"))
    return depths


def schedule(table: RowTable, deliveries: Deliveries) -> Schedule:
    """Computes each row as late as it can, so that most live only within a chunk of one stage."""
    writes: list[Store | Total] = [*deliveries.stores, *deliveries.totals]
    roots = [write.row for write in writes]
    for outer in deliveries.outers:
        roots += [outer.left, outer.right]
    recipes = _SumMerger(table, roots).merged_recipes()
    depths = _depths(recipes)

    operands = {number for number, recipe in enumerate(recipes) if recipe.kind == "operand"}
    seen = set(operands)
    needed: list[int] = []
    for root in roots:
        needed += _rows_needed(recipes, root, seen)
    needed.sort()
    setup = [number for number in needed if table.shared[number]]
    done = {*operands, *setup}

    last_stage = max((depths[root] for root in roots), default=0)
    stages = [Stage() for _ in range(last_stage + 1)]
    for number in needed:
        matrix = recipes[number].matrix
        if matrix:
            stages[depths[number] - 1].products.setdefault(matrix, []).append(number)
            done.add(number)
    for target, left, right in deliveries.outers:
        # This is a stage later than it could be, so a layer's input is computed along with its derivatives.
        stage = stages[min(max(depths[left], depths[right]) + 1, last_stage)]
        stage.outers.setdefault(target, []).append((left, right))

    writes_by_stage = collections.defaultdict(list)
    for write in writes:
        writes_by_stage[depths[write.row]].append(write)
    for depth, stage in enumerate(stages):
        for write in writes_by_stage[depth]:
            stage.actions += _rows_needed(recipes, write.row, done)
            stage.actions.append(write)
        for products in stage.products.values():
            for product in products:
                stage.actions += _rows_needed(recipes, recipes[product].inputs[0], done)
        for pairs in stage.outers.values():
            for left, right in pairs:
                stage.actions += _rows_needed(recipes, left, done)
                stage.actions += _rows_needed(recipes, right, done)
    return Schedule(recipes, setup, stages)
