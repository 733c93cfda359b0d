"""Plots the time of one sample against the number of electrons and of sites."""

from typing import Any

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from absl import app, flags
from flax import nnx
from jax.experimental import sparse

import flaxlap
from benchmarks import measure
from benchmarks.workloads import FermiNet, Psiformer, SpinTree, Workload, normal

_PLOT = flags.DEFINE_string("plot", "scaling.png", "Where to save the plot.")
_ELECTRONS = flags.DEFINE_list("electrons", ["8", "20", "48"], "The sizes of the molecules.")
_SITES = flags.DEFINE_list("sites", ["128", "1024", "8192"], "The sizes of the spin rings, as powers of two.")


def ring(sites: int) -> Workload:
    """W couples each coordinate of a site to the same coordinate of the next."""
    size = 3 * sites
    bonds = np.stack([np.arange(size), (np.arange(size) + 3) % size], 1)
    weights: Any = sparse.BCOO((jnp.ones(size), jnp.asarray(bonds)), shape=(size, size))
    return Workload(SpinTree(nnx.Rngs(0)), 0.3 * normal(1, sites, 3), weights)


def main(_: list[str]) -> None:
    electrons, sites = [*map(int, _ELECTRONS.value)], [*map(int, _SITES.value)]
    series = {
        "FermiNet": {n: Workload(FermiNet(n, nnx.Rngs(0)), normal(4, n, 3)) for n in electrons},
        "Psiformer": {n: Workload(Psiformer(n, nnx.Rngs(0)), normal(4, n, 3)) for n in electrons},
        "tree, nearest-neighbour W": {n: ring(n) for n in sites},
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    rows = []
    for name, workloads in series.items():
        programs = {
            str(n): measure.build(measure.ours(flaxlap.chunked_vmap), w) for n, w in workloads.items()
        }
        seconds = measure.best_seconds(programs, rounds=5)
        ms = [1e3 * seconds[str(n)] / len(workload.x) for n, workload in workloads.items()]
        for (size, program), time in zip(programs.items(), ms):
            memory = f"{program.temporary_bytes / 2**20:.0f}"
            rows.append(
                {"model": name, "size": size, "ms per sample": f"{time:.1f}", "temporary MiB": memory}
            )
        (right if name.startswith("tree") else left).loglog(list(workloads), ms, "o-", label=name)
    for axes, label, sizes in ((left, "electrons", electrons), (right, "sites", sites)):
        axes.set(xlabel=label, ylabel="ms per sample")
        axes.set_xticks(sizes, labels=[*map(str, sizes)])
        axes.set_xticks([], minor=True)
        axes.legend()
    figure.savefig(_PLOT.value, dpi=100)
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
