"""K-FAC with the interface of `nnx.Optimizer`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac import fisher
from flaxlap._src.optimizers.kfac import preconditioner as _preconditioner
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, Schedule, State, at_step, checked
from flaxlap._src.optimizers.models import Parts, Path, Terms, is_variable, show


@dataclasses.dataclass(frozen=True)
class _Settings:
    preconditioner: Preconditioner
    learning_rate: Schedule
    norm_constraint: Schedule | None
    momentum: Schedule


def _hashable(setting: Any) -> Any:
    """A setting as a Python number or a schedule, since NNX holds the settings as a static attribute."""
    if isinstance(setting, jax.core.Tracer):
        raise errors.ArgumentValueError(
            f"`Optimizer` got a traced setting at {errors.source_line()}. Pass a number or a function of the "
            "step, or use `flaxlap.kfac.scale_by_kfac`, whose settings may be traced."
        )
    return setting.item() if isinstance(setting, jax.Array) else setting


@functools.partial(jax.jit, static_argnums=0)
def _step(
    settings: _Settings, state: State, parts: Parts, grads: list[jax.Array], batch: Any
) -> tuple[list[jax.Array], State]:
    preconditioner = settings.preconditioner
    now = functools.partial(at_step, step=state["step"], dtype=preconditioner.dtype)
    # JAX's gradient by a complex parameter is the conjugate of the direction of ascent.
    grads = [g.conj() for g in preconditioner.gather(grads)]
    direction, new = preconditioner.apply(state, parts, grads, batch)
    rate = now(settings.learning_rate)
    if settings.norm_constraint is not None:
        rate = _preconditioner.constrained(rate, direction, grads, now(settings.norm_constraint))
    steps = [-rate.astype(d.dtype) * d for d in direction]
    if "velocity" in state:
        last = (_preconditioner.entry_at(state["velocity"], path) for path in preconditioner.layout.paths)
        steps = [s + now(settings.momentum).astype(s.dtype) * v for s, v in zip(steps, last)]
        new["velocity"] = _preconditioner.nest(preconditioner.layout, dict(enumerate(steps)))
    params = parts.params
    moved = [(p.astype(s.dtype) + s).astype(p.dtype) for p, s in zip(params, steps)]
    finite, new = _preconditioner.keep_if_finite(state, new, grads, moved)
    return [jnp.where(finite, a, b) for a, b in zip(moved, params)], new


class Optimizer(nnx.Pytree):
    """Natural gradient descent, with a Kronecker-factored estimate of the Fisher matrix.

    F = mean_i Re(J_i^H J_i), where J_i is the derivative of `fn(model, sample_i)` by the parameters.
    The step is `-learning_rate * (F + damping)^-1 grads`. A schedule is a function of the step count.

    Args:
        model: An NNX model, plain or from `flaxlap.intercept`. It is not changed.
        batch: A pytree with a leading batch axis. Only its shapes are used.
        learning_rate: A number or a schedule.
        damping: A number or a schedule.
        norm_constraint: The step is scaled down until `step^T (F + damping) step` is at most this
            number or schedule.
        momentum: This share of the last move is added to the step, after the constraint. Or a schedule.
        fn: `fn(model, sample)`, real or complex. By default `model(sample)`. If it is a tuple of
            functions, each batch is a tuple too, and F is the sum of theirs.
        wrt: The NNX filter of the variables to train.
        axis_name: The axis of a `shard_map` over which curvature and gradients are averaged.
        curvature_ema: The decay of the moving average of F. With 0, F comes from the last batch alone.
        inverse_update_period: The number of steps between decompositions of the Kronecker factors.
        identity_init: Starts the moving average at F = I, in place of the first batch's F.
        factored_damping: Damps each Kronecker factor, with the pi adjustment, in place of their product.

    Attributes:
        step: The number of steps taken.
        skipped: The number of updates dropped because gradients or curvature were not finite.

    Example:
        >>> import flaxlap.kfac, jax.numpy as jnp
        >>> from flax import nnx
        >>> model, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jnp.eye(3, 2)
        >>> optimizer = flaxlap.kfac.Optimizer(model, x, learning_rate=1.0, damping=1e-6)
        >>> loss = lambda model: jnp.mean((model(x) - 1) ** 2) / 2
        >>> optimizer.update(model, nnx.grad(loss)(model), x)
        >>> print(loss(model) < 1e-8, optimizer.blocks)
        True {('bias',): 'dense', ('kernel',): 'dense'}

    References:
        Martens and Grosse, Optimizing Neural Networks with Kronecker-factored Approximate Curvature.
    """

    step: nnx.Variable
    skipped: nnx.Variable

    @models.implicit_promotion()
    def __init__(
        self,
        model: nnx.Module,
        batch: Any,
        *,
        learning_rate: Schedule,
        damping: Schedule,
        norm_constraint: Schedule | None = None,
        momentum: Schedule = 0.0,
        fn: Terms | None = None,
        wrt: nnx.filterlib.Filter = nnx.Param,
        axis_name: batches.AxisName = None,
        curvature_ema: float = 0.95,
        inverse_update_period: int = 1,
        identity_init: bool = False,
        factored_damping: bool = False,
    ) -> None:
        if not isinstance(model, nnx.Module):
            raise errors.ArgumentTypeError(
                f"`Optimizer` got a {type(model).__name__} for a model at {errors.source_line()}. Pass an "
                "`nnx.Module`; for other parameters use `flaxlap.kfac.scale_by_kfac`."
            )
        layout = fisher.find_layout(models.split(model, wrt), batch, fn)
        preconditioner = Preconditioner(
            layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
        )
        preconditioner = jax.tree.map(_hashable, preconditioner.checked())
        self._wrt = nnx.static(nnx.filterlib.to_predicate(wrt))
        self._settings = _Settings(
            preconditioner,
            _hashable(checked("learning_rate", learning_rate)),
            None if norm_constraint is None else _hashable(checked("norm_constraint", norm_constraint)),
            _hashable(checked("momentum", momentum, below=1)),
        )
        state = preconditioner.init()
        if self._settings.momentum:
            state["velocity"] = _preconditioner.nest(
                layout, dict(enumerate(map(jnp.zeros, layout.shapes, layout.dtypes)))
            )
        self._fields = tuple(state)
        for name, value in state.items():
            setattr(self, name, nnx.data(jax.tree.map(nnx.OptState, value)))
        layout.warn_if_diagonal()

    @property
    def blocks(self) -> dict[Path, str]:
        """The kind of each parameter's block: dense, conv, embed, scale_and_shift or generic."""
        layout = self._settings.preconditioner.layout
        return dict(zip(layout.paths, layout.kinds))

    @models.implicit_promotion()
    def update(self, model: nnx.Module, grads: Any, batch: Any) -> None:
        """Adds `batch` to the estimate of F, and moves the parameters of `model` in place."""
        layout, parts = self._settings.preconditioner.layout, models.split(model, self._wrt)
        layout.check(parts)
        leaves = jax.tree.leaves(grads)
        ordered = [leaves[i] for i in layout.places(grads, parts)]
        variables = {name: getattr(self, name) for name in self._fields}
        state = jax.tree.map(lambda variable: variable[...], variables, is_leaf=is_variable)
        params, state = _step(self._settings, state, parts, ordered, batch)
        moved = dict(zip(layout.paths, params))
        for path, variable in nnx.to_flat_state(nnx.state(model, self._wrt, graph=True)):
            variable[...] = moved[path]
        for variable, value in zip(
            jax.tree.leaves(variables, is_variable), jax.tree.leaves(state), strict=True
        ):
            variable[...] = value

    def __repr__(self) -> str:
        layout = self._settings.preconditioner.layout
        notes = {}
        for block in layout.kronecker:
            count = f"{' x '.join(map(str, block.stack))} blocks, " * bool(block.stack)
            notes[block.kernel] = f"{count}factors {block.sizes[0]} and {block.sizes[1]}"
            if block.bias is not None:
                notes[block.bias] = f"with {show(layout.paths[block.kernel])}"
        rows = [
            (show(path), str(shape), kind, notes.get(i, "diagonal"))
            for i, (path, shape, kind) in enumerate(zip(layout.paths, layout.shapes, layout.kinds))
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([f"K-FAC at step {self.step[...]}, {self.skipped[...]} skipped", *lines])

    __str__ = __repr__
