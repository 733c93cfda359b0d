"""A jaxpr compiled for the kernel, and the call that runs it."""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from flaxlap._src import programs, versions
from flaxlap._src.kernels.fused import jaxprs
from flaxlap._src.kernels.fused.assembly import Program, assemble
from flaxlap._src.kernels.fused.rows import Inexpressible, Layout
from flaxlap._src.kernels.fused.schedule import schedule
from flaxlap._src.kernels.fused.translation import translate
from flaxlap._src.kernels.runtime import library
from flaxlap._src.versions import Jaxpr

_MOST_OWN_WEIGHTS = 64

library.register_early("fused")


class Compiled:
    """`jaxpr` is the work of one sample."""

    def __init__(self, jaxpr: Jaxpr, operands: Sequence[Layout], results: Sequence[Layout]) -> None:
        jaxpr, self._constants = versions.hoist_constants(jaxpr)
        self._read, self._results = jaxprs.is_read(jaxpr), results
        operands = [*(Layout(np.shape(x), False) for x in self._constants), *operands]
        self._operands = list(itertools.compress(operands, self._read))
        inputs = list(itertools.compress(jaxpr.jaxpr.invars, self._read))
        self._jaxpr = programs.rewired(jaxpr, inputs, jaxpr.jaxpr.eqns, jaxpr.jaxpr.outvars)

    @functools.cached_property
    def _program(self) -> Program | str:
        jaxpr, dtypes = self._jaxpr, {aval.dtype for aval in self._jaxpr.out_avals}
        if dtypes not in ({np.dtype("float32")}, {np.dtype("float64")}):
            return "dtype " + " and ".join(sorted(map(str, dtypes)))
        if not all(isinstance(x.size, int) and x.size for x in [*self._operands, *self._results]):
            return "an array that is empty or of unknown size"
        arrays = dtypes.pop(), self._operands, self._results
        try:
            return assemble(schedule(*translate(jaxpr, *arrays)), *arrays)
        except Inexpressible as reason:
            return str(reason)

    @property
    def refusal(self) -> str | None:
        return self._program if isinstance(self._program, str) else None

    @property
    def fingerprint(self) -> str:
        """Differs between any two programs that may give different results for the same operands."""
        assert isinstance(self._program, Program)
        digest = hashlib.sha256(repr((self._read, self._operands, self._results)).encode())
        for array in map(np.asarray, [*self._program, *self._constants]):
            digest.update(f"{array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def __call__(self, batch_rank: int, *args: jax.Array) -> Sequence[jax.Array]:
        assert isinstance(self._program, Program)
        batch = batch_shape(args, batch_rank)
        results = [
            jax.ShapeDtypeStruct((batch if layout.batched else (1,) * batch_rank) + layout.shape, aval.dtype)
            for aval, layout in zip(self._jaxpr.out_avals, self._results)
        ]
        call = jax.ffi.ffi_call(library.target("fused", "cpu"), results)
        operands = itertools.compress([*self._constants, *args], self._read)
        return call(*self._program, *(x.astype(results[0].dtype) for x in operands), operands="program")


def batch_shape(arrays: Sequence[jax.Array | jax.core.ShapedArray], rank: int) -> tuple[int, ...]:
    return jax.lax.broadcast_shapes(*(x.shape[:rank] for x in arrays))


def is_shared(x: jax.Array | jax.core.ShapedArray, rank: int) -> bool:
    return x.shape[:rank] == (1,) * rank


def is_large_matrix(shape: Sequence[int]) -> bool:
    """Whether weights of this shape are too large for each sample to have its own.

    The kernel multiplies by such weights in elementwise code, and XLA is then several times faster.
    """
    size = math.prod(shape)
    return size > _MOST_OWN_WEIGHTS and size > max(shape)
