"""The terms of a least-squares problem: their programs, and their J and t a chunk of samples at a time."""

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
from flaxlap._src.optimizers.jacobians import Basis, Jacobian
from flaxlap._src.optimizers.layers import finder
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.models import Parts, SampleFunction

# How many arrays of the size of the system's matrix, and of the parameters, may be alive at once.
_MATRICES, _VECTORS = 4, 4


class Residual(NamedTuple):
    """One mean of squares."""

    jaxpr: versions.Jaxpr  # from the leaves of the model and of one sample, to a vector of real outputs
    graph: ModelGraph  # of the same program
    batch: Any
    targets: jax.Array | None  # [sample, output]; by default the program's results
    sample_weights: jax.Array | None


def _real_targets(targets: Any, shapes: Any, size: int) -> jax.Array:
    """The user's targets as [sample, real output], for a function whose outputs have these shapes."""
    given = [*map(jnp.shape, jax.tree.leaves(targets))]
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
    size = batches.size_of(batch)
    jaxpr, shapes = models.trace(fn, parts, jax.tree.map(lambda x: x[0], batch))
    targets = None if targets is None else _real_targets(targets, shapes, size)
    return Residual(
        jaxpr, ModelGraph(jaxpr, len(parts.params), len(parts.rest)), batch, targets, sample_weights
    )


class Chunk(NamedTuple):
    jacobian: Jacobian
    targets: jax.Array
    weights: jax.Array  # of the samples, which are in both of those already


def _root_weights(residual: Residual, dtype: np.dtype, axis: AxisName) -> jax.Array:
    """The square root of each sample's share of the mean. A negative weight gives NaN."""
    size = batches.size_of(residual.batch)
    if residual.sample_weights is None:
        return jnp.full(size, (size * batches.device_count(axis)) ** -0.5, dtype)
    weights = residual.sample_weights.astype(dtype)
    total = batches.total(weights.sum(), axis)
    return jnp.where(weights == 0, 0, jnp.sqrt(weights) / jnp.sqrt(total))


