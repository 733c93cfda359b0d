"""The rules of the primitive that all ops bind: how it runs eagerly, is batched, and is lowered."""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, mlir

from flaxlap._src import programs, trees, versions
from flaxlap._src.kernels.runtime import library, partition
from flaxlap._src.kernels.runtime.op import (
    ArrayFunction,
    Avals,
    Site,
    add_batch_axis,
    kernel_p,
    obstacle,
    types_of,
    varying_alike,
)

_WIDE_DTYPES = (np.dtype("float64"), np.dtype("complex128"), np.dtype("int64"))

_Dims = Sequence[int | None]  # The batch axis of each array, or None for one that the samples share.


@functools.partial(jax.jit, static_argnames="site")
def _run_compiled(*args: jax.Array, site: Site) -> list[jax.Array]:
    return kernel_p.bind(*args, site=site)


def _run_eagerly(*args: jax.Array, site: Site) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _run_compiled(*args, site=site)


def _mapped_by_jax(
    fn: ArrayFunction, axis: versions.BatchAxis, args: Sequence[jax.Array], dims: _Dims
) -> tuple[list[jax.Array], _Dims]:
    """Batches `fn` as `vmap` would, but gives no batch axis to the results that the samples share."""
    operands = []
    sample_types = []
    for x, dim in zip(args, dims):
        if dim is None:
            operands.append(x)
            sample_types.append(jax.typeof(x))
        else:
            operands.append(jnp.moveaxis(x, dim, 0))
            sample_types.append(versions.sample_type(operands[-1]))
    jaxpr, constants = versions.hoist_constants(jax.make_jaxpr(fn)(*sample_types))
    leading_dims = [None] * len(constants) + [None if dim is None else 0 for dim in dims]
    batched, result_dims = versions.batch_jaxpr(programs.prune(jaxpr), axis, leading_dims)
    results = versions.as_function(batched)(*constants, *operands)
    # The kernel's results vary over a mesh as its operands do, and later steps rely on that.
    return varying_alike(results, args), result_dims


def _batch(
    axis: versions.BatchAxis, args: Sequence[jax.Array], dims: _Dims, *, site: Site
) -> tuple[list[jax.Array], _Dims]:
    """Adds a batch axis to the kernel's call, unless XLA would do better on this batch."""
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    if not mapped:
        results = kernel_p.bind(*args, site=site)
        return results, [None] * len(results)
    operands = add_batch_axis(args, dims)
    avals = types_of(operands)
    batched_site = dataclasses.replace(site, batch_rank=site.batch_rank + 1)
    if obstacle(site.kernels, avals, batched_site):
        return _mapped_by_jax(site.without_kernel, axis, args, dims)

    results = batched_site(*operands)
    result_dims: _Dims = [0] * len(results)
    work = batched_site.work(avals)
    shared = work.results_apart_from(mapped) if work else []
    if not shared:
        return results, result_dims

    # The kernel gives these results for each sample, so all that reads them would be repeated too.
    def shared_results(*arrays: jax.Array) -> list[jax.Array]:
        everything = site.reference(*arrays)
        return [everything[i] for i in shared]

    once, once_dims = _mapped_by_jax(shared_results, axis, args, dims)
    return trees.replaced(results, shared, once), trees.replaced(result_dims, shared, once_dims)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, site: Site) -> Any:
    # The program may have been traced with 64 bits enabled, and be lowered outside that context.
    is_wide = any(aval.dtype in _WIDE_DTYPES for aval in typing.cast(Avals, ctx.avals_in))
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        return _lower_site(ctx, args, site)


def _lower_site(ctx: mlir.LoweringRuleContext, args: Sequence[Any], site: Site) -> Any:
    def lowered(fn: ArrayFunction) -> Any:
        return mlir.lower_fun(fn, multiple_results=True)(ctx, *args)

    op = site.op
    platform = versions.lowering_platform(ctx)
    operands = typing.cast(Avals, ctx.avals_in)
    if obstacle(site.kernels, operands, site, platform, lowering=ctx):
        return lowered(site.without_kernel)
    rewritten = op.rewritten(site, operands)
    if rewritten:
        return lowered(rewritten)

    own_call, fingerprint = op.native(site) or (None, "")
    if platform == "tpu" and op.on_tpu:
        own_call = functools.partial(op.on_tpu, site)
    # A split call is lowered while XLA compiles, which a hit in the cache skips. So this registers it now.
    target = "" if own_call else library.target(op.name, platform)

    devices = () if site.local else versions.partitioned_devices(ctx)
    if devices:
        results = typing.cast(Avals, ctx.avals_out)
        on_one_device = functools.partial(kernel_p.bind, site=dataclasses.replace(site, local=True))
        rank = op.split_rank(site)
        split_call = partition.over_batch(on_one_device, rank, operands, results, devices)
        identity = (site, rank, operands, results, fingerprint, library.fingerprint(platform))
        return versions.lower_partitioned(split_call, ctx, args, devices, repr(identity))
    if own_call:
        return lowered(own_call)
    return jax.ffi.ffi_lowering(target)(ctx, *args, operands=" ".join(site.names))


kernel_p.def_impl(_run_eagerly)
kernel_p.def_abstract_eval(lambda *avals, site: site.results(avals))
versions.register_batching(kernel_p, _batch)
ad.primitive_jvps[kernel_p] = lambda primals, tangents, *, site: site.op.jvp(site, primals, tangents)
ad.primitive_transposes[kernel_p] = lambda cotangents, *args, site: site.op.transpose(site, cotangents, *args)
mlir.register_lowering(kernel_p, _lower)
for _platform in [*library.PLATFORMS, "tpu"]:
    # A rule of its own makes JAX lower for this platform separately in a multi-platform export.
    mlir.register_lowering(kernel_p, functools.partial(_lower), platform=_platform)
