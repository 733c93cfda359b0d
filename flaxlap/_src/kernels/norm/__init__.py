"""The jets of layer and RMS normalisation over the last axis."""

import functools

import jax
import jax.numpy as jnp

from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op, Shapes
from flaxlap._src.kernels.runtime.weights import lowered

_MAX_CUDA_FEATURES = 1024  # A block holds a whole row in its registers.

_mean = functools.partial(jnp.mean, axis=-1, keepdims=True)


def _reference(
    centred: bool,
    jacobian: jax.Array,  # [K, R, F]
    unit: jax.Array,  # [R, F], y: the normalised value
    inverse: jax.Array,  # [R, 1], s = 1 / sqrt(variance + epsilon)
    laplacian: jax.Array | None = None,  # [R, F]
    scale: jax.Array | None = None,  # [R or 1, F], multiplies the results
    diagonal: jax.Array | None = None,  # [R or 1, K]
    gram: jax.Array | None = None,  # [R or 1, K, K], symmetric
) -> tuple[jax.Array, jax.Array]:
    """Returns the Jacobian and the Laplacian of the normalised value.

    With u = s (J - mean J) and a = mean(y u), the Jacobian is u - y a. The Laplacian is the same map of L,
    plus y (3 <a, a> - mean <u, u>) - 2 <a, u>. RMS normalisation is not `centred`, and subtracts no mean.
    """

    def project(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns u - y a, u and a."""
        change = inverse[None] * (x - _mean(x) if centred else x)
        along = _mean(unit[None] * change)
        return change - unit[None] * along, change, along

    out_jacobian, change, along = project(jacobian)
    weighted_along = lowered(along, diagonal, gram)
    square_of_change = jnp.sum(change * lowered(change, diagonal, gram), 0)
    spread = 3 * jnp.sum(along * weighted_along, 0) - _mean(square_of_change)
    out_laplacian = unit * spread - 2 * jnp.sum(weighted_along * change, 0)
    if laplacian is not None:
        projected, _, _ = project(laplacian[None])
        out_laplacian += projected[0]
    if scale is None:
        return out_jacobian, out_laplacian
    return out_jacobian * scale[None], out_laplacian * scale


def _fits_cuda(shapes: Shapes) -> bool:
    _, features = shapes["unit"]
    return "gram" not in shapes and features <= _MAX_CUDA_FEATURES


def _shapes_to_check(features: int) -> Shapes:
    slots = 5
    rows = 3
    shapes = dict.fromkeys(["unit", "laplacian", "scale"], (rows, features))
    return dict(shapes, jacobian=(slots, rows, features), inverse=(rows, 1), diagonal=(rows, slots))


def _op(name: str, centred: bool) -> Op:
    return Op(
        name,
        ("jacobian", "unit", "inverse", "laplacian", "scale", "diagonal", "gram"),
        functools.partial(_reference, centred),
        accepts={"cpu": lambda shapes: "gram" not in shapes, "cuda": _fits_cuda},
        derivative=by_parts(dict(jacobian=1, unit=0, inverse=0, laplacian=0, scale=0, diagonal=0), (1, 0)),
        checks=[_shapes_to_check(300), _shapes_to_check(45)],
    )


layer_norm = _op("layer_norm", centred=True)
rms_norm = _op("rms_norm", centred=False)
