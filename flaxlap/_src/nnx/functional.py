"""What the layers of `flaxlap.nn` compute, in plain JAX."""

import jax
import jax.numpy as jnp

from flaxlap._src import errors


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, mask: jax.Array | None
) -> jax.Array:
    """`attention` without its checks. It works in at least 32 bits."""
    dtype = jnp.result_type(query, key, value, float)
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    given = [x for x in (query, key, value, bias, mask) if x is not None]
    batch = jnp.broadcast_shapes(*(jnp.shape(x)[:-3] for x in given))
    query, key, value = (jnp.broadcast_to(jnp.asarray(x, wide), batch + jnp.shape(x)[-3:]) for x in given[:3])
    scores = jnp.einsum("...ihd,...jhd->...hij", query, key) * query.shape[-1] ** -0.5
    if bias is not None:
        scores += jax.lax.broadcast_to_rank(jnp.asarray(bias, wide), scores.ndim)
    if mask is not None:
        # A finite floor, as in Flax, so that a row with nothing left attends evenly.
        scores = jnp.where(jnp.asarray(mask, bool), scores, jnp.finfo(wide).min)
    return jnp.einsum("...hij,...jhe->...ihe", jax.nn.softmax(scores), value).astype(dtype)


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
    return attend(query, key, value, bias, mask)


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
