"""x ** y, with finite derivatives near x = 0 wherever y is whole. JAX's own give 0 times infinity."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def _monomial(factor: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns factor * x^y, which is zero wherever the factor is, even if the power overflows."""
    y = jnp.where(factor == 0, 0, y)
    if not jnp.iscomplexobj(x):
        return factor * lax.pow(x, y)
    is_plain = (x != 0) | (y.real < 0) | (y.imag != 0)
    at_zero = (y == 0).astype(x.dtype)
    return factor * jnp.where(is_plain, lax.pow(jnp.where(is_plain, x, 1), y), at_zero)


def _tangent(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    factor, x, y = primals
    of_factor, of_x, of_y = tangents
    value = _monomial(factor, x, y)
    parts = []
    if not isinstance(of_factor, SymbolicZero):
        exponent = jnp.where((x == 0) & (factor == 0), 0, y)
        parts.append(of_factor * _monomial(jnp.ones_like(x), x, exponent))
    if not isinstance(of_x, SymbolicZero):
        parts.append(of_x * _monomial(factor * y, x, y - 1))
    if not isinstance(of_y, SymbolicZero):
        parts.append(of_y * jnp.log(jnp.where(x == 0, 1, x)) * value)
    return value, sum(parts[1:], parts[0])


_monomial.defjvp(_tangent, symbolic_zeros=True)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = jnp.broadcast_arrays(x, jnp.asarray(y).astype(x.dtype))
    return _monomial(jnp.ones_like(y), x, y)
