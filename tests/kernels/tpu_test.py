"""The Pallas kernel: interpreted against the reference, and exported. Neither needs a TPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import flaxlap
from flaxlap._src.kernels.dense import dense, tpu
from flaxlap._src.kernels.runtime.op import Site
from tests.kernels import cases

CASES = {name: case for name, case in cases.CASES.items() if case[0] is dense and "gram" not in case[2]}
CASES["several_tiles"] = (dense, dict(k=2, r=150, f=5, o=300), "laplacian first second diagonal:r")
CASES["narrow_tiles"] = (dense, dict(k=1, r=70, f=2048, o=130), "laplacian")
KERNELS = ("kernel", "side_kernel", "residual_scale")


def is_exported_with_kernel(fn, *args):
    with jax.enable_x64(False):
        return "tpu_custom_call" in jax.export.export(jax.jit(fn), platforms=["tpu"])(*args).mlir_module()


@pytest.mark.parametrize(
    ("case", "batch", "shared"),
    [
        *((case, (2,), KERNELS) for case in CASES),
        ("dense_everything", (), ()),
        ("dense_everything", (2, 3), (*KERNELS, "first")),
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


@pytest.mark.parametrize("features", [1, 900, 1100, 2048, 3000])
def test_blocks_leave_a_third_of_the_vector_memory_for_spills(features, monkeypatch):
    """Pallas pads blocks to tiles of 8 x 128 and buffers each twice. The smallest TPUs have 16 MiB."""
    optional = "laplacian jacobian_offset laplacian_offset first second keep prescale diagonal residual"
    _, arrays = cases.operands((dense, dict(k=1, r=256, f=features, o=256), optional), np.float32)
    blocks, pallas_call = [], pallas.pallas_call

    def record(kernel, in_specs, out_specs, **options):
        blocks.extend(spec.block_shape[-2:] for spec in [*in_specs[0].values(), *out_specs])
        return pallas_call(kernel, in_specs=in_specs, out_specs=out_specs, **options)

    monkeypatch.setattr(pallas, "pallas_call", record)
    assert tpu.fits({name: x.shape for name, x in arrays.items()})
    jax.eval_shape(functools.partial(tpu.run, Site(dense, (*arrays,), "native")), *arrays.values())
    padded = np.ceil(np.array(blocks) / [8, 128]) * [8, 128]
    assert 2 * 4 * padded.prod(1).sum() <= 2 / 3 * 2**24
    assert not tpu.fits(dict(jacobian=(1, 256, 8192), kernel=(8192, 256)))


@pytest.mark.parametrize("kernels", ["native", "auto"])
def test_a_model_gets_the_kernel_only_if_asked(kernels):
    kernel = np.ones((128, 128), np.float32)
    jet = flaxlap.forward_laplacian(
        lambda x: jnp.tanh(jnp.tanh(x @ kernel[:3]) @ kernel).sum(), kernels=kernels
    )
    assert is_exported_with_kernel(jax.vmap(jet), np.ones((64, 3), np.float32)) == (kernels == "native")
