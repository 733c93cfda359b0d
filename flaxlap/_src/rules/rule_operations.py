"""The operations behind `flaxlap.jets`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from flaxlap._src import versions
from flaxlap._src.algebra.jet import JetArray, add, derivatives_of, is_jet, value_of
from flaxlap._src.interpret.registry import Call
from flaxlap._src.rules import staging
from flaxlap._src.rules.chain import compose
from flaxlap._src.rules.staging import Staged


def _broadcast(first: jax.Array, *others: jax.Array) -> jax.Array:
    return jnp.broadcast_to(first, jnp.broadcast_shapes(first.shape, *(x.shape for x in others)))


def promoted(a: Any, b: Any) -> list[jax.Array]:
    """Two arrays with one rank and one dtype."""
    rank, dtype = max(jnp.ndim(a), jnp.ndim(b)), jnp.result_type(a, b)
    arrays = [jnp.asarray(x, dtype) for x in (a, b)]
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) for x in arrays]


elementwise_p = Staged(
    "elementwise", lambda x, value, *slopes: _broadcast(value, x, *slopes), reads_derivatives=True
)
inner_p = Staged("inner", lambda a, b: jnp.zeros_like(_broadcast(a, b)), reads_derivatives=True)
# The third operand is any jet of the rule: it makes the interpreter see the call even if x is constant.
_add_to_laplacian_p = Staged(
    "add_to_laplacian", lambda x, term, _: _broadcast(x, term), reads_derivatives=True
)


def add_to_laplacian(x: jax.Array, term: jax.Array) -> jax.Array:
    return _add_to_laplacian_p(x, term, staging.any_jet(x))


@elementwise_p.closed_form
def given_derivatives(call: Call) -> Any:
    x, (_, value, first, second) = call.args[0], call.values
    if not is_jet(x):
        return NotImplemented
    return compose(x, call.context, _broadcast(value, *call.values), first, second)


@inner_p.closed_form
def inner_product(call: Call) -> Any:
    a, b = call.args
    product = a.inner(b, call.context.metric) if is_jet(a) and is_jet(b) else None
    like = _broadcast(*call.values)
    return jnp.zeros_like(like) if product is None else jnp.broadcast_to(product, like.shape)


@_add_to_laplacian_p.closed_form
def given_laplacian(call: Call) -> Any:
    x, term = call.args[0], call.values[1]
    jacobian, laplacian = derivatives_of(x)
    return JetArray(_broadcast(value_of(x), term), (jacobian, add(laplacian, term)))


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
                return evaluate(*(dict(zip(moving, changed)).get(i, c) for i, c in enumerate(consts)), *xs)

            _, more = jax.jvp(of_consts, [consts[i] for i in moving], [const_tangents[i] for i in moving])
            out = [a + b for a, b in zip(out, more)]
        return call(consts, xs), out

    call.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), call(consts, jax.tree.leaves(args)))
