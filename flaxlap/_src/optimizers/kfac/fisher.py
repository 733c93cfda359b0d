"""Chooses the blocks of F = mean_i Re(J_i^H J_i), and measures them on a batch."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors
from flaxlap._src.chunking.chunks import with_mask
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.layers import finder, rows
from flaxlap._src.optimizers.layers.blocks import Block, Shape
from flaxlap._src.optimizers.layers.finder import Layer, Use
from flaxlap._src.optimizers.layers.graph import Graph
from flaxlap._src.optimizers.models import Parts, Path, SampleFunction, Terms, key_of, show

_GENERIC_SHARE_TO_WARN_OF = 0.2
# A factor of a higher order than this may have only so many times the entries of its kernel.
_LARGE_FACTOR, _FACTOR_PER_KERNEL = 2048, 64
# The most numbers in the rows of a chunk. Gradients of single samples get a part of that: they are read
# once, so only a cache makes them fast.
_CPU_CHUNK, _ACCELERATOR_CHUNK, _GRADIENT_COST = 1 << 26, 1 << 29, 32
_OUTPUTS_AT_ONCE = 4


class Moments(NamedTuple):
    """Sums over the rows of a block's uses, for inputs a and output gradients g."""

    inputs: jax.Array  # of conj(a) a^T; its diagonal, where a is one-hot
    outputs: jax.Array  # of conj(g) g^T
    rows: jax.Array  # of 1


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


