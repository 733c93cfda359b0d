"""How many samples to take at once. The answer never depends on a device's load, so all hosts agree."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.chunking.late_derivative import is_inexact, restricted
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.eager import Flat, shared_jit

# A step's result should stay in cache, yet be large enough for XLA to share among threads. Weights are read
# again for each chunk, so it should also be several times their size.
_CPU_STEP, _CPU_STEP_PER_WEIGHT, _CPU_LARGEST_STEP = 2 << 20, 4, 6 << 20
# A backward pass reads all that its forward pass made, which should stay in cache; but each chunk also adds
# to every weight's gradient. Of three chunk sizes each, on 2 cores, the training steps of three PINNs were
# fastest at the smallest, which made 3 to 7 MiB. One with weights of 256 KiB was level from 12 to 50 MiB.
_CPU_TRAINING, _CPU_TRAINING_PER_WEIGHT, _CPU_LARGEST_TRAINING = 6 << 20, 64, 64 << 20
# Padding up to this share of a batch costs less than smaller chunks would.
_IDLE_SHARE = 0.04
_GPU_MEMORY_SHARE = 1 / 4
_UNKNOWN_MEMORY = 8 << 30
# Leaves room for the caller's own use of the results.
_HEADROOM = 0.9
# The compiler may order the steps worse than the program does.
_SCHEDULE_MARGIN = 2


def default(program: SampleProgram, for_gradient: bool) -> int:
    sizes = program.estimates
    device = jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform == "cpu" and for_gradient:
        made = min(_CPU_TRAINING_PER_WEIGHT * sizes.largest_shared, _CPU_LARGEST_TRAINING)
        return max(1, max(made, _CPU_TRAINING) // sizes.total)
    if device.platform == "cpu":
        step = min(_CPU_STEP_PER_WEIGHT * sizes.largest_shared, _CPU_LARGEST_STEP)
        return max(1, max(step, _CPU_STEP) // sizes.largest_step)
    memory = (device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)
    # Rounded down to a power of two, since like devices may reserve slightly different amounts.
    budget = int(_GPU_MEMORY_SHARE * (1 << (memory.bit_length() - 1)))
    return max(1, budget // (sizes.total if for_gradient else sizes.peak))


def evened(most: int, samples: int) -> int:
    """A chunk of up to `most`. It is up to half smaller where that spares padding the last chunk."""
    largest = -(-samples // -(-samples // most))
    chunks = range(largest, largest // 2, -1)
    return min(chunks, key=lambda chunk: max(-samples % chunk, _IDLE_SHARE * samples))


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
    estimate = program.estimates.total if any(moving) else program.estimates.peak
    chunk = max(1, min(most, limit // estimate))
    while True:
        needed = _measure(functools.partial(run, chunk), args, moving)
        needed = _SCHEDULE_MARGIN * estimate * chunk if needed is None else needed
        if needed <= (limit if chunk == 1 else _HEADROOM * limit):
            return chunk
        if chunk == 1:
            raise errors.ArgumentValueError(
                f"A single sample needs {needed:,} bytes{' to differentiate' * any(moving)}, but "
                f"`memory_limit` is {limit:,} at {errors.source_line()}. Raise the limit, or use "
                "`flaxlap.explain` to see which layer holds the widest Jacobian."
            )
        chunk = max(1, min(3 * chunk // 4, int(_HEADROOM * chunk * limit / needed)))
