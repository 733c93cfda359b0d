"""What all ops share.

op          an op, one use of it, and the one function that chooses between its kernel and its reference
transforms  how an op runs eagerly, under `vmap` and under differentiation, and how it is lowered
library     finds the compiled kernels, and registers them with XLA
self_check  compares a GPU kernel with its reference before its first use
sharing     counts the work that the samples of a batch share
partition   splits a call over the devices that hold its batch
precision   gives an op the precision that the user chose
weights     how the metric reaches a kernel
"""

from flaxlap._src.kernels.runtime import transforms

__all__ = ["transforms"]  # Importing it registers the primitive's rules with JAX.
