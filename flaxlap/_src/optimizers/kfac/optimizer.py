"""K-FAC with the interface of `nnx.Optimizer`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flaxlap._src import errors
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac.layout import BlockLayout, find_layout
from flaxlap._src.optimizers.kfac.preconditioner import Preconditioner, constrained
from flaxlap._src.optimizers.kfac.settings import Schedule, at_step, checked
from flaxlap._src.optimizers.kfac.state import State, entry_at, keep_if_finite, nest
from flaxlap._src.optimizers.models import Parts, Path, Terms, is_variable, show


@dataclasses.dataclass(frozen=True)
class _StepSettings:
    preconditioner: Preconditioner
    learning_rate: Schedule
    norm_constraint: Schedule | None
    momentum: Schedule


_Settings = _StepSettings  # Pickles of an `Optimizer` hold this name.


def _hashable(setting: Any) -> Any:
    """Returns a Python number or a function, since NNX holds the settings as a static attribute."""
    if isinstance(setting, jax.core.Tracer):
        raise errors.ArgumentValueError(
            f"`Optimizer` got a traced setting at {errors.source_line()}. Pass a number or a function of the "
            "step, or use `flaxlap.kfac.scale_by_kfac`, whose settings may be traced."
        )
    return setting.item() if isinstance(setting, jax.Array) else setting


@functools.partial(jax.jit, static_argnums=0)
def _step(
    settings: _StepSettings, state: State, parts: Parts, grads: list[jax.Array], batch: Any
) -> tuple[list[jax.Array], State]:
    """Returns the parameters and the state after one update."""
    preconditioner = settings.preconditioner
    layout = preconditioner.layout
    current = functools.partial(at_step, step=state["step"], dtype=layout.scalar_dtype)
    # JAX's gradient by a complex parameter is the conjugate of the direction of ascent.
    grads = [grad.conj() for grad in preconditioner.gather(grads)]
    direction, new_state = preconditioner.apply(state, parts, grads, batch)

    rate = current(settings.learning_rate)
    if settings.norm_constraint is not None:
        rate = constrained(rate, direction, grads, current(settings.norm_constraint))
    steps = [-rate.astype(d.dtype) * d for d in direction]
    if "velocity" in state:
        momentum = current(settings.momentum)
        for param, path in enumerate(layout.paths):
            steps[param] += momentum.astype(steps[param].dtype) * entry_at(state["velocity"], path)
        new_state["velocity"] = nest(layout, dict(enumerate(steps)))

    moved = [(old.astype(step.dtype) + step).astype(old.dtype) for old, step in zip(parts.params, steps)]
    is_finite, new_state = keep_if_finite(state, new_state, grads, moved)
    return [jnp.where(is_finite, new, old) for new, old in zip(moved, parts.params)], new_state


def _table_of_blocks(layout: BlockLayout) -> list[str]:
    """Returns a line for each parameter, with its shape and its block."""
    notes = ["diagonal"] * len(layout.paths)
    for block in layout.kronecker:
        ins, outs = block.sizes
        stack = " x ".join(str(size) for size in block.stack)
        count = f"{stack} blocks, " if stack else ""
        notes[block.kernel] = f"{count}factors {ins} and {outs}"
        if block.bias is not None:
            notes[block.bias] = f"with {show(layout.paths[block.kernel])}"
    names = [show(path) for path in layout.paths]
    shapes = [str(shape) for shape in layout.shapes]

    lines = [""] * len(names)
    for column in (names, shapes, layout.kinds, notes):
        width = max(len(cell) for cell in column)
        lines = [f"{line}  {cell.ljust(width)}" for line, cell in zip(lines, column)]
    return [line.rstrip() for line in lines]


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
        layout = find_layout(models.split(model, wrt), batch, fn)
        preconditioner = Preconditioner(
            layout, damping, curvature_ema, inverse_update_period, identity_init, factored_damping, axis_name
        )
        preconditioner = jax.tree.map(_hashable, preconditioner.checked())
        self._wrt = nnx.static(nnx.filterlib.to_predicate(wrt))
        learning_rate = _hashable(checked("learning_rate", learning_rate))
        if norm_constraint is not None:
            norm_constraint = _hashable(checked("norm_constraint", norm_constraint))
        momentum = _hashable(checked("momentum", momentum, below=1))
        self._settings = _StepSettings(preconditioner, learning_rate, norm_constraint, momentum)

        state = preconditioner.init()
        if momentum:
            zeros = [jnp.zeros(shape, dtype) for shape, dtype in zip(layout.shapes, layout.dtypes)]
            state["velocity"] = nest(layout, dict(enumerate(zeros)))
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
        layout = self._settings.preconditioner.layout
        parts = models.split(model, self._wrt)
        layout.check(parts)
        leaves = jax.tree.leaves(grads)
        ordered_grads = [leaves[place] for place in layout.places(grads, parts)]
        variables = {name: getattr(self, name) for name in self._fields}
        state = jax.tree.map(lambda variable: variable[...], variables, is_leaf=is_variable)

        params, state = _step(self._settings, state, parts, ordered_grads, batch)

        params_by_path = dict(zip(layout.paths, params))
        for path, variable in nnx.to_flat_state(nnx.state(model, self._wrt, graph=True)):
            variable[...] = params_by_path[path]
        state_variables = jax.tree.leaves(variables, is_variable)
        for variable, value in zip(state_variables, jax.tree.leaves(state), strict=True):
            variable[...] = value

    def __repr__(self) -> str:
        heading = f"K-FAC at step {self.step[...]}, {self.skipped[...]} skipped"
        return "\n".join([heading, *_table_of_blocks(self._settings.preconditioner.layout)])

    __str__ = __repr__
