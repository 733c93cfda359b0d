"""Reads and changes what the type of an array says about the axes of a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core as jex

from flaxlap._src import programs, versions


def vary_over(x: Any, axes: frozenset[Any]) -> Any:
    """Marks `x` as differing along these manual axes of a `shard_map`."""
    missing = tuple(axes - versions.varying_mesh_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def typed_like(aval: jax.core.ShapedArray, like: jax.core.ShapedArray) -> jax.core.ShapedArray:
    """Returns the type `aval`, whole on each device of the mesh of `like`, and varying as that does."""
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return like.update(shape=aval.shape, dtype=aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def is_split(aval: versions.Type) -> bool:
    """Tells whether an array of this type lies in pieces along an explicit mesh axis."""
    spec = aval.sharding.spec if isinstance(aval, jax.core.ShapedArray) else ()
    return any(part is not None for part in spec)


def _unsplit(x: Any) -> Any:
    """Changes a type, a sharding or a tuple of them so that every array is whole on each device."""
    if type(x) is tuple:
        return tuple(_unsplit(item) for item in x)
    if isinstance(x, jax.NamedSharding) and x.mesh.explicit_axes:
        return x.update(spec=jax.P(*[None] * len(x.spec)))
    return x.update(sharding=_unsplit(x.sharding)) if is_split(x) else x


def gathered(x: Any) -> Any:
    """Makes the array `x` whole on each device, if it is split along an explicit mesh axis."""
    if not is_split(jax.typeof(x)):
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.sharding.reshard(x, _unsplit(jax.typeof(x).sharding))
    # A jaxpr inside an equation may hold `x`, and can hold no tracer.
    with jax.core.eval_context():
        return jax.device_put(x, _unsplit(x.sharding))


def _with_gathered_constants(closed: versions.Jaxpr) -> versions.Jaxpr:
    return closed.replace(jaxpr=closed.jaxpr, consts=[gathered(x) for x in closed.consts])


def _whole_parameter(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(_whole_parameter(item) for item in x)
    if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr)) and versions.closed(x).consts:
        return _with_gathered_constants(x)
    return _unsplit(x)


def _with_whole_variables(jaxpr: Any) -> Any:
    @functools.cache
    def whole_variable(var: jex.Var) -> jex.Var:
        return type(var)(_unsplit(var.aval)) if is_split(var.aval) else var

    def whole(atoms: Sequence[versions.Atom]) -> list[versions.Atom]:
        return [atom if isinstance(atom, jex.Literal) else whole_variable(atom) for atom in atoms]

    eqns = []
    for eqn in jaxpr.eqns:
        params = {name: _whole_parameter(x) for name, x in eqn.params.items()}
        eqns.append(eqn.replace(invars=whole(eqn.invars), outvars=whole(eqn.outvars), params=params))
    wiring = {name: whole(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    return versions.with_fields(jaxpr, eqns=eqns, **wiring)


def on_whole_arrays(jaxpr: versions.Jaxpr) -> versions.Jaxpr:
    """Returns the same function, with none of its arrays split along an explicit mesh axis.

    The rules merge and contract axes in ways for which JAX infers no explicit sharding. A `vmap` around the
    function keeps its own axis split. A `shard_map` and a reference insist on their types, so they are left.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes or programs.holds(jaxpr, "shard_map"):
        return jaxpr
    avals = []
    for eqn in programs.equations(jaxpr):
        avals += [var.aval for var in [*eqn.invars, *eqn.outvars]]
    if not any(map(is_split, avals)) or any(map(versions.is_mutable, avals)):
        return jaxpr
    return _with_gathered_constants(programs.with_jaxprs(jaxpr, _with_whole_variables))
