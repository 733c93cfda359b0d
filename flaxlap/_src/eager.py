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

from flaxlap._src import versions

# From arrays to a list of arrays.
Flat = Callable[..., list[jax.Array]]

_KEPT_PROGRAMS = 64
# Apart from their jaxpr, these hold only derivative rules, which are new objects in every trace.
_RULE_HOLDERS = ("custom_jvp_call", "custom_vjp_call", "flaxlap_marker")


def _key(x: Any) -> Hashable:
    """Equal for jaxprs, constants and parameters that evaluate alike. What is unknown stands for itself."""
    if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr)):
        return _jaxpr_key(versions.closed(x))
    if isinstance(x, (tuple, list)):
        return type(x), *map(_key, x)
    if isinstance(x, jax.Array) and (x.ndim or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)):
        return id(x)  # the kept program keeps it alive
    if isinstance(x, (float, complex)) or hasattr(x, "__array__"):
        array = np.asarray(x)
        return array.dtype, array.shape, array.tobytes()
    return type(x).__name__, x


def _jaxpr_key(closed: versions.Jaxpr) -> Hashable:
    jaxpr = closed.jaxpr
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(made)}

    def atoms(xs: Sequence[Any]) -> Hashable:
        return tuple((x.aval, _key(x.val) if isinstance(x, jex.Literal) else numbers[x]) for x in xs)

    def parameters(eqn: versions.Equation) -> object:
        if eqn.primitive.name in _RULE_HOLDERS:
            return versions.sub_jaxprs(eqn)
        if eqn.primitive.name == "flaxlap_tangents":
            return jax.make_jaxpr(eqn.params["of"])(*(x.aval for x in eqn.invars))
        if eqn.primitive.name == "flaxlap_kernel" and (site := eqn.params["site"]).op.is_made_by_tracing:
            return site.kernels, jax.make_jaxpr(site.reference)(*(x.aval for x in eqn.invars))
        return sorted(eqn.params.items())

    steps = [(e.primitive, e.ctx, atoms(e.invars), atoms(e.outvars), _key(parameters(e))) for e in jaxpr.eqns]
    return _key(closed.consts), atoms(jaxpr.invars), atoms(jaxpr.outvars), *steps


@dataclasses.dataclass(frozen=True)
class _Program:
    key: Hashable
    jitted: jax.stages.Wrapped = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_PROGRAMS)
def _first_seen(program: _Program) -> _Program:
    return program


def shared_jit(fn: Callable[..., object], args: Sequence[object]) -> jax.stages.Wrapped:
    """`jax.jit` of `fn` with its results in a list, or of an earlier function that computes the same.

    Do not differentiate it: equal programs can have different derivative rules.
    """
    jaxpr = jax.make_jaxpr(lambda *xs: fn(*xs))(*args)
    program = _Program(_key(jaxpr), jax.jit(versions.as_function(jaxpr)))
    try:
        return _first_seen(program).jitted
    except TypeError:  # a parameter that cannot be hashed
        return program.jitted


def call(fn: Flat, *args: jax.Array) -> list[jax.Array]:
    """fn(*args). It closes over no tracer, and over no large array, since it may be kept."""
    if not versions.is_eager() or any(isinstance(x, jax.core.Tracer) for x in args):
        return fn(*args)
    return [*shared_jit(fn, args)(*args)]
