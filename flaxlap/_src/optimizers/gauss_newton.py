"""Levenberg-Marquardt with geodesic acceleration: Gauss-Newton that finds its own damping."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, float64, models, systems, terms
from flaxlap._src.optimizers.jacobians import Step
from flaxlap._src.optimizers.models import Parts, SampleFunction
from flaxlap._src.optimizers.systems import System
from flaxlap._src.optimizers.terms import Problem

# A step multiplies by J several times, so J is kept whole unless it is very large.
_NUMBERS_IN_A_CHUNK = 1 << 29
# The first damping, as a share of the Gram matrix's norm.
_FIRST_DAMPING = 1e-3
# The Gram matrix's rounding errors are in proportion to its diagonal entries. So each of those is raised by a
# share of itself, in units of eps times the scaled matrix's norm, and the damping can fall far below that.
_SHIFT_IN_EPS = 0.3
# The least damping, as a share of the matrix's norm, in units of eps.
_LEAST_DAMPING_IN_EPS = 1e-6
# How many dampings one step may try, and how often each try may correct its path.
_MOST_TRIES = 4
_MOST_CORRECTIONS = 12
# The gain is the real decrease of the loss, as a share of the predicted one. Corrections end at the first of
# these gains, and a step needs the second. One that lowers the loss by luck, far outside the linear model,
# tends to saturate a network's units, and hundreds of steps may not undo that.
_GOOD_GAIN = 0.8
_LEAST_GAIN = 0.25
# Corrections run in stages, each with this many times the damping of the one before.
_STIFFENING = 1e3
# The least factor on the damping after a step that needed one, two or three stages.
_FASTEST_DECAYS = (0.4, 0.7, 1.0)


class GaussNewtonState(NamedTuple):
    """What `GaussNewton` carries from one step to the next. Both are scalar arrays."""

    # The loss of the parameters that the last step returned, on its batch. It is infinite before any step.
    loss: jax.Array
    # The next step's first damping. It is zero before any step, and NaN if a derivative was not finite.
    damping: jax.Array


class _Point(NamedTuple):
    """Parameters, with each term's weighted residuals and mean of squares there."""

    params: list[jax.Array]
    residuals: list[jax.Array]
    losses: jax.Array

    @property
    def loss(self) -> jax.Array:
        return self.losses.sum()


def _losses(residuals: Sequence[jax.Array], problem: Problem) -> jax.Array:
    sums = [jnp.sum(own.astype(problem.widest) ** 2) for own in residuals]
    return batches.total(jnp.stack(sums), problem.axis)


def _point_at(params: list[jax.Array], problem: Problem) -> _Point:
    residuals = [term.results_at(params) for term in problem.terms]
    return _Point(params, residuals, _losses(residuals, problem))


def _chosen(is_new: jax.Array, new: _Point, old: _Point) -> _Point:
    return jax.tree.map(functools.partial(jnp.where, is_new), new, old)


def _better(new: _Point, old: _Point) -> _Point:
    """Returns the point with the lower loss. A new one that is not finite is never chosen."""
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in new.params]).all()
    return _chosen(is_finite & (new.loss < old.loss), new, old)


class _Path(NamedTuple):
    """The progress of one try's corrections."""

    best: _Point
    corrections: jax.Array
    stages: jax.Array  # This many stages have begun.
    has_stalled: jax.Array  # The last correction has gained too little for its stage to go on.


