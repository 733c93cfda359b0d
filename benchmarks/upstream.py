"""Times the kinetic energy of other projects' unmodified models, beside folx and their own Laplacians.

python -m benchmarks.upstream --ferminet=PATH --jaqmc=PATH [--models=psiformer,solid]

The paths are clones of google-deepmind/ferminet and bytedance/jaqmc, whose dependencies are installed.
"""

import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import flaxlap
from benchmarks import measure
from benchmarks.upstream_workloads import MODELS, Energy, Model

# For each project: its flag, and where a clone has its package.
_CLONES = {
    "ferminet": (flags.DEFINE_string("ferminet", None, "A clone of google-deepmind/ferminet."), "ferminet"),
    "jaqmc": (flags.DEFINE_string("jaqmc", None, "A clone of bytedance/jaqmc."), "src/jaqmc"),
}
_NAMES = flags.DEFINE_list("models", None, f"Any of {', '.join(MODELS)}. By default, all of the clones'.")
_ELECTRONS = flags.DEFINE_integer("electrons", 14, "The number of electrons.", lower_bound=2)
_WALKERS = flags.DEFINE_integer("walkers", 8, "The number of walkers.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 15, "The timed runs of each program, of which the best counts.")


def _with_folx(log_psi: Energy, threshold: int) -> Energy:
    import folx

    def energy(params: Any, x: jax.Array) -> jax.Array:
        out = folx.forward_laplacian(functools.partial(log_psi, params), threshold)(x)
        return -(out.laplacian + jnp.sum(out.jacobian.dense_array**2)) / 2

    return energy


def _in_turn(energy: Energy, in_axes: Any) -> Energy:
    return lambda params, x: jax.lax.map(functools.partial(energy, params), x)


def compare(name: str, model: Model) -> dict[str, str]:
    x = jax.random.normal(jax.random.key(2), (_WALKERS.value, *model.shape))

    def build(mapping: Callable[..., Any], energy: Energy) -> measure.Compiled:
        return measure.compiled(mapping(energy, (None, 0)), model.params, x)

    # Everyone gets both the whole batch and chunks. The peers' chunks are single walkers.
    programs = {
        "flaxlap vmap": build(jax.vmap, model.ours),
        "flaxlap chunks": build(flaxlap.chunked_vmap, model.ours),
    }
    peers = {"own": model.own} | {f"folx {n}": _with_folx(model.log_psi, n) for n in (0, 6)}
    for label, energy in peers.items():
        programs |= {f"{label} vmap": build(jax.vmap, energy), f"{label} chunks": build(_in_turn, energy)}

    expected = [np.asarray(programs["own vmap"].run())]
    errors = {  # the peers' own rounding can exceed the limit
        label: measure.checked_errors(f"{name}: {label}", [programs[label].run()], expected)[0]
        for label in ("flaxlap vmap", "flaxlap chunks")
    }
    ms = {label: 1e3 * seconds for label, seconds in measure.best_seconds(programs, _ROUNDS.value).items()}
    best = min(time for label, time in ms.items() if not label.startswith("flaxlap"))
    return {
        "model": name,
        "best peer / flaxlap (vmap, chunks)": ", ".join(f"{best / ms[x]:.2f}" for x in [*ms][:2]),
        **{f"{who} ms": f"{ms[f'{who} vmap']:.1f}, {ms[f'{who} chunks']:.1f}" for who in ("flaxlap", *peers)},
        "difference from own": f"{errors['flaxlap vmap']:.1e}",
    }


def main(_: list[str]) -> None:
    given = {
        project: pathlib.Path(flag.value, package)
        for project, (flag, package) in _CLONES.items()
        if flag.value
    }
    for project, package in given.items():
        if not package.is_dir():
            raise app.UsageError(f"There is no folder {package}. Give --{project} the root of a clone.")
        sys.path.insert(0, str(package.parent))
    available = [name for name, (project, _) in MODELS.items() if project in given]
    names = _NAMES.value or available
    if not names or set(names) - set(available):
        known = ", ".join(f"{name} (--{project})" for name, (project, _) in MODELS.items())
        raise app.UsageError(f"Give the path of a clone for each model. The models are {known}.")
    rows = []
    for name in names:
        rows.append(compare(name, MODELS[name][1](_ELECTRONS.value)))
        logging.info("%s", " | ".join(rows[-1].values()))
    print(f"{measure.machine(measure.peak_gflops())}\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
