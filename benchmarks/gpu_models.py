"""Times the molecular wave functions on a GPU beside folx, and checks them against a float64 oracle.

python -m benchmarks.gpu_models

Tracing holds Python's lock, so each model compiles in a process of its own, all at once. They are then
timed one after the other. A model that does not fit in memory or in `--seconds` says so in its row.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import jax
from absl import app, flags

from benchmarks import measure
from benchmarks.workloads import WORKLOADS, Workload, normal

_NAMES = flags.DEFINE_list("models", ["ferminet_14", "psiformer_14", "ferminet_42", "psiformer_42"], "")
_WALKERS = flags.DEFINE_integer("walkers", 1024, "The batch.")
_SECONDS = flags.DEFINE_float("seconds", 3600, "The time for all models.")

ROUNDS, ORACLE_SAMPLES = 3, 8
COMPILING_SHARE = 0.75
COLUMNS = [
    "folx / flaxlap",
    "flaxlap ms (vmap, chunks)",
    "folx ms (vmap, chunks)",
    "Laplacian error (flaxlap, folx)",
]


def _oracle(workload: Workload) -> Any:
    """On the CPU, which tunes no matrix products and so compiles sooner."""
    with jax.default_device(jax.devices("cpu")[0]):
        return measure.oracle(workload, ORACLE_SAMPLES)


def _compare(name: str, builds: Mapping[str, Future[measure.Compiled]], exact: Any) -> list[str]:
    programs, errors, cells = {}, {}, {}
    for label, build in builds.items():
        try:
            errors[label] = measure.checked_errors(f"{name}: {label}", build.result().run(), exact)
            programs[label] = build.result()
        except jax.errors.JaxRuntimeError as error:
            cells[label] = measure.out_of_memory(error)
    seconds = measure.best_seconds(programs, ROUNDS)
    cells |= {label: f"{1e3 * time:.1f}" for label, time in seconds.items()}
    ours, theirs = (
        min((label for label in labels if label in seconds), key=seconds.__getitem__, default=None)
        for labels in (["vmap", "chunks"], ["folx vmap", "folx chunks"])
    )
    return [
        f"{seconds[theirs] / seconds[ours]:.2f}" if ours and theirs else "-",
        f"{cells['vmap']}, {cells['chunks']}",
        f"{cells['folx vmap']}, {cells['folx chunks']}",
        ", ".join(f"{errors[x][2]:.1e}" if x else "-" for x in (ours, theirs)),
    ]


def _work(name: str, walkers: int, parent: Connection) -> None:
    """Reports when it has compiled, waits for its turn, and sends its row."""
    methods = measure.contenders(name)
    workload = WORKLOADS[name]()
    workload = workload._replace(x=normal(walkers, *workload.x.shape[1:]))
    with ThreadPoolExecutor() as pool:
        builds = {label: pool.submit(measure.build, method, workload) for label, method in methods.items()}
        oracle = pool.submit(_oracle, workload)
    parent.send("compiled")
    parent.recv()
    parent.send(_compare(name, builds, oracle.result()))


class Worker:
    def __init__(self, name: str, walkers: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = name
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_work, args=(name, walkers, other_end), daemon=True)
        self._process.start()
        other_end.close()

    def reply(self, deadline: float) -> Any:
        """Its next message. If none comes in time, it is stopped and this is None."""
        if not self._pipe.poll(max(0, deadline - time.monotonic())):
            return self.stop()
        try:
            return self._pipe.recv()
        except EOFError:
            sys.exit(f"{self._name} failed; its error is above.")

    def row(self, deadline: float) -> list[str] | None:
        self._pipe.send("go")
        row = self.reply(deadline)
        self.stop()  # frees its device memory for the next
        return row

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def main(_: list[str]) -> None:
    if unknown := set(_NAMES.value) - set(WORKLOADS):
        raise app.UsageError(f"Unknown models {sorted(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the GPU
    start = time.monotonic()
    workers = {name: Worker(name, _WALKERS.value) for name in _NAMES.value}
    ready = {name: worker.reply(start + COMPILING_SHARE * _SECONDS.value) for name, worker in workers.items()}
    rows = []
    for name, worker in workers.items():
        cells = (ready[name] and worker.row(start + _SECONDS.value)) or ["out of time"] * len(COLUMNS)
        rows.append({"workload": name} | dict(zip(COLUMNS, cells, strict=True)))
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
