"""Cuts a batch into chunks of one size, and joins their results."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src.chunking import chunk_size
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.eager import Flat


class Chunks:
    """Each chunk takes samples from every device's run, so that no sample leaves its device.

    The first samples of a run fill up its last chunk: zeros could give NaNs, which gradients would keep.
    """

    def __init__(self, samples: int, spread: Spread, most: int) -> None:
        self.samples, self._spread, self._run = samples, spread, samples // spread.runs
        # Under `jax.export` the sizes are expressions, of which JAX can prove too little to slice by them.
        self._symbolic = jax.export.is_symbolic_dim(samples)
        if self._symbolic:
            self._size = jax.core.min_dim(most, self._run)
        else:
            self._size = chunk_size.evened(most, self._run)
        self._steps = jax.core.max_dim(1, (self._run + self._size - 1) // self._size)
        self._padded = self._steps * self._size

    def split(self, x: jax.Array) -> jax.Array:
        """With a leading axis that counts the chunks."""
        runs, sample = self._spread.runs, x.shape[1:]
        x = x.reshape(runs, self._run, *sample)
        if self._symbolic:
            x = x[:, jnp.arange(self._padded) % self._run]
        elif self._padded > self._run:
            x = jnp.concatenate([x, x[:, : self._padded - self._run]], 1)
        return x.reshape(runs, self._steps, self._size, *sample).swapaxes(0, 1)

    def vmap(self, fn: Flat, chunk: Sequence[jax.Array]) -> list[jax.Array]:
        """`fn` of each sample in one chunk of what `split` gave."""
        count = self._spread.runs * self._size
        return jax.vmap(fn)(*(self._spread.constrain(x.reshape(count, *x.shape[2:])) for x in chunk))

    def join(self, y: jax.Array) -> jax.Array:
        """The batch's results, from a stack of what `vmap` gave."""
        runs, sample = self._spread.runs, y.shape[2:]
        y = (
            y.reshape(self._steps, runs, self._size, *sample)
            .swapaxes(0, 1)
            .reshape(runs, self._padded, *sample)
        )
        y = y[:, jnp.arange(self._run)] if self._symbolic else y[:, : self._run]
        return y.reshape(self.samples, *sample)

    def weights(self) -> jax.Array | None:
        """For a sum over what `vmap` gives, in each chunk; None if all are 1.

        A sample that stands twice counts half each time. That is exact, where 0 * inf would be NaN.
        """
        if self._padded == self._run:
            return None
        twice = jnp.arange(self._padded) % self._run < self._padded - self._run
        weights = jnp.where(twice, jnp.float32(0.5), jnp.float32(1)).reshape(self._steps, self._size)
        return jnp.tile(weights, (1, self._spread.runs))
