"""Checks that the operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.transform import arguments


def check_options(fn: Callable[..., Any], argnums: Any, kernels: str) -> None:
    arguments.check_options(fn, argnums, kernels)
    if isinstance(argnums, (tuple, list)):
        raise errors.ArgumentTypeError(
            f"`argnums` is {argnums!r} at {errors.source_line()}, but an operator acts on one argument. "
            "Give one position, and join the coordinates in that argument."
        )


def coordinates(argnums: int, args: Sequence[Any]) -> Any:
    """Returns the differentiated argument, as a pytree of real arrays."""
    return jax.tree.map(jnp.asarray, args[arguments.positions(argnums, args)[0]])


def real_array(name: str, value: Any) -> Any:
    """Returns a NumPy array if the values are known, so that they can be checked under `jit` too."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise errors.ArgumentTypeError(
            f"`{name}` is a {type(value).__name__} of {array.dtype} at {errors.source_line()}. "
            "Give real numbers, in a dense array."
        )
    return array


def for_each_leaf(name: str, value: Any, x: Any) -> list[Any]:
    """Returns a real array for each leaf of `x`, from one scalar or from a pytree like `x`."""
    structure = jax.tree.structure(x)
    if np.isscalar(value) or getattr(value, "shape", None) == ():
        return [real_array(name, value)] * structure.num_leaves
    try:
        parts = structure.flatten_up_to(value)
    except ValueError as cause:
        raise errors.ArgumentValueError(
            f"`{name}` has the structure {jax.tree.structure(value)} at {errors.source_line()}. Give a "
            f"scalar, or a pytree like the differentiated argument, {structure}."
        ) from cause
    return [real_array(name, part) for part in parts]


def nan_unless(is_valid: Any, x: jax.Array) -> jax.Array:
    """Stands in for an error where the bad input is traced. A factor makes the gradients NaN as well."""
    if not isinstance(is_valid, jax.core.Tracer) and np.all(is_valid):
        return x
    return x * jnp.where(is_valid, 1.0, np.nan).astype(x.dtype)


def check_log_psi(log_psi: Any, *, may_be_vector: bool) -> None:
    most_axes = 1 if may_be_vector else 0
    is_array = isinstance(log_psi, (jax.Array, np.ndarray))
    if is_array and log_psi.ndim <= most_axes and jnp.issubdtype(log_psi.dtype, jnp.inexact):
        return
    states = ", or a vector with one for each state" if may_be_vector else ""
    raise errors.ArgumentValueError(
        f"`log_psi` returned {jax.tree.map(jax.typeof, log_psi)} at {errors.source_line()}. For one "
        f"configuration, return one real or complex scalar{states}. Map over a batch with "
        "`flaxlap.chunked_vmap`, and return extras with `has_aux=True`."
    )
