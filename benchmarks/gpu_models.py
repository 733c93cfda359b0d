"""Times forward passes, training steps and neighbour lists on a GPU, beside folx and under each precision.

python -m benchmarks.gpu_models

Tracing holds Python's lock, so each model compiles in a process of its own, all at once. They are then
timed one after the other. A model that does not fit in memory or in `--seconds` says so in its row.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import app, flags

import flaxlap
from benchmarks import measure, training
from benchmarks.neighbour_workloads import NEIGHBOUR_WORKLOADS
from benchmarks.workloads import WORKLOADS, Workload, normal

_DEFAULT = [
    *("ferminet_14", "psiformer_14", "poisson_3", "flow_gated", "biharmonic_64"),
    *("nearest_64", "edges_160", "ferminet_42", "psiformer_42"),
]
_NAMES = flags.DEFINE_list("models", _DEFAULT, "Forward, training or neighbour workloads.")
_WALKERS = flags.DEFINE_integer("walkers", 1024, "The batch. Training takes 64 times as many points.")
_SECONDS = flags.DEFINE_float("seconds", 3600, "The time for all models.")

ROUNDS, ORACLE_SAMPLES = 3, 8
COMPILING_SHARE = 0.75
# The precision and the kernels of each of our programs.
OURS = {
    "float32": ("highest", "auto"),
    "X6": ("BF16_BF16_F32_X6", "auto"),
    "X3": ("TF32_TF32_F32_X3", "auto"),
    "native": ("highest", "native"),
}
THEIRS = {"float32": "highest", "TF32": "default"}
COLUMNS = [
    f"peer / flaxlap in float32 ({', '.join(THEIRS)})",
    f"flaxlap ms ({', '.join(OURS)})",
    f"peer ms ({', '.join(THEIRS)})",
    "flaxlap's errors",
    "the peer's errors",
]


class Job(NamedTuple):
    workload: Workload
    ours: Callable[[str], measure.Method]  # of `kernels`
    peers: list[measure.Method]  # the fastest counts
    has_oracle: bool  # if not, the first peer that runs in float32 stands for it


def _training(name: str, points: int) -> Job:
    model, x, pde = (found := training.WORKLOADS[name]()).model, found.x, found.pde
    flat = lambda step: lambda *args: [jnp.concatenate([y.ravel() for y in step(*args)])[None]]
    peer = [*training.alternatives(pde).values()][-1]  # folx, or `jet` past the second order
    return Job(
        Workload(model, x.std() * normal(points, x.shape[1])),
        lambda kernels: flat(training.step(pde, training.ours(pde, kernels), None)),
        [flat(training.step(pde, peer, 1))],
        False,
    )


def _job(name: str, walkers: int) -> Job:
    ours = lambda kernels: measure.ours(flaxlap.chunked_vmap, kernels)
    if name in training.WORKLOADS:
        return _training(name, 64 * walkers)
    if name in NEIGHBOUR_WORKLOADS:  # folx needs gigabytes for each walker
        workload, count = NEIGHBOUR_WORKLOADS[name](), max(1, walkers // 16)
        x = workload.x[0] + 0.01 * normal(count, *workload.x.shape[1:])
        return Job(workload._replace(x=x), ours, [measure.with_folx(6, count)], False)
    workload, peers = WORKLOADS[name](), measure.contenders(name)
    x = normal(walkers, *workload.x.shape[1:])
    return Job(workload._replace(x=x), ours, [peers["folx vmap"], peers["folx chunks"]], True)


def _oracle(workload: Workload) -> Any:
    """On the CPU, which tunes no matrix products and so compiles sooner."""
    with jax.default_device(jax.devices("cpu")[0]):
        return measure.oracle(workload, ORACLE_SAMPLES)


def _compare(name: str, builds: Mapping[str, Future[measure.Compiled]], exact: Any) -> list[str]:
    programs, results = {}, {}
    for label, build in builds.items():
        try:
            results[label], programs[label] = jax.device_get(build.result().run()), build.result()
        except jax.errors.JaxRuntimeError as error:
            measure.out_of_memory(error)
    exact = exact or next((y for label, y in results.items() if label.startswith("peer float32")), None)
    seconds = measure.best_seconds(programs, ROUNDS)
    best = lambda start: min(
        (x for x in seconds if x.startswith(start)), key=seconds.__getitem__, default=None
    )
    ours, theirs = [*map(best, OURS)], [best(f"peer {label}") for label in THEIRS]

    def error(label: str | None) -> str:
        if not label or not exact:
            return "-"
        if "TF32" in label:
            return f"{measure.median_errors(results[label], exact)[-1]:.1e}"
        return f"{measure.checked_errors(f'{name}: {label}', results[label], exact)[-1]:.1e}"

    sides = ours, theirs
    return [
        ", ".join(f"{seconds[x] / seconds[ours[0]]:.2f}" if x and ours[0] else "-" for x in theirs),
        *(", ".join(f"{1e3 * seconds[x]:.1f}" if x else "no memory" for x in side) for side in sides),
        *(", ".join(map(error, side)) for side in sides),
    ]


def _work(name: str, walkers: int, parent: Connection) -> None:
    """Reports when it has compiled, waits for its turn, and sends its row."""
    job = _job(name, walkers)
    wanted = {label: (job.ours(kernels), precision) for label, (precision, kernels) in OURS.items()}
    wanted |= {f"peer {x} {i}": (peer, THEIRS[x]) for x in THEIRS for i, peer in enumerate(job.peers)}
    with ThreadPoolExecutor() as pool:
        builds = {x: pool.submit(measure.build, fn, job.workload, how) for x, (fn, how) in wanted.items()}
        oracle = pool.submit(_oracle, job.workload) if job.has_oracle else None
    parent.send("compiled")
    parent.recv()
    parent.send(_compare(name, builds, oracle and oracle.result()))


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
    known = [*WORKLOADS, *training.WORKLOADS, *NEIGHBOUR_WORKLOADS]
    if unknown := set(_NAMES.value) - set(known):
        raise app.UsageError(f"Unknown models {sorted(unknown)}. Choose from {', '.join(known)}.")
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
