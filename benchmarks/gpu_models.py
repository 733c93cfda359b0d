"""Times the molecular wave functions on a GPU beside folx, and checks them against a float64 oracle.

python -m benchmarks.gpu_models

Unlike benchmarks.run, it compiles all programs at once, and carries on where one does not fit in memory.
"""

import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from absl import app, flags, logging

import flaxlap
from benchmarks import measure
from benchmarks.workloads import WORKLOADS, Workload, normal

_NAMES = flags.DEFINE_list("models", ["ferminet_14", "ferminet_42", "psiformer_14", "psiformer_42"], "")
_WALKERS = flags.DEFINE_integer("walkers", 1024, "The batch.")

ROUNDS, ORACLE_SAMPLES = 3, 8
# Far above float32's rounding error on these models, and far below any missing term.
MAX_ERROR = 5e-3


def _oracle(workload: Workload) -> Any:
    """On the CPU, which tunes no matrix products and so compiles sooner."""
    with jax.default_device(jax.devices("cpu")[0]):
        return measure.oracle(workload, ORACLE_SAMPLES)


def _compare(name: str, builds: Mapping[str, Future[measure.Compiled]], exact: Any) -> dict[str, str]:
    programs, errors, cells = {}, {}, {}
    for label, build in builds.items():
        try:
            errors[label] = measure.median_errors(build.result().run(), exact)
        except jax.errors.JaxRuntimeError as error:
            cells[label] = measure.out_of_memory(error)
            continue
        if not all(error < MAX_ERROR for error in errors[label]):
            sys.exit(f"{name}: {label} is off by {errors[label]} in value, gradient and Laplacian")
        programs[label] = build.result()
    seconds = measure.best_seconds(programs, ROUNDS)
    cells |= {label: f"{1e3 * time:.1f}" for label, time in seconds.items()}
    logging.info("%s: %s", name, cells)
    ours, theirs = (
        min((label for label in labels if label in seconds), key=seconds.__getitem__, default=None)
        for labels in (["vmap", "chunks"], ["folx vmap", "folx chunks"])
    )
    return {
        "workload": name,
        "folx / flaxlap": f"{seconds[theirs] / seconds[ours]:.2f}" if ours and theirs else "-",
        "flaxlap ms (vmap, chunks)": f"{cells['vmap']}, {cells['chunks']}",
        "folx ms (vmap, chunks)": f"{cells['folx vmap']}, {cells['folx chunks']}",
        "Laplacian error (flaxlap, folx)": ", ".join(
            f"{errors[x][2]:.1e}" if x else "-" for x in (ours, theirs)
        ),
    }


def main(_: list[str]) -> None:
    methods = {
        "folx vmap": measure.with_folx(6),
        "folx chunks": measure.with_folx(6, measure.FOLX_CHUNKS),
        "vmap": measure.ours(jax.vmap),
        "chunks": measure.ours(flaxlap.chunked_vmap),
    }
    builds, oracles = {}, {}
    with ThreadPoolExecutor() as pool:
        for name in _NAMES.value:
            workload = WORKLOADS[name]()
            workload = workload._replace(x=normal(_WALKERS.value, *workload.x.shape[1:]))
            builds[name] = {
                label: pool.submit(measure.build, how, workload) for label, how in methods.items()
            }
            oracles[name] = pool.submit(_oracle, workload)
    print(measure.table([_compare(name, builds[name], oracles[name].result()) for name in _NAMES.value]))


if __name__ == "__main__":
    app.run(main)
