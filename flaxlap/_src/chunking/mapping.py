"""`vmap` over a batch, and the mean of it, a chunk at a time."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.chunking import chunk_size as _chunk_size
from flaxlap._src.chunking import loops, means
from flaxlap._src.chunking.batch import take_apart, with_batch_shapes
from flaxlap._src.chunking.late_derivative import Arrays, with_late_derivative
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.eager import Flat
from flaxlap._src.kernels.runtime.op import jvp_through


def _check_count(name: str, count: Any) -> None:
    if count is None:
        return
    is_whole = isinstance(count, (int, np.integer)) or (isinstance(count, float) and count.is_integer())
    if not is_whole or isinstance(count, bool) or count < 1:
        raise errors.ArgumentValueError(
            f"`{name}` is {count!r} at {errors.source_line()}. Give a positive whole number, or None."
        )


def _check_measurable(shared: Arrays, samples: int) -> None:
    if any(versions.is_mutable(jax.typeof(x)) for x in shared):
        raise errors.UnsupportedError(
            "`memory_limit` cannot measure a function that reads or writes references, at "
            f"{errors.source_line()}. Give `chunk_size`, or use a model with plain variables."
        )
    if jax.export.is_symbolic_dim(samples):
        raise errors.UnsupportedError(
            f"`memory_limit` cannot measure a program whose batch has the symbolic size {samples}, at "
            f"{errors.source_line()}. Give `chunk_size` in its place."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _BatchProgram:
    """The program of a whole batch. The `args` of its methods are what samples share, and then the batch."""

    sample_program: SampleProgram
    spread: Spread
    is_mean: bool

    def _shared_and_batch(self, args: Arrays) -> tuple[Arrays, Arrays]:
        count = self.sample_program.shared_count
        return args[:count], args[count:]

    def in_chunks(self, most: int, *args: jax.Array) -> list[jax.Array]:
        """Runs with at most `most` samples at once on each device."""
        shared, batch = self._shared_and_batch(args)
        loop = means.averaged if self.is_mean else loops.stacked
        return loop(self.sample_program, shared, batch, self.spread, self.spread.per_run(most))

    def at_once(self, *args: jax.Array) -> list[jax.Array]:
        shared, batch = self._shared_and_batch(args)
        prepared = self.sample_program.prepare(shared)
        results = loops.at_once(self.sample_program, prepared, batch, self.spread)
        return [jnp.mean(y, 0) for y in results] if self.is_mean else results

    def fitted(self, most: int, limit: int, args: Arrays, moving: Sequence[bool]) -> Flat:
        """Returns `in_chunks` with a chunk that fits `limit`, also to differentiate by the `moving` args."""
        shared, batch = self._shared_and_batch(args)
        # The limit is for one device, so the measurement runs on one device's share of the batch.
        local_args: list[Any] = list(shared)
        for x in batch:
            local_args.append(jax.ShapeDtypeStruct((len(x) // self.spread.certain, *x.shape[1:]), x.dtype))
        on_one_device = dataclasses.replace(self, spread=Spread())
        sizes = self.sample_program.estimates
        chunk = _chunk_size.fit(on_one_device.in_chunks, local_args, moving, sizes, most, limit)
        return functools.partial(self.in_chunks, chunk)


def _within_limit(program: _BatchProgram, most: int, limit: int) -> Flat:
    """Runs the program within `limit` bytes. A derivative needs more for each sample, so it fits its own."""

    @jax.custom_jvp
    def call(*args: jax.Array) -> list[jax.Array]:
        return program.fitted(most, limit, args, [False] * len(args))(*args)

    def derivative(args: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        moving = [not isinstance(tangent, jax.custom_derivatives.SymbolicZero) for tangent in tangents]
        return jvp_through(program.fitted(most, limit, args, moving), args, tangents)

    call.defjvp(derivative, symbolic_zeros=True)
    return call


def _with_unchunked_gradient(run: Flat, program: _BatchProgram) -> Flat:
    """Returns `run`, with derivatives that are taken through one `vmap` over the whole batch."""

    @jax.custom_jvp
    def call(*args: jax.Array) -> list[jax.Array]:
        return run(*args)

    def derivative(args: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        warnings.warn(
            f"The gradient at {errors.source_line()} takes the whole batch at once. A value that all samples "
            "share has a custom backward pass that may not be linear, inside a call or a loop that also "
            "reads the sample. Compute that value outside the call to bound the memory.",
            errors.EfficiencyWarning,
            stacklevel=2,
        )
        return jvp_through(program.at_once, args, tangents)

    call.defjvp(derivative, symbolic_zeros=True)
    return call


def _chunked(
    fn: Callable[..., Any], in_axes: Any, chunk_size: int | None, memory_limit: int | None, is_mean: bool
) -> Callable[..., Any]:
    _check_count("chunk_size", chunk_size)
    _check_count("memory_limit", memory_limit)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        batch, of_sample = take_apart(fn, in_axes, args, kwargs)
        sample_program, shared = SampleProgram.trace(of_sample, [versions.sample_type(x) for x in batch])
        samples = batch[0].shape[0]
        spread = Spread.of(batch)
        program = _BatchProgram(sample_program, spread, is_mean)
        most = int(chunk_size or _chunk_size.default(sample_program.estimates, for_gradient=is_mean))

        run: Flat = functools.partial(program.in_chunks, most)
        if memory_limit is not None and samples != 0:
            _check_measurable(shared, samples)
            run = _within_limit(program, min(most, samples // spread.certain), int(memory_limit))
        may_be_cut = memory_limit is not None or not loops.is_one_chunk(batch, spread, spread.per_run(most))
        if may_be_cut and sample_program.needs_whole_batch_for_gradient():
            run = _with_unchunked_gradient(run, program)
        if versions.is_eager() and sample_program.is_pure and not sample_program.has_effects:
            run = with_late_derivative(run)  # This compiles the call and its derivative once.

        results = sample_program.result_tree.unflatten(run(*shared, *batch))
        return results if is_mean else with_batch_shapes(results, samples)

    return functools.update_wrapper(mapped, fn, updated=())


def chunked_vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> Callable[..., Any]:
    """Maps `fn` as `jax.vmap` does, but in chunks of the batch, to stay in cache and within memory.

    A batch that is sharded over a mesh stays sharded. Under `grad`, each chunk is computed again in the
    backward pass, so the limits hold there too.

    Args:
        fn: A function of one sample.
        in_axes: As for `jax.vmap`. Results have the batch on axis 0.
        chunk_size: The most samples that one device takes at once. By default, as many as suit the
            cache of a CPU or the memory of a GPU.
        memory_limit: The most bytes of temporary memory on one device. Finding the chunk compiles the
            program at least once more.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> jet_of = flaxlap.forward_laplacian(lambda x: x @ x)
        >>> print(flaxlap.chunked_vmap(jet_of, chunk_size=2)(jnp.ones((5, 3))).laplacian)
        [6. 6. 6. 6. 6.]
    """
    return _chunked(fn, in_axes, chunk_size, memory_limit, is_mean=False)


def chunked_mean(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> Callable[..., Any]:
    """Makes a function for the mean of `jax.vmap(fn)`, whose gradient is summed a chunk at a time.

    For a scalar loss, each chunk's backward pass follows its forward pass at once, so nothing is kept and
    nothing is computed again. A batch that is sharded over a mesh stays sharded.

    Args:
        fn: A function of one sample. Each array of the pytree that it returns is averaged.
        in_axes: As for `jax.vmap`.
        chunk_size: The most samples that one device takes at once. By default, as many as suit the
            cache of a CPU or the memory of a GPU.
        memory_limit: The most bytes of temporary memory on one device. Finding the chunk compiles the
            program at least once more.

    Example:
        >>> import flaxlap, jax, jax.numpy as jnp
        >>> def residual(a, x):
        ...     return flaxlap.forward_laplacian(lambda x: a * x @ x)(x).laplacian ** 2
        >>> loss = flaxlap.chunked_mean(residual, in_axes=(None, 0), chunk_size=2)
        >>> print(*jax.value_and_grad(loss)(1.0, jnp.ones((4, 3))))
        36.0 72.0
    """
    return _chunked(fn, in_axes, chunk_size, memory_limit, is_mean=True)
