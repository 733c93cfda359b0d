"""A function of one sample, traced once and split into what the batch shares and what it does not."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from flaxlap._src import versions

# Cheaper to fuse into each use than to store.
_EXPANDING = ("broadcast_in_dim", "iota")


def size_in_bytes(var: Any) -> int:
    aval = var.aval
    return (
        math.prod(aval.shape) * aval.dtype.itemsize
        if hasattr(aval, "shape") and hasattr(aval, "dtype")
        else 0
    )


def _evaluate(equations: Sequence[versions.Equation], env: dict[Any, Any]) -> dict[Any, Any]:
    for eqn in equations:
        with versions.equation_context(eqn):
            args = [atom.val if isinstance(atom, Literal) else env[atom] for atom in eqn.invars]
            out = versions.bind(eqn.primitive, args, eqn.params)
        env.update(zip(eqn.outvars, out if eqn.primitive.multiple_results else [out]))
    return env


def _footprints(equations: Sequence[versions.Equation], outputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """For each equation: the bytes that it makes, and the bytes alive then, if nothing were fused."""
    last_use = versions.last_uses(enumerate(equations), outputs, len(equations))
    alive: dict[Any, int] = {}
    for position, eqn in enumerate(equations):
        inner = [
            pair
            for sub in versions.sub_jaxprs(eqn)
            for pair in _footprints(sub.jaxpr.eqns, sub.jaxpr.outvars)
        ]
        alive |= {var: size_in_bytes(var) for var in eqn.outvars}
        held = sum(alive.values())
        yield from ((made, held + peak) for made, peak in inner)
        yield sum(map(size_in_bytes, eqn.outvars)), held
        alive = {var: size for var, size in alive.items() if last_use.get(var, -1) > position}


class SampleProgram:
    def __init__(self, fn: Callable[..., Any], sample: Sequence[Any]) -> None:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*sample)
        jaxpr, self.shared = versions.hoist_constants(jaxpr)
        self.results = jax.tree.structure(shapes)
        self._jaxpr = versions.prune(jaxpr).jaxpr
        own = set(self._jaxpr.invars[len(self.shared) :])
        self._once, self._each, per_sample = [], [], []
        for eqn in self._jaxpr.eqns:
            if eqn.effects or not own.isdisjoint(versions.variables(eqn.invars)):
                own.update(eqn.outvars)
                per_sample.append(eqn)
                self._each.append(eqn)
            else:
                self._once.append(eqn)
                self._each += [eqn] * (eqn.primitive.name in _EXPANDING)
        made, alive = zip((1, 1), *_footprints(per_sample, self._jaxpr.outvars))
        self.largest_shared = max(map(size_in_bytes, self._jaxpr.invars[: len(self.shared)]), default=0)
        # Estimates for one sample, in bytes.
        self.largest_step, self.peak, self.total = max(made), max(alive), sum(made)

    def with_shared(self, shared: Sequence[Any]) -> Callable[..., list[Any]]:
        """Computes now what all samples share, and returns the rest as a function of one sample."""
        inputs = self._jaxpr.invars
        known = _evaluate(self._once, dict(zip(inputs, shared)))

        def one(*sample: Any) -> list[Any]:
            env = _evaluate(self._each, known | dict(zip(inputs[len(shared) :], sample)))
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in self._jaxpr.outvars]

        return one
