"""Times the workloads beside folx, and checks every result against a float64 oracle.

python -m benchmarks.run [--workloads=pinn_3,ferminet_14]
"""

from typing import Any

from absl import app, flags, logging

import flaxlap
from benchmarks import measure, spellings
from benchmarks.workloads import WORKLOADS, Workload, normal

EVERYTHING = WORKLOADS | spellings.WORKLOADS

_NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), f"Any of {', '.join(EVERYTHING)}.")
_BATCH = flags.DEFINE_integer("batch", None, "The number of samples, in place of each workload's own.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "The timed runs of each program, of which the best counts.")
_SAMPLES = flags.DEFINE_integer("oracle_samples", 32, "How many samples are checked against the oracle.")
_XLA = flags.DEFINE_bool("xla", True, 'Whether to time kernels="xla" too.')
_NESTED = flags.DEFINE_bool("nested", True, "Whether to report the error of nested autodiff in float32.")

# The operations of the matrix products that no method can avoid, for each workload's own batch.
FLOOR_GFLOP = {
    **{"node_mlp": 2.2, "pinn_3": 2.1, "pinn_1000": 0.8, "spin_tree_256": 3.0},
    **{"ferminet_14": 12.2, "ferminet_42": 18.6, "psiformer_14": 49.6, "psiformer_42": 64.8},
}


def compare(name: str, workload: Workload, peak: float) -> dict[str, Any]:
    methods = measure.contenders(name)
    if _XLA.value:
        methods["xla"] = measure.ours(flaxlap.chunked_vmap, "xla")
    programs = {label: measure.build(method, workload) for label, method in methods.items()}

    exact = measure.oracle(workload, _SAMPLES.value)
    errors = {}
    for label, program in programs.items():
        # folx's Laplacian has no W, so only its value and gradient can be checked then.
        checked = exact[:2] if "folx" in label and workload.weights is not None else exact
        errors[label] = measure.checked_errors(f"{name}: {label}", program.run(), checked)
    nested = "-"
    if _NESTED.value:
        few = workload._replace(x=workload.x[: _SAMPLES.value])
        nested = f"{measure.median_errors(measure.build(measure.nested_autodiff, few).run(), exact)[2]:.1e}"

    ms = {label: 1e3 * seconds for label, seconds in measure.best_seconds(programs, _ROUNDS.value).items()}
    ours, theirs = min(ms["vmap"], ms["chunks"]), min(ms["folx vmap"], ms["folx chunks"])
    floor = None if _BATCH.value or name not in FLOOR_GFLOP else 1e3 * FLOOR_GFLOP[name] / peak
    # Without sparsity folx compiles sooner, and runs slower. This program is not run.
    plain = measure.build(measure.with_folx(0), workload)
    pair = programs["vmap"], programs["folx vmap"]
    return {
        "workload": name,
        "folx / flaxlap": f"{theirs / ours:.2f}",
        "flaxlap ms (vmap, chunks)": f"{ms['vmap']:.1f}, {ms['chunks']:.1f}",
        "folx ms (vmap, chunks)": f"{ms['folx vmap']:.1f}, {ms['folx chunks']:.1f}",
        '`kernels="xla"` ms': f"{ms['xla']:.1f}" if "xla" in ms else "-",
        "floor / flaxlap": "-" if floor is None else f"{floor / ours:.0%}",
        "trace + compile s (flaxlap, folx, folx at threshold 0)": ", ".join(
            f"{x.build_seconds:.1f}" for x in (*pair, plain)
        ),
        "temporary MiB (flaxlap, folx)": ", ".join(
            f"{program.temporary_bytes / 2**20:.0f}" for program in pair
        ),
        "Laplacian error (flaxlap, nested)": f"{errors['chunks'][2]:.1e}, {nested}",
    }


def main(_: list[str]) -> None:
    if unknown := set(_NAMES.value) - set(EVERYTHING):
        raise app.UsageError(f"Unknown workloads {sorted(unknown)}. Choose from {', '.join(EVERYTHING)}.")
    rows, peak = [], measure.peak_gflops()
    for name in _NAMES.value:
        workload = EVERYTHING[name]()
        if _BATCH.value:
            workload = workload._replace(x=workload.x.std() * normal(_BATCH.value, *workload.x.shape[1:]))
        rows.append(compare(name, workload, peak))
        logging.info("%s", " | ".join(rows[-1].values()))
    print(f"{measure.machine(peak)}\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
