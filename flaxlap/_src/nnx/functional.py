"""The functions that the layers of `flaxlap.nn` compute, in plain JAX."""

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.algebra.support import Shape


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, mask: jax.Array | None
) -> jax.Array:
    """Computes `attention` without checking the arguments. It works in at least 32 bits."""
    dtype = jnp.result_type(query, key, value, float)
    working_dtype = jnp.float64 if dtype == jnp.float64 else jnp.float32
    batch_shapes = [jnp.shape(x)[:-3] for x in (query, key, value, bias, mask) if x is not None]
    batch_shape = jnp.broadcast_shapes(*batch_shapes)

    def with_whole_batch(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(x, working_dtype), batch_shape + jnp.shape(x)[-3:])

    query = with_whole_batch(query)
    key = with_whole_batch(key)
    value = with_whole_batch(value)

    depth = query.shape[-1]
    scores = jnp.einsum("...ihd,...jhd->...hij", query, key) * depth**-0.5
    if bias is not None:
        scores += jax.lax.broadcast_to_rank(jnp.asarray(bias, working_dtype), scores.ndim)
    if mask is not None:
        # The floor is finite, as in Flax, so that a query whose keys are all masked attends evenly.
        scores = jnp.where(jnp.asarray(mask, bool), scores, jnp.finfo(working_dtype).min)
    probabilities = jax.nn.softmax(scores)
    return jnp.einsum("...hij,...jhe->...ihe", probabilities, value).astype(dtype)


def _attention_shapes_fit(
    query: Shape, key: Shape, value: Shape, bias: Shape | None, mask: Shape | None
) -> bool:
    """Tells whether the last three axes of each argument are as `attention` describes them."""
    if min(len(query), len(key), len(value)) < 3:
        return False
    query_count, heads, depth = query[-3:]
    key_count = key[-3]
    if key[-2:] != (heads, depth) or value[-3:-1] != (key_count, heads):
        return False
    scores = (heads, query_count, key_count)
    for shape in (bias, mask):
        if shape is None:
            continue
        for size, full_size in zip(reversed(shape), reversed(scores)):
            if size not in (1, full_size):
                return False
    return True


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Computes softmax(q k^T / sqrt(D) + bias) v for each head, with a closed-form Laplacian.

    Args:
        query: An array of shape `[..., N, H, D]`.
        key: An array of shape `[..., M, H, D]`.
        value: An array of shape `[..., M, H, E]`.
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
    bias_shape = None if bias is None else jnp.shape(bias)
    mask_shape = None if mask is None else jnp.shape(mask)
    shapes = (jnp.shape(query), jnp.shape(key), jnp.shape(value), bias_shape, mask_shape)
    if not _attention_shapes_fit(*shapes):
        found = list(shapes)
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


def _merge_shapes_fit(tensor: Shape, a: Shape, b: Shape) -> bool:
    if len(tensor) != 4:
        return False
    groups, _, a_features, b_features = tensor
    return a[-2:] == (groups, a_features) and b[-2:] == (groups, b_features)


def merge(tensor: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes the bilinear merge of tree networks: out[g, j] = sum_kl tensor[g, j, k, l] a[g, k] b[g, l].

    `a` and `b` may have leading axes. Each result depends on the inputs of its own two subtrees only,
    and its Jacobian stays that narrow.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> flaxlap.nn.merge(jnp.ones((2, 5, 3, 4)), jnp.ones((7, 2, 3)), jnp.ones((7, 2, 4))).shape
        (7, 2, 5)
    """
    shape = jnp.shape(tensor)
    if not _merge_shapes_fit(shape, jnp.shape(a), jnp.shape(b)):
        raise errors.ArgumentValueError(
            f"`merge` got shapes {shape}, {jnp.shape(a)} and {jnp.shape(b)} at {errors.source_line()}. "
            "Give a tensor [G, J, K, L], a [..., G, K] and b [..., G, L]."
        )
    return jnp.einsum("gjkl,...gk,...gl->...gj", tensor, a, b)
