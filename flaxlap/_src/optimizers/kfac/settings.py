"""Checks the numbers and the schedules that a user gives to K-FAC."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors

# A schedule is a number, or a function of the step count that gives one.
Schedule = float | jax.Array | Callable[[jax.Array], Any]


def at_step(schedule: Schedule, step: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(schedule(step) if callable(schedule) else schedule, dtype)


def checked(name: str, value: Any, *, below: float = math.inf, schedule: bool = True) -> Any:
    """Returns a setting as a function, a float or a JAX scalar. A known number must be in [0, below)."""
    if schedule and callable(value):
        return value
    is_valid = hasattr(value, "__float__") and jnp.ndim(value) == 0 and not jnp.iscomplexobj(value)
    if is_valid and not isinstance(value, jax.core.Tracer):
        is_valid = 0 <= float(value) < below
    if not is_valid:
        alternative = ", or a function of the step" if schedule else ""
        raise errors.ArgumentValueError(
            f"K-FAC got `{name}={value!r}` at {errors.source_line()}. Pass a number in "
            f"[0, {below}){alternative}."
        )
    return value if isinstance(value, jax.Array) else float(value)


def checked_period(period: Any) -> int | jax.Array:
    """Returns `inverse_update_period` as an int or a JAX scalar."""
    if isinstance(period, jax.Array):
        is_valid = period.ndim == 0 and jnp.issubdtype(period.dtype, jnp.integer)
    else:
        is_valid = isinstance(period, numbers.Integral)
    if is_valid and not isinstance(period, jax.core.Tracer):
        is_valid = period >= 1
    if not is_valid:
        raise errors.ArgumentValueError(
            f"K-FAC got `inverse_update_period={period!r}` at {errors.source_line()}. Pass a whole "
            "number of steps, at least 1."
        )
    return period if isinstance(period, jax.Array) else int(period)


def checked_damping(damping: Any, dtype: np.dtype) -> Schedule:
    """Checks the damping as any other setting, and also refuses one that starts at zero in `dtype`.

    Such a step would be skipped, and a skipped step does not advance a schedule. So there would never be one.
    """
    damping = checked("damping", damping)
    with jax.ensure_compile_time_eval():
        first = at_step(damping, jnp.zeros((), jnp.int32), dtype)
        if not isinstance(first, jax.core.Tracer) and not (first > 0).all():
            raise errors.ArgumentValueError(
                f"K-FAC's `damping` is {first} in {first.dtype} at step 0, at {errors.source_line()}. "
                "F is singular as a rule, so pass a positive damping, such as 1e-3."
            )
    return damping
