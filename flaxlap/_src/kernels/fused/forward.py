"""The op that runs a function on each sample of a batch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flaxlap._src import meshes
from flaxlap._src.ir.graph import Graph, Value
from flaxlap._src.kernels.fused import gradients, sample_graph
from flaxlap._src.kernels.fused.compiled import Compiled, is_large_matrix
from flaxlap._src.kernels.fused.rows import SampleLayout
from flaxlap._src.kernels.fused.sample_graph import SampleFunction
from flaxlap._src.kernels.runtime.op import (
    ArrayFunction,
    Avals,
    Op,
    ResultsAndTangents,
    Site,
    Tangent,
    any_shape,
    batch_shape,
    by_name,
    is_shared,
    jvp_through,
    numbered_operands,
    types_of,
)
from flaxlap._src.kernels.runtime.sharing import Work


class Settled(NamedTuple):
    """What a fused op becomes once it is known which operands the samples share."""

    shared_work: Graph  # XLA runs this once, on the shared operands.
    op: "Fused"  # It takes the results of that work, and then the other operands.


class Fused(Op):
    """Runs a function in the fused kernel.

    Until it is lowered or differentiated, the op does not know which operands the samples share. It then
    rewrites itself: XLA does the work that is the same for all, and a settled op does the rest.
    """

    def __init__(
        self,
        function: SampleFunction,
        shared: tuple[bool, ...],
        unfused: ArrayFunction | None = None,
        reference: ArrayFunction | None = None,
        points: int = 1,
    ) -> None:
        """Makes the op.

        Args:
            function: The work of one sample.
            shared: Tells for each operand whether the samples share it. Unless the op is settled this is a
                guess, which stands if there is only one sample.
            unfused: The same function, but it may call other ops. A settled op has none.
            reference: The same function, if that is to have other derivatives.
            points: The number of points that the function treats alike, as `fused` describes.
        """
        reference = reference or function
        without_kernel = by_name(unfused or reference)
        super().__init__(
            "fused",
            numbered_operands(len(shared)),
            by_name(reference),
            accepts={"cpu": any_shape},
            composition=lambda kernels, **operands: without_kernel(**operands),
        )
        self.function = function
        self.shared = shared
        self._points = points
        self._is_settled = unfused is None
        self._settled: dict[tuple[bool, ...], Settled] = {}

    def settled(self, shared: tuple[bool, ...]) -> Settled:
        if shared not in self._settled:
            shared_work, rest = self.function.split(shared)
            shared_in_rest = (True,) * len(shared_work.outputs) + (False,) * shared.count(False)
            op = Fused(SampleFunction(rest), shared_in_rest, points=self._points)
            self._settled[shared] = Settled(shared_work, op)
        return self._settled[shared]

    @functools.cached_property
    def compiled(self) -> Compiled:
        graph = self.function.flat
        operands = [SampleLayout(x.shape, batched=not shared) for x, shared in zip(graph.inputs, self.shared)]
        results = [SampleLayout(x.shape, batched=True) for x in graph.outputs]
        return Compiled(graph, operands, results, self._points)

    @property
    def saved_bytes(self) -> int:
        costly_values = self.settled(self.shared).op.function.costly_values
        return sum(x.size * x.dtype.itemsize for x in costly_values)

    @property
    def has_two_kinds_of_operand(self) -> bool:
        return True

    @functools.cached_property
    def _work(self) -> Work:
        return Work(self.function.graph)

    def work(self, site: Site, avals: Avals) -> Work:
        return self._work

    def results(self, site: Site, avals: Avals) -> Avals:
        outputs = self.function.graph.outputs
        return [meshes.typed_like(x.aval, avals[0]).update(weak_type=False) for x in outputs]

    def _takes_directly(self, site: Site, avals: Avals) -> bool:
        """Tells whether the op is settled, and each operand is shared or is per sample just as it expects."""
        if not self._is_settled:
            return False
        rank = site.batch_rank
        batch = batch_shape(avals, rank)
        for aval, shared in zip(avals, self.shared):
            expected_batch = (1,) * rank if shared else batch
            if aval.shape[:rank] != expected_batch:
                return False
        return True

    def _shared_in(self, site: Site, avals: Avals) -> tuple[bool, ...]:
        found = tuple(is_shared(aval, site.batch_rank) for aval in avals)
        is_one_sample = all(found)
        return self.shared if is_one_sample else found

    def _has_weights_for_each_sample(self, shared: Sequence[bool]) -> bool:
        """Tells whether a `vmap` runs over a large matrix that the samples were expected to share."""
        for sources, shape in self._work.factors:
            is_mapped = all(self.shared[i] for i in sources) and not all(shared[i] for i in sources)
            if is_mapped and is_large_matrix(shape):
                return True
        return False

    def exceeded_limit(self, site: Site, platform: str, avals: Avals) -> str | None:
        if self._takes_directly(site, avals):
            return self.compiled.refusal
        if any(aval.size == 0 for aval in avals):
            return "an empty array"
        shared = self._shared_in(site, avals)
        if self._has_weights_for_each_sample(shared):
            return "a matrix that differs between samples"
        return self.settled(shared).op.compiled.refusal

    def rewritten(self, site: Site, avals: Avals) -> ArrayFunction | None:
        if self._takes_directly(site, avals):
            return None
        rank = site.batch_rank
        batch = batch_shape(avals, rank)
        shared = self._shared_in(site, avals)
        shared_work, op = self.settled(shared)

        def run(*args: jax.Array) -> Sequence[jax.Array]:
            shared_args = []
            own_args = []
            for x, is_common in zip(args, shared):
                if is_common:
                    shared_args.append(x.reshape(x.shape[rank:]))
                else:
                    own_args.append(jnp.broadcast_to(x, batch + x.shape[rank:]))
            handed_over = sample_graph.evaluate(shared_work, *shared_args)
            operands = [jnp.expand_dims(x, range(rank)) for x in handed_over] + own_args
            return Site(op, op.operands, site.kernels, rank)(*operands)

        return run

    def native(self, site: Site) -> tuple[ArrayFunction, str]:
        return functools.partial(self.compiled, site.batch_rank), self.compiled.fingerprint

    def jvp(
        self, site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> ResultsAndTangents:
        avals = types_of(primals)
        # A function of many points takes its backward pass layer by layer, where each op cuts it into parts.
        if self._points > 1 or not gradients.expects_kernel(site, avals):
            return jvp_through(site.without_kernel, primals, tangents)
        rewritten = self.rewritten(site, avals)
        if rewritten:
            return jvp_through(rewritten, primals, tangents)

        linearisation = gradients.with_saved_values(site, self.function, self.shared, primals, tangents)
        if linearisation.saved:
            site = dataclasses.replace(site, op=_Saving(self, linearisation.saved))
        return linearisation.jvp(site, primals, tangents)


class _Saving(Fused):
    """Also returns the values that a backward pass reads. Nothing uses their derivatives."""

    def __init__(self, op: Fused, saved: Sequence[Value]) -> None:
        flat = op.function.flat
        saving = sample_graph.between(flat, flat.inputs, [*flat.outputs, *saved])

        def reference(*args: jax.Array) -> list[jax.Array]:
            # The flat graph has lost the custom rules, so the results must come from the op's own function.
            only_saved = sample_graph.between(flat, flat.inputs, saved)
            return op.function(*args) + sample_graph.evaluate(only_saved, *jax.lax.stop_gradient(args))

        super().__init__(SampleFunction(saving), op.shared, reference=reference)

    def exceeded_limit(self, site: Site, platform: str, avals: Avals) -> str | None:
        if not self._takes_directly(site, avals):
            return "a vmap around a gradient"
        return self.compiled.refusal

    def jvp(
        self, site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> ResultsAndTangents:
        return jvp_through(site.reference, primals, tangents)
