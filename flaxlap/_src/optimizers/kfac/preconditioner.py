"""The running estimate of F, and the product (F + damping)^-1 v."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches
from flaxlap._src.optimizers.kfac import fisher, settings
from flaxlap._src.optimizers.kfac.layout import BlockLayout, real_dtype
from flaxlap._src.optimizers.kfac.settings import Schedule
from flaxlap._src.optimizers.kfac.state import (
    Entry,
    State,
    decomposed,
    entry_at,
    initial_state,
    nest,
    other_block_error,
)
from flaxlap._src.optimizers.models import Parts, show
from flaxlap.kfac._kfac_jax import utils

# This holds the entry of each block, by the number of its parameter.
_Entries = dict[int, Entry]


def constrained(
    rate: jax.Array, direction: Sequence[jax.Array], grads: Sequence[jax.Array], limit: jax.Array
) -> jax.Array:
    """Shrinks the rate until the step s = rate * direction has s^T (F + damping) s at most `limit`."""
    # For d = (F + damping)^-1 g, the squared norm d^T (F + damping) d is d^T g.
    square = sum((d.conj() * g).real.sum().astype(rate.dtype) for d, g in zip(direction, grads))
    largest_rate = jnp.sign(rate) * jnp.sqrt(limit / square)
    shrunk = jnp.where(rate**2 * square <= limit, rate, largest_rate)
    return jnp.where(jnp.isfinite(square), shrunk, jnp.nan)


def _solve_matrix(entry: Entry, v: jax.Array, damping: jax.Array, factored: bool) -> jax.Array:
    """Solves for one matrix of a block. In the factors' eigenbases F is diagonal, so the damping is exact."""
    eigenvalues = entry["input_eigenvalues"], entry["output_eigenvalues"]
    if factored:
        diagonal = jnp.outer(*utils.pi_adjusted_kronecker_factors(*eigenvalues, damping=damping))
    else:
        diagonal = jnp.outer(*eigenvalues) + damping
    left = entry.get("input_eigenvectors")  # An embedding has none.
    right = entry["output_eigenvectors"]
    with jax.default_matmul_precision("highest"):
        if left is not None:
            v = left.conj().T @ v
        rotated = v @ right.conj()
        solved = (rotated / diagonal.astype(v.dtype)) @ right.T
        return solved if left is None else left @ solved


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """The layout and the settings that both of K-FAC's interfaces share.

    As a pytree, its leaves are the settings that are arrays. Those may be traced, or change between steps.
    """

    layout: BlockLayout
    damping: Schedule
    curvature_ema: float | jax.Array
    inverse_update_period: int | jax.Array
    identity_init: bool
    factored_damping: bool
    axis_name: batches.AxisName

    def tree_flatten(self) -> tuple[list[dict[str, jax.Array]], "Preconditioner"]:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, jax.Array)}
        blanks: dict[str, Any] = dict.fromkeys(arrays)
        return [arrays], dataclasses.replace(self, **blanks)

    @classmethod
    def tree_unflatten(cls, static: "Preconditioner", children: Sequence[Any]) -> "Preconditioner":
        (arrays,) = children
        return dataclasses.replace(static, **arrays)

    def checked(self) -> "Preconditioner":
        """Returns the same settings in their plain forms. It raises if the user has given a bad one."""
        narrowest = min(real_dtype(dtype) for dtype in self.layout.dtypes)
        return dataclasses.replace(
            self,
            damping=settings.checked_damping(self.damping, narrowest),
            curvature_ema=settings.checked("curvature_ema", self.curvature_ema, below=1, schedule=False),
            inverse_update_period=settings.checked_period(self.inverse_update_period),
        )

    def init(self) -> State:
        return initial_state(self.layout, float(self.identity_init))

    def gather(self, grads: Sequence[Any]) -> list[jax.Array]:
        """Returns the gradients in the curvature's precision, averaged over the devices."""
        converted = []
        for path, grad, dtype in zip(self.layout.paths, grads, self.layout.dtypes):
            if jnp.iscomplexobj(grad) and dtype.kind != "c":
                raise errors.ArgumentTypeError(
                    f"K-FAC got a complex gradient for the real parameter {show(path)} at "
                    f"{errors.source_line()}. Differentiate a real loss, or pass the real part."
                )
            converted.append(jnp.asarray(grad, dtype))
        return batches.average(converted, self.axis_name)

    def apply(
        self, state: State, parts: Parts, grads: Sequence[jax.Array], batch: Any
    ) -> tuple[list[jax.Array], State]:
        """Adds the batch to F. Returns (F + damping)^-1 grads, and the state after the step."""
        step = state["step"]
        weight, entries = self._averaged_in(state, parts, batch)
        entries = self._decomposed_if_due(entries, step)
        direction = self._solve(entries, grads, step)
        changes = {"step": step + 1, "weight": weight, "curvature": nest(self.layout, entries)}
        return direction, state | changes

    def _measure(self, parts: Parts, batch: Any) -> _Entries:
        curvature = fisher.measure(self.layout, parts, batch, self.axis_name)
        entries = {}
        for block, moments in zip(self.layout.kronecker, curvature.kronecker):
            entries[block.kernel] = moments._asdict()
        for param, diagonal in zip(self.layout.diagonal, curvature.diagonals):
            entries[param] = {"diagonal": diagonal}
        return entries

    def _averaged_in(self, state: State, parts: Parts, batch: Any) -> tuple[jax.Array, _Entries]:
        """Returns the total weight of the moving average with this batch in it, and its entries."""
        batch_weight = 1 - self.curvature_ema
        weight = (self.curvature_ema * state["weight"] + batch_weight).astype(self.layout.scalar_dtype)
        entries = {}
        for param, measured in self._measure(parts, batch).items():
            path = self.layout.paths[param]
            old = entry_at(state["curvature"], path)
            share = (batch_weight / weight).astype(real_dtype(self.layout.dtypes[param]))
            averages = {}
            for name, x in measured.items():
                if name not in old or old[name].shape != x.shape:
                    raise other_block_error(path)
                averages[name] = (1 - share) * old[name] + share * x
            entries[param] = old | averages
        return weight, entries

    def _decomposed_if_due(self, entries: _Entries, step: jax.Array) -> _Entries:
        def refreshed() -> _Entries:
            new = {block.kernel: decomposed(block, entries[block.kernel]) for block in self.layout.kronecker}
            return entries | new

        period = self.inverse_update_period
        if isinstance(period, int) and period == 1:
            return refreshed()
        return lax.cond(step % period == 0, refreshed, lambda: entries)

    def _solve(self, entries: _Entries, grads: Sequence[jax.Array], step: jax.Array) -> list[jax.Array]:
        layout = self.layout
        damping_by_dtype = {}
        for dtype in dict.fromkeys(layout.dtypes):
            damping = settings.at_step(self.damping, step, real_dtype(dtype))
            damping_by_dtype[dtype] = jnp.where(damping > 0, damping, jnp.nan)  # A NaN has the step skipped.

        solved = {}
        for param in layout.diagonal:
            damping = damping_by_dtype[layout.dtypes[param]]
            solved[param] = grads[param] / (entries[param]["diagonal"] + damping)
        grads_by_number = dict(enumerate(grads))
        for block in layout.kronecker:
            damping = damping_by_dtype[layout.dtypes[block.kernel]]
            solve = functools.partial(_solve_matrix, damping=damping, factored=self.factored_damping)
            for _ in block.stack:
                solve = jax.vmap(solve)
            matrices = solve(entries[block.kernel], layout.to_matrices(block, grads_by_number))
            solved |= layout.from_matrices(block, matrices)
        return [solved[param] for param in range(len(grads))]
