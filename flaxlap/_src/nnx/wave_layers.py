"""Layers that neural wave functions need and Flax lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flaxlap._src import errors
from flaxlap._src.custom import jets
from flaxlap._src.custom.custom_rules import custom_laplacian
from flaxlap._src.nnx.attention import attention_operands
from flaxlap._src.rules import closed_forms

_attend = custom_laplacian(closed_forms.attend)
_attend.defrule(lambda *operands: jets.apply(closed_forms.attention_p, *operands))


def _fits(shape: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    return all(n in (1, m) for n, m in zip(shape[::-1], scores[::-1]))


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """softmax(q k^T / sqrt(D) + bias) v for each head, with a closed-form Laplacian.

    Args:
        query: Of shape `[..., N, H, D]`.
        key: `[..., M, H, D]`.
        value: `[..., M, H, E]`.
        bias: Broadcasts to `[..., H, N, M]`, and may depend on the input.
        mask: Broadcasts likewise. A query ignores the keys at which it is false.

    Returns:
        An array of shape `[..., N, H, E]`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> x = jnp.ones((5, 2, 8))
        >>> flaxlap.nn.attention(x, x, x, bias=jnp.zeros((5, 5))).shape
        (5, 2, 8)
    """
    shapes = [jnp.shape(x) for x in (query, key, value)]
    q, k, v = shapes
    valid = min(map(len, shapes)) >= 3 and q[-2:] == k[-2:] and k[-3:-1] == v[-3:-1]
    if not valid or not all(x is None or _fits(jnp.shape(x), (q[-2], q[-3], k[-3])) for x in (bias, mask)):
        found = shapes + [None if x is None else jnp.shape(x) for x in (bias, mask)]
        raise errors.ArgumentValueError(
            f"`attention` got shapes {found} at {errors.source_line()}. Give a query [..., N, H, D], a key "
            "[..., M, H, D], a value [..., M, H, E], and a bias and mask that broadcast to [..., H, N, M]."
        )
    if any(jnp.iscomplexobj(x) for x in (query, key, value, bias) if x is not None):
        raise errors.ArgumentTypeError(
            f"`attention` got a complex array at {errors.source_line()}. "
            "Treat real and imaginary parts as separate features."
        )
    out = _attend(*attention_operands(query, key, value, bias, mask))
    return out.astype(jnp.result_type(query, key, value, float))


class PairBiasAttention(nnx.Module):
    """Multi-head self-attention over particles, whose scores get a learned bias from features of pairs.

    Args:
        num_heads: H. It divides `features`.
        features: Of each particle, in and out.
        pair_features: Of each pair.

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
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if num_heads < 1 or features % num_heads:
            raise errors.ArgumentValueError(
                f"{num_heads} heads do not divide {features} features, at {errors.source_line()}. "
                "Make `features` a multiple of `num_heads`."
            )
        self.num_heads = num_heads
        options: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        self.query = nnx.Linear(features, features, **options)
        self.value = nnx.Linear(features, features, **options)
        self.out = nnx.Linear(features, features, **options)
        # A bias of these two would shift all scores of a query alike, and so do nothing.
        self.key = nnx.Linear(features, features, use_bias=False, **options)
        self.pair = nnx.Linear(pair_features, num_heads, use_bias=False, **options)

    def __call__(self, x: jax.Array, pairs: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """For x[..., N, features] and pairs[..., N, N, pair_features]; `mask` is as for `attention`."""
        heads = (*x.shape[:-1], self.num_heads, -1)
        query, key, value = (layer(x).reshape(heads) for layer in (self.query, self.key, self.value))
        bias = jnp.moveaxis(self.pair(pairs), -1, -3)
        return self.out(attention(query, key, value, bias, mask).reshape(x.shape))


def merge(tensor: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """The bilinear merge of tree networks: out[g, j] = sum_kl tensor[g, j, k, l] a[g, k] b[g, l].

    `a` and `b` may have leading axes. Each result depends on the inputs of its own two subtrees only,
    and its Jacobian stays that narrow.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> flaxlap.nn.merge(jnp.ones((2, 5, 3, 4)), jnp.ones((7, 2, 3)), jnp.ones((7, 2, 4))).shape
        (7, 2, 5)
    """
    t = jnp.shape(tensor)
    if len(t) != 4 or jnp.shape(a)[-2:] != (t[0], t[2]) or jnp.shape(b)[-2:] != (t[0], t[3]):
        raise errors.ArgumentValueError(
            f"`merge` got shapes {t}, {jnp.shape(a)} and {jnp.shape(b)} at {errors.source_line()}. "
            "Give a tensor [G, J, K, L], a [..., G, K] and b [..., G, L]."
        )
    return jnp.einsum("gjkl,...gk,...gl->...gj", tensor, a, b)


class Merge(nnx.Module):
    """`merge` with a learned tensor, for a and b of shape `[..., groups, rank]`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> sites = jnp.ones((8, 2, 3))
        >>> flaxlap.nn.Merge(2, 3, rngs=nnx.Rngs(0))(sites[0::2], sites[1::2]).shape
        (4, 2, 3)
    """

    def __init__(self, groups: int, rank: int, *, param_dtype: Any = jnp.float32, rngs: nnx.Rngs) -> None:
        # Inputs of unit variance give outputs of unit variance.
        self.tensor = nnx.Param(
            jax.random.normal(rngs.params(), (groups, rank, rank, rank), param_dtype) / rank
        )

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return merge(self.tensor[...], a, b)
