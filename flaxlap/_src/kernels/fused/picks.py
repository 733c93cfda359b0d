"""Spells a gather or a segment sum at known positions as moves of rows, which cost the kernel nothing."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from flaxlap._src import programs, versions
from flaxlap._src.kernels.fused import jaxprs
from flaxlap._src.versions import Equation, Jaxpr

NAMES = ("gather", "scatter-add")
_MAX_ROWS = 1000


def _places(eqn: Equation, indices: np.ndarray) -> np.ndarray:
    """For each element of a gather's result or a scatter's updates, its place in the operand, or -1."""
    operand, *_, last = (var.aval for var in eqn.invars)
    numbers = np.arange(1, operand.size + 1, dtype=operand.dtype).reshape(operand.shape)

    def find() -> Sequence[jax.Array]:
        if eqn.primitive.name == "gather":
            return [versions.bind(eqn.primitive, [numbers, indices], eqn.params | {"fill_value": 0})]
        add = lambda updates: versions.bind(
            eqn.primitive, [jnp.zeros_like(numbers), indices, updates], eqn.params
        )
        return jax.vjp(add, jnp.zeros(last.shape, last.dtype))[1](numbers)

    return programs.on_host(find)[0].astype(int) - 1


def _rows(x: jax.Array, width: int) -> Sequence[jax.Array]:
    return lax.split(x.reshape(-1, width), [1] * (x.size // width))


def _spelled(eqn: Equation, args: Sequence[jax.Array], indices: np.ndarray) -> jax.Array | None:
    operand, places = jnp.asarray(args[0]), _places(eqn, indices).ravel()
    width = math.gcd(operand.shape[-1], places.size)
    if (places.reshape(-1, width) != places[::width, None] // width * width + np.arange(width)).any():
        width = 1
    if max(places.size, operand.size) > _MAX_ROWS * width or places.min() < 0:
        return None
    picks, rows = (places[::width] // width).tolist(), list(_rows(operand, width))
    if eqn.primitive.name == "gather":
        return lax.concatenate([rows[i] for i in picks], 0).reshape(eqn.outvars[0].aval.shape)
    for i, update in zip(picks, _rows(jnp.asarray(args[2]), width)):
        rows[i] += update
    return lax.concatenate(rows, 0).reshape(operand.shape)


def spelled_out(jaxpr: Jaxpr, known: Mapping[Var, np.ndarray], samples: Sequence[Var]) -> Jaxpr:
    """For those on what differs between samples. `known` has the values of some operands."""
    own, fixed, eqns = set(samples), set(known), []
    indices: dict[int, Var | Literal] = {}
    for eqn in jaxpr.jaxpr.eqns:
        if fixed.issuperset(programs.variables(eqn.invars)):
            fixed.update(eqn.outvars)
            eqns.append(eqn)
        elif not own.isdisjoint(programs.variables(eqn.invars)):
            own.update(eqn.outvars)
            if eqn.primitive.name in NAMES and fixed.issuperset(programs.variables(eqn.invars[1:2])):
                operand = eqn.invars[0].aval
                if (
                    operand.dtype in (np.float32, np.float64)
                    and 0 < operand.size < 2**24
                    and eqn.invars[1].aval.size
                ):
                    indices[id(eqn)] = eqn.invars[1]
    if not indices:
        return jaxpr
    positions = programs.prune(programs.rewired(jaxpr, [*known], eqns, [*indices.values()]))
    found = dict(
        zip(indices, programs.on_host(functools.partial(jaxprs.evaluate, positions), *known.values()))
    )

    def replace(eqn: Equation, args: Sequence[jax.Array], value: jax.Array) -> jax.Array:
        spelled = _spelled(eqn, args, found[id(eqn)]) if id(eqn) in found else None
        return value if spelled is None else spelled

    return jaxprs.traced(lambda *args: jaxprs.Replay((), replace)(jaxpr, *args), jaxprs.types(jaxpr.in_avals))