def _try_damping(
    system: System, start: _Point, damping: jax.Array, shift: jax.Array
) -> tuple[_Path, jax.Array]:
    """Returns the corrected step at this damping, and the drop in loss that the linear model predicts.

    The plain step misses the residuals that it aims for by half their second derivative along it. Solving for
    that miss, with the same factor, is geodesic acceleration. Here the miss is measured at the end of the
    step, so the residual needs no second derivative, and the correction can be repeated.

    Corrections stall when their own moves are long enough to miss, which rounding errors in the residuals
    also bring about. Most of the miss then lies where J is steep, so a much larger damping still removes it.
    """
    problem = system.problem

    def moved(point: _Point, step: Step) -> _Point:
        params = [(param - step[i]).astype(param.dtype) for i, param in enumerate(point.params)]
        return _point_at(params, problem)

    first_cholesky = systems.factor(system, damping + shift)
    plain_step = system.to_step(systems.solve(first_cholesky, system.first_right_side))
    aims = system.left_over(plain_step, start.residuals)
    aimed_loss = _losses(aims, problem).sum()
    predicted = abs(start.loss - aimed_loss)

    def needs_correction(path: _Path) -> jax.Array:
        # The first correction is always made, since it is cheap and bends the step along the valley.
        is_good = (path.corrections > 0) & (start.loss - path.best.loss > _GOOD_GAIN * predicted)
        return ~is_good & jnp.isfinite(path.best.loss) & (path.corrections < _MOST_CORRECTIONS)

    def correct(cholesky: jax.Array, path: _Path) -> _Path:
        misses = [residuals - aim for residuals, aim in zip(path.best.residuals, aims)]
        point = moved(path.best, system.to_step(systems.solve(cholesky, system.right_side(None, misses))))
        has_halved_excess = point.loss - aimed_loss < (path.best.loss - aimed_loss) / 2
        return _Path(_better(point, path.best), path.corrections + 1, path.stages, ~has_halved_excess)

    def run_stage(path: _Path) -> _Path:
        stiffer = damping * _STIFFENING ** path.stages.astype(damping.dtype) + shift
        cholesky = lax.cond(path.stages == 0, lambda: first_cholesky, lambda: systems.factor(system, stiffer))
        path = path._replace(stages=path.stages + 1, has_stalled=jnp.zeros_like(path.has_stalled))
        goes_on = lambda path: needs_correction(path) & ~path.has_stalled
        return lax.while_loop(goes_on, functools.partial(correct, cholesky), path)

    def needs_stage(path: _Path) -> jax.Array:
        return needs_correction(path) & (path.stages < len(_FASTEST_DECAYS))

    count = jnp.zeros_like(predicted, np.int32)
    path = _Path(moved(start, plain_step), count, count, count > 0)
    return lax.while_loop(needs_stage, run_stage, path), predicted


def _rounding_of_loss(point: _Point, problem: Problem) -> jax.Array:
    """Estimates the noise in the loss, from how the residuals change with the last bit of each parameter."""
    nudged = _point_at([param * (1 + jnp.finfo(param.dtype).eps) for param in point.params], problem)
    changes = [new - old for new, old in zip(nudged.residuals, point.residuals)]
    # The products of the residuals with their changes have random signs, so they add up as squares.
    unit = jnp.maximum(point.loss, jnp.finfo(point.loss.dtype).tiny)
    products = [change / unit * residuals for change, residuals in zip(changes, point.residuals)]
    relative = jnp.sqrt(_losses(products, problem).sum()) + _losses(changes, problem).sum() / (4 * unit)
    return point.loss * (jnp.finfo(problem.basis.dtype).eps + jnp.where(jnp.isfinite(relative), relative, 0))


class _Search(NamedTuple):
    """The progress of one step's search for a damping."""

    tries: jax.Array
    best: _Point
    damping: jax.Array
    is_over: jax.Array


