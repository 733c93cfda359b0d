"""Runs any function of matrix products and elementwise code on tiles of samples that stay in cache.

forward       the op that runs the function on each sample of a batch
gradients     reverse mode in the same kernel, for this op and for others
sample_graph  the graphs to run: the work of one sample, its backward pass, and the values saved between them
picks         replaces gathers and segment sums at known positions by slices
compiled      takes a graph through the next four steps, and calls the kernel
parts         from the graph of many points to that of one, if need be
translation   from a graph to rows, which rows.py and strided.py define, with the help of primitives.py
schedule      from rows to stages
assembly      from stages to the bytecode that cpu.inc.h interprets
"""

from collections.abc import Callable
from typing import TypeVar

import jax

from flaxlap._src import programs, versions
from flaxlap._src.kernels.fused import sample_graph
from flaxlap._src.kernels.fused.forward import Fused
from flaxlap._src.kernels.runtime.op import Site, obstacle, types_of

_Tree = TypeVar("_Tree")


def fused(kernels: str, fn: Callable[..., _Tree], *samples: object, points: int = 1) -> _Tree | str:
    """Returns fn(*samples) from one kernel call, or the reason why it cannot be one.

    `fn` maps pytrees of arrays to a pytree of floats. The arguments should be what differs between the
    samples of a `vmap`, and the matrices should be among what `fn` closes over. Anything else is right too,
    but may be left to XLA and to the ops that `fn` calls.

    `fn` may treat several `points` alike. Each result then has them along the axis before its last.
    """
    sample_arrays = jax.tree.leaves(samples)
    reason = obstacle(kernels, types_of(sample_arrays))
    if reason:
        return reason
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*samples)
    if traced.effects:
        return "a side effect"
    jaxpr, constants = versions.hoist_constants(traced)
    jaxpr = programs.prune(jaxpr)
    operands = [*constants, *sample_arrays]
    if not all(isinstance(aval.size, int) for aval in jaxpr.in_avals):
        return "an array of unknown size"
    reason = obstacle(kernels, jaxpr.in_avals)
    if reason:
        return reason
    if programs.holds(jaxpr, "custom_jvp_call") and any(map(versions.varying_mesh_axes, operands)):
        return "a custom rule inside shard_map"

    function = sample_graph.SampleFunction(sample_graph.from_jaxpr(jaxpr, constants))
    shared = (True,) * len(constants) + (False,) * len(sample_arrays)
    op = Fused(function, shared, sample_graph.with_ops_kept(jaxpr), points=points)
    reason = op.settled(shared).op.compiled.refusal
    if reason:
        return reason
    results = Site(op, op.operands, kernels)(*operands)
    tree: _Tree = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return tree
