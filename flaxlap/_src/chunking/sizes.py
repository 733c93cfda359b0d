"""Estimates the memory that a program needs, as if the compiler fused nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from flaxlap._src import errors, programs, versions
from flaxlap._src.kernels.runtime.op import kernel_p


class Estimates(NamedTuple):
    """Sizes in bytes. All but the first two are for one sample."""

    largest_shared: int
    all_shared: int
    largest_step: int  # No single step makes more than this.
    peak: int  # No more than this is alive at any time.
    for_gradient: int  # This is all that the steps make, and all that their kernels save.


class _Footprint(NamedTuple):
    """The bytes of one step."""

    made: int
    alive: int
    saved: int = 0  # A kernel keeps these for its backward pass.


def _footprints(eqns: Sequence[versions.Equation], outputs: Sequence[versions.Atom]) -> list[_Footprint]:
    """Returns the footprint of each equation, at any depth."""
    last_reader = {}
    for position, eqn in enumerate(eqns):
        for var in programs.variables(eqn.invars):
            last_reader[var] = position
    last_reader.update(dict.fromkeys(programs.variables(outputs), len(eqns)))

    footprints = []
    alive = 0
    freed_after = [0] * (len(eqns) + 1)
    for position, eqn in enumerate(eqns):
        made = 0
        for var in eqn.outvars:
            size = programs.size_in_bytes(var.aval)
            made += size
            freed_after[last_reader.get(var, position)] += size
        alive += made
        for body in versions.sub_jaxprs(eqn):
            for inner in _footprints(body.jaxpr.eqns, body.jaxpr.outvars):
                footprints.append(_Footprint(inner.made, alive + inner.alive, inner.saved))
        saved = eqn.params["site"].op.saved_bytes if eqn.primitive is kernel_p else 0
        footprints.append(_Footprint(made, alive, saved))
        alive -= freed_after[position]
    return footprints


def estimate(
    shared: Sequence[versions.Type], eqns: Sequence[versions.Equation], outputs: Sequence[versions.Atom]
) -> Estimates:
    """Sizes up the equations of one sample, and the arrays of these types that all samples share."""
    steps = [_Footprint(made=1, alive=1), *_footprints(eqns, outputs)]  # Callers divide by the estimates.
    shared_sizes = [programs.size_in_bytes(aval) for aval in shared]
    alive_sizes = [step.alive for step in steps]
    if any(jax.export.is_symbolic_dim(size) for size in shared_sizes + alive_sizes):
        raise errors.UnsupportedError(
            f"One sample has a symbolic size at {errors.source_line()}, so its memory is unknown. Give "
            "`chunk_size`, and no `memory_limit`."
        )
    return Estimates(
        largest_shared=max(shared_sizes, default=0),
        all_shared=sum(shared_sizes),
        largest_step=max(step.made for step in steps),
        peak=max(alive_sizes),
        for_gradient=sum(step.made + step.saved for step in steps),
    )
