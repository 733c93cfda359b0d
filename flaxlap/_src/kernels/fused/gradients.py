"""Reverse mode in the kernel, for any op whose reference the fused kernel can express.

The op's tangent is one more op, which has no kernel: forward mode runs its reference. Its transpose runs
JAX's own transpose of the sample's jaxpr in the kernel. Both have the plain derivative as their reference,
so they can be batched and differentiated again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from flaxlap._src.kernels.fused import jaxprs
from flaxlap._src.kernels.fused.compiled import Compiled, batch_shape, is_large_matrix, is_shared
from flaxlap._src.kernels.fused.rows import Layout
from flaxlap._src.kernels.runtime.op import Avals, Op, Pair, Site, Tangent, jvp_through, positional, pull_back
from flaxlap._src.versions import Jaxpr

# Beyond this, the allocator maps fresh pages for each call, and touching them costs more than recomputing.
_MOST_SAVED_BYTES = 24 << 20
# Each thread copies the weights and sums a gradient of its own. Once the weights outgrow the cache, the
# forward pass must use each of them so many times to repay that.
_MOST_WEIGHTS_IN_CACHE = 1 << 19
_LEAST_USES_OF_A_WEIGHT = 512


def _zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _repays_its_weights(site: Site, avals: Avals) -> bool:
    rank = site.batch_rank
    weights = sum(aval.size for aval in avals if is_shared(aval, rank) and aval.ndim == rank + 2)
    if jax.export.is_symbolic_dim(weights) or weights <= _MOST_WEIGHTS_IN_CACHE:
        return True
    work = site.work(avals)
    return work is None or work.cost(batch_shape(avals, rank)) >= _LEAST_USES_OF_A_WEIGHT * weights


def is_worthwhile(site: Site, avals: Avals) -> bool:
    """The platform is known only later. A wrong guess makes XLA repeat the forward pass, and nothing else."""
    if jax.default_backend() != "cpu" or site.obstacle("cpu", avals):
        return False
    return _repays_its_weights(site, avals)


class Backward(NamedTuple):
    """An op's backward pass where the fused kernel does not run."""

    serves: Callable[[Sequence[str], Sequence[str]], bool]  # these operands, of which those move
    pull: Callable[..., Mapping[str, jax.Array]]  # (kernels, cotangents, **operands) of one sample


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """Of one use of an op, by some of its operands."""

    site: Site
    jaxpr: Jaxpr  # of one sample
    operands: Sequence[Layout]
    results: Sequence[Layout]
    moving: tuple[int, ...]
    saved: dict[int, jax.ShapeDtypeStruct]
    elsewhere: Backward | None = None
    # An eager call compiles again for each new op.
    _backward: dict[tuple[int, ...], "_Backward"] = dataclasses.field(default_factory=dict)

    @property
    def known(self) -> int:
        """How many arrays come before the tangents or cotangents."""
        return len(self.operands) + len(self.saved)

    def _gradient(self, operand: Layout) -> Layout:
        """The kernel sums over all samples or over none, and leaves other sums to XLA."""
        first = self.results[0]
        if operand.is_common or first.part_axis is None or operand.part_axis is not None:
            return operand._replace(batched=not operand.is_common)
        return Layout((first.shape[first.part_axis], *operand.shape), True, 0)

    def by_other_ops(self, primals: Sequence[jax.Array], cotangents: dict[int, jax.Array]) -> list[jax.Array]:
        site, backward = self.site, self.elsewhere
        if backward is None:
            return pull_back(site.without_kernel, primals, self.moving, cotangents)
        results = site.results([*map(jax.typeof, primals)])
        pulls = {f"result {i}": cotangents.get(i, jnp.zeros(x.shape, x.dtype)) for i, x in enumerate(results)}

        def one(**named: jax.Array) -> list[jax.Array]:
            found = backward.pull(site.kernels, [*map(named.pop, pulls)], **named)
            return [found[site.names[i]] for i in self.moving]

        pulled = dataclasses.replace(site, names=(*site.names, *pulls)).batched(
            one, *primals, *pulls.values()
        )
        return [_summed_like(x, primals[i], site.batch_rank) for i, x in zip(self.moving, pulled)]

    @functools.cached_property
    def _tangent(self) -> "_Tangent":
        return _Tangent(self)

    def backward(self, live: tuple[int, ...]) -> "_Backward":
        """The backward pass, from the cotangents of these results."""
        if live not in self._backward:
            saved = [Layout(x.shape, True) for x in self.saved.values()]
            compiled = Compiled(
                jaxprs.backward(self.jaxpr, self.moving, live, self.saved),
                [*self.operands, *saved, *(self.results[i] for i in live)],
                [self._gradient(self.operands[i]) for i in self.moving],
            )
            self._backward[live] = _Backward(self, live, compiled)
        return self._backward[live]

    def apply(self, forward: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> Pair:
        """`forward` gives the op's results, and then the saved values."""
        results, count, op = forward(*primals), len(self.results), self._tangent
        moving = [ad.instantiate_zeros(tangents[i]) for i in self.moving]
        return results[:count], Site(op, op.operands, forward.kernels)(*primals, *results[count:], *moving)


class _Tangent(Op):
    def __init__(self, derivative: _Derivative) -> None:
        def push(*args: jax.Array) -> Sequence[jax.Array]:
            primals, moved = (
                args[: len(derivative.operands)],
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
        return self._derivative.site.results(avals[: len(self._derivative.operands)])

    def work(self, site: Site, avals: Avals) -> None:
        """There is no kernel, and the reference repeats nothing."""

    def transpose(
        self, site: Site, cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        derivative = self._derivative
        live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
        if site.batch_rank or not live:
            return super().transpose(site, cotangents, *args)
        op = derivative.backward(tuple(live))
        pulled = Site(op, op.operands, site.kernels)(*args[: derivative.known], *live.values())
        wanted = map(ad.is_undefined_primal, args[derivative.known :])
        return [None] * derivative.known + [x if is_wanted else None for x, is_wanted in zip(pulled, wanted)]


class _Backward(Op):
    """Takes the whole batch as one sample, since it sums over it."""

    def __init__(self, derivative: _Derivative, live: tuple[int, ...], compiled: Compiled) -> None:
        def pull(*args: jax.Array) -> Sequence[jax.Array]:
            cotangents = dict(zip(live, args[derivative.known :]))
            return pull_back(
                derivative.site.reference, args[: len(derivative.operands)], derivative.moving, cotangents
            )

        def composition(_: str, **named: jax.Array) -> tuple[jax.Array, ...]:
            args = [named[name] for name in names]
            cotangents = dict(zip(live, args[derivative.known :]))
            return tuple(derivative.by_other_ops(args[: len(derivative.operands)], cotangents))

        names, reference = positional(pull, derivative.known + len(live))
        own = composition if derivative.site.kernels == "native" else None
        super().__init__(f"{derivative.site.op.name}_backward", names, reference, {}, composition=own)
        self._derivative, self.compiled = derivative, compiled

    def results(self, avals: Avals) -> Avals:
        return [avals[i].update(weak_type=False) for i in self._derivative.moving]

    def work(self, site: Site, avals: Avals) -> None:
        """Under a `vmap` the reference runs, which repeats nothing."""

    def refusal(self, site: Site, platform: str, avals: Avals) -> str | None:
        if platform != "cpu":
            return f"no {platform} kernel"
        return "a vmap around a gradient" if site.batch_rank else self.compiled.refusal

    def split_rank(self, site: Site) -> int:
        return self._derivative.site.batch_rank

    def native(self, site: Site) -> tuple[Callable[..., Sequence[jax.Array]], str]:
        compiled, rank = self.compiled, self.split_rank(site)

        def run(*args: jax.Array) -> list[jax.Array]:
            wanted = [args[i] for i in self._derivative.moving]
            return [_summed_like(x, like, rank) for x, like in zip(compiled(rank, *args), wanted)]

        return run, f"{compiled.fingerprint} by {self._derivative.moving}"


def _summed_like(x: jax.Array, like: jax.Array, batch_rank: int) -> jax.Array:
    x = x.sum(batch_rank) if x.ndim > like.ndim else x
    return x.sum([axis for axis in range(batch_rank) if x.shape[axis] != like.shape[axis]], keepdims=True)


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


def _moving(tangents: Sequence[Tangent]) -> tuple[int, ...]:
    return tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))


def jvp_with_saved_values(
    site: Site,
    jaxpr: Jaxpr,
    shared: Sequence[bool],
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    saving: Callable[[Sequence[int]], Site],
) -> Pair:
    """`jaxpr` is the op on one sample. `saving` gives a site that also returns some of its costly values."""
    moving, rank = _moving(tangents), site.batch_rank
    samples = math.prod(batch_shape(primals, rank))
    saved = _worth_saving(jaxpr, moving, samples) if isinstance(samples, int) else {}
    operands = [Layout(x.shape[rank:], not is_common) for x, is_common in zip(primals, shared)]
    derivative = _Derivative(
        site, jaxpr, operands, [Layout(x.shape, True) for x in jaxpr.out_avals], moving, saved
    )
    return derivative.apply(saving([*saved]) if saved else site, primals, tangents)


def by_parts(
    operand_axes: Mapping[str, int], result_axes: Sequence[int], backward: Backward | None = None
) -> Callable[[Site, Sequence[jax.Array], Sequence[Tangent]], Pair]:
    """The jvp rule of an op that treats each index along these axes, of size 1 if shared, on its own."""

    @functools.lru_cache(maxsize=256)
    def derivative(site: Site, avals: Avals, moving: tuple[int, ...]) -> _Derivative | None:
        rank = site.batch_rank

        def layout(x: jax.core.ShapedArray, batched: bool, axis: int | None) -> Layout:
            return Layout(
                x.shape[rank:], batched, axis if axis is not None and x.shape[rank + axis] > 1 else None
            )

        operands = [
            layout(x, not is_shared(x, rank), operand_axes.get(name)) for name, x in zip(site.names, avals)
        ]
        for name, operand in zip(site.names, operands):
            if name not in operand_axes and operand.batched and is_large_matrix(operand.shape):
                return None
        results = [layout(x, True, axis) for x, axis in zip(site.results(avals), result_axes)]
        one = [jax.ShapeDtypeStruct(own.sample_shape, x.dtype) for own, x in zip(operands, avals)]
        jaxpr = jaxprs.traced(dataclasses.replace(site, batch_rank=0).reference, one)
        is_served = backward and backward.serves(site.names, [site.names[i] for i in moving])
        found = _Derivative(site, jaxpr, operands, results, moving, {}, backward if is_served else None)
        is_single = all(x.is_common for x in operands)
        return None if is_single or found.backward(tuple(range(len(results)))).compiled.refusal else found

    def rule(site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> Pair:
        avals, rank = tuple(map(jax.typeof, primals)), site.batch_rank
        whole = all(is_shared(x, rank) or x.shape[:rank] == batch_shape(avals, rank) for x in avals)
        known = all(isinstance(size, int) for x in avals for size in x.shape[rank:])
        if (
            whole
            and known
            and (is_worthwhile(site, avals) or (backward and site.expects_accelerator))
            and (found := derivative(site, avals, _moving(tangents)))
        ):
            return found.apply(site, primals, tangents)
        return jvp_through(
            site.without_kernel if site.expects_accelerator else site.reference, primals, tangents
        )

    return rule
