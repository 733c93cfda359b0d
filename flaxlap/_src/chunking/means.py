"""The loop over chunks that averages their results. It can sum their gradient in the same pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from flaxlap._src import errors, versions
from flaxlap._src.chunking import loops
from flaxlap._src.chunking.chunks import Chunks
from flaxlap._src.chunking.late_derivative import Arrays, Gradients, restricted, with_late_derivative
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread

# Any scalar result may be the loss. Each costs the tracing of a backward pass, though only the loss's is run.
_MOST_GRADIENTS = 8


def _widened(x: jax.Array) -> jax.Array:
    """Converts floats of 16 bits or fewer, in which a long sum would stop growing."""
    dtype = jax.typeof(x).dtype
    is_narrow = jax.dtypes.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.asarray(x, jnp.float32) if is_narrow else x


def _mean_dtype(dtype: jax.typing.DTypeLike) -> jax.typing.DTypeLike:
    """Returns the dtype that `jnp.mean` would give."""
    if not any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.number, jnp.bool_)):
        raise errors.ArgumentTypeError(
            f"The function given to `chunked_mean` returned an array of {dtype} at {errors.source_line()}, "
            "which has no mean. Leave it out, or use `chunked_vmap`."
        )
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32


def _possible_losses(program: SampleProgram) -> list[int]:
    """Returns the numbers of the results that are real scalars."""
    scalars = []
    for number, aval in enumerate(program.result_types):
        if aval.size == 1 and jnp.issubdtype(aval.dtype, jnp.floating):
            scalars.append(number)
    return scalars[:_MOST_GRADIENTS]


def _accumulate(
    of_step: Callable[[jax.Array], tuple[Any, Any]], chunks: Chunks, like: Any = None
) -> tuple[Any, Any]:
    """Runs all steps, each of which gives terms and pieces.

    Returns the sums of the terms, and arrays `like` those of the batch with each piece at its chunk's place.
    """
    # The sums must start with the very types that they will have, mesh axes included.
    jaxpr, shapes = jax.make_jaxpr(of_step, return_shape=True)(jax.ShapeDtypeStruct((), jnp.int32))
    result_tree = jax.tree.structure(shapes)
    term_types, _ = result_tree.unflatten(jaxpr.out_avals)
    traced_step = loops.recomputed(versions.as_function(jaxpr))

    def add_step(carry: tuple[Any, Any], step: jax.Array) -> tuple[tuple[Any, Any], None]:
        sums, placed = carry
        terms, pieces = result_tree.unflatten(traced_step(step))
        placed = jax.tree.map(functools.partial(chunks.add, step=step), placed, pieces)
        return (jax.tree.map(jnp.add, sums, terms), placed), None

    start = jax.tree.map(ad.zeros_like_aval, term_types), jax.tree.map(jnp.zeros_like, like)
    end, _ = jax.lax.scan(add_step, start, jnp.arange(chunks.steps, dtype=jnp.int32))
    return end


class _ShareOfMean:
    """The sums of the results over one part of the batch, divided by the number of all `samples`.

    The `args` of its methods are the prepared arrays, perhaps widened, and then the part's arrays by run.
    """

    def __init__(self, program: SampleProgram, prepared: Arrays, chunks: Chunks, samples: int) -> None:
        self._program = program
        self._chunks = chunks
        self._samples = samples
        self._prepared_count = len(prepared)
        self._prepared_dtypes = [jax.typeof(x).dtype for x in prepared]

    def _arguments_of_step(self, args: Arrays, step: jax.Array) -> list[jax.Array]:
        prepared = args[: self._prepared_count]
        runs = args[self._prepared_count :]
        return [*prepared, *(self._chunks.take(x, step) for x in runs)]

    def _sums_of_step(self, step: jax.Array, *step_args: jax.Array) -> list[jax.Array]:
        prepared = []
        for x, dtype in zip(step_args, self._prepared_dtypes):
            prepared.append(x if jax.typeof(x).dtype == dtype else x.astype(dtype))
        of_sample = functools.partial(self._program.of_sample, prepared)
        sums = []
        for y in self._chunks.vmap(of_sample, step_args[self._prepared_count :]):
            terms = _widened(y.astype(_mean_dtype(y.dtype)))
            sums.append(self._chunks.weighted(terms, step).sum(0))
        return sums

    def values(self, *args: jax.Array) -> list[jax.Array]:
        def of_step(step: jax.Array) -> tuple[list[jax.Array], None]:
            return self._sums_of_step(step, *self._arguments_of_step(args, step)), None

        sums, _ = _accumulate(of_step, self._chunks)
        return [y / self._samples for y in sums]

    def with_gradients(self, args: Arrays, moving: Sequence[int]) -> tuple[list[jax.Array], Gradients]:
        """Returns the means, and the gradient of each possible loss by the arguments at `moving`."""
        losses = _possible_losses(self._program)
        # The gradients by prepared arrays are summed over the steps. Those by the batch are put together.
        summed_count = sum(position < self._prepared_count for position in moving)

        def of_step(step: jax.Array) -> tuple[Any, Any]:
            step_args = self._arguments_of_step(args, step)
            primals = [step_args[position] for position in moving]
            of_moving = restricted(functools.partial(self._sums_of_step, step), step_args, moving)
            sums, linear = jax.linearize(of_moving, *primals)
            by_prepared = []
            by_batch = []
            # Each loss is transposed alone, since a cotangent of zero for the others would let in their NaNs.
            for loss in losses:
                pull_back = jax.linear_transpose(lambda *ts, loss=loss: linear(*ts)[loss], *primals)
                gradient = list(pull_back(jnp.ones_like(sums[loss]) / self._samples))
                by_prepared.append(gradient[:summed_count])
                by_batch.append(gradient[summed_count:])
            return (sums, by_prepared), by_batch

        moving_runs = [args[position] for position in moving[summed_count:]]
        try:
            (sums, by_prepared), by_batch = _accumulate(of_step, self._chunks, [moving_runs] * len(losses))
        except (NotImplementedError, ValueError):
            # The program has no reverse mode, as a while loop has none. The caller may not need that.
            return self.values(*args), {}
        gradients = {loss: first + rest for loss, first, rest in zip(losses, by_prepared, by_batch)}
        return [y / self._samples for y in sums], gradients


def _share_of_mean(
    program: SampleProgram, prepared: Arrays, part: Arrays, spread: Spread, most: int, samples: int
) -> list[jax.Array]:
    chunks = Chunks(part[0].shape[0], spread, most)
    share = _ShareOfMean(program, prepared, chunks, samples)
    runs = [chunks.by_run(x) for x in part]
    if not program.is_pure:
        return share.values(*prepared, *runs)
    # The gradient by a widened array is summed in the wider dtype.
    args = [*(_widened(x) for x in prepared), *runs]
    if not _possible_losses(program):
        return share.values(*args)
    # The gradient that comes along with the value is computed before the loss's cotangent is known.
    with_gradients = share.with_gradients if program.may_scale_gradient else None
    return with_late_derivative(share.values, with_gradients)(*args)


def averaged(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    """Returns the means of the results. A chunk takes at most `most` samples of each run."""
    dtypes = [_mean_dtype(aval.dtype) for aval in program.result_types]
    prepared = program.prepare(shared)
    if loops.is_one_chunk(batch, spread, most):
        return [jnp.mean(y, 0) for y in loops.at_once(program, prepared, batch, spread)]
    parts, most = loops.parts_of(program, batch, spread, most)
    samples = batch[0].shape[0]
    shares_by_part = [_share_of_mean(program, prepared, part, spread, most, samples) for part in parts]
    means = []
    for shares, dtype in zip(zip(*shares_by_part), dtypes):
        means.append(functools.reduce(jnp.add, shares).astype(dtype))
    return means
