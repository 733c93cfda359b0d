"""K-FAC's preconditioner as an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flaxlap._src import errors
from flaxlap._src.optimizers.kfac import fisher
from flaxlap._src.optimizers.kfac import preconditioner as _preconditioner
from flaxlap._src.optimizers.kfac.fisher import Parts
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, Schedule, State


@functools.partial(jax.jit, static_argnums=0)
def _step(preconditioner: Preconditioner, state: State, parts: Parts, grads: list[Any], batch: Any) -> Any:
    gathered = preconditioner.gather(grads)
    direction, new = preconditioner.apply(state, parts, gathered, batch)
    direction = [d.astype(g.dtype) for d, g in zip(direction, grads)]
    finite, new = _preconditioner.keep_if_finite(state, new, gathered, direction)
    return [jnp.where(finite, d, 0) for d in direction], new


def scale_by_kfac(
    model: nnx.Module,
    batch: Any,
    *,
    damping: Schedule,
    fn: Callable[[Any, Any], Any] | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    axis_name: Any = None,
    curvature_ema: float = 0.95,
    inverse_update_period: int = 1,
    identity_init: bool = False,
    factored_damping: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by (F + damping)^-1. The arguments are those of `Optimizer`.

    Its `update` needs `params` and the keyword `batch`. Variables outside `wrt` keep the values that they
    have now, unless the keyword `model_state` gives newer ones. If anything is not finite the updates
    are zero, and the state changes only in its count `state["skipped"]`.

    Example:
        >>> import flaxlap.kfac, jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> model, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jnp.eye(3, 2)
        >>> chain = optax.chain(flaxlap.kfac.scale_by_kfac(model, x, damping=1e-6), optax.sgd(1.0))
        >>> optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
        >>> loss = lambda model: jnp.mean((model(x) - 1) ** 2) / 2
        >>> _ = optimizer.update(model, nnx.grad(loss)(model), batch=x)
        >>> print(loss(model) < 1e-8)
        True
    """
    layout = fisher.find_layout(model, batch, fn, wrt)
    preconditioner = Preconditioner(
        layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
    )
    graph, params, rest = fisher.split(model, wrt)
    structure = jax.tree.structure(params)
    rest = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, rest)  # outlives a donation

    def with_newer(model_state: Any) -> Any:
        newer = dict(zip(map(fisher.show, fisher.leaf_paths(model_state)), jax.tree.leaves(model_state)))
        leaves, tree = jax.tree.flatten(rest)
        names = [*map(fisher.show, fisher.leaf_paths(rest))]
        if odd := newer.keys() - {*names, *map(fisher.show, layout.paths)}:
            raise errors.ArgumentValueError(
                f"`model_state` at {errors.source_line()} has {', '.join(sorted(odd))}, which the model "
                "lacks. Pass `nnx.state(model)`, or a part of it."
            )
        return jax.tree.unflatten(tree, map(newer.get, names, leaves))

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
        values = jax.tree.leaves(params)
        current = jax.tree.unflatten(structure, [values[i] for i in layout.places(params, rest)])
        leaves, tree = jax.tree.flatten(updates)
        places, parts = layout.places(updates, rest), Parts(graph, current, with_newer(model_state))
        direction, state = _step(preconditioner, state, parts, [leaves[i] for i in places], batch)
        solved = dict(zip(places, direction))
        return jax.tree.unflatten(tree, [solved.get(i, leaf) for i, leaf in enumerate(leaves)]), state

    return optax.GradientTransformationExtraArgs(lambda params: preconditioner.init(), update)
