"""Precision presets reach float32 products on CUDA, and nothing else."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
import flaxlap.kfac
from benchmarks import presets
from benchmarks.workloads import FermiNet, Pinn
from flaxlap._src import programs
from tests import oracle

X6, X3 = "BF16_BF16_F32_X6", "TF32_TF32_F32_X3"
WALKERS = np.asarray(oracle.normal(0, 2, 4, 3), np.float32)


def lowered(fn, *args, platform, preset=None):
    with jax.default_matmul_precision(preset):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def kernels_in(text):
    return sorted(re.findall(r"custom_call @flaxlap_(\w+)", text))


@pytest.mark.needs_kernels
@pytest.mark.parametrize("preset", [X6, X3, "BF16_BF16_F32_X9"])
def test_training_on_a_cpu_is_unchanged(preset):
    model = Pinn(3, 16, 2, nnx.Rngs(0))
    step = jax.grad(
        lambda model: jnp.sum(jax.vmap(flaxlap.forward_laplacian(model))(WALKERS[0]).laplacian ** 2)
    )
    with jax.default_matmul_precision(preset):
        found = jax.jit(step)(model)
    oracle.assert_close(jax.tree.leaves(found), jax.tree.leaves(jax.jit(step)(model)), 1e-6)
    assert kernels_in(lowered(step, model, platform="cpu", preset=preset)) == ["fused"] * 2


def looped(x, precision=None):
    kernel = jnp.asarray(oracle.normal(1, 8, 8), x.dtype)
    layer = lambda h, _: (jnp.tanh(jnp.dot(h, kernel, precision=precision)), None)
    return jnp.convolve(jax.lax.scan(layer, x, length=2)[0], kernel[0]).sum()


@pytest.mark.parametrize("preset", [X6, X3])
def test_float64_is_not_rounded(preset):
    x = oracle.normal(2, 8)
    expected, own = flaxlap.forward_laplacian(looped)(x), jax.lax.DotAlgorithmPreset[preset]
    with jax.default_matmul_precision(preset):
        oracle.assert_close(flaxlap.forward_laplacian(looped)(x), expected, 1e-14)
    oracle.assert_close(flaxlap.forward_laplacian(looped)(x, own), expected, 1e-14)
    assert "algorithm" not in lowered(flaxlap.forward_laplacian(looped), x, platform="cuda", preset=preset)


def test_nested_eager_and_explained():
    x, inner = np.float32(oracle.normal(2, 8)) / 4, flaxlap.forward_laplacian(looped)
    twice = flaxlap.forward_laplacian(lambda x: (inner(x).laplacian, "note"), has_aux=True)
    expected, rows = twice(x)[0], flaxlap.explain(looped, x).rows
    with jax.default_matmul_precision(X3):
        found, note = twice(x)
        assert [row.plan for row in flaxlap.explain(looped, x).rows] == [row.plan for row in rows]
    oracle.assert_close(found, expected, 1e-5)
    assert note == "note"


def test_a_residual_keeps_its_kronecker_blocks():
    model, residual = (
        Pinn(3, 8, 2, nnx.Rngs(0)),
        lambda model, x: flaxlap.forward_laplacian(model)(x).laplacian,
    )
    with jax.default_matmul_precision(X3):
        found = flaxlap.kfac.blocks(model, WALKERS[0], fn=residual)
    assert found == flaxlap.kfac.blocks(model, WALKERS[0], fn=residual)


@pytest.mark.parametrize(
    ("name", "least", "most"), [(X6, 0, 5e-7), (X3, 0, 2e-6), ("tensorfloat32", 1e-4, 2e-3)]
)
def test_emulated_arithmetic(name, least, most):
    a, b = np.float32(oracle.normal(3, 2, 32, 32))
    exact = np.float64(a) @ b
    error = abs(presets.emulated(name, jnp.matmul, a, b) - exact).max() / abs(exact).max()
    assert least < error < most


def test_a_layers_own_preset_reaches_only_cuda():
    layer = nnx.Linear(8, 8, precision=jax.lax.DotAlgorithmPreset[X3], rngs=nnx.Rngs(0))
    jet, x = flaxlap.forward_laplacian(nnx.Sequential(jnp.sin, layer, jnp.tanh)), np.ones(8, np.float32)
    assert ["algorithm" in lowered(jet, x, platform=name) for name in ("cpu", "cuda")] == [False, True]


@pytest.mark.parametrize("name", ["ferminet", "pinn"])
def test_no_outer_product_gets_a_tf32_algorithm(name):
    """XLA's GPU compiler fails on one. The backward pass makes one of each product with a vector."""
    if name == "ferminet":
        model, x = FermiNet(4, nnx.Rngs(0), 8, 8, 2, 2), WALKERS[0]
    else:
        model, x = Pinn(3, 8, 2, nnx.Rngs(0)), WALKERS[0, 0]
    step = jax.grad(lambda model: flaxlap.forward_laplacian(model, kernels="xla")(x).laplacian)
    with jax.default_matmul_precision(X3):
        jaxpr = jax.make_jaxpr(step)(model)
    summands = []
    for eqn in programs.equations(jaxpr):
        if eqn.params.get("precision") == jax.lax.DotAlgorithmPreset[X3]:
            (summed_axes, _), _ = eqn.params["dimension_numbers"]
            summands.append(math.prod(eqn.invars[0].aval.shape[axis] for axis in summed_axes))
    assert 1 not in summands
    assert summands or name == "pinn"


def test_a_product_that_asks_for_float64_gets_no_float32_kernel():
    precision = jax.lax.DotAlgorithmPreset.F64_F64_F64
    layer = nnx.Linear(8, 8, precision=precision, rngs=nnx.Rngs(0))
    jet = flaxlap.forward_laplacian(nnx.Sequential(jnp.sin, jnp.cumsum, layer, jnp.tanh))
    assert not {"dense", "product"} & set(kernels_in(lowered(jet, np.ones(8, np.float32), platform="cpu")))


@jax.custom_jvp
def cubed(a):
    return jax.lax.integer_pow(a, 3)


cubed.defjvp(lambda a, t: (cubed(*a), jnp.diag(3 * a[0] ** 2) @ t[0]))


@jax.custom_vjp
def doubled(a):
    return 2 * a


doubled.defvjp(lambda a: (2 * a, None), lambda _, t: (2 * jnp.eye(len(t), dtype=t.dtype) @ t,))


@pytest.mark.parametrize(("preset", "dtype"), [(X6, np.float64), (X3, np.float32)])
def test_rules_that_an_outer_gradient_traces(preset, dtype):
    w, x = np.asarray(oracle.normal(5, 2, 16), dtype)
    loss = lambda w: flaxlap.forward_laplacian(lambda x: cubed(x * cubed(doubled(w))).sum())(x).laplacian
    with jax.default_matmul_precision(preset):
        found = jax.grad(jax.jit(loss))(w)
    oracle.assert_close(found, jax.grad(jax.jit(loss))(w), 100 * np.finfo(dtype).eps)
