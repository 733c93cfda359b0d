"""The terms of a least-squares problem: their programs, and their J and t a chunk of samples at a time."""

import functools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors, versions
from flaxlap._src.chunking import chunks
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.optimizers import batches, float64, jacobians, models
from flaxlap._src.optimizers.batches import AxisName
from flaxlap._src.optimizers.jacobians import Basis, BatchJacobian
from flaxlap._src.optimizers.layers import finder
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.models import Parts, SampleFunction

# How many arrays of the size of the system's matrix, and of the parameters, may be alive at once.
_MATRICES = 4
_VECTORS = 4


class Residual(NamedTuple):
    """One term as the user gave it, with its function traced."""

    jaxpr: versions.Jaxpr  # It maps the leaves of the model and of one sample to a vector of real outputs.
    graph: ModelGraph  # This is the graph of the same program.
    batch: Any
    targets: jax.Array | None  # It has axes [sample, output]. None stands for the program's results.
    sample_weights: jax.Array | None


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _real_targets(targets: Any, shapes: Any, size: int) -> jax.Array:
    """Returns the user's targets as [sample, real output], for a function whose outputs have these shapes."""
    given = [jnp.shape(target) for target in jax.tree.leaves(targets)]
    wanted = [(size, *y.shape) for y in jax.tree.leaves(shapes)]
    if given != wanted or models.leaf_paths(targets) != models.leaf_paths(shapes):
        raise errors.ArgumentValueError(
            f"`targets` has shapes {given} at {errors.source_line()}. Give it the structure of "
            f"`fn`'s output, with the batch axis first: {wanted}."
        )
    arrays = []
    for target, output in zip(map(jnp.asarray, jax.tree.leaves(targets)), jax.tree.leaves(shapes)):
        if jnp.iscomplexobj(output):
            arrays.append(target + 0j)
        elif jnp.issubdtype(output.dtype, jnp.inexact):
            arrays.append(target.real)  # No step changes the distance to a target's imaginary part.
    return jax.vmap(models.real_vector)(arrays)


def trace_residual(
    fn: SampleFunction, parts: Parts, batch: Any, targets: Any = None, sample_weights: jax.Array | None = None
) -> Residual:
    """Traces `fn` on one sample, and checks the targets against its outputs."""
    size = batches.size_of(batch)
    jaxpr, shapes = models.trace(fn, parts, _first(batch))
    graph = ModelGraph(jaxpr, len(parts.params), len(parts.rest))
    targets = None if targets is None else _real_targets(targets, shapes, size)
    return Residual(jaxpr, graph, batch, targets, sample_weights)


class Chunk(NamedTuple):
    """Some samples' lines of J and t, which are already multiplied by the samples' `weights`."""

    jacobian: BatchJacobian
    targets: jax.Array
    weights: jax.Array


def _root_weights(residual: Residual, dtype: np.dtype, axis: AxisName) -> jax.Array:
    """Returns the square root of each sample's share of the mean. A negative weight gives NaN."""
    size = batches.size_of(residual.batch)
    if residual.sample_weights is None:
        return jnp.full(size, (size * batches.device_count(axis)) ** -0.5, dtype)
    weights = residual.sample_weights.astype(dtype)
    total = batches.total(weights.sum(), axis)
    return jnp.where(weights == 0, 0, jnp.sqrt(weights) / jnp.sqrt(total))


def _weighted_sums(chunk: Chunk) -> list[jax.Array]:
    """Returns a chunk's contribution to the means of the columns and of the targets."""
    return [jnp.tensordot(chunk.weights, x, 1) for x in (chunk.jacobian.columns, chunk.targets)]


