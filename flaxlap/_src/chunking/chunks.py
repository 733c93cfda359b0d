"""Cuts a batch into chunks of one size, and joins their results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.eager import Flat


def _divide_up(total: int, part: int) -> int:
    return (total + part - 1) // part


def _even_size(samples: int, most: int) -> int:
    """Returns a chunk size of up to `most`. It is up to half smaller where that spares padding."""
    fewest_steps = _divide_up(samples, most)
    largest = _divide_up(samples, fewest_steps)

    def waste(size: int) -> float:
        padding = -samples % size
        return max(padding, tuning.IDLE_SHARE * samples)

    return min(range(largest, largest // 2, -1), key=waste)


class Chunks:
    """The division of a batch into chunks, each with at most `most` samples of every run.

    A chunk draws on all runs, so no sample leaves its device. Real samples fill up the last chunk: zeros
    could give NaNs, which gradients would keep.

    There are two ways to read the chunks. `split` stacks a copy of them, and `take` slices one in place.
    """

    def __init__(self, samples: int, spread: Spread, most: int) -> None:
        self._samples = samples
        self._spread = spread
        self._run = samples // spread.runs  # This and the sizes below count the samples of one run.
        # Under `jax.export` the sizes are expressions, of which JAX can prove too little to slice by them.
        self._is_symbolic = jax.export.is_symbolic_dim(samples)
        if self._is_symbolic:
            self._size = jax.core.min_dim(most, self._run)
        else:
            self._size = _even_size(self._run, most)
        self.steps = jax.core.max_dim(1, _divide_up(self._run, self._size))
        self._padded = self.steps * self._size

    def by_run(self, x: jax.Array) -> jax.Array:
        """Reshapes an array of the batch to [run, sample, ...]."""
        return x.reshape(self._spread.runs, self._run, *x.shape[1:])

    def split(self, x: jax.Array) -> jax.Array:
        """Returns [step, run, sample, ...]. The last step ends with the first samples of each run."""
        runs = self.by_run(x)
        if self._is_symbolic:
            runs = runs[:, jnp.arange(self._padded) % self._run]
        elif self._padded > self._run:
            padding = runs[:, : self._padded - self._run]
            runs = jnp.concatenate([runs, padding], 1)
        return runs.reshape(self._spread.runs, self.steps, self._size, *x.shape[1:]).swapaxes(0, 1)

    def is_original(self) -> jax.Array:
        """Returns a mask [step, sample of the chunk], which is False where `split` has repeated a sample."""
        positions = jnp.arange(self._padded).reshape(self.steps, self._size)
        return jnp.tile(positions < self._run, (1, self._spread.runs))

    def vmap(self, fn: Flat, chunk: Sequence[jax.Array]) -> list[jax.Array]:
        """Applies `fn` to each sample of one chunk, whose arrays come from `split` or `take`."""
        count = self._spread.runs * self._size
        samples = [self._spread.constrain(x.reshape(count, *x.shape[2:])) for x in chunk]
        return jax.vmap(fn)(*samples)

    def join(self, y: jax.Array) -> jax.Array:
        """Puts a stack of results of `vmap` back into the order of the batch. It undoes `split`."""
        shape = y.shape[2:]
        by_step = y.reshape(self.steps, self._spread.runs, self._size, *shape)
        padded = by_step.swapaxes(0, 1).reshape(self._spread.runs, self._padded, *shape)
        runs = padded[:, jnp.arange(self._run)] if self._is_symbolic else padded[:, : self._run]
        return runs.reshape(self._samples, *shape)

    def _start(self, step: jax.Array) -> jax.Array:
        return jnp.minimum(step * self._size, self._run - self._size)

    def take(self, runs: jax.Array, step: jax.Array) -> jax.Array:
        """Slices one chunk out of an array from `by_run`. The last chunk overlaps the one before it."""
        return jax.lax.dynamic_slice_in_dim(runs, self._start(step), self._size, 1)

    def add(self, runs: jax.Array, chunk: jax.Array, step: jax.Array) -> jax.Array:
        """Adds `chunk` to `runs`, in the place that `take` reads."""
        total = self.take(runs, step) + chunk
        return jax.lax.dynamic_update_slice_in_dim(runs, total, self._start(step), 1)

    def weighted(self, y: jax.Array, step: jax.Array) -> jax.Array:
        """Halves the results of samples that `take` gives twice. A weight of zero would turn inf into NaN."""
        if self._padded == self._run:
            return y
        offsets = jnp.tile(jnp.arange(self._size, dtype=step.dtype), self._spread.runs)
        positions = self._start(step) + offsets
        is_in_last_chunk = positions >= self._run - self._size
        is_in_earlier_chunk = positions < self._padded - self._size
        weights = jnp.where(is_in_last_chunk & is_in_earlier_chunk, 0.5, 1).astype(y.dtype)
        return y * jnp.expand_dims(weights, range(1, y.ndim))


def with_mask(batch: Any, most: int) -> tuple[Any, jax.Array]:
    """Cuts each array of `batch` into [step, sample, ...], with at most `most` samples for each device.

    The second result is a mask [step, sample]. It is False for the repeated samples that fill up a chunk.
    """
    batch = jax.tree.map(jnp.asarray, batch)
    spread = Spread.of(batch)
    samples = len(jax.tree.leaves(batch)[0])
    chunks = Chunks(samples, spread, spread.per_run(most))
    mask = chunks.is_original()
    return jax.tree.map(lambda x: chunks.split(x).reshape(*mask.shape, *x.shape[1:]), batch), mask


def without_remainder(
    batch: Sequence[jax.Array], spread: Spread, most: int
) -> tuple[list[Sequence[jax.Array]], int]:
    """Cuts the batch into parts that chunks fill exactly. Returns them, and the size of those chunks.

    The samples that are left over form a second part, whose smaller chunk is compiled on its own.
    """
    samples = batch[0].shape[0]
    if jax.export.is_symbolic_dim(samples):
        return [batch], 1
    run = samples // spread.runs
    if run <= most:
        return [batch], most
    size = _even_size(run, most)
    filled = run - run % size
    if filled == run:
        return [batch], size

    def cut(x: jax.Array, start: int, stop: int) -> jax.Array:
        part = x.reshape(spread.runs, run, *x.shape[1:])[:, start:stop]
        return part.reshape(spread.runs * (stop - start), *x.shape[1:])

    whole_chunks = [cut(x, 0, filled) for x in batch]
    remainder = [cut(x, filled, run) for x in batch]
    return [whole_chunks, remainder], size


def rejoined(parts: Sequence[jax.Array], spread: Spread) -> jax.Array:
    """Joins the results of the parts that `without_remainder` made into one result of the whole batch."""
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape[1:]
    runs = [y.reshape(spread.runs, len(y) // spread.runs, *shape) for y in parts]
    samples = sum(len(y) for y in parts)
    return jnp.concatenate(runs, 1).reshape(samples, *shape)
