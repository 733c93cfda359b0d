"""Times one training step, the value and gradient of a mean squared residual, beside the alternatives.

python -m benchmarks.training [--workloads=flow_64,biharmonic_64]
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from flax import nnx
from jax.experimental.jet import jet

import flaxlap
from benchmarks import measure, training_workloads
from benchmarks.training_workloads import LAPLACIAN_TRAINING, OPERATOR_TRAINING, Pde, Training
from benchmarks.workloads import Workload

WORKLOADS = LAPLACIAN_TRAINING | OPERATOR_TRAINING

_NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), f"Any of {', '.join(WORKLOADS)}.")
_CHUNKS = flags.DEFINE_list("chunks", ["1", "8", "32"], "The numbers of chunks that each alternative tries.")
_POINTS = flags.DEFINE_integer("points", None, "At most so many points, for a quick look.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "The timed runs of each program, of which the best counts.")

# The operations of the matrix products that no method can avoid, forward and backward.
FLOOR_GFLOP = {
    **{"flow_64": 1.21, "poisson_3": 6.04, "poisson_100": 7.7, "flow_gated": 9.66},
    **{"allen_cahn_gated": 9.66, "elasticity_64": 1.81, "kuramoto_128": 3.62, "biharmonic_64": 2.72},
}

# (model, point) -> the values of the equation's operators
Operators = Callable[[nnx.Module, jax.Array], Sequence[jax.Array]]


def ours(pde: Pde, kernels: str = "auto") -> Operators:
    if by_jet := pde.by_jet:
        return lambda model, z: by_jet(*flaxlap.forward_laplacian(model, kernels=kernels)(z))
    return lambda model, z: flaxlap.derivatives(
        model, pde.operators(*flaxlap.partials(len(z))), kernels=kernels
    )(z)


def taylor_tower(
    f: Callable[[jax.Array], jax.Array], z: jax.Array, direction: Sequence[float], order: int
) -> tuple[jax.Array, ...]:
    series = [jnp.asarray(direction, z.dtype), *[jnp.zeros_like(z)] * (order - 1)]
    value, derivatives = jet(lambda y: f(y), (z,), (series,))
    return value, *derivatives


def alternatives(pde: Pde) -> dict[str, Operators]:
    found: dict[str, Operators] = {"nested jvp": functools.partial(pde.by_towers, training_workloads.tower)}
    if not (by_jet := pde.by_jet):
        return found | {"jet": functools.partial(pde.by_towers, taylor_tower)}
    import folx

    def with_folx(model: nnx.Module, z: jax.Array) -> Sequence[jax.Array]:
        out = folx.forward_laplacian(lambda y: model(y))(z)
        return by_jet(out.x, out.jacobian.dense_array.T, out.laplacian)

    return found | {"folx": with_folx}


def step(pde: Pde, operators: Operators, chunks: int | None) -> measure.Method:
    """Sums gradients over `chunks` chunks; None stands for `chunked_mean`."""

    def loss(model: nnx.Module, x: jax.Array) -> jax.Array:
        one = lambda z: jnp.mean(pde.residual(*operators(model, z)) ** 2)
        return flaxlap.chunked_mean(one)(x) if chunks is None else jnp.mean(jax.vmap(one)(x))

    def method(model: nnx.Module, x: jax.Array, _: None) -> list[jax.Array]:
        of_chunk = lambda x: jax.tree.leaves(jax.value_and_grad(loss)(model, x))
        if chunks in (None, 1):
            return of_chunk(x)
        parts = x.reshape(math.gcd(chunks, len(x)), -1, *x.shape[1:])
        zeros = [jnp.zeros_like(y) for y in [x[0, 0], *jax.tree.leaves(model)]]
        totals, _ = jax.lax.scan(lambda totals, x: ([*map(jnp.add, totals, of_chunk(x))], None), zeros, parts)
        return [total / len(parts) for total in totals]

    return method


def compare(name: str, training: Training, peak: float) -> dict[str, str]:
    pde, workload = training.pde, Workload(training.model, training.x[: _POINTS.value])
    methods = {"vmap": step(pde, ours(pde), 1), "chunked_mean": step(pde, ours(pde), None)}
    others = alternatives(pde)
    methods |= {f"{label}, {n}": step(pde, others[label], int(n)) for label in others for n in _CHUNKS.value}
    programs = {label: measure.build(method, workload) for label, method in methods.items()}

    found = {label: np.concatenate([y.ravel() for y in program.run()]) for label, program in programs.items()}
    expected = found[f"nested jvp, {_CHUNKS.value[0]}"]
    for label, gradient in found.items():
        if not (error := np.linalg.norm(gradient - expected) / np.linalg.norm(expected)) < measure.MAX_ERROR:
            sys.exit(f"{name}: {label} is off by {error}")

    ms = {label: 1e3 * seconds for label, seconds in measure.best_seconds(programs, _ROUNDS.value).items()}
    own = min("vmap", "chunked_mean", key=ms.__getitem__)
    bests = [min((label for label in ms if label.startswith(other)), key=ms.__getitem__) for other in others]
    best = min(bests, key=ms.__getitem__)
    compared = [programs[label] for label in ("vmap", "chunked_mean", best)]
    return {
        "workload": name,
        "best alternative / flaxlap": f"{ms[best] / ms[own]:.2f}",
        "flaxlap ms (vmap, `chunked_mean`)": f"{ms['vmap']:.1f}, {ms['chunked_mean']:.1f}",
        "alternatives (method, chunks: ms)": "; ".join(f"{label}: {ms[label]:.1f}" for label in bests),
        "floor / flaxlap": "-" if _POINTS.value else f"{1e3 * FLOOR_GFLOP[name] / peak / ms[own]:.0%}",
        "trace + compile s (vmap, `chunked_mean`, best)": ", ".join(
            f"{p.build_seconds:.1f}" for p in compared
        ),
        "temporary MiB (the same)": ", ".join(f"{p.temporary_bytes / 2**20:.0f}" for p in compared),
    }


def main(_: list[str]) -> None:
    if unknown := set(_NAMES.value) - set(WORKLOADS):
        raise app.UsageError(f"Unknown workloads {sorted(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    rows, peak = [], measure.peak_gflops()
    for name in _NAMES.value:
        rows.append(compare(name, WORKLOADS[name](), peak))
        logging.info("%s", " | ".join(rows[-1].values()))
    print(f"{measure.machine(peak)}\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
