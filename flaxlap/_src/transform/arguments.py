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


def check_options(fn: Any, argnums: Any, kernels: Any) -> None:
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
    numbers = argnums if isinstance(argnums, (tuple, list)) else [argnums]
    if not numbers or not all(isinstance(n, (int, np.integer)) and not isinstance(n, bool) for n in numbers):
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
    if isinstance(leaf, (bool, int, float, complex)):
        return jnp.result_type(leaf)
    return leaf.dtype if isinstance(leaf, (jax.Array, np.ndarray, np.generic)) else None


def _is_real(leaf: Any) -> bool:
    return _dtype(leaf) is not None and jax.dtypes.issubdtype(_dtype(leaf), jnp.floating)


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


def positions(argnums: Any, args: Sequence[Any]) -> list[int]:
    """The differentiated positions, each checked to hold real floats."""
    numbers, where = list(argnums) if isinstance(argnums, (tuple, list)) else [argnums], errors.source_line()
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
        if _holds_module(args[position]):
            floats = [
                i
                for i, x in enumerate(args)
                if not _holds_module(x) and any(map(_is_real, jax.tree.leaves(x)))
            ]
            remedy = f"You probably want `argnums={floats[0]}`." if floats else "Select the model's input."
            raise errors.ArgumentTypeError(
                f"`argnums` selects an NNX module, argument {position}, at {where}. {remedy}"
            )
        for leaf in jax.tree.leaves(args[position]):
            if not _is_real(leaf):
                kind = type(leaf).__name__ if _dtype(leaf) is None else _dtype(leaf)
                remedy = "Convert it to a float, or leave it out of `argnums`."
                if "complex" in str(kind):
                    remedy = "Pass its real and imaginary parts, and join them inside the function."
                raise errors.ArgumentTypeError(
                    f"Differentiated inputs must be real floats, but argument {position} holds {kind} at "
                    f"{where}. {remedy}"
                )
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
    holders = {i: x for i, x in enumerate(everything) if any(map(copies.is_nnx_object, copies.leaves(x)))}

    def call(copy: copies.Copy) -> Any:
        for root in filter(copies.is_nnx_object, copies.leaves(copy.tree)):
            interceptor.intercept_in_place(root)
        callee, *given = [copy.tree.get(i, x) for i, x in enumerate(everything)]
        if inspect.ismethod(fn) and owner is not None and fn != getattr(owner, "__call__", None):  # noqa: B004
            callee = fn.__func__.__get__(callee)
        return callee(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))

    def in_jax(arrays: Sequence[np.ndarray]) -> copies.Copy:
        chosen = {*map(id, arrays)}
        return copies.Copy(holders, lambda x: jnp.array(x) if id(x) in chosen else x)

    # State stays in NumPy, for code that reads it while tracing, unless the call writes it. NumPy cannot take
    # a tracer, and a trace keeps no snapshot: a write would also change what was read before it.
    copy = copies.Copy(holders)
    try:
        out = call(copy)
    except jax.errors.TracerArrayConversionError:
        if not (held := [x for x in copy.originals if isinstance(x, np.ndarray)]):
            raise
        return call(in_jax(held))
    if written := copy.overwritten():
        with contextlib.suppress(TypeError):  # the write is one that only NumPy can do
            return call(in_jax(written))
    return out
