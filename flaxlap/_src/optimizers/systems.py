"""The normal equations of  min |J d - b|^2 + damping |d|^2,  in the space of parameters or of samples.

In either space the step is `to_step((matrix + damping)^-1 right_side)`, for the Gram matrix J^T J or J J^T.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches, gram
from flaxlap._src.optimizers.jacobians import Jacobian, Step
from flaxlap._src.optimizers.terms import Chunk, Problem, Term

Targets = Sequence[jax.Array | None]  # for each term, [chunk, sample, output], or None for the term's own


class System(abc.ABC):
    """A problem's Gram matrix, computed in `dtype`, and its right side for b = t - J start."""

    matrix: jax.Array
    first_right_side: jax.Array
    # The sums of squares that made the matrix's diagonal. Its rounding errors are in proportion to them.
    squares: jax.Array

    def __init__(self, problem: Problem, dtype: np.dtype) -> None:
        self.problem, self.dtype = problem, dtype
        self._basis = dataclasses.replace(problem.basis, dtype=dtype)

    @abc.abstractmethod
    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        """The right side for b = targets - J start."""

    @abc.abstractmethod
    def to_step(self, solution: jax.Array) -> Step:
        """The step that a solution of the system stands for."""

    def _left_over(self, chunk: Chunk, start: Step | None, targets: jax.Array | None = None) -> jax.Array:
        left_over = (chunk.targets if targets is None else targets).astype(self.dtype)
        return left_over if start is None else left_over - self._basis.times(chunk.jacobian, start)

    def left_over(self, start: Step | None, targets: Targets | None = None) -> list[jax.Array]:
        """targets - J start on this device, as [chunk, sample, output] for each term."""
        terms = self.problem.terms
        of_chunk = lambda chunk, own: self._left_over(chunk, start, own)
        return [term.map(of_chunk, own) for term, own in zip(terms, targets or [None] * len(terms))]


class _InParameterSpace(System):
    def __init__(self, problem: Problem, dtype: np.dtype, start: Step | None) -> None:
        super().__init__(problem, dtype)

        def normal_equations(chunk: Chunk) -> tuple[jax.Array, jax.Array]:
            transposed = chunk.jacobian.columns.reshape(chunk.targets.size, -1).T
            matrix = gram.symmetric([[transposed[None, :, None]]], dtype, may_cut=True)
            return matrix, self._right_side(chunk, start)

        matrices, right_sides = zip(*(term.sum(normal_equations) for term in problem.terms))
        self.matrix, self.first_right_side = batches.total((sum(matrices), sum(right_sides)), problem.axis)
        self.squares = jnp.diag(self.matrix)

    def _right_side(self, chunk: Chunk, start: Step | None, targets: jax.Array | None = None) -> jax.Array:
        return self._basis.columns_transposed_times(chunk.jacobian, self._left_over(chunk, start, targets))

    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        terms = self.problem.terms
        of_chunk = lambda chunk, own: self._right_side(chunk, start, own)
        right_sides = [term.sum(of_chunk, own) for term, own in zip(terms, targets or [None] * len(terms))]
        return batches.total(sum(right_sides), self.problem.axis)

    def to_step(self, solution: jax.Array) -> Step:
        return self._basis.from_vector(solution)