@dataclasses.dataclass(frozen=True)
class Layout:
    """The parameters in the order of their leaves, and their blocks. It holds no array."""

    fn: Terms | None
    paths: tuple[Path, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]  # of the steps: at least 32 bits
    kinds: tuple[str, ...]
    kronecker: tuple[Block, ...]
    reasons: tuple[tuple[int, str], ...] = dataclasses.field(compare=False)  # for each generic block in use

    @property
    def diagonal(self) -> list[int]:
        return [i for i, kind in enumerate(self.kinds) if kind in ("generic", "scale_and_shift")]

    def check(self, parts: Parts) -> None:
        found = set(zip(parts.paths, map(jnp.shape, parts.params)))
        if odd := found ^ set(zip(self.paths, self.shapes)):
            raise errors.ArgumentValueError(
                f"At {errors.source_line()} the model differs from the one K-FAC was built for, at "
                f"{', '.join(sorted({show(path) for path, _ in odd}))}. Build a new optimizer for it."
            )

    def places(self, tree: Any, parts: Parts) -> list[int]:
        """Which leaf of `tree` belongs to each parameter. It may also have the model's other leaves."""
        places = {key_of(path): i for i, path in enumerate(models.leaf_paths(tree))}
        leaves, keys = jax.tree.leaves(tree), [*map(key_of, self.paths)]
        odd = []
        for key, shape in zip(keys, self.shapes):
            if key not in places or jnp.shape(leaves[places[key]]) != shape:
                odd.append(show(key))
        odd += sorted(map(show, places.keys() - {*keys, *map(key_of, parts.other_paths)}))
        if odd:
            raise errors.ArgumentValueError(
                f"The arrays given to K-FAC at {errors.source_line()} do not match the model's parameters at "
                f"{', '.join(odd)}. Take gradients by all of them: with `nnx.grad`, by what `wrt` selects."
            )
        return [places[key] for key in keys]

    def to_matrices(self, block: Block, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """[*stack, in, out], with the bias as a last row."""
        kernel = block.to_matrices(arrays[block.kernel])
        if block.bias is None:
            return kernel
        return jnp.concatenate([kernel, arrays[block.bias].reshape(*block.stack, 1, -1)], -2, kernel.dtype)

    def from_matrices(self, block: Block, matrices: jax.Array) -> dict[int, jax.Array]:
        if block.bias is None:
            return {block.kernel: block.from_matrices(matrices, self.shapes[block.kernel])}
        kernel = block.from_matrices(matrices[..., :-1, :], self.shapes[block.kernel])
        return {block.kernel: kernel, block.bias: matrices[..., -1, :].reshape(self.shapes[block.bias])}

    def warn_if_diagonal(self) -> None:
        sizes = [*map(math.prod, self.shapes)]
        if (count := sum(sizes[i] for i, _ in self.reasons)) > _GENERIC_SHARE_TO_WARN_OF * sum(sizes):
            largest = sorted(self.reasons, key=lambda pair: -sizes[pair[0]])[:3]
            file, line = (errors.frames() or [("", 0)])[0]
            warnings.warn_explicit(
                f"K-FAC has only the diagonal of F for {count / sum(sizes):.0%} of the parameters: "
                + "; ".join(f"{show(self.paths[i])} {reason}" for i, reason in largest)
                + ". A Kronecker block needs a matrix that multiplies its input, with nothing but moves, "
                "casts and scales by row or column before that. `flaxlap.natural_gradient` needs no blocks.",
                errors.EfficiencyWarning,
                file,
                line,
            )


def _layers(
    fn: SampleFunction | None, parts: Parts, sample: Any
) -> tuple[Graph, list[Layer], dict[int, str]]:
    """The layers that get Kronecker blocks, and why the other kernels do not."""
    graph = Graph(models.trace(fn, parts, sample)[0], len(parts.params), len(parts.rest))
    layers, refused, paths = [], {}, parts.paths
    for layer in finder.find_layers(graph):
        block, (ins, outs) = layer.block, layer.block.sizes
        # Checkpoints hold blocks for NNX's own layers, of any size, and with no other module's bias.
        stock = parts.is_module and paths[block.kernel][-1] in ("kernel", "embedding")
        if stock and block.bias is not None and paths[block.bias][:-1] != paths[block.kernel][:-1]:
            layer = layer.without_bias()
        order = outs if block.kind == "embed" else max(ins, outs)
        if not stock and order > _LARGE_FACTOR and order**2 > _FACTOR_PER_KERNEL * ins * outs:
            refused[block.kernel] = f"would need a factor of order {order}"
        else:
            layers.append(layer)
    return graph, layers, refused


def _all_terms(fn: Terms | None) -> SampleFunction | None:
    """One function that evaluates every term, each on a sample of its own. Its layers suit them all."""
    if fn is None or callable(fn):
        return fn
    return lambda model, samples: [term(model, sample) for term, sample in zip(fn, samples)]


def find_layout(parts: Parts, batch: Any, fn: Terms | None) -> Layout:
    for own in models.for_each_term(fn, "batch", batch):
        batches.size_of(own)
    fn = tuple(fn) if isinstance(fn, list) else fn  # A layout is hashed.
    abstract = lambda x, skip=0: jax.ShapeDtypeStruct(jnp.shape(x)[skip:], jax.typeof(x).dtype)
    sample = jax.tree.map(lambda x: abstract(x, 1), batch)
    graph, layers, reasons = _layers(_all_terms(fn), jax.tree.map(abstract, parts), sample)
    kronecker = tuple(layer.block for layer in layers)
    kinds = {i: block.kind for block in kronecker for i in (block.kernel, block.bias)}
    for value, i in graph.params.items():
        if i not in kinds and i not in reasons and value.readers:
            if reason := finder.obstacle(graph, layers, i):
                reasons[i] = reason
            else:
                kinds[i] = "scale_and_shift"
    return Layout(
        fn,
        parts.paths,
        tuple(map(jnp.shape, parts.params)),
        tuple(map(models.working_dtype, parts.params)),
        tuple(kinds.get(i, "generic") for i in graph.params.values()),
        kronecker,
        tuple(reasons.items()),
    )


@models.implicit_promotion()
def blocks(params: Any, batch: Any, *, fn: Terms | None = None) -> dict[Path, str]:
    """The kind of block that K-FAC gives each parameter: dense, conv, embed, scale_and_shift or generic.

    It only traces `fn`. The arguments are those of `scale_by_kfac`.

    Example:
        >>> import flaxlap.kfac, jax.numpy as jnp
        >>> params = {"w": jnp.ones((2, 3)), "b": jnp.ones(3), "gain": jnp.ones(3)}
        >>> fn = lambda p, x: p["gain"] * jnp.tanh(x @ p["w"] + p["b"])
        >>> flaxlap.kfac.blocks(params, jnp.ones((5, 2)), fn=fn)
        {('b',): 'dense', ('gain',): 'scale_and_shift', ('w',): 'dense'}
    """
    layout = find_layout(models.split(params), batch, fn)
    return dict(zip(layout.paths, layout.kinds))


def _use_moments(graph: Graph, block: Block, use: Use, found: rows.Rows, dtype: np.dtype) -> Moments:
    """With one axis for the stack."""
    a, g, slots = found.inputs, found.outputs.astype(dtype), found.slots
    # A row that the result ignores, such as padding, must not dilute the others.
    live = (g != 0).any(-1).astype(real_dtype(dtype))
    live = live.sum(1, keepdims=True) if a.shape[1] == 1 else live
    # Rows are summed over the samples and loop steps that are sure to share their slots.
    branching = any(node.name == "cond" for node in use.product.node.within)
    if any(branching or index in graph.per_sample for index, _ in use.slot_shifts):
        kept = "nls"
    else:
        kept, slots = "ls" if use.slot_shifts else "s", slots[0]
    count = math.prod(block.stack)

    def by_slot(formula: str, *operands: jax.Array) -> jax.Array:
        sums = jnp.einsum(formula.replace("*", kept), *operands, precision="highest")
        if kept == "s" and np.array_equal(use.slots, np.arange(count)):
            return sums
        zeros = jnp.zeros_like(sums, shape=(count, *sums.shape[len(kept) :]))
        return zeros.at[use.slots if kept == "s" else slots].add(sums)

    if block.kind == "embed":
        counts = jnp.zeros_like(live, shape=(count, block.sizes[0]))
        inputs = counts.at[found.slots[:, None, :, None], a[..., 0].astype(np.int32)].add(live)
    else:
        a = jnp.where(live[..., None] > 0, a.astype(dtype), 0)
        inputs = by_slot("nolrsi,nolrsj->*ij", a.conj() * live[..., None].astype(dtype), a)
    return Moments(inputs, by_slot("nolrsi,nolrsj->*ij", g.conj(), g), by_slot("nolrs->*", live))


def _loose_moments(block: Block, gradients: jax.Array, dtype: np.dtype) -> Moments:
    """Any other use of a kernel is its product with the identity, as is a first layer's Jacobian."""
    g = jax.vmap(jax.vmap(block.to_matrices))(gradients.astype(dtype))
    g = g.reshape(-1, math.prod(block.stack), *g.shape[-2:])
    live = jnp.pad((g != 0).any(-1).sum(0, real_dtype(dtype)), [(0, 0), (0, block.bias is not None)])
    outputs = jnp.einsum("nsri,nsrj->sij", g.conj(), g, precision="highest")
    return Moments(jax.vmap(jnp.diag)(live).astype(dtype), outputs, live.sum(1))


def _samples_at_once(graph: Graph, layers: Sequence[Layer], gradients: int, outputs: int) -> int:
    cost = _GRADIENT_COST * gradients
    for layer in layers:
        for use in layer.uses:
            width = use.product.sizes[3] + (layer.block.kind != "embed") * use.product.sizes[2]
            cost += use.rows * width * (1 if use.product.y in graph.per_sample else _GRADIENT_COST)
    budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    return max(1, budget // max(1, cost * outputs))


def _fitted(layout: Layout, graph: Graph, layers: Sequence[Layer]) -> list[Layer]:
    """One term's layers, with the blocks that all terms share. Kernels that it never reads are left out."""
    found = {layer.block.kernel: layer for layer in layers}
    fitted = []
    for block in layout.kronecker:
        own = found.get(block.kernel)
        if own is not None and dataclasses.replace(own.block, bias=block.bias) == block:
            fitted.append(dataclasses.replace(own, block=block))
        elif graph.body.arguments[block.kernel].readers and block.kind != "embed":
            fitted.append(Layer(block, [], loose=True, exact=False))
    return fitted


def _measure(layout: Layout, parts: Parts, batch: Any) -> tuple[list[Moments], list[jax.Array]]:
    """The sums over the terms of their means over this device's samples."""
    parts, batch = batches.localizer((parts, batch))((parts, batch))
    term_batches = models.for_each_term(layout.fn, "batch", batch)
    for own in term_batches:
        batches.size_of(own)
    sample = jax.tree.map(lambda x: x[0], batch)
    graph, layers, _ = _layers(_all_terms(layout.fn), parts, sample)
    changed = {layer.block for layer in layers} ^ {*layout.kronecker}
    if changed:
        path = layout.paths[min(block.kernel for block in changed)]
        raise errors.ArgumentValueError(
            f"At {errors.source_line()} the model uses {show(path)} in another way than when K-FAC was "
            "built. Build the optimizer with the model in the mode in which it trains."
        )
    if not isinstance(layout.fn, tuple):
        return _measure_term(layout, parts, graph, layers, batch)
    moments_by_block = collections.defaultdict(list)
    diagonals_by_term = []
    for fn, own_batch, own_sample in zip(layout.fn, term_batches, sample):
        graph, layers, _ = _layers(fn, parts, own_sample)
        layers = _fitted(layout, graph, layers)
        moments, diagonals = _measure_term(layout, parts, graph, layers, own_batch)
        diagonals_by_term.append(diagonals)
        for layer, own in zip(layers, moments):
            moments_by_block[layer.block].append(own)
    return [_total(moments_by_block[block]) for block in layout.kronecker], _total(diagonals_by_term)


def _total(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)


def _measure_term(
    layout: Layout, parts: Parts, graph: Graph, layers: Sequence[Layer], batch: Any
) -> tuple[list[Moments], list[jax.Array]]:
    """The moments of each of `layers`, and each diagonal block, as means over the batch."""
    local, size = batches.localizer((parts, batch)), batches.size_of(batch)
    others = layout.diagonal + [layer.block.kernel for layer in layers if layer.loose]
    results = graph.result.aval.size
    groups = -(-results // _OUTPUTS_AT_ONCE)
    outputs = -(-results // groups)
    gradients = sum(math.prod(layout.shapes[i]) for i in others)
    chunks, real = with_mask(batch, _samples_at_once(graph, layers, gradients, outputs))

    def share(i: int) -> float:
        # Re(g d)^2 is |g d|^2 / 2, and a part that is not linear over complex numbers. That part cancels
        # between the two halves of a holomorphic output.
        return (0.5 if layout.dtypes[i].kind == "c" else 1) / size

    def of_step(step: jax.Array | int) -> tuple[list[Moments], list[jax.Array]]:
        chunk, mask = jax.tree.map(lambda x: x[step // groups], (chunks, real))
        chosen = step % groups * outputs + np.arange(outputs)[:, None] == np.arange(results)
        _, found, each = rows.measure(graph, layers, others, parts, chunk, mask[:, None, None] & chosen)
        moments = []
        for layer, own in zip(layers, found):
            block, dtype = layer.block, layout.dtypes[layer.block.kernel]
            terms = [_use_moments(graph, block, use, r, dtype) for use, r in zip(layer.uses, own)]
            terms += [_loose_moments(block, each[block.kernel], dtype)] if layer.loose else []
            a, g, count = (sum(x[1:], x[0]).reshape(*block.stack, *x[0].shape[1:]) for x in zip(*terms))
            moments.append(Moments(a / size, g * share(block.kernel), count / size))
        squares = (jnp.square(abs(each[i].astype(layout.dtypes[i]))) for i in layout.diagonal)
        return local((moments, [x.sum((0, 1)) * share(i) for i, x in zip(layout.diagonal, squares)]))

    if (steps := len(real) * groups) == 1:
        return of_step(0)
    of_step = jax.jit(of_step)  # traced once, for its shapes and for the loop
    start = local(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(of_step, 0)))
    return lax.fori_loop(0, steps, lambda i, total: jax.tree.map(jnp.add, total, of_step(i)), start)


def measure(
    layout: Layout, parts: Parts, batch: Any, axis_name: batches.AxisName
) -> tuple[list[Moments], list[jax.Array]]:
    """Means over the samples of all devices: the moments of each Kronecker block, and each diagonal."""
    mean = lambda parts, batch, axes: batches.average(_measure(layout, parts, batch), axes)
    return batches.over_devices(mean, parts, batch, axis_name)
