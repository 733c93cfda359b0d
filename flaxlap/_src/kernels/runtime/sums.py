"""A sum over slots that XLA's GPU compiler takes in the pass that writes a Jacobian."""

import jax
import jax.numpy as jnp
from jax import lax

# From this many summands on, XLA would rather move the summed axis to the end than sum across memory.
_LONG_SUM = 32


@jax.custom_jvp
def _even_and_odd_sums(summands: jax.Array) -> tuple[jax.Array, ...]:
    """Sums the even and the odd slots side by side, in one reduction."""
    zero = jnp.zeros((), summands.dtype)
    return lax.reduce(_even_and_odd(summands), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])


def _even_and_odd(summands: jax.Array) -> tuple[jax.Array, jax.Array]:
    slots = lax.broadcasted_iota(jnp.int32, (len(summands),) + (1,) * (summands.ndim - 1), 0)
    is_even = slots % 2 == 0
    return jnp.where(is_even, summands, 0), jnp.where(is_even, 0, summands)


@_even_and_odd_sums.defjvp
def _even_and_odd_sums_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """JAX's own rule for a general reduction would unroll it into a tree of slices."""
    return _even_and_odd_sums(*primals), tuple(jnp.sum(half, 0) for half in _even_and_odd(*tangents))


def summed_beside(jacobian: jax.Array, summands: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `jacobian` and the sum of `summands` over the slots. XLA computes both in one pass.

    Without the barrier, XLA would fuse each of the two with what reads it, and so read their operands twice.
    """
    if jax.default_backend() != "gpu":
        return jacobian, jnp.sum(summands, 0)
    # `jnp.sum` adds numbers of half precision in float32, and the reduction below would not.
    if len(summands) < _LONG_SUM or jnp.finfo(summands.dtype).bits < 32:
        return lax.optimization_barrier((jacobian, jnp.sum(summands, 0)))
    # A plain long sum makes XLA store its operand with the slots last. That layout spreads through all
    # elementwise steps, and costs two transposes at each product. A reduction with two results does not.
    jacobian, (even, odd) = lax.optimization_barrier((jacobian, _even_and_odd_sums(summands)))
    return jacobian, even + odd
