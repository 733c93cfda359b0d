"""Names the directions of slots that a gather at traced positions has filled.

Such a direction is only known at run time. An index names it by an alias: a number from `FIRST_ALIAS` on,
which a traced table maps to the direction. So all index arithmetic stays in NumPy. Two aliases may turn out
to name one direction. That matters only to the metric, which is therefore wrapped in `Aliased`.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.metric import Metric, look_up, weigh
from flaxlap._src.algebra.support import DEAD, FIRST_ALIAS, Index, has_aliases
from flaxlap._src.algebra.term import Term, add_into_slots, masked
from flaxlap._src.interpret.neighbours.edges import Links


class PickedRows(NamedTuple):
    """Says that a block of aliases stands for `column[positions]`, wherever the positions are in range."""

    origin: Hashable  # The origin of the positions.
    size: int  # How many positions there are.
    column: Index  # The direction that each row had before the gather.


class Aliases:
    """The table of the aliases of one run, and the links of its edges. Both only grow.

    Aliases are handed out in blocks of consecutive numbers, one for each place that a gather picks.
    """

    def __init__(self) -> None:
        self._table: jax.Array | None = None  # The direction of each alias.
        self._block_starts: dict[Hashable, int] = {}  # The first alias of each block, in rising order.
        self._block_reaches: list[np.ndarray] = []  # The directions that each block may name.
        self._picked_rows: dict[int, PickedRows] = {}  # The keys are the first aliases of blocks.
        self._links: dict[Hashable, Links] = {}

    def __bool__(self) -> bool:
        """Tells whether any alias has been handed out."""
        return self._table is not None

    def blocks(self, columns: dict[Hashable, Index], places: jax.Array) -> dict[Hashable, int]:
        """Returns the first of the aliases that stand for `column[places]`, for each flat column of an index.

        A key that was given before promises the same directions, and so gets the same aliases.
        """
        new_columns = {key: column for key, column in columns.items() if key not in self._block_starts}
        if new_columns:
            self._add_blocks(new_columns, places)
        return {key: self._block_starts[key] for key in columns}

    def _add_blocks(self, columns: dict[Hashable, Index], places: jax.Array) -> None:
        """Appends one block for each column to the table, with a single look-up for all of them."""
        start = FIRST_ALIAS if self._table is None else FIRST_ALIAS + len(self._table)
        for key, column in columns.items():
            self._block_reaches.append(self.reach([column]))
            self._block_starts[key] = start
            start += len(places)

        side_by_side = np.stack(list(columns.values()), axis=1)
        picked = look_up(self.directions(side_by_side), places)
        new_entries = picked.T.ravel()
        self._table = new_entries if self._table is None else jnp.append(self._table, new_entries)

    def note_rows(self, start: int, picked: PickedRows) -> None:
        """Records how the block that begins at `start` was picked, so that a scatter can undo the gather."""
        self._picked_rows[start] = picked

    def rows_behind(self, names: Index) -> PickedRows | None:
        """Returns what `note_rows` recorded, if the `names` of one slot are a whole block in its order."""
        picked = self._picked_rows.get(int(names[0]))
        if picked is None:
            return None
        is_in_order = np.array_equal(names, names[0] + np.arange(len(names)))
        return picked if is_in_order else None

    def shared_links(self, key: Hashable, make: Callable[[], Links]) -> Links:
        """Returns the links for `key`, which are made only once.

        Equal scatters thus share their edges, so that their results add up entry by entry.
        """
        if key not in self._links:
            self._links[key] = make()
        return self._links[key]

    def _all_links(self) -> list[Links]:
        all_links = []
        for links in self._links.values():
            all_links += links.with_shifts()
        return all_links

    def traced_arrays(self) -> list[jax.Array | None]:
        """Returns the table, and then the rows and the directions of all links.

        These are all that is only known at run time. Whatever is added to them within a checkpoint must be
        among the checkpoint's results, or its tracers would leak.
        """
        arrays = [self._table]
        for links in self._all_links():
            arrays += [links.rows, links.directions]
        return arrays

    def replace_traced_arrays(self, arrays: Sequence[jax.Array | None]) -> None:
        """Puts `arrays` in the place of those that `traced_arrays` returns."""
        self._table = arrays[0]
        for links, rows, directions in zip(self._all_links(), arrays[1::2], arrays[2::2], strict=True):
            assert rows is not None and directions is not None
            links.rows = rows
            links.directions = directions

    def directions(self, index: Index) -> jax.Array:
        """Returns `index` with each alias replaced by its direction, which may be DEAD."""
        if self._table is None or not has_aliases(index):
            return jnp.asarray(index, jnp.int32)
        places_in_table = np.maximum(index - FIRST_ALIAS, 0).astype(np.int32)
        looked_up = look_up(self._table, places_in_table)
        return jnp.where(index >= FIRST_ALIAS, looked_up, index.astype(np.int32))

    def reach(self, indices: Iterable[Index]) -> np.ndarray:
        """Returns all directions that `indices` may name at run time, in rising order."""
        names = np.unique(np.concatenate([index.ravel() for index in indices]))
        is_alias = names >= FIRST_ALIAS
        reaches = [names[(names != DEAD) & ~is_alias]]

        starts = list(self._block_starts.values())
        blocks = np.searchsorted(starts, names[is_alias], "right") - 1
        for block in np.unique(blocks):
            reaches.append(self._block_reaches[block])
        return np.unique(np.concatenate(reaches))

    def resolved(self, jacobian: Jacobian) -> Jacobian:
        """Returns `jacobian` without aliases. A term that had some gets a slot for all that it may reach."""
        terms = map(self._resolved_term, jacobian.terms)
        return Jacobian.of(jacobian.shape, terms).compact()

    def _resolved_term(self, term: Term) -> Term:
        if not has_aliases(term.index):
            return term
        reach = self.reach([term.index])
        # DEAD is -1, so it looks up the spare entry at the end, which stays DEAD.
        slot_of_direction = np.full(reach[-1] + 2, DEAD, np.int32)
        slot_of_direction[reach] = np.arange(len(reach))
        slots = jnp.asarray(slot_of_direction)[self.directions(term.index)]
        data = add_into_slots(term.data, slots, len(reach))
        return Term(data, reach.reshape(-1, *[1] * (data.ndim - 1)))

    def narrowest(self, jacobian: Jacobian, mixed: Sequence[int] = ()) -> Jacobian:
        """Resolves the aliases of `jacobian` if they save nothing.

        That is so if it has as many slots as it may reach directions, or would have that many once all
        elements along the `mixed` axes share their slots.
        """
        indices = [term.index for term in jacobian.terms]
        if not any(map(has_aliases, indices)):
            return jacobian
        width = sum(len(support.union_along(index, mixed)) for index in indices)
        if width < len(self.reach(indices)):
            return jacobian
        return self.resolved(jacobian)


@dataclasses.dataclass(frozen=True, eq=False)
class Aliased(Metric):
    """Extends the metric `base` to indices that hold aliases, by looking their directions up at run time."""

    size: int
    base: Metric
    aliases: Aliases

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.base.entries(a, b)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        if not has_aliases(a) and not has_aliases(b):
            return self.base.block(a, b, dtype)
        left = self.aliases.directions(a)[:, None]
        right = self.aliases.directions(b)[None]
        entries = self.base.entries(jnp.maximum(left, 0), jnp.maximum(right, 0)).astype(dtype)
        is_live = (left != DEAD) & (right != DEAD)
        return masked(entries, is_live)

    def lower(self, term: Term, onto: Index) -> jax.Array:
        if not has_aliases(term.index) and not has_aliases(onto):
            return self.base.lower(term, onto)
        real_dtype = jnp.finfo(term.data.dtype).dtype
        return weigh(self.block(onto, term.index, real_dtype), term.data)

    def couples(self, a: Index, b: Index) -> bool:
        return has_aliases(a) or has_aliases(b) or self.base.couples(a, b)

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        if has_aliases(index):
            return super().slot_weights(index, dtype)
        return self.base.slot_weights(index, dtype)


def base_of(metric: Metric) -> Metric:
    """Returns the metric without the wrapper that `Aliased` puts around it."""
    return metric.base if isinstance(metric, Aliased) else metric
