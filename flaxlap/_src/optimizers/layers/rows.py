"""Runs a program on a batch, for its layers' rows and for each sample's gradient by other parameters."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import programs, versions
from flaxlap._src.optimizers import batches
from flaxlap._src.optimizers.layers.blocks import Block
from flaxlap._src.optimizers.layers.finder import Layer, Use
from flaxlap._src.optimizers.layers.graph import Body, Graph, Node, Value
from flaxlap._src.optimizers.layers.views import View
from flaxlap._src.optimizers.models import Parts

Environment = dict[Value, jax.Array]
Nudges = dict[int, jax.Array]  # zeros that are added to the result of each use, whose gradients are its g
Seen = dict[int, tuple[jax.Array, jax.Array]]  # the input rows and the slots of each use


class Rows(NamedTuple):
    """A use's rows, as [sample, output of fn, loop step, row, slot, feature]."""

    inputs: jax.Array  # with size 1 for the output of fn, if that makes no difference
    outputs: jax.Array
    slots: jax.Array  # [sample, loop step, slot]: the places in the block's stack


def _read(env: Environment, value: Value) -> Any:
    return env[value] if value.constant is None else value.constant


def _shifted(env: Environment, start: np.ndarray, shifts: Sequence[tuple[Value, np.ndarray]]) -> jax.Array:
    steps = (
        jnp.asarray(table, np.int32).at[jnp.clip(_read(env, i), 0)].get(mode="clip") for i, table in shifts
    )
    return sum(steps, jnp.asarray(start, np.int32))


def _bind(node: Node, args: Sequence[jax.Array]) -> list[jax.Array]:
    if node.name == "tag":
        return [args[0]]
    if node.name == "step":
        return [lax.dynamic_index_in_dim(args[0], args[1], keepdims=False)]
    out = versions.bind(node.eqn.primitive, args, node.eqn.params)
    return out if node.eqn.primitive.multiple_results else [out]


def _unscaled(env: Environment, view: View, shape: tuple[int, ...]) -> jax.Array:
    x = lax.stop_gradient(env[view.source])
    for value in view.route:
        assert value.node
        first, *indices = value.node.inputs
        args = [jnp.broadcast_to(x, first.aval.shape), *(_read(env, index) for index in indices)]
        x = _bind(value.node, args)[value.node.outputs.index(value)]
    return jnp.broadcast_to(x, shape)


