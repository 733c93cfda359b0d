"""An operation that has an XLA reference and may have native kernels.

The calling convention: the attribute `operands` names the operands that are present, in their order. Every
operand and result has the same number of leading batch axes, one for each `vmap`. An operand that a batch
shares has size 1 there.
"""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import meshes, programs, trees, versions
from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.runtime import library, partition, self_check
from flaxlap._src.kernels.runtime.sharing import Work

MAX_BATCH_RANK = 4  # kMaxBatchRank in batched.h
_WIDE_DTYPES = (np.dtype("float64"), np.dtype("complex128"), np.dtype("int64"))

Avals = Sequence[jax.core.ShapedArray]
Tangent = jax.Array | ad.Zero
Pair = tuple[Sequence[jax.Array], Sequence[Tangent]]  # results and their tangents


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Most ops only fill in the fields. The methods are there for the few that must differ."""

    name: str
    operands: tuple[str, ...]
    # Takes one sample's operands by name, and returns a tuple. Its derivatives are the op's.
    reference: Callable[..., tuple[jax.Array, ...]]
    # For each platform with a kernel: whether it takes these shapes, without batch axes.
    accepts: Mapping[str, Callable[[Mapping[str, Shape]], bool]]
    # Whether the CUDA kernel has run on real hardware at these shapes. If not, it needs kernels="native".
    has_run: Callable[[Mapping[str, Shape]], bool] = lambda shapes: True
    # The TPU kernel, as a function of the site and its operands.
    on_tpu: Callable[..., Sequence[jax.Array]] | None = None
    # Used in place of the reference where there is no kernel; takes `kernels` first and calls other ops.
    composition: Callable[..., tuple[jax.Array, ...]] | None = None

    # A jvp rule, for an op whose backward pass has a kernel.
    derivative: Callable[["Site", Sequence[jax.Array], Sequence[Tangent]], Pair] | None = None
    # Shapes of one sample's operands on which a GPU kernel is checked before its first use. They reach every
    # tile size, and both aligned and ragged rows. If `has_run` is false for some shapes, one must be such.
    checks: Sequence[Mapping[str, Shape]] = ()
    # Turns normal random numbers into a valid value of the named operand, for those checks.
    admissible: Callable[[str, np.ndarray], np.ndarray] = lambda name, x: x

    def __post_init__(self) -> None:
        if "cpu" in self.accepts:
            library.register_early(self.name)

    @property
    def is_made_by_tracing(self) -> bool:
        """Such an op is a new object in each trace."""
        return type(self) is not Op

    def __repr__(self) -> str:
        return self.name

    def __call__(self, kernels: str, **operands: jax.Array | None) -> tuple[jax.Array, ...]:
        present = {name: x for name in self.operands if (x := operands.pop(name, None)) is not None}
        assert not operands, f"unknown operands {[*operands]}"
        if kernels == "xla" or any(map(is_split_over_devices, present.values())):
            return self.reference(**present)
        return tuple(Site(self, tuple(present), kernels)(*present.values()))

    def results(self, avals: Avals) -> Avals | None:
        """The types of one sample's results, if they are known without tracing the reference."""
        return None

    def work(self, site: "Site", avals: Avals) -> Work | None:
        """The work of one sample with operands of these types, if a kernel may run on a batch of them."""
        return _work_of(_traced_reference(site, avals))

    @property
    def has_two_kinds_of_operand(self) -> bool:
        """Whether the kernel takes only operands that all `vmap`s share, and operands that none does."""
        return False

    @property
    def saved_bytes(self) -> int:
        """What one sample may keep for the backward pass, beside the operands and results."""
        return 0

    def refusal(self, site: "Site", platform: str, avals: Avals) -> str | None:
        # ROCm runs the CUDA sources.
        accepts = self.accepts.get(platform, self.accepts.get("cuda") if platform == "rocm" else None)
        if accepts is None:
            return f"no {platform} kernel"
        dtypes = {aval.dtype for aval in avals} - {np.dtype(bool), np.dtype("int32")}
        if dtypes != {np.dtype("float32")} and (dtypes != {np.dtype("float64")} or platform == "tpu"):
            return "dtype " + " and ".join(sorted(map(str, dtypes)))
        if site.batch_rank > MAX_BATCH_RANK:
            return f"more than {MAX_BATCH_RANK} nested vmaps"
        shapes = {name: aval.shape[site.batch_rank :] for name, aval in zip(site.names, avals)}
        if not all(aval.size for aval in avals) or not accepts(shapes):
            return "shape"
        has_run = platform == "cpu" or (
            platform == "cuda" and self.has_run(shapes) and not self_check.has_old_cuda_device()
        )
        if site.kernels == "auto" and not has_run:
            return 'it has never run on this hardware, so it needs kernels="native"'
        if site.kernels == self_check.UNCHECKED:
            return None
        return self_check.obstacle(self, platform, dtypes.pop(), shapes)

    def rewritten(self, site: "Site", avals: Avals) -> Callable[..., Sequence[jax.Array]] | None:
        """An equal function to lower in this op's place."""
        return None

    def split_rank(self, site: "Site") -> int:
        """How many leading axes may be split over devices. A result of size 1 there is a sum along it."""
        return site.batch_rank

    def native(self, site: "Site") -> tuple[Callable[..., Sequence[jax.Array]], str] | None:
        """A function that calls the kernel, and a hash of it, for an op with a convention of its own."""
        return None

    def jvp(self, site: "Site", primals: Sequence[jax.Array], tangents: Sequence[Tangent]) -> Pair:
        return (
            self.derivative(site, primals, tangents)
            if self.derivative
            else jvp_through(site.reference, primals, tangents)
        )

    def transpose(
        self, site: "Site", cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        """For an op that is linear in the operands that are not given."""
        linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
        zeros = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in args]
        pulled = pull_back(
            site.reference, zeros, linear, dict(enumerate(map(ad.instantiate_zeros, cotangents)))
        )
        return [dict(zip(linear, pulled)).get(i) for i in range(len(args))]


