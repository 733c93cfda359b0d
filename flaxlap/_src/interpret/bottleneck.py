"""Restarts the pass where a part of the function depends only on a vector with fewer entries than directions.

With h the vector and J its Jacobian, that part is differentiated by h under the metric G = J^T W J. G is
never factored, because factors have no derivative once rank is lost.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.algebra.metric import HIGHEST, Dense, Diagonal
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.interpret.context import Context

# Carrying G costs half as much again as the products themselves. A full W has that cost already.
_MIN_NARROWING, _MIN_NARROWING_OF_FULL_METRIC = 1.6, 1.2


@dataclasses.dataclass(frozen=True, eq=False)
class _Restart:
    seed: JetArray
    context: Context
    before: Term  # J, of shape [K, entries]

    def finish(self, jet: JetArray) -> JetArray:
        """The chain rule, back to the inputs before the restart."""
        inner = jet.jacobian.dense(self.context.metric.size, jet.dtype)
        data = jnp.tensordot(self.before.data, inner, 1, precision=HIGHEST).astype(jet.dtype)
        term = Term(data, self.before.index.reshape(-1, *[1] * jet.ndim))
        return JetArray(jet.value, (Jacobian.of(jet.shape, [term]), jet.laplacian))


def _products(equations: Sequence[versions.Equation]) -> int:
    """How many matrix products lie ahead; those in a loop count as several."""
    return sum(
        (eqn.primitive.name in ("dot_general", "conv_general_dilated"))
        + (2 if eqn.primitive.name in ("scan", "while") else 1)
        * sum(_products(sub.jaxpr.eqns) for sub in versions.sub_jaxprs(eqn))
        for eqn in equations
    )


def _communicates(equations: Sequence[versions.Equation]) -> bool:
    """After a restart, slots mean something else on each device or sample, so they cannot be exchanged."""

    def names_an_axis(eqn: versions.Equation) -> bool:
        named = any(not isinstance(axis, (int, np.integer)) for axis in eqn.params.get("axes", ()))
        return (named and eqn.primitive.name != "pvary") or "axis_name" in eqn.params

    return any(
        names_an_axis(eqn) or any(_communicates(sub.jaxpr.eqns) for sub in versions.sub_jaxprs(eqn))
        for eqn in equations
    )


def _is_mixed(jet: JetArray) -> bool:
    """Whether a matrix product made the vector. Then a NaN in J is in all of it, so G spreads none."""
    return getattr(jet.recipe, "mixes_last_axis", False) and jet.shape[-1] == jet.value.size


def _part_after(
    var: Any, others: set[Any], ahead: Iterable[versions.Equation]
) -> tuple[list[versions.Equation], set[Any]]:
    """The equations that depend on `var` and none of the `others`, and their results that the rest reads."""
    inside, outside, equations, exits = {var}, set(others), [], set()
    for eqn in ahead:
        reads = set(versions.variables(eqn.invars))
        if reads & outside:
            outside.update(eqn.outvars)
            exits |= reads & inside
        elif reads & inside:
            inside.update(eqn.outvars)
            equations.append(eqn)
    return equations, exits - {var}


def _find(
    jet: JetArray, var: Any, others: set[Any], ahead: Iterable[versions.Equation], context: Context
) -> _Restart | None:
    """The restart at `jet`, the value of `var`, if it saves work. `others` hold the other jets."""
    size = jet.value.size
    wide = size * (_MIN_NARROWING if isinstance(context.metric, Diagonal) else _MIN_NARROWING_OF_FULL_METRIC)
    if not 0 < wide <= context.metric.size or not _is_mixed(jet) or jet.dtype not in (np.float32, np.float64):
        return None
    equations, exits = _part_after(var, others, ahead)
    # Taking a wide result back to the old inputs costs as much as a product did.
    if _products(equations) < 2 + sum(2 * x.aval.size >= size for x in exits) or _communicates(equations):
        return None
    if not jet.jacobian.terms or len(jet.jacobian.cover(range(jet.ndim))) < wide:
        return None
    term = jet.jacobian.reshape((size,)).single([0])
    # An entry that has no finite derivative takes its NaN along in the seed, where it can still be dropped.
    data = term.expanded((size,))
    sound = jnp.isfinite(data).any(0, keepdims=True)
    slopes = jnp.where(sound, 1, jax.lax.stop_gradient(data[:1])).reshape(jet.shape)
    term = term.with_data(masked(data, sound))
    assert support.is_uniform(term.index)
    lowered = context.metric.lower(term, term.index)
    gram = jax.lax.dot_general(term.data, lowered, (((0,), (0,)), ((), ())), precision=HIGHEST)
    seed = JetArray(jet.value, (Jacobian.identity(jet.shape, jet.dtype, 0).scale(slopes), jet.laplacian))
    return _Restart(seed, context.replace(metric=Dense(size, gram)), term)


class Restarts:
    """The restarts within one jaxpr, and which of them each jet has passed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._passed: dict[JetArray, tuple[_Restart, ...]] = {}
        self._finished: dict[JetArray, JetArray] = {}  # the same jet, with its last restart undone

    def shared_by(self, xs: Sequence[Any]) -> tuple[_Restart, ...]:
        paths = [self._passed.get(x, ()) for x in xs if is_jet(x)]
        return tuple(restarts[0] for restarts in zip(*paths) if len(set(restarts)) == 1)

    def context(self, path: tuple[_Restart, ...]) -> Context:
        return path[-1].context if path else self._context

    def record(self, results: Sequence[Any], path: tuple[_Restart, ...]) -> None:
        self._passed.update((x, path) for x in results if path and is_jet(x))

    def back_to(self, path: tuple[_Restart, ...], x: Any) -> Any:
        """`x`, with the restarts after `path` undone."""
        while is_jet(x) and len(own := self._passed.get(x, ())) > len(path):
            if x not in self._finished:
                self._finished[x] = own[-1].finish(x)
                self.record([self._finished[x]], own[:-1])
            x = self._finished[x]
        return x

    def consider(
        self, jet: JetArray, var: Any, others: set[Any], ahead: Iterable[versions.Equation]
    ) -> JetArray:
        """The seed of a restart at `jet` if that saves work, and else `jet`."""
        path = self._passed.get(jet, ())
        restart = _find(jet, var, others, ahead, self.context(path))
        if restart is None:
            return jet
        self._passed[restart.seed], self._finished[restart.seed] = (*path, restart), jet
        return restart.seed
