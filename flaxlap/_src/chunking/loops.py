"""The loop over chunks that stacks their results."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from flaxlap._src.chunking.chunks import Chunks, rejoined, without_remainder
from flaxlap._src.chunking.late_derivative import Arrays
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread


def recomputed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a loop's step recompute its intermediates, or a derivative would keep those of every step."""
    return jax.checkpoint(step, prevent_cse=False)


def is_one_chunk(batch: Arrays, spread: Spread, most: int) -> bool:
    """Tells whether no run of the batch has more than `most` samples."""
    samples = batch[0].shape[0]
    return not jax.export.is_symbolic_dim(samples) and samples // spread.runs <= most


def parts_of(program: SampleProgram, batch: Arrays, spread: Spread, most: int) -> tuple[list[Arrays], int]:
    """Returns the parts of the batch that get a loop each, and the most samples of a run in their chunks."""
    if is_one_chunk(batch, spread, most) or program.may_repeat_samples:
        return [batch], most
    return without_remainder(batch, spread, most)


def at_once(program: SampleProgram, prepared: Arrays, batch: Arrays, spread: Spread) -> list[jax.Array]:
    """Returns the results of all samples, from a single `vmap`."""
    of_sample = functools.partial(program.of_sample, prepared)
    return jax.vmap(of_sample)(*(spread.constrain(x) for x in batch))


def _stack_part(
    program: SampleProgram, prepared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    if is_one_chunk(batch, spread, most):
        return at_once(program, prepared, batch, spread)
    chunks = Chunks(batch[0].shape[0], spread, most)
    of_chunk = functools.partial(chunks.vmap, functools.partial(program.of_sample, prepared))
    stacks = jax.lax.map(recomputed(of_chunk), [chunks.split(x) for x in batch])
    return [chunks.join(stack) for stack in stacks]


def stacked(
    program: SampleProgram, shared: Arrays, batch: Arrays, spread: Spread, most: int
) -> list[jax.Array]:
    """Returns the results of all samples. A chunk takes at most `most` samples of each run."""
    prepared = program.prepare(shared)
    parts, most = parts_of(program, batch, spread, most)
    results_by_part = [_stack_part(program, prepared, part, spread, most) for part in parts]
    return [rejoined(pieces, spread) for pieces in zip(*results_by_part)]
