"""Everything that differs between JAX or Flax versions, and every private import."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import core as _core
from jax._src import custom_partitioning as _custom_partitioning
from jax._src import linear_util
from jax._src import source_info_util as _source_info
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _pe
from jax._src.lib import xla_client as _xla_client
from jax._src.sharding_impls import GSPMDSharding as _TiledSharding
from jax._src.state import discharge as _discharge
from jax.extend import core as jex
from jax.extend import source_info_util
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

Jaxpr = Any  # closed: a class of its own before JAX 0.11
Equation = Any  # JAX types its variables too loosely to be of use
Atom = Any  # a variable or a literal
BatchAxis = Any  # what a batching rule is told of its `vmap`
Type = Any  # an abstract value, of an array or not
_T = TypeVar("_T")
Primitive = jex.Primitive
ShardingTypeError = _core.ShardingTypeError

JAX_VERSION = tuple(jax.__version_info__[:2])

# For `DropVar`, `gensym` and others, which moved in JAX 0.10.
core: Any = jex if hasattr(jex, "get_opaque_trace_state") else jax.core


def closed(jaxpr: Any) -> Jaxpr:
    """A jaxpr from an equation's parameters, with its constants attached."""
    return jaxpr if hasattr(jaxpr, "consts") else jex.ClosedJaxpr(jaxpr, ())


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return jex.jaxpr_as_fun(closed(jaxpr))


