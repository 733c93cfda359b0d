"""Computes values that follow from literals alone, and only if something asks for their contents."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from flaxlap._src import programs
from flaxlap._src.ir.graph import Value


@dataclasses.dataclass(eq=False)
class Fold:
    """A node whose operands are all constant."""

    function: Callable[..., Sequence[jax.Array]]
    operands: Sequence[Value]
    contents: list[np.ndarray] | None = None

    def _pending_operands(self) -> "list[Fold]":
        folds = [x.constant.fold for x in self.operands if isinstance(x.constant, Folded)]
        return [fold for fold in folds if fold.contents is None]

    def compute(self) -> list[np.ndarray]:
        waiting = [self]  # A chain of constants may be longer than Python's stack.
        while self.contents is None:
            pending = waiting[-1]._pending_operands()
            if pending:
                waiting += pending
                continue
            fold = waiting.pop()
            if fold.contents is None:
                args = [x.constant() for x in fold.operands if x.constant]
                fold.contents = programs.on_host(fold.function, *args)
        return self.contents


@dataclasses.dataclass(frozen=True)
class Folded:
    """Gives the contents of one result of a `Fold` when it is called."""

    fold: Fold
    result: int

    def __call__(self) -> np.ndarray:
        return self.fold.compute()[self.result]
