"""The op that runs a jaxpr on each sample of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import meshes
from flaxlap._src.kernels.fused import gradients, jaxprs
from flaxlap._src.kernels.fused.compiled import Compiled, batch_shape, is_large_matrix, is_shared
from flaxlap._src.kernels.fused.rows import Layout
from flaxlap._src.kernels.runtime.op import Avals, Op, Pair, Site, Tangent, jvp_through, positional
from flaxlap._src.kernels.runtime.sharing import Work
from flaxlap._src.versions import Jaxpr


class Fused(Op):
    """Until it is lowered or differentiated, the op does not know which operands the samples share.

    It then rewrites itself: XLA does the work that is the same for all, and a settled op does the rest.
    Before that, `shared` is a guess, which stands if there is only one sample. `unfused` is the same
    function, but may call other ops.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        shared: tuple[bool, ...],
        unfused: Callable[..., Sequence[jax.Array]] | None = None,
    ) -> None:
        names, reference = positional(functools.partial(jaxprs.evaluate, jaxpr), len(jaxpr.in_avals))
        _, composition = positional(unfused or functools.partial(jaxprs.evaluate, jaxpr), len(names))
        super().__init__(
            "fused", names, reference, {}, composition=lambda _, **operands: composition(**operands)
        )
        self.jaxpr, self.shared, self._is_settled = jaxpr, shared, unfused is None
        self.settled = functools.cache(self._settled)

    def _settled(self, shared: tuple[bool, ...]) -> tuple[Jaxpr, "Fused", list[int]]:
        common, rest, own = jaxprs.without_shared_work(self.jaxpr, shared)
        return common, Fused(rest, (True,) * len(common.out_avals) + (False,) * len(own)), own

    def inlined(self) -> Jaxpr:
        return jaxprs.flattened(self.jaxpr, jaxprs.EVERYTHING)

    @functools.cached_property
    def compiled(self) -> Compiled:
        operands = [Layout(aval.shape, not shared) for aval, shared in zip(self.jaxpr.in_avals, self.shared)]
        return Compiled(self.inlined(), operands, [Layout(aval.shape, True) for aval in self.jaxpr.out_avals])

    @property
    def saved_bytes(self) -> int:
        own = self.settled(self.shared)[1].jaxpr
        return sum(x.size * x.dtype.itemsize for x in jaxprs.saving(own).out_avals[len(own.out_avals) :])

    @functools.cached_property
    def _work(self) -> Work:
        return Work(self.jaxpr)

    def work(self, site: Site, avals: Avals) -> Work:
        return self._work

    @property
    def has_two_kinds_of_operand(self) -> bool:
        return True

    def _fits(self, site: Site, avals: Avals) -> bool:
        rank, batch = site.batch_rank, batch_shape(avals, site.batch_rank)
        return self._is_settled and all(
            is_shared(aval, rank) if shared else aval.shape[:rank] == batch
            for aval, shared in zip(avals, self.shared)
        )

    def _shared_in(self, site: Site, avals: Avals) -> tuple[bool, ...]:
        found = tuple(is_shared(aval, site.batch_rank) for aval in avals)
        return self.shared if all(found) else found

    def _has_weights_for_each_sample(self, shared: Sequence[bool]) -> bool:
        """Whether a `vmap` runs over a large matrix that the samples were expected to share."""
        for sources, shape in self._work.factors:
            is_mapped = all(self.shared[i] for i in sources) and not all(shared[i] for i in sources)
            if is_mapped and is_large_matrix(shape):
                return True
        return False

    def refusal(self, site: Site, platform: str, avals: Avals) -> str | None:
        shared = self._shared_in(site, avals)
        if platform != "cpu":
            return f"no {platform} kernel"
        if self._fits(site, avals):
            return self.compiled.refusal
        if any(aval.size == 0 for aval in avals):
            return "an empty array"
        if self._has_weights_for_each_sample(shared):
            return "a matrix that differs between samples"
        return self.settled(shared)[1].compiled.refusal

    def rewritten(self, site: Site, avals: Avals) -> Callable[..., Sequence[jax.Array]] | None:
        if self._fits(site, avals):
            return None
        rank, batch = site.batch_rank, batch_shape(avals, site.batch_rank)
        shared = self._shared_in(site, avals)
        common, rest, own = self.settled(shared)

        def run(*args: jax.Array) -> Sequence[jax.Array]:
            handed = jaxprs.evaluate(
                common, *(x.reshape(x.shape[rank:]) for x, is_common in zip(args, shared) if is_common)
            )
            operands = [jnp.expand_dims(x, range(rank)) for x in handed]
            operands += [jnp.broadcast_to(args[i], batch + args[i].shape[rank:]) for i in own]
            return Site(rest, rest.operands, site.kernels, rank)(*operands)

        return run

    def native(self, site: Site) -> tuple[Callable[..., Sequence[jax.Array]], str]:
        return functools.partial(self.compiled, site.batch_rank), self.compiled.fingerprint

    def results(self, avals: Avals) -> Avals:
        return [meshes.typed_like(aval, avals[0]) for aval in self.jaxpr.out_avals]

    def jvp(self, site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> Pair:
        avals = [*map(jax.typeof, primals)]
        if not gradients.is_worthwhile(site, avals):
            return jvp_through(site.without_kernel, primals, tangents)
        if rewritten := self.rewritten(site, avals):
            return jvp_through(rewritten, primals, tangents)

        def saving(saved: Sequence[int]) -> Site:
            return dataclasses.replace(site, op=_Saving(self, saved))

        return gradients.jvp_with_saved_values(site, self.jaxpr, self.shared, primals, tangents, saving)


class _Saving(Fused):
    """Also returns the values that a backward pass reads. Nothing uses their derivatives."""

    def __init__(self, op: Fused, saved: Sequence[int]) -> None:
        self._flat = jaxprs.saving(op.jaxpr, saved)  # has lost the custom rules

        def both(*args: jax.Array) -> list[jax.Array]:
            results = jaxprs.evaluate(op.jaxpr, *args)
            return results + jaxprs.evaluate(self._flat, *jax.lax.stop_gradient(args))[len(results) :]

        super().__init__(jaxprs.traced(both, jaxprs.types(op.jaxpr.in_avals)), op.shared)

    def inlined(self) -> Jaxpr:
        return self._flat

    def jvp(self, site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> Pair:
        return jvp_through(site.reference, primals, tangents)

    def rewritten(self, site: Site, avals: Avals) -> None:
        return None

    def refusal(self, site: Site, platform: str, avals: Avals) -> str | None:
        return (
            super().refusal(site, platform, avals) if self._fits(site, avals) else "a vmap around a gradient"
        )
