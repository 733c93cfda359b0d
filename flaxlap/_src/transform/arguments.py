"""Checks the transform's arguments, and prepares the user's call."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flaxlap._src import errors, versions
from flaxlap._src.nnx import interceptor

KERNEL_CHOICES = ("auto", "xla", "native")


def check_options(fn: Any, argnums: Any, kernels: Any) -> None:
    where = errors.source_line()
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
    return any(isinstance(x, nnx.Module) for x in jax.tree.leaves(tree, interceptor.is_graph_node))


def _dtype(leaf: Any) -> Any:
    if isinstance(leaf, (bool, int, float, complex)):
        return jnp.result_type(leaf)
    return leaf.dtype if isinstance(leaf, (jax.Array, np.ndarray, np.generic)) else None


def _is_real(leaf: Any) -> bool:
    return _dtype(leaf) is not None and jax.dtypes.issubdtype(_dtype(leaf), jnp.floating)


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
    owner = fn.__self__ if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Module) else None
    callee = fn if isinstance(fn, nnx.Module) else owner
    everything = [callee, *args, *kwargs.values()]
    # Only what holds an NNX object is rebuilt; all else reaches `fn` as it was passed.
    holders = {
        i: x
        for i, x in enumerate(everything)
        if any(map(interceptor.is_graph_node, jax.tree.leaves(x, interceptor.is_graph_node)))
    }
    nodes, rest, attach = interceptor.detach_nodes(holders)
    copies = nnx.clone(versions.with_plain_variables(nodes), graph=True)
    for copy in copies:
        interceptor.intercept_in_place(copy)
    rebuilt = attach(rest, copies)
    callee, *given = [rebuilt.get(i, x) for i, x in enumerate(everything)]
    if inspect.ismethod(fn) and owner is not None:
        fn = callee if fn.__func__ is getattr(type(owner), "__call__", None) else fn.__func__.__get__(callee)  # noqa: B004
    elif callee is not None:
        fn = callee
    return fn(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
