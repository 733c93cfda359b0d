"""The loops over chunks: one stacks the results, and one averages them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from flaxlap._src import errors, versions
from flaxlap._src.chunking.chunks import Chunks
from flaxlap._src.chunking.late_derivative import Arrays, restricted, with_late_derivative
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread

# (program, what the samples share, the batch, how it lies, the most samples of a run in a chunk) -> results
Loop = Callable[[SampleProgram, Arrays, Arrays, Spread, int], list[jax.Array]]

# Any scalar result may be the loss. Each costs the tracing of a backward pass, though only the loss's is run.
_MOST_GRADIENTS = 8
# Without this, a derivative of the loop would keep the intermediates of every chunk.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def _is_one_chunk(batch: Arrays, spread: Spread, most: int) -> bool:
    samples = batch[0].shape[0]
    return not jax.export.is_symbolic_dim(samples) and samples // spread.runs <= most


def stacked(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    one = functools.partial(program.of_sample, program.prepare(shared))
    if _is_one_chunk(batch, spread, most):
        return jax.vmap(one)(*map(spread.constrain, batch))
    chunks = Chunks(batch[0].shape[0], spread, most)
    step = _recomputed(functools.partial(chunks.vmap, one))
    return [*map(chunks.join, jax.lax.map(step, [*map(chunks.split, batch)]))]


def _widened(x: jax.Array) -> jax.Array:
    """In 16 bits, a long sum would stop growing."""
    dtype = jax.typeof(x).dtype
    narrow = jax.dtypes.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.asarray(x, jnp.float32) if narrow else x


def _mean_dtype(dtype: jax.typing.DTypeLike) -> jax.typing.DTypeLike:
    if not any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.number, jnp.bool_)):
        raise errors.ArgumentTypeError(
            f"The function given to `chunked_mean` returned an array of {dtype} at {errors.source_line()}, "
            "which has no mean. Leave it out, or use `chunked_vmap`."
        )
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32  # as `jnp.mean` gives


def _sum_and_stack(step: Callable[..., tuple[Any, Any]], *inputs: Any) -> tuple[Any, Any]:
    """Over the leading axis of `inputs`: the sum of the first results of `step`, and the second ones."""
    # The sums must start with the very types that they will have, mesh axes included.
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(*jax.tree.map(versions.sample_type, inputs))
    results = jax.tree.structure(shapes)
    zeros = jax.tree.map(ad.zeros_like_aval, results.unflatten(jaxpr.out_avals)[0])
    traced = _recomputed(versions.as_function(jaxpr))

    def add(sums: Any, own: Any) -> tuple[Any, Any]:
        terms, kept = results.unflatten(traced(*jax.tree.leaves(own)))
        return jax.tree.map(jnp.add, sums, terms), kept

    return jax.lax.scan(add, zeros, inputs)


def averaged(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    dtypes = [_mean_dtype(y.dtype) for y in program.result_types]
    if _is_one_chunk(batch, spread, most):
        return [jnp.mean(y, 0) for y in stacked(program, shared, batch, spread, most)]
    chunks, prepared = Chunks(batch[0].shape[0], spread, most), program.prepare(shared)
    count, types = len(prepared), [jax.typeof(x).dtype for x in prepared]
    scalars = [
        i for i, y in enumerate(program.result_types) if y.size == 1 and jnp.issubdtype(y.dtype, jnp.floating)
    ]

    def sums(weights: jax.Array | None, *args: jax.Array) -> list[jax.Array]:
        """Of one chunk. The arguments are what was prepared, and then the chunk."""
        own = [x if jax.typeof(x).dtype == dtype else x.astype(dtype) for x, dtype in zip(args, types)]
        ys = chunks.vmap(functools.partial(program.of_sample, own), args[count:])
        ys = [_widened(y.astype(dtype)) for y, dtype in zip(ys, dtypes)]
        if weights is not None:
            ys = [y * jnp.expand_dims(weights.astype(y.dtype), range(1, y.ndim)) for y in ys]
        return [y.sum(0) for y in ys]

    def means(*args: jax.Array) -> list[jax.Array]:
        step = lambda weights, chunk: (sums(weights, *args[:count], *chunk), None)
        return [y / chunks.samples for y in _sum_and_stack(step, chunks.weights(), args[count:])[0]]

    def with_gradients(
        args: Arrays, moving: Sequence[int]
    ) -> tuple[list[jax.Array], dict[int, list[jax.Array]]]:
        summed = sum(i < count for i in moving)  # the gradients by the batch are stacked

        def step(weights: jax.Array | None, chunk: Arrays) -> tuple[Any, Any]:
            own = [*args[:count], *chunk]
            at = [own[i] for i in moving]
            ys, linear = jax.linearize(restricted(functools.partial(sums, weights), own, moving), *at)
            # One result at a time: a cotangent of zero for the others would let in their NaNs.
            gradients = [
                jax.linear_transpose(lambda *ts, i=i: linear(*ts)[i], *at)(
                    jnp.ones_like(ys[i]) / chunks.samples
                )
                for i in scalars[:_MOST_GRADIENTS]
            ]
            return (ys, [g[:summed] for g in gradients]), [g[summed:] for g in gradients]

        try:
            (ys, by_shared), by_batch = _sum_and_stack(step, chunks.weights(), args[count:])
        except (
            NotImplementedError,
            ValueError,
        ):  # no reverse mode, as for a while loop; the caller may not need it
            return means(*args), {}
        return [y / chunks.samples for y in ys], {
            i: [*a, *b] for i, a, b in zip(scalars, by_shared, by_batch)
        }

    if program.is_pure:
        loop = with_late_derivative(means, with_gradients) if scalars else means
        results = loop(*map(_widened, prepared), *map(chunks.split, batch))
    else:
        results = means(*prepared, *map(chunks.split, batch))
    return [y.astype(dtype) for y, dtype in zip(results, dtypes)]
