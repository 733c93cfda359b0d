"""The functions of `flaxlap.jets`."""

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
from flaxlap._src.passes.staging import unwrap as _unwrap


def is_jet(x: Any) -> bool:
    """Whether `x` is a jet, and so depends on the input."""
    return isinstance(x, RuleJet)


def _holds_jet(tree: Any) -> bool:
    return any(map(is_jet, jax.tree.leaves(tree)))


def _lifted(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def unwrap(tree: Any) -> Any:
        return Copy(tree, _unwrap).tree if _holds_jet(tree) else tree

    out = fn(*map(unwrap, args), **{name: unwrap(x) for name, x in kwargs.items()})
    if not _holds_jet((args, kwargs)):
        return out
    return Copy(out, lambda y: RuleJet(y) if isinstance(y, jax.Array) else y).tree


def apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Carries jets through any JAX function, by the primitive rules.

    Args:
        fn: Takes arrays where `args` and `kwargs` hold jets.

    Returns:
        The result of `fn`, with jets for its arrays.
    """
    return _lifted(fn, *args, **kwargs)


def _constant_like(x: Any, part: Any, name: str) -> jax.Array:
    """`part`, checked to be a plain array that broadcasts to `x`, with the rank of `x`."""
    if is_jet(part):
        raise errors.ArgumentTypeError(
            f"`{name}` is a jet at {errors.source_line()}, but must be a plain array. Compute it from "
            "`jet.value`."
        )
    part = jnp.asarray(part)
    if part.ndim > x.ndim or any(n not in (1, m) for n, m in zip(part.shape[::-1], x.shape[::-1])):
        raise errors.ArgumentValueError(
            f"`{name}` has shape {part.shape} at {errors.source_line()}, which does not broadcast to the "
            f"jet's shape {x.shape}. Give one entry for each element of the jet."
        )
    return part.reshape((1,) * (x.ndim - part.ndim) + part.shape)


def elementwise(x: Any, value: Any, first: Any, second: Any) -> Any:
    """The jet of g(x), for an elementwise g: J' = g' J and L' = g' L + g'' <J, W J>.

    For a complex `x`, g must be holomorphic.

    Args:
        x: A jet.
        value: g at `x.value`.
        first: g' there.
        second: g'' there.
    """
    x = x if is_jet(x) else jnp.asarray(x)
    value = jnp.broadcast_to(_constant_like(x, value, "value"), x.shape)
    parts = [_constant_like(x, part, name) for part, name in ((first, "first"), (second, "second"))]
    if not jnp.iscomplexobj(value) and any(map(jnp.iscomplexobj, [*parts, _unwrap(x)])):
        raise errors.ArgumentTypeError(
            f"A real function of a complex jet, or with complex derivatives, at {errors.source_line()} is "
            "not holomorphic. Use `flaxlap.jets.apply`, on the real and imaginary parts if need be."
        )
    parts = [part.astype(value.dtype) for part in parts]
    return _lifted(lambda y: staging.elementwise_p(y.astype(value.dtype), value, *parts), x)


def linear(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Carries jets through a function that is linear in all of `args` together: J' = fn(J), L' = fn(L).

    `fn` needs no derivative of its own, but must work under `jax.vmap`.
    """
    return _lifted(functools.partial(linear_call, fn), *args)


def inner(a: Any, b: Any) -> jax.Array:
    """<J_a, W J_b> for each element of `a` and `b` broadcast together, without conjugation."""
    if is_from_outer_trace(a) or is_from_outer_trace(b):
        raise errors.ArgumentValueError(
            f"`inner` was called inside a traced function at {errors.source_line()}, where the jets' "
            "derivatives may be hidden. Call it in the rule's own body, and close over the result."
        )
    dtype, rank = jnp.result_type(_unwrap(a), _unwrap(b)), max(jnp.ndim(_unwrap(x)) for x in (a, b))
    return staging.inner_p(*(jnp.array(_unwrap(x), dtype, ndmin=rank) for x in (a, b)))


def add_to_laplacian(x: Any, term: Any) -> Any:
    """`x` with `term` added to its Laplacian. With `linear` and `inner` this builds any closed form."""
    x = x if is_jet(x) else jnp.asarray(x)
    term = _constant_like(x, term, "term").astype(x.dtype)
    return RuleJet(staging.add_to_laplacian_p(_unwrap(x), term, staging.any_jet(_unwrap(x))))
