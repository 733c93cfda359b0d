"""How many samples to take at once. The answer never depends on a device's load, so all hosts agree."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import errors, tuning
from flaxlap._src.chunking.late_derivative import is_inexact, restricted
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.eager import Flat, shared_jit


def default(program: SampleProgram, for_gradient: bool) -> int:
    sizes = program.estimates
    device = jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform == "cpu" and for_gradient:
        made = min(tuning.TRAINING_CHUNK_PER_WEIGHT * sizes.all_shared, tuning.MAX_TRAINING_CHUNK)
        return max(1, max(made, tuning.TRAINING_CHUNK) // program.bytes_for_gradient)
    if device.platform == "cpu":
        step = min(tuning.CHUNK_STEP_PER_WEIGHT * sizes.largest_shared, tuning.MAX_CHUNK_STEP)
        return max(1, max(step, tuning.CHUNK_STEP) // sizes.largest_step)
    memory = (device.memory_stats() or {}).get("bytes_limit", tuning.UNKNOWN_MEMORY)
    # Rounded down to a power of two, since like devices may reserve slightly different amounts.
    budget = int(tuning.GPU_MEMORY_SHARE * (1 << (memory.bit_length() - 1)))
    return max(1, budget // (program.bytes_for_gradient if for_gradient else sizes.peak))


def _with_gradient(fn: Flat, moving: Sequence[bool], reverse: bool) -> Callable[..., object]:
    positions = [i for i, moves in enumerate(moving) if moves]

    def differentiated(*xs: jax.Array) -> object:
        whole, own = restricted(fn, xs, positions), [xs[i] for i in positions]
        of_moving = lambda *own: [*filter(is_inexact, whole(*own))]
        if not reverse:
            return jax.jvp(of_moving, own, own)
        results, pull = jax.vjp(of_moving, *own)
        return pull([*map(jnp.conj, results)])

    return differentiated


def _measure(
    fn: Flat, args: Sequence[jax.Array | jax.ShapeDtypeStruct], moving: Sequence[bool]
) -> int | None:
    """The compiled program's temporary bytes; None where it cannot be compiled alone."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return None
    shapes = [jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype) for x in args]
    try:
        jitted = shared_jit(_with_gradient(fn, moving, True) if any(moving) else fn, shapes)
    except NameError:  # it names an axis of an enclosing vmap
        return None
    except ValueError:  # a while loop has no reverse mode, so the caller is using forward mode
        jitted = shared_jit(_with_gradient(fn, moving, False), shapes)
    analysis = jitted.lower(*shapes).compile().memory_analysis()
    return None if analysis is None else analysis.temp_size_in_bytes


def fit(
    run: Flat,
    args: Sequence[jax.Array | jax.ShapeDtypeStruct],
    moving: Sequence[bool],
    program: SampleProgram,
    most: int,
    limit: int,
) -> int:
    """A chunk of at most `most` with which run(chunk, *args), differentiated by `moving`, fits `limit`."""
    estimate = program.bytes_for_gradient if any(moving) else program.estimates.peak
    chunk = max(1, min(most, limit // estimate))
    while True:
        needed = _measure(functools.partial(run, chunk), args, moving)
        needed = tuning.SCHEDULE_MARGIN * estimate * chunk if needed is None else needed
        if needed <= (limit if chunk == 1 else tuning.MEMORY_HEADROOM * limit):
            return chunk
        if chunk == 1:
            raise errors.ArgumentValueError(
                f"A single sample needs {needed:,} bytes{' to differentiate' * any(moving)}, but "
                f"`memory_limit` is {limit:,} at {errors.source_line()}. Raise the limit, or use "
                "`flaxlap.explain` to see which layer holds the widest Jacobian."
            )
        chunk = max(1, min(3 * chunk // 4, int(tuning.MEMORY_HEADROOM * chunk * limit / needed)))
