"""A linear function, given itself as its derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from flaxlap._src import versions


def linear_call(fn: Callable[..., Any], *args: Any) -> Any:
    """fn(*args), with `fn` itself as its derivative."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, consts = versions.hoist_constants(jaxpr)
    evaluate = versions.as_function(jaxpr)

    @jax.custom_jvp
    def call(consts: list[Any], xs: list[Any]) -> list[jax.Array]:
        return evaluate(*consts, *xs)

    def is_zero(tangent: Any) -> bool:
        return isinstance(tangent, SymbolicZero)

    def derivative(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        (consts, xs), (const_tangents, ts) = primals, tangents
        out = evaluate(*consts, *(jnp.zeros_like(x) if is_zero(t) else t for x, t in zip(xs, ts)))
        if moving := [i for i, tangent in enumerate(const_tangents) if not is_zero(tangent)]:

            def of_consts(*changed: Any) -> list[jax.Array]:
                return evaluate(*versions.replaced(consts, moving, changed), *xs)

            _, more = jax.jvp(of_consts, [consts[i] for i in moving], [const_tangents[i] for i in moving])
            out = [a + b for a, b in zip(out, more)]
        return call(consts, xs), out

    call.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), call(consts, jax.tree.leaves(args)))
