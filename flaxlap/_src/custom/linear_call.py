"""Calls a linear function in such a way that JAX uses the function as its own derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from flaxlap._src import trees, versions


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero)


def linear_call(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)`, with `fn` itself as its derivative by `args`.

    `fn` need not be linear in the arrays that it closes over, so JAX differentiates it by those as usual.
    """
    closed_jaxpr, out_shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, closed_over = versions.hoist_constants(closed_jaxpr)
    evaluate = versions.as_function(jaxpr)

    @jax.custom_jvp
    def call(consts: list[Any], xs: list[Any]) -> list[jax.Array]:
        return evaluate(*consts, *xs)

    def derivative(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        consts, xs = primals
        const_tangents, x_tangents = tangents
        x_tangents = [jnp.zeros_like(x) if _is_zero(t) else t for x, t in zip(xs, x_tangents)]
        out_tangents = evaluate(*consts, *x_tangents)

        moving = [i for i, tangent in enumerate(const_tangents) if not _is_zero(tangent)]
        if moving:

            def evaluate_at(*moved: Any) -> list[jax.Array]:
                return evaluate(*trees.replaced(consts, moving, moved), *xs)

            moving_consts = [consts[i] for i in moving]
            moving_tangents = [const_tangents[i] for i in moving]
            _, from_consts = jax.jvp(evaluate_at, moving_consts, moving_tangents)
            out_tangents = [a + b for a, b in zip(out_tangents, from_consts)]
        return call(consts, xs), out_tangents

    call.defjvp(derivative, symbolic_zeros=True)
    results = call(closed_over, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(out_shapes), results)
