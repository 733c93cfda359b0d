"""The sum of two jets. It waits, so that a residual connection can join its branch's kernel."""

import dataclasses

import jax

from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, add, times
from flaxlap._src.interpret.context import Context
from flaxlap._src.rules.chain import Chain, chain_of
from flaxlap._src.rules.dense import Product


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    inputs: tuple[JetArray, JetArray]
    context: Context

    def derive(self) -> Derivatives:
        a, b = self.inputs
        return self._fuse(None) or (a.jacobian + b.jacobian, add(a.laplacian, b.laplacian))

    def derive_through(self, chain: Chain) -> Derivatives | None:
        """The derivatives of `chain`, whose base is this sum, if it only multiplies by a number."""
        scale = chain.slope()
        if chain.second is None and chain.keep is None and scale.size == 1:
            return self._fuse(scale.reshape(()))
        return None

    def _fuse(self, scale: MaybeArray) -> Derivatives | None:
        skip, branch = sorted(self.inputs, key=lambda x: x.depth)
        chain, is_only_reader = chain_of(branch, self.context), self.context.liveness.is_only_reader
        product = chain.base.recipe
        if not isinstance(product, Product) or not skip.shape == branch.shape == product.shape:
            return None
        residual, laplacian = skip.derivatives
        if not is_only_reader(self, branch) or not (
            branch is chain.base or is_only_reader(chain, chain.base)
        ):
            return None
        with chain.base.origin():
            fused = product.derive_with_residual(_scaled(chain, scale), residual, scale)
        return fused and (fused[0], add(fused[1], laplacian if scale is None else times(scale, laplacian)))


def _scaled(chain: Chain, scale: jax.Array | None) -> Chain:
    if scale is None:
        return chain
    return dataclasses.replace(chain, first=scale * chain.slope(), second=times(scale, chain.second))
