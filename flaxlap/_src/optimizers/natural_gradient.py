"""The exact natural gradient: Gauss-Newton, stochastic reconfiguration and SPRING."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, least_squares, models, terms
from flaxlap._src.optimizers.jacobians import Step
from flaxlap._src.optimizers.models import Parts, SampleFunction

# In parameter space chunks repeat no work as a rule, so they are always worth having.
_NUMBERS_IN_A_CHUNK = 1 << 26


def _checked_scalar(name: str, value: jax.typing.ArrayLike, least: float, wanted: str) -> jax.Array:
    """Raises unless the argument called `name` is one real number, finite and in range if it is known."""
    is_number = isinstance(value, (numbers.Real, np.ndarray, jax.Array))
    is_valid = is_number and jnp.ndim(value) == 0 and not jnp.iscomplexobj(value)
    if is_valid and not isinstance(value, jax.core.Tracer):
        is_valid = bool(least <= np.asarray(value) < np.inf)
    if not is_valid:
        raise errors.ArgumentValueError(f"`{name}` is {value!r} at {errors.source_line()}. Pass {wanted}.")
    return jnp.asarray(value)


def _checked_weights(weights: Any, batch: Any) -> jax.Array | None:
    """Raises unless one term's `sample_weights` suit its batch."""
    size = batches.size_of(batch)
    if weights is None:
        return None
    if not isinstance(weights, jax.Array):
        weights = np.asarray(weights)
    is_real = any(jnp.issubdtype(weights.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
    if not is_real or weights.shape != (size,):
        raise errors.ArgumentValueError(
            f"`sample_weights` has shape {weights.shape} and dtype {weights.dtype} at {errors.source_line()}"
            f". Give one real number for each sample, in an array of shape ({size},)."
        )
    if not isinstance(weights, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            is_valid = bool(((weights >= 0) & (weights < np.inf)).all())
        if not is_valid:
            raise errors.ArgumentValueError(
                f"`sample_weights` at {errors.source_line()} holds a number that is negative or not finite. "
                "Give a weight of zero to a sample that is to be left out."
            )
    return jnp.asarray(weights)


def _start(parts: Parts, previous: Any, momentum: jax.Array) -> Step:
    """Returns the step that the damping pulls towards, which is momentum * previous."""
    given = models.by_key(previous)
    start = {}
    for index, (path, param) in enumerate(zip(parts.paths, parts.params)):
        last = given.get(models.key_of(path))
        has_shape = last is not None and jnp.shape(last) == param.shape
        if not has_shape or (jnp.iscomplexobj(last) and not jnp.iscomplexobj(param)):
            name = models.show(path)
            raise errors.ArgumentValueError(
                f"`previous` does not match the parameters at {name}, at {errors.source_line()}. Pass what "
                "the last call returned, or None at first."
            )
        dtype = models.working_dtype(param)
        start[index] = momentum.astype(dtype) * jnp.asarray(last, dtype)
    return start


@models.implicit_promotion()
def natural_gradient(
    fn: SampleFunction | tuple[SampleFunction, ...],
    params: Any,
    batch: Any,
    targets: Any = None,
    *,
    damping: jax.typing.ArrayLike,
    center: bool = False,
    previous: Any = None,
    momentum: jax.typing.ArrayLike = 0.0,
    sample_weights: Any = None,
    axis_name: batches.AxisName = None,
    memory_limit: int | None = None,
) -> Any:
    """Returns the d that minimises  mean_i |J_i d - t_i|^2 + damping |d - momentum previous|^2.

    J_i is the derivative of `fn(params, sample_i)` by the parameters. Step to `params - rate * d`.

    A damping below what the precision resolves is raised to the least that it does. If the system is not
    finite, d is exactly zero under `jit`, and outside it is an error.

    Args:
        fn: `fn(params, sample)`, with any pytree of real or complex outputs. If it is a tuple of functions,
            `batch`, `targets` and `sample_weights` are tuples too, and the means add up.
        params: A pytree, or an NNX module, whose `nnx.Param` state is meant. A complex parameter is two
            real ones.
        batch: A pytree with a leading batch axis, which may be sharded.
        targets: The t_i, shaped as `fn`'s output with the batch axis first. By default `fn`'s own values,
            which is Gauss-Newton on a residual.
        damping: A number that is not negative. It may be traced.
        center: Subtracts the batch mean from J and t. With log psi as `fn` and local energies as targets,
            that is stochastic reconfiguration.
        previous: The last d, for SPRING. None stands for zero.
        momentum: The share of `previous` towards which d is damped.
        sample_weights: One number for each sample, none negative. Each mean, the centring too, becomes the
            weighted mean. A sample of weight zero is left out, even if it is NaN.
        axis_name: The axis of a `shard_map` over which the batch is spread.
        memory_limit: The most bytes of temporary memory on one device.

    Returns:
        d, with the structure of `params`, or of a module's `nnx.state(params, nnx.Param)`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> residual = lambda params, x: params["slope"] * x - 3 * x
        >>> step = flaxlap.natural_gradient(residual, {"slope": 1.0}, jnp.arange(4.0), damping=1e-9)
        >>> print(f"{1.0 - step['slope']:.3f}")
        3.000
    """
    fns = models.functions_of(fn)
    term_batches = models.for_each_term(fn, "batch", batch)
    term_targets = models.for_each_term(fn, "targets", targets)
    term_weights = models.for_each_term(fn, "sample_weights", sample_weights)
    term_weights = list(map(_checked_weights, term_weights, term_batches))
    damping = _checked_scalar("damping", damping, 0, "a finite number that is not negative, such as 1e-3")
    momentum = _checked_scalar("momentum", momentum, -np.finfo(float).max, "a finite number, such as 0.9")
    memory_limit = terms.checked_limit(memory_limit)
    parts = jax.tree.map(jnp.asarray, models.split(params))
    start = None if previous is None else _start(parts, previous, momentum)

    def solve(shared: Any, data: Any, axis: batches.AxisName) -> list[jax.Array]:
        parts, start, damping = shared
        local_parts, data = batches.localizer((parts, data), axis)((parts, data))
        residuals = []
        for term_fn, batch, targets, weights in zip(fns, *data):
            residuals.append(terms.trace_residual(term_fn, local_parts, batch, targets, weights))
        with jax.default_matmul_precision("highest"):
            problem = terms.set_up(
                local_parts,
                residuals,
                center=center,
                axis=axis,
                memory_limit=memory_limit,
                numbers_in_a_chunk=_NUMBERS_IN_A_CHUNK,
            )
            return least_squares.solve(problem, start, damping)

    data = term_batches, term_targets, term_weights
    steps = batches.over_devices(solve, (parts, start, damping), data, axis_name)
    steps = [step.astype(param.dtype) for step, param in zip(steps, parts.params)]
    is_sound = (damping >= 0) & (damping < np.inf)
    for step in steps:
        is_sound &= jnp.isfinite(step).all()
    if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
        raise errors.ArgumentValueError(
            f"The system of `natural_gradient` at {errors.source_line()} is not finite. Check `fn`, its "
            "derivative and the targets, and give a bad sample a weight of zero in `sample_weights`."
        )
    return parts.as_update([jnp.where(is_sound, step, 0) for step in steps])
