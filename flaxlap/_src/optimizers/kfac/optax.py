"""K-FAC's preconditioner as an optax transformation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac import fisher
from flaxlap._src.optimizers.kfac import preconditioner as _preconditioner
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, Schedule, State
from flaxlap._src.optimizers.models import Parts


@functools.partial(jax.jit, static_argnums=0)
def _step(
    preconditioner: Preconditioner, state: State, parts: Parts, grads: list[jax.Array], batch: Any
) -> tuple[list[jax.Array], State]:
    gathered = preconditioner.gather(grads)
    direction, new = preconditioner.apply(state, parts, gathered, batch)
    direction = [
        d.astype(jnp.promote_types(g.dtype, d.dtype) if jnp.iscomplexobj(d) else g.dtype)
        for d, g in zip(direction, grads)
    ]
    finite, new = _preconditioner.keep_if_finite(state, new, gathered, direction)
    return [jnp.where(finite, d, 0) for d in direction], new


def scale_by_kfac(
    params: Any = None,
    batch: Any = None,
    *,
    damping: Schedule,
    fn: models.SampleFunction | None = None,
    wrt: Any = None,
    axis_name: batches.AxisName = None,
    curvature_ema: float = 0.95,
    inverse_update_period: int = 1,
    identity_init: bool = False,
    factored_damping: bool = False,
    model: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by (F + damping)^-1.

    `params` is any pytree, with `fn(params, sample)`, or an NNX module; `model` is another name for it. The
    other arguments are those of `Optimizer`.

    Its `update` needs `params` and the keyword `batch`. A module's variables outside `wrt` keep the values
    that they have now, unless the keyword `model_state` gives newer ones. If anything is not finite the
    updates are zero, and the state changes only in its count `state["skipped"]`. As everywhere in optax,
    conjugate the gradients by complex parameters first.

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
    if (params is None) == (model is None):
        raise errors.ArgumentTypeError(
            f"`scale_by_kfac` needs the parameters once, at {errors.source_line()}. Call "
            "`scale_by_kfac(params, batch, fn=..., damping=...)`."
        )
    parts = models.split(model if params is None else params, wrt)
    layout = fisher.find_layout(parts, batch, fn)
    preconditioner = Preconditioner(
        layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
    )
    layout.warn_if_diagonal()
    # Each update brings the parameters. The copy of the rest outlives a donation.
    rest = [x.copy() if isinstance(x, jax.Array) else x for x in parts.rest]
    parts = dataclasses.replace(parts, params=[jnp.zeros(())] * len(parts.params), rest=rest)

    def current(params: Any, model_state: Any) -> Parts:
        layout.places(params, parts)
        given, newer = models.by_name(params), models.by_name(model_state)
        if odd := newer.keys() - {*map(models.show, parts.paths + parts.other_paths)}:
            raise errors.ArgumentValueError(
                f"`model_state` at {errors.source_line()} has {', '.join(sorted(odd))}, which the model "
                "lacks. Pass `nnx.state(model)`, or a part of it."
            )
        return parts.with_newer(given | newer | {name: given[name] for name in map(models.show, parts.paths)})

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
        now, (leaves, tree) = current(params, model_state), jax.tree.flatten(updates)
        places = layout.places(updates, parts)
        direction, state = _step(preconditioner, state, now, [leaves[i] for i in places], batch)
        solved = dict(zip(places, direction))
        return jax.tree.unflatten(tree, [solved.get(i, leaf) for i, leaf in enumerate(leaves)]), state

    return optax.GradientTransformationExtraArgs(lambda params: preconditioner.init(), update)
