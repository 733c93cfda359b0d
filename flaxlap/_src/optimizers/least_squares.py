"""Minimises |J d - t|^2 + damping |d - start|^2, as accurately as J itself allows.

A Gram matrix squares J's condition number, so float32 resolves only fairly large dampings. The cheapest of
three ways that is accurate is chosen as the program runs:

1. A plain solve, if a bound on its error is small.
2. Conjugate gradients with products by J, which that solve preconditions, until the same bound is small.
3. The Gram matrix again in float64, in which the products of J's float32 entries are exact.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches, float64, systems
from flaxlap._src.optimizers.jacobians import Step
from flaxlap._src.optimizers.systems import System
from flaxlap._src.optimizers.terms import Problem

_T = TypeVar("_T")

# A float32 step is accepted once the bound on its error is this share of its length.
_TOLERANCE = 0.005
_MOST_ITERATIONS = 16
# The error of an entry of the matrix, in units of eps. In parameter space a bias makes sums of many equal
# terms, whose errors do not cancel.
_ROUNDING_BY_SAMPLES = 2
_ROUNDING_BY_PARAMETERS = 16
# The shift of a diagonal entry, as a share of it, in units of eps times the scaled matrix's norm.
_SHIFT_IN_EPS = 1
# The least damping, as a share of the matrix's norm, in units of the matrix's eps.
_LEAST_DAMPING_IN_EPS = 32
# The least share for a float32 J in a float64 matrix. Below it, J's own rounding errors would steer the step.
_LEAST_DAMPING_FOR_FLOAT32 = 1e-9


def _when(condition: jax.Array, then: Callable[[], _T], otherwise: Callable[[], _T]) -> _T:
    """Acts as `lax.cond`, but outside `jit` does not compile the branch that it leaves out."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def _add(first: Any, second: Any, weight: jax.typing.ArrayLike = 1) -> Any:
    """Returns first + weight * second, for pytrees. A `first` of None stands for zero."""
    if first is None:
        return jax.tree.map(lambda y: weight * y, second)
    return jax.tree.map(lambda x, y: x + weight * y, first, second)


def _length(arrays: Any) -> jax.Array:
    """Returns the Euclidean norm of a pytree, with no overflow or underflow of its squares."""
    leaves = jax.tree.leaves(arrays)
    largest = functools.reduce(jnp.maximum, [abs(x).max(initial=0) for x in leaves])
    unit = lax.stop_gradient(jnp.where(largest == 0, 1, largest))
    return unit * jnp.sqrt(sum(jnp.sum(abs(x / unit) ** 2) for x in leaves))


@jax.custom_jvp
def _is_differentiated(x: jax.Array) -> jax.Array:
    """Gives 1 if a derivative is being taken through `x`, and else 0."""
    return jnp.zeros((), x.dtype)


@_is_differentiated.defjvp
def _is_differentiated_jvp(primals: tuple[jax.Array], _: Any) -> tuple[jax.Array, jax.Array]:
    dtype = primals[0].dtype
    return jnp.ones((), dtype), jnp.zeros((), dtype)


class _Solution(NamedTuple):
    """A vector in the space of the system, with the step that it stands for."""

    vector: jax.Array
    step: Step


class _Iteration(NamedTuple):
    """The progress of conjugate gradients."""

    solution: _Solution
    direction: _Solution
    residual: jax.Array
    # The residual's product with its own approximate solution. It is infinite before the first iteration.
    energy: jax.Array
    is_accurate: jax.Array


