"""`vmap` over a batch, and the mean of it, a chunk at a time."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.chunking import chunk_size as _chunk_size
from flaxlap._src.chunking import loops
from flaxlap._src.chunking.batch import take_apart, with_batch_shapes
from flaxlap._src.chunking.late_derivative import Arrays, with_late_derivative
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.eager import Flat
from flaxlap._src.kernels.runtime.op import jvp_through


def _check_count(name: str, count: Any) -> None:
    whole = isinstance(count, (int, np.integer)) or (isinstance(count, float) and count.is_integer())
    if count is not None and (not whole or isinstance(count, bool) or count < 1):
        raise errors.ArgumentValueError(
            f"`{name}` is {count!r} at {errors.source_line()}. Give a positive whole number, or None."
        )


def _run(
    loop: loops.Loop, program: SampleProgram, spread: Spread, most: int, *xs: jax.Array
) -> list[jax.Array]:
    """`xs` are what the samples share, and then the batch."""
    count = program.shared_count
    return loop(program, xs[:count], xs[count:], spread, spread.per_run(most))


def _within_limit(loop: loops.Loop, program: SampleProgram, spread: Spread, most: int, limit: int) -> Flat:
    """Differentiation needs more memory for each sample, so it picks a chunk of its own."""
    count = program.shared_count

    def fitted(xs: Arrays, moving: Sequence[bool]) -> Flat:
        local = [jax.ShapeDtypeStruct((len(x) // spread.certain, *x.shape[1:]), x.dtype) for x in xs[count:]]
        on_one_device = functools.partial(_run, loop, program, Spread())
        chunk = _chunk_size.fit(on_one_device, [*xs[:count], *local], moving, program, most, limit)
        return functools.partial(_run, loop, program, spread, chunk)

    @jax.custom_jvp
    def call(*xs: jax.Array) -> list[jax.Array]:
        return fitted(xs, [False] * len(xs))(*xs)

    def derivative(xs: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        moving = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        return jvp_through(fitted(xs, moving), xs, tangents)

    call.defjvp(derivative, symbolic_zeros=True)
    return call


def _with_unchunked_gradient(fn: Flat, loop: loops.Loop, program: SampleProgram, spread: Spread) -> Flat:
    """`fn`, whose derivatives are taken through one `vmap` over the whole batch."""

    def whole(*xs: jax.Array) -> list[jax.Array]:
        count = program.shared_count
        one = functools.partial(program.of_sample, program.prepare(xs[:count]))
        results = jax.vmap(one)(*map(spread.constrain, xs[count:]))
        return results if loop is loops.stacked else [jnp.mean(y, 0) for y in results]

    def derivative(xs: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        warnings.warn(
            f"The gradient at {errors.source_line()} takes the whole batch at once. A value that all samples "
            "share has a custom backward pass that may not be linear, inside a call or a loop that also "
            "reads the sample. Compute that value outside the call to bound the memory.",
            errors.EfficiencyWarning,
            stacklevel=2,
        )
        return jvp_through(whole, xs, tangents)

    call = jax.custom_jvp(lambda *xs: fn(*xs))
    call.defjvp(derivative, symbolic_zeros=True)
    return call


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


def _chunked(
    loop: loops.Loop, fn: Callable[..., Any], in_axes: Any, chunk_size: int | None, memory_limit: int | None
) -> Callable[..., Any]:
    _check_count("chunk_size", chunk_size)
    _check_count("memory_limit", memory_limit)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        batch, of_sample = take_apart(fn, in_axes, args, kwargs)
        program, shared = SampleProgram.trace(of_sample, [*map(versions.sample_type, batch)])
        samples, spread = batch[0].shape[0], Spread.of(batch)
        most = int(chunk_size or _chunk_size.default(program, for_gradient=loop is loops.averaged))
        run: Flat = functools.partial(_run, loop, program, spread, most)
        if memory_limit is not None and samples != 0:
            _check_measurable(shared, samples)
            run = _within_limit(
                loop, program, spread, min(most, samples // spread.certain), int(memory_limit)
            )
        is_cut = memory_limit is not None or not loops.is_one_chunk(batch, spread, spread.per_run(most))
        if is_cut and program.needs_whole_batch_for_gradient():
            run = _with_unchunked_gradient(run, loop, program, spread)
        if versions.is_eager() and program.is_pure and not program.has_effects:
            run = with_late_derivative(run)
        results = program.results.unflatten(run(*shared, *batch))
        return with_batch_shapes(results, samples) if loop is loops.stacked else results

    return functools.update_wrapper(mapped, fn, updated=())


def chunked_vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> Callable[..., Any]:
    """Like `jax.vmap`, but works through the batch in chunks, to stay in cache and within memory.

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
    return _chunked(loops.stacked, fn, in_axes, chunk_size, memory_limit)


def chunked_mean(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> Callable[..., Any]:
    """The mean of `jax.vmap(fn)` over the batch, whose gradient is summed a chunk at a time.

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
    return _chunked(loops.averaged, fn, in_axes, chunk_size, memory_limit)
