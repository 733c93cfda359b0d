"""The normal equations of  min |J d - b|^2 + damping |d|^2,  in the space of parameters or of samples.

In either space the step is `to_step((matrix + damping)^-1 right_side)`, for the Gram matrix J^T J or J J^T.
"""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches, gram
from flaxlap._src.optimizers.jacobians import Step
from flaxlap._src.optimizers.terms import Chunk, ChunkedTerm, Problem

# Each term has an array [chunk, sample, output], or None, which stands for the term's own targets.
Targets = Sequence[jax.Array | None]


class System(abc.ABC):
    """A problem's Gram matrix, computed in `dtype`, and its right side for b = t - J start."""

    matrix: jax.Array
    first_right_side: jax.Array
    # The sums of squares that made the matrix's diagonal. Its rounding errors are in proportion to them.
    squares: jax.Array

    def __init__(self, problem: Problem, dtype: np.dtype) -> None:
        self.problem = problem
        self.dtype = dtype
        self._basis = dataclasses.replace(problem.basis, dtype=dtype)

    @abc.abstractmethod
    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        """Returns the right side for b = targets - J start."""

    @abc.abstractmethod
    def to_step(self, solution: jax.Array) -> Step:
        """Returns the step that a solution of the system stands for."""

    @abc.abstractmethod
    def curvature(self, step: Step) -> jax.Array:
        """Returns v^T matrix v, for the v that stands for `step`.

        It comes from J, without the matrix's rounding.
        """

    def _chunk_left_over(self, start: Step | None, chunk: Chunk, targets: jax.Array | None) -> jax.Array:
        left_over = (chunk.targets if targets is None else targets).astype(self.dtype)
        return left_over if start is None else left_over - self._basis.times(chunk.jacobian, start)

    def _terms_with(self, targets: Targets | None) -> Iterator[tuple[ChunkedTerm, jax.Array | None]]:
        terms = self.problem.terms
        return zip(terms, targets or [None] * len(terms))

    def left_over(self, start: Step | None, targets: Targets | None = None) -> list[jax.Array]:
        """Computes targets - J start on this device, as an array [chunk, sample, output] for each term."""
        of_chunk = functools.partial(self._chunk_left_over, start)
        return [term.map(of_chunk, term_targets) for term, term_targets in self._terms_with(targets)]


class _InParameterSpace(System):
    """The matrix is J^T J, and the solution is the step itself."""

    def __init__(self, problem: Problem, dtype: np.dtype, start: Step | None) -> None:
        super().__init__(problem, dtype)

        def normal_equations(chunk: Chunk) -> tuple[jax.Array, jax.Array]:
            transposed = chunk.jacobian.columns.reshape(chunk.targets.size, -1).T
            matrix = gram.symmetric([[transposed[None, :, None]]], dtype, may_cut=True)
            return matrix, self._chunk_right_side(start, chunk, None)

        matrices, right_sides = zip(*(term.sum(normal_equations) for term in problem.terms))
        self.matrix, self.first_right_side = batches.total((sum(matrices), sum(right_sides)), problem.axis)
        self.squares = jnp.diag(self.matrix)

    def _chunk_right_side(self, start: Step | None, chunk: Chunk, targets: jax.Array | None) -> jax.Array:
        left_over = self._chunk_left_over(start, chunk, targets)
        return self._basis.columns_transposed_times(chunk.jacobian, left_over)

    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        of_chunk = functools.partial(self._chunk_right_side, start)
        right_sides = [term.sum(of_chunk, term_targets) for term, term_targets in self._terms_with(targets)]
        return batches.total(sum(right_sides), self.problem.axis)

    def to_step(self, solution: jax.Array) -> Step:
        return self._basis.from_vector(solution)

    def curvature(self, step: Step) -> jax.Array:
        def of_chunk(chunk: Chunk) -> jax.Array:
            return jnp.sum(self._basis.times(chunk.jacobian, step) ** 2)

        return batches.total(sum(term.sum(of_chunk) for term in self.problem.terms), self.problem.axis)


def _plus_diagonal(matrix: jax.Array, diagonal: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + diagonal, matrix)


def _typical(squares: jax.Array) -> jax.Array:
    """Returns the geometric mean of the positive entries.

    A few walkers next to a node would rule a plain mean.
    """
    is_positive = squares > 0
    logarithms = jnp.log(jnp.where(is_positive, lax.stop_gradient(squares), 1))
    return jnp.where(is_positive.any(), jnp.exp(logarithms.mean(where=is_positive)), 0)


