"""Times a training step on residuals as their authors write them, under `one_pass`, and ported by hand.

python -m benchmarks.residuals [--workloads=cavity,darcy]
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from flax import nnx

import flaxlap
from benchmarks import measure
from benchmarks.residual_workloads import RESIDUALS, Residual
from benchmarks.workloads import Workload

_NAMES = flags.DEFINE_list("workloads", list(RESIDUALS), f"Any of {', '.join(RESIDUALS)}.")
_POINTS = flags.DEFINE_integer("points", None, "At most so many points, for a quick look.")
_ROUNDS = flags.DEFINE_integer("rounds", 9, "The timed runs of each program, of which the best counts.")


def step(residual: Callable[..., jax.Array]) -> measure.Method:
    """Makes the value and the gradient of the mean squared residual."""

    def loss(model: nnx.Module, points: jax.Array) -> jax.Array:
        return jnp.mean(jax.vmap(residual, in_axes=(None, 0))(model, points) ** 2)

    return lambda model, points, _: jax.tree.leaves(jax.value_and_grad(loss)(model, points))


def compare(name: str, problem: Residual) -> dict[str, str]:
    workload = Workload(problem.model, problem.x[: _POINTS.value])
    residuals = {"plain": problem.written, "ported": problem.ported}
    residuals["one_pass"] = flaxlap.one_pass(problem.written)
    programs = {}
    for label, residual in residuals.items():
        # Each program is traced from cold caches, so that none profits from the one before it.
        jax.clear_caches()
        programs[label] = measure.build(step(residual), workload)

    results = {label: np.concatenate([y.ravel() for y in own.run()]) for label, own in programs.items()}
    for label, result in results.items():
        error = np.linalg.norm(result - results["plain"]) / np.linalg.norm(results["plain"])
        if not error < measure.MAX_ERROR:
            sys.exit(f"{name}: {label} is off by {error}")

    # Whatever runs right after the plain program pays for the memory that it has freed, so that runs apart.
    seconds = measure.best_seconds({"plain": programs["plain"]}, _ROUNDS.value)
    seconds |= measure.best_seconds(
        {label: programs[label] for label in ("ported", "one_pass")}, _ROUNDS.value
    )
    return {
        "workload": name,
        "plain / `one_pass`": f"{seconds['plain'] / seconds['one_pass']:.2f}",
        "ported / `one_pass`": f"{seconds['ported'] / seconds['one_pass']:.2f}",
        "ms (plain, ported, `one_pass`)": ", ".join(f"{1e3 * own:.1f}" for own in seconds.values()),
        "trace + compile s": ", ".join(f"{own.build_seconds:.1f}" for own in programs.values()),
        "temporary MiB": ", ".join(f"{own.temporary_bytes / 2**20:.0f}" for own in programs.values()),
    }


def main(_: list[str]) -> None:
    unknown = set(_NAMES.value) - set(RESIDUALS)
    if unknown:
        raise app.UsageError(f"Unknown workloads {sorted(unknown)}. Choose from {', '.join(RESIDUALS)}.")
    rows = []
    for name in _NAMES.value:
        rows.append(compare(name, RESIDUALS[name]()))
        logging.info("%s", " | ".join(rows[-1].values()))
    print(f"{measure.machine(measure.peak_gflops())}\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
