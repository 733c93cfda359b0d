"""Chooses how many samples to take at once. That never depends on a device's load, so all hosts agree."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import errors, tuning
from flaxlap._src.chunking.late_derivative import is_inexact, restricted
from flaxlap._src.chunking.sizes import Estimates
from flaxlap._src.eager import Flat, shared_jit

_Arguments = Sequence[jax.Array | jax.ShapeDtypeStruct]


def _default_device() -> jax.Device:
    device = jax.config.jax_default_device or jax.local_devices()[0]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def _within_cache(sizes: Estimates, for_gradient: bool) -> int:
    """A CPU is fastest while a chunk stays in its cache. Large weights pay off only with larger chunks."""
    if for_gradient:
        for_weights = min(tuning.TRAINING_CHUNK_PER_WEIGHT * sizes.all_shared, tuning.MAX_TRAINING_CHUNK)
        return max(for_weights, tuning.TRAINING_CHUNK) // sizes.for_gradient
    for_weights = min(tuning.CHUNK_STEP_PER_WEIGHT * sizes.largest_shared, tuning.MAX_CHUNK_STEP)
    return max(for_weights, tuning.CHUNK_STEP) // sizes.largest_step


def _within_memory(device: jax.Device, sizes: Estimates, for_gradient: bool) -> int:
    """An accelerator is fastest with the largest chunk that fits."""
    memory = (device.memory_stats() or {}).get("bytes_limit", tuning.UNKNOWN_MEMORY)
    # Like devices may reserve slightly different amounts, so this rounds down to a power of two.
    rounded = 1 << (memory.bit_length() - 1)
    budget = int(tuning.GPU_MEMORY_SHARE * rounded)
    return budget // (sizes.for_gradient if for_gradient else sizes.peak)


def default(sizes: Estimates, for_gradient: bool) -> int:
    """Returns the samples for each device, where the user has not said how many."""
    device = _default_device()
    if device.platform == "cpu":
        return max(1, _within_cache(sizes, for_gradient))
    return max(1, _within_memory(device, sizes, for_gradient))


def _with_derivative(fn: Flat, moving: Sequence[bool], reverse: bool) -> Callable[..., object]:
    """Returns a function that needs as much memory as a derivative of `fn` by the `moving` arguments."""
    positions = [position for position, moves in enumerate(moving) if moves]

    def differentiated(*args: jax.Array) -> object:
        def inexact_results(*xs: jax.Array) -> list[jax.Array]:
            return [y for y in restricted(fn, args, positions)(*xs) if is_inexact(y)]

        primals = [args[position] for position in positions]
        if not reverse:
            return jax.jvp(inexact_results, primals, primals)
        results, pull_back = jax.vjp(inexact_results, *primals)
        return pull_back([jnp.conj(y) for y in results])

    return differentiated


def _temporary_bytes(fn: Flat, args: _Arguments, moving: Sequence[bool]) -> int | None:
    """Compiles `fn` or its derivative, and reads off its memory. Returns None if it cannot stand alone."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    shapes = [jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype) for x in args]
    try:
        jitted = shared_jit(_with_derivative(fn, moving, reverse=True) if any(moving) else fn, shapes)
    except NameError:
        return None  # It names an axis of an enclosing `vmap`.
    except ValueError:
        # A while loop has no reverse mode, so the caller must be using forward mode.
        jitted = shared_jit(_with_derivative(fn, moving, reverse=False), shapes)
    analysis = jitted.lower(*shapes).compile().memory_analysis()
    return None if analysis is None else analysis.temp_size_in_bytes


def fit(run: Flat, args: _Arguments, moving: Sequence[bool], sizes: Estimates, most: int, limit: int) -> int:
    """Returns a chunk of at most `most` samples with which `run(chunk, *args)` needs at most `limit` bytes.

    If any argument is `moving`, it is the derivative by those that has to fit.
    """
    per_sample = sizes.for_gradient if any(moving) else sizes.peak
    chunk = max(1, min(most, limit // per_sample))
    while True:
        needed = _temporary_bytes(functools.partial(run, chunk), args, moving)
        if needed is None:
            needed = tuning.SCHEDULE_MARGIN * per_sample * chunk
        allowed = limit if chunk == 1 else tuning.MEMORY_HEADROOM * limit
        if needed <= allowed:
            return chunk
        if chunk == 1:
            purpose = " to differentiate" if any(moving) else ""
            raise errors.ArgumentValueError(
                f"A single sample needs {needed:,} bytes{purpose}, but `memory_limit` is {limit:,} at "
                f"{errors.source_line()}. Raise the limit, or use `flaxlap.explain` to see which layer holds "
                "the widest Jacobian."
            )
        # Each try compiles, so it shrinks the chunk by a quarter at least.
        in_proportion = int(tuning.MEMORY_HEADROOM * chunk * limit / needed)
        chunk = max(1, min(3 * chunk // 4, in_proportion))
