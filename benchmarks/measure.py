"""Compiles the contenders for one workload, checks them, and times them in turns."""

import concurrent.futures
import ctypes
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flaxlap
from benchmarks.workloads import Workload
from flaxlap._src.kernels.runtime import library

# (model, x[batch], weights) -> (value, gradient, Laplacian) of each sample.
Method = Callable[[Any, jax.Array, Any], Any]

FOLX_CHUNKS = 8
# Far above float32's rounding error on these models, and far below any missing term.
MAX_ERROR = 5e-3


def ours(mapping: Callable[..., Any], kernels: str = "auto") -> Method:
    return lambda model, x, w: tuple(mapping(flaxlap.forward_laplacian(model, weights=w, kernels=kernels))(x))


def with_folx(threshold: float, chunks: int = 1) -> Method:
    """folx takes no W, so it always computes the plain Laplacian."""
    import folx

    def method(model: Any, x: jax.Array, _: Any) -> Any:
        def one(sample: jax.Array) -> Any:
            out = folx.forward_laplacian(lambda r: model(r), threshold)(sample)
            return out.x, out.jacobian.dense_array.reshape(sample.shape), out.laplacian

        return jax.vmap(one)(x) if chunks == 1 else jax.lax.map(one, x, batch_size=max(1, len(x) // chunks))

    return method


def contenders(workload: str) -> dict[str, Method]:
    """Both libraries, each under plain vmap and in chunks."""
    # folx's fastest sparsity_threshold that works; 6 crashes on pinn_3.
    threshold = {"pinn": 0, "spin": 0.5}.get(workload.partition("_")[0], 6)
    return {
        "vmap": ours(jax.vmap),
        "chunks": ours(flaxlap.chunked_vmap),
        "folx vmap": with_folx(threshold),
        "folx chunks": with_folx(threshold, FOLX_CHUNKS),
    }


def nested_autodiff(model: Any, x: jax.Array, weights: Any, directions: int = 16) -> Any:
    """Forward over reverse, a few directions at a time."""

    def one(sample: jax.Array) -> Any:
        (value, gradient), push = jax.linearize(jax.value_and_grad(model), sample)
        basis = jnp.eye(sample.size, dtype=sample.dtype)
        rows = basis if weights is None else weights

        def term(pair: Any) -> jax.Array:
            return push(pair[0].reshape(sample.shape))[1].ravel() @ pair[1]

        count = max(n for n in range(1, directions + 1) if sample.size % n == 0)
        return value, gradient, jax.lax.map(term, (basis, rows), batch_size=count).sum()

    return jax.vmap(one)(x)


@dataclasses.dataclass
class Compiled:
    run: Callable[[], Any]
    build_seconds: float  # tracing and compiling
    temporary_bytes: int


def build(method: Callable[..., Any], workload: Workload, precision: str = "highest") -> Compiled:
    """The parameters are arguments of the program, as they are in training."""
    graph, state = nnx.split(workload.model)
    return compiled(
        lambda s, x, w: method(nnx.merge(graph, s), x, w),
        state,
        workload.x,
        workload.weights,
        precision=precision,
    )


def compiled(fn: Callable[..., Any], *args: Any, precision: str = "highest") -> Compiled:
    """The peers get flaxlap's default precision too."""
    start = time.perf_counter()
    with jax.default_matmul_precision(precision):
        program = jax.jit(fn).lower(*args).compile()
    seconds = time.perf_counter() - start
    analysis: Any = program.memory_analysis()
    return Compiled(lambda: jax.block_until_ready(program(*args)), seconds, analysis.temp_size_in_bytes)


def best_seconds(programs: Mapping[str, Compiled], rounds: int) -> dict[str, float]:
    """The programs take turns, so that a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds + 1):
        for name, program in programs.items():
            start = time.perf_counter()
            program.run()
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def oracle(workload: Workload, samples: int) -> list[np.ndarray]:
    """Nested autodiff in float64, on the first few samples."""
    with jax.enable_x64():
        graph, state = nnx.split(workload.model)
        state, x, w = jax.tree.map(
            lambda a: np.asarray(a, np.float64), (state, workload.x[:samples], workload.weights)
        )
        model = nnx.merge(graph, state)
        for _, layer in nnx.iter_graph(model):
            if isinstance(layer, nnx.MultiHeadAttention):
                layer.attention_fn = _attention_in_float64
        return [*map(np.asarray, build(nested_autodiff, Workload(model, x, w)).run())]


def _attention_in_float64(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    """Flax's own takes the softmax in float32."""
    scores = jnp.einsum("ihd,jhd->hij", query, key) / query.shape[-1] ** 0.5
    return jnp.einsum("hij,jhd->ihd", jax.nn.softmax(scores), value)


def median_errors(results: Sequence[Any], exact: Sequence[np.ndarray]) -> list[float]:
    """Of the value, the gradient and the Laplacian: the median over the samples of the relative error."""
    errors = []
    for found, wanted in zip(results, exact):
        wanted = wanted.reshape(len(wanted), -1)
        difference = np.asarray(found)[: len(wanted)].reshape(wanted.shape) - wanted
        errors.append(float(np.median(np.linalg.norm(difference, axis=1) / np.linalg.norm(wanted, axis=1))))
    return errors


def checked_errors(name: str, results: Sequence[Any], exact: Sequence[np.ndarray]) -> list[float]:
    """The median errors. A wrong result ends the benchmark."""
    errors = median_errors(results, exact)
    if not all(error < MAX_ERROR for error in errors):
        sys.exit(f"{name} is off by {errors} in value, gradient and Laplacian")
    return errors


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_gflops(steps: int = 4_000_000) -> float:
    """The CPU's float32 multiply-add rate on all cores at once, in its widest vectors. NaN if unknown."""
    if (kernels := library.load("cpu")) is None or jax.default_backend() != "cpu":
        return float("nan")
    kernels.flaxlap_multiply_add.restype, rates = ctypes.c_int64, []
    with concurrent.futures.ThreadPoolExecutor(_cores()) as pool:
        for _ in range(15):
            start = time.perf_counter()
            operations = sum(pool.map(kernels.flaxlap_multiply_add, [ctypes.c_int64(steps)] * _cores()))
            rates.append(operations / (time.perf_counter() - start) / 1e9)
    return max(rates)


def machine(peak: float) -> str:
    device = jax.devices()[0].device_kind
    return (
        f"JAX {jax.__version__} on {device}; {_cores()} cores with a multiply-add peak of {peak:.0f} GFLOP/s"
    )


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def out_of_memory(error: Exception) -> str:
    """The table's entry for a program that does not fit. Any other error is raised."""
    if "RESOURCE_EXHAUSTED" not in str(error):
        raise error
    return "no memory"