def _descend(problem: Problem, params: list[jax.Array], last_damping: jax.Array) -> tuple[_Point, jax.Array]:
    """Returns a point whose loss is not above that of `params`, and the next damping.

    All tries share one matrix.
    """
    system = systems.normal_equations(problem, problem.widest)
    start = _point_at(params, problem)
    norm = batches.average(systems.frobenius_norm(system.matrix), problem.axis)
    info = jnp.finfo(system.dtype)
    least = jnp.maximum(_LEAST_DAMPING_IN_EPS * float(info.eps) * norm, info.tiny)
    shift = _SHIFT_IN_EPS * float(info.eps) * systems.scaled_norm(system, least) * system.squares
    rounding_of_loss = _rounding_of_loss(start, problem)

    def try_again(search: _Search) -> _Search:
        damping = jnp.maximum(search.damping, least)
        path, predicted = _try_damping(system, start, damping, shift)
        best = _better(path.best, start)
        gain = (start.loss - best.loss) / predicted
        has_descended = gain > _LEAST_GAIN
        # The closer the gain is to 1, and the fewer stages it took, the further the linear model holds.
        fastest_decay = jnp.array(_FASTEST_DECAYS, damping.dtype)[jnp.maximum(path.stages - 1, 0)]
        after_success = jnp.maximum(fastest_decay, 1 - (2 * gain - 1) ** 3)
        change = jnp.where(has_descended, after_success, 2.0 ** (search.tries + 1))
        # If the loss could not show the predicted decrease, more damping would only freeze later steps.
        is_too_short = predicted <= rounding_of_loss
        change = jnp.where(is_too_short, _FASTEST_DECAYS[0], change)
        is_over = has_descended | is_too_short
        return _Search(search.tries + 1, _chosen(is_over, best, start), damping * change, is_over)

    is_known = (last_damping > 0) & jnp.isfinite(last_damping)
    damping = jnp.where(is_known, last_damping.astype(system.dtype), _FIRST_DAMPING * norm)
    is_finite = jnp.isfinite(start.loss) & jnp.isfinite(norm)
    search = _Search(jnp.int32(0), start, damping, ~is_finite)
    search = lax.while_loop(lambda search: ~search.is_over & (search.tries < _MOST_TRIES), try_again, search)
    # One bad batch does not lose the damping, while a bad derivative has no other place to show.
    damping_if_bad = jnp.where(jnp.isfinite(start.loss), jnp.nan, last_damping)
    return search.best, jnp.where(is_finite, search.damping, damping_if_bad)


def _state_dtype(parts: Parts) -> np.dtype:
    return np.finfo(models.working_dtype(*parts.params)).dtype


@dataclasses.dataclass(frozen=True)
class _Objective:
    """The arguments that a `GaussNewton` was made with."""

    fns: tuple[SampleFunction, ...]
    axis_name: batches.AxisName
    memory_limit: int | None


def _step(
    objective: _Objective, parts: Parts, damping: jax.Array, term_batches: list[Any]
) -> tuple[list[jax.Array], GaussNewtonState, jax.Array]:
    """Returns the new parameters, the new state, and the loss of each term."""
    dtype = _state_dtype(parts)

    def on_device(shared: tuple[Parts, jax.Array], data: list[Any], axis: batches.AxisName) -> Any:
        parts, damping = shared
        # The parameters that are returned stay the same on all devices. Only the measuring needs local ones.
        local_parts, data = batches.localizer((parts, data), axis)((parts, data))
        residuals = []
        for fn, batch in zip(objective.fns, data):
            residuals.append(terms.trace_residual(fn, local_parts, batch))

        def descend(problem: Problem) -> Any:
            # A loop's carry must vary from the start over any other axis of a `shard_map` that a batch has.
            like = [batches.total(jnp.zeros_like(term.weights), axis) for term in problem.terms]
            params, last_damping = batches.localizer(like)((parts.params, damping))
            point, new_damping = _descend(problem, params, last_damping)
            state = GaussNewtonState(point.loss.astype(dtype), new_damping.astype(dtype))
            return point.params, state, point.losses.astype(dtype)

        with jax.default_matmul_precision("highest"):
            problem = terms.set_up(
                local_parts,
                residuals,
                center=False,
                axis=axis,
                memory_limit=objective.memory_limit,
                numbers_in_a_chunk=_NUMBERS_IN_A_CHUNK,
            )
            if problem.widest == problem.basis.dtype:
                return descend(problem)
            return float64.call(lambda: descend(problem))

    return batches.over_devices(on_device, (parts, damping), term_batches, objective.axis_name)


