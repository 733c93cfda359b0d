"""K-FAC's preconditioner as an optax transformation."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxlap._src import errors, trees
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac.layout import abstract, find_layout
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, constrained
from flaxlap._src.optimizers.kfac.settings import Schedule, at_step, checked
from flaxlap._src.optimizers.kfac.state import State, keep_if_finite
from flaxlap._src.optimizers.models import Key, Parts


def _as_argument(norm_constraint: Schedule | None) -> Schedule | None:
    """Checks the norm constraint, and returns it in a form that a jitted function can take."""
    if norm_constraint is None:
        return None
    if callable(norm_constraint):
        return jax.tree_util.Partial(norm_constraint)
    return checked("norm_constraint", norm_constraint)


def _like_gradient(direction: jax.Array, grad: jax.Array) -> jax.Array:
    """Gives the direction the dtype of the user's gradient, but never drops an imaginary part."""
    if jnp.iscomplexobj(direction):
        return direction.astype(jnp.promote_types(grad.dtype, direction.dtype))
    return direction.astype(grad.dtype)


@jax.jit
def _step(
    preconditioner: Preconditioner,
    norm_constraint: Schedule | None,
    state: State,
    parts: Parts,
    grads: list[jax.Array],
    batch: Any,
) -> tuple[list[jax.Array], State]:
    """Returns the preconditioned gradients, and the state after one update."""
    gathered = preconditioner.gather(grads)
    direction, new_state = preconditioner.apply(state, parts, gathered, batch)
    if norm_constraint is not None:
        limit = at_step(norm_constraint, state["step"], preconditioner.layout.scalar_dtype)
        scale = constrained(jnp.ones_like(limit), direction, gathered, limit)
        direction = [scale.astype(d.dtype) * d for d in direction]
    direction = [_like_gradient(d, grad) for d, grad in zip(direction, grads)]
    is_finite, new_state = keep_if_finite(state, new_state, gathered, direction)
    return [jnp.where(is_finite, d, 0) for d in direction], new_state


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _masked_keys(params: Any, parts: Parts) -> frozenset[Key]:
    """Returns the parameters that `optax.masked` or `optax.partition` has given to another transformation."""
    if not any(_is_masked(leaf) for leaf in jax.tree.leaves(params, _is_masked)):
        return frozenset()
    all_keys = frozenset(models.key_of(path) for path in parts.paths)
    return all_keys.difference(models.by_key(params))


def _with_newest_arrays(parts: Parts, params: Any, model_state: Any) -> Parts:
    """Returns the model with the newest arrays at hand. Trained ones always come from `params`."""
    from_params = models.by_key(params)
    from_state = models.by_key(model_state)
    trained_keys = [models.key_of(path) for path in parts.paths]
    other_keys = [models.key_of(path) for path in parts.other_paths]
    unknown = from_state.keys() - trained_keys - set(other_keys)
    if unknown:
        names = sorted(models.show(key) for key in unknown)
        raise errors.ArgumentValueError(
            f"`model_state` at {errors.source_line()} has {', '.join(names)}, which the model lacks. Pass "
            "`nnx.state(model)` or the pytree of parameters, or a part of it."
        )
    trained = {key: from_params[key] for key in trained_keys}
    newest = parts.with_newer(from_params | from_state | trained)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in newest.rest):
        raise errors.ArgumentValueError(
            f"At {errors.source_line()} K-FAC knows only the shapes of some arrays that it does not train. "
            "Pass all of the model's arrays to `update`, as the keyword `model_state`."
        )
    return newest


def _warn_of_old_values(masked: frozenset[Key], model_state: Any) -> None:
    old = masked.difference(models.by_key(model_state))
    if old:
        names = sorted(models.show(key) for key in old)
        warnings.warn(
            f"At {errors.source_line()} optax hides {', '.join(names)} from K-FAC, which measures the "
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
    layout = find_layout(whole, batch, fn)
    unmasked = Preconditioner(
        layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
    ).checked()
    norm_constraint = _as_argument(norm_constraint)
    layout.warn_if_diagonal()
    # The copies outlive a donation. They stand in for the arrays that an update does not bring.
    whole = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, whole)
    batch_shapes = abstract(batch)
    preconditioners: dict[frozenset[Key], Preconditioner] = {frozenset(): unmasked}

    def preconditioner_without(masked: frozenset[Key]) -> Preconditioner:
        """Returns the preconditioner for the parameters that optax has not hidden."""
        if masked not in preconditioners:
            masked_layout = find_layout(whole.with_fixed(masked), batch_shapes, fn)
            preconditioners[masked] = dataclasses.replace(unmasked, layout=masked_layout)
        return preconditioners[masked]

    @models.implicit_promotion()
    def init(params: Any) -> State:
        masked = _masked_keys(params, whole)
        if len(masked) == len(whole.params):
            return {}
        return preconditioner_without(masked).init()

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
        preconditioner = preconditioner_without(masked)
        parts = whole.with_fixed(masked)
        preconditioner.layout.places(params, parts)  # This raises if `params` does not match the model.
        places = preconditioner.layout.places(updates, parts)
        parts = _with_newest_arrays(parts, params, model_state)
        _warn_of_old_values(masked, model_state)

        leaves, structure = jax.tree.flatten(updates)
        grads = [leaves[place] for place in places]
        direction, state = _step(preconditioner, norm_constraint, state, parts, grads, batch)
        return jax.tree.unflatten(structure, trees.replaced(leaves, places, direction)), state

    return optax.GradientTransformationExtraArgs(init, update)
