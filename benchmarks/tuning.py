"""Times a workload with one cost constant at a quarter and at four times its value.

python -m benchmarks.tuning [--constants=MAX_TERMS,MAX_ADDS]
"""

from unittest import mock

import jax
import jax.numpy as jnp
from absl import app, flags, logging
from flax import nnx

import flaxlap
from benchmarks import measure, workloads
from benchmarks.workloads import Workload, normal
from flaxlap._src import tuning


def _ferminet() -> Workload:
    return Workload(workloads.FermiNet(14, nnx.Rngs(0), one=128, depth=2, dets=4), normal(32, 14, 3))


def _tree() -> Workload:
    return workloads.spin_tree(16, 256)


def _convolutions() -> Workload:
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(1, 8, (3, 3), rngs=rngs), jnp.tanh, nnx.Conv(8, 8, (3, 3), rngs=rngs), jnp.tanh
    return Workload(nnx.Sequential(*layers, jnp.sum), normal(4, 24, 24, 1))


def _pinn(inputs: int, depth: int) -> Workload:
    return Workload(workloads.Pinn(inputs, 128, depth, nnx.Rngs(0)), normal(64, inputs))


# A workload on which each constant decides something.
WORKLOADS = {
    **dict.fromkeys(["MAX_TERMS", "MAX_SELECTS", "MAX_SLICES", "MAX_ADDS", "LARGE_SUM"], _ferminet),
    **dict.fromkeys(["MAX_UNROLLED", "PADDING_ALLOWED", "COST_OF_A_PASS", "CHUNK_STEP"], _ferminet),
    **dict.fromkeys(["MAX_UNROLLED_BATCHED", "MAX_GROUP_MATRIX"], _tree),
    "MIN_FEATURES": _ferminet,
    "MAX_TAPS": _convolutions,
    "NARROWING": lambda: _pinn(256, 4),
    "PRODUCTS_AFTER_RESTART": lambda: _pinn(256, 3),
}
_NAMES = flags.DEFINE_list("constants", list(WORKLOADS), "The constants to vary.")


def main(_: list[str]) -> None:
    rows, compiled = [], {}
    for name in _NAMES.value:
        workload, programs = WORKLOADS[name](), {}
        for factor in (1, 1 / 4, 4):
            with mock.patch.object(tuning, name, type(value := getattr(tuning, name))(factor * value)):
                method = measure.ours(flaxlap.chunked_vmap)
                text = jax.jit(method).lower(*workload).as_text()
                if text not in compiled:  # most changes leave most programs as they are
                    compiled[text] = measure.build(method, workload)
                programs[str(factor)] = compiled[text]
        seconds = measure.best_seconds(programs, rounds=15)
        ratio = lambda key, own=programs, times=seconds: (
            "same program" if own[key] is own["1"] else f"{times[key] / times['1']:.2f}"
        )
        rows.append({"constant": name, "time at a quarter": ratio("0.25"), "at four times": ratio("4")})
        logging.info("%s", rows[-1])
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
