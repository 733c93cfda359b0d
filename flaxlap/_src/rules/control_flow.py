"""Calls, loops and branches. Each stays one operation, with the jets' parts as further operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from flaxlap._src import versions
from flaxlap._src.algebra.jet import JetArray, is_jet, linear
from flaxlap._src.algebra.layout import Layout, Packed, pack, settled, unpack
from flaxlap._src.interpret import interpreter
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules import families

# A carry whose support still grows after this many steps is made dense.
_MAX_GROWTH_STEPS = 3


@rule_for(*families.PLAIN_CALLS)
def inline(call: Call) -> Any:
    return interpreter.run(versions.sub_jaxprs(call.equation)[0], call.args, call.context, call.wanted)


def _layouts_of(fn: Callable[..., Sequence[Any]], *args: Any) -> list[Layout]:
    """The layouts of the results of `fn`, from a trace that is thrown away."""
    layouts: list[Layout] = []
    jax.make_jaxpr(lambda *xs: layouts.extend(map(Layout.of, fn(*xs))))(*args)
    return layouts


def _stable_layouts(
    step: Callable[..., Sequence[Any]], carry: list[Any], context: Context, *rest: Any
) -> list[Layout]:
    """Layouts that hold the carry after any number of calls of step(carry, context, *rest)."""
    layouts, quiet, steps = [*map(Layout.of, carry)], context.replace(observer=None), 0
    while True:
        # Arrays are passed, not closed over: a counter that starts as a literal must not look constant.
        after = _layouts_of(
            lambda packed, *xs, now=layouts: step(unpack(now, packed), quiet, *xs),
            pack(layouts, carry),
            *rest,
        )
        grows = [not old.holds(new) for old, new in zip(layouts, after)]
        if not any(grows):
            return layouts
        steps += 1
        layouts = [old | new if grew else old for old, new, grew in zip(layouts, after, grows)]
        if steps >= _MAX_GROWTH_STEPS:
            layouts = [old.dense(context.metric.size) if grew else old for old, grew in zip(layouts, grows)]


def _needed_carries(body: Any, first: int, wanted: list[bool], count: int) -> list[bool]:
    """Extends `wanted` by the carries whose derivatives reach a wanted result in a later step."""
    jaxpr = versions.closed(body).jaxpr
    while True:
        needed = interpreter.wanted_variables(jaxpr, wanted)
        more = [want or (i < count and jaxpr.invars[first + i] in needed) for i, want in enumerate(wanted)]
        if more == wanted:
            return wanted
        wanted = more


def _swap_leading(packed: Packed) -> Packed:
    value, data, laplacian = packed
    return value, None if data is None else jnp.swapaxes(data, 0, 1), laplacian


@rule_for("scan")
def scan(call: Call) -> Any:
    p = call.params
    first, count = versions.scan_counts(p, len(call.args))
    wanted = _needed_carries(p["jaxpr"], first, call.wanted, count)
    args = settled(call.args)
    consts, init, xs = (
        args[:first],
        interpreter.only_wanted(wanted, args[first : first + count]),
        args[first + count :],
    )
    stacked = [Layout.of(x, constant_along=[0]) for x in xs]
    rows = [_swap_leading(parts) for parts in pack(stacked, xs)]
    row_layouts = [layout.with_index(lambda index: index[:, 0]) for layout in stacked]

    def step(carry: list[Any], row: Sequence[Packed], context: Context) -> list[Any]:
        inputs = [*settled(consts), *carry, *unpack(row_layouts, row)]
        return interpreter.run_to_the_end(p["jaxpr"], inputs, context, wanted)

    def trial(carry: list[Any], context: Context, rows: list[Packed]) -> list[Any]:
        row = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, 0, keepdims=False), rows)
        return step(carry, row, context)[:count]

    if not p["length"]:
        return [*init, *call.primal()[count:]]
    layouts = _stable_layouts(trial, init, call.context, rows)
    outputs: list[Layout] = []

    def body(carry: list[Packed], row: list[Packed]) -> tuple[list[Packed], list[Packed]]:
        results = step(unpack(layouts, carry), row, call.context)
        outputs[:] = map(Layout.of, results[count:])
        return pack(layouts, results[:count]), pack(outputs, results[count:])

    carry, ys = lax.scan(body, pack(layouts, init), rows, p["length"], p["reverse"], p["unroll"])
    outputs = [layout.with_index(lambda index: index[:, None]) for layout in outputs]
    return unpack(layouts, carry) + unpack(outputs, [*map(_swap_leading, ys)])


@rule_for("while")
def while_loop(call: Call) -> Any:
    p, args = call.params, settled(call.args)
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    wanted = _needed_carries(p["body_jaxpr"], p["body_nconsts"], call.wanted, len(call.wanted))
    consts, init = args[first:second], interpreter.only_wanted(wanted, args[second:])

    def goes_on(values: Sequence[Any]) -> jax.Array:
        return versions.as_function(p["cond_jaxpr"])(*call.values[:first], *values)[0]

    def freeze_finished(old: list[Any], new: list[Any]) -> list[Any]:
        running = goes_on(old)
        return [
            jnp.where(lax.expand_dims(running, range(running.ndim, a.ndim)), b, a) for a, b in zip(old, new)
        ]

    def step(carry: list[Any], context: Context) -> list[Any]:
        new = interpreter.run_to_the_end(p["body_jaxpr"], [*settled(consts), *carry], context, wanted)
        # Under vmap there is a condition for each sample.
        return (
            interpreter.apply(freeze_finished, context, carry, new)
            if p["cond_jaxpr"].out_avals[0].ndim
            else new
        )

    layouts = _stable_layouts(step, init, call.context)
    final = lax.while_loop(
        lambda carry: jnp.any(goes_on([parts[0] for parts in carry])),
        lambda carry: pack(layouts, step(unpack(layouts, carry), call.context)),
        pack(layouts, init),
    )
    return unpack(layouts, final)


@rule_for("cond")
def cond(call: Call) -> Any:
    which, *args = call.args
    # JAX cannot vmap a branch that reads arrays which vary over fewer mesh axes than its predicate.
    vary = functools.partial(versions.vary_over, axes=versions.varying_mesh_axes(which))
    args = [
        JetArray(x.value, (x.jacobian.map_data(vary), linear(vary, x.laplacian))) if is_jet(x) else x
        for x in args
    ]
    outer = call.context.replace(metric=jax.tree.map(vary, call.context.metric))

    def branch(jaxpr: Any, context: Context) -> list[Any]:
        return interpreter.run_to_the_end(jaxpr, settled(args), context, call.wanted)

    quiet, layouts = outer.replace(observer=None), [Layout()] * len(call.wanted)
    for jaxpr in call.params["branches"]:
        layouts = [a | b for a, b in zip(layouts, _layouts_of(lambda jaxpr=jaxpr: branch(jaxpr, quiet)))]
    branches = [lambda jaxpr=jaxpr: pack(layouts, branch(jaxpr, outer)) for jaxpr in call.params["branches"]]
    if versions.varying_mesh_axes(
        which
    ):  # jit keeps NumPy constants from becoming operands, for the same reason
        branches = [*map(jax.jit, branches)]
    if platforms := call.params.get("branches_platforms"):
        named = {name: fn for names, fn in zip(platforms, branches) for name in names or ["default"]}
        return unpack(layouts, lax.platform_dependent(**named))
    return unpack(layouts, lax.switch(which, branches))


@rule_for("remat2")
def checkpoint(call: Call) -> Any:
    args = settled(call.args)
    layouts: list[Layout] = []

    def body() -> list[Packed]:
        results = interpreter.run_to_the_end(call.params["jaxpr"], args, call.context, call.wanted)
        layouts[:] = map(Layout.of, results)
        return pack(layouts, results)

    prevent_cse = call.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    packed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=call.params["policy"])()
    return unpack(layouts, packed)


def _split_axes(spec: PartitionSpec) -> list[int]:
    return [axis for axis, part in enumerate(spec) if part]


def _specs_of_parts(spec: PartitionSpec) -> tuple[PartitionSpec, ...]:
    return spec, PartitionSpec(None, *spec), spec


@rule_for("shard_map")
def shard_map(call: Call) -> Any:
    """All devices run one program, so an index cannot change along an axis that is split."""
    p = call.params
    inputs = [Layout.of(x, _split_axes(spec)) for x, spec in zip(call.args, p["in_specs"])]
    outputs: list[Layout] = []

    def body(packed: list[Packed], metric: Any) -> list[Packed]:
        context = call.context.replace(metric=metric)
        results = interpreter.run_to_the_end(p["jaxpr"], unpack(inputs, packed), context, call.wanted)
        outputs[:] = [Layout.of(y, _split_axes(spec)) for y, spec in zip(results, p["out_specs"])]
        return pack(outputs, results)

    packed = jax.shard_map(
        body,
        mesh=p["mesh"],
        in_specs=([*map(_specs_of_parts, p["in_specs"])], PartitionSpec()),
        out_specs=[*map(_specs_of_parts, p["out_specs"])],
        axis_names=versions.manual_axes(p),
        check_vma=p["check_vma"],
    )(pack(inputs, call.args), call.context.metric)
    return unpack(outputs, packed)
