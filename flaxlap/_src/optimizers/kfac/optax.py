"""K-FAC's preconditioner as an optax transformation."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac import fisher
from flaxlap._src.optimizers.kfac import preconditioner as _preconditioner
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, Schedule, State
from flaxlap._src.optimizers.models import Key, Parts


class _Limit(NamedTuple):
    """The norm constraint, as an argument of a jitted function: either a number or a schedule, or neither."""

    number: float | jax.Array | None = None
    schedule: jax.tree_util.Partial | None = None


def _limit(norm_constraint: Schedule | None) -> _Limit:
    if norm_constraint is None:
        return _Limit()
    if callable(norm_constraint):
        return _Limit(schedule=jax.tree_util.Partial(norm_constraint))
    return _Limit(number=_preconditioner.checked("norm_constraint", norm_constraint))


@jax.jit
def _step(
    preconditioner: Preconditioner,
    limit: _Limit,
    state: State,
    parts: Parts,
    grads: list[jax.Array],
    batch: Any,
) -> tuple[list[jax.Array], State]:
    gathered = preconditioner.gather(grads)
    direction, new = preconditioner.apply(state, parts, gathered, batch)
    constraint = limit.schedule if limit.number is None else limit.number
    if constraint is not None:
        most = _preconditioner.at_step(constraint, state["step"], preconditioner.dtype)
        scale = _preconditioner.constrained(jnp.ones_like(most), direction, gathered, most)
        direction = [scale.astype(d.dtype) * d for d in direction]
    direction = [
        d.astype(jnp.promote_types(g.dtype, d.dtype) if jnp.iscomplexobj(d) else g.dtype)
        for d, g in zip(direction, grads)
    ]
    finite, new = _preconditioner.keep_if_finite(state, new, gathered, direction)
    return [jnp.where(finite, d, 0) for d in direction], new


def _masked_keys(params: Any, parts: Parts) -> frozenset[Key]:
    """The parameters that `optax.masked` or `optax.partition` has given to another transformation."""
    is_masked = lambda node: isinstance(node, optax.MaskedNode)
    if not any(map(is_masked, jax.tree.leaves(params, is_masked))):
        return frozenset()
    return frozenset(map(models.key_of, parts.paths)).difference(models.by_key(params))


def _current(parts: Parts, params: Any, model_state: Any) -> Parts:
    """The model with the newest arrays at hand. Trained ones always come from `params`."""
    given, newer = models.by_key(params), models.by_key(model_state)
    unknown = newer.keys() - {*map(models.key_of, parts.paths + parts.other_paths)}
    if unknown:
        raise errors.ArgumentValueError(
            f"`model_state` at {errors.source_line()} has {', '.join(sorted(map(models.show, unknown)))}, "
            "which the model lacks. Pass `nnx.state(model)` or the pytree of parameters, or a part of it."
        )
    trained = {key: given[key] for key in map(models.key_of, parts.paths)}
    current = parts.with_newer(given | newer | trained)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in current.rest):
        raise errors.ArgumentValueError(
            f"At {errors.source_line()} K-FAC knows only the shapes of some arrays that it does not train. "
            "Pass all of the model's arrays to `update`, as the keyword `model_state`."
        )
    return current


def _warn_of_old_values(masked: frozenset[Key], model_state: Any) -> None:
    old = sorted(map(models.show, masked.difference(models.by_key(model_state))))
    if old:
        warnings.warn(
            f"At {errors.source_line()} optax hides {', '.join(old)} from K-FAC, which measures the "
            "curvature at the values they had when it was built. Pass `model_state=params` to `update`.",
            errors.EfficiencyWarning,
            stacklevel=2,
        )


@models.implicit_promotion()
def scale_by_kfac(
    params: Any,
    batch: Any,
    *,
    damping: Schedule,
    norm_constraint: Schedule | None = None,
    fn: models.Terms | None = None,
    wrt: Any = None,
    axis_name: batches.AxisName = None,
    curvature_ema: float | jax.Array = 0.95,
    inverse_update_period: int | jax.Array = 1,
    identity_init: bool = False,
    factored_damping: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by (F + damping)^-1.

    `params` is any pytree, with `fn(params, sample)`, or an NNX module. The other arguments are those of
    `Optimizer`, and the numbers among them may be traced. `norm_constraint` bounds what this transformation
    returns, so put the learning rate before it in the chain to bound the step.

    Its `update` needs `params` and the keyword `batch`. A module's variables outside `wrt`, and parameters
    that `optax.partition` hides, keep the values that they have now unless the keyword `model_state` gives
    newer ones. If anything is not finite the updates are zero, and the state changes only in its count
    `state["skipped"]`. As everywhere in optax, conjugate the gradients by complex parameters first.

    Example:
        >>> import flaxlap.kfac, jax, jax.numpy as jnp, optax
        >>> params, x = {"w": jnp.zeros((2, 1)), "b": jnp.zeros(1)}, jnp.eye(3, 2)
        >>> fn = lambda params, x: x @ params["w"] + params["b"]
        >>> chain = optax.chain(flaxlap.kfac.scale_by_kfac(params, x, fn=fn, damping=1e-6), optax.sgd(1.0))
        >>> loss = lambda params: jnp.mean((fn(params, x) - 1) ** 2) / 2
        >>> updates, state = chain.update(jax.grad(loss)(params), chain.init(params), params, batch=x)
        >>> print(loss(optax.apply_updates(params, updates)) < 1e-8)
        True
    """
    whole = models.split(params, wrt)
    layout = fisher.find_layout(whole, batch, fn)
    unmasked = Preconditioner(
        layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
    ).checked()
    limit = _limit(norm_constraint)
    layout.warn_if_diagonal()
    # The copies outlive a donation. They stand in for the arrays that an update does not bring.
    whole = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, whole)
    batch_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), batch)
    preconditioners: dict[frozenset[Key], Preconditioner] = {frozenset(): unmasked}

    def preconditioner_without(masked: frozenset[Key]) -> Preconditioner:
        if masked not in preconditioners:
            own_layout = fisher.find_layout(whole.with_fixed(masked), batch_shapes, fn)
            preconditioners[masked] = dataclasses.replace(unmasked, layout=own_layout)
        return preconditioners[masked]

    @models.implicit_promotion()
    def init(params: Any) -> State:
        masked = _masked_keys(params, whole)
        return {} if len(masked) == len(whole.params) else preconditioner_without(masked).init()

    @models.implicit_promotion()
    def update(
        updates: Any,
        state: State,
        params: Any = None,
        *,
        batch: Any = None,
        model_state: Any = None,
        **_: Any,
    ) -> tuple[Any, State]:
        if params is None or batch is None:
            raise errors.ArgumentTypeError(
                f"`scale_by_kfac` needs the parameters and the batch at {errors.source_line()}. Call "
                "`update(grads, state, params, batch=batch)`."
            )
        masked = _masked_keys(params, whole)
        if len(masked) == len(whole.params):
            return updates, state
        preconditioner, parts = preconditioner_without(masked), whole.with_fixed(masked)
        preconditioner.layout.places(params, parts)
        places = preconditioner.layout.places(updates, parts)
        parts = _current(parts, params, model_state)
        _warn_of_old_values(masked, model_state)
        leaves, structure = jax.tree.flatten(updates)
        direction, state = _step(preconditioner, limit, state, parts, [leaves[i] for i in places], batch)
        for place, solved in zip(places, direction):
            leaves[place] = solved
        return jax.tree.unflatten(structure, leaves), state

    return optax.GradientTransformationExtraArgs(init, update)
