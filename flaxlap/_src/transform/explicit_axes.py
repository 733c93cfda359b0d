"""Lets a `vmap` over an explicit mesh axis pass through the indexing that the rules emit.

The rules look up positions that are found at run time, such as a sample's neighbours, in tables that all
samples share. JAX infers no sharding for a gather or a scatter whose positions are split over an explicit
axis while its other operands lack that axis. So those operands pass through a primitive that gives them the
axis. Under any other `vmap`, and under none, it does nothing. It also puts a NumPy constant on the mesh,
without which JAX cannot batch a `concatenate` of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var
from jax.interpreters import ad, batching, mlir

from flaxlap._src import programs, versions

_INDEXING = ("gather", "scatter", "scatter-add")


def _on_mesh_of(x: jax.core.ShapedArray, other: jax.core.ShapedArray) -> jax.core.ShapedArray:
    if not x.sharding.mesh.empty:
        return x
    return x.update(sharding=jax.NamedSharding(other.sharding.mesh, jax.P()))


# Its result is the first operand. The second only shows which batch axis that needs.
batched_like_p = versions.Primitive("flaxlap_batched_like")
batched_like_p.def_impl(lambda x, other: x)
batched_like_p.def_abstract_eval(_on_mesh_of)
mlir.register_lowering(batched_like_p, lambda ctx, x, other: [x])
ad.defjvp(batched_like_p, lambda tangent, x, other: batched_like_p.bind(tangent, other), None)
ad.primitive_transposes[batched_like_p] = lambda cotangent, x, other: [cotangent, None]


def _batch(
    axis: versions.BatchAxis, args: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    x, other = args
    dim, other_dim = dims
    x = batched_like_p.bind(x, other)  # An outer `vmap` may need it too.
    if dim is None and other_dim is not None and axis.explicit_mesh_axis is not None:
        return batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    return x, dim


versions.register_batching(batched_like_p, _batch)


def _with_operands_batched_alike(eqn: versions.Equation) -> list[versions.Equation]:
    if eqn.primitive.name in _INDEXING:
        leader = eqn.invars[1]
        followers = [i for i in range(len(eqn.invars)) if i != 1]
    elif eqn.primitive.name == "concatenate":
        leader = min(eqn.invars, key=lambda atom: atom.aval.sharding.mesh.empty)
        followers = [i for i, atom in enumerate(eqn.invars) if atom.aval.sharding.mesh.empty]
    else:
        return [eqn]
    steps = []
    operands = list(eqn.invars)
    for i in followers:
        operands[i] = Var(_on_mesh_of(eqn.invars[i].aval, leader.aval))
        wiring = dict(invars=[eqn.invars[i], leader], outvars=[operands[i]])
        steps.append(eqn.replace(primitive=batched_like_p, params={}, **wiring))
    return [*steps, eqn.replace(invars=operands)]


def is_needed(jaxpr: versions.Jaxpr) -> bool:
    """Tells whether the rules may emit such indexing for the user's function."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes) and programs.holds(jaxpr, *_INDEXING)


def batchable(jaxpr: versions.Jaxpr) -> Callable[..., list[Any]]:
    """Returns the function of `jaxpr`, with the primitive wherever a `vmap` may need it."""
    return versions.as_function(programs.with_equations_expanded(jaxpr, _with_operands_batched_alike))