class ChunkedTerm:
    """A residual's J and t, a chunk at a time. A sole chunk is computed once, and others whenever needed."""

    def __init__(
        self,
        residual: Residual,
        layers: Sequence[Layer],
        basis: Basis,
        most_samples: int,
        center: bool,
        axis: AxisName,
    ) -> None:
        self.outputs = residual.graph.result.aval.size
        self.may_cut = Spread.of(residual.batch).runs == 1
        self._residual = residual
        self._basis = basis
        self._local = batches.localizer((basis.parts, residual.batch), axis)
        roots = _root_weights(residual, basis.dtype, axis)
        data = residual.batch, residual.targets, roots
        (batch, targets, roots), is_real = chunks.with_mask(data, most_samples)
        self.weights = self._local(jnp.where(is_real, roots, 0))  # [chunk, sample]
        self._data = batch, targets, self.weights
        self._has_x64 = jax.config.jax_enable_x64

        def measure(batch: Any, targets: jax.Array | None, weights: jax.Array) -> Chunk:
            results, jacobian = basis.measure(residual.graph, layers, batch, weights)
            targets = results if targets is None else targets.astype(basis.dtype)
            return Chunk(jacobian, jacobians.weighted(targets, weights), weights)

        self._measure = jax.jit(measure)  # Its trace is reused by every loop over the chunks.
        self._sole = None
        if len(self.weights) == 1:
            self._sole = measure(*_first(self._data))
        self._means = None
        if center:
            self._means = batches.total(self.sum(_weighted_sums), axis)
            if self._sole is not None:
                self._sole = self._centred(self._sole)

    def _centred(self, chunk: Chunk) -> Chunk:
        """Subtracts the means. Factored kernels cannot be centred here, so the system does that for them."""
        if self._means is None:
            return chunk
        mean_columns, mean_targets = self._means
        columns = chunk.jacobian.columns - chunk.weights[:, None, None] * mean_columns
        targets = chunk.targets - chunk.weights[:, None] * mean_targets
        return Chunk(chunk.jacobian._replace(columns=columns), targets, chunk.weights)

    def _chunk(self, data: Any) -> Chunk:
        with jax.enable_x64(self._has_x64):  # The caller may be a float64 solver in a 32-bit program.
            return self._centred(self._measure(*data))

    def _apply(self, fn: Callable[..., Any], slices: tuple[Any, Sequence[Any]]) -> Any:
        data, entries = slices
        return fn(self._chunk(data), *entries)

    def map(self, fn: Callable[..., jax.Array], *by_chunk: Any) -> jax.Array:
        """Stacks fn(chunk, *entries), with each chunk's entries of the arrays `by_chunk`."""
        if self._sole is not None:
            return fn(self._sole, *_first(by_chunk))[None]
        return lax.map(functools.partial(self._apply, fn), (self._data, by_chunk))

    def sum(self, fn: Callable[..., Any], *by_chunk: Any) -> Any:
        """Adds up what `map` would stack."""
        if self._sole is not None:
            return fn(self._sole, *_first(by_chunk))

        def add(total: Any, slices: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, self._apply(fn, slices)), None

        arrays = self._data, by_chunk
        shapes = jax.eval_shape(lambda: self._apply(fn, _first(arrays)))
        zeros = self._local(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
        return lax.scan(add, zeros, arrays)[0]

    def map_pairs(self, other: "ChunkedTerm", fn: Callable[[Chunk, Chunk], jax.Array]) -> jax.Array:
        """Stacks fn as [this term's chunk, other's chunk]. With itself, pairs above the diagonal are zero."""
        if other is not self or self._sole is not None:
            return self.map(lambda left: other.map(functools.partial(fn, left)))
        numbers = jnp.arange(len(self.weights))

        def strip(left: Chunk, left_number: jax.Array) -> jax.Array:
            shape = jax.eval_shape(lambda: fn(left, left))

            def of_pair(slices: tuple[jax.Array, Any]) -> jax.Array:
                right_number, data = slices
                return lax.cond(
                    right_number <= left_number,
                    lambda: fn(left, self._chunk(data)),
                    lambda: self._local(jnp.zeros(shape.shape, shape.dtype)),
                )

            return lax.map(of_pair, (numbers, self._data))

        return self.map(strip, numbers)

    def results_at(self, params: Sequence[jax.Array]) -> jax.Array:
        """Returns the program's weighted results [chunk, sample, output] at other parameters."""
        program = versions.as_function(self._residual.jaxpr)
        rest = self._basis.parts.rest
        params = self._local(list(params))

        def of_sample(sample: Any) -> jax.Array:
            return program(*params, *rest, *jax.tree.leaves(sample))[0].astype(self._basis.dtype)

        def of_chunk(data: Any) -> jax.Array:
            batch, _, weights = data
            return jacobians.weighted(jax.vmap(of_sample)(batch), weights)

        with jax.enable_x64(self._has_x64):
            return lax.map(of_chunk, self._data)


class Problem(NamedTuple):
    """A sum of terms, with the choices that `set_up` has made for solving it."""

    terms: list[ChunkedTerm]
    basis: Basis
    by_samples: bool  # The system is in the space of the samples if this is true, or else of the parameters.
    center: bool
    axis: AxisName
    widest: np.dtype  # This is the most precise dtype that the system may have.


def checked_limit(memory_limit: Any) -> int | None:
    """Raises unless the user's `memory_limit` is a number of bytes or None."""
    if memory_limit is None:
        return None
    is_number = isinstance(memory_limit, numbers.Real)
    if not (is_number and 1 <= memory_limit < np.inf):
        raise errors.ArgumentValueError(
            f"`memory_limit` is {memory_limit!r} at {errors.source_line()}. Give a number of bytes, or None."
        )
    return int(memory_limit)


def _widest_within(limit: int | None, dtype: np.dtype, order: int, fixed: int, sample_bytes: int) -> np.dtype:
    """Returns the widest dtype in which a system of `fixed` numbers fits beside one sample."""
    widest = np.dtype(np.float64) if float64.is_available() else dtype
    least = fixed * dtype.itemsize + sample_bytes
    wanted = fixed * widest.itemsize + sample_bytes
    if limit is None or wanted <= limit:
        return widest
    if limit < least:
        raise errors.ArgumentValueError(
            f"A system of order {order} needs about {wanted:,} bytes, but `memory_limit` is {limit:,} at "
            f"{errors.source_line()}. Raise the limit, take fewer samples, or use K-FAC."
        )
    warnings.warn(
        f"`memory_limit` at {errors.source_line()} leaves no room to solve in float64, so a damping too "
        f"small for float32 will be raised. A limit of {wanted:,} bytes would avoid that.",
        errors.EfficiencyWarning,
        stacklevel=2,
    )
    return dtype


def set_up(
    parts: Parts,
    residuals: Sequence[Residual],
    *,
    center: bool,
    axis: AxisName,
    memory_limit: int | None,
    numbers_in_a_chunk: int,
) -> Problem:
    """Chooses the smaller space and the size of chunks. `parts` and the batches are this device's.

    `numbers_in_a_chunk` bounds a chunk in parameter space. In sample space chunks repeat each other's work,
    so there only `memory_limit` makes them.
    """
    graphs = [residual.graph for residual in residuals]
    devices = batches.device_count(axis)
    equations = devices * sum(batches.size_of(r.batch) * r.graph.result.aval.size for r in residuals)
    unknowns = sum(map(jacobians.real_size, parts.params))
    by_samples = equations <= unknowns
    order = min(equations, unknowns)
    layers = [finder.find_layers(graph) if by_samples else [] for graph in graphs]
    result_dtypes = [graph.result.aval.dtype for graph in graphs]
    dtype = np.finfo(models.working_dtype(*parts.params, *result_dtypes)).dtype
    basis = Basis(parts, jacobians.cheaper_as_rows(graphs, layers), dtype)

    sample_numbers = []
    sample_bytes = []
    for residual, term_layers in zip(residuals, layers):
        sample_numbers.append(max(1, basis.numbers_per_sample(residual.graph, term_layers)))
        # The sole chunks of other terms are kept, and in sample space a chunk meets one from each device.
        chunks_alive = len(residuals)
        if by_samples:
            chunks_alive += devices * Spread.of(residual.batch).runs
        sample_bytes.append(chunks_alive * sample_numbers[-1] * dtype.itemsize)
    fixed_numbers = _MATRICES * order**2 + _VECTORS * unknowns
    widest = _widest_within(memory_limit, dtype, order, fixed_numbers, max(sample_bytes))

    terms = []
    for index, residual in enumerate(residuals):
        most_samples = equations if by_samples else max(1, numbers_in_a_chunk // sample_numbers[index])
        if memory_limit is not None:
            free_bytes = memory_limit - fixed_numbers * widest.itemsize
            most_samples = min(most_samples, free_bytes // sample_bytes[index])
        terms.append(ChunkedTerm(residual, layers[index], basis, most_samples, center, axis))
    return Problem(terms, basis, by_samples, center, axis, widest)
