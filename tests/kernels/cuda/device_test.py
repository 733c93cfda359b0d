"""What only a GPU can show. ops_test.py has the tests that all back ends share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from benchmarks.workloads import FermiNet, Psiformer
from flaxlap._src.kernels.attention import attention
from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.norm import layer_norm
from flaxlap._src.kernels.slogdet import slogdet
from tests.kernels import cases
from tests.kernels.cuda import shapes

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("case", shapes.CASES)
def test_kernel_matches_reference(case):
    op, arrays = cases.operands(shapes.CASES[case], np.float32, (37,))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(cases.reference(op, arrays, 1))
    for dtype in (np.float32, np.float64):
        operands = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}
        lowered = cases.mapped(functools.partial(op, "native"), operands, 1).lower(operands)
        assert f"custom_call @flaxlap_{op.name}" in lowered.as_text()
        cases.assert_agree(lowered.compile()(operands), expected, dtype)


@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize("network", [FermiNet, Psiformer])
def test_auto_uses_the_kernels_and_matches_xla(network):
    model, x = network(6, nnx.Rngs(0), 32, 2, 2, 2), np.random.default_rng(0).normal(size=(5, 6, 3))
    jet = lambda kernels: jax.jit(jax.vmap(flaxlap.forward_laplacian(model, kernels=kernels)))
    lowered = jet("auto").lower(x)
    assert "custom_call @flaxlap_slogdet" in lowered.as_text()
    for actual, expected in zip(lowered.compile()(x), jet("xla")(x)):
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)


# The Jacobians of two samples have 2^31 items, so those of the third lie wholly past that.
HUGE = {
    "elementwise": (elementwise, dict(k=2**10, r=2**12, o=256), "second"),
    "layer_norm": (layer_norm, dict(k=2**10, r=2**12, o=256), ""),
    "attention": (attention, dict(k=2**8, h=2**12, n=16, m=16, d=4, e=64), ""),
    "slogdet": (slogdet, dict(k=2**10, g=2**12, n=16), ""),
}


def test_past_2_to_the_31_items():
    """One test for all ops, so that parallel workers never hold several such arrays."""
    memory = jax.devices()[0].memory_stats()
    if memory and memory.get("bytes_limit", np.inf) < 28e9:
        pytest.skip("needs 28 GB of device memory")
    for case in HUGE.values():
        check_last_slot(*case)


def check_last_slot(op, sizes, optional):
    """Repeats one slot, and compares the last slot of the last sample with a call of that size."""
    _, one = cases.operands((op, sizes | dict(k=1), optional), np.float32)
    slotted = [name for name in one if "jacobian" in name]

    @jax.jit
    def last_slot(one):
        factors = jnp.linspace(0, 1, 3 * sizes["k"], dtype=np.float32).reshape(3, -1)
        huge = {
            name: jnp.expand_dims(factors, range(2, one[name].ndim + 1)) * one[name][0] for name in slotted
        }
        results = jax.vmap(lambda own: op("native", **one | own))(huge)
        return results[-2][-1, -1]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(cases.reference(op, one)[-2][0])
    cases.assert_agree([last_slot(one)], [expected], np.float32)
