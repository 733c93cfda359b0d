"""Finds the work that the samples of a batch share.

A kernel does all of an op's work for each sample. Under `vmap`, XLA does each step only for the batch axes
that the step depends on. Where many samples share a costly step, such as the trunk of a DeepONet that every
input function is evaluated on, the kernel would lose by any factor.
"""

import collections
import math
from collections.abc import Sequence

import jax
from jax.extend.core import Literal

from flaxlap._src import versions
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir import calls

# Costs are in multiply-adds of a matrix product.
_COST_OF_ELEMENT = 8  # that a step writes
_COST_OF_COPY = 32  # of an element that is written to memory and read back
_FREE = frozenset(["broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"])
_FACTORISATIONS = frozenset(["cholesky", "custom_linear_solve", "lu", "qr", "triangular_solve"])

# A kernel may add this share to the work that XLA would do. It usually makes up for that much.
_MOST_WASTE = 0.25
_UNKNOWN_SIZE = 1024  # stands for a symbolic one

Sources = frozenset[int]  # the numbers of the operands that a value depends on


def _size(shape: Shape) -> int:
    return math.prod(_UNKNOWN_SIZE if jax.export.is_symbolic_dim(size) else size for size in shape)


def _cost(eqn: versions.Equation) -> int:
    if not eqn.outvars or eqn.primitive.name in _FREE:
        return 0
    shape = getattr(eqn.outvars[0].aval, "shape", ())
    each = _COST_OF_ELEMENT
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        each += _size(tuple(eqn.invars[0].aval.shape[axis] for axis in contracted))
    elif eqn.primitive.name in _FACTORISATIONS:
        each += _size(shape[-1:])
    return each * _size(shape)


class Work:
    """The cost of an op on one sample, sorted by the operands that each step depends on."""

    def __init__(self, jaxpr: versions.Jaxpr) -> None:
        self._costs: collections.Counter[Sources] = collections.Counter()
        self.factors: list[tuple[Sources, Shape]] = []  # of all matrix products
        self._operand_sizes = [_size(aval.shape) for aval in jaxpr.in_avals]
        self._results = self._add(jaxpr, [frozenset([i]) for i in range(len(jaxpr.in_avals))])

    def _add(self, jaxpr: versions.Jaxpr, operands: Sequence[Sources]) -> list[Sources]:
        """Counts the steps of `jaxpr`, and returns the sources of its results."""
        sources = dict(zip(jaxpr.jaxpr.invars, operands))

        def sources_of(atom: versions.Atom) -> Sources:
            return frozenset() if isinstance(atom, Literal) else sources.get(atom, frozenset())

        for eqn in jaxpr.jaxpr.eqns:
            inputs = [sources_of(atom) for atom in eqn.invars]
            if calls.kind_of(eqn) in calls.TRANSPARENT:
                sources.update(zip(eqn.outvars, self._add(calls.body_of(eqn), inputs)))
                continue
            joined = frozenset().union(*inputs)
            sources.update(dict.fromkeys(eqn.outvars, joined))
            self._costs[joined] += _cost(eqn)
            if eqn.primitive.name == "dot_general":
                self.factors += zip(inputs, (atom.aval.shape for atom in eqn.invars))
        return [sources_of(atom) for atom in jaxpr.jaxpr.outvars]

    def cost(self, batch: Shape) -> int:
        """The cost of a batch of this shape, if its samples shared nothing."""
        return _size(batch) * self._costs.total()

    def results_apart_from(self, operands: Sequence[int]) -> list[int]:
        """The results that depend on some operand, but on none of these."""
        return [i for i, sources in enumerate(self._results) if sources and sources.isdisjoint(operands)]

    def is_wasted(self, batches: Sequence[Shape], has_two_kinds_of_operand: bool) -> bool:
        """Whether a kernel would repeat too much of it, for operands with these batch axes.

        Some kernels know only two kinds of operand, those that all samples share and those of one sample.
        They leave to XLA what depends only on the first kind, and need a copy of any other for each sample.
        """
        samples = _size(jax.lax.broadcast_shapes(*batches))
        needed = repeated = 0
        for sources, cost in self._costs.items():
            distinct = _size(jax.lax.broadcast_shapes((), *(batches[i] for i in sources)))
            needed += distinct * cost
            if distinct > 1 or not has_two_kinds_of_operand:
                repeated += (samples - distinct) * cost
        if has_two_kinds_of_operand:
            for batch, size in zip(batches, self._operand_sizes):
                if 1 < _size(batch) < samples:
                    repeated += samples * size * _COST_OF_COPY
        return repeated > _MOST_WASTE * needed