class GaussNewton:
    """Minimises the sum over terms of  mean_i |fn(params, sample_i)|^2,  with no rate, damping or schedule.

    It adapts its damping, uses geodesic acceleration, and takes back a step that raises the loss or is not
    finite. A step costs about as much as `natural_gradient`, whose linear algebra it shares.

    Args:
        fn: `fn(params, sample)`, with any pytree of real or complex outputs. If it is a tuple of functions,
            each batch is a tuple too, and the means add up.
        axis_name: The axis of a `shard_map` over which the batch is spread.
        memory_limit: The most bytes of temporary memory on one device.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> solver = flaxlap.GaussNewton(lambda params, x: jnp.exp(params["rate"] * x) - 2**x)
        >>> params = {"rate": 0.0}
        >>> state = solver.init(params)
        >>> for _ in range(10):
        ...     params, state = solver.step(params, state, jnp.arange(4.0))
        >>> print(f"{params['rate']:.4f}", state.loss < 1e-10)
        0.6931 True

    References:
        Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for nonlinear least-squares
        minimization.
    """

    def __init__(
        self, fn: models.Terms, axis_name: batches.AxisName = None, memory_limit: int | None = None
    ) -> None:
        self._fn = fn
        fns = models.functions_of(fn)
        self._objective = _Objective(fns, axis_name, terms.checked_limit(memory_limit))
        self._step = jax.jit(functools.partial(_step, self._objective))

    def __reduce__(self) -> tuple[Any, ...]:
        """A jitted function cannot be pickled, so a copy is built anew."""
        return GaussNewton, (self._fn, self._objective.axis_name, self._objective.memory_limit)

    def init(self, params: Any) -> GaussNewtonState:
        """Returns the state before the first step, for a pytree of parameters or an NNX module."""
        dtype = _state_dtype(models.split(params))
        return GaussNewtonState(loss=jnp.full((), jnp.inf, dtype), damping=jnp.zeros((), dtype))

    @models.implicit_promotion()
    def step(self, params: Any, state: GaussNewtonState, batch: Any) -> tuple[Any, GaussNewtonState]:
        """Returns new parameters, of the same kind as `params`, and the new state. It changes neither.

        The new `state.loss` is the loss of the new parameters on `batch`, and is never above that of
        `params`. If the loss of `params` is not finite, that is an error. Under `jit` it shows in
        `state.loss`, and the parameters come back as they were.
        """
        if not isinstance(state, GaussNewtonState):
            raise errors.ArgumentTypeError(
                f"`step` got a {type(state).__name__} for its state at {errors.source_line()}. Pass what "
                "`init` or the last step returned. To restore a checkpoint, give it that as the target."
            )
        parts = jax.tree.map(jnp.asarray, models.split(params))
        # A weak type would become strong in the first step, and the second would compile again.
        parts = dataclasses.replace(parts, params=[jnp.asarray(x, x.dtype) for x in parts.params])
        term_batches = models.for_each_term(self._fn, "batch", batch)
        new_params, state, losses = self._step(parts, state.damping, term_batches)
        if not isinstance(losses, jax.core.Tracer):
            self._check_finite(np.asarray(losses), state)
        return dataclasses.replace(parts, params=new_params).merge(), state

    def _check_finite(self, losses: np.ndarray, state: GaussNewtonState) -> None:
        for index, (fn, loss) in enumerate(zip(self._objective.fns, losses)):
            if not np.isfinite(loss):
                name = getattr(fn, "__name__", type(fn).__name__)
                raise errors.ArgumentValueError(
                    f"The loss of term {index}, `{name}`, is {loss} for the parameters given to `step` "
                    f"at {errors.source_line()}. Check that term's samples, and the first parameters."
                )
        if jnp.isnan(state.damping):
            raise errors.ArgumentValueError(
                f"The loss is finite at {errors.source_line()}, but its derivative by the parameters is not. "
                "Look for a square root or a norm at zero, and move the samples or the parameters off it."
            )
