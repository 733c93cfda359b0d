"""Measures the blocks of F = mean_i Re(J_i^H J_i) on a batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from flaxlap._src import errors, versions
from flaxlap._src.optimizers.kfac import blocks as _blocks
from flaxlap._src.optimizers.kfac import layers, tags, tracking
from flaxlap._src.optimizers.kfac.blocks import Kronecker, Shape
from flaxlap._src.optimizers.kfac.tags import Moments
from flaxlap._src.optimizers.kfac.tracking import Tracked, Use

Path = tuple[Any, ...]


class Parts(NamedTuple):
    """A model as a pytree."""

    graph: Any
    params: Any
    rest: Any


def split(model: Any, wrt: Any) -> Parts:
    if not isinstance(model, nnx.Module):
        raise errors.ArgumentTypeError(
            f"K-FAC got a {type(model).__name__} for a model at {errors.source_line()}. Pass an "
            "`nnx.Module`; for other models use `flaxlap.kfac.kfac_jax`."
        )
    return Parts(*nnx.split(versions.with_plain_variables(model), wrt, ..., graph=True))


def leaf_paths(tree: Any) -> list[Path]:
    """The NNX path of each leaf, whether or not a Variable holds it."""
    nodes = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nnx.Variable))
    name = lambda key: next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
    return [tuple(map(name, keys)) for keys, node in nodes for _ in jax.tree.leaves(node)]


def show(path: Path) -> str:
    return "/".join(map(str, path))


def batch_size(batch: Any) -> int:
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise errors.ArgumentValueError(
            f"K-FAC got a batch of shapes {[jnp.shape(x) for x in jax.tree.leaves(batch)]} at "
            f"{errors.source_line()}. Give all its arrays the same leading axis, with at least one sample."
        )
    return sizes.pop()[0]


def _trace(fn: Callable[..., Any] | None, parts: Parts, sample: Any) -> Any:
    """A tagged jaxpr from the leaves of (params, rest, sample) to the real parts of fn, as one vector."""

    def real_outputs(params: Any, rest: Any, sample: Any) -> jax.Array:
        model = nnx.merge(parts.graph, params, rest, copy=True)
        layers.tag_in_place(model)
        leaves = [*map(jnp.ravel, jax.tree.leaves(model(sample) if fn is None else fn(model, sample)))]
        real = [y.real for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact) and y.size]
        if not real:
            raise errors.ArgumentTypeError(
                f"The function given to K-FAC at {errors.source_line()} returns no real or complex array. "
                "Pass `fn=lambda model, sample: ...`, returning the output whose Fisher matrix is wanted."
            )
        vector = real + [y.imag for y in leaves if jnp.iscomplexobj(y)]
        return jnp.concatenate(vector, dtype=functools.reduce(jnp.promote_types, (y.dtype for y in vector)))

    # Dead code must go, or what it reads would count as an untagged use.
    args = parts.params, parts.rest, sample
    jaxpr, consts = versions.hoist_constants(jax.make_jaxpr(real_outputs)(*args))
    pruned = functools.partial(versions.as_function(versions.prune(jaxpr)), *consts)
    return jax.make_jaxpr(pruned)(*jax.tree.leaves(args))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The parameters in the order of their leaves, and their blocks. It holds no array."""

    fn: Callable[..., Any] | None
    paths: tuple[Path, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]  # of the curvature: at least 32 bits
    kinds: tuple[str, ...]
    kronecker: tuple[Kronecker, ...]

    @property
    def diagonal(self) -> list[int]:
        return [i for i, kind in enumerate(self.kinds) if kind in ("generic", "scale_and_shift")]

    def check(self, parts: Parts) -> None:
        found = set(zip(leaf_paths(parts.params), map(jnp.shape, jax.tree.leaves(parts.params))))
        if odd := found ^ set(zip(self.paths, self.shapes)):
            raise errors.ArgumentValueError(
                f"At {errors.source_line()} the model differs from the one K-FAC was built for, at "
                f"{', '.join(sorted({show(path) for path, _ in odd}))}. Build a new optimizer for it."
            )

    def places(self, tree: Any, rest: Any) -> list[int]:
        """Which leaf of `tree` belongs to each parameter. It may also have leaves for `rest`."""
        places = {show(path): i for i, path in enumerate(leaf_paths(tree))}
        shapes = dict(zip(places, map(jnp.shape, jax.tree.leaves(tree))))
        odd = [show(path) for path, shape in zip(self.paths, self.shapes) if shapes.get(show(path)) != shape]
        odd += sorted(places.keys() - {*map(show, (*self.paths, *leaf_paths(rest)))})
        if odd:
            raise errors.ArgumentValueError(
                f"The arrays given to K-FAC at {errors.source_line()} do not match the model's parameters at "
                f"{', '.join(odd)}. Take gradients with `nnx.grad`, for the variables that `wrt` selects."
            )
        return [places[show(path)] for path in self.paths]


def find_layout(model: Any, batch: Any, fn: Callable[..., Any] | None, wrt: Any) -> Layout:
    parts = split(model, wrt)
    paths, params = leaf_paths(parts.params), jax.tree.leaves(parts.params)
    if not params:
        raise errors.ArgumentValueError(
            f"`wrt={wrt!r}` selects no variable of the model at {errors.source_line()}. Widen the filter."
        )
    for path, following, param in zip(paths, [*paths[1:], None], params):
        if path == following or not jnp.issubdtype(jnp.result_type(param), jnp.floating):
            raise errors.ArgumentTypeError(
                f"K-FAC needs each parameter to be one real array, and {show(path)} is not. Hold a complex "
                "parameter as two real ones, or leave it out with `wrt`."
            )
    batch_size(batch)
    abstract = lambda x, skip=0: jax.ShapeDtypeStruct(jnp.shape(x)[skip:], jax.typeof(x).dtype)
    sample = jax.tree.map(lambda x: abstract(x, 1), batch)
    blocks = _blocks.find_blocks(_trace(fn, jax.tree.map(abstract, parts), sample), len(params))
    structured = {index: block.kind for block in blocks for index in (block.kernel, block.bias)}
    norms = layers.norm_paths(model)
    kinds = (structured.get(i, "scale_and_shift" if p in norms else "generic") for i, p in enumerate(paths))
    dtypes = (jnp.dtype(jnp.float64 if jnp.result_type(p) == jnp.float64 else jnp.float32) for p in params)
    return Layout(fn, tuple(paths), tuple(map(jnp.shape, params)), tuple(dtypes), tuple(kinds), blocks)


