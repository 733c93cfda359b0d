"""Evaluates a jaxpr while following each parameter to the tags that use it.

Parameters are followed through calls, loops and branches, and through the transposes and slices that
pick one layer out of a stack. Anything else that reads one is reported as an untagged use.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax import lax
from jax.extend.core import Literal

from flaxlap._src import versions
from flaxlap._src.optimizers.kfac import tags
from flaxlap._src.rules.marker import marker_p
from flaxlap.kfac import _kfac_jax as kfac_jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracked:
    """A parameter, or a part of it. The leading axes of each probe match the axes of `value`."""

    value: jax.Array
    probes: tags.Moments | None
    index: int = dataclasses.field(metadata=dict(static=True))  # which parameter
    axes: tuple[int, ...] = dataclasses.field(metadata=dict(static=True))  # the parameter's, that remain


@dataclasses.dataclass(frozen=True)
class Use:
    y: jax.Array
    x: jax.Array
    kernel: Tracked
    bias: Any  # an array, a `Tracked` or None
    depth: int
    product: tags.Product
    manual: bool = False  # the user's tag, which vouches for every use of its parameters


class Listener(Protocol):
    def tagged(self, use: Use) -> jax.Array:
        """Returns the value of `use.y`."""

    def untagged(self, index: int) -> None: ...


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Tracked) else x


def _release(x: Any, listener: Listener) -> Any:
    if isinstance(x, Tracked):
        listener.untagged(x.index)
    return _value(x)


def _view(name: str, x: Tracked, starts: list[Any], params: dict[str, Any], value: jax.Array) -> Tracked:
    """Does to the probes what made `value` from `x`."""
    rank = len(x.axes)
    kept = params.get("permutation", [a for a in range(rank) if a not in params.get("dimensions", ())])

    def follow(probe: jax.Array) -> jax.Array:
        if name == "transpose":
            return probe.transpose(*kept, *range(rank, probe.ndim))
        if name == "squeeze":
            return lax.squeeze(probe, params["dimensions"])
        for axis in (a for a in range(rank) if value.shape[a] != x.value.shape[a]):
            if name == "dynamic_slice":
                probe = lax.dynamic_slice_in_dim(probe, starts[axis], value.shape[axis], axis)
            else:
                bounds = params["start_indices"], params["limit_indices"], params["strides"] or (1,) * rank
                start, limit, stride = (bound[axis] for bound in bounds)
                probe = lax.slice_in_dim(probe, start, limit, stride, axis)
        return probe

    return Tracked(value, jax.tree.map(follow, x.probes), x.index, tuple(x.axes[a] for a in kept))


class _CarryChanges(Exception):
    """The step of a scan does not hand on the parameter that it got at this place of the carry."""


def _scan(params: dict[str, Any], args: list[Any], listener: Listener) -> list[Any]:
    fixed, carried = versions.scan_counts(params, len(args))
    consts, start, xs = args[:fixed], args[fixed : fixed + carried], args[fixed + carried :]
    scanned = {(x.index, x.axes[1:]): x.axes for x in xs if isinstance(x, Tracked)}
    xs = [dataclasses.replace(x, axes=x.axes[1:]) if isinstance(x, Tracked) else x for x in xs]

    def hand_on(place: int, old: Any, new: Any) -> Any:
        if not isinstance(old, Tracked):
            return _release(new, listener)
        if not isinstance(new, Tracked) or (new.index, new.axes) != (old.index, old.axes):
            raise _CarryChanges(place)
        return new

    def stack(y: Any) -> Any:
        if isinstance(y, Tracked) and (y.index, y.axes) in scanned:
            return dataclasses.replace(y, axes=scanned[y.index, y.axes])
        return _release(y, listener)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        out = _run(params["jaxpr"], [*consts, *carry, *slices], listener)
        return [*map(hand_on, range(carried), carry, out)], [*map(stack, out[carried:])]

    while True:
        try:
            end, ys = lax.scan(step, start, xs, params["length"], params["reverse"], params["unroll"])
            return [*end, *ys]
        except _CarryChanges as change:
            start[change.args[0]] = _release(start[change.args[0]], listener)


def _cond(params: dict[str, Any], args: list[Any], listener: Listener) -> list[Any]:
    # nnx.cond returns the model's state from each branch. What all of them hand back stays tracked.
    def branch(jaxpr: Any, passed: Sequence[Any], *operands: Any) -> list[Any]:
        out = _run(jaxpr, operands, listener)
        return [None if same else _release(y, listener) for y, same in zip(out, passed)]

    def sources(jaxpr: Any) -> list[Any]:
        places = {var: i for i, var in enumerate(jaxpr.jaxpr.invars, 1)}
        return [None if isinstance(var, Literal) else places.get(var) for var in jaxpr.jaxpr.outvars]

    passed = [same[0] if len({*same}) == 1 else None for same in zip(*map(sources, params["branches"]))]
    out = lax.switch(args[0], [functools.partial(branch, b, passed) for b in params["branches"]], *args[1:])
    return [args[place] if place else y for y, place in zip(out, passed)]


def _manual_tag(eqn: Any, args: list[Any], listener: Listener) -> Any:
    data = eqn.primitive.layer_data(args, eqn.params)
    if eqn.params["meta"].variant not in ("dense", "repeated_dense"):
        return data.outputs[0]
    y, x = (_release(v, listener) for v in (*data.outputs, *data.inputs))
    kernel, bias = [*data.params, None][:2]
    if not isinstance(kernel, Tracked) or (*x.shape, *y.shape[-1:]) != (*y.shape[:-1], *kernel.value.shape):
        return y
    product = tags.Product("dense", (-2,), (-1,))
    return listener.tagged(Use(y[..., None, :], x[..., None, :], kernel, bias, 1, product, True))[..., 0, :]


def _evaluate(eqn: Any, args: list[Any], listener: Listener) -> Any:
    primitive, params = eqn.primitive, eqn.params
    name = primitive.name if versions.is_jax_primitive(primitive) else ""
    if primitive is tags.claim_p:
        return [_release(args[0], listener), *map(_value, args[1:])]
    if primitive is tags.tag_p:
        y, x, kernel, bias, *_ = *args, None
        use = Use(y, _value(x), kernel, bias, **params)
        return listener.tagged(use) if isinstance(kernel, Tracked) else y
    if isinstance(primitive, kfac_jax.LayerTag):
        return _manual_tag(eqn, args, listener)
    if any(isinstance(x, Tracked) for x in args):
        if primitive is marker_p or name in ("jit", "closed_call", "eval_jaxpr"):
            return _run(versions.sub_jaxprs(eqn)[0], args, listener)
        if primitive is jax.extend.core.primitives.remat_p:
            body = functools.partial(_run, params["jaxpr"], listener=listener)
            return jax.checkpoint(body, policy=params["policy"])(args)
        if name in ("scan", "cond"):
            return (_scan if name == "scan" else _cond)(params, args, listener)
        if name in ("transpose", "squeeze", "slice", "dynamic_slice", "copy", "sharding_constraint"):
            value = versions.bind(primitive, [*map(_value, args)], params)
            return _view(name, args[0], args[1:], params, value)
    return versions.bind(primitive, [_release(x, listener) for x in args], params)


def _run(jaxpr: Any, args: Sequence[Any], listener: Listener) -> list[Any]:
    closed = versions.closed(jaxpr)
    env = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else env[var]

    for eqn in closed.jaxpr.eqns:
        with versions.equation_context(eqn):
            out = _evaluate(eqn, [*map(read, eqn.invars)], listener)
        env.update(zip(eqn.outvars, out if eqn.primitive.multiple_results else [out], strict=True))
    return [*map(read, closed.jaxpr.outvars)]


def run(jaxpr: Any, args: Sequence[Any], listener: Listener) -> list[jax.Array]:
    return [_release(y, listener) for y in _run(jaxpr, args, listener)]
