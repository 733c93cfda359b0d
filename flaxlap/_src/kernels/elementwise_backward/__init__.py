"""The elementwise op's backward pass on a GPU, for a diagonal W, in one pass over J and its cotangent."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.runtime.weights import lowered

_RESULTS = ("jacobian", "first", "second", "laplacian")


def reference(
    jacobian: jax.Array,
    first: jax.Array,
    of_jacobian: jax.Array,  # the cotangents of the elementwise op's results
    of_laplacian: jax.Array,
    second: jax.Array | None = None,
    laplacian: jax.Array | None = None,
    keep: jax.Array | None = None,
    diagonal: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """Returns the cotangents of J, g', g'' and L. The other operands are those of the elementwise op."""
    kept = lambda x: x if keep is None else jnp.where(jnp.broadcast_to(keep, x.shape), x, 0)
    jacobian = kept(jacobian)
    weighted = lowered(jacobian, diagonal, None)
    pulled, along = first[None] * of_jacobian, jnp.sum(jacobian * of_jacobian, 0)
    if second is not None:
        pulled += 2 * (second * of_laplacian)[None] * weighted
    if laplacian is not None:
        along += of_laplacian * kept(laplacian)
    square = of_laplacian * jnp.sum(jacobian * weighted, 0)
    return kept(pulled), kept(along), kept(square), kept(first * of_laplacian)


def _shapes(features: int) -> dict[str, Shape]:
    rows = dict.fromkeys(["first", "of_laplacian", "second", "laplacian", "keep"], (5, features))
    return rows | dict.fromkeys(["jacobian", "of_jacobian"], (7, 5, features)) | dict(diagonal=(5, 7))


elementwise_backward = Op(
    "elementwise_backward",
    ("jacobian", "first", "of_jacobian", "of_laplacian", "second", "laplacian", "keep", "diagonal"),
    reference,
    accepts={"cuda": lambda shapes: True},
    has_run=lambda shapes: False,
    checks=[_shapes(36), _shapes(7)],
    admissible=lambda name, x: x > -1 if name == "keep" else x,
)


def serves(operands: Sequence[str], moving: Sequence[str]) -> bool:
    return {*operands} <= {*elementwise_backward.operands} and {*moving} <= {*_RESULTS}


def pull(kernels: str, cotangents: Sequence[jax.Array], **operands: jax.Array) -> Mapping[str, jax.Array]:
    of_jacobian, of_laplacian = cotangents
    pulled = elementwise_backward(kernels, of_jacobian=of_jacobian, of_laplacian=of_laplacian, **operands)
    return dict(zip(_RESULTS, pulled))