def is_split_over_devices(x: jax.Array) -> bool:
    """Whether one sample's array lies in pieces on an explicit mesh axis. A kernel needs it whole."""
    return meshes.is_split(jax.typeof(x))


def positional(
    fn: Callable[..., Sequence[jax.Array]], count: int
) -> tuple[tuple[str, ...], Callable[..., tuple[jax.Array, ...]]]:
    """The operands and the reference of an op, from a function of `count` arrays."""
    names = tuple(f"x{i}" for i in range(count))
    return names, lambda **operands: tuple(fn(*(operands[name] for name in names)))


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an op."""

    op: Op
    names: tuple[str, ...]
    kernels: str
    batch_rank: int = 0
    local: bool = False  # already split over devices

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        """Binds the op. JAX's caches hold a callable weakly, so an op that a trace made can be freed."""
        axes = frozenset().union(*map(versions.varying_mesh_axes, args))
        return list(kernel_p.bind(*(meshes.vary_over(x, axes) for x in args), site=self))

    @property
    def expects_accelerator(self) -> bool:
        """Whether to differentiate for an accelerator's kernels. A wrong guess costs only time."""
        return self.kernels == "native" and jax.default_backend() != "cpu"

    def results(self, avals: Avals) -> Avals:
        if not self.batch_rank:
            return self.op.results(avals) or _traced_reference(self, avals).out_avals
        like = max(avals, key=lambda aval: (aval.shape[0] != 1, aval.sharding.spec[0] is not None))
        inner = dataclasses.replace(self, batch_rank=self.batch_rank - 1)
        return [
            versions.batch_type(aval, like) for aval in inner.results([*map(versions.sample_type, avals)])
        ]

    def work(self, avals: Avals) -> Work | None:
        """The work of one sample, from the types of the whole batch."""
        for _ in range(self.batch_rank):
            avals = [versions.sample_type(aval) for aval in avals]
        return self.op.work(dataclasses.replace(self, batch_rank=0), avals)

    def batched(self, fn: Callable[..., Any], *args: jax.Array) -> list[jax.Array]:
        """Maps `fn`, which takes one sample's operands by name, over the batch axes."""

        def over(rank: int, *xs: jax.Array) -> Any:
            if not rank:
                return fn(**dict(zip(self.names, xs)))
            (size,) = jax.lax.broadcast_shapes(*(x.shape[:1] for x in xs))
            axes = [0 if x.shape[0] == size else None for x in xs]
            own = [jax.lax.squeeze(x, [0]) if axis is None else x for x, axis in zip(xs, axes)]
            return jax.vmap(functools.partial(over, rank - 1), axes)(*own)

        return list(over(self.batch_rank, *args))

    def reference(self, *args: jax.Array) -> list[jax.Array]:
        return self.batched(self.op.reference, *args)

    def without_kernel(self, *args: jax.Array) -> list[jax.Array]:
        if self.op.composition is None:
            return self.reference(*args)
        return self.batched(functools.partial(self.op.composition, self.kernels), *args)

    def obstacle(self, platform: str, avals: Avals) -> str | None:
        """Why no kernel runs here, or None if one does. This is the one place that chooses."""
        if platform != "tpu" and not library.is_loaded(platform, self.kernels):
            return f"no {platform} kernel library"
        return self.op.refusal(self, platform, avals)


