"""Minimises |J d - t|^2 + damping |d - start|^2, as accurately as J itself allows.

A Gram matrix squares J's condition number, so float32 resolves only fairly large dampings. The cheapest of
three ways that is accurate is chosen as the program runs:

1. A plain solve, if a bound on its error is small.
2. Iterative refinement with products by J, if its last correction is small.
3. The Gram matrix again in float64, in which the products of J's float32 entries are exact.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import batches, float64, systems
from flaxlap._src.optimizers.jacobians import Step
from flaxlap._src.optimizers.systems import System
from flaxlap._src.optimizers.terms import Problem

_T = TypeVar("_T")

# A solve's relative error is estimated as eps times the condition number. Up to the first bound the step is
# taken as it is. Past the second, refinement may seem to converge where it does not.
_PLAIN_ERROR, _REFINABLE_ERROR = 0.004, 0.5
_REFINEMENTS, _LAST_CORRECTION = 2, 0.01
# The least damping, as a share of the matrix's norm, in units of the matrix's eps.
_LEAST_DAMPING_IN_EPS = 32
# The least share for a float32 J in a float64 matrix. Below it, J's own rounding errors would steer the step.
_LEAST_DAMPING_FOR_FLOAT32 = 1e-9


def _when(condition: jax.Array, then: Callable[[], _T], otherwise: Callable[[], _T]) -> _T:
    """`lax.cond`, which outside `jit` does not compile the branch that it leaves out."""
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def _condition_number(system: System, cholesky: jax.Array, damping: jax.Array, enough: float) -> jax.Array:
    """An estimate for the damped matrix, or just an upper bound if that is below `enough`.

    Rounding errors do not depend on the units of the rows, so the matrix is scaled to a unit diagonal first.
    The result is NaN if the factorisation has failed.
    """
    matrix, squares, cholesky, damping = lax.stop_gradient((system.matrix, system.squares, cholesky, damping))
    scale = jnp.sqrt(squares + damping)
    scaled = matrix / scale / scale[:, None]
    # Centring may have removed most of the diagonal, but not the errors that were made before it.
    norm = jnp.sqrt(jnp.sum(scaled**2)) + jnp.sum(abs(squares - jnp.diag(matrix)) / scale**2) + 1
    bound = norm * scale.max() ** 2 / damping

    def by_inverse_iteration() -> jax.Array:
        probe = jnp.asarray(np.random.default_rng(0).normal(size=len(scale)), scale.dtype)
        for _ in range(2):
            probe = scale * systems.solve(cholesky, scale * probe / jnp.linalg.norm(probe))
        return norm * jnp.linalg.norm(probe)

    estimate = _when(bound <= enough, lambda: bound, by_inverse_iteration)
    return jnp.where(jnp.isfinite(jnp.diag(cholesky)).all(), estimate, jnp.nan)


def _largest(step: Step) -> jax.Array:
    return functools.reduce(jnp.maximum, [abs(x).max(initial=0) for x in step.values()])


def _add(first: Any, second: Any) -> Any:
    return second if first is None else jax.tree.map(jnp.add, first, second)


def _solve_and_refine(system: System, start: Step | None, damping: jax.Array) -> tuple[Step, jax.Array]:
    """The step from `start`, and whether it is accurate."""
    eps, axis = float(jnp.finfo(system.dtype).eps), system.problem.axis
    cholesky = systems.factor(system, damping)
    solution = systems.solve(cholesky, system.first_right_side)
    step = system.to_step(solution)
    error = eps * _condition_number(system, cholesky, damping, _PLAIN_ERROR / eps)
    is_plain = batches.on_all_devices((error <= _PLAIN_ERROR) & jnp.isfinite(_largest(step)), axis)
    is_refinable = batches.on_all_devices(error <= _REFINABLE_ERROR, axis)

    def refine(carry: tuple[jax.Array, Step], _: None) -> tuple[tuple[jax.Array, Step], jax.Array]:
        solution, step = carry
        correction = systems.solve(cholesky, system.right_side(_add(start, step)) - damping * solution)
        change = system.to_step(correction)
        return _add(carry, (correction, change)), _largest(change)

    def refined() -> tuple[Step, jax.Array]:
        (own_solution, own_step), changes = lax.scan(refine, (solution, step), length=_REFINEMENTS)
        size = _largest(own_step)
        is_accurate = jnp.isfinite(size) & (changes[-1] <= _LAST_CORRECTION * size)
        if system.problem.by_samples:
            # Refinement cannot see the rounding errors of J^T solution that lie in J's null space.
            rounding = eps * jnp.linalg.norm(jnp.sqrt(system.squares) * own_solution / size)
            length = jnp.sqrt(sum(jnp.sum(abs(x / size) ** 2) for x in own_step.values()))
            is_accurate &= rounding <= _PLAIN_ERROR * length
        return own_step, batches.on_all_devices(is_accurate, axis)

    return _when(is_refinable & ~is_plain, refined, lambda: (step, is_plain))


def _solve_at_resolved_damping(system: System, damping: jax.Array) -> Step:
    """The step for `damping`, or for the least damping that the precision resolves if that is larger."""
    info, basis = jnp.finfo(system.dtype), system.problem.basis
    is_widened = system.dtype != basis.dtype
    share = _LEAST_DAMPING_FOR_FLOAT32 if is_widened else _LEAST_DAMPING_IN_EPS * float(info.eps)
    norm = systems.frobenius_norm(system.matrix) + abs(system.squares - jnp.diag(system.matrix)).sum()
    least = lax.stop_gradient(jnp.maximum(share * norm, info.tiny))
    damping = damping.astype(system.dtype)

    def resolved_damping() -> jax.Array:
        # A matrix that is far from singular resolves any damping, even none.
        condition = _condition_number(system, systems.factor(system, damping), damping, 1 / share)
        return jnp.where(condition <= 1 / share, damping, least)

    damping = _when(damping >= least, lambda: jnp.maximum(damping, least), resolved_damping)
    solution = systems.solve(systems.factor(system, damping), system.first_right_side)
    return basis.in_own_precision(system.to_step(solution))


def solve(problem: Problem, start: Step | None, damping: jax.Array) -> list[jax.Array]:
    """The minimiser, as an array for each parameter. It has NaNs if the system is not finite."""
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
        quick_step, is_accurate = _solve_and_refine(system, start, damping.astype(dtype))
        step = _when(is_accurate, lambda: quick_step, in_widest_precision)
    step = _add(start, step)
    return [step[index] for index in range(len(problem.basis.parts.params))]