class Term:
    """A residual's J and t, a chunk at a time. A sole chunk is computed once, and others whenever needed."""

    def __init__(
        self,
        residual: Residual,
        layers: Sequence[Layer],
        basis: Basis,
        most: int,
        center: bool,
        axis: AxisName,
    ) -> None:
        self.outputs = residual.graph.result.aval.size
        self.may_cut = Spread.of(residual.batch).runs == 1
        self._residual, self._basis = residual, basis
        self._local = batches.localizer((basis.parts, residual.batch), axis)
        roots = _root_weights(residual, basis.dtype, axis)
        (batch, targets, roots), is_real = chunks.with_mask((residual.batch, residual.targets, roots), most)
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
            self._sole = measure(*jax.tree.map(lambda x: x[0], self._data))
        self._means = None
        if center:
            sums = lambda c: [jnp.tensordot(c.weights, x, 1) for x in (c.jacobian.columns, c.targets)]
            self._means = batches.total(self.sum(sums), axis)
            self._sole = self._sole and self._centred(self._sole)

    def _centred(self, chunk: Chunk) -> Chunk:
        """Subtracts the means. Factored kernels cannot be centred here, so the system does that for them."""
        if self._means is None:
            return chunk
        columns = chunk.jacobian.columns - chunk.weights[:, None, None] * self._means[0]
        targets = chunk.targets - chunk.weights[:, None] * self._means[1]
        return Chunk(chunk.jacobian._replace(columns=columns), targets, chunk.weights)

    def _chunk(self, data: Any) -> Chunk:
        with jax.enable_x64(self._has_x64):  # The caller may be a float64 solver in a 32-bit program.
            return self._centred(self._measure(*data))

    def map(self, fn: Callable[..., jax.Array], *by_chunk: Any) -> jax.Array:
        """The stack of fn(chunk, *entries), with each chunk's entries of the arrays `by_chunk`."""
        if self._sole:
            return fn(self._sole, *jax.tree.map(lambda x: x[0], by_chunk))[None]
        return lax.map(lambda xs: fn(self._chunk(xs[0]), *xs[1]), (self._data, by_chunk))

    def sum(self, fn: Callable[..., Any], *by_chunk: Any) -> Any:
        """The sum of what `map` would stack."""
        if self._sole:
            return fn(self._sole, *jax.tree.map(lambda x: x[0], by_chunk))
        xs = self._data, by_chunk
        of_chunk = lambda xs: fn(self._chunk(xs[0]), *xs[1])
        shapes = jax.eval_shape(lambda: of_chunk(jax.tree.map(lambda x: x[0], xs)))
        zeros = self._local(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
        return lax.scan(lambda total, xs: (jax.tree.map(jnp.add, total, of_chunk(xs)), None), zeros, xs)[0]

    def map_pairs(self, other: "Term", fn: Callable[[Chunk, Chunk], jax.Array]) -> jax.Array:
        """The stack [own chunk, other's chunk] of fn. With itself, pairs above the diagonal are left zero."""
        if other is not self or self._sole:
            return self.map(lambda own: other.map(lambda theirs: fn(own, theirs)))
        numbers = jnp.arange(len(self.weights))

        def of_row(own: Chunk, own_number: jax.Array) -> jax.Array:
            shape = jax.eval_shape(lambda: fn(own, own))
            zeros = lambda _: self._local(jnp.zeros(shape.shape, shape.dtype))
            of_data = lambda data: fn(own, self._chunk(data))
            return lax.map(
                lambda xs: lax.cond(xs[0] <= own_number, of_data, zeros, xs[1]), (numbers, self._data)
            )

        return self.map(of_row, numbers)

    def results_at(self, params: Sequence[jax.Array]) -> jax.Array:
        """The program's weighted results [chunk, sample, output] at other parameters."""
        program, rest = versions.as_function(self._residual.jaxpr), self._basis.parts.rest
        params = self._local(list(params))

        def of_sample(sample: Any) -> jax.Array:
            return program(*params, *rest, *jax.tree.leaves(sample))[0].astype(self._basis.dtype)

        def of_chunk(data: Any) -> jax.Array:
            batch, _, weights = data
            return jacobians.weighted(jax.vmap(of_sample)(batch), weights)

        with jax.enable_x64(self._has_x64):
            return lax.map(of_chunk, self._data)


class Problem(NamedTuple):
    terms: list[Term]
    basis: Basis
    by_samples: bool  # whether the system is in the space of the samples, or else of the parameters
    center: bool
    axis: AxisName
    widest: np.dtype  # the most precise dtype that the system may have


def checked_limit(memory_limit: Any) -> int | None:
    if memory_limit is None:
        return None
    is_number = isinstance(memory_limit, numbers.Real)
    if not (is_number and 1 <= memory_limit < np.inf):
        raise errors.ArgumentValueError(
            f"`memory_limit` is {memory_limit!r} at {errors.source_line()}. Give a number of bytes, or None."
        )
    return int(memory_limit)


def _widest_within(limit: int | None, dtype: np.dtype, order: int, fixed: int, sample_bytes: int) -> np.dtype:
    """The widest dtype in which a system of `fixed` numbers fits beside one sample."""
    widest = np.dtype(np.float64) if float64.is_available() else dtype
    least, wanted = (fixed * own.itemsize + sample_bytes for own in (dtype, widest))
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
    graphs, devices = [residual.graph for residual in residuals], batches.device_count(axis)
    equations = devices * sum(batches.size_of(r.batch) * r.graph.result.aval.size for r in residuals)
    unknowns = sum(jnp.size(p) * (1 + jnp.iscomplexobj(p)) for p in parts.params)
    by_samples, order = equations <= unknowns, min(equations, unknowns)
    layers = [finder.find_layers(graph) if by_samples else [] for graph in graphs]
    dtype = np.finfo(
        models.working_dtype(*parts.params, *(graph.result.aval.dtype for graph in graphs))
    ).dtype
    basis = Basis(parts, jacobians.cheaper_as_rows(graphs, layers), dtype)

    sample_numbers, sample_bytes = [], []
    for residual, own_layers in zip(residuals, layers):
        sample_numbers.append(max(1, basis.numbers_per_sample(residual.graph, own_layers)))
        # A chunk meets one from each device, while the sole chunks of other terms are kept.
        alive = len(residuals) + by_samples * devices * Spread.of(residual.batch).runs
        sample_bytes.append(alive * sample_numbers[-1] * dtype.itemsize)
    fixed_numbers = _MATRICES * order**2 + _VECTORS * unknowns
    widest = _widest_within(memory_limit, dtype, order, fixed_numbers, max(sample_bytes))

    terms = []
    for residual, own_layers, own_numbers, own_bytes in zip(residuals, layers, sample_numbers, sample_bytes):
        most = equations if by_samples else max(1, numbers_in_a_chunk // own_numbers)
        if memory_limit is not None:
            most = min(most, (memory_limit - fixed_numbers * widest.itemsize) // own_bytes)
        terms.append(Term(residual, own_layers, basis, most, center, axis))
    return Problem(terms, basis, by_samples, center, axis, widest)
