"""The rule for anything that JAX can differentiate: nested jvp along the carried directions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, add, is_jet
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.interpreter import is_differentiable
from flaxlap._src.interpret.registry import FALLBACK, Call, rule_for
from flaxlap._src.rules import axes, families
from flaxlap._src.rules.axes import Tie

# Smaller losses of sparsity cost too little to mention.
_WARN_WIDTH, _WARN_GROWTH = 24, 4

Arrays = list[jax.Array]
# (values, tangents) -> tangents of the results; linear in the tangents.
TangentMap = Callable[[Arrays, Arrays], Arrays]
# (function, values, tangents) -> tangents of its results.
Derivative = Callable[[Callable[[Arrays], Arrays], Arrays, Arrays], Arrays]


def by_forward_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    return jax.jvp(fn, (values,), (tangents,))[1]


def tangent_map(fn: Callable[..., Arrays], mode: Derivative = by_forward_mode) -> TangentMap:
    return functools.partial(mode, lambda values: fn(*values))


def _move_axes(index: Index, source: Sequence[Any], target: Sequence[Any], rank: int) -> Index:
    """Renumbers the axes along which `index` varies, for a value of `rank`."""
    sizes = {new: index.shape[old + 1] for old, new in zip(source, target)}
    order = [old + 1 for _, old in sorted(zip(target, source))]
    rest = [axis for axis in range(1, index.ndim) if axis not in order]
    return index.transpose(0, *order, *rest).reshape(len(index), *(sizes.get(a, 1) for a in range(rank)))


def _usable(ties: Sequence[Tie], arrays: Sequence[Any]) -> list[Tie]:
    kept: list[Tie] = []
    for tie in ties:
        whole = None not in tie and len({x.shape[axis] for x, axis in zip(arrays, tie)}) == 1
        if whole and not any(a == b for old in kept for a, b in zip(old, tie)):
            kept.append(tie)
    return kept


def push_forward(
    tangents_of: TangentMap,
    jets: Sequence[JetArray],
    results: Arrays,
    ties: Sequence[Tie],
    metric: Metric,
    bend: Derivative | None = by_forward_mode,
) -> list[JetArray]:
    """J' = T(x, J) and L' = T(x, L) + sum_k dT(x, (W J)_k)/dx J_k, for the tangent map T.

    `ties` number the independent axes of the jets and then of the results. `bend` takes dT/dx, and is
    None if that is zero.
    """
    values = [jet.value for jet in jets]
    tangent = functools.partial(tangents_of, values)
    laplacians: Sequence[Any] = [None] * len(results)
    if any(jet.laplacian is not None for jet in jets):
        laplacians = tangent([jet.full_laplacian() for jet in jets])

    ties = _usable(ties, [*jets, *results])
    own_axes = [[tie[i] for tie in ties] for i in range(len(jets) + len(results))]
    labels = range(len(ties))
    covers = [
        _move_axes(jet.jacobian.cover(set(range(jet.ndim)) - set(own)), own, labels, len(ties))
        for jet, own in zip(jets, own_axes)
        if jet.jacobian.terms
    ]
    if not covers:
        return [JetArray(y, (Jacobian(y.shape), lap)) for y, lap in zip(results, laplacians)]
    shared = support.union(covers)
    ranks = [x.ndim for x in (*values, *results)]
    indices = [_move_axes(shared, labels, own, rank) for rank, own in zip(ranks, own_axes)]
    directions = [jet.jacobian.onto(index, jet.dtype) for jet, index in zip(jets, indices)]

    if bend:
        lowered = [metric.lower(Term(data, index), index) for data, index in zip(directions, indices)]
        second = jax.vmap(lambda u, v: bend(lambda x: tangents_of(x, v), values, u))
        laplacians = [add(lap, part.sum(0)) for lap, part in zip(laplacians, second(directions, lowered))]
    return [
        JetArray(y, (Jacobian.of(y.shape, [Term(data, index)]), lap))
        for y, data, index, lap in zip(
            results, jax.vmap(tangent)(directions), indices[len(jets) :], laplacians
        )
    ]


def _warn_if_widened(call: Call, results: Sequence[JetArray]) -> None:
    """For the losses of sparsity that the user can avoid."""
    before, after = (max((x.jacobian.width for x in side), default=0) for side in (call.jets, results))
    name = call.primitive.name
    if after < max(_WARN_WIDTH, _WARN_GROWTH * before):
        return
    if name in ("gather", *families.SCATTERS):
        remedy = "Its positions are traced. If they are fixed, close over them as a NumPy array."
    elif name in ("custom_vjp_call", "pallas_call") or not versions.is_jax_primitive(call.primitive):
        remedy = "If it treats rows separately, a `flaxlap.custom_laplacian` rule keeps the sparsity."
    else:
        return
    message = f"`{name}` {call.where} widens the Jacobian from {before} to {after}. {remedy}"
    call.context.warn_once(message)


class Differentiable:
    """A call, seen as a function from its jets to the results whose derivatives are wanted."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.results = self._listed(call.primal())
        self.varying = [i for i, y in enumerate(self.results) if call.wanted[i] and is_differentiable(y)]

    def _listed(self, out: Any) -> Arrays:
        return list(out) if self.call.primitive.multiple_results else [out]

    def __call__(self, *values: jax.Array) -> Arrays:
        results = self._listed(self.call.of_jets(*values))
        return [results[i] for i in self.varying]

    def ties(self) -> list[Tie]:
        args = self.call.args
        places = [i for i, arg in enumerate(args) if is_jet(arg)] + [len(args) + i for i in self.varying]
        return [tuple(tie[i] for i in places) for tie in axes.ties_of(self.call.equation)]

    def push_forward(self, tangents_of: TangentMap, ties: Sequence[Tie], bend: Derivative | None) -> Any:
        varying = [jnp.asarray(self.results[i]) for i in self.varying]
        jets = push_forward(tangents_of, self.call.jets, varying, ties, self.call.context.metric, bend)
        _warn_if_widened(self.call, jets)
        results = [dict(zip(self.varying, jets)).get(i, y) for i, y in enumerate(self.results)]
        return results if self.call.primitive.multiple_results else results[0]


