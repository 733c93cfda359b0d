"""Cuts a batch into chunks of one size, and joins their results."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src.chunking import chunk_size
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.eager import Flat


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
    size = chunk_size.evened(most, run)
    filled = run - run % size
    if filled == run:
        return [batch], size

    def cut(x: jax.Array, start: int, stop: int) -> jax.Array:
        part = x.reshape(spread.runs, run, *x.shape[1:])[:, start:stop]
        return part.reshape(spread.runs * (stop - start), *x.shape[1:])

    return [[cut(x, 0, filled) for x in batch], [cut(x, filled, run) for x in batch]], size


def rejoined(parts: Sequence[jax.Array], spread: Spread) -> jax.Array:
    """One result of the whole batch, from that of each part that `without_remainder` made."""
    if len(parts) == 1:
        return parts[0]
    sample = parts[0].shape[1:]
    runs = [y.reshape(spread.runs, len(y) // spread.runs, *sample) for y in parts]
    return jnp.concatenate(runs, 1).reshape(sum(map(len, parts)), *sample)


class Chunks:
    """Each chunk takes samples from every device's run, so that no sample leaves its device.

    Real samples fill up the last chunk: zeros could give NaNs, which gradients would keep.
    """

    def __init__(self, samples: int, spread: Spread, most: int) -> None:
        self.samples, self._spread, self._run = samples, spread, samples // spread.runs
        # Under `jax.export` the sizes are expressions, of which JAX can prove too little to slice by them.
        self._symbolic = jax.export.is_symbolic_dim(samples)
        if self._symbolic:
            self._size = jax.core.min_dim(most, self._run)
        else:
            self._size = chunk_size.evened(most, self._run)
        self.steps = jax.core.max_dim(1, (self._run + self._size - 1) // self._size)
        self._padded = self.steps * self._size

    def by_run(self, x: jax.Array) -> jax.Array:
        return x.reshape(self._spread.runs, self._run, *x.shape[1:])

    def split(self, x: jax.Array) -> jax.Array:
        """With a leading axis that counts chunks. The last ends with the first samples of each run."""
        runs, sample, x = self._spread.runs, x.shape[1:], self.by_run(x)
        if self._symbolic:
            x = x[:, jnp.arange(self._padded) % self._run]
        elif self._padded > self._run:
            x = jnp.concatenate([x, x[:, : self._padded - self._run]], 1)
        return x.reshape(runs, self.steps, self._size, *sample).swapaxes(0, 1)

    def vmap(self, fn: Flat, chunk: Sequence[jax.Array]) -> list[jax.Array]:
        """`fn` of each sample in one chunk, from `split` or `take`."""
        count = self._spread.runs * self._size
        return jax.vmap(fn)(*(self._spread.constrain(x.reshape(count, *x.shape[2:])) for x in chunk))

    def join(self, y: jax.Array) -> jax.Array:
        """The batch's results, from a stack of what `vmap` gave."""
        runs, sample = self._spread.runs, y.shape[2:]
        y = (
            y.reshape(self.steps, runs, self._size, *sample)
            .swapaxes(0, 1)
            .reshape(runs, self._padded, *sample)
        )
        y = y[:, jnp.arange(self._run)] if self._symbolic else y[:, : self._run]
        return y.reshape(self.samples, *sample)

    def _start(self, step: jax.Array) -> jax.Array:
        return jnp.minimum(step * self._size, self._run - self._size)

    def take(self, runs: jax.Array, step: jax.Array) -> jax.Array:
        """One chunk of what `by_run` gave, with no copy of the batch. The last overlaps the one before."""
        return jax.lax.dynamic_slice_in_dim(runs, self._start(step), self._size, 1)

    def add(self, runs: jax.Array, chunk: jax.Array, step: jax.Array) -> jax.Array:
        """Adds `chunk` where `take` reads it."""
        return jax.lax.dynamic_update_slice_in_dim(runs, self.take(runs, step) + chunk, self._start(step), 1)

    def weighted(self, y: jax.Array, step: jax.Array) -> jax.Array:
        """Halves the results of samples that `take` gives twice. That is exact, where 0 * inf is NaN."""
        if self._padded == self._run:
            return y
        at = self._start(step) + jnp.tile(jnp.arange(self._size, dtype=step.dtype), self._spread.runs)
        twice = (at >= self._run - self._size) & (at < self._padded - self._size)
        return y * jnp.expand_dims(jnp.where(twice, 0.5, 1).astype(y.dtype), range(1, y.ndim))
