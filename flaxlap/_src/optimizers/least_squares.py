"""Minimises |J d - t|^2 + damping |d - start|^2, in the space of the samples or of the parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, jacobians, models
from flaxlap._src.optimizers.batches import AxisName
from flaxlap._src.optimizers.jacobians import Basis, Jacobian
from flaxlap._src.optimizers.layers import finder
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import Graph
from flaxlap._src.optimizers.models import Parts

Step = dict[int, jax.Array]  # by the parameter's index

# How many arrays of the size of the system's matrix, and of the parameters, may be alive at once.
_MATRICES, _VECTORS = 4, 4
# In parameter space chunks repeat no work, so they are always worth having.
_NUMBERS_IN_A_CHUNK = 1 << 26


class Residual(NamedTuple):
    """One mean of squares."""

    graph: Graph
    batch: Any
    targets: jax.Array | None  # [sample, output]; by default the program's results


class _Chunk(NamedTuple):
    jacobian: Jacobian
    targets: jax.Array
    weights: jax.Array  # of the samples, which are in both of those already


class _Term:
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
        self.outputs, self._local = residual.graph.result.aval.size, batches.localizer(basis.parts, axis)
        data, real = batches.in_chunks((residual.batch, residual.targets), most)
        total = batches.size_of(residual.batch) * batches.device_count(axis)
        self.weights = self._local(real.astype(basis.dtype) / math.sqrt(total))
        self._data, self._means = (*data, self.weights), None

        def measure(batch: Any, targets: jax.Array | None, weights: jax.Array) -> _Chunk:
            results, jacobian = basis.measure(residual.graph, layers, batch, weights)
            targets = results if targets is None else targets.astype(basis.dtype)
            return _Chunk(jacobian, targets * weights[:, None], weights)

        self._measure = jax.jit(measure) if len(real) > 1 else measure  # for the cache of its trace
        self._sole = measure(*jax.tree.map(lambda x: x[0], self._data)) if len(real) == 1 else None
        if center:
            sums = lambda c: [jnp.tensordot(c.weights, x, 1) for x in (c.jacobian.columns, c.targets)]
            self._means = _sum_over_devices(self.sum(sums), axis)

    def _centred(self, chunk: _Chunk) -> _Chunk:
        """Factored kernels cannot be centred here."""
        if self._means is None:
            return chunk
        columns = chunk.jacobian.columns - chunk.weights[:, None, None] * self._means[0]
        targets = chunk.targets - chunk.weights[:, None] * self._means[1]
        return _Chunk(chunk.jacobian._replace(columns=columns), targets, chunk.weights)

    def map(self, fn: Callable[[_Chunk], jax.Array]) -> jax.Array:
        if self._sole:
            return fn(self._centred(self._sole))[None]
        return lax.map(lambda data: fn(self._centred(self._measure(*data))), self._data)

    def sum(self, fn: Callable[..., Any], *by_chunk: jax.Array) -> Any:
        if self._sole:
            return fn(self._centred(self._sole), *(x[0] for x in by_chunk))
        one = lambda xs: fn(self._centred(self._measure(*xs[0])), *xs[1:])
        xs = self._data, *by_chunk
        shapes = jax.eval_shape(lambda: one(jax.tree.map(lambda x: x[0], xs)))
        zeros = self._local(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
        return lax.scan(lambda total, xs: (jax.tree.map(jnp.add, total, one(xs)), None), zeros, xs)[0]

    def gram(self, other: "_Term", gather: Callable[[Any], Any]) -> jax.Array:
        """[chunk, row, the other's rows on all devices]"""

        def with_other(own: _Chunk) -> jax.Array:
            if other is self and self._sole:
                return jacobians.gram(own.jacobian, gather(own.jacobian))
            blocks = other.map(lambda chunk: jacobians.gram(own.jacobian, gather(chunk.jacobian)))
            return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1)

        return self.map(with_other)


def _sum_over_devices(tree: Any, axis: AxisName) -> Any:
    return tree if axis is None else lax.psum(tree, axis)


def _solve(matrix: jax.Array, rhs: jax.Array, damping: jax.Array) -> jax.Array:
    """(matrix + damping)^-1 rhs; NaN if that matrix is singular to its precision."""
    matrix += jnp.diag(jnp.full_like(rhs, damping))
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    # With no damping, nothing but rounding errors keeps the pivot of a dependent row from being zero.
    noise = jnp.finfo(matrix.dtype).eps * jnp.where(damping > 0, 1, 16 * len(rhs)) * jnp.diag(matrix)
    regular = (jnp.diag(factor) ** 2 > noise).all()
    return jnp.where(regular, jax.scipy.linalg.cho_solve((factor, True), rhs), jnp.nan)


def _left_over(basis: Basis, chunk: _Chunk, start: Step | None) -> jax.Array:
    return chunk.targets if start is None else chunk.targets - basis.times(chunk.jacobian, start)


def _in_parameter_space(
    terms: Sequence[_Term], basis: Basis, start: Step | None, damping: jax.Array, axis: AxisName
) -> Step:
    def normal_equations(chunk: _Chunk) -> tuple[jax.Array, jax.Array]:
        columns = chunk.jacobian.columns.reshape(chunk.targets.size, -1)
        return columns.T @ columns, _left_over(basis, chunk, start).ravel() @ columns

    matrix, rhs = _sum_over_devices([*map(sum, zip(*(term.sum(normal_equations) for term in terms)))], axis)
    return basis.from_vector(_solve(matrix, rhs, damping))