class _InSampleSpace(System):
    """The matrix is J J^T. Its lines are ordered by term, chunk, device, sample and output."""

    def __init__(self, problem: Problem, dtype: np.dtype, start: Step | None) -> None:
        super().__init__(problem, dtype)
        matrix = self._gram_matrix()
        is_empty = []
        constants = []
        for term in problem.terms:
            weights = self._gathered(term.weights).ravel().astype(dtype)
            is_empty.append(jnp.repeat(weights == 0, term.outputs))
            constants.append(jnp.kron(weights[:, None], jnp.eye(term.outputs, dtype=dtype)))
        # Padding and samples of weight zero have empty lines. A diagonal entry keeps their solution at zero.
        typical = _typical(jnp.diag(matrix))
        filling = jnp.where(jnp.concatenate(is_empty), typical, 0)
        self.squares = jnp.diag(matrix) + filling
        self._constants = None
        if problem.center:
            # These orthonormal columns are the constants, one for each output of each term.
            self._constants = jax.scipy.linalg.block_diag(*constants)
            matrix = self._centred(self._centred(matrix).T)
            # The solution has no part along them, so they may have any eigenvalue but 0.
            matrix += typical * self._constants @ self._constants.T
        self.matrix = _plus_diagonal(matrix, filling)
        self.first_right_side = self.right_side(start)

    def _gathered(self, x: Any, along: int = 1) -> Any:
        """Joins the arrays of all devices along an axis."""
        axis = self.problem.axis
        return x if axis is None else lax.all_gather(x, axis, axis=along, tiled=True)

    def _centred(self, x: jax.Array) -> jax.Array:
        """Removes the part of each column that lies along the constants."""
        return x if self._constants is None else x - self._constants @ (self._constants.T @ x)

    def _gram_matrix(self) -> jax.Array:
        terms = self.problem.terms
        blocks: list[list[Any]] = [[None] * len(terms) for _ in terms]
        for i, term in enumerate(terms):
            blocks[i][i] = self._block(term, term)
            for j in range(i):
                blocks[i][j] = self._block(term, terms[j])
                blocks[j][i] = blocks[i][j].T
        return jnp.block(blocks)

    def _block(self, left_term: ChunkedTerm, right_term: ChunkedTerm) -> jax.Array:
        """Returns the products of one term's lines with another's, on all devices."""
        may_cut = left_term.may_cut and right_term.may_cut

        def of_pair(left: Chunk, right: Chunk) -> jax.Array:
            kernels = sorted(left.jacobian.factored.keys() & right.jacobian.factored.keys())
            left_matrix = left.jacobian.as_matrix(kernels)
            if left is right and batches.device_count(self.problem.axis) == 1:
                return gram.symmetric(left_matrix, self.dtype, may_cut)
            right_matrix = self._gathered(right.jacobian.as_matrix(kernels))
            return gram.between(left_matrix, right_matrix, self.dtype, may_cut)

        pairs = left_term.map_pairs(right_term, of_pair)  # [left chunk, right chunk, left line, right line]
        block = self._gathered(pairs.swapaxes(1, 2))
        block = block.reshape(block.shape[0] * block.shape[1], -1)
        if left_term is right_term and len(pairs) > 1:
            return jnp.tril(block) + jnp.tril(block, -1).T
        return block

    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        left_over = [self._gathered(x).ravel() for x in self.left_over(start, targets)]
        return self._centred(jnp.concatenate(left_over))

    def to_step(self, solution: jax.Array) -> Step:
        axis = self.problem.axis
        devices = batches.device_count(axis)
        device = 0 if axis is None else lax.axis_index(axis)
        remaining = self._centred(solution)
        step: Step = {}
        for term in self.problem.terms:
            of_term, remaining = jnp.split(remaining, [term.weights.size * devices * term.outputs])
            on_device = of_term.reshape(len(term.weights), devices, -1, term.outputs)[:, device]
            term_step = term.sum(lambda chunk, v: self._basis.transposed_times(chunk.jacobian, v), on_device)
            for index, part in term_step.items():
                step[index] = step[index] + part if index in step else part
        return batches.total(step, axis)

    def curvature(self, step: Step) -> jax.Array:
        return jnp.stack([jnp.sum(abs(x) ** 2) for x in step.values()]).sum()


def normal_equations(problem: Problem, dtype: np.dtype, start: Step | None = None) -> System:
    """Builds the Gram matrix of the space that the problem has chosen."""
    return (_InSampleSpace if problem.by_samples else _InParameterSpace)(problem, dtype, start)


def frobenius_norm(matrix: jax.Array) -> jax.Array:
    """Returns the norm of a Gram matrix, with no overflow or underflow of its squares."""
    largest = jnp.maximum(jnp.diag(matrix).max(), jnp.finfo(matrix.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((matrix / largest) ** 2))


def scaled_norm(system: System, damping: jax.Array) -> jax.Array:
    """Returns the norm of the damped matrix, scaled to a unit diagonal.

    Rounding errors ignore the units of rows.
    """
    matrix, squares, damping = lax.stop_gradient((system.matrix, system.squares, damping))
    scale = jnp.sqrt(squares + damping)
    scaled = matrix / scale / scale[:, None]
    # Centring may have removed most of the diagonal, but not the errors that were made before it.
    removed = jnp.sum(abs(squares - jnp.diag(matrix)) / scale**2)
    return jnp.sqrt(jnp.sum(scaled**2)) + removed + 1


def factor(system: System, damping: jax.Array) -> jax.Array:
    """Returns the Cholesky factor of the damped matrix, or NaNs if rounding has made that indefinite."""
    damped = _plus_diagonal(system.matrix, damping)
    # LAPACK stores a matrix by columns and XLA by rows, so the transpose spares reordering it.
    return lax.linalg.cholesky(damped.T, symmetrize_input=False)


def solve(cholesky: jax.Array, right_side: jax.Array) -> jax.Array:
    """Solves the damped system, given what `factor` returned."""
    return jax.scipy.linalg.cho_solve((cholesky, True), right_side)
