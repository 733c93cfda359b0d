"""Times each CUDA kernel alone, beside its XLA reference and a plain pass over device memory.

python -m benchmarks.gpu_kernels
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

from benchmarks import measure
from flaxlap._src.kernels.attention import attention
from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.norm import layer_norm
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.slogdet import slogdet

_WALKERS = flags.DEFINE_integer("kernel_walkers", 1024, "The batch in float32; float64 takes half of it.")

WIDTH, HEADS, DETERMINANTS = 256, 4, 16
CALLS, ROUNDS = 10, 5


def cases(n: int) -> Iterator[tuple[Op, dict[str, tuple[int, ...]], int]]:
    """The ops of a Psiformer with n electrons: operands, and multiply-adds in matrix products."""
    rows, heads, matrices = (n, WIDTH), (n, HEADS, WIDTH // HEADS), (DETERMINANTS, n, n)
    slotted = lambda shape: (3 * n, *shape)
    yield elementwise, dict(jacobian=slotted(rows), first=rows, second=rows, laplacian=rows), 0
    yield layer_norm, dict(jacobian=slotted(rows), unit=rows, inverse=(n, 1), laplacian=rows), 0
    operands: dict[str, tuple[int, ...]] = {"probabilities": (HEADS, n, n)}
    for name in ("query", "key", "value"):
        operands |= {name: heads, f"{name}_jacobian": slotted(heads), f"{name}_laplacian": heads}
    yield attention, operands, 6 * n * math.prod(slotted(rows))
    operands = dict(matrix=matrices, jacobian=slotted(matrices), laplacian=matrices)
    yield slogdet, operands, n * math.prod(slotted(matrices))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _noise(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Scrambled numbers in (-1, 1), since zeros can run faster than real data."""
    counts = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return ((counts * counts * jnp.uint32(2654435761)) >> 8).astype(dtype) / 2**23 - 1


def _seconds(program: Callable[..., Any], *args: Any) -> float:
    """The median over rounds of the mean of back-to-back calls, which hides the launches."""
    means = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        for _ in range(CALLS):
            out = None  # frees the last results first
            out = program(*args)
        jax.block_until_ready(out)
        means.append((time.perf_counter() - start) / CALLS)
    return statistics.median(means[1:])


def _compile(op: Op, kernels: str, operands: dict[str, Any]) -> Any:
    return jax.jit(jax.vmap(lambda named: op(kernels, **named))).lower(operands).compile()


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    jobs = []
    with ThreadPoolExecutor() as pool:
        for dtype, walkers in [("float32", _WALKERS.value), ("float64", _WALKERS.value // 2)]:
            for n in (14, 42):
                for op, shapes, products in cases(n):
                    types = {name: jax.ShapeDtypeStruct((walkers, *s), dtype) for name, s in shapes.items()}
                    programs = [pool.submit(_compile, op, kernels, types) for kernels in ("native", "xla")]
                    jobs.append((op, dtype, n, types, 2 * products * walkers, programs))

    x = _noise((2**29,), jnp.float32)
    ceiling = 2 * x.nbytes / _seconds(jax.jit(jnp.negative), x)
    del x
    rows = []
    for op, dtype, n, types, operations, programs in jobs:
        operands = {name: _noise(x.shape, x.dtype) for name, x in types.items()}
        kernel, reference = (program.result() for program in programs)
        size = sum(x.nbytes for x in jax.tree.leaves((operands, kernel(operands))))
        seconds = _seconds(kernel, operands)
        try:
            xla = f"{1e3 * _seconds(reference, operands):.2f}"
        except jax.errors.JaxRuntimeError as error:
            xla = measure.out_of_memory(error)
        del operands
        rows.append(
            {
                "op": op.name,
                "dtype": dtype,
                "electrons": n,
                "kernel ms": f"{1e3 * seconds:.2f}",
                "XLA ms": xla,
                "GB/s": f"{size / seconds / 1e9:.0f}",
                "of a plain pass": f"{size / seconds / ceiling:.0%}",
                "TFLOP/s": f"{operations / seconds / 1e12:.1f}" if operations else "-",
            }
        )
    print(f"A plain pass reads and writes {ceiling / 1e9:.0f} GB/s.\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
