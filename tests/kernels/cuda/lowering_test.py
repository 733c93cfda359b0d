"""The choice of kernel is made when a program is lowered, which needs no GPU."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

import flaxlap
from benchmarks.workloads import Psiformer
from flaxlap._src.kernels.runtime import library, self_check
from tests.kernels import cases
from tests.kernels.cuda import shapes

needs_library = pytest.mark.skipif(library.load("cuda") is None, reason="needs the CUDA kernel library")
real_check = self_check.obstacle


@pytest.fixture(autouse=True)
def kernels_pass_their_check(monkeypatch):
    """The self-check needs a GPU."""
    monkeypatch.setattr(self_check, "obstacle", lambda *_: None)


def targets(fn, args, *platforms):
    text = jax.jit(fn).trace(args).lower(lowering_platforms=platforms).as_text()
    return set(re.findall(r"custom_call @flaxlap_(\w+)", text))


def targets_of_case(case, kernels, *platforms, dtype=np.float32):
    op, arrays = cases.operands(case, dtype, (2,))
    return targets(cases.mapped(functools.partial(op, kernels), arrays, 1), arrays, *platforms)


@needs_library
@pytest.mark.parametrize("case", shapes.CASES)
def test_native_lowers_to_the_kernel(case):
    assert targets_of_case(shapes.CASES[case], "native", "cuda") == {shapes.CASES[case][0].name}


@needs_library
def test_model_lowers_to_kernels_and_leaves_products_to_xla():
    jet = flaxlap.forward_laplacian(Psiformer(4, nnx.Rngs(0), 16, 2, 1, 2), kernels="native")
    found = targets(jax.vmap(jet), np.ones((2, 4, 3), np.float32), "cuda")
    # The activation comes with a residual sum, and XLA makes one pass of the two.
    assert found == {"attention", "layer_norm", "slogdet"}


@needs_library
@pytest.mark.needs_kernels
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_lower_precision_keeps_every_kernel(platform):
    jet = jax.vmap(flaxlap.forward_laplacian(Psiformer(4, nnx.Rngs(0), 16, 2, 1, 2), kernels="native"))

    def lowered(precision):
        with jax.default_matmul_precision(precision):
            text = (
                jax.jit(jet)
                .trace(np.ones((2, 4, 3), np.float32))
                .lower(lowering_platforms=(platform,))
                .as_text()
            )
        return sorted(re.findall(r"custom_call @flaxlap_(\w+)", text)), "num_primitive_operations = 3" in text

    kernels, _ = lowered(None)
    assert "attention" in kernels and lowered("TF32_TF32_F32_X3") == (kernels, platform == "cuda")
    assert lowered("default") == (kernels, False)


@needs_library
def test_other_shapes_and_dtypes_take_xla():
    for name, case in shapes.TOO_LARGE.items():
        assert targets_of_case(case, "native", "cuda") == ({"traces"} if name == "slogdet" else set())
    assert not targets_of_case("elementwise_plain", "native", "cuda", dtype=np.float16)


@needs_library
@pytest.mark.needs_kernels
def test_each_platform_of_one_program_makes_its_own_choice():
    assert targets_of_case("dense_tanh", "native", "cpu", "cuda") == {"dense", "elementwise"}


@needs_library
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize("kernels", ["auto", "native"])
def test_no_kernel_is_used_that_cannot_be_checked(monkeypatch, kernels):
    monkeypatch.setattr(self_check, "obstacle", real_check)
    assert not targets_of_case("elementwise_plain", kernels, "cuda")


@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_platform_without_a_library_takes_xla_unless_native(monkeypatch, platform):
    load = library.load
    monkeypatch.setattr(library, "load", lambda name: None if name == "cuda" else load(name))
    assert not targets_of_case("layer_norm_scaled", "auto", platform)
    with pytest.raises(flaxlap.Error, match=f"no kernel library for {platform}"):
        targets_of_case("layer_norm_scaled", "native", platform)


@needs_library
def test_what_has_never_run_on_hardware_needs_native():
    assert targets_of_case(shapes.CASES["attention_64_keys"], "auto", "cuda")
    for name in ("attention_65_keys", "traces_ragged"):
        assert not targets_of_case(shapes.CASES[name], "auto", "cuda")


@needs_library
@pytest.mark.parametrize("verdict", [None, "failed self-check"])
def test_rocm_needs_native_and_the_self_check(monkeypatch, verdict):
    cuda = library.load("cuda")
    monkeypatch.setattr(library, "load", lambda platform: cuda)
    monkeypatch.setattr(self_check, "obstacle", lambda *_: verdict)
    assert not targets_of_case("layer_norm_scaled", "auto", "rocm")
    assert targets_of_case("layer_norm_scaled", "native", "rocm") == (set() if verdict else {"layer_norm"})
