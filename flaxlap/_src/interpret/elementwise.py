"""Differentiates elementwise nodes on their values, as far as the jets need and in a safe unit."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, filled, is_jet, linear, value_of
from flaxlap._src.algebra.term import masked
from flaxlap._src.interpret import units
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.context import Call, Scope
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.interpret.tower import Tower
from flaxlap._src.ir.graph import Graph, Node
from flaxlap._src.passes.plan.chains import Chain

# The tower has this many directions for each thing that moves. The first gives the derivatives, the second
# helps to choose their unit, and the third finds where a select drops the argument.
_DIRECTIONS = 3


def _probe(tower: Tower, direction: int, tangent: jax.Array) -> jax.Array:
    """Returns a first derivative that only guides a choice, and so may be NaN or infinite."""
    with jax.debug_nans(False), jax.debug_infs(False):
        tower.move(direction, lax.stop_gradient(tangent))
        return filled(tower.along(direction), tower.value)


def _is_kept(tower: Tower, direction: int, x: jax.Array) -> jax.Array:
    """Tells where the function keeps the derivatives of `x`. It drops them exactly where it drops a NaN."""
    with jax.debug_nans(False):
        return jnp.isnan(_probe(tower, direction, jnp.full((), jnp.nan, x.dtype)))


def slopes_of(chain: Node, scope: Scope, algebra: JetAlgebra, jacobian: Jacobian | None = None) -> Slopes:
    """Returns the derivatives of a chain by its base. `scope` has the chain's operands.

    `jacobian` is that of the base. It is None if a kernel is to compute that and apply the chain at once, and
    since no kernel takes more than two derivatives, the result then has no more.
    """
    form = chain.op
    assert chain.body and isinstance(form, Chain)
    base = jnp.asarray(scope.value(form.base))
    args = [scope.value(x) for x in chain.operands]
    tower = Tower(chain.body, args, [chain.operands.index(form.base)] * _DIRECTIONS)

    unit = None
    if form.needs_unit:
        change = functools.partial(_probe, tower, 1, base)
        unit = algebra.unit(base, jacobian or Jacobian(base.shape), change)
        unit = linear(lambda size: size.astype(base.dtype), unit)
    tower.move(0, unit)
    highest = algebra.order if jacobian else min(algebra.order, 2)
    first = tower.along(0)
    second = tower.along(0, 2) if highest >= 2 else None
    higher = tuple(tower.along(0, order) for order in range(3, highest + 1))
    keep = _is_kept(tower, 2, base) if form.may_drop else None
    if first is None:
        first = jnp.zeros((), base.dtype)
    return Slopes(tower.value, None if tower.is_one(first) else first, second, higher, keep, unit)


class _MovingPart(NamedTuple):
    """A jet, or the real or imaginary part of one, that moves along a direction of its own."""

    position: int  # Among the node's distinct operands.
    whole: jax.Array  # The value of that operand.
    jet: JetArray
    factor: jax.Array  # The operand is the sum of its parts, each times this.


def _parts(operands: Iterable[Operand], is_holomorphic: bool) -> list[_MovingPart]:
    parts = []
    for position, x in enumerate(operands):
        if not is_jet(x):
            continue
        one = jnp.ones((), x.dtype)
        if is_holomorphic or not jnp.iscomplexobj(x.value):
            parts.append(_MovingPart(position, x.value, x, one))
        else:
            parts.append(_MovingPart(position, x.value, x.map_arrays(jnp.real), one))
            parts.append(_MovingPart(position, x.value, x.map_arrays(jnp.imag), 1j * one))
    return parts


def _like(result: jax.Array, x: JetArray, keep: MaybeArray) -> JetArray:
    """Returns the derivatives of `x` where `keep` is true, with the shape and the dtype of `result`."""
    x = x.map_arrays(lambda array: array.astype(result.dtype))
    jacobian = x.jacobian
    laplacian = x.laplacian
    if keep is not None:
        jacobian = jacobian.where(keep)
        laplacian = linear(lambda array: masked(array, keep), laplacian)
    return JetArray(result, jacobian.broadcast_to(result.shape), laplacian)


def jet_of(call: Call, *, is_curved: bool, is_holomorphic: bool = True, may_drop: bool = False) -> JetArray:
    """Returns the jet of one elementwise node, several of whose operands may be jets.

    With `may_drop`, the node may hold a select that drops an operand with its NaNs.
    """
    node = call.node
    algebra = call.context.algebra
    operands = dict(zip(node.operands, call.args))
    parts = _parts(operands.values(), is_holomorphic)
    graph = Graph(tuple(operands), {}, (node,), node.results, node.results)
    movers = [part.position for part in parts] * _DIRECTIONS
    tower = Tower(graph, [value_of(x) for x in operands.values()], movers)

    jets = []
    for direction, part in enumerate(parts):
        dtype = part.whole.dtype
        unit = None
        keep = None
        if is_curved:
            tangent = part.factor * abs(part.whole).astype(dtype)
            change = functools.partial(_probe, tower, direction + len(parts), tangent)
            unit = algebra.unit(part.whole, part.jet.jacobian, change)
        if may_drop:
            keep = _is_kept(tower, direction + 2 * len(parts), part.whole)
        tower.move(direction, part.factor if unit is None else part.factor * unit.astype(dtype))
        in_unit = units.measured_in(None if unit is None else unit.astype(part.jet.dtype), part.jet)
        jets.append(_like(tower.value, in_unit, keep))
    unused = (0,) * ((_DIRECTIONS - 1) * len(parts))
    return JetArray.of(tower.value, *algebra.series(jets, lambda orders: tower.derivative(orders + unused)))
