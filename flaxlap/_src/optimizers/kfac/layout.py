"""Chooses the block of F that each parameter gets."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.layers import finder
from flaxlap._src.optimizers.layers.blocks import KernelBlock, Shape
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.models import Parts, Path, SampleFunction, Terms, key_of, show

_GENERIC_SHARE_TO_WARN_OF = 0.2
# A factor of a higher order than the first may have only so many times the entries of its kernel.
_LARGE_FACTOR = 2048
_FACTOR_PER_KERNEL = 64


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


@dataclasses.dataclass(frozen=True)
class BlockLayout:
    """The parameters in the order of their leaves, and their blocks. It holds no array."""

    fn: Terms | None
    paths: tuple[Path, ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]  # These are the dtypes of the steps, which have at least 32 bits.
    kinds: tuple[str, ...]
    kronecker: tuple[KernelBlock, ...]
    # This says why a parameter has a generic block, for each such one that the model reads.
    reasons: tuple[tuple[int, str], ...] = dataclasses.field(compare=False)

    @property
    def diagonal(self) -> list[int]:
        """The numbers of the parameters whose blocks are diagonal."""
        return [i for i, kind in enumerate(self.kinds) if kind in ("generic", "scale_and_shift")]

    @property
    def scalar_dtype(self) -> np.dtype:
        """The dtype of the numbers that all blocks share."""
        return np.result_type(*(real_dtype(dtype) for dtype in self.dtypes))

    def check(self, parts: Parts) -> None:
        """Raises unless the model has the parameters that this layout was made for."""
        found = {(path, jnp.shape(param)) for path, param in zip(parts.paths, parts.params)}
        differences = found ^ set(zip(self.paths, self.shapes))
        if differences:
            names = sorted({show(path) for path, _ in differences})
            raise errors.ArgumentValueError(
                f"At {errors.source_line()} the model differs from the one K-FAC was built for, at "
                f"{', '.join(names)}. Build a new optimizer for it."
            )

    def places(self, tree: Any, parts: Parts) -> list[int]:
        """Returns the number of each parameter's leaf in `tree`. That may have the model's other leaves."""
        places = {key_of(path): place for place, path in enumerate(models.leaf_paths(tree))}
        leaves = jax.tree.leaves(tree)
        keys = [key_of(path) for path in self.paths]
        mismatched = []
        for key, shape in zip(keys, self.shapes):
            if key not in places or jnp.shape(leaves[places[key]]) != shape:
                mismatched.append(show(key))
        unknown = places.keys() - keys - {key_of(path) for path in parts.other_paths}
        mismatched += sorted(show(key) for key in unknown)
        if mismatched:
            raise errors.ArgumentValueError(
                f"The arrays given to K-FAC at {errors.source_line()} do not match the model's parameters at "
                f"{', '.join(mismatched)}. Take gradients by all of them: with `nnx.grad`, by what `wrt` "
                "selects."
            )
        return [places[key] for key in keys]

    def to_matrices(self, block: KernelBlock, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """Arranges the arrays of a block's parameters as [*stack, in, out], with the bias as a last row."""
        kernel = block.to_matrices(arrays[block.kernel])
        if block.bias is None:
            return kernel
        bias = arrays[block.bias].reshape(*block.stack, 1, -1)
        return jnp.concatenate([kernel, bias], -2, kernel.dtype)

    def from_matrices(self, block: KernelBlock, matrices: jax.Array) -> dict[int, jax.Array]:
        """Undoes `to_matrices`."""
        if block.bias is None:
            return {block.kernel: block.from_matrices(matrices, self.shapes[block.kernel])}
        kernel = block.from_matrices(matrices[..., :-1, :], self.shapes[block.kernel])
        bias = matrices[..., -1, :].reshape(self.shapes[block.bias])
        return {block.kernel: kernel, block.bias: bias}

    def warn_if_diagonal(self) -> None:
        """Warns if much of the model has generic blocks, and names the largest such parameters."""
        sizes = [math.prod(shape) for shape in self.shapes]
        generic_size = sum(sizes[i] for i, _ in self.reasons)
        if generic_size <= _GENERIC_SHARE_TO_WARN_OF * sum(sizes):
            return
        largest = sorted(self.reasons, key=lambda pair: -sizes[pair[0]])[:3]
        causes = "; ".join(f"{show(self.paths[i])} {reason}" for i, reason in largest)
        file, line = (errors.frames() or [("", 0)])[0]
        warnings.warn_explicit(
            f"K-FAC has only the diagonal of F for {generic_size / sum(sizes):.0%} of the parameters: "
            f"{causes}. A Kronecker block needs a matrix that multiplies its input, with nothing but moves, "
            "casts and scales by row or column before that. `flaxlap.natural_gradient` needs no blocks.",
            errors.EfficiencyWarning,
            file,
            line,
        )


