"""Checks the transform's arguments, and prepares the user's call."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.operator import Operator
from flaxlap._src.custom import copies
from flaxlap._src.nnx import interceptor

KERNEL_CHOICES = ("auto", "xla", "native")


def _as_list(argnums: Any) -> list[Any]:
    return list(argnums) if isinstance(argnums, (tuple, list)) else [argnums]


def _is_integer(number: Any) -> bool:
    return isinstance(number, (int, np.integer)) and not isinstance(number, bool)


def check_options(fn: Any, argnums: Any, kernels: Any) -> None:
    """Refuses options that no call could make right, so that the error comes where they are given."""
    where = errors.source_line()
    if isinstance(fn, Operator):
        raise errors.ArgumentTypeError(
            f"`fn` is a differential operator at {where}. The function comes first, as in "
            "`flaxlap.derivatives(fn, operator)`."
        )
    if not callable(fn):
        raise errors.ArgumentTypeError(
            f"`fn` is a {type(fn).__name__} at {where}, which cannot be called. Pass a function or an NNX "
            "module."
        )
    numbers = _as_list(argnums)
    if not numbers or not all(map(_is_integer, numbers)):
        raise errors.ArgumentTypeError(
            f"`argnums` is {argnums!r} at {where}. Give the position of an argument, or a tuple of positions."
        )
    if not isinstance(kernels, str) or kernels not in KERNEL_CHOICES:
        raise errors.ArgumentValueError(
            f"`kernels` is {kernels!r} at {where}. Choose one of {KERNEL_CHOICES}."
        )


def _holds_module(tree: Any) -> bool:
    return any(map(copies.is_module, copies.leaves(tree)))


def _dtype(leaf: Any) -> Any:
    """Returns the dtype of a number or an array, and None for anything else."""
    if isinstance(leaf, (bool, int, float, complex)):
        return jnp.result_type(leaf)
    return leaf.dtype if isinstance(leaf, (jax.Array, np.ndarray, np.generic)) else None


def _is_real(leaf: Any) -> bool:
    dtype = _dtype(leaf)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating)


def argnums_with_size(size: int, args: Sequence[Any]) -> int | tuple[int, ...] | None:
    """Guesses which arguments were meant: the fewest neighbours that hold `size` real floats in all."""
    sizes = []
    for arg in args:
        leaves = jax.tree.leaves(arg)
        is_usable = not _holds_module(arg) and all(map(_is_real, leaves))
        sizes.append(sum(map(np.size, leaves)) if is_usable else 0)
    for count in range(1, len(args) + 1):
        for start in range(len(args) - count + 1):
            chosen = sizes[start : start + count]
            if all(chosen) and sum(chosen) == size:
                return start if count == 1 else tuple(range(start, start + count))
    return None


def _remedy_for_module(args: Sequence[Any]) -> str:
    """Suggests the first argument that holds real floats, for a user whose `argnums` selects a module."""
    for position, arg in enumerate(args):
        if not _holds_module(arg) and any(map(_is_real, jax.tree.leaves(arg))):
            return f"You probably want `argnums={position}`."
    return "Select the model's input."


def _check_differentiable(position: int, args: Sequence[Any], where: str) -> None:
    """Refuses the argument at `position` unless all its leaves are real floats."""
    if _holds_module(args[position]):
        remedy = _remedy_for_module(args)
        raise errors.ArgumentTypeError(
            f"`argnums` selects an NNX module, argument {position}, at {where}. {remedy}"
        )
    for leaf in jax.tree.leaves(args[position]):
        if _is_real(leaf):
            continue
        dtype = _dtype(leaf)
        kind = type(leaf).__name__ if dtype is None else dtype
        if "complex" in str(kind):
            remedy = "Pass its real and imaginary parts, and join them inside the function."
        else:
            remedy = "Convert it to a float, or leave it out of `argnums`."
        raise errors.ArgumentTypeError(
            f"Differentiated inputs must be real floats, but argument {position} holds {kind} at "
            f"{where}. {remedy}"
        )


def positions(argnums: Any, args: Sequence[Any]) -> list[int]:
    """Returns the differentiated positions, counted from 0, and checks that each holds real floats."""
    numbers = _as_list(argnums)
    where = errors.source_line()
    if not all(-len(args) <= n < len(args) for n in numbers):
        raise errors.ArgumentValueError(
            f"`argnums` is {argnums}, but the call at {where} has {len(args)} positional arguments. "
            "Pass the differentiated argument by position, and count from 0."
        )
    chosen = [n % len(args) for n in numbers]
    if len(set(chosen)) < len(chosen):
        raise errors.ArgumentValueError(
            f"`argnums` {argnums} names an argument twice at {where}. Name each once."
        )
    for position in chosen:
        _check_differentiable(position, args, where)
    if not jax.tree.leaves([args[position] for position in chosen]):
        raise errors.ArgumentValueError(
            f"The differentiated argument holds no array at {where}. Check `argnums`."
        )
    return chosen


def call_on_copies(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `fn` with intercepted copies of the NNX objects that it is, belongs to, or is given."""
    owner = fn.__self__ if inspect.ismethod(fn) and copies.is_module(fn.__self__) else None
    everything = [fn if owner is None else owner, *args, *kwargs.values()]
    # Only what holds an NNX object is rebuilt; all else reaches `fn` as it was passed.
    holders = copies.holders_of_nnx_objects(everything)

    def call(copy: copies.Copy) -> Any:
        for root in filter(copies.is_nnx_object, copies.leaves(copy.tree)):
            interceptor.intercept_in_place(root)
        callee, *given = [copy.tree.get(i, x) for i, x in enumerate(everything)]
        if inspect.ismethod(fn) and owner is not None and fn != getattr(owner, "__call__", None):  # noqa: B004
            # The method is bound to the copy of its module.
            callee = fn.__func__.__get__(callee)
        positional = given[: len(args)]
        keywords = dict(zip(kwargs, given[len(args) :]))
        return callee(*positional, **keywords)

    def in_jax(arrays: Sequence[np.ndarray]) -> copies.Copy:
        """Makes a new copy, in which these NumPy arrays are JAX arrays."""
        chosen = {id(array) for array in arrays}
        return copies.Copy(holders, lambda x: jnp.array(x) if id(x) in chosen else x)

    # State stays in NumPy, for code that reads it while tracing, unless the call writes it. NumPy cannot take
    # a tracer, and a trace keeps no snapshot: a write would also change what was read before it.
    copy = copies.Copy(holders)
    try:
        out = call(copy)
    except jax.errors.TracerArrayConversionError:
        held = [x for x in copy.originals if isinstance(x, np.ndarray)]
        if not held:
            raise
        return call(in_jax(held))
    written = copy.overwritten()
    if written:
        # A TypeError means that only NumPy can do the write, so the first result stands.
        with contextlib.suppress(TypeError):
            return call(in_jax(written))
    return out