class _Float32Solver:
    """Solves a system with the float32 factor of its matrix, and bounds the error of that."""

    def __init__(self, system: System, start: Step | None, damping: jax.Array) -> None:
        self._system = system
        self._start = start
        self._damping = damping
        self._eps = float(jnp.finfo(system.dtype).eps)
        cholesky = systems.factor(system, damping)

        def with_shift() -> tuple[jax.Array, jax.Array]:
            shift = _SHIFT_IN_EPS * self._eps * systems.scaled_norm(system, damping) * system.squares
            return shift, systems.factor(system, damping + shift)

        # Rounding can make the matrix indefinite. Shifted by more than its errors, it still preconditions.
        has_failed = ~jnp.isfinite(jnp.diag(cholesky)).all()
        without_shift = jnp.zeros_like(system.squares), cholesky
        self._shift, self._cholesky = _when(has_failed, with_shift, lambda: without_shift)

    def _approximate(self, right_side: jax.Array) -> _Solution:
        vector = systems.solve(self._cholesky, right_side)
        return _Solution(vector, self._system.to_step(vector))

    def _rounding(self, solution: _Solution) -> jax.Array:
        """Returns the size of the rounding errors in the product of the solution with J or with J^T."""
        return self._eps * _length(jnp.sqrt(self._system.squares) * solution.vector)

    def _error_bound(self, solution: _Solution) -> jax.Array:
        """Returns how far the shift and the matrix's rounding may have moved a step of `_approximate`."""
        by_shift = _length(self._shift * solution.vector)
        by_rounding = _length(jnp.sqrt(self._system.squares)) * self._rounding(solution)
        # A residual along a singular value s moves the step by s / (s^2 + damping) of itself in sample space,
        # and by 1 / (s^2 + damping) in parameter space.
        if self._system.problem.by_samples:
            return (by_shift + _ROUNDING_BY_SAMPLES * by_rounding) / (2 * jnp.sqrt(self._damping))
        return (by_shift + _ROUNDING_BY_PARAMETERS * by_rounding) / self._damping

    def _is_small(self, error: jax.Array, solution: _Solution) -> jax.Array:
        allowed = _TOLERANCE * _length(solution.step)
        return batches.on_all_devices(jnp.isfinite(allowed) & (error <= allowed), self._system.problem.axis)

    def _can_improve(self, solution: _Solution) -> jax.Array:
        """Tells whether iterating can help.

        It cannot see the rounding errors of J^T vector in J's null space.
        """
        unseen = self._rounding(solution) if self._system.problem.by_samples else 0
        return self._is_small(jnp.asarray(unseen, self._system.dtype), solution)

    def _iterate(self, last: _Iteration) -> _Iteration:
        """Takes one step.

        The residual is measured anew with J, and Polak and Ribiere's weight tolerates its rounding.
        """
        system = self._system
        damping = self._damping
        axis = self._system.problem.axis
        residual = system.right_side(_add(self._start, last.solution.step)) - damping * last.solution.vector
        correction = self._approximate(residual)
        weight = correction.vector @ (residual - last.residual) / last.energy
        # The averages show JAX that the step stays the same on all devices.
        weight = batches.average(jnp.maximum(weight, 0), axis)
        direction = _add(correction, last.direction, weight)
        curvature = system.curvature(direction.step) + damping * direction.vector @ direction.vector
        rate = residual @ direction.vector / jnp.where(curvature == 0, 1, curvature)
        solution = _add(last.solution, direction, batches.average(rate, axis))

        error = _length(correction.step) + self._error_bound(correction)
        is_accurate = self._is_small(error, solution) & self._can_improve(solution)
        return _Iteration(solution, direction, residual, residual @ correction.vector, is_accurate)

    def solve(self) -> tuple[Step, jax.Array]:
        """Returns the step from `start`, and whether it is accurate."""
        plain = self._approximate(self._system.first_right_side)
        is_accurate = self._is_small(self._error_bound(plain), plain)

        def goes_on(last: _Iteration) -> jax.Array:
            return ~last.is_accurate & self._can_improve(last.solution)

        def iterate_if_needed(last: _Iteration, _: None) -> tuple[_Iteration, None]:
            return lax.cond(goes_on(last), self._iterate, lambda last: last, last), None

        zero = jax.tree.map(jnp.zeros_like, plain)
        energy = jnp.full_like(plain.vector[0], jnp.inf)
        first = _Iteration(plain, zero, zero.vector, energy, is_accurate)
        # Unlike a `while_loop`, a `scan` can be differentiated in reverse mode.
        iterated = lambda: lax.scan(iterate_if_needed, first, length=_MOST_ITERATIONS)[0]
        # Iterating stops when the step is accurate, which says nothing of the step's derivative.
        may_iterate = _is_differentiated(plain.vector) == 0
        last = _when(may_iterate & goes_on(first), iterated, lambda: first)
        return last.solution.step, last.is_accurate


def _condition_number(system: System, damping: jax.Array) -> jax.Array:
    """Estimates that of the scaled, damped matrix by inverse iteration. A failed factorisation gives NaN."""
    cholesky = lax.stop_gradient(systems.factor(system, damping))
    scale = lax.stop_gradient(jnp.sqrt(system.squares + damping))
    probe = jnp.asarray(np.random.default_rng(0).normal(size=len(scale)), scale.dtype)
    for _ in range(2):
        probe = scale * systems.solve(cholesky, scale * probe / jnp.linalg.norm(probe))
    return systems.scaled_norm(system, damping) * jnp.linalg.norm(probe)


def _solve_at_resolved_damping(system: System, damping: jax.Array) -> Step:
    """Returns the step for `damping`, or for the least one that the precision resolves if that is larger."""
    info = jnp.finfo(system.dtype)
    basis = system.problem.basis
    is_widened = system.dtype != basis.dtype
    share = _LEAST_DAMPING_FOR_FLOAT32 if is_widened else _LEAST_DAMPING_IN_EPS * float(info.eps)
    norm = systems.frobenius_norm(system.matrix) + abs(system.squares - jnp.diag(system.matrix)).sum()
    least = lax.stop_gradient(jnp.maximum(share * norm, info.tiny))
    damping = damping.astype(system.dtype)

    def resolved_damping() -> jax.Array:
        # A matrix that is far from singular resolves any damping, even none.
        return jnp.where(_condition_number(system, damping) <= 1 / share, damping, least)

    damping = _when(damping >= least, lambda: jnp.maximum(damping, least), resolved_damping)
    solution = systems.solve(systems.factor(system, damping), system.first_right_side)
    return basis.in_own_precision(system.to_step(solution))


def solve(problem: Problem, start: Step | None, damping: jax.Array) -> list[jax.Array]:
    """Returns the minimiser, as an array for each parameter. It has NaNs if the system is not finite."""
    dtype = problem.basis.dtype
    system = systems.normal_equations(problem, dtype, start)

    def in_widest_precision() -> Step:
        if problem.widest == dtype:
            return _solve_at_resolved_damping(system, damping)
        wide_system = lambda: systems.normal_equations(problem, problem.widest, start)
        return float64.call(lambda: _solve_at_resolved_damping(wide_system(), damping))

    if dtype == np.float64:
        step = in_widest_precision()
    else:
        quick_step, is_accurate = _Float32Solver(system, start, damping.astype(dtype)).solve()
        step = _when(is_accurate, lambda: quick_step, in_widest_precision)
    step = _add(start, step)
    return [step[index] for index in range(len(problem.basis.parts.params))]
