"""Times one PINN training step, the gradient of a Laplacian loss, beside folx and nested autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

import flaxlap
from benchmarks import measure
from benchmarks.workloads import WORKLOADS


def step(method: measure.Method) -> measure.Method:
    return jax.grad(lambda model, x, w: jnp.mean((method(model, x, w)[2] - 1) ** 2))


def by_hessian(model: Any, x: jax.Array, _: Any) -> Any:
    return None, None, jax.vmap(lambda point: jnp.trace(jax.hessian(model)(point)))(x)


def main(_: list[str]) -> None:
    methods = {
        "flaxlap": [measure.ours(jax.vmap), measure.ours(flaxlap.chunked_vmap)],
        "folx": [measure.with_folx(0), measure.with_folx(0, measure.FOLX_CHUNKS)],
        "nested autodiff": [by_hessian, measure.nested_autodiff],
    }
    rows = []
    for name in ("pinn_3", "pinn_1000"):
        workload = WORKLOADS[name]()
        programs = {
            f"{label} {i}": measure.build(step(m), workload)
            for label in methods
            for i, m in enumerate(methods[label])
        }
        first, *others = (
            np.concatenate([g.ravel() for g in jax.tree.leaves(p.run())]) for p in programs.values()
        )
        for gradient in others:
            np.testing.assert_allclose(gradient, first, atol=1e-3 * np.abs(first).max())
        seconds = measure.best_seconds(programs, rounds=5)
        best = {
            f"{label} ms": f"{1e3 * min(seconds[f'{label} {i}'] for i in range(2)):.0f}" for label in methods
        }
        rows.append({"workload": name} | best)
    print(measure.table(rows))


if __name__ == "__main__":
    app.run(main)
