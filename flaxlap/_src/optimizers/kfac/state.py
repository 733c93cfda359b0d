"""K-FAC's state: nested dicts of arrays, as docs/kfac.md sets them out. Checkpoints depend on their form."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.optimizers.kfac.layout import BlockLayout, real_dtype
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.models import Path, show

State = dict[str, Any]
# An entry holds the arrays of one block. It stands in `state["curvature"]`, at the path of its parameter.
Entry = dict[str, jax.Array]


def other_block_error(path: Path) -> errors.Error:
    return errors.ArgumentValueError(
        f"K-FAC's state at {errors.source_line()} has another kind of block for {show(path)} than the model "
        "gets. Pass a stored state through `flaxlap.kfac.migrate`."
    )


def entry_at(tree: Any, path: Path) -> Any:
    """Returns what `nest` has put at this path."""
    try:
        for key in path:
            tree = tree[key]
    except KeyError:
        raise other_block_error(path) from None
    return tree


def nest(layout: BlockLayout, entries: Mapping[int, Any]) -> Any:
    """Returns nested dicts, with each entry at the path of the parameter that has its number."""
    root: dict[Any, Any] = {}
    for param, entry in entries.items():
        path = layout.paths[param]
        if not path:
            return entry  # The model is one bare array.
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = entry
    return root


def _initial_entry(layout: BlockLayout, block: KernelBlock, start: float) -> Entry:
    dtype = layout.dtypes[block.kernel]
    ins, outs = block.sizes

    def filled(*shape: int) -> jax.Array:
        return jnp.full((*block.stack, *shape), start, real_dtype(dtype))

    def identities(size: int) -> jax.Array:
        return jnp.tile(jnp.eye(size, dtype=dtype), (*block.stack, 1, 1))

    entry = {
        "rows": filled(),
        "outputs": start * identities(outs),
        "output_eigenvalues": filled(outs),
        "output_eigenvectors": identities(outs),
        "input_eigenvalues": filled(ins),
    }
    if block.kind == "embed":
        return entry | {"inputs": filled(ins)}  # This factor is diagonal, so it needs no eigenvectors.
    return entry | {"inputs": start * identities(ins), "input_eigenvectors": identities(ins)}


# Under `jit` this compiles one program, and not one for each shape.
@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_state(layout: BlockLayout, start: float) -> State:
    """Returns the state before any step, in which F is `start` times the identity."""
    entries = {}
    for param in layout.diagonal:
        entries[param] = {"diagonal": jnp.full(layout.shapes[param], start, real_dtype(layout.dtypes[param]))}
    for block in layout.kronecker:
        entries[block.kernel] = _initial_entry(layout, block, start)
    return {
        "step": jnp.zeros((), jnp.int32),
        "skipped": jnp.zeros((), jnp.int32),
        "weight": jnp.asarray(start, layout.scalar_dtype),
        "curvature": nest(layout, entries),
    }


def _eigh(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The step is dropped if a factor is not finite, but the solver must not be left to churn on it.
    values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(factor), factor, 0))
    return jnp.maximum(values, 0), vectors


def decomposed(block: KernelBlock, entry: Entry) -> Entry:
    """Returns the entry with the eigenvalues and eigenvectors of its present factors."""
    entry = dict(entry)
    entry["output_eigenvalues"], entry["output_eigenvectors"] = _eigh(entry["outputs"])
    if block.kind == "embed":
        input_eigenvalues = entry["inputs"]
    else:
        input_eigenvalues, entry["input_eigenvectors"] = _eigh(entry["inputs"])
    # Both factors are sums over the rows, so their product would count the rows twice.
    rows = jnp.where(entry["rows"] > 0, entry["rows"], 1)
    entry["input_eigenvalues"] = input_eigenvalues / rows[..., None]
    return entry


def keep_if_finite(old: State, new: State, *others: Any) -> tuple[jax.Array, State]:
    """Returns whether `new` and `others` are finite, and the state to go on with.

    That is `new` if they are. Otherwise it is `old`, with one more step counted as skipped.
    """
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((new, others))]).all()
    skipped = old | {"skipped": old["skipped"] + 1}
    return is_finite, jax.tree.map(lambda a, b: jnp.where(is_finite, a, b).astype(b.dtype), new, skipped)
