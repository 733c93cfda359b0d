"""Any jaxpr of matrix products and elementwise code, run on tiles of samples that stay in cache.

jaxprs       what to run: the work of one sample, its backward pass, and the values saved between them
translation  jaxpr -> rows, with primitives
schedule     rows -> stages
assembly     stages -> the program that cpu.inc.h interprets
"""

from collections.abc import Callable
from typing import TypeVar

import jax

from flaxlap._src import programs, versions
from flaxlap._src.kernels.fused import jaxprs, picks
from flaxlap._src.kernels.fused.forward import Fused
from flaxlap._src.kernels.runtime.op import Site, is_split_over_devices

Results = TypeVar("Results")


def fused(kernels: str, fn: Callable[..., Results], *samples: object) -> Results | str:
    """fn(*samples) as one kernel call, or the reason why it cannot be one.

    `fn` maps pytrees of arrays to a pytree of floats. The arguments should be what differs between the
    samples of a `vmap`, and the matrices should be among what `fn` closes over. Anything else is right too,
    but may be left to XLA and to the ops that `fn` calls.
    """
    if kernels == "xla":
        return 'kernels="xla"'
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*samples)
    if traced.effects:
        return "a side effect"
    jaxpr, constants = versions.hoist_constants(traced)
    jaxpr, operands = programs.prune(jaxpr), [*constants, *jax.tree.leaves(samples)]
    if not all(isinstance(var.aval.size, int) for var in jaxpr.jaxpr.invars):
        return "an array of unknown size"
    if any(map(is_split_over_devices, operands)):
        return "an array that is split over an explicit mesh axis"
    if programs.holds(jaxpr, *jaxprs.RULES) and any(map(versions.varying_mesh_axes, operands)):
        return "a custom rule inside shard_map"
    flat, held = versions.hoist_constants(jaxprs.flattened(jaxpr, jaxprs.CALLS + jaxprs.KERNELS))
    common = [*held, *constants]
    known = {var: x for var, x in zip(flat.jaxpr.invars, common) if not isinstance(x, jax.core.Tracer)}
    flat = picks.spelled_out(flat, known, flat.jaxpr.invars[len(common) :])
    shared = tuple(i < len(common) for i in range(len(flat.in_avals)))
    op = Fused(flat, shared, lambda *args: jaxprs.evaluate(jaxpr, *args[len(held) :]))
    if refusal := op.settled(shared)[1].compiled.refusal:
        return refusal
    results = Site(op, op.operands, kernels)(*held, *operands)
    tree: Results = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return tree
