"""Slots whose input is only known at run time, because a gather with traced positions filled them.

An index names such a slot by an alias: a number from `FIRST_ALIAS` on, which a traced table maps to an input.
So all index arithmetic stays in NumPy. Two aliases may turn out to be one input, which only the metric minds.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.metric import Metric, look_up, weigh
from flaxlap._src.algebra.support import DEAD, FIRST_ALIAS, Index, has_aliases
from flaxlap._src.algebra.term import Term, add_into_slots, masked
from flaxlap._src.interpret.neighbours.edges import Links

Positions = tuple[Hashable, int]  # their origin and their number


class Aliases:
    """The table of one run. It only grows."""

    def __init__(self) -> None:
        self._table: jax.Array | None = None
        self._blocks: dict[Hashable, int] = {}  # the first alias of each
        self._reaches: list[np.ndarray] = []  # the inputs that each block may name
        self._rows: dict[
            int, tuple[Positions, Index]
        ] = {}  # by first alias: positions, and what they pick from
        self._links: dict[Hashable, Links] = {}

    def __bool__(self) -> bool:
        return self._table is not None

    def blocks(self, columns: dict[Hashable, Index], places: jax.Array) -> list[int]:
        """For each flat column of an index, the first of the aliases for column[places].

        A key that was given before promises the same inputs, and gets the same aliases.
        """
        if new := {key: column for key, column in columns.items() if key not in self._blocks}:
            start = FIRST_ALIAS + (0 if self._table is None else len(self._table))
            self._blocks |= {key: start + i * len(places) for i, key in enumerate(new)}
            self._reaches += [self.reach([column]) for column in new.values()]
            found = look_up(self.inputs(np.stack([*new.values()], 1)), places).T.ravel()
            self._table = found if self._table is None else jnp.append(self._table, found)
        return [self._blocks[key] for key in columns]

    def note_rows(self, start: int, positions: Positions, column: Index) -> None:
        """Says that the block from `start` is column[positions], for positions that are in range."""
        self._rows[start] = positions, column

    def rows_behind(self, slot: Index) -> tuple[Positions, Index] | None:
        """What was noted, if `slot` is a whole block in order."""
        found = self._rows.get(int(slot[0]))
        return found if found and np.array_equal(slot, slot[0] + np.arange(len(slot))) else None

    def remembered(self, key: Hashable, make: Callable[[], Links]) -> Links:
        """Equal scatters share their edges, so that their results add up entry by entry."""
        if key not in self._links:
            self._links[key] = make()
        return self._links[key]

    def _all_links(self) -> list[Links]:
        return [links for made in self._links.values() for links in made.with_shifts()]

    def traced_arrays(self) -> list[jax.Array | None]:
        """All that is only known at run time. What is added within a checkpoint must be among its results."""
        return [self._table, *(array for links in self._all_links() for array in (links.rows, links.inputs))]

    def replace_traced_arrays(self, arrays: Sequence[jax.Array | None]) -> None:
        self._table, *rest = arrays
        for links, rows, inputs in zip(self._all_links(), rest[::2], rest[1::2], strict=True):
            assert rows is not None and inputs is not None
            links.rows, links.inputs = rows, inputs

    def inputs(self, index: Index) -> jax.Array:
        """What `index` names, or DEAD."""
        if self._table is None or not has_aliases(index):
            return jnp.asarray(index, jnp.int32)
        found = look_up(self._table, np.maximum(index - FIRST_ALIAS, 0).astype(np.int32))
        return jnp.where(index >= FIRST_ALIAS, found, index.astype(np.int32))

    def reach(self, indices: Iterable[Index]) -> np.ndarray:
        """All inputs that `indices` may name, in order."""
        names = np.unique(np.concatenate([index.ravel() for index in indices]))
        blocks = np.searchsorted([*self._blocks.values()], names[names >= FIRST_ALIAS], "right") - 1
        own = names[(names != DEAD) & (names < FIRST_ALIAS)]
        return np.unique(np.concatenate([own, *(self._reaches[i] for i in np.unique(blocks))]))

    def resolved(self, jacobian: Jacobian) -> Jacobian:
        """With no alias, and dense in their place."""
        return Jacobian.of(jacobian.shape, map(self._resolved, jacobian.terms)).compact()

    def _resolved(self, term: Term) -> Term:
        if not has_aliases(term.index):
            return term
        reach = self.reach([term.index])
        slot_of = np.full(reach[-1] + 2, DEAD, np.int32)  # DEAD looks up the last entry
        slot_of[reach] = np.arange(len(reach))
        data = add_into_slots(term.data, jnp.asarray(slot_of)[self.inputs(term.index)], len(reach))
        return Term(data, reach.reshape(-1, *[1] * (data.ndim - 1)))

    def narrowest(self, jacobian: Jacobian, mixed: Sequence[int] = ()) -> Jacobian:
        """Resolved, if it has as many slots as inputs, or would have once the `mixed` axes share them."""
        indices = [term.index for term in jacobian.terms]
        if not any(map(has_aliases, indices)):
            return jacobian
        width = sum(len(support.union_along(index, mixed)) for index in indices)
        return self.resolved(jacobian) if width >= len(self.reach(indices)) else jacobian


@dataclasses.dataclass(frozen=True, eq=False)
class Aliased(Metric):
    """`base`, for indices that may hold aliases."""

    size: int
    base: Metric
    aliases: Aliases

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.base.entries(a, b)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        if not has_aliases(a) and not has_aliases(b):
            return self.base.block(a, b, dtype)
        left, right = self.aliases.inputs(a)[:, None], self.aliases.inputs(b)[None]
        entries = self.base.entries(jnp.maximum(left, 0), jnp.maximum(right, 0))
        return masked(entries.astype(dtype), (left != DEAD) & (right != DEAD))

    def lower(self, term: Term, onto: Index) -> jax.Array:
        if not has_aliases(term.index) and not has_aliases(onto):
            return self.base.lower(term, onto)
        return weigh(self.block(onto, term.index, jnp.finfo(term.data.dtype).dtype), term.data)

    def couples(self, a: Index, b: Index) -> bool:
        return has_aliases(a) or has_aliases(b) or self.base.couples(a, b)

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        return (
            super().slot_weights(index, dtype) if has_aliases(index) else self.base.slot_weights(index, dtype)
        )


def base_of(metric: Metric) -> Metric:
    return metric.base if isinstance(metric, Aliased) else metric