class TracedLayers(NamedTuple):
    graph: ModelGraph
    layers: list[Layer]  # These get Kronecker blocks.
    refused: dict[int, str]  # This says why each of the other kernels does not.


def trace_layers(fn: SampleFunction | None, parts: Parts, sample: Any) -> TracedLayers:
    """Traces `fn` on one sample, and finds its layers."""
    jaxpr, _ = models.trace(fn, parts, sample)
    graph = ModelGraph(jaxpr, len(parts.params), len(parts.rest))
    paths = parts.paths
    layers = []
    refused = {}
    for layer in finder.find_layers(graph):
        block = layer.block
        # Checkpoints hold blocks for NNX's own layers, of any size, and with no other module's bias.
        is_stock = parts.is_module and paths[block.kernel][-1] in ("kernel", "embedding")
        if is_stock and block.bias is not None and paths[block.bias][:-1] != paths[block.kernel][:-1]:
            layer = layer.without_bias()
        ins, outs = block.sizes
        order = outs if block.kind == "embed" else max(ins, outs)
        is_too_large = order > _LARGE_FACTOR and order**2 > _FACTOR_PER_KERNEL * ins * outs
        if is_too_large and not is_stock:
            refused[block.kernel] = f"would need a factor of order {order}"
        else:
            layers.append(layer)
    return TracedLayers(graph, layers, refused)


def all_terms(fn: Terms | None) -> SampleFunction | None:
    """Returns one function that evaluates each term on a sample of its own. Its layers suit them all."""
    if fn is None or callable(fn):
        return fn
    return lambda model, samples: [term(model, sample) for term, sample in zip(fn, samples)]


def check_batch(fn: Terms | None, batch: Any) -> None:
    """Raises unless `batch` has samples for each term of `fn`."""
    for term_batch in models.for_each_term(fn, "batch", batch):
        batches.size_of(term_batch)


def abstract(tree: Any, first_axis: int = 0) -> Any:
    """Returns the shapes and dtypes of a pytree's arrays, without the axes before `first_axis`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[first_axis:], jax.typeof(x).dtype), tree)


def find_layout(parts: Parts, batch: Any, fn: Terms | None) -> BlockLayout:
    """Chooses the blocks from a trace of `fn`. It reads only the shapes of the model and of the batch."""
    check_batch(fn, batch)
    if isinstance(fn, list):
        fn = tuple(fn)  # A layout must be hashable.
    graph, layers, reasons = trace_layers(all_terms(fn), abstract(parts), abstract(batch, first_axis=1))

    kinds = ["generic"] * len(parts.params)
    for layer in layers:
        kinds[layer.block.kernel] = layer.block.kind
        if layer.block.bias is not None:
            kinds[layer.block.bias] = layer.block.kind
    for param, kind in enumerate(kinds):
        if kind != "generic" or param in reasons or not graph.reads(param):
            continue
        obstacle = finder.obstacle(graph, layers, param)
        if obstacle:
            reasons[param] = obstacle
        else:
            kinds[param] = "scale_and_shift"

    return BlockLayout(
        fn,
        parts.paths,
        shapes=tuple(jnp.shape(param) for param in parts.params),
        dtypes=tuple(models.working_dtype(param) for param in parts.params),
        kinds=tuple(kinds),
        kronecker=tuple(layer.block for layer in layers),
        reasons=tuple(reasons.items()),
    )


@models.implicit_promotion()
def blocks(params: Any, batch: Any, *, fn: Terms | None = None) -> dict[Path, str]:
    """Returns the kind of K-FAC block of each parameter: dense, conv, embed, scale_and_shift or generic.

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
