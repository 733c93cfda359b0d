"""Times a full W beside the identity, on dense networks."""

import jax
from absl import app
from flax import nnx

import flaxlap
from benchmarks import measure
from benchmarks.workloads import Pinn, Workload, normal

WIDTH, DEPTH = 128, 4
# By the number of inputs. With a full W the pass restarts at the first layer from 1.2 times the width on.
BATCHES = {3: 4096, 32: 512, 128: 128, 153: 128, 200: 64, 1000: 64}


def main(_: list[str]) -> None:
    rows = []
    for inputs, batch in BATCHES.items():
        model, x = Pinn(inputs, WIDTH, DEPTH, nnx.Rngs(0)), normal(batch, inputs)
        workloads = {
            "identity": Workload(model, x),
            "full": Workload(model, x, normal(inputs, inputs, seed=1)),
        }
        programs = {}
        for name, workload in workloads.items():
            exact = measure.oracle(workload, 4)
            for mapping in (jax.vmap, flaxlap.chunked_vmap):
                label = f"{name} {mapping.__name__}"
                programs[label] = measure.build(measure.ours(mapping), workload)
                measure.checked_errors(label, programs[label].run(), exact)
        seconds = measure.best_seconds(programs, rounds=11)
        identity, full = (min(seconds[f"{name} vmap"], seconds[f"{name} chunked_vmap"]) for name in workloads)
        rows.append(
            {
                "inputs": inputs,
                "identity ms": f"{1e3 * identity:.1f}",
                "full W / identity": f"{full / identity:.2f}",
            }
        )
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
