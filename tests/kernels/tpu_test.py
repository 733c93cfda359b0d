"""The Pallas kernel: interpreted against the reference, and exported. Neither needs a TPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap._src.kernels.dense import dense, tpu
from flaxlap._src.kernels.runtime.op import Site
from tests.kernels import cases

CASES = {name: case for name, case in cases.CASES.items() if case[0] is dense and "gram" not in case[2]}
CASES["several_tiles"] = (dense, dict(k=2, r=150, f=5, o=300), "laplacian first second diagonal:r")
KERNELS = ("kernel", "side_kernel", "residual_scale")


def is_exported_with_kernel(fn, *args):
    with jax.enable_x64(False):
        return "tpu_custom_call" in jax.export.export(jax.jit(fn), platforms=["tpu"])(*args).mlir_module()


@pytest.mark.parametrize(
    ("case", "batch", "shared"),
    [
        *((case, (2,), KERNELS) for case in CASES),
        ("dense_everything", (), ()),
        ("dense_everything", (2, 3), (*KERNELS, "jacobian")),
        ("dense_scaled_residual", (2,), ()),
    ],
)
def test_interpreted_and_exported(case, batch, shared):
    op, arrays = cases.operands(CASES[case], np.float32, batch, shared)
    operands = [x[(None,) * len(batch)] if name in shared else x for name, x in arrays.items()]
    actual = jax.jit(functools.partial(tpu.run, Site(op, (*arrays,), "native", len(batch)), interpret=True))(
        *operands
    )
    cases.assert_agree(actual, cases.reference(op, arrays, len(batch), shared), np.float32)
    assert is_exported_with_kernel(
        cases.mapped(functools.partial(op, "native"), arrays, len(batch), shared), arrays
    )


@pytest.mark.parametrize("kernels", ["native", "auto"])
def test_a_model_gets_the_kernel_only_if_asked(kernels):
    kernel = np.ones((128, 128), np.float32)
    jet = flaxlap.forward_laplacian(
        lambda x: jnp.tanh(jnp.tanh(x @ kernel[:3]) @ kernel).sum(), kernels=kernels
    )
    assert is_exported_with_kernel(jax.vmap(jet), np.ones((64, 3), np.float32)) == (kernels == "native")
