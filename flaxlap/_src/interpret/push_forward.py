"""Nested jvp along the carried directions, for any function that JAX can differentiate."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax

from flaxlap._src import versions
from flaxlap._src.algebra import support, taylor
from flaxlap._src.algebra.aliases import Aliased
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, add, full_laplacian
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.passes.axes import Tie

Arrays = list[jax.Array]
# (values, tangents) -> tangents of the results; linear in the tangents.
TangentMap = Callable[[Arrays, Arrays], Arrays]
# (function, values, tangents) -> tangents of its results.
Derivative = Callable[[Callable[[Arrays], Arrays], Arrays, Arrays], Arrays]

MAX_NESTED_OPERATIONS = 200_000
_MEASURED_ORDER = 4


class TooManyOperations(Exception):
    """Nested `jvp` would take about as many operations as the argument says, which is past the limit."""


def by_forward_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    return jax.jvp(fn, (values,), (tangents,))[1]


def tangent_map(fn: Callable[..., Arrays], mode: Derivative = by_forward_mode) -> TangentMap:
    return functools.partial(mode, lambda values: fn(*values))


def _move_axes(index: Index, source: Sequence[int], target: Sequence[int], rank: int) -> Index:
    """Renumbers the axes along which `index` varies, for a value of `rank`."""
    sizes = {new: index.shape[old + 1] for old, new in zip(source, target)}
    order = [old + 1 for _, old in sorted(zip(target, source))]
    rest = [axis for axis in range(1, index.ndim) if axis not in order]
    return index.transpose(0, *order, *rest).reshape(len(index), *(sizes.get(a, 1) for a in range(rank)))


def _usable(ties: Sequence[Tie], arrays: Sequence[Operand]) -> list[list[int]]:
    kept: list[list[int]] = []
    for tie in ties:
        axes = [axis for axis in tie if axis is not None]
        whole = len(axes) == len(tie) and len({x.shape[axis] for x, axis in zip(arrays, axes)}) == 1
        if whole and not any(a == b for old in kept for a, b in zip(old, tie)):
            kept.append(axes)
    return kept


def _nested(tangents_of: TangentMap, further: Derivative, x: Arrays, tangents: list[Arrays]) -> Arrays:
    *others, last = tangents
    return (
        further(lambda y: _nested(tangents_of, further, y, others), x, last)
        if others
        else tangents_of(x, last)
    )


def _check_growth(tangents_of: TangentMap, further: Derivative, x: Arrays, order: int) -> None:
    """Refuses an order that would take hours to trace, from the growth over the first few orders."""
    if order <= _MEASURED_ORDER:
        return
    sizes = []
    for count in (_MEASURED_ORDER - 1, _MEASURED_ORDER):
        jaxpr = jax.make_jaxpr(functools.partial(_nested, tangents_of, further))(x, [x] * count)
        sizes.append(1 + sum(1 for _ in versions.equations(jaxpr)))
    estimate = sizes[1] * (sizes[1] / sizes[0]) ** (order - _MEASURED_ORDER)
    if estimate > MAX_NESTED_OPERATIONS:
        raise TooManyOperations(round(estimate))


def push_forward(
    tangents_of: TangentMap,
    jets: Sequence[JetArray],
    results: Arrays,
    ties: Sequence[Tie],
    metric: Metric,
    curvature: Derivative | None = by_forward_mode,
) -> list[JetArray]:
    """J' = T(x, J) and L' = T(x, L) + sum_k dT(x, (W J)_k)/dx J_k, for the tangent map T.

    `ties` number the independent axes of the jets and then of the results. `curvature` takes dT/dx, and is
    None if that is zero.
    """
    values = [jet.value for jet in jets]
    if curvature and isinstance(metric, Span):
        _check_growth(tangents_of, curvature, values, metric.order)
        rows = taylor.expanded(functools.partial(_nested, tangents_of, curvature, values), jets, metric)
        return [
            JetArray.of(y, Jacobian.of(y.shape, own), None)
            for y, own in zip(results, rows or itertools.repeat([]))
        ]
    tangent = functools.partial(tangents_of, values)
    laplacians: Sequence[MaybeArray] = [None] * len(results)
    if any(jet.laplacian is not None for jet in jets):
        laplacians = tangent([full_laplacian(jet) for jet in jets])

    usable = _usable(ties, [*jets, *results])
    own_axes = [[tie[i] for tie in usable] for i in range(len(jets) + len(results))]
    labels = range(len(usable))
    if isinstance(metric, Aliased):
        mixed = ([axis for axis in range(x.ndim) if axis not in own] for x, own in zip(jets, own_axes))
        jets = [JetArray(x.value, metric.aliases.narrowest(x.jacobian, a), None) for x, a in zip(jets, mixed)]
    covers = [
        _move_axes(jet.jacobian.cover(set(range(jet.ndim)) - set(own)), own, labels, len(usable))
        for jet, own in zip(jets, own_axes)
        if jet.jacobian.terms
    ]
    if not covers:
        return [JetArray.of(y, Jacobian(y.shape), lap) for y, lap in zip(results, laplacians)]
    shared = support.union(covers)
    ranks = [x.ndim for x in (*values, *results)]
    indices = [_move_axes(shared, labels, own, rank) for rank, own in zip(ranks, own_axes)]
    directions = [jet.jacobian.onto(index, jet.dtype) for jet, index in zip(jets, indices)]

    if curvature:
        lowered = [metric.lower(Term(data, index), index) for data, index in zip(directions, indices)]
        second = jax.vmap(lambda u, v: curvature(lambda x: tangents_of(x, v), values, u))
        laplacians = [add(lap, part.sum(0)) for lap, part in zip(laplacians, second(directions, lowered))]
    return [
        JetArray.of(y, Jacobian.of(y.shape, [Term(data, index)]), lap)
        for y, data, index, lap in zip(
            results, jax.vmap(tangent)(directions), indices[len(jets) :], laplacians
        )
    ]
