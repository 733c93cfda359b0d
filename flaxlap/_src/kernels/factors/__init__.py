"""Factors of small matrices. LAPACK's threads would spin afterwards, on the cores that XLA needs.

inverses  the inverses from which a determinant's derivatives follow
restarts  the steps that choose the new directions at a restart
"""

from flaxlap._src.kernels.factors import inverses, restarts
from flaxlap._src.kernels.runtime.op import Op, Shapes, any_shape

_LARGEST = 512  # These kernels are not blocked, so two matrices should fit in the second-level cache.


def _is_small(shapes: Shapes) -> bool:
    return all(shape[-1] <= _LARGEST for shape in shapes.values())


# These two take matrix[G, N, N].
inverse = Op("inverse", ("matrix",), inverses.whole_inverse, accepts={"cpu": _is_small})
split_inverse = Op("split_inverse", ("matrix",), inverses.split_inverse, accepts={"cpu": _is_small})

column_sizes = Op("column_sizes", ("jacobian",), restarts.column_sizes, accepts={"cpu": any_shape})
rotation = Op("rotation", ("gram", "sizes", "start"), restarts.rotation, accepts={"cpu": _is_small})
elimination = Op("elimination", ("gram",), restarts.elimination, accepts={"cpu": _is_small})
