"""The jets of layer and RMS normalisation over the last axis."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.runtime.weights import lowered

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
    """With u = s (J - mean J) and a = mean(y u): J' = u - y a, and L' is the same map of L plus

    y (3 <a, a> - mean <u, u>) - 2 <a, u>.
    """

    def project(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        u = inverse[None] * (x - _mean(x) if centred else x)
        a = _mean(unit[None] * u)
        return u - unit[None] * a, u, a

    out, u, a = project(jacobian)
    weighted = lowered(a, diagonal, gram)
    spread = 3 * jnp.sum(a * weighted, 0) - _mean(jnp.sum(u * lowered(u, diagonal, gram), 0))
    total = unit * spread - 2 * jnp.sum(weighted * u, 0)
    if laplacian is not None:
        total += project(laplacian[None])[0][0]
    return (out, total) if scale is None else (out * scale[None], total * scale)


def _fits_cuda(shapes: Mapping[str, Shape]) -> bool:
    known = {"jacobian", "unit", "inverse", "laplacian", "scale", "diagonal"}
    return shapes.keys() <= known and shapes["unit"][1] <= 1024  # a block holds a row in its registers


def _shapes(features: int) -> dict[str, Shape]:
    rows = dict.fromkeys(["unit", "laplacian", "scale"], (3, features))
    return rows | dict(jacobian=(5, 3, features), inverse=(3, 1), diagonal=(3, 5))


def _op(name: str, centred: bool) -> Op:
    return Op(
        name,
        ("jacobian", "unit", "inverse", "laplacian", "scale", "diagonal", "gram"),
        functools.partial(_reference, centred),
        accepts={"cpu": lambda shapes: "gram" not in shapes, "cuda": _fits_cuda},
        derivative=by_parts(dict(jacobian=1, unit=0, inverse=0, laplacian=0, scale=0, diagonal=0), (1, 0)),
        checks=[_shapes(300), _shapes(45)],
    )


layer_norm = _op("layer_norm", centred=True)
rms_norm = _op("rms_norm", centred=False)
