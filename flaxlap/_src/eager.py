"""Runs eager calls as compiled programs, and compiles each only once.

`jax.jit` would key its cache by the function, and so miss a change to a model that the function closes over.
Here each call is traced again, and the key is the program itself.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex

from flaxlap._src import keys, versions

# A flat function takes arrays, and returns a list of arrays.
Flat = Callable[..., list[jax.Array]]

_KEPT_PROGRAMS = 64
# Apart from their jaxpr, these hold only derivative rules, which are new objects in every trace.
_RULE_HOLDERS = ("custom_jvp_call", "custom_vjp_call", "flaxlap_marker")


def _key(value: Any) -> Hashable:
    """Returns a key that is equal for jaxprs, constants and parameters that evaluate alike."""
    return keys.key_of(value, _special_key)


def _special_key(value: Any) -> Hashable | None:
    """Returns the key of a jaxpr or of a JAX scalar. None leaves any other value to `keys.key_of`."""
    if isinstance(value, (jex.Jaxpr, jex.ClosedJaxpr)):
        return jaxpr_key(versions.closed(value))
    # Each trace makes its scalars anew, so they must compare by value.
    is_scalar = isinstance(value, jax.Array) and value.ndim == 0
    if is_scalar and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        with jax.transfer_guard("allow"):
            return keys.key_of(np.asarray(value))
    return None


def _meaning(eqn: versions.Equation) -> object:
    """Returns what decides an equation's results, apart from its primitive and its operands."""
    avals = [atom.aval for atom in eqn.invars]
    if eqn.primitive.name in _RULE_HOLDERS:
        return versions.sub_jaxprs(eqn)
    if eqn.primitive.name == "flaxlap_tangents":
        return jax.make_jaxpr(eqn.params["of"])(*avals)
    if eqn.primitive.name == "flaxlap_kernel" and eqn.params["site"].op.is_made_by_tracing:
        site = eqn.params["site"]
        return site.kernels, jax.make_jaxpr(site.reference)(*avals)
    return eqn.params


def jaxpr_key(closed: versions.Jaxpr) -> Hashable:
    """Returns a key that is equal for jaxprs that evaluate alike, whatever their derivative rules."""
    jaxpr = closed.jaxpr
    numbers: dict[jex.Var, int] = {}

    def atoms_key(atoms: Sequence[versions.Atom]) -> Hashable:
        """Describes a literal by its value, and a variable by the order in which it first appeared."""
        found = []
        for atom in atoms:
            if isinstance(atom, jex.Literal):
                found.append((atom.aval, _key(atom.val)))
            else:
                number = numbers.setdefault(atom, len(numbers))
                found.append((atom.aval, number))
        return tuple(found)

    parts = [_key(closed.consts), atoms_key(jaxpr.constvars), atoms_key(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        wiring = atoms_key(eqn.invars), atoms_key(eqn.outvars)
        parts.append((eqn.primitive, eqn.ctx, wiring, _key(_meaning(eqn))))
    return *parts, atoms_key(jaxpr.outvars)


@dataclasses.dataclass(frozen=True)
class _KeptProgram:
    """A jitted function that compares and hashes by the key of its program alone."""

    key: Hashable
    jitted: jax.stages.Wrapped = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_PROGRAMS)
def _first_seen(program: _KeptProgram) -> _KeptProgram:
    """Returns the first of the equal programs that the cache has seen, which may be compiled already."""
    return program


def shared_jit(fn: Callable[..., object], args: Sequence[object]) -> jax.stages.Wrapped:
    """Returns `fn` jitted, with its results in a list, or an earlier such function that computes the same.

    Do not differentiate it: equal programs can have different derivative rules.
    """
    jaxpr = jax.make_jaxpr(lambda *xs: fn(*xs))(*args)
    program = _KeptProgram(_key(jaxpr), jax.jit(versions.as_function(jaxpr)))
    return _first_seen(program).jitted


def call(fn: Flat, *args: jax.Array) -> list[jax.Array]:
    """Returns `fn(*args)`, by a shared compiled program if the call is eager.

    `fn` must close over no tracer and over no large array, since its program may be kept.
    """
    if not versions.is_eager() or any(isinstance(x, jax.core.Tracer) for x in args):
        return fn(*args)
    jitted = shared_jit(fn, args)
    return list(jitted(*args))
