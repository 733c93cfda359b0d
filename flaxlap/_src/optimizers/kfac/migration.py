"""Opens a stored state in which some parameters have another kind of block than they get now."""

from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.optimizers import models
from flaxlap._src.optimizers.kfac import fisher, preconditioner
from flaxlap._src.optimizers.kfac.preconditioner import Entry, State
from flaxlap._src.optimizers.layers.blocks import Block, Shape


def _diagonal(entry: Entry, shape: Shape) -> jax.Array | None:
    """F's diagonal. Of a Kronecker block, whose axes are not stored, its mean."""
    if "rows" in entry:
        mean = entry["input_eigenvalues"].mean(-1) * entry["output_eigenvalues"].mean(-1)
        return jnp.full(shape, mean.mean())
    return entry["diagonal"] if "diagonal" in entry and entry["diagonal"].shape == shape else None


def _factors(block: Block, diagonal: jax.Array) -> Entry:
    """The diagonal factors whose product has the sums of `diagonal` over rows and over columns."""
    total = diagonal.mean((-2, -1))[..., None]
    inputs = jnp.where(total > 0, diagonal.mean(-1) / total, 0)
    matrix = lambda v: v[..., None] * jnp.eye(v.shape[-1], dtype=v.dtype)
    return {
        "inputs": inputs if block.kind == "embed" else matrix(inputs),
        "outputs": matrix(diagonal.mean(-2)),
        "rows": jnp.ones(block.stack, diagonal.dtype),
    }


@models.implicit_promotion()
def migrate(saved: Any, params: Any, batch: Any, *, fn: models.Terms | None = None, wrt: Any = None) -> State:
    """A stored K-FAC state, fitted to the blocks that these arguments of `scale_by_kfac` give.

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
    layout = fisher.find_layout(models.split(params, wrt), batch, fn)
    stored = {key: jnp.asarray(x) for key, x in models.by_key(saved).items()}
    if ("step", "value") in stored:  # Orbax keeps an NNX Variable as a dict
        stored = {key[:-1] if key[-1] == "value" else key: x for key, x in stored.items()}
    fresh = jax.eval_shape(lambda: preconditioner.initial_state(layout, 0.0))

    def need(x: jax.Array | None, name: str) -> jax.Array:
        if x is None:
            raise errors.ArgumentValueError(
                f"The state given to `migrate` at {errors.source_line()} has nothing that fits {name}. Pass "
                "K-FAC's own part of the checkpoint, and the model that it was saved with."
            )
        return x

    def entry(i: int) -> Entry:
        prefix = models.key_of(("curvature", *layout.paths[i]))
        return {key[-1]: x for key, x in stored.items() if key[:-1] == prefix}

    def diagonal(i: int) -> jax.Array:
        path, shape = layout.paths[i], layout.shapes[i]
        # A bias has no entry if it was the last row of a kernel beside it, and then its block was G.
        beside = (
            entry(k) for k, other in enumerate(layout.paths) if other[:-1] == path[:-1] and not entry(i)
        )
        if g := [own["output_eigenvalues"] for own in beside if "rows" in own]:
            return jnp.full(shape, g[0].mean())
        return need(_diagonal(entry(i), shape), models.show(path))

    state: State = {name: need(stored.get((name,)), name) for name in ("step", "skipped", "weight")}
    entries = {i: {"diagonal": diagonal(i)} for i in layout.diagonal}
    for block in layout.kronecker:
        old, like = (
            entry(block.kernel),
            preconditioner.entry_at(fresh["curvature"], layout.paths[block.kernel]),
        )
        if jax.tree.map(jnp.shape, old) == jax.tree.map(lambda x: x.shape, like):
            entries[block.kernel] = old
            continue
        ins = block.sizes[0] - 1
        if block.bias is not None and "rows" in old and old["inputs"].shape == (*block.stack, ins, ins):
            padded = jnp.pad(old["inputs"], [*[(0, 0)] * len(block.stack), (0, 1), (0, 1)])
            new = old | {"inputs": padded.at[..., -1, -1].set(old["rows"])}  # the bias has joined its kernel
        else:
            arrays = {i: diagonal(i) for i in (block.kernel, block.bias) if i is not None}
            new = _factors(block, layout.to_matrices(block, arrays))
        entries[block.kernel] = new | preconditioner.decompose(block, new)
    state["curvature"] = preconditioner.nest(layout, entries)
    state = jax.tree.map(lambda x, like: x.astype(like.dtype), state, fresh)
    if any(key[0] == "velocity" for key in stored):
        keys = [models.key_of(("velocity", *path)) for path in layout.paths]
        velocities = {i: need(stored.get(key), models.show(key)) for i, key in enumerate(keys)}
        state["velocity"] = preconditioner.nest(layout, velocities)
    return state
