"""Reverse mode in the kernel, for any op whose reference the fused kernel can express.

The op's tangent is one more op, which has no kernel: forward mode runs its reference. Its transpose runs
JAX's own transpose of the sample's jaxpr in the kernel. Both have the plain derivative as their reference,
so they can be batched and differentiated again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import ad

from flaxlap._src.kernels.fused import jaxprs
from flaxlap._src.kernels.fused.compiled import Compiled, batch_shape, is_shared
from flaxlap._src.kernels.runtime.op import Avals, Op, Pair, Site, Tangent, jvp_through, positional, pull_back
from flaxlap._src.versions import Jaxpr

# Beyond this, the allocator maps fresh pages for each call, and touching them costs more than recomputing.
_MOST_SAVED_BYTES = 24 << 20


def _zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def is_worthwhile(site: Site, avals: Avals) -> bool:
    """The platform is known only later. A wrong guess makes XLA repeat the forward pass, and nothing else."""
    return jax.default_backend() == "cpu" and not site.obstacle("cpu", avals)


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """Of one use of an op, by some of its operands."""

    site: Site
    jaxpr: Jaxpr  # of one sample
    shared: tuple[bool, ...]
    moving: tuple[int, ...]
    saved: dict[int, jax.ShapeDtypeStruct]

    @property
    def known(self) -> int:
        """How many arrays come before the tangents or cotangents."""
        return len(self.shared) + len(self.saved)


class _Tangent(Op):
    def __init__(self, derivative: _Derivative) -> None:
        def push(*args: jax.Array) -> Sequence[jax.Array]:
            primals, moved = (
                args[: len(derivative.shared)],
                dict(zip(derivative.moving, args[derivative.known :])),
            )
            tangents = [moved.get(i, _zero_tangent(x)) for i, x in enumerate(primals)]
            return jvp_through(derivative.site.reference, primals, tangents)[1]

        super().__init__(
            f"{derivative.site.op.name}_tangent",
            *positional(push, derivative.known + len(derivative.moving)),
            {},
        )
        self._derivative = derivative

    def results(self, avals: Avals) -> Avals:
        return self._derivative.site.results(avals[: len(self._derivative.shared)])

    def transpose(
        self, site: Site, cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        derivative = self._derivative
        live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
        if site.batch_rank or not live:
            return super().transpose(site, cotangents, *args)
        op = _Backward(derivative, tuple(live))
        pulled = Site(op, op.operands, site.kernels).bind(*args[: derivative.known], *live.values())
        wanted = map(ad.is_undefined_primal, args[derivative.known :])
        return [None] * derivative.known + [x if is_wanted else None for x, is_wanted in zip(pulled, wanted)]


class _Backward(Op):
    """Takes the whole batch as one sample, since it sums over it."""

    def __init__(self, derivative: _Derivative, live: tuple[int, ...]) -> None:
        def pull(*args: jax.Array) -> Sequence[jax.Array]:
            cotangents = dict(zip(live, args[derivative.known :]))
            return pull_back(
                derivative.site.reference, args[: len(derivative.shared)], derivative.moving, cotangents
            )

        super().__init__(
            f"{derivative.site.op.name}_backward", *positional(pull, derivative.known + len(live)), {}
        )
        self._derivative, self._live = derivative, live

    @functools.cached_property
    def _compiled(self) -> Compiled:
        d = self._derivative
        shared = [*d.shared, *[False] * (len(d.saved) + len(self._live))]
        return Compiled(
            jaxprs.backward(d.jaxpr, d.moving, self._live, d.saved), shared, [d.shared[i] for i in d.moving]
        )

    def results(self, avals: Avals) -> Avals:
        return [avals[i].update(weak_type=False) for i in self._derivative.moving]

    def refusal(self, site: Site, platform: str, avals: Avals) -> str | None:
        if platform != "cpu":
            return f"no {platform} kernel"
        return "a vmap around a gradient" if site.batch_rank else self._compiled.refusal

    def split_rank(self, site: Site) -> int:
        return self._derivative.site.batch_rank

    def native(self, site: Site) -> tuple[Callable[..., Sequence[jax.Array]], str]:
        return functools.partial(self._compiled, self.split_rank(site)), self._compiled.fingerprint


def _worth_saving(jaxpr: Jaxpr, moving: Sequence[int], samples: int) -> dict[int, jax.ShapeDtypeStruct]:
    """The costly values that the backward pass reads, or as many of the last ones as fit."""
    results = len(jaxpr.out_avals)
    costly = dict(enumerate(jaxprs.types(jaxprs.saving(jaxpr).out_avals[results:])))
    read = jaxprs.is_read(jaxprs.backward(jaxpr, moving, range(results), costly))[len(jaxpr.in_avals) :]
    saved, room = {}, _MOST_SAVED_BYTES
    for i, value in reversed(costly.items()):
        if read[i] and (room := room - samples * value.size * value.dtype.itemsize) >= 0:
            saved[i] = value
    return saved


def jvp_with_native_transpose(
    site: Site,
    jaxpr: Jaxpr,
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    saving: Callable[[Sequence[int]], Site] | None = None,
) -> Pair:
    """`jaxpr` is the op on one sample. `saving` gives a site that also returns some of its costly values."""
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    samples = math.prod(batch_shape(primals, site.batch_rank))
    saved = _worth_saving(jaxpr, moving, samples) if saving and isinstance(samples, int) else {}
    results = (saving([*saved]) if saving and saved else site).bind(*primals)
    count = len(results) - len(saved)
    op = _Tangent(
        _Derivative(site, jaxpr, tuple(is_shared(x, site.batch_rank) for x in primals), moving, saved)
    )
    moved = Site(op, op.operands, site.kernels).bind(
        *primals, *results[count:], *(tangents[i] for i in moving)
    )
    return results[:count], moved
