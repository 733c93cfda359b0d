"""Times each form of W beside what it should match.

python -m benchmarks.weights [--forms=full,structured,low_rank]
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from absl import app, flags
from flax import nnx
from jax.experimental import sparse

import flaxlap
from benchmarks import measure
from benchmarks.workloads import Pinn, Psiformer, Workload, normal

WIDTH, DEPTH = 128, 4
# By the number of inputs. With a full W the pass restarts at the first layer from 1.2 times the width on.
BATCHES = {3: 4096, 32: 512, 128: 128, 153: 128, 200: 64, 1000: 64}


def full() -> list[dict[str, object]]:
    """On dense networks, beside the identity."""
    rows: list[dict[str, object]] = []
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
    return rows


def _report(programs: dict[str, measure.Compiled], name: str) -> list[dict[str, object]]:
    seconds = measure.best_seconds(programs, rounds=11)
    first = next(iter(seconds.values()))
    return [
        {
            name: label,
            "ms": f"{1e3 * seconds[label]:.1f}",
            "ratio": f"{seconds[label] / first:.2f}",
            "temporary MiB": f"{x.temporary_bytes / 2**20:.0f}",
        }
        for label, x in programs.items()
    ]


def structured() -> list[dict[str, object]]:
    """Blocks and scattered entries on an attention model, sparse and in full."""
    model, x, blocks = Psiformer(14, nnx.Rngs(0), 128, 2), normal(16, 14, 3), normal(14, 3, 3, seed=1)
    blocks = blocks @ blocks.mT  # They are positive, as a mass matrix or a covariance is.
    matrices = {
        "blocks": scipy.linalg.block_diag(*blocks),
        "20%": normal(42, 42, seed=2) * (normal(42, 42, seed=3) > 0.84),
    }
    forms = {"identity": None, "`BlockDiagonal`": flaxlap.BlockDiagonal(blocks)}
    for name, matrix in matrices.items():
        forms |= {f"{name}, dense": matrix, f"{name}, sparse": sparse.BCOO.fromdense(matrix)}
    return _report(
        {name: measure.build(measure.ours(jax.vmap), Workload(model, x, w)) for name, w in forms.items()}, "W"
    )


def low_rank(size: int = 10_000, rank: int = 16) -> list[dict[str, object]]:
    """A Laplacian and a training step along a few directions in many dimensions."""
    workload = Workload(
        Pinn(size, WIDTH, DEPTH, nnx.Rngs(0)), normal(128, size), normal(size, rank, seed=1) / rank**0.5
    )

    def by_jvps(model: nnx.Module, x: jax.Array, factor: jax.Array) -> jax.Array:
        second = lambda v: jax.jvp(lambda y: jax.jvp(model, [y], [v])[1], [x], [v])[1]
        return jax.vmap(second, 1)(factor).sum()

    methods = {
        "`LowRank`": lambda model, x, b: (
            flaxlap.forward_laplacian(model, weights=flaxlap.LowRank(b))(x).laplacian
        ),
        "`f(x + B @ s)`": lambda model, x, b: (
            flaxlap.forward_laplacian(lambda s: model(x + b @ s))(jnp.zeros(rank)).laplacian
        ),
        "nested `jvp`": by_jvps,
    }
    mapped = {name: jax.vmap(fn, (None, 0, None)) for name, fn in methods.items()}
    forward = {name: measure.build(fn, workload) for name, fn in mapped.items()}
    for name, program in forward.items():
        measure.checked_errors(name, [program.run()], [np.asarray(forward["nested `jvp`"].run())])
    step = lambda fn: jax.grad(lambda *args: jnp.mean(fn(*args) ** 2))
    training = {f"{name}, training": measure.build(step(fn), workload) for name, fn in mapped.items()}
    return _report(forward, "method") + _report(training, "method")


FORMS = {"full": full, "structured": structured, "low_rank": low_rank}
_NAMES = flags.DEFINE_list("forms", list(FORMS), "The tables to make.")


def main(_: list[str]) -> None:
    for name in _NAMES.value:
        print(f"{measure.table(FORMS[name]())}\n")


if __name__ == "__main__":
    app.run(main)
