"""The running estimate of F, and the product (F + damping)^-1 v."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors
from flaxlap._src.optimizers import batches
from flaxlap._src.optimizers.kfac import fisher
from flaxlap._src.optimizers.kfac.fisher import Layout, real_dtype
from flaxlap._src.optimizers.layers.blocks import Block
from flaxlap._src.optimizers.models import Parts, Path, show
from flaxlap.kfac._kfac_jax import utils

Schedule = float | jax.Array | Callable[[jax.Array], Any]
State = dict[str, Any]  # as docs/kfac.md sets it out; checkpoints depend on it
Entry = dict[str, jax.Array]


def checked(name: str, value: Any, *, below: float = math.inf, schedule: bool = True) -> Any:
    """A setting that is a schedule, a float or a JAX scalar. A known number must be in [0, below)."""
    if schedule and callable(value):
        return value
    is_number = hasattr(value, "__float__") and jnp.ndim(value) == 0 and not jnp.iscomplexobj(value)
    if not (is_number and (isinstance(value, jax.core.Tracer) or 0 <= float(value) < below)):
        raise errors.ArgumentValueError(
            f"K-FAC got `{name}={value!r}` at {errors.source_line()}. Pass a number in [0, {below})"
            + (", or a function of the step." if schedule else ".")
        )
    return value if isinstance(value, jax.Array) else float(value)


def _checked_period(period: Any) -> int | jax.Array:
    is_whole = isinstance(period, numbers.Integral)
    if isinstance(period, jax.Array):
        is_whole = period.ndim == 0 and jnp.issubdtype(period.dtype, jnp.integer)
    if not (is_whole and (isinstance(period, jax.core.Tracer) or period >= 1)):
        raise errors.ArgumentValueError(
            f"K-FAC got `inverse_update_period={period!r}` at {errors.source_line()}. Pass a whole "
            "number of steps, at least 1."
        )
    return period if isinstance(period, jax.Array) else int(period)


def constrained(
    rate: jax.Array, direction: Sequence[jax.Array], grads: Sequence[jax.Array], limit: jax.Array
) -> jax.Array:
    """Shrinks the rate until the step s = rate * direction has s^T (F + damping) s at most `limit`."""
    # For d = (F + damping)^-1 g, the squared norm d^T (F + damping) d is d^T g.
    square = sum((d.conj() * g).real.sum().astype(rate.dtype) for d, g in zip(direction, grads))
    shrunk = jnp.where(rate**2 * square <= limit, rate, jnp.sign(rate) * jnp.sqrt(limit / square))
    return jnp.where(jnp.isfinite(square), shrunk, jnp.nan)


def at_step(schedule: Schedule, step: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(schedule(step) if callable(schedule) else schedule, dtype)


def _check_first_damping(damping: Schedule, dtype: np.dtype) -> None:
    """A skipped step does not advance a schedule, so with such a start there would never be a step."""
    with jax.ensure_compile_time_eval():
        first = at_step(damping, jnp.zeros((), jnp.int32), dtype)
        if not isinstance(first, jax.core.Tracer) and not (first > 0).all():
            raise errors.ArgumentValueError(
                f"K-FAC's `damping` is {first} in {first.dtype} at step 0, at {errors.source_line()}. "
                "F is singular as a rule, so pass a positive damping, such as 1e-3."
            )


def _other_blocks(path: Path) -> errors.Error:
    return errors.ArgumentValueError(
        f"K-FAC's state at {errors.source_line()} has another kind of block for {show(path)} than the model "
        "gets. Pass a stored state through `flaxlap.kfac.migrate`."
    )


def entry_at(tree: Any, path: Path) -> Any:
    try:
        return functools.reduce(lambda node, key: node[key], path, tree)
    except KeyError:
        raise _other_blocks(path) from None


def nest(layout: Layout, entries: dict[int, Any]) -> Any:
    """Nested dicts with each entry at its parameter's path."""
    root: dict[Any, Any] = {}
    for i, entry in entries.items():
        *parents, last = "root", *layout.paths[i]
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, root)[last] = entry
    return root["root"]


def _scalar_dtype(layout: Layout) -> np.dtype:
    return np.result_type(*map(real_dtype, layout.dtypes))


@functools.partial(jax.jit, static_argnums=(0, 1))  # one program, not one for each shape
def initial_state(layout: Layout, start: float) -> State:
    """With F = start I."""
    reals = [*map(real_dtype, layout.dtypes)]
    entries = {i: {"diagonal": jnp.full(layout.shapes[i], start, reals[i])} for i in layout.diagonal}
    for block in layout.kronecker:
        dtype, real, entry = layout.dtypes[block.kernel], reals[block.kernel], {}
        for side, size in zip(("input", "output"), block.sizes):
            entry[f"{side}_eigenvalues"] = jnp.full((*block.stack, size), start, real)
            if side == "input" and block.kind == "embed":
                entry["inputs"] = entry["input_eigenvalues"]
            else:
                eye = jnp.tile(jnp.eye(size, dtype=dtype), (*block.stack, 1, 1))
                entry |= {f"{side}s": start * eye, f"{side}_eigenvectors": eye}
        entries[block.kernel] = entry | {"rows": jnp.full(block.stack, start, real)}
    counters = {name: jnp.zeros((), jnp.int32) for name in ("step", "skipped")}
    return counters | {
        "weight": jnp.asarray(start, _scalar_dtype(layout)),
        "curvature": nest(layout, entries),
    }


