"""Emulates tensor cores on the CPU, and reports the error of the local kinetic energy under each precision.

python -m benchmarks.presets

Each operand is split into terms of the narrow type, whose products are exact in float32 and are summed in it.
A tensor core also truncates its running sum, which is not emulated.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import app, flags
from flax import nnx
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import flaxlap
from benchmarks import measure
from benchmarks.workloads import WORKLOADS
from flaxlap._src.passes import presets

_NAMES = flags.DEFINE_list("molecules", ["ferminet_14", "psiformer_14"], "The workloads.")
_SAMPLES = flags.DEFINE_integer("samples", 16, "The walkers.")

# The bits of the narrow type's mantissa, and the terms of each operand.
ARITHMETIC = {"BF16_BF16_F32_X6": (7, 3), "TF32_TF32_F32_X3": (10, 2), "tensorfloat32": (10, 1)}

Product = Callable[[jax.Array, jax.Array], jax.Array]


def _terms(x: jax.Array, bits: int, count: int) -> list[jax.Array]:
    head = lax.reduce_precision(x, 8, bits)
    return [head, *_terms(x - head, bits, count - 1)] if count > 1 else [head]


def emulated(name: str, product: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    bits, count = ARITHMETIC[name]
    left, right = _terms(a, bits, count), _terms(b, bits, count)
    smallest_first = [(i, order - i) for order in reversed(range(count)) for i in range(order + 1)]
    return functools.reduce(lax.add, (product(left[i], right[j]) for i, j in smallest_first))


def _emulate_products() -> None:
    """From now on the CPU lowers a product that is not at full precision as its emulation."""
    stock, exact = jax._src.interpreters.mlir._platform_specific_lowerings["cpu"], Primitive("exact_product")
    exact.def_abstract_eval(lambda *avals, **params: lax.dot_general_p.abstract_eval(*avals, **params)[0])
    rule = stock[lax.dot_general_p].rule
    mlir.register_lowering(exact, rule)

    def product(a: jax.Array, b: jax.Array, *, precision: Any, **params: Any) -> jax.Array:
        full = functools.partial(exact.bind, precision=(lax.Precision.HIGHEST,) * 2, **params)
        name = "tensorfloat32" if precision == (lax.Precision.HIGH,) * 2 else getattr(precision, "name", "")
        return emulated(name, full, a, b) if name in ARITHMETIC else full(a, b)

    mlir.register_lowering(lax.dot_general_p, mlir.lower_fun(product, multiple_results=False), platform="cpu")


def _kinetic(model: nnx.Module, x: jax.Array, _: None) -> jax.Array:
    return jax.lax.map(flaxlap.operators.kinetic_energy(model, kernels="xla"), x)


def main(_: list[str]) -> None:
    _emulate_products()
    rows = []
    for name in _NAMES.value:
        workload = WORKLOADS[name]()
        workload = workload._replace(x=workload.x[: _SAMPLES.value])
        _, gradient, laplacian = measure.oracle(workload, _SAMPLES.value)
        exact, row = -(laplacian + (gradient**2).sum((1, 2))) / 2, {"workload": name}
        for precision in ("float32", *ARITHMETIC):
            with mock.patch.object(presets, "PLATFORM", "cpu"):
                error = abs(np.asarray(measure.build(_kinetic, workload, precision).run()) - exact)
            row[precision] = f"{1e3 * np.median(error):.2g}, {np.median(error / abs(exact)):.1e}"
        rows.append(row)
    print(f"The median error in mHa, and the median relative error:\n\n{measure.table(rows)}")


if __name__ == "__main__":
    app.run(main)
