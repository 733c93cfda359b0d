"""Reverse mode in the kernel, for any op whose reference the fused kernel can express.

The op's tangent is one more op, which has no kernel: forward mode runs its reference. Its transpose runs
JAX's own transpose of the sample's function in the kernel. Both have the plain derivative as their reference,
so they can be batched and differentiated again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.interpreters import ad

from flaxlap._src.ir.graph import Value
from flaxlap._src.kernels.fused import sample_graph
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
    moving_positions,
    numbered_operands,
    obstacle,
    pull_back,
    types_of,
)

# Beyond this, the allocator maps fresh pages for each call, and touching them costs more than recomputing.
_MOST_SAVED_BYTES = 24 << 20


def expects_kernel(site: Site, avals: Avals) -> bool:
    """Tells whether the backward pass will run in the fused kernel, given that the platform is the default.

    The real platform is known only later. A wrong guess makes XLA repeat the forward pass, and nothing else.
    """
    if jax.default_backend() != "cpu":
        return False
    return not obstacle(site.kernels, avals, site, "cpu", with_gradient=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Linearisation:
    """The derivative of one use of an op, by some of its operands.

    Attributes:
        function: The op on one sample.
        moving: The positions of the operands that have tangents.
        saved: The values of the function that the forward pass keeps for the backward pass.
    """

    site: Site
    function: SampleFunction
    operands: Sequence[SampleLayout]
    results: Sequence[SampleLayout]
    moving: tuple[int, ...]
    saved: Sequence[Value] = ()
    # The ops are kept, because an eager call compiles again for each new one.
    _pullbacks: dict[tuple[int, ...], "_Pullback"] = dataclasses.field(default_factory=dict)

    @property
    def primal_count(self) -> int:
        """The number of arrays that come before the tangents or cotangents, in the derivative's ops."""
        return len(self.operands) + len(self.saved)

    @functools.cached_property
    def _pushforward(self) -> "_Pushforward":
        return _Pushforward(self)

    def jvp(
        self, forward: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> ResultsAndTangents:
        """Applies `forward`, which gives the op's results and then the saved values, and its derivative."""
        outputs = forward(*primals)
        results = outputs[: len(self.results)]
        saved = outputs[len(self.results) :]
        moving_tangents = [ad.instantiate_zeros(tangents[i]) for i in self.moving]
        op = self._pushforward
        return results, Site(op, op.operands, forward.kernels)(*primals, *saved, *moving_tangents)

    def pullback(self, live: tuple[int, ...]) -> "_Pullback":
        """Returns the op of the backward pass, which takes the cotangents of the results at `live`."""
        if live not in self._pullbacks:
            graph = self.function.backward(self.moving, live, self.saved)
            saved = [SampleLayout(x.shape, batched=True) for x in self.saved]
            cotangents = [self.results[i] for i in live]
            gradients = [self._gradient_layout(self.operands[i]) for i in self.moving]
            compiled = Compiled(graph, [*self.operands, *saved, *cotangents], gradients)
            self._pullbacks[live] = _Pullback(self, live, compiled)
        return self._pullbacks[live]

    def _gradient_layout(self, operand: SampleLayout) -> SampleLayout:
        """The kernel sums a gradient over all samples or over none, and leaves any other sum to XLA."""
        if operand.is_common:
            return operand
        result = self.results[0]
        if result.part_axis is None or operand.part_axis is not None:
            return operand._replace(batched=True)
        # The parts of an entry share this operand, so each gets a gradient of its own, along a new axis.
        parts = result.shape[result.part_axis]
        return SampleLayout((parts, *operand.shape), batched=True, part_axis=0)


class _Pushforward(Op):
    """Gives the tangents of an op's results, from its operands, the saved values and the moving tangents."""

    def __init__(self, linearisation: Linearisation) -> None:
        def push(*args: jax.Array) -> Sequence[jax.Array]:
            primals = args[: len(linearisation.operands)]
            tangents: list[Tangent] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in primals]
            for position, tangent in zip(linearisation.moving, args[linearisation.primal_count :]):
                tangents[position] = tangent
            _, result_tangents = jvp_through(linearisation.site.reference, primals, tangents)
            return result_tangents

        operands = numbered_operands(linearisation.primal_count + len(linearisation.moving))
        super().__init__(f"{linearisation.site.op.name}_tangent", operands, by_name(push), accepts={})
        self._linearisation = linearisation

    def results(self, site: Site, avals: Avals) -> Avals:
        return self._linearisation.site.results(avals[: len(self._linearisation.operands)])

    def work(self, site: Site, avals: Avals) -> None:
        """There is no kernel, and the reference repeats nothing."""

    def transpose(
        self, site: Site, cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
        if site.batch_rank or not live:
            return super().transpose(site, cotangents, *args)
        count = self._linearisation.primal_count
        op = self._linearisation.pullback(tuple(live))
        gradients = Site(op, op.operands, site.kernels)(*args[:count], *live.values())
        results: list[jax.Array | None] = [None] * count
        for gradient, tangent in zip(gradients, args[count:]):
            results.append(gradient if ad.is_undefined_primal(tangent) else None)
        return results


class _Pullback(Op):
    """Runs the backward pass. It takes the whole batch as one sample, since it sums over the batch."""

    def __init__(self, linearisation: Linearisation, live: tuple[int, ...], compiled: Compiled) -> None:
        def pull(*args: jax.Array) -> Sequence[jax.Array]:
            primals = args[: len(linearisation.operands)]
            cotangents = dict(zip(live, args[linearisation.primal_count :]))
            return pull_back(linearisation.site.reference, primals, linearisation.moving, cotangents)

        operands = numbered_operands(linearisation.primal_count + len(live))
        name = f"{linearisation.site.op.name}_backward"
        super().__init__(name, operands, by_name(pull), accepts={"cpu": any_shape})
        self._linearisation = linearisation
        self.compiled = compiled

    def results(self, site: Site, avals: Avals) -> Avals:
        return [avals[i].update(weak_type=False) for i in self._linearisation.moving]

    def work(self, site: Site, avals: Avals) -> None:
        """Under a `vmap` the reference runs, which repeats nothing."""

    def exceeded_limit(self, site: Site, platform: str, avals: Avals) -> str | None:
        return "a vmap around a gradient" if site.batch_rank else self.compiled.refusal

    def split_rank(self, site: Site) -> int:
        return self._linearisation.site.batch_rank

    def native(self, site: Site) -> tuple[ArrayFunction, str]:
        moving = self._linearisation.moving
        rank = self.split_rank(site)

        def run(*args: jax.Array) -> list[jax.Array]:
            gradients = self.compiled(rank, *args)
            return [_summed_like(gradient, args[i], rank) for gradient, i in zip(gradients, moving)]

        return run, f"{self.compiled.fingerprint} by {moving}"


def _summed_like(gradient: jax.Array, operand: jax.Array, batch_rank: int) -> jax.Array:
    """Sums a gradient over the parts and the batch axes that share its operand."""
    if gradient.ndim > operand.ndim:
        gradient = gradient.sum(batch_rank)
    shared_axes = [axis for axis in range(batch_rank) if gradient.shape[axis] != operand.shape[axis]]
    return gradient.sum(shared_axes, keepdims=True)


def _values_to_save(function: SampleFunction, moving: tuple[int, ...], samples: int) -> list[Value]:
    """Returns the costly values that the backward pass reads, or as many of the last ones as fit."""
    all_results = tuple(range(len(function.graph.outputs)))
    read = sample_graph.values_read(function.backward(moving, all_results, function.costly_values))
    saved = []
    room = _MOST_SAVED_BYTES
    for x in reversed(function.costly_values):
        if x not in read:
            continue
        room -= samples * x.size * x.dtype.itemsize
        if room < 0:
            break
        saved.append(x)
    return saved


def with_saved_values(
    site: Site,
    function: SampleFunction,
    shared: Sequence[bool],
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
) -> Linearisation:
    """Returns the derivative of a fused op, whose forward pass can keep values for the backward pass."""
    moving = moving_positions(tangents)
    samples = math.prod(batch_shape(primals, site.batch_rank))
    saved = _values_to_save(function, moving, samples) if isinstance(samples, int) else []
    graph = function.graph
    operands = [SampleLayout(x.shape, batched=not is_common) for x, is_common in zip(graph.inputs, shared)]
    results = [SampleLayout(x.shape, batched=True) for x in graph.outputs]
    return Linearisation(site, function, operands, results, moving, saved)


def _layout_in_parts(aval: jax.core.ShapedArray, rank: int, batched: bool, axis: int | None) -> SampleLayout:
    shape = aval.shape[rank:]
    differs_by_part = axis is not None and shape[axis] > 1
    return SampleLayout(shape, batched, axis if differs_by_part else None)


def _has_regular_batch(avals: Avals, rank: int) -> bool:
    """Tells whether each operand has all batch axes or none, and one sample of it has a known shape."""
    batch = batch_shape(avals, rank)
    for aval in avals:
        if not is_shared(aval, rank) and aval.shape[:rank] != batch:
            return False
        if not all(isinstance(size, int) for size in aval.shape[rank:]):
            return False
    return True


def by_parts(
    operand_axes: Mapping[str, int], result_axes: Sequence[int]
) -> Callable[[Site, Sequence[jax.Array], Sequence[Tangent]], ResultsAndTangents]:
    """Returns the jvp rule of an op that treats each position along some axis on its own.

    The backward kernel takes each such position, or part, as a sample. The arguments give that axis for the
    operands that have it, where it may have size 1, and for the results.
    """

    @functools.lru_cache(maxsize=256)
    def linearise(site: Site, avals: Avals, moving: tuple[int, ...]) -> Linearisation | None:
        rank = site.batch_rank
        operands = []
        part_types = []
        for name, aval in zip(site.names, avals):
            layout = _layout_in_parts(aval, rank, not is_shared(aval, rank), operand_axes.get(name))
            if name not in operand_axes and layout.batched and is_large_matrix(layout.shape):
                return None
            operands.append(layout)
            part_types.append(jax.ShapeDtypeStruct(layout.sample_shape, aval.dtype))
        if all(layout.is_common for layout in operands):
            return None  # There is only one sample.
        results = []
        for aval, axis in zip(site.results(avals), result_axes):
            results.append(_layout_in_parts(aval, rank, True, axis))

        jaxpr = sample_graph.traced(dataclasses.replace(site, batch_rank=0).reference, part_types)
        function = SampleFunction(sample_graph.from_jaxpr(jaxpr))
        linearisation = Linearisation(site, function, operands, results, moving)
        pullback = linearisation.pullback(tuple(range(len(results))))
        return None if pullback.compiled.refusal else linearisation

    def rule(site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> ResultsAndTangents:
        avals = types_of(primals)
        if _has_regular_batch(avals, site.batch_rank) and expects_kernel(site, avals):
            linearisation = linearise(site, avals, moving_positions(tangents))
            if linearisation:
                return linearisation.jvp(site, primals, tangents)
        return jvp_through(site.reference, primals, tangents)

    return rule
