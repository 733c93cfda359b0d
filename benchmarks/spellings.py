"""Models of the workloads' kinds in other sizes and spellings, which no layer rule knows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.workloads import NUCLEI, Determinants, Pinn, Workload, normal, pair_features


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


class FilterBlock(nnx.Module):
    """A continuous-filter convolution: each pair's distance weights the features that it passes on."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.filter = nnx.Linear(16, width // 2, rngs=rngs)
        self.send = nnx.Linear(width, width // 2, rngs=rngs)
        self.update = nnx.Linear(width // 2, width, rngs=rngs)

    def __call__(self, h: jax.Array, r: jax.Array) -> jax.Array:
        basis = jnp.exp(-((pair_features(r)[1] - jnp.linspace(0, 3, 16, dtype=r.dtype)) ** 2))
        received = jnp.einsum("ijf,jf->if", jnp.tanh(self.filter(basis)), self.send(h)) / len(r)
        return h + jax.nn.softplus(self.update(received))


class ResidualPinn(Pinn):
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.gelu(self.layers[0](x))
        for layer in self.layers[1:]:
            x += jax.nn.gelu(layer(x))
        return self.out(x)[0]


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
            h = block(h) if isinstance(block, EinsumBlock) else block(h, r)
        return self.head(h, dist)


def _workload(n: int, width: int, block: Callable[[nnx.Rngs], nnx.Module]) -> Workload:
    rngs = nnx.Rngs(0)
    return Workload(WaveFunction(n, width, [block(rngs) for _ in range(3)], rngs), normal(16, n, 3))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "einsum_attention": lambda: _workload(16, 128, lambda rngs: EinsumBlock(128, 4, rngs)),
    "message_passing": lambda: _workload(16, 64, lambda rngs: MessageBlock(16, 64, rngs)),
    "filter_convolution": lambda: _workload(16, 64, lambda rngs: FilterBlock(64, rngs)),
    "pinn_residual": lambda: Workload(ResidualPinn(4, 96, 5, nnx.Rngs(0)), normal(4096, 4)),
    "pinn_narrow": lambda: Workload(Pinn(2, 64, 5, nnx.Rngs(0)), normal(8192, 2)),
}