@dataclasses.dataclass
class _Tapper:
    layout: Layout
    blocks: Mapping[int, Kronecker]  # by parameter
    zero: jax.Array  # one for each sample, so that even a layer on constant input has a row for each

    def _changed(self, index: int) -> errors.Error:
        return errors.ArgumentValueError(
            f"At {errors.source_line()} the model uses {show(self.layout.paths[index])} in another way than "
            "when K-FAC was built. Build the optimizer with the model in the mode in which it trains."
        )

    def tagged(self, use: Use) -> jax.Array:
        block = self.blocks[use.kernel.index]
        if _blocks.block_of(use, self.layout.shapes) != block or use.kernel.probes is None:
            raise self._changed(use.kernel.index)
        x = use.x
        if block.bias is not None:
            x = jnp.concatenate([x, jnp.ones_like(x, shape=(*x.shape[:-1], 1))], -1)
        return tags.tap(use.y + self.zero.astype(use.y.dtype), x, use.kernel.probes, use.depth)

    def untagged(self, index: int) -> None:
        if not self.blocks[index].manual:
            raise self._changed(index)


def _measure(layout: Layout, parts: Parts, batch: Any) -> tuple[list[Moments], list[jax.Array]]:
    # Under shard_map all is made local first, or reverse mode would sum over devices on its own.
    mesh_axes = frozenset().union(*map(versions.varying_mesh_axes, jax.tree.leaves((parts, batch))))
    local = functools.partial(jax.tree.map, lambda x: versions.vary_over(x, mesh_axes))
    parts, batch = local((parts, batch))
    size, params = batch_size(batch), jax.tree.leaves(parts.params)
    jaxpr = _trace(layout.fn, parts, jax.tree.map(lambda x: x[0], batch))
    blocks = {i: block for block in layout.kronecker for i in (block.kernel, block.bias) if i is not None}

    def one(probes: list[Moments], diagonal: list[jax.Array], zero: jax.Array, sample: Any) -> jax.Array:
        held = {block.kernel: own for block, own in zip(layout.kronecker, probes)}
        args: dict[int, Any] = dict(zip(layout.diagonal, diagonal))
        args |= {i: Tracked(params[i], held.get(i), i, tuple(range(params[i].ndim))) for i in blocks}
        flat = [*(args[i] for i in range(len(params))), *jax.tree.leaves((parts.rest, sample))]
        return tracking.run(jaxpr, flat, _Tapper(layout, blocks, zero))[0]

    probes = [
        Moments(*(jnp.zeros(shape, layout.dtypes[block.kernel]) for shape in block.probe_shapes()))
        for block in layout.kronecker
    ]
    copies = [jnp.broadcast_to(params[i], (size, *layout.shapes[i])) for i in layout.diagonal]
    every, zeros = jax.vmap(one, (None, 0, 0, 0)), local(jnp.zeros(size))
    out, pull = jax.vjp(lambda probes, copies: every(probes, copies, zeros, batch), local(probes), copies)

    def of_output(index: Any) -> Any:
        moments, gradients = pull(jnp.zeros_like(out).at[:, index].set(1))
        moments = [
            Moments(*(m.reshape(shape) / size for m, shape in zip(own, block.moment_shapes(block.stack))))
            for block, own in zip(layout.kronecker, moments)
        ]
        return moments, [
            jnp.square(g.astype(layout.dtypes[i])).mean(0) for i, g in zip(layout.diagonal, gradients)
        ]

    if out.shape[1] == 1:
        return of_output(0)
    start = local(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(of_output, 0)))
    return lax.fori_loop(0, out.shape[1], lambda i, total: jax.tree.map(jnp.add, total, of_output(i)), start)


def average(tree: Any, axis_name: Any) -> Any:
    """The mean over devices."""
    if axis_name is None:
        return tree
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise errors.ArgumentValueError(
            f"K-FAC has `axis_name={axis_name!r}`, but no `shard_map` binds that axis at "
            f"{errors.source_line()}. Leave it out under plain `jit`, which averages over a sharded batch."
        ) from None
    return lax.pmean(tree, axis_name)


def measure(
    layout: Layout, parts: Parts, batch: Any, axis_name: Any
) -> tuple[list[Moments], list[jax.Array]]:
    """Means over the samples of all devices: the moments of each Kronecker block, and each diagonal."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(batch))
    explicit = next((s for s in shardings if s.spec and s.spec[0] is not None), None)
    if explicit is None:
        return average(_measure(layout, parts, batch), axis_name)
    # Explicit sharding refuses to guess how a sum over the samples is to be done.
    mesh, axes = explicit.mesh, explicit.spec[0]
    whole, by_sample = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(axes))
    means = jax.shard_map(
        lambda *args: average(_measure(layout, *args), axes),
        mesh=mesh,
        in_specs=(whole.spec, by_sample.spec),
        out_specs=whole.spec,
    )(jax.reshard(parts, whole), jax.reshard(batch, by_sample))
    return average(means, axis_name)
