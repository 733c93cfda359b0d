"""A graph compiled for the kernel, and the call that runs it."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from flaxlap._src.ir.graph import Graph
from flaxlap._src.kernels.fused import parts
from flaxlap._src.kernels.fused.assembly import Bytecode, assemble
from flaxlap._src.kernels.fused.rows import SampleLayout, Untranslatable
from flaxlap._src.kernels.fused.sample_graph import values_read
from flaxlap._src.kernels.fused.schedule import schedule
from flaxlap._src.kernels.fused.translation import is_literal, translate
from flaxlap._src.kernels.runtime import library
from flaxlap._src.kernels.runtime.op import batch_shape

_MOST_OWN_WEIGHTS = 64

library.register_early("fused")


class Compiled:
    """Compiles the graph of one sample when it is first needed, and runs it on a batch.

    If the graph treats several `points` alike, the kernel takes each as a sample.
    """

    def __init__(
        self, graph: Graph, operands: Sequence[SampleLayout], results: Sequence[SampleLayout], points: int = 1
    ) -> None:
        # Literals become part of the bytecode, and larger constants become the kernel's first operands.
        literals = {}
        arrays = {}
        for x, array in graph.constants.items():
            if is_literal(x, graph.constants):
                literals[x] = array
            else:
                arrays[x] = array
        inputs = [*arrays, *graph.inputs]
        layouts = [SampleLayout(x.shape, batched=False) for x in arrays] + list(operands)

        read = values_read(graph)
        self._is_read = [x in read for x in inputs]
        self._constants = list(arrays.values())
        self._operands = list(itertools.compress(layouts, self._is_read))
        self._results = list(results)
        self._points = points
        read_inputs = tuple(itertools.compress(inputs, self._is_read))
        self._graph = dataclasses.replace(graph, inputs=read_inputs, constants=literals)

    @functools.cached_property
    def _bytecode_or_refusal(self) -> Bytecode | str:
        dtypes = {x.dtype for x in self._graph.outputs}
        if dtypes not in ({np.dtype("float32")}, {np.dtype("float64")}):
            return "dtype " + " and ".join(sorted(map(str, dtypes)))
        for layout in [*self._operands, *self._results]:
            if not isinstance(layout.size, int) or not layout.size:
                return "an array that is empty or of unknown size"
        (dtype,) = dtypes
        graph = self._graph
        operands = self._operands
        results = self._results
        try:
            if self._points > 1:
                graph, operands, results = parts.of_one_part(graph, operands, results, self._points)
            table, deliveries = translate(graph, dtype, operands, results)
            return assemble(schedule(table, deliveries), dtype, operands, results)
        except Untranslatable as reason:
            return str(reason)

    @property
    def refusal(self) -> str | None:
        """The reason why the kernel cannot run the graph, or None if it can."""
        found = self._bytecode_or_refusal
        return found if isinstance(found, str) else None

    @property
    def _bytecode(self) -> Bytecode:
        found = self._bytecode_or_refusal
        assert isinstance(found, Bytecode), found
        return found

    @property
    def fingerprint(self) -> str:
        """A hash that differs between any two graphs that may give different results for equal operands."""
        digest = hashlib.sha256(repr((self._is_read, self._operands, self._results)).encode())
        for array in map(np.asarray, [*self._bytecode, *self._constants]):
            digest.update(f"{array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def __call__(self, batch_rank: int, *args: jax.Array) -> Sequence[jax.Array]:
        dtype = self._graph.outputs[0].dtype
        batch = batch_shape(args, batch_rank)
        result_types = []
        for layout in self._results:
            leading = batch if layout.batched else (1,) * batch_rank
            result_types.append(jax.ShapeDtypeStruct(leading + layout.shape, dtype))
        operands = itertools.compress([*self._constants, *args], self._is_read)
        call = jax.ffi.ffi_call(library.target("fused", "cpu"), result_types)
        # The kernel holds truth values as floats too.
        return call(*self._bytecode, *(x.astype(dtype) for x in operands), operands="program")


def is_large_matrix(shape: Sequence[int]) -> bool:
    """Tells whether weights of this shape are too large for each sample to have its own.

    The kernel multiplies by such weights in elementwise code, and XLA is then several times faster.
    """
    size = math.prod(shape)
    return size > _MOST_OWN_WEIGHTS and size > max(shape)
