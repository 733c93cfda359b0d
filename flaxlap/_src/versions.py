"""Everything that differs between versions of JAX or Flax, or that rests on their private parts."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core as _core
from jax._src import custom_partitioning as _custom_partitioning
from jax._src import source_info_util as _source_info
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lib import xla_client as _xla_client
from jax._src.state import discharge as _discharge
from jax.extend import core as jex
from jax.extend import source_info_util
from jax.extend.mlir import ir
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import batching, mlir

Jaxpr = Any  # This is a closed jaxpr, which was a class of its own before JAX 0.11.
Equation = Any  # JAX types its variables too loosely to be of use.
Atom = Any  # An atom is a variable or a literal.
BatchAxis = Any  # This is what a batching rule is told of its `vmap`.
Type = Any  # A type is an abstract value, of an array or not.
Primitive = jex.Primitive
ShardingTypeError = _core.ShardingTypeError

# For `DropVar`, `gensym` and others, which moved in JAX 0.10.
core: Any = jex if hasattr(jex, "get_opaque_trace_state") else jax.core


def closed(jaxpr: Any) -> Jaxpr:
    """Returns a jaxpr from an equation's parameters, with its constants attached."""
    return jaxpr if hasattr(jaxpr, "consts") else jex.ClosedJaxpr(jaxpr, ())


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return jex.jaxpr_as_fun(closed(jaxpr))


def hoist_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Turns the constants into leading arguments."""
    return closed(_partial_eval.convert_constvars_jaxpr(jaxpr.jaxpr)), list(jaxpr.consts)


def with_fields(jaxpr: Any, **fields: Any) -> Any:
    """Replaces fields of an open jaxpr. From JAX 0.11 on, new variables would lose their constants."""
    if hasattr(jaxpr, "consts"):
        fields["consts"] = jaxpr.consts
    return jaxpr.replace(**fields)


def bind(primitive: Primitive, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Applies a primitive to the parameters that an equation holds."""
    found: Any = primitive.get_bind_params(params)
    functions, params = found if isinstance(found, tuple) else ((), found)  # Before JAX 0.10 it is a pair.
    return primitive.bind(*functions, *args, **params)


def frames_within_trace(eqn: Equation) -> Iterator[tuple[str, int]]:
    """Returns the files and lines that made `eqn`, from the innermost up to the traced function."""
    for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield frame.file_name, frame.line_num


def scope_names(names: source_info_util.NameStack) -> list[str]:
    return [entry.name for entry in names.stack if isinstance(entry, _source_info.Scope)]


def scan_counts(params: Mapping[str, Any], operands: int) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(list(range(operands))).unpack()
    return len(consts), len(carry)


def definition_site(jaxpr: Any) -> tuple[str, str]:
    """Returns the name and the file of the function that `jaxpr` was traced from."""
    name, _, place = (closed(jaxpr).jaxpr.debug_info.func_src_info or "").partition(" at ")
    return name, place.rpartition(":")[0]


def literal_array(literal: Atom) -> jax.Array:
    return literal.val if hasattr(literal.val, "shape") else np.asarray(literal.val, literal.aval.dtype)  # type: ignore[return-value]


# Under jax_remat3, jax_custom_jvp3 and jax_custom_vjp3, one primitive holds an object of these types.
_NEWER_CALLS = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def name_of(eqn: Equation) -> str:
    """Returns the name of the equation's primitive.

    JAX's newer calls go by the names of those that they replace.
    """
    if "_prim" not in eqn.params:
        return eqn.primitive.name
    return _NEWER_CALLS.get(type(eqn.params["_prim"]).__name__, eqn.primitive.name)


def params_of(eqn: Equation) -> Mapping[str, Any]:
    """Returns the equation's parameters, to read but not bind, as the primitive `name_of(eqn)` has them."""
    name = name_of(eqn)
    if name == eqn.primitive.name:
        return eqn.params
    call = eqn.params["_prim"]
    if name == "remat2":
        return call.params
    return {"call_jaxpr": call.traced.jaxpr, "num_consts": len(jax.tree.leaves(call.in_avals[0]))}