kernel_p = Primitive("flaxlap_kernel")
kernel_p.multiple_results = True


@functools.partial(jax.jit, static_argnames="site")
def _run(*args: jax.Array, site: Site) -> list[jax.Array]:
    return kernel_p.bind(*args, site=site)


@kernel_p.def_impl
def _impl(*args: jax.Array, site: Site) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _run(*args, site=site)


def _traced_reference(site: Site, avals: Avals) -> versions.Jaxpr:
    # The types of the results depend on these settings too.
    settings = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()
    return _traced_once(site, tuple(avals), settings)


@functools.lru_cache(maxsize=1024)
def _traced_once(site: Site, avals: Avals, settings: Hashable) -> versions.Jaxpr:
    return jax.make_jaxpr(site.reference)(*avals)


_work_of = functools.lru_cache(maxsize=1024)(Work)


def add_batch_axis(args: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    return [jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]


def _mapped_by_jax(
    fn: Callable[..., Sequence[jax.Array]], axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[list[jax.Array], list[int | None]]:
    """A batching rule's results from `vmap` of `fn`. Those that the samples share get no batch axis."""
    operands, avals = [], []
    for x, dim in zip(args, dims):
        operands.append(x if dim is None else jnp.moveaxis(x, dim, 0))
        avals.append(jax.typeof(x) if dim is None else versions.sample_type(operands[-1]))
    jaxpr, constants = versions.hoist_constants(jax.make_jaxpr(fn)(*avals))
    leading = [None] * len(constants) + [None if dim is None else 0 for dim in dims]
    batched, result_dims = versions.batch_jaxpr(programs.prune(jaxpr), axis, leading)
    results = versions.as_function(batched)(*constants, *operands)
    # The kernel's results vary over a mesh as its operands do, and later steps rely on that.
    axes = frozenset().union(*map(versions.varying_mesh_axes, args))
    return [meshes.vary_over(y, axes) for y in results], result_dims


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, site: Site
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds a batch axis to the kernel's call, unless the kernel would repeat what its samples share."""
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    if not mapped:
        results = kernel_p.bind(*args, site=site)
        return results, [None] * len(results)
    operands, rank = add_batch_axis(args, dims), site.batch_rank + 1
    batched = dataclasses.replace(site, batch_rank=rank)
    work = batched.work([jax.typeof(x) for x in operands])
    batches = [x.shape[:rank] for x in operands]
    if work and work.is_wasted(batches, site.op.has_two_kinds_of_operand):
        return _mapped_by_jax(site.without_kernel, axis, args, dims)

    results = batched(*operands)
    result_dims: list[int | None] = [0] * len(results)
    shared = work.results_apart_from(mapped) if work else []
    if shared:
        # The kernel gives these for each sample, and all that reads them would be repeated too.
        def shared_results(*xs: jax.Array) -> list[jax.Array]:
            everything = site.reference(*xs)
            return [everything[i] for i in shared]

        once, once_dims = _mapped_by_jax(shared_results, axis, args, dims)
        results = trees.replaced(results, shared, once)
        result_dims = trees.replaced(result_dims, shared, once_dims)
    return results, result_dims


def jvp_through(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """A primitive's jvp rule from a function that equals it. Zero tangents stay symbolic."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, (ad.Zero, SymbolicZero))]

    def of_moving(*xs: Any) -> Any:
        return fn(*trees.replaced(primals, moving, xs))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def pull_back(
    fn: Callable[..., Sequence[jax.Array]],
    primals: Sequence[jax.Array],
    moving: Sequence[int],
    cotangents: dict[int, jax.Array],
) -> list[jax.Array]:
    """The cotangents of the moving operands, from those of some results."""

    def chosen(*xs: jax.Array) -> list[jax.Array]:
        results = fn(*trees.replaced(primals, moving, xs))
        return [results[i] for i in cotangents]

    return list(jax.vjp(chosen, *(primals[i] for i in moving))[1]([*cotangents.values()]))


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, site: Site) -> Any:
    # The program may have been traced with 64 bits enabled, and be lowered outside that context.
    is_wide = any(aval.dtype in _WIDE_DTYPES for aval in typing.cast(Avals, ctx.avals_in))
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        return _lower_site(ctx, args, site)


def _lower_site(ctx: mlir.LoweringRuleContext, args: Sequence[Any], site: Site) -> Any:
    def lowered(fn: Callable[..., Sequence[jax.Array]]) -> Any:
        return mlir.lower_fun(fn, multiple_results=True)(ctx, *args)

    platform = versions.lowering_platform(ctx)
    operands, results = typing.cast(Avals, ctx.avals_in), typing.cast(Avals, ctx.avals_out)
    # An exported program must load anywhere, also where flaxlap is missing or is of another version.
    if site.kernels == "auto" and versions.is_for_export(ctx):
        return lowered(site.without_kernel)
    devices = () if site.local else versions.partitioned_devices(ctx)
    if site.obstacle(platform, operands) or devices is None:
        return lowered(site.without_kernel)
    rewritten = site.op.rewritten(site, operands)
    if rewritten:
        return lowered(rewritten)

    call, fingerprint = site.op.native(site) or (None, "")
    if platform == "tpu" and site.op.on_tpu:
        call = functools.partial(site.op.on_tpu, site)
    if devices:
        if platform != "tpu" and call is None:
            # The call of each device is lowered while XLA compiles, which a hit in the cache skips.
            library.target(site.op.name, platform)
        local = functools.partial(kernel_p.bind, site=dataclasses.replace(site, local=True))
        rank = site.op.split_rank(site)
        sharded = partition.over_batch(local, rank, operands, results, devices)
        identity = (site, rank, operands, results, fingerprint, library.fingerprint(platform))
        return versions.lower_partitioned(sharded, ctx, args, devices, repr(identity))
    if call:
        return lowered(call)
    target = library.target(site.op.name, platform)
    return jax.ffi.ffi_lowering(target)(ctx, *args, operands=" ".join(site.names))


kernel_p.def_abstract_eval(lambda *avals, site: site.results(avals))
versions.register_batching(kernel_p, _batch)
ad.primitive_jvps[kernel_p] = lambda primals, tangents, *, site: site.op.jvp(site, primals, tangents)
ad.primitive_transposes[kernel_p] = lambda cotangents, *args, site: site.op.transpose(site, cotangents, *args)
mlir.register_lowering(kernel_p, _lower)
for _platform in [*library.PLATFORMS, "tpu"]:
    # A rule of its own makes JAX lower for this platform separately in a multi-platform export.
    mlir.register_lowering(kernel_p, functools.partial(_lower), platform=_platform)

# Has no kernel. It is bound under kernels="native", so that a platform with no library always raises.
require_library = Op("require_library", ("x",), lambda x: (x,), accepts={})
