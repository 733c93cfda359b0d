"""x ** y, with derivatives that are finite at x = 0 wherever y is whole. JAX's own give 0 times infinity."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def _power(x: jax.Array, y: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(x):
        return lax.pow(x, y)
    plain = (x != 0) | (y.real < 0) | (y.imag != 0)
    return jnp.where(plain, lax.pow(jnp.where(plain, x, 1), y), (y == 0).astype(x.dtype))


def _tangent(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x, y), value, parts = primals, _power(*primals), []
    if not isinstance(tangents[0], SymbolicZero):
        parts.append(tangents[0] * y * _power(x, jnp.where((x == 0) & (y == 0), 0, y - 1)))
    if not isinstance(tangents[1], SymbolicZero):
        parts.append(tangents[1] * jnp.log(jnp.where(x == 0, 1, x)) * value)
    return value, sum(parts[1:], parts[0])


_power.defjvp(_tangent, symbolic_zeros=True)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    return _power(*jnp.broadcast_arrays(x, jnp.asarray(y).astype(x.dtype)))
