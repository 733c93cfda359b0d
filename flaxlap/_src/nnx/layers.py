"""Layers that neural wave functions need and Flax lacks."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from flaxlap._src import errors
from flaxlap._src.nnx.functional import attention, merge


class PairBiasAttention(nnx.Module):
    """Multi-head self-attention over particles, whose scores get a learned bias from features of pairs.

    Args:
        num_heads: The number of heads. It must divide `features`.
        features: The number of features of each particle, in the input and in the result.
        pair_features: The number of features of each pair.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = flaxlap.nn.PairBiasAttention(2, 8, 3, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((5, 8)), jnp.ones((5, 5, 3))).shape
        (5, 8)
    """

    def __init__(
        self,
        num_heads: int,
        features: int,
        pair_features: int,
        *,
        param_dtype: jax.typing.DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if num_heads < 1 or features % num_heads:
            raise errors.ArgumentValueError(
                f"{num_heads} heads do not divide {features} features, at {errors.source_line()}. "
                "Make `features` a multiple of `num_heads`."
            )
        self.num_heads = num_heads
        linear = functools.partial(nnx.Linear, param_dtype=param_dtype, rngs=rngs)
        self.query = linear(features, features)
        self.value = linear(features, features)
        self.out = linear(features, features)
        # A bias in either of these two would shift all scores of a query alike, and so do nothing.
        self.key = linear(features, features, use_bias=False)
        self.pair = linear(pair_features, num_heads, use_bias=False)

    def __call__(self, x: jax.Array, pairs: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Lets each particle attend to all of them.

        Args:
            x: An array of shape `[..., N, features]`.
            pairs: An array of shape `[..., N, N, pair_features]`.
            mask: The same as for `attention`.
        """
        shape_by_head = (*x.shape[:-1], self.num_heads, -1)
        query = self.query(x).reshape(shape_by_head)
        key = self.key(x).reshape(shape_by_head)
        value = self.value(x).reshape(shape_by_head)
        bias = jnp.moveaxis(self.pair(pairs), -1, -3)
        attended = attention(query, key, value, bias, mask)
        return self.out(attended.reshape(x.shape))


class Merge(nnx.Module):
    """Applies `merge` with a learned tensor to a and b of shape `[..., groups, rank]`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> sites = jnp.ones((8, 2, 3))
        >>> flaxlap.nn.Merge(2, 3, rngs=nnx.Rngs(0))(sites[0::2], sites[1::2]).shape
        (4, 2, 3)
    """

    def __init__(
        self, groups: int, rank: int, *, param_dtype: jax.typing.DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        entries = jax.random.normal(rngs.params(), (groups, rank, rank, rank), param_dtype)
        # At this scale, inputs of unit variance give outputs of unit variance.
        self.tensor = nnx.Param(entries / rank)

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return merge(self.tensor[...], a, b)


# Pickles name the public path. Doctest then has to be told that the examples are here.
PairBiasAttention.__module__ = "flaxlap.nn"
Merge.__module__ = "flaxlap.nn"
__test__ = {"PairBiasAttention": PairBiasAttention, "Merge": Merge}
