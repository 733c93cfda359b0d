"""The primitives that mark one use of a layer. To all else they are the identity.

A use is `claim` on the layer's operands, then the layer's own code, then `tag` on its result. The claim
tells a parameter's use by its layer from any other use, which a Kronecker block would miss.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flaxlap._src.interpret import registry
from flaxlap._src.kernels.runtime.op import jvp_through


@dataclasses.dataclass(frozen=True)
class Product:
    """How a layer contracts its kernel. Axes count from the end; the kernel's others stack blocks."""

    kind: str
    in_axes: tuple[int, ...]
    out_axes: tuple[int, ...]
    groups: int = 1  # equal parts of the outputs, each with inputs of its own


class Moments(NamedTuple):
    """Sums over the rows of a block's uses, for inputs a and output gradients g."""

    inputs: Any  # of a a^T; its diagonal, where a is one-hot
    outputs: Any  # of g g^T
    rows: Any  # of 1


claim_p = Primitive("flaxlap_kfac_claim")
claim_p.multiple_results = True
claim_p.def_impl(lambda *xs: list(xs))
claim_p.def_abstract_eval(lambda *xs: list(xs))
mlir.register_lowering(claim_p, lambda _, *xs: list(xs))
batching.primitive_batchers[claim_p] = lambda xs, dims: (claim_p.bind(*xs), dims)
# A derivative of the layer uses the kernel in ways that no tag sees, so the claim lapses.
ad.primitive_jvps[claim_p] = lambda xs, tangents: (list(xs), list(tangents))
registry.set_rule(claim_p, lambda call: list(call.args))

tag_p = Primitive("flaxlap_kfac_tag")
tag_p.def_impl(lambda y, *_, **__: y)
tag_p.def_abstract_eval(lambda y, *_, **__: y)
mlir.register_lowering(tag_p, lambda _, y, *xs, **__: [y])


def tag(y: jax.Array, x: jax.Array, params: Sequence[jax.Array], depth: int, product: Product) -> jax.Array:
    """Says that y[*rows, *stack, out] comes from x[*rows, *stack, in]. The stack has `depth` axes."""
    return tag_p.bind(y, x, *params, depth=depth, product=product)


def tap(y: jax.Array, x: jax.Array, probes: Moments, depth: int) -> jax.Array:
    """As `tag`, but reverse mode gives `probes` the moments of this use for a cotangent.

    JAX adds cotangents over calls and loop steps, and stacks them over a scanned axis, as K-FAC needs.
    """
    return tag_p.bind(y, x, *probes, depth=depth, product=None)


def _batch(args: Sequence[Any], dims: Sequence[Any], *, depth: int, product: Any) -> tuple[Any, int]:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    fronted = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args[:2], dims)]
    if all(dim is None for dim in dims[2:]):  # more rows
        return tag_p.bind(*fronted, *args[2:], depth=depth, product=product), 0
    place = fronted[0].ndim - depth - 2  # more blocks
    held = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args[2:], dims[2:])]
    moved = [jnp.moveaxis(x, 0, place) for x in fronted]
    return tag_p.bind(*moved, *held, depth=depth + 1, product=product), place


def _moments(x: jax.Array, g: jax.Array, like: Moments) -> Moments:
    dtype, blocks = like.rows.dtype, like.rows.size
    x, g = x.reshape(-1, blocks, x.shape[-1]), g.reshape(-1, blocks, g.shape[-1]).astype(dtype)
    # A row that the result ignores, such as padding, must not dilute the others.
    live = (g != 0).any(-1)

    def gram(v: jax.Array) -> jax.Array:
        return jnp.einsum("rsi,rsj->sij", v, v, precision="highest")

    if like.inputs.ndim < like.outputs.ndim:  # x holds the indices of one-hot rows
        counts = jnp.zeros_like(like.inputs).reshape(blocks, -1)
        inputs = counts.at[jnp.arange(blocks)[None], x[..., 0]].add(live.astype(dtype))
    else:
        inputs = gram(jnp.where(live[..., None], x.astype(dtype), 0))
    sums = inputs, gram(g), live.sum(0, dtype=dtype)
    return Moments(*(total.reshape(probe.shape) for total, probe in zip(sums, like)))


@jax.custom_vjp
def _tapped(y: jax.Array, x: jax.Array, *probes: jax.Array) -> jax.Array:
    return y


_tapped.defvjp(
    lambda y, x, *probes: (y, (x, Moments(*probes))),
    lambda saved, g: (g, None, *_moments(saved[0], g, saved[1])),
)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, depth: int, product: Any) -> tuple[Any, Any]:
    if product is not None:
        return primals[0], tangents[0]
    return jvp_through(_tapped, primals, tangents)


batching.primitive_batchers[tag_p] = _batch
ad.primitive_jvps[tag_p] = _jvp
registry.set_rule(tag_p, lambda call: call.args[0])