def hoist_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Turns the constants into leading arguments."""
    return closed(_pe.convert_constvars_jaxpr(jaxpr.jaxpr)), list(jaxpr.consts)


def prune(jaxpr: Jaxpr) -> Jaxpr:
    """Drops the equations that neither an output nor an effect needs. `jaxpr` has no constants."""
    return closed(_pe.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)[0])


def rewired(
    jaxpr: Jaxpr, inputs: Sequence[jex.Var], eqns: Sequence[Equation], outputs: Sequence[Any]
) -> Jaxpr:
    """A jaxpr made of parts of `jaxpr`, which has no constants."""
    info = jaxpr.jaxpr.debug_info.with_unknown_names()
    return closed(jaxpr.jaxpr.replace(invars=[*inputs], eqns=[*eqns], outvars=[*outputs], debug_info=info))


def _with_jaxprs(jaxpr: Jaxpr, change: Callable[[Any], Any], context: Callable[[], Any]) -> Jaxpr:
    """Applies `change` to the open part of `jaxpr`, and first to that of each jaxpr that its equations hold.

    The rules of custom derivatives are traced later. They will be within `context()`, and changed likewise.
    """

    def of_rule(rule: Any, *args: Any) -> Any:
        with context():
            return of(rule.call_wrapped(*args))

    @functools.cache
    def of_jaxpr(own: Any) -> Any:
        if getattr(own, "jaxpr", own) is not own:
            return own.replace(jaxpr=of_jaxpr(own.jaxpr))
        eqns = []
        for eqn in own.eqns:
            if sub_jaxprs(eqn):
                eqn = eqn.replace(params={name: of(x) for name, x in eqn.params.items()})
            eqns.append(eqn)
        return change(own.replace(eqns=eqns))

    def of(x: Any) -> Any:
        if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr)):
            return of_jaxpr(x)
        if isinstance(x, linear_util.WrappedFun):
            return linear_util.wrap_init(functools.partial(of_rule, x), debug_info=x.debug_info)
        return tuple(map(of, x)) if type(x) is tuple else x

    return of_jaxpr(jaxpr)


def with_equations(jaxpr: Jaxpr, change: Callable[[Equation], Equation], context: Callable[[], Any]) -> Jaxpr:
    """With `change` applied to each equation, also in the jaxprs that equations hold.

    The rules of custom derivatives are traced later. They will be within `context()`, and changed likewise.
    """
    return _with_jaxprs(jaxpr, lambda own: own.replace(eqns=[*map(change, own.eqns)]), context)


def with_equations_expanded(jaxpr: Jaxpr, expand: Callable[[Equation], Sequence[Equation]]) -> Jaxpr:
    """With each equation, at any depth, replaced by those that `expand` gives for it."""

    def change(own: Any) -> Any:
        return own.replace(eqns=[new for eqn in own.eqns for new in expand(eqn)])

    return _with_jaxprs(jaxpr, change, contextlib.nullcontext)


def is_split(aval: Type) -> bool:
    """Whether an array of this type lies in pieces along an explicit mesh axis."""
    spec = aval.sharding.spec if isinstance(aval, _core.ShapedArray) else ()
    return any(part is not None for part in spec)


def _unsplit(x: Any) -> Any:
    """A type, a sharding or a tuple of them, with every array whole on each device."""
    if type(x) is tuple:
        return tuple(map(_unsplit, x))
    if isinstance(x, jax.NamedSharding) and x.mesh.explicit_axes:
        return x.update(spec=jax.P(*[None] * len(x.spec)))
    return x.update(sharding=_unsplit(x.sharding)) if is_split(x) else x


def gathered(x: Any) -> Any:
    """The array `x`, whole on each device if it was split along an explicit mesh axis."""
    if not is_split(jax.typeof(x)):
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.sharding.reshard(x, _unsplit(jax.typeof(x).sharding))
    # A jaxpr inside an equation may hold `x`, and can hold no tracer.
    with _core.eval_context():
        return jax.device_put(x, _unsplit(x.sharding))


def _with_whole_variables(jaxpr: Any) -> Any:
    @functools.cache
    def of_variable(var: Any) -> Any:
        return type(var)(_unsplit(var.aval)) if is_split(var.aval) else var

    def of_atoms(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, jex.Literal) else of_variable(atom) for atom in atoms]

    def of_parameter(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(of_parameter, x))
        if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr)) and closed(x).consts:
            return x.replace(jaxpr=x.jaxpr, consts=[*map(gathered, x.consts)])
        return _unsplit(x)

    eqns = []
    for eqn in jaxpr.eqns:
        params = {name: of_parameter(x) for name, x in eqn.params.items()}
        eqns.append(eqn.replace(invars=of_atoms(eqn.invars), outvars=of_atoms(eqn.outvars), params=params))
    wiring = {name: of_atoms(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    if hasattr(jaxpr, "consts"):  # From JAX 0.11 on, new variables would otherwise lose their constants.
        wiring["consts"] = jaxpr.consts
    return jaxpr.replace(eqns=eqns, **wiring)


def on_whole_arrays(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with none of its arrays split along an explicit mesh axis.

    The rules merge and contract axes in ways for which JAX infers no explicit sharding. A `vmap` around the
    function keeps its own axis split. A `shard_map` and a reference insist on their types, so they are left.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes or holds(jaxpr, "shard_map"):
        return jaxpr
    avals = [var.aval for eqn in equations(jaxpr) for var in [*eqn.invars, *eqn.outvars]]
    if not any(map(is_split, avals)) or any(map(is_mutable, avals)):
        return jaxpr
    whole = _with_jaxprs(jaxpr, _with_whole_variables, contextlib.nullcontext)
    return whole.replace(jaxpr=whole.jaxpr, consts=[*map(gathered, whole.consts)])


def bind(primitive: Primitive, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Applies a primitive to the parameters that an equation holds."""
    found: Any = primitive.get_bind_params(params)
    functions, params = found if isinstance(found, tuple) else ((), found)  # a pair before JAX 0.10
    return primitive.bind(*functions, *args, **params)


def bind_all(eqn: Equation, *args: jax.Array) -> list[jax.Array]:
    out = bind(eqn.primitive, args, eqn.params)
    return list(out) if eqn.primitive.multiple_results else [out]


@contextlib.contextmanager
def equation_context(eqn: Equation, names: source_info_util.NameStack | None = None) -> Iterator[None]:
    """Gives new operations the source line and the settings of `eqn`, and its name scopes or `names`."""
    stack = source_info_util.current_name_stack() + (eqn.source_info.name_stack if names is None else names)
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
        yield


def frames_within_trace(eqn: Equation) -> Iterator[tuple[str, int]]:
    """The files and lines that made `eqn`, from the innermost up to the function that was being traced."""
    for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield frame.file_name, frame.line_num


def scope_names(names: source_info_util.NameStack) -> list[str]:
    return [entry.name for entry in names.stack if isinstance(entry, _source_info.Scope)]


def scan_counts(params: Mapping[str, Any], operands: int) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(list(range(operands))).unpack()
    return len(consts), len(carry)


def definition_site(jaxpr: Any) -> tuple[str, str]:
    """The name and the file of the function that `jaxpr` was traced from."""
    name, _, place = (closed(jaxpr).jaxpr.debug_info.func_src_info or "").partition(" at ")
    return name, place.rpartition(":")[0]