def no_derivative(call: Call, cause: Exception) -> errors.UnsupportedError:
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return errors.UnsupportedError(
        f"JAX cannot differentiate `{call.primitive.name}` twice {call.where} ({reason}). "
        "Give the function that holds it a rule, as in\n"
        "    g = flaxlap.custom_laplacian(g)\n"
        "    g.defrule(lambda x: flaxlap.jets.elementwise(x, g(x.value), dg(x.value), d2g(x.value)))\n"
        "or use `jax.custom_jvp` or `flaxlap.register_primitive_rule`. "
        "If its derivative should count as zero, wrap its input in `jax.lax.stop_gradient`."
    )


# What JAX raises for a missing or failing derivative or batching rule.
DERIVATIVE_FAILURES = (NotImplementedError, ValueError, TypeError, AssertionError)


@rule_for(FALLBACK, *families.GENERIC)
def nested_jvp(call: Call, curved: bool = True) -> Any:
    fn = Differentiable(call)
    try:
        return fn.push_forward(tangent_map(fn), fn.ties(), by_forward_mode if curved else None)
    except errors.Error:
        raise
    except DERIVATIVE_FAILURES as cause:
        raise no_derivative(call, cause) from cause


@rule_for(*families.PIECEWISE_LINEAR)
def linear_map(call: Call) -> Any:
    return nested_jvp(call, curved=False)


@rule_for(*families.BILINEAR)
def linear_in_one_operand(call: Call) -> Any:
    return linear_map(call) if len(call.jets) == 1 else NotImplemented


@rule_for("triangular_solve")
def linear_in_right_side(call: Call) -> Any:
    return NotImplemented if is_jet(call.args[0]) else linear_map(call)


@rule_for(*families.FLAT)
def piecewise_constant(call: Call) -> Any:
    # sign(z) = z / |z| is smooth for complex z.
    return NotImplemented if np.issubdtype(call.jets[0].dtype, np.complexfloating) else call.primal()