def keep_if_finite(old: State, new: State, *others: Any) -> tuple[jax.Array, State]:
    """Whether all is finite, and then `new`; otherwise `old`, with one more step counted as skipped."""
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((new, others))]).all()
    kept = old | {"skipped": old["skipped"] + 1}
    return finite, jax.tree.map(lambda a, b: jnp.where(finite, a, b).astype(b.dtype), new, kept)


def decompose(block: Block, entry: Entry) -> Entry:
    def eigh(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The step is dropped if a factor is not finite, but the solver must not be left to churn on it.
        values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(factor), factor, 0))
        return jnp.maximum(values, 0), vectors

    found = dict(zip(("output_eigenvalues", "output_eigenvectors"), eigh(entry["outputs"])))
    rows = jnp.where(entry["rows"] > 0, entry["rows"], 1)[..., None]
    if block.kind == "embed":
        return found | {"input_eigenvalues": entry["inputs"] / rows}
    values, vectors = eigh(entry["inputs"])
    return found | {"input_eigenvalues": values / rows, "input_eigenvectors": vectors}


def _solve(entry: Entry, v: jax.Array, damping: jax.Array, factored: bool) -> jax.Array:
    """For one block. In the factors' eigenbases F is diagonal, so the damping is exact."""
    values = entry["input_eigenvalues"], entry["output_eigenvalues"]
    if factored:
        scale = jnp.outer(*utils.pi_adjusted_kronecker_factors(*values, damping=damping))
    else:
        scale = jnp.outer(*values) + damping
    left, right = entry.get("input_eigenvectors"), entry["output_eigenvectors"]
    with jax.default_matmul_precision("highest"):
        rotated = (v if left is None else left.conj().T @ v) @ right.conj()
        solved = (rotated / scale.astype(v.dtype)) @ right.T
        return solved if left is None else left @ solved


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """As a pytree, its leaves are the settings that are arrays. They may be traced or may change."""

    layout: Layout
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
        return dataclasses.replace(static, **children[0])

    def checked(self) -> "Preconditioner":
        """The same settings in their plain forms. It raises if the user has given a bad one."""
        damping = checked("damping", self.damping)
        _check_first_damping(damping, min(map(real_dtype, self.layout.dtypes)))
        return dataclasses.replace(
            self,
            damping=damping,
            curvature_ema=checked("curvature_ema", self.curvature_ema, below=1, schedule=False),
            inverse_update_period=_checked_period(self.inverse_update_period),
        )

    @property
    def dtype(self) -> np.dtype:
        return _scalar_dtype(self.layout)

    def init(self) -> State:
        return initial_state(self.layout, float(self.identity_init))

    def _average_in(self, state: State, parts: Parts, batch: Any) -> tuple[jax.Array, dict[int, Entry]]:
        layout = self.layout
        moments, diagonals = fisher.measure(layout, parts, batch, self.axis_name)
        measured = {block.kernel: own._asdict() for block, own in zip(layout.kronecker, moments)}
        measured |= {i: {"diagonal": own} for i, own in zip(layout.diagonal, diagonals)}
        weight = (self.curvature_ema * state["weight"] + (1 - self.curvature_ema)).astype(self.dtype)
        entries = {}
        for i, new in measured.items():
            old = entry_at(state["curvature"], layout.paths[i])
            if any(name not in old or old[name].shape != x.shape for name, x in new.items()):
                raise _other_blocks(layout.paths[i])
            share = ((1 - self.curvature_ema) / weight).astype(real_dtype(layout.dtypes[i]))
            entries[i] = old | {name: (1 - share) * old[name] + share * x for name, x in new.items()}
        return weight, entries

    def apply(self, state: State, parts: Parts, grads: Sequence[Any], batch: Any) -> tuple[list[Any], State]:
        """(F + damping)^-1 grads, with this batch in F, and the state after the step."""
        layout, step = self.layout, state["step"]
        weight, entries = self._average_in(state, parts, batch)

        def refreshed() -> dict[int, Entry]:
            blocks = layout.kronecker
            return entries | {b.kernel: entries[b.kernel] | decompose(b, entries[b.kernel]) for b in blocks}

        period = self.inverse_update_period
        always = isinstance(period, int) and period == 1
        current = refreshed() if always else lax.cond(step % period == 0, refreshed, lambda: entries)
        damping = {dtype: at_step(self.damping, step, real_dtype(dtype)) for dtype in layout.dtypes}
        # The NaN has the step skipped.
        damping = {dtype: jnp.where(own > 0, own, jnp.nan) for dtype, own in damping.items()}
        solved = {i: grads[i] / (current[i]["diagonal"] + damping[layout.dtypes[i]]) for i in layout.diagonal}
        for block in layout.kronecker:
            own = damping[layout.dtypes[block.kernel]]
            solve = functools.partial(_solve, damping=own, factored=self.factored_damping)
            for _ in block.stack:
                solve = jax.vmap(solve)
            matrices = layout.to_matrices(block, dict(enumerate(grads)))
            solved |= layout.from_matrices(block, solve(current[block.kernel], matrices))
        new = {"step": step + 1, "weight": weight, "curvature": nest(layout, current)}
        return [solved[i] for i in range(len(grads))], state | new

    def gather(self, grads: Sequence[Any]) -> list[jax.Array]:
        """The gradients in the curvature's precision, averaged over devices."""
        for path, grad, dtype in zip(self.layout.paths, grads, self.layout.dtypes):
            if jnp.iscomplexobj(grad) and dtype.kind != "c":
                raise errors.ArgumentTypeError(
                    f"K-FAC got a complex gradient for the real parameter {show(path)} at "
                    f"{errors.source_line()}. Differentiate a real loss, or pass the real part."
                )
        return batches.average([*map(jnp.asarray, grads, self.layout.dtypes)], self.axis_name)
