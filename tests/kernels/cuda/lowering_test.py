"""The choice of kernel is made when a program is lowered, which needs no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from benchmarks.workloads import Psiformer
from flaxlap._src.kernels.polynomial import Polynomials
from flaxlap._src.kernels.runtime import library, self_check
from tests import oracle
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
    for name in ("attention_65_keys", "traces_ragged", "backward_bare"):
        assert not targets_of_case(shapes.CASES[name], "auto", "cuda")


@needs_library
@pytest.mark.parametrize("verdict", [None, "failed self-check"])
def test_rocm_needs_native_and_the_self_check(monkeypatch, verdict):
    cuda = library.load("cuda")
    monkeypatch.setattr(library, "load", lambda platform: cuda)
    monkeypatch.setattr(self_check, "obstacle", lambda *_: verdict)
    assert not targets_of_case("layer_norm_scaled", "auto", "rocm")
    assert targets_of_case("layer_norm_scaled", "native", "rocm") == (set() if verdict else {"layer_norm"})


def network(kernels, x):
    for kernel in kernels[:-1]:
        x = jnp.tanh(x @ kernel)
    return jax.nn.relu(x) ** 3 @ kernels[-1]


def laplacian(fn, kernels):
    return lambda x: (
        flaxlap.forward_laplacian(fn, weights=jnp.array([1.0, -2.0]), kernels=kernels)(x).laplacian
    )


def third_order(fn, kernels):
    t, x = flaxlap.partials(2)
    return flaxlap.derivatives(fn, t + x**3 + 2 * t * x**2, kernels=kernels)


@needs_library
@pytest.mark.needs_kernels
@pytest.mark.parametrize(
    ("residual", "kernel"), [(laplacian, "elementwise_backward"), (third_order, "polynomial")]
)
def test_training_on_a_gpu_has_kernels_in_both_directions(monkeypatch, residual, kernel):
    params, x = [oracle.normal(i, *s) for i, s in enumerate([(2, 8), (8, 8), (8,)])], oracle.normal(3, 5, 2)
    loss = lambda kernels: (
        lambda p: jnp.sum(jax.vmap(residual(functools.partial(network, p), kernels))(x) ** 2)
    )
    both_modes = lambda fn: lambda p: (jax.grad(fn)(p), jax.jvp(jax.grad(fn), [p], [p])[1])
    expected = jax.jit(both_modes(loss("xla")))(params)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    oracle.assert_close(jax.jit(both_modes(loss("native")))(params), expected)
    lowered = lambda fn: jax.jit(fn).trace(params).lower(lowering_platforms=("cuda",)).as_text()
    count = lambda fn: lowered(fn).count(f"custom_call @flaxlap_{kernel}")
    assert count(jax.value_and_grad(loss("native"))) > count(loss("native"))


@needs_library
def test_tables_of_a_polynomial_give_the_derivatives(monkeypatch):
    """With the kernel's own operands, which only a GPU's program gets."""
    monkeypatch.setattr(Polynomials, "refusal", lambda *_: None)
    fn = functools.partial(network, [oracle.normal(0, 2, 8), oracle.normal(1, 8)])
    t, x = flaxlap.partials(2)
    oracle.assert_derivatives_match(fn, [t + x**4, t * x**2], oracle.normal(2, 2), kernels="native")
