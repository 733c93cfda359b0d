"""The jet of softmax attention, for a diagonal metric."""

import functools

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.precision import FULL, for_vectors
from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op, Shapes, any_shape

_OPERANDS = (
    *("probabilities", "query", "key", "value", "query_jacobian", "key_jacobian", "value_jacobian"),
    *("query_laplacian", "key_laplacian", "value_laplacian"),
    *("bias_jacobian", "bias_laplacian", "mask", "diagonal"),
)
# The op treats each head on its own. This gives the axis of the heads in each operand that has one.
_HEAD_AXES = {
    **dict.fromkeys(["probabilities", "mask", "bias_laplacian"], 0),
    **dict.fromkeys(["query", "key", "value", "bias_jacobian"], 1),
    **dict.fromkeys(["query_laplacian", "key_laplacian", "value_laplacian"], 1),
    **dict.fromkeys(["query_jacobian", "key_jacobian", "value_jacobian"], 2),
}

_MAX_CUDA_KEYS = 256  # This equals kThreads in many_keys.cuh.
_MAX_CUDA_WIDTH = 2**24  # This equals kMaxWidth in cuda.cu.
_MAX_TRIED_KEYS = 64  # With more keys, many_keys.cuh runs, which has never run on a GPU.


def reference(
    probabilities: jax.Array,  # [H, N, M], P = softmax(S), S = q k^T / sqrt(D) + bias
    query: jax.Array,  # [N, H, D]
    key: jax.Array,  # [M, H, D]
    value: jax.Array,  # [M, H, E]
    query_jacobian: jax.Array,  # [K, N, H, D]
    key_jacobian: jax.Array,  # [K, M, H, D]
    value_jacobian: jax.Array,  # [K, M, H, E]
    query_laplacian: jax.Array,
    key_laplacian: jax.Array,
    value_laplacian: jax.Array,
    bias_jacobian: jax.Array | None = None,  # [K, H or 1, N, M]
    bias_laplacian: jax.Array | None = None,  # [H or 1, N, M]
    mask: jax.Array | None = None,  # [H or 1, N, M], bool: a score is constant where it is false
    diagonal: jax.Array | None = None,  # [K]
    precision: jax.lax.PrecisionLike = FULL,
) -> tuple[jax.Array, jax.Array]:
    """Returns the Jacobian [K, N, H, E] and the Laplacian [N, H, E] of P v.

    With C = centred(J_S), where centred(X) = X - sum_j P X: J_P = P C and L_P = P centred(L_S + <C, C>).
    """
    scale = query.shape[-1] ** -0.5
    if 1 in (len(query), len(key), query.shape[-1], value.shape[-1]):
        precision = for_vectors(precision)
    scores = functools.partial(jnp.einsum, "...ihd,...jhd->...hij", precision=precision)
    mix = functools.partial(jnp.einsum, "...hij,...jhe->...ihe", precision=precision)

    def weighted_sum(x: jax.Array) -> jax.Array:
        return jnp.sum(x if diagonal is None else x * diagonal[:, None, None, None], 0)

    def centred(x: jax.Array) -> jax.Array:
        return x - jnp.sum(jnp.broadcast_to(probabilities, x.shape) * x, -1, keepdims=True)

    score_jacobian = scale * (scores(query_jacobian, key) + scores(query, key_jacobian))
    crossed = 2 * weighted_sum(scores(query_jacobian, key_jacobian))
    score_laplacian = scale * (scores(query_laplacian, key) + scores(query, key_laplacian) + crossed)
    if bias_jacobian is not None:
        score_jacobian += bias_jacobian
    if bias_laplacian is not None:
        score_laplacian += bias_laplacian
    if mask is not None:
        score_jacobian = jnp.where(mask[None], score_jacobian, 0)
        score_laplacian = jnp.where(mask, score_laplacian, 0)

    shift = centred(score_jacobian)
    probability_jacobian = probabilities[None] * shift
    probability_laplacian = probabilities * centred(score_laplacian + weighted_sum(shift * shift))
    laplacian = mix(probability_laplacian, value) + mix(probabilities, value_laplacian)
    laplacian += 2 * weighted_sum(mix(probability_jacobian, value_jacobian))
    return mix(probability_jacobian, value) + mix(probabilities, value_jacobian), laplacian


def _fits_cuda(shapes: Shapes) -> bool:
    for keys, heads, depth in (shapes["key"], shapes["value"]):
        if keys > _MAX_CUDA_KEYS or heads * depth > _MAX_CUDA_WIDTH:
            return False
    return True


def _shapes_to_check(keys: int, depth: int) -> Shapes:
    slots = 3
    heads = 2
    queries = 9
    scores = (heads, queries, keys)
    values = dict(query=(queries, heads, depth), key=(keys, heads, depth), value=(keys, heads, depth))
    shapes: dict[str, Shape] = dict(values, probabilities=scores, mask=scores, diagonal=(slots,))
    for name, shape in [*values.items(), ("bias", scores)]:
        shapes[f"{name}_jacobian"] = (slots, *shape)
        shapes[f"{name}_laplacian"] = shape
    return shapes


attention = Op(
    "attention",
    _OPERANDS,
    reference,
    accepts={"cpu": any_shape, "cuda": _fits_cuda},
    has_run=lambda shapes: shapes["key"][0] <= _MAX_TRIED_KEYS,
    derivative=by_parts(_HEAD_AXES, (2, 1)),
    checks=[
        _shapes_to_check(keys, depth) for keys, depth in [(14, 12), (19, 5), (42, 12), (64, 12), (70, 12)]
    ],
    admissible=lambda name, x: x > -1 if name == "mask" else x,
)
