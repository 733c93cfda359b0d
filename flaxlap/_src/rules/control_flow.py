"""The rules of loops, branches, checkpoints and `shard_map`.

Each stays one operation, which takes the arrays of the jets as further operands. A `Packing` says how a jet
is turned into such arrays and back.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from flaxlap._src import meshes, programs, tuning, versions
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
    """Returns the arguments with constant integers as NumPy arrays, so that they stay known in a body."""
    args = list(call.args)
    for position, operand in enumerate(call.node.operands):
        if operand.constant and jnp.issubdtype(operand.dtype, jnp.integer):
            args[position] = call.known(position)  # type: ignore[call-overload]
    return args


def _trace_once(body: _Body, *args: Sequence[Packed]) -> tuple[_Body, list[Packing]]:
    """Traces `body`, and returns a function that replays the trace, and the packings of its results.

    The packings are only known after a trace. Tracing `body` again to use it would double the time with each
    level of nesting.
    """
    packings: list[Packing] = []

    def packed_body(*xs: Sequence[Packed]) -> list[Packed]:
        results = body(*xs)
        packings.extend(map(Packing.of, results))
        return pack(packings, results)

    jaxpr, shapes = jax.make_jaxpr(packed_body, return_shape=True)(*args)
    result_tree = jax.tree.structure(shapes)
    evaluate = versions.as_function(jaxpr)

    def replay(*xs: Sequence[Packed]) -> list[Operand]:
        arrays = evaluate(*jax.tree.leaves(xs))
        return unpack(packings, result_tree.unflatten(arrays))

    return replay, packings


def _trace_loop(
    step: _Body, carry: list[Operand], context: Context, *other_args: Sequence[Packed]
) -> tuple[_Body, list[Packing], list[Packing]]:
    """Traces the step of a loop, and widens the packings of the carry until a step no longer outgrows them.

    Returns:
      A function that replays `step` on a packed carry and `other_args`, the packings that hold the carry
      after any number of steps, and the packings of the step's other results.
    """
    packings = [Packing.of(x) for x in carry]
    journal = [] if context.journal is None else context.journal
    journal_length = len(journal)

    def packed_step(packed_carry: Sequence[Packed], *others: Sequence[Packed]) -> list[Operand]:
        return step(unpack(packings, packed_carry), *others)

    attempts = 0
    while True:
        # The carry is passed, not closed over: a counter that starts as a literal must not look constant.
        replay, result_packings = _trace_once(packed_step, pack(packings, carry), *other_args)
        outgrown = [i for i, packing in enumerate(packings) if not packing.holds(result_packings[i])]
        if not outgrown:
            return replay, packings, result_packings[len(carry) :]

        del journal[journal_length:]  # `explain` shows only the trace that is kept.
        attempts += 1
        for i in outgrown:
            packings[i] = packings[i] | result_packings[i]
            if attempts >= tuning.MAX_GROWTH_STEPS:
                packings[i] = packings[i].dense(context.algebra.size)


def _needed_carries(
    body: versions.Jaxpr, const_count: int, wanted: list[bool], carry_count: int
) -> list[bool]:
    """Extends `wanted` by the carries whose derivatives reach a wanted result in a later step."""
    jaxpr = versions.closed(body).jaxpr
    carry_inputs = jaxpr.invars[const_count : const_count + carry_count]
    while True:
        wanted_outputs = [var for var, is_wanted in zip(jaxpr.outvars, wanted) if is_wanted]
        needed = set(programs.variables(wanted_outputs))
        for eqn in reversed(jaxpr.eqns):
            is_needed = any(var in needed and is_differentiable(var.aval) for var in eqn.outvars)
            if (is_needed and eqn.primitive.name != "stop_gradient") or eqn.effects:
                needed.update(programs.variables(eqn.invars))

        extended = list(wanted)
        for position, var in enumerate(carry_inputs):
            if var in needed:
                extended[position] = True
        if extended == wanted:
            return wanted
        wanted = extended


def _swap_slots_and_steps(stacks: Sequence[Packed]) -> list[Packed]:
    """Swaps the first two axes of each Jacobian, since a jet has its slots first and `scan` its steps."""
    swapped: list[Packed] = []
    for value, data, laplacian in stacks:
        if data is not None:
            data = jnp.swapaxes(data, 0, 1)
        swapped.append((value, data, laplacian))
    return swapped


def _packings_of_first_step(stacked: Sequence[Packing]) -> list[Packing]:
    return [packing.with_index(lambda index: index[:, 0]) for packing in stacked]


def _scan_without_carry(call: Call, consts: Sequence[Operand], xs: Sequence[Operand]) -> list[Operand] | None:
    """Runs a scan with no carry whose steps each have separate directions, or returns None for any other.

    All steps then use the directions of the first under other weights, so none needs slots for the others'.
    """
    params = call.params
    metric = call.context.algebra.metric
    xs_packings = [Packing.of(x) for x in xs]
    if not isinstance(metric, Diagonal) or any(map(is_jet, consts)):
        return None
    indices = [packing.index for packing in xs_packings if packing.index is not None]
    relabelling = Relabelling.of(indices, params["length"])
    if not relabelling:
        return None

    x_packings = _packings_of_first_step(xs_packings)
    y_packings: list[Packing] = []

    def step(_: None, inputs: tuple[list[Packed], jax.Array | None]) -> tuple[None, list[Packed]]:
        packed_x, weights = inputs
        context = call.context.with_metric(relabelling.metric(metric, weights))
        args = [*consts, *unpack(x_packings, packed_x)]
        results = pipeline.run(params["jaxpr"], args, context, call.wanted)
        y_packings[:] = map(Packing.of, results)
        return None, pack(y_packings, results)

    packed_xs = _swap_slots_and_steps(pack(xs_packings, xs))
    inputs = (packed_xs, relabelling.weights(metric))
    _, packed_ys = lax.scan(step, None, inputs, params["length"], params["reverse"], params["unroll"])
    ys_packings = [packing.with_index(relabelling.of_steps) for packing in y_packings]
    return unpack(ys_packings, _swap_slots_and_steps(packed_ys))


def _scan_with_shared_slots(
    call: Call, consts: Sequence[Operand], init: list[Operand], xs: Sequence[Operand], wanted: list[bool]
) -> list[Operand]:
    """Runs any scan. All steps run one program, so an index cannot change from one step to the next."""
    params = call.params
    xs_packings = [Packing.of(x, constant_along=[0]) for x in xs]
    packed_xs = _swap_slots_and_steps(pack(xs_packings, xs))
    x_packings = _packings_of_first_step(xs_packings)

    def step(carry: list[Operand], packed_x: Sequence[Packed]) -> list[Operand]:
        args = [*consts, *carry, *unpack(x_packings, packed_x)]
        return pipeline.run(params["jaxpr"], args, call.context, wanted)

    first_x = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, 0, keepdims=False), packed_xs)
    replay, carry_packings, y_packings = _trace_loop(step, init, call.context, first_x)

    def body(packed_carry: list[Packed], packed_x: list[Packed]) -> tuple[list[Packed], list[Packed]]:
        results = replay(packed_carry, packed_x)
        return pack(carry_packings, results[: len(init)]), pack(y_packings, results[len(init) :])

    packed_init = pack(carry_packings, init)
    packed_carry, packed_ys = lax.scan(
        body, packed_init, packed_xs, params["length"], params["reverse"], params["unroll"]
    )
    carry = unpack(carry_packings, packed_carry)
    ys_packings = [packing.with_index(lambda index: index[:, None]) for packing in y_packings]
    ys = unpack(ys_packings, _swap_slots_and_steps(packed_ys))
    return carry + ys


@rule_for("scan")
def scan(call: Call) -> Result:
    const_count, carry_count = versions.scan_counts(call.params, len(call.args))
    xs_start = const_count + carry_count
    wanted = _needed_carries(call.params["jaxpr"], const_count, call.wanted, carry_count)
    consts = _arguments(call)[:const_count]
    init = pipeline.only_wanted(wanted, call.args[const_count:xs_start])
    xs = call.args[xs_start:]

    if not call.params["length"]:
        empty_ys = call.primals()[carry_count:]
        return [*init, *empty_ys]
    if not carry_count:
        results = _scan_without_carry(call, consts, xs)
        if results:
            return results
    return _scan_with_shared_slots(call, consts, init, xs, wanted)


@rule_for("while")
def while_loop(call: Call) -> Result:
    params = call.params
    # The arguments are the constants of the condition, those of the body, and the carry.
    consts_start = params["cond_nconsts"]
    carry_start = consts_start + params["body_nconsts"]
    wanted = _needed_carries(params["body_jaxpr"], params["body_nconsts"], call.wanted, len(call.wanted))
    consts = _arguments(call)[consts_start:carry_start]
    init = pipeline.only_wanted(wanted, call.args[carry_start:])
    # Under vmap there is a condition for each sample, and the loop runs until the last has finished.
    is_batched = params["cond_jaxpr"].out_avals[0].ndim > 0

    def is_running(values: Sequence[jax.Array]) -> jax.Array:
        return versions.as_function(params["cond_jaxpr"])(*call.values[:consts_start], *values)[0]

    def freeze_finished(old_carry: list[jax.Array], new_carry: list[jax.Array]) -> list[jax.Array]:
        running = is_running(old_carry)
        carry = []
        for old, new in zip(old_carry, new_carry):
            mask = lax.expand_dims(running, range(running.ndim, old.ndim))
            carry.append(jnp.where(mask, new, old))
        return carry

    def step(carry: list[Operand]) -> list[Operand]:
        new_carry = pipeline.run(params["body_jaxpr"], [*consts, *carry], call.context, wanted)
        if is_batched:
            return pipeline.apply(freeze_finished, call.context, carry, new_carry)
        return new_carry

    replay, packings, _ = _trace_loop(step, init, call.context)

    def condition(packed_carry: list[Packed]) -> jax.Array:
        values = [value for value, _, _ in packed_carry]
        return jnp.any(is_running(values))

    def body(packed_carry: list[Packed]) -> list[Packed]:
        return pack(packings, replay(packed_carry))

    return unpack(packings, lax.while_loop(condition, body, pack(packings, init)))


def _choose_branch(call: Call, branches: Sequence[Callable[[], list[Packed]]]) -> list[Packed]:
    """Runs the branch that the `cond` selects, by its predicate or by the platform."""
    platforms = call.params.get("branches_platforms")
    if not platforms:
        return lax.switch(call.values[0], branches)
    by_platform = {}
    for names, branch in zip(platforms, branches):
        for name in names or ["default"]:
            by_platform[name] = branch
    return lax.platform_dependent(**by_platform)


@rule_for("cond")
def cond(call: Call) -> Result:
    # JAX cannot vmap a branch that reads arrays which vary over fewer mesh axes than its predicate.
    mesh_axes = versions.varying_mesh_axes(call.values[0])
    vary = functools.partial(meshes.vary_over, axes=mesh_axes)
    args = []
    for x in _arguments(call)[1:]:
        if is_jet(x):
            x = JetArray.of(x.value, x.jacobian.map_data(vary), linear(vary, x.laplacian))
        args.append(x)
    context = call.context.with_algebra(jax.tree.map(vary, call.context.algebra))

    replays = []
    packings_by_branch = []
    for jaxpr in call.params["branches"]:
        run_branch = functools.partial(pipeline.run, jaxpr, args=args, context=context, wanted=call.wanted)
        replay, branch_packings = _trace_once(run_branch)
        replays.append(replay)
        packings_by_branch.append(branch_packings)
    # All branches must return the same arrays, so each result gets the slots that any branch needs.
    packings = [functools.reduce(Packing.__or__, of_result) for of_result in zip(*packings_by_branch)]

    def repacked(replay: _Body) -> list[Packed]:
        return pack(packings, replay())

    branches: list[Callable[[], list[Packed]]] = [functools.partial(repacked, replay) for replay in replays]
    if mesh_axes:
        # `jit` keeps NumPy constants from becoming operands, which would not vary over the mesh axes either.
        branches = [jax.jit(branch) for branch in branches]
    return unpack(packings, _choose_branch(call, branches))


@rule_for("remat2")
def checkpoint(call: Call) -> Result:
    """Runs the body under a checkpoint. The jets keep their structure, with their aliases and edges."""
    aliases = call.context.aliases
    args = _arguments(call)
    results: list[Operand] = []

    def body() -> tuple[list[jax.Array], list[jax.Array | None]]:
        jaxpr = call.params["jaxpr"]
        results.extend(pipeline.run_within(jaxpr, args, call.context, call.wanted, call.node.operands))
        alias_arrays = [] if aliases is None else aliases.traced_arrays()
        return arrays_of(results), alias_arrays

    prevent_cse = call.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):  # It has a flag for each argument, but `body` takes none.
        prevent_cse = any(prevent_cse)
    arrays, alias_arrays = jax.checkpoint(body, prevent_cse=prevent_cse, policy=call.params["policy"])()
    if aliases is not None:
        aliases.replace_traced_arrays(alias_arrays)
    return with_arrays(results, arrays)


def _sharded_packings(xs: Sequence[Operand], specs: Sequence[PartitionSpec]) -> list[Packing]:
    """All devices run one program, so these packings have indices that are constant along the split axes."""
    packings = []
    for x, spec in zip(xs, specs):
        split_axes = [axis for axis, mesh_axes in enumerate(spec) if mesh_axes]
        packings.append(Packing.of(x, split_axes))
    return packings


def _packed_specs(specs: Sequence[PartitionSpec]) -> list[tuple[PartitionSpec, ...]]:
    """Returns the specs for the value, the Jacobian and the Laplacian of each jet. Slots are never split."""
    return [(spec, PartitionSpec(None, *spec), spec) for spec in specs]


@rule_for("shard_map")
def shard_map(call: Call) -> Result:
    params = call.params
    arg_packings = _sharded_packings(call.args, params["in_specs"])
    result_packings: list[Packing] = []

    def body(packed_args: list[Packed], algebra: JetAlgebra) -> list[Packed]:
        args = unpack(arg_packings, packed_args)
        results = pipeline.run(params["jaxpr"], args, call.context.with_algebra(algebra), call.wanted)
        result_packings[:] = _sharded_packings(results, params["out_specs"])
        return pack(result_packings, results)

    sharded_body = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(_packed_specs(params["in_specs"]), PartitionSpec()),
        out_specs=_packed_specs(params["out_specs"]),
        axis_names=versions.manual_axes(params),
        check_vma=params["check_vma"],
    )
    packed_results = sharded_body(pack(arg_packings, call.args), call.context.algebra)
    return unpack(result_packings, packed_results)
