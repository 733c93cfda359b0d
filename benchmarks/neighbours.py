"""Times models whose neighbour lists are found at run time: beside folx, and against their size.

python -m benchmarks.neighbours [--workloads=edges_160] [--electrons=80,160]
"""

import jax
from absl import app, flags, logging

from benchmarks import measure
from benchmarks.neighbour_workloads import NEIGHBOUR_WORKLOADS, finite_range, without_determinant

_NAMES = flags.DEFINE_list("workloads", list(NEIGHBOUR_WORKLOADS), "Those to time beside folx.")
_ELECTRONS = flags.DEFINE_list("electrons", ["160", "320", "640"], "The sizes to time alone.")


def beside_folx(name: str) -> dict[str, str]:
    workload = NEIGHBOUR_WORKLOADS[name]()
    ours, theirs = (
        measure.build(method, workload) for method in (measure.ours(jax.vmap), measure.with_folx(6))
    )
    measure.checked_errors(name, ours.run(), [*map(jax.device_get, theirs.run())])
    own, other = (
        measure.best_seconds({"own": ours}, 9)["own"],
        measure.best_seconds({"folx": theirs}, 1)["folx"],
    )
    return {
        "workload": name,
        "folx / flaxlap": f"{other / own:.1f}",
        "flaxlap ms": f"{1e3 * own:.0f}",
        "temporary MiB (flaxlap, folx)": ", ".join(
            f"{x.temporary_bytes / 2**20:.0f}" for x in (ours, theirs)
        ),
    }


def at_size(electrons: int) -> dict[str, str]:
    row = {"electrons": str(electrons)}
    for spelling in ("nearest", "edges"):
        whole = finite_range(electrons, spelling)
        local = without_determinant(whole)
        programs = {
            "ms": measure.build(measure.ours(jax.vmap), whole),
            "no determinant": measure.build(measure.ours(jax.vmap), local),
            "its value alone": measure.build(lambda model, x, _: jax.vmap(model)(x), local),
        }
        times = measure.best_seconds(programs, 3)
        row[f"{spelling}: {', '.join(times)}"] = ", ".join(f"{1e3 * x:.1f}" for x in times.values())
    return row


def main(_: list[str]) -> None:
    for row_of, keys in ((beside_folx, _NAMES.value), (at_size, map(int, _ELECTRONS.value))):
        rows = []
        for key in keys:
            rows.append(row_of(key))
            logging.info("%s", rows[-1])
        print(f"{measure.table(rows)}\n" if rows else "")


if __name__ == "__main__":
    app.run(main)