def literal_array(literal: Atom) -> jax.Array:
    return literal.val if hasattr(literal.val, "shape") else np.asarray(literal.val, literal.aval.dtype)  # type: ignore[return-value]


def replaced(xs: Iterable[_T], positions: Iterable[int], new: Iterable[_T]) -> list[_T]:
    """The operands `xs`, with others at some positions."""
    others = dict(zip(positions, new, strict=True))
    return [others.get(i, x) for i, x in enumerate(xs)]


def variables(atoms: Sequence[Any]) -> list[Any]:
    """An equation's operands or a jaxpr's outputs, without the literals."""
    return [atom for atom in atoms if not isinstance(atom, jex.Literal)]


def last_uses(numbered: Iterable[tuple[int, Equation]], outputs: Sequence[Any], end: int) -> dict[Any, int]:
    """For each variable, the number of the last equation that reads it, or `end` for an output."""
    uses = {var: i for i, eqn in numbered for var in variables(eqn.invars)}
    return uses | dict.fromkeys(variables(outputs), end)


# Under jax_remat3, jax_custom_jvp3 and jax_custom_vjp3, one primitive holds an object of these types.
_NEWER_CALLS = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def name_of(eqn: Equation) -> str:
    """The name of the equation's primitive. JAX's newer calls go by the names of those that they replace."""
    if "_prim" not in eqn.params:
        return eqn.primitive.name
    return _NEWER_CALLS.get(type(eqn.params["_prim"]).__name__, eqn.primitive.name)


def params_of(eqn: Equation) -> Mapping[str, Any]:
    """The equation's parameters, to read and not to bind, as the primitive of `name_of(eqn)` has them."""
    name = name_of(eqn)
    if name == eqn.primitive.name:
        return eqn.params
    call = eqn.params["_prim"]
    if name == "remat2":
        return call.params
    return {"call_jaxpr": call.traced.jaxpr, "num_consts": len(jax.tree.leaves(call.in_avals[0]))}


def sub_jaxprs(eqn: Equation) -> list[Jaxpr]:
    values = [
        x for value in params_of(eqn).values() for x in (value if isinstance(value, tuple) else [value])
    ]
    return [closed(x) for x in values if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr))]


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """At any depth."""
    for eqn in jaxpr.jaxpr.eqns:
        yield eqn
        for sub in sub_jaxprs(eqn):
            yield from equations(sub)


def holds(jaxpr: Jaxpr, *names: str) -> bool:
    return any(name_of(eqn) in names for eqn in equations(jaxpr))


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers rule(axis_data, args, dims, **params), which also runs when nothing is batched."""
    batching.fancy_primitive_batchers[primitive] = rule


def varying_mesh_axes(x: Any) -> frozenset[Any]:
    """The manual mesh axes over which an array or a type differs, inside `shard_map`."""
    aval: Any = x if isinstance(x, _core.AbstractValue) else jax.typeof(x)
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ()))


def vary_over(x: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - varying_mesh_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def on_host(fn: Callable[..., Sequence[jax.Array]], *args: np.ndarray) -> list[np.ndarray]:
    """fn(*args) at once, even while tracing. It runs step by step, so that nothing is compiled twice."""
    with _core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return [*map(to_host, fn(*args))]


def to_host(x: jax.Array) -> np.ndarray:
    """As a NumPy array, unless it holds random keys."""
    return x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) else np.asarray(x)  # type: ignore[return-value]


def jax_primitives() -> dict[Primitive, str]:
    """The primitives that JAX's loaded modules define, each with the name of a module that has it."""
    return {
        value: name
        for name, module in list(sys.modules.items())
        if name.startswith("jax.")
        for value in list(vars(module).values())
        if issubclass(type(value), Primitive)
    }


_jax_primitives: set[Primitive] = set()


