"""The functions of `flaxlap.jets`, with which a user's rule builds its result from jets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.custom.copies import Copy
from flaxlap._src.custom.linear_call import linear_call
from flaxlap._src.passes import staging
from flaxlap._src.passes.staging import RuleJet, is_from_outer_trace


def is_jet(x: Any) -> bool:
    """Tells whether `x` is a jet, and so depends on the input."""
    return isinstance(x, RuleJet)


def _holds_jet(tree: Any) -> bool:
    return any(is_jet(leaf) for leaf in jax.tree.leaves(tree))


def _unwrap_jets(tree: Any) -> Any:
    """Replaces each jet by the array that stands for it. A tree without jets is not copied."""
    if not _holds_jet(tree):
        return tree
    return Copy(tree, staging.unwrap).tree


def _wrap_if_array(leaf: Any) -> Any:
    return RuleJet(leaf) if isinstance(leaf, jax.Array) else leaf


def _call_with_jets(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of arrays on arguments that may hold jets. If any does, the results are jets."""
    plain_args = [_unwrap_jets(arg) for arg in args]
    plain_kwargs = {name: _unwrap_jets(arg) for name, arg in kwargs.items()}
    result = fn(*plain_args, **plain_kwargs)
    if not _holds_jet((args, kwargs)):
        return result
    return Copy(result, _wrap_if_array).tree


def apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Carries jets through any JAX function, by the primitive rules.

    Args:
        fn: Takes arrays where `args` and `kwargs` hold jets.

    Returns:
        The result of `fn`, with jets for its arrays.
    """
    return _call_with_jets(fn, *args, **kwargs)


def _jet_or_array(x: Any) -> Any:
    return x if is_jet(x) else jnp.asarray(x)


def _constant_like(x: Any, part: Any, name: str) -> jax.Array:
    """Checks that `part` is a plain array that broadcasts to `x`, and returns it with the rank of `x`."""
    if is_jet(part):
        raise errors.ArgumentTypeError(
            f"`{name}` is a jet at {errors.source_line()}, but must be a plain array. Compute it from "
            "`jet.value`."
        )
    part = jnp.asarray(part)
    trailing_sizes = zip(reversed(part.shape), reversed(x.shape))
    sizes_fit = all(size in (1, full_size) for size, full_size in trailing_sizes)
    if part.ndim > x.ndim or not sizes_fit:
        raise errors.ArgumentValueError(
            f"`{name}` has shape {part.shape} at {errors.source_line()}, which does not broadcast to the "
            f"jet's shape {x.shape}. Give one entry for each element of the jet."
        )
    leading_ones = (1,) * (x.ndim - part.ndim)
    return part.reshape(leading_ones + part.shape)


def elementwise(x: Any, value: Any, first: Any, second: Any) -> Any:
    """Returns the jet of g(x), for an elementwise g: J' = g' J and L' = g' L + g'' <J, W J>.

    For a complex `x`, g must be holomorphic.

    Args:
        x: A jet.
        value: g at `x.value`.
        first: g' there.
        second: g'' there.
    """
    x = _jet_or_array(x)
    value = jnp.broadcast_to(_constant_like(x, value, "value"), x.shape)
    first = _constant_like(x, first, "first")
    second = _constant_like(x, second, "second")
    needs_complex_value = any(jnp.iscomplexobj(array) for array in (first, second, staging.unwrap(x)))
    if needs_complex_value and not jnp.iscomplexobj(value):
        raise errors.ArgumentTypeError(
            f"A real function of a complex jet, or with complex derivatives, at {errors.source_line()} is "
            "not holomorphic. Use `flaxlap.jets.apply`, on the real and imaginary parts if need be."
        )
    first = first.astype(value.dtype)
    second = second.astype(value.dtype)

    def stage(array: jax.Array) -> jax.Array:
        return staging.elementwise_p(array.astype(value.dtype), value, first, second)

    return _call_with_jets(stage, x)


def linear(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Carries jets through a function that is linear in all of `args` together: J' = fn(J), L' = fn(L).

    `fn` needs no derivative of its own, but must work under `jax.vmap`.
    """
    return _call_with_jets(functools.partial(linear_call, fn), *args)


def inner(a: Any, b: Any) -> jax.Array:
    """Returns <J_a, W J_b> for each element of `a` and `b` broadcast together, without conjugation."""
    if is_from_outer_trace(a) or is_from_outer_trace(b):
        raise errors.ArgumentValueError(
            f"`inner` was called inside a traced function at {errors.source_line()}, where the jets' "
            "derivatives may be hidden. Call it in the rule's own body, and close over the result."
        )
    left = staging.unwrap(a)
    right = staging.unwrap(b)
    dtype = jnp.result_type(left, right)
    rank = max(jnp.ndim(left), jnp.ndim(right))
    left = jnp.array(left, dtype, ndmin=rank)
    right = jnp.array(right, dtype, ndmin=rank)
    return staging.inner_p(left, right)


def add_to_laplacian(x: Any, term: Any) -> Any:
    """Returns `x` with `term` added to its Laplacian.

    Together with `linear` and `inner`, this builds any closed form.
    """
    x = _jet_or_array(x)
    term = _constant_like(x, term, "term").astype(x.dtype)
    array = staging.unwrap(x)
    return RuleJet(staging.add_to_laplacian_p(array, term, staging.any_jet(array)))
