"""A GPU kernel is checked before it is used. Here the default device stands in for a GPU."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from flaxlap._src.kernels.norm import layer_norm
from flaxlap._src.kernels.runtime import library, self_check
from tests.kernels import cases

pytestmark = pytest.mark.needs_kernels
PLATFORM = "cuda" if jax.default_backend() == "gpu" else "cpu"
OPS = [op for op in cases.AXES if "cuda" in op.accepts and PLATFORM in op.accepts]


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """Starts as a new process would, and lists the checks that run."""
    ran, check = [], self_check._check
    monkeypatch.setattr(self_check, "PLATFORMS", {PLATFORM})
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_check", lambda op, *rest: ran.append(op.name) or check(op, *rest))
    jax.clear_caches()
    yield ran
    jax.clear_caches()


def replace_layer_norm(monkeypatch, other):
    target = library.target
    monkeypatch.setattr(library, "target", lambda op, on: target(other if op == "layer_norm" else op, on))


def run(case, kernels, dtype=np.float32):
    """Whether the case used a kernel. Its numbers must be right either way."""
    op, arrays = cases.operands(case, dtype)
    lowered = cases.mapped(functools.partial(op, kernels), arrays).lower(arrays)
    cases.assert_agree(lowered.compile()(arrays), cases.reference(op, arrays), dtype)
    return "custom_call @flaxlap_" in lowered.as_text()


@pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", OPS, ids=str)
def test_right_kernel_passes(op, dtype):
    assert all(map(op.accepts["cuda"], op.checks))
    assert self_check.obstacle(op, PLATFORM, np.dtype(dtype), op.checks[0]) is None


def test_each_op_and_dtype_is_checked_once(checks):
    assert run("layer_norm_scaled", "auto") and run("layer_norm_wide", "auto")
    assert checks == ["layer_norm"]
    assert run("layer_norm_wide", "auto", np.float64)
    assert checks == ["layer_norm"] * 2


@pytest.mark.parametrize(("other", "message"), [("rms_norm", "is off by"), ("slogdet", "did not run")])
def test_wrong_kernel_gives_way_to_xla_with_one_warning(monkeypatch, other, message):
    replace_layer_norm(monkeypatch, other)
    with pytest.warns(flaxlap.EfficiencyWarning, match=f"float32 layer_norm kernel failed .* {message}"):
        assert not run("layer_norm_scaled", "auto")
    with warnings.catch_warnings(action="error"):
        assert not run("layer_norm_wide", "auto")
        assert run("elementwise_plain", "auto")


def test_native_is_checked_too(monkeypatch):
    replace_layer_norm(monkeypatch, "rms_norm")
    with pytest.warns(flaxlap.EfficiencyWarning, match="is off by"):
        assert not run("layer_norm_scaled", "native")


def test_check_of_tried_shapes_does_not_vouch_for_others():
    op = dataclasses.replace(layer_norm, has_run=lambda shapes: shapes["unit"][1] < 500)
    verdict = lambda width: self_check.obstacle(op, PLATFORM, np.dtype("float32"), {"unit": (3, width)})
    assert verdict(400) is None and verdict(600) == "no self-check covers this shape"


def test_model_is_right_despite_a_wrong_kernel(monkeypatch):
    replace_layer_norm(monkeypatch, "rms_norm")
    model, x = nnx.LayerNorm(8, rngs=nnx.Rngs(0)), jnp.sin(jnp.arange(16.0)).reshape(2, 8)
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    expected = jax.jit(jax.vmap(flaxlap.forward_laplacian(model, kernels="xla")))(x)
    with pytest.warns(flaxlap.EfficiencyWarning, match="is off by"), jax.set_mesh(mesh):
        actual = jax.vmap(flaxlap.forward_laplacian(model))(x)
    np.testing.assert_allclose(actual.laplacian, expected.laplacian, atol=1e-12)
