"""Loops, branches and `shard_map`. Each stays one operation, with the jets' parts as further operands."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from flaxlap._src import tuning, versions
from flaxlap._src.algebra.jet import JetArray, Operand, arrays_of, is_jet, linear, with_arrays
from flaxlap._src.algebra.metric import Diagonal
from flaxlap._src.algebra.packing import Packed, Packing, pack, unpack
from flaxlap._src.algebra.relabelling import Relabelling
from flaxlap._src.interpret import pipeline
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.context import Call, Context, Result, rule_for
from flaxlap._src.ir.graph import is_differentiable

_Body = Callable[..., list[Operand]]


def _arguments(call: Call) -> list[Operand]:
    """With known positions as NumPy arrays, so that they stay known inside."""
    integers = (
        i for i, x in enumerate(call.node.operands) if x.constant and jnp.issubdtype(x.dtype, jnp.integer)
    )
    known = {i: call.known(i) for i in integers}
    return [known.get(i, x) for i, x in enumerate(call.args)]  # type: ignore[misc]


def _traced(body: _Body, *args: Sequence[Packed]) -> tuple[_Body, list[Packing]]:
    """Traces `body` to learn the packing of its results, and gives a function that replays the trace.

    Tracing it again would double the time with each level of nesting.
    """
    packings: list[Packing] = []

    def packed(*xs: Sequence[Packed]) -> list[Packed]:
        results = body(*xs)
        packings.extend(map(Packing.of, results))
        return pack(packings, results)

    jaxpr, shapes = jax.make_jaxpr(packed, return_shape=True)(*args)
    tree, evaluate = jax.tree.structure(shapes), versions.as_function(jaxpr)
    return lambda *xs: unpack(packings, tree.unflatten(evaluate(*jax.tree.leaves(xs)))), packings


def _stable(
    step: _Body, carry: list[Operand], context: Context, *rest: Sequence[Packed]
) -> tuple[_Body, list[Packing], list[Packing]]:
    """`step` for a packed carry, packings that hold it after any number of steps, and its other results'."""
    packings, attempts = [*map(Packing.of, carry)], 0
    journal = [] if context.journal is None else context.journal
    start = len(journal)
    while True:
        # Arrays are passed, not closed over: a counter that starts as a literal must not look constant.
        body, after = _traced(
            lambda xs, *others, now=packings: step(unpack(now, xs), *others), pack(packings, carry), *rest
        )
        grows = [not old.holds(new) for old, new in zip(packings, after)]
        if not any(grows):
            return body, packings, after[len(carry) :]
        del journal[start:]
        attempts += 1
        packings = [old | new if grew else old for old, new, grew in zip(packings, after, grows)]
        if attempts >= tuning.MAX_GROWTH_STEPS:
            packings = [
                old.dense(context.algebra.size) if grew else old for old, grew in zip(packings, grows)
            ]


def _needed_carries(body: versions.Jaxpr, first: int, wanted: list[bool], count: int) -> list[bool]:
    """Extends `wanted` by the carries whose derivatives reach a wanted result in a later step."""
    jaxpr = versions.closed(body).jaxpr
    while True:
        needed = {*versions.variables([var for var, want in zip(jaxpr.outvars, wanted) if want])}
        for eqn in reversed(jaxpr.eqns):
            feeds = any(var in needed and is_differentiable(var.aval) for var in eqn.outvars)
            if (feeds and eqn.primitive.name != "stop_gradient") or eqn.effects:
                needed.update(versions.variables(eqn.invars))
        more = [want or (i < count and jaxpr.invars[first + i] in needed) for i, want in enumerate(wanted)]
        if more == wanted:
            return wanted
        wanted = more


def _swap_leading(packed: Packed) -> Packed:
    value, data, laplacian = packed
    return value, None if data is None else jnp.swapaxes(data, 0, 1), laplacian


def _map(call: Call, consts: Sequence[Operand], xs: Sequence[Operand]) -> list[Operand] | None:
    """A scan with no carry, if each step depends on inputs of its own."""
    p, metric, stacked = call.params, call.context.algebra.metric, [*map(Packing.of, xs)]
    if not isinstance(metric, Diagonal) or any(map(is_jet, consts)):
        return None
    if not (names := Relabelling.of([x.index for x in stacked if x.index is not None], p["length"])):
        return None
    of_row, outputs = [packing.with_index(lambda index: index[:, 0]) for packing in stacked], list[Packing]()

    def step(_: None, row: tuple[list[Packed], jax.Array | None]) -> tuple[None, list[Packed]]:
        context = call.context.with_metric(names.metric(metric, row[1]))
        results = pipeline.run(p["jaxpr"], [*consts, *unpack(of_row, row[0])], context, call.wanted)
        outputs[:] = map(Packing.of, results)
        return None, pack(outputs, results)

    rows = [*map(_swap_leading, pack(stacked, xs))], names.weights(metric)
    _, ys = lax.scan(step, None, rows, p["length"], p["reverse"], p["unroll"])
    return unpack([packing.with_index(names.of_steps) for packing in outputs], [*map(_swap_leading, ys)])


