"""The choice of kernel is made when a program is lowered, which needs no GPU."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

import flaxlap
from benchmarks.workloads import Psiformer
from flaxlap._src.kernels.runtime import library
from tests.kernels import cases
from tests.kernels.cuda import shapes

needs_library = pytest.mark.skipif(library.load("cuda") is None, reason="needs the CUDA kernel library")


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
    assert found == {"attention", "elementwise", "layer_norm", "slogdet"}


@needs_library
def test_other_shapes_and_dtypes_take_xla():
    for case in shapes.TOO_LARGE.values():
        assert not targets_of_case(case, "native", "cuda")
    assert not targets_of_case("elementwise_plain", "native", "cuda", dtype=np.float16)


@needs_library
@pytest.mark.needs_kernels
def test_each_platform_of_one_program_makes_its_own_choice():
    assert targets_of_case("dense_tanh", "native", "cpu", "cuda") == {"dense", "elementwise"}


@needs_library
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
def test_auto_uses_no_kernel_that_it_cannot_check():
    assert not targets_of_case("elementwise_plain", "auto", "cuda")


@pytest.mark.parametrize("platform", ["rocm", "tpu", "cuda"])
def test_platform_without_a_library_takes_xla_unless_native(monkeypatch, platform):
    load = library.load
    monkeypatch.setattr(library, "load", lambda name: None if name == "cuda" else load(name))
    assert not targets_of_case("layer_norm_scaled", "auto", platform)
    with pytest.raises(flaxlap.Error, match=f"no kernel library for {platform}"):
        targets_of_case("layer_norm_scaled", "native", platform)