@functools.cache
def is_jax_primitive(primitive: Primitive) -> bool:
    """Tells JAX's own primitives from a user's of the same name."""
    if primitive not in _jax_primitives:
        _jax_primitives.update(jax_primitives())
    return primitive in _jax_primitives


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any] | None:
    """As many devices as XLA will split this part of the program over, or None if it cannot ask us how.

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


def tiles_of(sharding: Any, rank: int, devices: Sequence[Any]) -> np.ndarray:
    """For each device and each axis of an array, the number of the tile that the device holds."""
    tiles = np.zeros((len(devices), rank), int)
    if sharding is None:
        return tiles
    # Any number of tiles divides the number of devices, which it may not do for the array's own sizes.
    size = len(devices)
    pieces = sharding.devices_indices_map((size,) * rank)
    for position, device in enumerate(devices):
        for axis, piece in enumerate(pieces[device]):
            start, stop, _ = piece.indices(size)
            tiles[position, axis] = start // (stop - start)
    return tiles


def sharding_of(tiles: np.ndarray, devices: Sequence[Any]) -> jax.sharding.Sharding:
    """The inverse of `tiles_of`. Every tile must be on equally many devices."""
    if not tiles.any():
        return _TiledSharding.get_replicated(tuple(devices))
    counts = (tiles.max(axis=0) + 1).tolist()
    copies = len(devices) // int(np.prod(counts))
    layout = _xla_client.OpSharding()
    layout.type = _xla_client.OpSharding.Type.OTHER
    layout.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
    layout.tile_assignment_devices = sorted(range(len(devices)), key=lambda i: tiles[i].tolist())
    layout.replicate_on_last_tile_dim = copies > 1
    return _TiledSharding(tuple(devices), layout)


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
    take one kernel for another. So the call gets a name that follows from what it computes.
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
    """The effects of an equation that calls `jaxpr`."""
    return _core.positional_effects(jaxpr) if hasattr(_core, "positional_effects") else jaxpr.effects


def real_effects(effects: Iterable[Any]) -> list[Any]:
    """The effects that do something. JAX also lists the use of a mapped axis's name as one."""
    return [effect for effect in effects if not isinstance(effect, _core.NamedAxisEffect)]


def with_plain_variables(root: Any) -> Any:
    """`root`, or a copy of it in which hijax and ref variables hold ordinary arrays."""
    from flax import nnx  # only callers that hold a module get here

    variables = [node for _, node in nnx.iter_graph(root, graph=True) if isinstance(node, nnx.Variable)]
    special = any(variable.hijax or variable.ref for variable in variables)
    convert = nnx.with_vars if hasattr(nnx, "with_vars") else nnx.vars_as
    return convert(root, hijax=False, ref=False, allow_duplicates=True) if special else root


def is_mutable(aval: Any) -> bool:
    """Whether a jaxpr variable is a reference or a hijax box, and not a value."""
    return isinstance(aval, jax.ref.AbstractRef) or getattr(aval, "is_high", False)


def without_local_references(jaxpr: Jaxpr) -> Jaxpr:
    """Rewrites the references that `jaxpr` makes for itself into values."""
    if not holds(jaxpr, "new_ref", "empty_ref", "run_state"):
        return jaxpr
    hoisted, consts = hoist_constants(jaxpr)
    discharge = getattr(_discharge, "discharge_state2", _discharge.discharge_state)  # of a closed jaxpr
    pure = discharge(hoisted, should_discharge=False)
    return jax.make_jaxpr(lambda *args: as_function(pure)(*consts, *args))(*jaxpr.in_avals)


def batch_type(sample: Any, like: Any) -> Any:
    """The type `sample`, with the leading axis of the type `like`."""
    return _core.unmapped_aval(like.shape[0], 0, sample, like.sharding.spec[0])


def repeated_type(sample: Any, count: int) -> Any:
    """The type of a stack of `count` arrays of the type `sample`."""
    return _core.unmapped_aval(count, 0, sample, None)


def typed_like(aval: _core.ShapedArray, like: _core.ShapedArray) -> _core.ShapedArray:
    """The type `aval`, whole on each device of the mesh of `like`, and varying as that does."""
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return like.update(shape=aval.shape, dtype=aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def sample_type(batch: Any) -> Any:
    """The type of one row of `batch`, with its sharding."""
    return _core.mapped_aval(batch.shape[0], 0, _core.shaped_abstractify(batch))


def has_escaped(x: Any) -> bool:
    """Whether `x` is a tracer of a trace that has ended."""
    return isinstance(x, jax.core.Tracer) and x._trace not in _core.unsafe_get_trace_stack(
        _core.trace_ctx.trace
    )


def is_eager() -> bool:
    """Whether operations on concrete arrays run at once, on whole arrays, and may be compiled."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return not (_core.unsafe_am_i_under_a_jit() or manual or jax.config.jax_disable_jit)
