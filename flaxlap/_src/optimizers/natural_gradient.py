"""The exact natural gradient: Gauss-Newton, stochastic reconfiguration and SPRING."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, least_squares, models
from flaxlap._src.optimizers.layers.graph import Graph
from flaxlap._src.optimizers.models import Parts, SampleFunction


def _scalar(name: str, value: jax.typing.ArrayLike, least: float, wanted: str) -> jax.Array:
    fits = isinstance(value, (numbers.Real, np.ndarray, jax.Array)) and jnp.ndim(value) == 0
    fits = fits and not jnp.iscomplexobj(value)
    if not fits or not (isinstance(value, jax.core.Tracer) or least <= np.asarray(value) < np.inf):
        raise errors.ArgumentValueError(f"`{name}` is {value!r} at {errors.source_line()}. Pass {wanted}.")
    return jnp.asarray(value)


def _residual(fn: SampleFunction, parts: Parts, batch: Any, targets: Any) -> least_squares.Residual:
    size = batches.size_of(batch)
    jaxpr, shapes = models.trace(fn, parts, jax.tree.map(lambda x: x[0], batch))
    if targets is not None:
        given = [*map(jnp.shape, jax.tree.leaves(targets))]
        wanted = [(size, *y.shape) for y in jax.tree.leaves(shapes)]
        if given != wanted or models.leaf_paths(targets) != models.leaf_paths(shapes):
            raise errors.ArgumentValueError(
                f"`targets` has shapes {given} at {errors.source_line()}. Give it the structure of "
                f"`fn`'s output, with the batch axis first: {wanted}."
            )
        # No step changes the distance of a real output to a target's imaginary part.
        like = lambda t, y: t + 0j if jnp.iscomplexobj(y) else t.real
        pairs = zip(map(jnp.asarray, jax.tree.leaves(targets)), jax.tree.leaves(shapes))
        targets = jax.vmap(models.real_vector)(
            [like(t, y) for t, y in pairs if jnp.issubdtype(y.dtype, jnp.inexact)]
        )
    return least_squares.Residual(Graph(jaxpr, len(parts.params), len(parts.rest)), batch, targets)


def _start(parts: Parts, previous: Any, momentum: jax.Array) -> least_squares.Step:
    given, start = models.by_key(previous), {}
    for i, (path, param) in enumerate(zip(parts.paths, parts.params)):
        last, name = given.get(models.key_of(path)), models.show(path)
        if last is None or jnp.shape(last) != param.shape or jnp.iscomplexobj(last) > jnp.iscomplexobj(param):
            raise errors.ArgumentValueError(
                f"`previous` does not match the parameters at {name}, at {errors.source_line()}. Pass what "
                "the last call returned, or None at first."
            )
        dtype = models.working_dtype(param)
        start[i] = momentum.astype(dtype) * jnp.asarray(last, dtype)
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
    axis_name: batches.AxisName = None,
    memory_limit: int | None = None,
) -> Any:
    """The d that minimises  mean_i |J_i d - t_i|^2 + damping |d - momentum previous|^2.

    J_i is the derivative of `fn(params, sample_i)` by the parameters. Step to `params - rate * d`.

    If the system is singular or not finite, d is exactly zero under `jit`, and outside it is an error.

    Args:
        fn: `fn(params, sample)`, with any pytree of real or complex outputs. If it is a tuple of functions,
            `batch` and `targets` are tuples too, and the means add up.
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
    fns = list(fn) if models.is_tuple_of_terms(fn) else [fn]
    batch, targets = models.for_each_term(fn, "batch", batch), models.for_each_term(fn, "targets", targets)
    damping = _scalar("damping", damping, 0, "a finite number that is not negative, such as 1e-3")
    momentum = _scalar("momentum", momentum, -np.finfo(float).max, "a finite number, such as 0.9")
    if memory_limit is not None and not (
        isinstance(memory_limit, numbers.Real) and 1 <= memory_limit < np.inf
    ):
        raise errors.ArgumentValueError(
            f"`memory_limit` is {memory_limit!r} at {errors.source_line()}. Give a number of bytes, or None."
        )
    parts = jax.tree.map(jnp.asarray, models.split(params))
    start = None if previous is None else _start(parts, previous, momentum)

    def solve(shared: Any, data: Any, axis: batches.AxisName) -> list[jax.Array]:
        own, start, damping = shared
        own, data = batches.localizer((own, data), axis)((own, data))
        residuals = [_residual(fn, own, batch, targets) for fn, batch, targets in zip(fns, *data)]
        limit = memory_limit and int(memory_limit)
        return least_squares.solve(own, residuals, start, damping, center, axis, limit)

    steps = batches.over_devices(solve, (parts, start, damping), (batch, targets), axis_name)
    steps = [step.astype(param.dtype) for step, param in zip(steps, parts.params)]
    sound = jnp.stack([damping >= 0, *(jnp.isfinite(step).all() for step in steps)]).all()
    if not isinstance(sound, jax.core.Tracer) and not sound:
        raise errors.ArgumentValueError(
            f"The system of `natural_gradient` at {errors.source_line()} is singular or not finite. If `fn`, "
            "its derivative and the targets are finite, raise `damping`, or use float64."
        )
    return parts.as_update([jnp.where(sound, step, 0) for step in steps])