def _in_sample_space(
    terms: Sequence[_Term], basis: Basis, start: Step | None, damping: jax.Array, center: bool, axis: AxisName
) -> Step:
    """The system's rows are ordered by term, chunk, device, sample and output."""

    def everywhere(x: Any, along: int = 1) -> Any:
        return x if axis is None else lax.all_gather(x, axis, axis=along, tiled=True)

    def gather(own: Jacobian) -> Jacobian:
        return own if axis is None else Jacobian(everywhere(own.columns, 0), everywhere(own.factored))

    blocks = {}
    for i, term in enumerate(terms):
        for j, other in enumerate(terms[: i + 1]):
            block = everywhere(term.gram(other, gather))
            block = block.reshape(-1, block.shape[-1])
            blocks[j, i], blocks[i, j] = block.T, block
    matrix = jnp.block([[blocks[i, j] for j in range(len(terms))] for i in range(len(terms))])
    left = [everywhere(term.map(functools.partial(_left_over, basis, start=start))) for term in terms]
    rhs, weights = jnp.concatenate([t.ravel() for t in left]), [everywhere(t.weights).ravel() for t in terms]
    if center:
        # Orthonormal columns: the constants, for each output.
        constants = jax.scipy.linalg.block_diag(
            *(jnp.kron(w[:, None], jnp.eye(term.outputs, dtype=w.dtype)) for w, term in zip(weights, terms))
        )
        project = lambda x: x - constants @ (constants.T @ x)
        matrix, rhs = project(project(matrix).T), project(rhs)
        # The solution has no part along them, so they may have any eigenvalue but 0.
        matrix += jnp.diag(matrix).mean() * constants @ constants.T
    padding = jnp.concatenate([jnp.repeat(w == 0, term.outputs) for w, term in zip(weights, terms)])
    solution = _solve(matrix + jnp.diag(padding.astype(rhs.dtype)), rhs, damping)
    solution = project(solution) if center else solution
    step: Step = {}
    for term, t, own in zip(terms, left, jnp.split(solution, np.cumsum([t.size for t in left]))):
        own = own.reshape(len(t), batches.device_count(axis), -1, term.outputs)
        own = own[:, 0 if axis is None else lax.axis_index(axis)]
        pulled = term.sum(lambda chunk, v: basis.transposed_times(chunk.jacobian, v), own)
        step |= {i: step[i] + x if i in step else x for i, x in pulled.items()}
    return _sum_over_devices(step, axis)


def _samples_within(limit: int, fixed: int, per_sample: int, order: int) -> int:
    if limit < fixed + per_sample:
        raise errors.ArgumentValueError(
            f"A system of order {order} needs about {fixed + per_sample:,} bytes, but `memory_limit` is "
            f"{limit:,} at {errors.source_line()}. Raise the limit, take fewer samples, or use K-FAC."
        )
    return (limit - fixed) // per_sample


def solve(
    parts: Parts,
    residuals: Sequence[Residual],
    start: Step | None,
    damping: jax.Array,
    center: bool,
    axis: AxisName,
    memory_limit: int | None,
) -> list[jax.Array]:
    """The minimiser, which has NaNs if there is none to be had. `parts` and the batches are local."""
    graphs, devices = [residual.graph for residual in residuals], batches.device_count(axis)
    equations = devices * sum(batches.size_of(r.batch) * r.graph.result.aval.size for r in residuals)
    unknowns = sum(jnp.size(p) * (1 + jnp.iscomplexobj(p)) for p in parts.params)
    by_samples, order = equations <= unknowns, min(equations, unknowns)
    layers = [finder.find_layers(graph) if by_samples else [] for graph in graphs]
    dtype = models.working_dtype(*parts.params, *(graph.result.aval.dtype for graph in graphs))
    basis = Basis(parts, jacobians.cheaper_as_rows(graphs, layers), np.finfo(dtype).dtype)
    terms = []
    for residual, own in zip(residuals, layers):
        numbers = max(1, basis.numbers_per_sample(residual.graph, own))
        most = equations if by_samples else max(1, _NUMBERS_IN_A_CHUNK // numbers)
        if memory_limit is not None:
            # A chunk meets one from each device, while the sole chunks of other terms are kept.
            alive = len(residuals) + by_samples * devices * batches.automatic_devices(residual.batch)
            fixed, width = _MATRICES * order**2 + _VECTORS * unknowns, basis.dtype.itemsize
            most = min(most, _samples_within(memory_limit, fixed * width, alive * numbers * width, order))
        terms.append((residual, own, basis, most))
    damping = damping.astype(basis.dtype)
    with jax.default_matmul_precision("highest"):
        ready = [_Term(*term, center, axis) for term in terms]
        if by_samples:
            step = _in_sample_space(ready, basis, start, damping, center, axis)
        else:
            step = _in_parameter_space(ready, basis, start, damping, axis)
    return [step[i] if start is None else step[i] + start[i] for i in range(len(parts.params))]
