"""Which jets are still to be read. Fusing a product that has a second reader would compute it twice."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from flaxlap._src.algebra.jet import JetArray, Recipe

# The jets that a jaxpr reads after its present equation; with True, also those that this one reads.
Frame = Callable[[bool], Iterable[JetArray]]


class Liveness:
    def __init__(self) -> None:
        self._frames: list[Frame] = []

    @contextlib.contextmanager
    def entering(self, frame: Frame) -> Iterator[None]:
        self._frames.append(frame)
        try:
            yield
        finally:
            self._frames.pop()

    def is_only_reader(self, reader: Recipe | None, jet: JetArray) -> bool:
        """Whether `jet` is pending, and nothing but `reader` will ask for its derivatives."""
        stack = [x for frame in self._frames for x in frame(frame is self._frames[-1])]
        seen = set()
        while stack and jet.is_pending:
            if (x := stack.pop()) is jet:
                return False
            if x not in seen and x.is_pending and x.recipe is not None:
                seen.add(x)
                stack += [y for y in x.pending_inputs() if y is not jet or x.recipe is not reader]
        return jet.is_pending
