"""Models of the workloads' kinds in other sizes and spellings, which no layer rule knows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.workloads import NUCLEI, Determinants, Workload, normal


class EinsumBlock(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.qkv = nnx.Param(jax.random.normal(rngs.params(), (3, width, heads, width // heads)) / width**0.5)
        self.out = nnx.Param(jax.random.normal(rngs.params(), (heads, width // heads, width)) / width**0.5)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, h: jax.Array) -> jax.Array:
        x = jax.nn.standardize(h)
        q, k, v = (jnp.einsum("nf,fhd->nhd", x, kernel) for kernel in self.qkv[...])
        weights = jax.nn.softmax(jnp.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5)
        h += jnp.einsum("nhd,hdf->nf", jnp.einsum("hij,jhd->ihd", weights, v), self.out[...])
        return h + self.down(jax.nn.gelu(self.up(h)))


class MessageBlock(nnx.Module):
    def __init__(self, n: int, width: int, rngs: nnx.Rngs) -> None:
        self.n = n
        self.edge = nnx.Linear(4, width, rngs=rngs)
        self.send = nnx.Linear(width, width, rngs=rngs)
        self.update = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, h: jax.Array, r: jax.Array) -> jax.Array:
        source, target = np.nonzero(~np.eye(self.n, dtype=bool))
        diff = r[source] - r[target]
        edges = nnx.silu(
            self.edge(jnp.concatenate([diff, jnp.linalg.norm(diff, axis=-1, keepdims=True)], -1))
        )
        received = jax.ops.segment_sum(edges * self.send(h)[source], target, self.n) / self.n
        return h + nnx.silu(self.update(jnp.concatenate([h, received], -1)))


class WaveFunction(nnx.Module):
    def __init__(self, n: int, width: int, blocks: list[nnx.Module], rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(4 * len(NUCLEI), width, rngs=rngs)
        self.blocks = nnx.List(blocks)
        self.head = Determinants(n, len(NUCLEI), width, 4, rngs)

    def __call__(self, r: jax.Array) -> jax.Array:
        diff = r[:, None] - NUCLEI
        dist = jnp.linalg.norm(diff, axis=-1, keepdims=True)
        h = jnp.tanh(self.embed(jnp.concatenate([diff, dist], -1).reshape(len(r), -1)))
        for block in self.blocks:
            h = block(h, r) if isinstance(block, MessageBlock) else block(h)
        return self.head(h, dist)


def _workload(n: int, width: int, block: Callable[[nnx.Rngs], nnx.Module]) -> Workload:
    rngs = nnx.Rngs(0)
    return Workload(WaveFunction(n, width, [block(rngs) for _ in range(3)], rngs), normal(16, n, 3))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "einsum_attention": lambda: _workload(16, 128, lambda rngs: EinsumBlock(128, 4, rngs)),
    "message_passing": lambda: _workload(16, 64, lambda rngs: MessageBlock(16, 64, rngs)),
}