def sub_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """Returns the jaxprs among the equation's parameters, open or closed, as closed ones."""
    found = []
    for value in params_of(eqn).values():
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, (jex.Jaxpr, jex.ClosedJaxpr)):
                found.append(closed(item))
    return found


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers rule(axis_data, args, dims, **params), which also runs when nothing is batched."""
    batching.fancy_primitive_batchers[primitive] = rule


def varying_mesh_axes(x: Any) -> frozenset[Any]:
    """Returns the manual mesh axes over which an array or a type differs, inside `shard_map`."""
    aval: Any = x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ()))


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any] | None:
    """Returns as many devices as XLA will split this part over, or None if it cannot ask us how.

    They only stand in for the program's own. JAX tells those to a lowering rule only if the whole program has
    one concrete mesh, and refuses all other programs.
    """
    axes: Any = ctx.module_context.axis_context
    if hasattr(axes, "mesh"):
        # This is `shard_map`. JAX has no custom partitioning over the axes that it leaves automatic.
        automatic = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
        return None if any(size > 1 for size in automatic) else ()
    # The `pmap` of JAX before 0.10 has no such count. Each of its devices runs a program of its own.
    count = getattr(axes, "num_devices", 1)
    if count == 1:
        return ()
    if is_for_export(ctx):
        return None  # XLA would call back into a process that is gone.
    try:
        devices = jax.devices(lowering_platform(ctx))
    except RuntimeError:
        return None
    return tuple(devices[:count]) if len(devices) >= count else None


def tiled_sharding(devices: Sequence[Any], counts: Sequence[int], order: Sequence[int]) -> GSPMDSharding:
    """Cuts each axis into that many tiles, and deals them to the devices with these numbers, in order.

    No public sharding can do so: one that names a mesh forgets the order of the mesh's devices.
    """
    copies = len(devices) // int(np.prod(counts))
    if copies == len(devices):
        return GSPMDSharding.get_replicated(tuple(devices))
    layout = _xla_client.OpSharding()
    layout.type = _xla_client.OpSharding.Type.OTHER
    layout.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
    layout.tile_assignment_devices = order
    layout.replicate_on_last_tile_dim = copies > 1
    return GSPMDSharding(tuple(devices), layout)


def lower_partitioned(
    fn: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    args: Sequence[ir.Value],
    devices: Sequence[Any],
    identity: str,
) -> Sequence[ir.Value]:
    """Lowers `fn`, a `custom_partitioning` call over `devices` that `identity` describes in full.

    The program's text is the key of the persistent compilation cache, but JAX writes only the address of the
    call's callbacks there. The cache would never hit, or, where JAX is told to ignore such addresses, would
    take one kernel for another. So the call gets a name that follows from what it computes. JAX has no
    public way to name it, so the lowered call is edited.
    """
    axes: Any = ctx.module_context.axis_context
    with_devices = dataclasses.replace(axes, device_assignment=tuple(devices), abstract_mesh=None)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=with_devices))
    results = mlir.lower_fun(fn, multiple_results=True)(ctx, *args)

    call = results[0].owner
    while "backend_config" not in call.attributes:  # These are the constraints of an explicit mesh.
        call = call.operands[0].owner
    # JAX keeps only the callbacks that the present partitioner needs.
    setting = (len(devices), lowering_platform(ctx), getattr(jax.config, "jax_use_shardy_partitioner", True))
    name = hashlib.sha256(f"{identity} {setting}".encode()).hexdigest()
    registry = _custom_partitioning._sharding_callbacks
    callbacks = registry[call.attributes["backend_config"].value.encode()]
    ctx.module_context.add_keepalive(registry.setdefault(name.encode(), callbacks))
    call.attributes["backend_config"] = ir.StringAttr.get(name)
    call.attributes["flaxlap.identity"] = ir.StringAttr.get(name)
    return results


def lowering_platform(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def manual_axes(shard_map_params: Mapping[str, Any]) -> frozenset[Any]:
    return frozenset(shard_map_params.get("newly_manual_axes", shard_map_params.get("manual_axes", ())))


def batch_jaxpr(jaxpr: Jaxpr, axis: Any, dims: Sequence[int | None]) -> tuple[Jaxpr, list[int | None]]:
    batched, out_dims = _batching.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return batched, list(out_dims)


def call_effects(jaxpr: Jaxpr) -> Any:
    """Returns the effects of an equation that calls `jaxpr`."""
    return _core.positional_effects(jaxpr) if hasattr(_core, "positional_effects") else jaxpr.effects


def real_effects(effects: Iterable[Any]) -> list[Any]:
    """Returns the effects that do something. JAX also lists the use of a mapped axis's name as one."""
    return [effect for effect in effects if not isinstance(effect, _core.NamedAxisEffect)]


def with_plain_variables(root: Any) -> Any:
    """Returns `root`, or a copy of it in which hijax and ref variables hold ordinary arrays."""
    from flax import nnx  # Only callers that hold a module get here.

    variables = [node for _, node in nnx.iter_graph(root, graph=True) if isinstance(node, nnx.Variable)]
    special = any(variable.hijax or variable.ref for variable in variables)
    convert = nnx.with_vars if hasattr(nnx, "with_vars") else nnx.vars_as
    return convert(root, hijax=False, ref=False, allow_duplicates=True) if special else root


def is_mutable(aval: Any) -> bool:
    """Tells whether a jaxpr variable is a reference or a hijax box, and not a value."""
    return isinstance(aval, jax.ref.AbstractRef) or getattr(aval, "is_high", False)


def discharged(jaxpr: Jaxpr) -> Jaxpr:
    """Rewrites the references within `jaxpr` into values. Those that it is given stay references."""
    discharge = getattr(_discharge, "discharge_state2", _discharge.discharge_state)
    return discharge(jaxpr, should_discharge=False)


def batch_type(sample: Any, like: Any) -> Any:
    """Returns the type `sample`, with the leading axis of the type `like`."""
    return _core.unmapped_aval(like.shape[0], 0, sample, like.sharding.spec[0])


def repeated_type(sample: Any, count: int) -> Any:
    """Returns the type of a stack of `count` arrays of the type `sample`."""
    return _core.unmapped_aval(count, 0, sample, None)


def sample_type(batch: Any) -> Any:
    """Returns the type of one row of `batch`, with its sharding."""
    return _core.mapped_aval(batch.shape[0], 0, jax.api_util.shaped_abstractify(batch))


def has_escaped(x: Any) -> bool:
    """Tells whether `x` is a tracer of a trace that has ended."""
    if not isinstance(x, jax.core.Tracer):
        return False
    return x._trace not in _core.unsafe_get_trace_stack(_core.trace_ctx.trace)


def is_eager() -> bool:
    """Tells whether operations on concrete arrays run at once, on whole arrays, and may be compiled."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return not (core.unsafe_am_i_under_a_jit_DO_NOT_USE() or manual or jax.config.jax_disable_jit)
