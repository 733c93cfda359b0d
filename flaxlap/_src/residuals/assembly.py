"""Computes an array whose elements are sums of products of the elements of other arrays."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import meshes, tuning, versions
from flaxlap._src.ir.graph import Value
from flaxlap._src.residuals import moves, sums
from flaxlap._src.residuals.elements import Symbols, Traced
from flaxlap._src.residuals.moves import BatchAxes
from flaxlap._src.residuals.sums import Sums


def _even_runs(places: np.ndarray) -> list[np.ndarray]:
    """Splits positions into runs that repeat or rise in even steps. It stops early if there are many."""
    found: list[np.ndarray] = []
    while len(places) and len(found) <= tuning.MAX_SLICED_RUNS:
        steps = np.diff(places)
        if len(steps) and steps[0] >= 0:
            changes = np.flatnonzero(steps != steps[0])
            length = changes[0] + 1 if len(changes) else len(places)
        else:
            length = 1
        found.append(places[:length])
        places = places[length:]
    return found


def _take(vector: jax.Array, places: np.ndarray) -> jax.Array:
    """Returns vector[places]. A few slices fuse with their readers, where a gather's gradient would not."""
    runs = _even_runs(places)
    if len(runs) > tuning.MAX_SLICED_RUNS:
        return vector.at[places].get(mode="promise_in_bounds")
    pieces = []
    for run in runs:
        step = max(1, run[1] - run[0]) if len(run) > 1 else 1
        piece = jax.lax.slice_in_dim(vector, int(run[0]), int(run[-1]) + 1, int(step))
        pieces.append(jnp.broadcast_to(piece, run.shape))
    return jnp.concatenate(pieces)


def _summed_by_element(products: jax.Array, terms: Sums) -> jax.Array:
    """Adds each product to its term's element. An element with few terms is filled up with zeros."""
    width = int(terms.counts.max())
    is_term = np.arange(width) < terms.counts[:, None]
    if not is_term.all():
        places = np.full(is_term.shape, len(terms))
        places[is_term] = np.arange(len(terms))
        products = _take(jnp.concatenate([products, jnp.zeros_like(products, shape=1)]), places.ravel())
    return products if width == 1 else products.reshape(is_term.shape).sum(axis=1)


@dataclasses.dataclass(frozen=True)
class Assembly:
    """The code for one array. Its terms hold no derivatives, only numbers and factors."""

    result: Value
    axes: BatchAxes
    terms: Sums
    symbols: Symbols

    @functools.cached_property
    def _arrays(self) -> dict[int, Traced]:
        numbers, _ = self.symbols.locate(self.terms.factors)
        return {int(number): self.symbols.arrays[number] for number in np.unique(numbers[numbers >= 0])}

    @property
    def operands(self) -> list[Value]:
        return [array.value for array in self._arrays.values()]

    def _products(self, terms: Sums, vectors: dict[int, jax.Array]) -> jax.Array:
        """Multiplies out terms whose factors come from the same arrays, in the order that the user wrote."""
        dtype = self.result.dtype
        numbers = terms.number if jnp.issubdtype(dtype, jnp.complexfloating) else terms.number.real
        arrays, places = self.symbols.locate(terms.factors)
        product = None
        for array, own_places in zip(arrays[0], places.T):
            if array < 0:
                break
            factor = _take(vectors[array], own_places).astype(dtype)
            if self._arrays[array].is_divisor:
                product = (1 if product is None else product) / factor
            else:
                product = factor if product is None else product * factor
        if product is None:
            return jnp.asarray(numbers.astype(dtype))
        return product if (numbers == 1).all() else product * numbers.astype(dtype)

    def _of_sample(self, *samples: jax.Array) -> jax.Array:
        vectors = {number: jnp.ravel(sample) for number, sample in zip(self._arrays, samples)}
        arrays, _ = self.symbols.locate(self.terms.factors)
        order, starts = sums.runs(np.column_stack([np.zeros(len(arrays), int), arrays]))
        totals = []
        for start, stop in itertools.pairwise([*starts, len(order)]):
            terms = self.terms.only(order[start:stop])
            totals.append(_summed_by_element(self._products(terms, vectors), terms))
        total = functools.reduce(jnp.add, totals) if totals else jnp.zeros(self.terms.size, self.result.dtype)
        shape = [size for axis, size in enumerate(self.result.shape) if axis not in self.axes]
        return total.reshape(shape)

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        arrays = self._arrays.values()
        fn = self._of_sample
        for level, axis in reversed(list(enumerate(self.axes))):
            if axis is not None:
                in_axes = tuple(None if array.axes[level] is None else 0 for array in arrays)
                fn = jax.vmap(fn, in_axes, axis_size=self.result.shape[axis])
        batch_first = [moves.with_batch_first(x, array.axes) for x, array in zip(operands, arrays)]
        total = fn(*batch_first)
        result_axes = [axis for axis in self.axes if axis is not None]
        total = jnp.moveaxis(total, range(len(result_axes)), result_axes)
        return [meshes.vary_over(total, versions.varying_mesh_axes(self.result.aval))]
