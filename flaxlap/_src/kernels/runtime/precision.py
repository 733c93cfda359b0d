"""Gives an op the precision that the user chose for the product that it stands for."""

import dataclasses
import functools

from jax import lax

from flaxlap._src.algebra.precision import FULL, sums_in_float64
from flaxlap._src.kernels.runtime.op import Op

_variants: dict[tuple[Op, lax.PrecisionLike], Op] = {}


def at_precision(op: Op, precision: lax.PrecisionLike) -> Op:
    """Returns the op whose products have this precision wherever XLA runs them.

    The op's reference and composition must take the keyword `precision`. Its kernels stay as they are, since
    a lower precision allows less accuracy and never demands it.
    """
    if precision in (None, FULL):
        return op
    # JAX's caches tell ops apart by identity, so each variant is made once.
    if (op, precision) not in _variants:
        _variants[op, precision] = _variant(op, precision)
    return _variants[op, precision]


def _variant(op: Op, precision: lax.PrecisionLike) -> Op:
    reference = functools.partial(op.reference, precision=precision)
    if sums_in_float64(precision):
        return dataclasses.replace(op, reference=reference, composition=None, accepts={}, derivative=None)
    composition = op.composition and functools.partial(op.composition, precision=precision)
    return dataclasses.replace(op, reference=reference, composition=composition)