def _nudged(use: Use, env: Environment, nudge: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The result of a product, and its input rows."""
    product, node = use.product, use.product.node
    rows = product.input_rows(jnp.asarray(_read(env, product.x)))
    if not use.scales or node.name == "tag":
        args = [_read(env, x) for x in node.inputs]
        args[product.position] = lax.stop_gradient(args[product.position])
        return _bind(node, args)[0] + product.from_output_rows(nudge), rows
    # The scales move to the rows, where their gradients cost no more than the rows do.
    after = jnp.ones((), nudge.dtype)
    for view in use.scales:
        scale = jnp.ravel(_read(env, view.source))[_shifted(env, view.places, view.shifts)]
        scale = scale.astype(nudge.dtype) ** view.power
        if scale.shape[2] == 1 and product.kind != "embed":
            rows *= scale[None, :, :, 0]
        else:
            after *= scale[None, :, 0]
    kernel = product.matrices(_unscaled(env, use.view, product.kernel.aval.shape)).astype(nudge.dtype)
    if product.kind == "embed":
        y = kernel[0, rows[..., 0]]
    else:
        y = jnp.einsum("rsi,sio->rso", rows, kernel, precision=node.eqn.params["precision"])
    return product.from_output_rows((y + nudge) * after), rows


class _Runner:
    def __init__(self, uses: Sequence[Use], local: Callable[[Any], Any]) -> None:
        self.uses, self.local = uses, local
        self.numbers = {use.product.node: i for i, use in enumerate(uses)}

    def _inside(self, node: Node, nudges: Nudges) -> Nudges:
        return {i: x for i, x in nudges.items() if node in self.uses[i].product.node.within}

    def _scan(self, node: Node, env: Environment, nudges: Nudges) -> tuple[list[jax.Array], Seen]:
        (body,), params = node.bodies, node.eqn.params
        steps = [inner for inner in body.nodes if inner.name == "step"]
        rest = Body([inner for inner in body.nodes if inner.name != "step"], body.results)

        def step(carry: list[jax.Array], xs: tuple[jax.Array, list[jax.Array], Nudges]) -> Any:
            own = dict(zip([*body.arguments, *(s.outputs[0] for s in steps)], [xs[0], *carry, *xs[1]]))
            out, seen = self.run(rest, env | own, xs[2])
            return out[: len(carry)], (out[len(carry) :], seen)

        xs = jnp.arange(params["length"], dtype=np.int32), [_read(env, s.inputs[0]) for s in steps], nudges
        start = [_read(env, x) for x in node.inputs]
        end, (ys, seen) = lax.scan(step, start, xs, reverse=params["reverse"], unroll=params["unroll"])
        return [*end, *ys], seen

    def _cond(self, node: Node, env: Environment, nudges: Nudges) -> tuple[list[jax.Array], Seen]:
        def idle(i: int) -> tuple[jax.Array, jax.Array]:
            product, shape = self.uses[i].product, nudges[i].shape[:-1]
            width, dtype = (1, np.int32) if product.kind == "embed" else (product.sizes[2], nudges[i].dtype)
            return jnp.zeros((*shape, width), dtype), jnp.zeros((*shape[:-2], shape[-1]), np.int32)

        def branch(body: Body) -> tuple[list[jax.Array], Seen]:
            out, seen = self.run(body, dict(env), nudges)
            return out, self.local({i: seen[i] if i in seen else idle(i) for i in nudges})

        return lax.switch(_read(env, node.inputs[0]), [functools.partial(branch, b) for b in node.bodies])

    def run(self, body: Body, env: Environment, nudges: Nudges) -> tuple[list[jax.Array], Seen]:
        seen: Seen = {}
        for node in body.nodes:
            with programs.equation_context(node.eqn):
                if node.bodies:
                    nested = self._scan if node.name == "scan" else self._cond
                    out, inner = nested(node, env, self._inside(node, nudges))
                    seen |= inner
                elif (i := self.numbers.get(node)) is not None:
                    y, rows = _nudged(self.uses[i], env, nudges[i])
                    out, seen[i] = [y], (rows, _shifted(env, self.uses[i].slots, self.uses[i].slot_shifts))
                else:
                    out = _bind(node, [_read(env, x) for x in node.inputs])
            env.update(zip(node.outputs, out, strict=True))
        return [_read(env, y) for y in body.results], seen


def _placed(rows: jax.Array, places: np.ndarray, size: int) -> jax.Array:
    if np.array_equal(places, np.arange(size)):
        return rows
    return jnp.zeros_like(rows, shape=(*rows.shape[:-1], size)).at[..., places].add(rows)


def _in_block(block: Block, use: Use, x: jax.Array, g: jax.Array, slots: jax.Array) -> Rows:
    """One sample's rows, with the features in the block's order."""
    steps, (ins, outs) = math.prod(use.loops), block.sizes
    a, g = x.reshape(1, steps, *x.shape[-3:]), g.reshape(len(g), steps, *g.shape[-3:])
    if use.transposed:
        a, g = g, jnp.where((g != 0).any(-1, keepdims=True), a, 0)
    if block.kind == "embed":
        a = a if np.array_equal(use.ins, np.arange(ins)) else jnp.asarray(use.ins)[a]
    else:
        a = _placed(a, use.ins, ins - (block.bias is not None))
    if block.bias is not None:
        a = jnp.concatenate([a, jnp.full_like(a[..., :1], use.bias is not None)], -1)
    g = _placed(g, use.outs, outs)
    if jnp.iscomplexobj(g) and use.view.source.aval.dtype.kind != "c":  # the gradient is Re(a g^T)
        a, g = jnp.concatenate([a.real, a.imag], 2), jnp.concatenate([g.real, -g.imag], 2)
    return Rows(a, g, slots.reshape(steps, -1))


def measure(
    graph: Graph, layers: Sequence[Layer], others: Sequence[int], parts: Parts, batch: Any, weights: jax.Array
) -> tuple[jax.Array, list[list[Rows]], Mapping[int, jax.Array]]:
    """The program's results, each layer's rows, and the gradients [sample, output, ...] by `others`.

    The outputs are the combinations weights[sample, output] of the program's results. A gradient by a
    layer's kernel leaves out what its rows hold.
    """
    uses, local = [use for layer in layers for use in layer.uses], batches.localizer((parts, batch))
    runner = _Runner(uses, local)

    def of_sample(sample: Any, weights: jax.Array) -> Any:
        def forward(moving: dict[int, jax.Array], nudges: Nudges) -> tuple[jax.Array, Seen]:
            args = [*map(moving.get, range(len(parts.params)), parts.params), *parts.rest]
            env = dict(zip(graph.body.arguments, [*args, *jax.tree.leaves(sample)], strict=True))
            (result,), seen = runner.run(graph.body, env, nudges)
            return local(jnp.asarray(result)), seen

        zeros = {
            i: jnp.zeros((*use.loops, *use.product.sizes[:2], use.product.sizes[3]), use.product.y.aval.dtype)
            for i, use in enumerate(uses)
        }
        result, pull, seen = jax.vjp(
            forward, {i: parts.params[i] for i in others}, local(zeros), has_aux=True
        )
        gradients, gs = jax.vmap(pull)(local(weights.astype(result.dtype)))
        found = ((seen[i][0], gs[i], seen[i][1]) for i in range(len(uses)))
        return (
            result,
            [[_in_block(own.block, use, *next(found)) for use in own.uses] for own in layers],
            gradients,
        )

    return jax.vmap(of_sample)(batch, weights)
