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
# How many dampings one step may try, and how often each try may correct its path.
_MOST_TRIES = 4
_MOST_CORRECTIONS = 10
# A correction is worth another if it has lowered the loss by this share of the predicted decrease.
_WORTHWHILE_SHARE = 0.01
# A step must reach this share of the predicted decrease. One that lowers the loss by luck, far outside the
# linear model, tends to saturate a network's units, and hundreds of steps may not undo that.
_LEAST_GAIN = 0.25
# The most by which one step lowers the damping.
_FASTEST_DECAY = 1 / 3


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
    """The point with the lower loss. A new one that is not finite is never chosen."""
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in new.params]).all()
    return _chosen(is_finite & (new.loss < old.loss), new, old)


class _Path(NamedTuple):
    """The progress of the corrections at one damping."""

    corrections: jax.Array
    last: _Point
    best: _Point
    is_improving: jax.Array


def _try_damping(system: System, start: _Point, damping: jax.Array) -> tuple[_Point, jax.Array]:
    """The best point that this damping gives, and the decrease of the loss that the linear model predicts.

    The plain step misses the residuals that it aims for by half their second derivative along it. Solving for
    that miss, with the same factor, is geodesic acceleration. Here the miss is measured at the end of the
    step, so the residual needs no second derivative, and the correction can be repeated while it helps.
    """
    problem, cholesky = system.problem, systems.factor(system, damping)

    def step_for(right_side: jax.Array) -> Step:
        return system.to_step(systems.solve(cholesky, right_side))

    def point_after(step: Step) -> _Point:
        params = [(param - step[i]).astype(param.dtype) for i, param in enumerate(start.params)]
        return _point_at(params, problem)

    def correct(path: _Path) -> _Path:
        # The move is read back from the parameters, so that their rounding is corrected too.
        move = {}
        for i, (new, old) in enumerate(zip(path.last.params, start.params)):
            move[i] = new.astype(jnp.promote_types(new.dtype, system.dtype)) - old
        # The residuals at the end, less the linear part of their change, are the first ones plus the miss.
        point = point_after(step_for(system.right_side(move, path.last.residuals)))
        is_improving = path.last.loss - point.loss > _WORTHWHILE_SHARE * abs(predicted)
        return _Path(path.corrections + 1, point, _better(point, path.best), is_improving)

    def goes_on(path: _Path) -> jax.Array:
        return path.is_improving & (path.corrections < _MOST_CORRECTIONS)

    plain_step = step_for(system.first_right_side)
    predicted = start.loss - _losses(system.left_over(plain_step, start.residuals), problem).sum()
    plain = point_after(plain_step)
    path = _Path(jnp.int32(0), plain, _better(plain, start), jnp.isfinite(plain.loss))
    return lax.while_loop(goes_on, correct, path).best, predicted


class _Search(NamedTuple):
    """The progress of one step's search for a damping."""

    tries: jax.Array
    best: _Point
    damping: jax.Array
    is_over: jax.Array


def _descend(problem: Problem, params: list[jax.Array], last_damping: jax.Array) -> tuple[_Point, jax.Array]:
    """A point whose loss is not above that of `params`, and the next damping. All tries share one matrix."""
    system = systems.normal_equations(problem, problem.widest)
    start = _point_at(params, problem)
    norm = batches.average(systems.frobenius_norm(system.matrix), problem.axis)
    info = jnp.finfo(system.dtype)
    least = jnp.maximum(info.eps * norm, info.tiny)
    rounding_of_loss = jnp.finfo(problem.basis.dtype).eps * start.loss

    def try_again(search: _Search) -> _Search:
        damping = jnp.maximum(search.damping, least)
        best, predicted = _try_damping(system, start, damping)
        # The closer the real decrease is to the predicted one, the further the linear model can be trusted.
        gain = (start.loss - best.loss) / abs(predicted)
        has_descended = gain > _LEAST_GAIN
        after_success = jnp.maximum(_FASTEST_DECAY, 1 - (2 * gain - 1) ** 3)
        change = jnp.where(has_descended, after_success, 2.0 ** (search.tries + 1))
        # If the loss could not show the predicted decrease, more damping would only freeze later steps.
        is_too_short = abs(predicted) <= rounding_of_loss
        change = jnp.where(is_too_short, _FASTEST_DECAY, change)
        best = _chosen(has_descended, best, start)
        return _Search(search.tries + 1, best, damping * change, has_descended | is_too_short)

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
    """The new parameters, the new state, and the loss of each term."""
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
        """The state before the first step, for a pytree of parameters or an NNX module."""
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
