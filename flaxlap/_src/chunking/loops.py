"""The loops over chunks: one stacks the results, and one averages them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from flaxlap._src import errors, versions
from flaxlap._src.chunking.chunks import Chunks, rejoined, without_remainder
from flaxlap._src.chunking.late_derivative import Arrays, restricted, with_late_derivative
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread

# (program, what the samples share, the batch, how it lies, the most samples of a run in a chunk) -> results
Loop = Callable[[SampleProgram, Arrays, Arrays, Spread, int], list[jax.Array]]

# Any scalar result may be the loss. Each costs the tracing of a backward pass, though only the loss's is run.
_MOST_GRADIENTS = 8
# Without this, a derivative of the loop would keep the intermediates of every chunk.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def is_one_chunk(batch: Arrays, spread: Spread, most: int) -> bool:
    samples = batch[0].shape[0]
    return not jax.export.is_symbolic_dim(samples) and samples // spread.runs <= most


def _parts(program: SampleProgram, batch: Arrays, spread: Spread, most: int) -> tuple[list[Arrays], int]:
    """The parts of the batch that get a loop each, and the most samples of a run in a chunk."""
    if is_one_chunk(batch, spread, most) or program.may_repeat_samples:
        return [batch], most
    return without_remainder(batch, spread, most)


def _stack_part(
    program: SampleProgram, prepared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    one = functools.partial(program.of_sample, prepared)
    if is_one_chunk(batch, spread, most):
        return jax.vmap(one)(*map(spread.constrain, batch))
    chunks = Chunks(batch[0].shape[0], spread, most)
    step = _recomputed(functools.partial(chunks.vmap, one))
    return [*map(chunks.join, jax.lax.map(step, [*map(chunks.split, batch)]))]


def stacked(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    prepared = program.prepare(shared)
    parts, most = _parts(program, batch, spread, most)
    results = [_stack_part(program, prepared, part, spread, most) for part in parts]
    return [rejoined(pieces, spread) for pieces in zip(*results)]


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


def _accumulate(step: Callable[[jax.Array], tuple[Any, Any]], chunks: Chunks, like: Any) -> tuple[Any, Any]:
    """Sums the first results of each step, and puts the second in their places in arrays `like` the batch."""
    # The sums must start with the very types that they will have, mesh axes included.
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(jax.ShapeDtypeStruct((), jnp.int32))
    results = jax.tree.structure(shapes)
    zeros = jax.tree.map(ad.zeros_like_aval, results.unflatten(jaxpr.out_avals)[0])
    traced = _recomputed(versions.as_function(jaxpr))

    def add(totals: tuple[Any, Any], i: jax.Array) -> tuple[tuple[Any, Any], None]:
        terms, pieces = results.unflatten(traced(i))
        placed = jax.tree.map(functools.partial(chunks.add, step=i), totals[1], pieces)
        return (jax.tree.map(jnp.add, totals[0], terms), placed), None

    start = zeros, jax.tree.map(jnp.zeros_like, like)
    return jax.lax.scan(add, start, jnp.arange(chunks.steps, dtype=jnp.int32))[0]


def averaged(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    dtypes = [_mean_dtype(y.dtype) for y in program.result_types]
    if is_one_chunk(batch, spread, most):
        return [jnp.mean(y, 0) for y in stacked(program, shared, batch, spread, most)]
    prepared = program.prepare(shared)
    parts, most = _parts(program, batch, spread, most)
    samples = batch[0].shape[0]
    shares = [_share_of_mean(program, prepared, part, spread, most, samples) for part in parts]
    return [functools.reduce(jnp.add, terms).astype(dtype) for terms, dtype in zip(zip(*shares), dtypes)]


def _possible_losses(program: SampleProgram) -> list[int]:
    """The numbers of the results that are real scalars."""
    types = enumerate(program.result_types)
    scalars = [i for i, aval in types if aval.size == 1 and jnp.issubdtype(aval.dtype, jnp.floating)]
    return scalars[:_MOST_GRADIENTS]


def _share_of_mean(
    program: SampleProgram, prepared: Arrays, batch: Arrays, spread: Spread, most: int, samples: int
) -> list[jax.Array]:
    """The sums of the results over `batch`, which is a part of all `samples`, divided by that number."""
    chunks = Chunks(batch[0].shape[0], spread, most)
    dtypes = [_mean_dtype(y.dtype) for y in program.result_types]
    count, types = len(prepared), [jax.typeof(x).dtype for x in prepared]
    scalars = _possible_losses(program)

    def of_step(args: Arrays, step: jax.Array) -> list[jax.Array]:
        """The arguments are what was prepared, and then the batch."""
        return [*args[:count], *(chunks.take(x, step) for x in args[count:])]

    def sums(step: jax.Array, *args: jax.Array) -> list[jax.Array]:
        own = [x if jax.typeof(x).dtype == dtype else x.astype(dtype) for x, dtype in zip(args, types)]
        ys = chunks.vmap(functools.partial(program.of_sample, own), args[count:])
        return [chunks.weighted(_widened(y.astype(dtype)), step).sum(0) for y, dtype in zip(ys, dtypes)]

    def means(*args: jax.Array) -> list[jax.Array]:
        totals, _ = _accumulate(lambda step: (sums(step, *of_step(args, step)), None), chunks, None)
        return [y / samples for y in totals]

    def with_gradients(
        args: Arrays, moving: Sequence[int]
    ) -> tuple[list[jax.Array], dict[int, list[jax.Array]]]:
        summed = sum(i < count for i in moving)  # the other gradients are by the batch

        def with_backward_pass(step: jax.Array) -> tuple[Any, Any]:
            own = of_step(args, step)
            at = [own[i] for i in moving]
            ys, linear = jax.linearize(restricted(functools.partial(sums, step), own, moving), *at)
            gradients = []
            for i in scalars:  # one at a time: a cotangent of zero for the others would let in their NaNs
                pull = jax.linear_transpose(lambda *ts, i=i: linear(*ts)[i], *at)
                gradients.append([*pull(jnp.ones_like(ys[i]) / samples)])
            return (ys, [g[:summed] for g in gradients]), [g[summed:] for g in gradients]

        like = [[args[i] for i in moving[summed:]] for _ in scalars]
        try:
            (totals, by_shared), by_batch = _accumulate(with_backward_pass, chunks, like)
        except (NotImplementedError, ValueError):
            return means(*args), {}  # it has no reverse mode, like a while loop; the caller may not need that
        return [y / samples for y in totals], {i: a + b for i, a, b in zip(scalars, by_shared, by_batch)}

    runs = [chunks.by_run(x) for x in batch]
    if not program.is_pure:
        return means(*prepared, *runs)
    loop = means
    if scalars:
        # The gradient along with the value is computed before the loss's cotangent is known.
        loop = with_late_derivative(means, with_gradients if program.may_scale_gradient else None)
    return loop(*map(_widened, prepared), *runs)
