"""An operation that has an XLA reference and may have native kernels, and the choice between them.

The calling convention: the attribute `operands` names the operands that are present, in their order. Every
operand and result has the same number of leading batch axes, one for each `vmap`. An operand that a batch
shares has size 1 there.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import meshes, trees, versions
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir import build
from flaxlap._src.kernels.runtime import library, self_check
from flaxlap._src.kernels.runtime.sharing import Work

MAX_BATCH_RANK = 4  # This equals kMaxBatchRank in batched.h.

Avals = Sequence[jax.core.ShapedArray]
Shapes = Mapping[str, Shape]  # The shapes of one sample's operands, by name.
Tangent = jax.Array | ad.Zero
ResultsAndTangents = tuple[Sequence[jax.Array], Sequence[Tangent]]
ArrayFunction = Callable[..., Sequence[jax.Array]]

# All ops bind this primitive. transforms.py has its rules.
kernel_p = Primitive("flaxlap_kernel")
kernel_p.multiple_results = True


def any_shape(shapes: Shapes) -> bool:
    return True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Describes an operation and its kernels. Most ops only fill in the fields, and override no method.

    Attributes:
        operands: The names of all operands that it may have, in their order.
        reference: Takes one sample's operands by name, and returns a tuple. It defines the op's results and
            their derivatives.
        accepts: Has an entry for each platform with a kernel, which tells whether that takes given shapes.
        has_run: Tells whether the CUDA kernel has run on real hardware at given shapes. If it has not, it
            needs kernels="native".
        on_tpu: The TPU kernel, as a function of the site and its operands.
        composition: Replaces the reference where no kernel runs. It takes `kernels` first, and calls other
            ops, which may have kernels there.
        derivative: A jvp rule, for an op whose backward pass has a kernel.
        checks: The shapes on which a GPU kernel is checked before its first use. They reach every tile size,
            and both aligned and ragged rows. If `has_run` is false for some shapes, one must be such.
        admissible: Turns normal random numbers into a valid value of the named operand, for those checks.
    """

    name: str
    operands: tuple[str, ...]
    reference: Callable[..., tuple[jax.Array, ...]]
    accepts: Mapping[str, Callable[[Shapes], bool]]
    has_run: Callable[[Shapes], bool] = any_shape
    on_tpu: ArrayFunction | None = None
    composition: Callable[..., tuple[jax.Array, ...]] | None = None
    derivative: Callable[["Site", Sequence[jax.Array], Sequence[Tangent]], ResultsAndTangents] | None = None
    checks: Sequence[Shapes] = ()
    admissible: Callable[[str, np.ndarray], np.ndarray] = lambda name, x: x

    def __post_init__(self) -> None:
        if "cpu" in self.accepts:
            library.register_early(self.name)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, kernels: str, **operands: jax.Array | None) -> tuple[jax.Array, ...]:
        """Applies the op to one sample. An operand that is None is absent."""
        assert operands.keys() <= set(self.operands), f"unknown operands among {list(operands)}"
        present = {}
        for name in self.operands:
            operand = operands.get(name)
            if operand is not None:
                present[name] = operand
        if obstacle(kernels, types_of(list(present.values()))):
            return self.reference(**present)
        site = Site(self, tuple(present), kernels)
        return tuple(site(*present.values()))

    @property
    def is_made_by_tracing(self) -> bool:
        """Whether each trace makes this op anew, so that it cannot be compared by identity."""
        return type(self) is not Op

    @property
    def has_two_kinds_of_operand(self) -> bool:
        """Whether the kernel takes only operands that all `vmap`s share, and operands that none does."""
        return False

    @property
    def saved_bytes(self) -> int:
        """The memory that one sample may keep for the backward pass, beside its operands and results."""
        return 0

    def results(self, site: "Site", avals: Avals) -> Avals:
        """Returns the types of one sample's results."""
        return traced_reference(site, avals).out_avals

    def work(self, site: "Site", avals: Avals) -> Work | None:
        """Returns the work of one sample, or None if no kernel ever runs on a batch of them."""
        return _work_of(traced_reference(site, avals))

    def exceeded_limit(self, site: "Site", platform: str, avals: Avals) -> str | None:
        """Says what the platform's kernel cannot do with operands of these types, if anything."""
        dtypes = {aval.dtype for aval in avals} - {np.dtype(bool), np.dtype("int32")}
        is_single = dtypes == {np.dtype("float32")}
        is_double = dtypes == {np.dtype("float64")} and platform != "tpu"
        if not is_single and not is_double:
            return "dtype " + " and ".join(sorted(map(str, dtypes)))
        if site.batch_rank > MAX_BATCH_RANK:
            return f"more than {MAX_BATCH_RANK} nested vmaps"
        accepts = self.accepts[_kernel_family(self, platform)]
        if not all(aval.size for aval in avals) or not accepts(site.shapes(avals)):
            return "shape"
        return None

    def rewritten(self, site: "Site", avals: Avals) -> ArrayFunction | None:
        """Returns an equal function to lower in this op's place, if its kernel needs the operands changed."""
        return None

    def split_rank(self, site: "Site") -> int:
        """Returns how many leading axes may be split over devices. A result of size 1 there is a sum."""
        return site.batch_rank

    def native(self, site: "Site") -> tuple[ArrayFunction, str] | None:
        """Returns a function that calls the kernel, and a hash of it, if the op has its own convention."""
        return None

    def jvp(
        self, site: "Site", primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> ResultsAndTangents:
        if self.derivative:
            return self.derivative(site, primals, tangents)
        return jvp_through(site.reference, primals, tangents)

    def transpose(
        self, site: "Site", cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        """Transposes the reference, which must be linear in the operands that are not given."""
        linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
        zeros = [ad.zeros_like_aval(args[i].aval) for i in linear]
        primals = trees.replaced(args, linear, zeros)
        all_cotangents = dict(enumerate(map(ad.instantiate_zeros, cotangents)))
        pulled = dict(zip(linear, pull_back(site.reference, primals, linear, all_cotangents)))
        return [pulled.get(i) for i in range(len(args))]


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an op."""

    op: Op
    names: tuple[str, ...]  # The operands that are present.
    kernels: str
    batch_rank: int = 0
    local: bool = False  # Whether this is one device's part of a call that is already split.

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        """Binds the op. JAX's caches hold a callable weakly, so an op that a trace made can be freed."""
        return list(kernel_p.bind(*varying_alike(args, args), site=self))

    def shapes(self, avals: Avals) -> Shapes:
        return {name: aval.shape[self.batch_rank :] for name, aval in zip(self.names, avals)}

    def results(self, avals: Avals) -> Avals:
        """Returns the types of the results, with their batch axes."""
        if not self.batch_rank:
            return self.op.results(self, avals)
        # The results take the outermost axis of an operand that has it in full, and split if any is.
        like = max(avals, key=lambda aval: (aval.shape[0] != 1, aval.sharding.spec[0] is not None))
        inner_site = dataclasses.replace(self, batch_rank=self.batch_rank - 1)
        inner_results = inner_site.results([versions.sample_type(aval) for aval in avals])
        return [versions.batch_type(aval, like) for aval in inner_results]

    def work(self, avals: Avals) -> Work | None:
        """Returns the work of one sample, from the types of the whole batch."""
        for _ in range(self.batch_rank):
            avals = [versions.sample_type(aval) for aval in avals]
        return self.op.work(dataclasses.replace(self, batch_rank=0), avals)

    def batched(self, fn: Callable[..., Any], *args: jax.Array) -> list[jax.Array]:
        """Maps `fn`, which takes one sample's operands by name, over the batch axes."""

        def over_axes(rank: int, *arrays: jax.Array) -> Any:
            if not rank:
                return fn(**dict(zip(self.names, arrays)))
            (size,) = batch_shape(arrays, 1)
            axes = [0 if x.shape[0] == size else None for x in arrays]
            operands = [jax.lax.squeeze(x, [0]) if axis is None else x for x, axis in zip(arrays, axes)]
            return jax.vmap(functools.partial(over_axes, rank - 1), axes)(*operands)

        return list(over_axes(self.batch_rank, *args))

    def reference(self, *args: jax.Array) -> list[jax.Array]:
        return self.batched(self.op.reference, *args)

    def without_kernel(self, *args: jax.Array) -> list[jax.Array]:
        """Computes the results without this op's kernel, but perhaps with those of smaller ops."""
        if self.op.composition is None:
            return self.reference(*args)
        return self.batched(functools.partial(self.op.composition, self.kernels), *args)


def obstacle(
    kernels: str,
    avals: Avals,
    site: Site | None = None,
    platform: str | None = None,
    *,
    lowering: mlir.LoweringRuleContext | None = None,
    with_gradient: bool = False,
) -> str | None:
    """Chooses between a kernel and XLA. Returns the reason for XLA, or None if the kernel is to run.

    JAX reveals the facts about a call in stages, and each stage asks here with what it knows:

    1. When the op is called, only the user's option and the types of one sample's operands are known.
    2. Each `vmap` gives a `site` with one more batch axis.
    3. Lowering gives the `platform` and its `lowering` context. Differentiation and `explain` come earlier,
       and ask with the platform that they expect. The former asks for a kernel `with_gradient`.
    """
    if kernels == "xla":
        return 'kernels="xla"'
    if site is None:
        # A kernel needs the arrays of one sample whole.
        is_split = any(meshes.is_split(aval) for aval in avals)
        return "an array that is split over an explicit mesh axis" if is_split else None

    op = site.op
    batches = [aval.shape[: site.batch_rank] for aval in avals]
    if platform is None:
        work = site.work(avals)
        is_wasted = work is not None and work.is_wasted(batches, op.has_two_kinds_of_operand)
        return "the kernel would repeat work that the samples share" if is_wasted else None

    if lowering and kernels == "auto" and versions.is_for_export(lowering):
        return "an exported program must load where flaxlap is missing or of another version"
    if platform != "tpu" and not library.is_loaded(platform, kernels):
        return f"no {platform} kernel library"
    if _kernel_family(op, platform) not in op.accepts:
        return f"no {platform} kernel"
    limit = op.exceeded_limit(site, platform, avals)
    if limit:
        return limit
    if lowering and not site.local and versions.partitioned_devices(lowering) is None:
        return "XLA cannot ask how to split the call over devices"
    if with_gradient:
        work = site.work(avals)
        if work is not None and not work.repays_weights(batches):
            return "too few samples to repay each thread's copy of the weights"

    shapes = site.shapes(avals)
    if kernels == "auto" and platform != "cpu":
        has_run = platform == "cuda" and op.has_run(shapes) and not self_check.has_old_cuda_device()
        if not has_run:
            return 'it has never run on this hardware, so it needs kernels="native"'
    if kernels == self_check.UNCHECKED:
        return None
    return self_check.obstacle(op, platform, avals[0].dtype, shapes)


def _kernel_family(op: Op, platform: str) -> str:
    """Returns the key of `op.accepts` for a platform. ROCm runs the CUDA sources, often with their limits."""
    return "cuda" if platform == "rocm" and "rocm" not in op.accepts else platform


def traced_reference(site: Site, avals: Avals) -> versions.Jaxpr:
    # The types of the results depend on these settings too.
    settings = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()
    return _traced_once(site, tuple(avals), settings)


@functools.lru_cache(maxsize=1024)
def _traced_once(site: Site, avals: Avals, settings: Hashable) -> versions.Jaxpr:
    return jax.make_jaxpr(site.reference)(*avals)


@functools.lru_cache(maxsize=1024)
def _work_of(jaxpr: versions.Jaxpr) -> Work:
    return Work(build.from_jaxpr(jaxpr))


def types_of(arrays: Sequence[jax.Array]) -> Avals:
    return tuple(jax.typeof(x) for x in arrays)


def batch_shape(arrays: Sequence[jax.Array | jax.core.ShapedArray], rank: int) -> Shape:
    return jax.lax.broadcast_shapes(*(x.shape[:rank] for x in arrays))


def is_split_over_devices(x: jax.Array) -> bool:
    """Tells whether one sample's array lies in pieces on an explicit mesh axis."""
    return meshes.is_split(jax.typeof(x))


def is_shared(x: jax.Array | jax.core.ShapedArray, rank: int) -> bool:
    """Tells whether all samples of a batch with `rank` axes share the operand `x`."""
    return x.shape[:rank] == (1,) * rank


def varying_alike(arrays: Sequence[jax.Array], like: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes `arrays` vary over every mesh axis over which one of `like` does, inside `shard_map`."""
    axes = frozenset().union(*map(versions.varying_mesh_axes, like))
    if not axes:
        return list(arrays)
    return [meshes.vary_over(x, axes) for x in arrays]


def add_batch_axis(args: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """Gives each of a batching rule's operands a leading batch axis, of size 1 if it had none."""
    return [jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]


def numbered_operands(count: int) -> tuple[str, ...]:
    """Returns names for the operands of an op that has no meaningful ones."""
    return tuple(f"x{i}" for i in range(count))


def by_name(fn: ArrayFunction) -> Callable[..., tuple[jax.Array, ...]]:
    """Turns a function of positional arrays into the reference of an op with numbered operands."""

    def reference(**operands: jax.Array) -> tuple[jax.Array, ...]:
        args = [operands[name] for name in numbered_operands(len(operands))]
        return tuple(fn(*args))

    return reference


def moving_positions(tangents: Sequence[Any]) -> tuple[int, ...]:
    """Returns the positions of the tangents that are not symbolic zeros."""
    return tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, (ad.Zero, SymbolicZero)))


def jvp_through(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Gives a primitive's jvp from a function that equals it. Zero tangents stay symbolic."""
    moving = moving_positions(tangents)

    def of_moving(*moved: Any) -> Any:
        return fn(*trees.replaced(primals, moving, moved))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def pull_back(
    fn: ArrayFunction, primals: Sequence[jax.Array], moving: Sequence[int], cotangents: dict[int, jax.Array]
) -> list[jax.Array]:
    """Returns the cotangents of the operands at the positions `moving`, from those of some results."""

    def chosen_results(*moved: jax.Array) -> list[jax.Array]:
        results = fn(*trees.replaced(primals, moving, moved))
        return [results[i] for i in cotangents]

    _, pull = jax.vjp(chosen_results, *(primals[i] for i in moving))
    return list(pull(list(cotangents.values())))


# This op has no kernel. It is bound under kernels="native", so that a platform with no library always raises.
require_library = Op("require_library", ("x",), lambda x: (x,), accepts={})