class _InSampleSpace(System):
    """The system's rows are ordered by term, chunk, device, sample and output."""

    def __init__(self, problem: Problem, dtype: np.dtype, start: Step | None) -> None:
        super().__init__(problem, dtype)
        terms = problem.terms
        blocks = {}
        for i, term in enumerate(terms):
            for j, other in enumerate(terms[: i + 1]):
                blocks[i, j] = self._block(term, other)
                blocks.setdefault((j, i), blocks[i, j].T)
        matrix = jnp.block([[blocks[i, j] for j in range(len(terms))] for i in range(len(terms))])
        weights = [self._everywhere(term.weights).ravel().astype(dtype) for term in terms]
        # Padding and samples of weight zero have empty rows. A diagonal entry keeps their solution at zero.
        is_empty = jnp.concatenate([jnp.repeat(w == 0, term.outputs) for w, term in zip(weights, terms)])
        typical = jnp.diag(matrix).mean()
        filling = jnp.where(is_empty, typical, 0)
        self.squares = jnp.diag(matrix) + filling
        self._constants = None
        if problem.center:
            # These orthonormal columns are the constants, one for each output of each term.
            columns = [jnp.kron(w[:, None], jnp.eye(t.outputs, dtype=dtype)) for w, t in zip(weights, terms)]
            self._constants = jax.scipy.linalg.block_diag(*columns)
            matrix = self._centred(self._centred(matrix).T)
            # The solution has no part along them, so they may have any eigenvalue but 0.
            matrix += typical * self._constants @ self._constants.T
        self.matrix = matrix + jnp.diag(filling)
        self.first_right_side = self.right_side(start)

    def _everywhere(self, x: Any, along: int = 1) -> Any:
        axis = self.problem.axis
        return x if axis is None else lax.all_gather(x, axis, axis=along, tiled=True)

    def _centred(self, x: jax.Array) -> jax.Array:
        return x if self._constants is None else x - self._constants @ (self._constants.T @ x)

    def _block(self, term: Term, other: Term) -> jax.Array:
        """The products of one term's rows with another's, on all devices."""

        def of_pair(own: Chunk, theirs: Chunk) -> jax.Array:
            kernels = sorted(own.jacobian.factored.keys() & theirs.jacobian.factored.keys())
            left, may_cut = own.jacobian.as_factors(kernels), term.may_cut and other.may_cut
            if own is theirs and batches.device_count(self.problem.axis) == 1:
                return gram.symmetric(left, self.dtype, may_cut)
            columns, factored = theirs.jacobian
            gathered = Jacobian(self._everywhere(columns, 0), self._everywhere(factored))
            return gram.between(left, gathered.as_factors(kernels), self.dtype, may_cut)

        pairs = term.map_pairs(other, of_pair)  # [own chunk, other's chunk, own row, other's row]
        block = self._everywhere(pairs.swapaxes(1, 2))
        block = block.reshape(block.shape[0] * block.shape[1], -1)
        if other is term and len(pairs) > 1:
            return jnp.tril(block) + jnp.tril(block, -1).T
        return block

    def right_side(self, start: Step | None, targets: Targets | None = None) -> jax.Array:
        left_over = [self._everywhere(own).ravel() for own in self.left_over(start, targets)]
        return self._centred(jnp.concatenate(left_over))

    def to_step(self, solution: jax.Array) -> Step:
        axis, remaining = self.problem.axis, self._centred(solution)
        devices = batches.device_count(axis)
        step: Step = {}
        for term in self.problem.terms:
            own, remaining = jnp.split(remaining, [term.weights.size * devices * term.outputs])
            own = own.reshape(len(term.weights), devices, -1, term.outputs)
            own = own[:, 0 if axis is None else lax.axis_index(axis)]
            pulled = term.sum(lambda chunk, v: self._basis.transposed_times(chunk.jacobian, v), own)
            for index, part in pulled.items():
                step[index] = step[index] + part if index in step else part
        return batches.total(step, axis)


def normal_equations(problem: Problem, dtype: np.dtype, start: Step | None = None) -> System:
    return (_InSampleSpace if problem.by_samples else _InParameterSpace)(problem, dtype, start)


def frobenius_norm(matrix: jax.Array) -> jax.Array:
    """The norm of a Gram matrix, with no overflow or underflow of its squares."""
    largest = jnp.maximum(jnp.diag(matrix).max(), jnp.finfo(matrix.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((matrix / largest) ** 2))


def factor(system: System, damping: jax.Array) -> jax.Array:
    """The Cholesky factor of the damped matrix, or NaNs if rounding has made that indefinite."""
    damped = system.matrix + jnp.diag(jnp.full_like(system.squares, damping))
    return lax.linalg.cholesky(damped, symmetrize_input=False)


def solve(cholesky: jax.Array, right_side: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((cholesky, True), right_side)
