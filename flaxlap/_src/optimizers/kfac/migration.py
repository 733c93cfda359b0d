"""Opens a stored state in which some parameters have another kind of block than they get now."""

from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.optimizers import models
from flaxlap._src.optimizers.kfac.layout import BlockLayout, find_layout
from flaxlap._src.optimizers.kfac.state import Entry, State, decomposed, entry_at, initial_state, nest
from flaxlap._src.optimizers.layers.blocks import KernelBlock


def _nothing_fits(path: models.Path) -> errors.Error:
    return errors.ArgumentValueError(
        f"The state given to `migrate` at {errors.source_line()} has nothing that fits {models.show(path)}. "
        "Pass K-FAC's own part of the checkpoint, and the model that it was saved with."
    )


def _is_kronecker(entry: Entry) -> bool:
    return "rows" in entry


class _StoredState:
    """Reads a stored state, in whatever containers a checkpoint has given it back."""

    def __init__(self, saved: Any, layout: BlockLayout) -> None:
        self._layout = layout
        arrays = models.by_key(saved)
        # Orbax keeps an NNX Variable as a dict with the key "value".
        has_variables = ("step", "value") in arrays
        self._arrays = {}
        for key, x in arrays.items():
            is_variable = has_variables and key[-1] == "value"
            self._arrays[key[:-1] if is_variable else key] = jnp.asarray(x)

    @property
    def has_velocity(self) -> bool:
        return any(key[0] == "velocity" for key in self._arrays)

    def array(self, *path: Any) -> jax.Array:
        key = models.key_of(path)
        if key not in self._arrays:
            raise _nothing_fits(path)
        return self._arrays[key]

    def entry(self, path: models.Path) -> Entry:
        """Returns the entry of the parameter at `path`. It is empty if there is none."""
        prefix = models.key_of(("curvature", *path))
        return {key[-1]: x for key, x in self._arrays.items() if key[:-1] == prefix}

    def diagonal(self, param: int) -> jax.Array:
        """Returns F's diagonal for a parameter. A Kronecker block's axes are lost, so it gives a mean."""
        path = self._layout.paths[param]
        shape = self._layout.shapes[param]
        entry = self.entry(path)
        if _is_kronecker(entry):
            means = entry["input_eigenvalues"].mean(-1) * entry["output_eigenvalues"].mean(-1)
            return jnp.full(shape, means.mean())
        if "diagonal" in entry and entry["diagonal"].shape == shape:
            return entry["diagonal"]
        if not entry:
            # A bias has no entry if it was the last row of a kernel beside it. Its block was then G.
            siblings = [self.entry(other) for other in self._layout.paths if other[:-1] == path[:-1]]
            for sibling in siblings:
                if _is_kronecker(sibling):
                    return jnp.full(shape, sibling["output_eigenvalues"].mean())
        raise _nothing_fits(path)


def _diagonal_matrices(vectors: jax.Array) -> jax.Array:
    return vectors[..., None] * jnp.eye(vectors.shape[-1], dtype=vectors.dtype)


def _nearest_factors(block: KernelBlock, diagonal: jax.Array) -> Entry:
    """Returns the diagonal factors whose product has the sums of `diagonal` over rows and over columns."""
    mean = diagonal.mean((-2, -1))[..., None]
    inputs = jnp.where(mean > 0, diagonal.mean(-1) / mean, 0)
    return {
        "inputs": inputs if block.kind == "embed" else _diagonal_matrices(inputs),
        "outputs": _diagonal_matrices(diagonal.mean(-2)),
        "rows": jnp.ones(block.stack, diagonal.dtype),
    }


def _with_bias_row(block: KernelBlock, entry: Entry) -> Entry:
    """Extends the input factor of a kernel that its bias has joined. The bias's input is 1 in each row."""
    padding = [(0, 0)] * len(block.stack) + [(0, 1), (0, 1)]
    inputs = jnp.pad(entry["inputs"], padding).at[..., -1, -1].set(entry["rows"])
    return entry | {"inputs": inputs}


def _kronecker_entry(layout: BlockLayout, block: KernelBlock, stored: _StoredState, fresh: State) -> Entry:
    path = layout.paths[block.kernel]
    old = stored.entry(path)
    wanted = entry_at(fresh["curvature"], path)
    if {name: x.shape for name, x in old.items()} == {name: x.shape for name, x in wanted.items()}:
        return old
    if block.bias is not None and _is_kronecker(old):
        kernel_ins = block.sizes[0] - 1
        if old["inputs"].shape == (*block.stack, kernel_ins, kernel_ins):
            return decomposed(block, _with_bias_row(block, old))
    diagonals = {param: stored.diagonal(param) for param in (block.kernel, block.bias) if param is not None}
    return decomposed(block, _nearest_factors(block, layout.to_matrices(block, diagonals)))


@models.implicit_promotion()
def migrate(saved: Any, params: Any, batch: Any, *, fn: models.Terms | None = None, wrt: Any = None) -> State:
    """Fits a stored K-FAC state to the blocks that these arguments of `scale_by_kfac` give.

    Counters, momentum and unchanged blocks are kept bit for bit. A diagonal block that is now a Kronecker
    block starts from the diagonal factors nearest to it.

    Args:
        saved: The state of an `Optimizer` or of `scale_by_kfac`, also as Orbax restores it with no target.

    Returns:
        The state for `scale_by_kfac`, or for `nnx.update(optimizer, state)`.

    Example:
        >>> import flaxlap.kfac, jax.numpy as jnp
        >>> saved = dict(step=7, skipped=0, weight=0.3, curvature={"w": {"diagonal": jnp.ones((2, 3))}})
        >>> params, fn = {"w": jnp.ones((2, 3))}, lambda p, x: x @ p["w"]
        >>> state = flaxlap.kfac.migrate(saved, params, jnp.ones((5, 2)), fn=fn)
        >>> print(state["step"], state["curvature"]["w"]["outputs"].shape)
        7 (3, 3)
    """
    layout = find_layout(models.split(params, wrt), batch, fn)
    stored = _StoredState(saved, layout)
    fresh = jax.eval_shape(lambda: initial_state(layout, 0.0))

    state: State = {name: stored.array(name) for name in ("step", "skipped", "weight")}
    entries = {param: {"diagonal": stored.diagonal(param)} for param in layout.diagonal}
    for block in layout.kronecker:
        entries[block.kernel] = _kronecker_entry(layout, block, stored, fresh)
    state["curvature"] = nest(layout, entries)
    state = jax.tree.map(lambda x, wanted: x.astype(wanted.dtype), state, fresh)
    if stored.has_velocity:
        velocities = {param: stored.array("velocity", *path) for param, path in enumerate(layout.paths)}
        state["velocity"] = nest(layout, velocities)
    return state
