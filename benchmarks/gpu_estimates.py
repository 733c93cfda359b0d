"""Estimates the times of flaxlap and its peers on an H200, and lists flaxlap's costliest launches.

python -m benchmarks.gpu_estimates [--models=ferminet_14,flow_gated] [--precisions=highest] [--launches=10]
python -m benchmarks.gpu_estimates --references

It needs no GPU, but the extras `benchmark` and `gpu-estimates`. gpu_roofline.py describes the model.
"""

import functools
import logging
from collections.abc import Mapping

import jax
from absl import app, flags

from benchmarks import gpu_kernels, measure, training
from benchmarks.gpu_roofline import Estimate, estimate
from benchmarks.stacked_rows import BY_HAND
from benchmarks.workloads import WORKLOADS

_DEFAULT = ["ferminet_14", "ferminet_42", "psiformer_14", "psiformer_42", *training.WORKLOADS]
_NAMES = flags.DEFINE_list("models", _DEFAULT, "Forward or training workloads.")
_PRECISIONS = flags.DEFINE_list(
    "precisions", None, 'By default "highest", and for a forward pass also "default", which is TF32.'
)
_LAUNCHES = flags.DEFINE_integer("launches", 5, "How many of flaxlap's costliest launches to list.")
_REFERENCES = flags.DEFINE_bool(
    "references", False, "Estimate the XLA programs that benchmarks.gpu_kernels measures, for comparison."
)

# A GPU takes batches that are so many times those of the CPU's workloads.
FORWARD_BATCHES, TRAINING_BATCHES = 32, 8


def _larger(batch: jax.Array, times: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((times * len(batch), *batch.shape[1:]), batch.dtype)


def _forward(name: str, precision: str) -> dict[str, Estimate]:
    model, x, weights = WORKLOADS[name]()
    methods = measure.contenders(name)
    args = (model, _larger(x, FORWARD_BATCHES), weights)
    return {
        "flaxlap": estimate(methods["vmap"], *args, precision=precision),
        "folx": estimate(methods["folx vmap"], *args, precision=precision),
    }


def _training(name: str, precision: str) -> dict[str, Estimate]:
    model, x, pde = training.WORKLOADS[name]()
    ways = {"flaxlap": training.ours(pde)} | training.alternatives(pde)
    if name in BY_HAND:
        ways["by hand"] = BY_HAND[name]
    estimates = {}
    for label, operators in ways.items():
        step = training.step(pde, operators, chunks=1)
        estimates[label] = estimate(step, model, _larger(x, TRAINING_BATCHES), None, precision=precision)
    return estimates


def _comparison(estimates: Mapping[str, Estimate]) -> str:
    rows = []
    for label, result in estimates.items():
        launches = result.launches
        products = sum(launch.count * launch.seconds for launch in launches if launch.kind == "products")
        rows.append(
            {
                "method": label,
                "estimated ms": f"{1e3 * result.seconds:.2f}",
                "over flaxlap's": f"{result.seconds / estimates['flaxlap'].seconds:.2f}",
                "in products": f"{products / result.seconds:.0%}",
                "launches": sum(launch.count for launch in launches),
                "GB moved": f"{sum(launch.count * launch.bytes for launch in launches) / 1e9:.1f}",
                "temporary GiB": f"{result.temporary_bytes / 2**30:.2f}",
            }
        )
    return measure.table(rows)


def _costliest(result: Estimate, count: int) -> str:
    rows = []
    for launch in result.costliest(count):
        rows.append(
            {
                "launch": launch.kind,
                "estimated ms": f"{1e3 * launch.count * launch.seconds:.3f}",
                "MB moved": f"{launch.count * launch.bytes / 1e6:.0f}",
                "source": launch.source,
                "result": launch.shape,
            }
        )
    return measure.table(rows)


def _references() -> str:
    rows = []
    for electrons in (14, 42):
        for op, shapes, _ in gpu_kernels.cases(electrons):
            types = {name: jax.ShapeDtypeStruct((1024, *shape), "float32") for name, shape in shapes.items()}
            reference = jax.vmap(functools.partial(op, "xla"))
            result = estimate(lambda operands, reference=reference: reference(**operands), types)
            milliseconds = f"{1e3 * result.seconds:.2f}"
            rows.append({"op": op.name, "electrons": electrons, "estimated XLA ms": milliseconds})
    return measure.table(rows)


def main(_: list[str]) -> None:
    known = [*WORKLOADS, *training.WORKLOADS]
    unknown = sorted(set(_NAMES.value) - set(known))
    if unknown:
        raise app.UsageError(f"Unknown models {unknown}. Choose from {', '.join(known)}.")
    jax.config.update("jax_platforms", "cpu")  # Otherwise the plugin looks for a driver.
    logging.disable(logging.WARNING)  # folx warns of each operation that it has no rule for.
    if _REFERENCES.value:
        print(_references())
        return

    for name in _NAMES.value:
        is_forward = name in WORKLOADS
        for precision in _PRECISIONS.value or (["highest", "default"] if is_forward else ["highest"]):
            estimates = _forward(name, precision) if is_forward else _training(name, precision)
            print(f"## {name}, {precision}\n\n{_comparison(estimates)}\n", flush=True)
            if _LAUNCHES.value > 0:
                print(f"{_costliest(estimates['flaxlap'], _LAUNCHES.value)}\n", flush=True)


if __name__ == "__main__":
    app.run(main)