@rule_for("scan")
def scan(call: Call) -> Result:
    p, (first, count) = call.params, versions.scan_counts(call.params, len(call.args))
    wanted = _needed_carries(p["jaxpr"], first, call.wanted, count)
    consts, xs = _arguments(call)[:first], call.args[first + count :]
    init = pipeline.only_wanted(wanted, call.args[first : first + count])
    if not p["length"]:
        return [*init, *call.primals()[count:]]
    if not count and (results := _map(call, consts, xs)):
        return results
    stacked = [Packing.of(x, constant_along=[0]) for x in xs]
    rows = [_swap_leading(parts) for parts in pack(stacked, xs)]
    of_row = [packing.with_index(lambda index: index[:, 0]) for packing in stacked]

    def step(carry: list[Operand], row: Sequence[Packed]) -> list[Operand]:
        return pipeline.run(p["jaxpr"], [*consts, *carry, *unpack(of_row, row)], call.context, wanted)

    one_row = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, 0, keepdims=False), rows)
    replay, packings, outputs = _stable(step, init, call.context, one_row)

    def body(carry: list[Packed], row: list[Packed]) -> tuple[list[Packed], list[Packed]]:
        results = replay(carry, row)
        return pack(packings, results[:count]), pack(outputs, results[count:])

    carry, ys = lax.scan(body, pack(packings, init), rows, p["length"], p["reverse"], p["unroll"])
    stacked = [packing.with_index(lambda index: index[:, None]) for packing in outputs]
    return unpack(packings, carry) + unpack(stacked, [*map(_swap_leading, ys)])


@rule_for("while")
def while_loop(call: Call) -> Result:
    p, context = call.params, call.context
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    wanted = _needed_carries(p["body_jaxpr"], p["body_nconsts"], call.wanted, len(call.wanted))
    consts, init = _arguments(call)[first:second], pipeline.only_wanted(wanted, call.args[second:])

    def goes_on(values: Sequence[jax.Array]) -> jax.Array:
        return versions.as_function(p["cond_jaxpr"])(*call.values[:first], *values)[0]

    def freeze_finished(old: list[jax.Array], new: list[jax.Array]) -> list[jax.Array]:
        running = goes_on(old)
        return [
            jnp.where(lax.expand_dims(running, range(running.ndim, a.ndim)), b, a) for a, b in zip(old, new)
        ]

    def step(carry: list[Operand]) -> list[Operand]:
        new = pipeline.run(p["body_jaxpr"], [*consts, *carry], context, wanted)
        # Under vmap there is a condition for each sample.
        return (
            pipeline.apply(freeze_finished, context, carry, new) if p["cond_jaxpr"].out_avals[0].ndim else new
        )

    replay, packings, _ = _stable(step, init, context)
    final = lax.while_loop(
        lambda carry: jnp.any(goes_on([parts[0] for parts in carry])),
        lambda carry: pack(packings, replay(carry)),
        pack(packings, init),
    )
    return unpack(packings, final)


@rule_for("cond")
def cond(call: Call) -> Result:
    which, axes = call.values[0], versions.varying_mesh_axes(call.values[0])
    # JAX cannot vmap a branch that reads arrays which vary over fewer mesh axes than its predicate.
    vary = functools.partial(versions.vary_over, axes=axes)
    args = [
        JetArray.of(x.value, x.jacobian.map_data(vary), linear(vary, x.laplacian)) if is_jet(x) else x
        for x in _arguments(call)[1:]
    ]
    run = functools.partial(pipeline.run, args=args, wanted=call.wanted)
    context = call.context.with_algebra(jax.tree.map(vary, call.context.algebra))
    replays, found = zip(
        *(_traced(functools.partial(run, jaxpr, context=context)) for jaxpr in call.params["branches"])
    )
    packings = [functools.reduce(Packing.__or__, own) for own in zip(*found)]
    repacked = lambda replay: pack(packings, replay())
    branches: list[Callable[[], list[Packed]]] = [functools.partial(repacked, replay) for replay in replays]
    if axes:  # jit keeps NumPy constants from becoming operands, for the same reason
        branches = [*map(jax.jit, branches)]
    if platforms := call.params.get("branches_platforms"):
        named = {name: fn for names, fn in zip(platforms, branches) for name in names or ["default"]}
        return unpack(packings, lax.platform_dependent(**named))
    return unpack(packings, lax.switch(which, branches))


@rule_for("remat2")
def checkpoint(call: Call) -> Result:
    """The jets keep their structure across the border, also where that is only found at run time."""
    params, aliases = call.params, call.context.aliases
    args = _arguments(call)
    results: list[Operand] = []

    def body() -> tuple[list[jax.Array], list[jax.Array | None]]:
        results.extend(
            pipeline.run_within(params["jaxpr"], args, call.context, call.wanted, call.node.operands)
        )
        return arrays_of(results), [] if aliases is None else aliases.traced_arrays()

    prevent_cse = params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    arrays, of_aliases = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])()
    if aliases is not None:
        aliases.replace_traced_arrays(of_aliases)
    return with_arrays(results, arrays)


def _split_axes(spec: PartitionSpec) -> list[int]:
    return [axis for axis, part in enumerate(spec) if part]


def _specs_of_parts(spec: PartitionSpec) -> tuple[PartitionSpec, ...]:
    return spec, PartitionSpec(None, *spec), spec


@rule_for("shard_map")
def shard_map(call: Call) -> Result:
    """All devices run one program, so an index cannot change along an axis that is split."""
    p = call.params
    inputs = [Packing.of(x, _split_axes(spec)) for x, spec in zip(call.args, p["in_specs"])]
    outputs: list[Packing] = []

    def body(packed: list[Packed], algebra: JetAlgebra) -> list[Packed]:
        results = pipeline.run(
            p["jaxpr"], unpack(inputs, packed), call.context.with_algebra(algebra), call.wanted
        )
        outputs[:] = [Packing.of(y, _split_axes(spec)) for y, spec in zip(results, p["out_specs"])]
        return pack(outputs, results)

    packed = jax.shard_map(
        body,
        mesh=p["mesh"],
        in_specs=([*map(_specs_of_parts, p["in_specs"])], PartitionSpec()),
        out_specs=[*map(_specs_of_parts, p["out_specs"])],
        axis_names=versions.manual_axes(p),
        check_vma=p["check_vma"],
    )(pack(inputs, call.args), call.context.algebra)
    return unpack(outputs, packed)
