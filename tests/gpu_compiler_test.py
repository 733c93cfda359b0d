"""Small models pass XLA's real GPU compiler under each documented precision. That needs no GPU."""

import os

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import flaxlap
from benchmarks import gpu_roofline
from benchmarks.training_workloads import Gated, Mlp
from benchmarks.workloads import FermiNet, Psiformer

if "TEST_SRCDIR" not in os.environ:  # Bazel provides the plugin, so there its absence is a failure.
    pytest.importorskip("jax_cuda12_plugin", reason="needs the extra gpu-estimates")

PRECISIONS = ["highest", "default", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3"]
T, X = flaxlap.partials(2)


@pytest.fixture(autouse=True)
def in_float32():
    with jax.enable_x64(False):
        yield


def laplacian(model, x):
    return flaxlap.forward_laplacian(model)(x).laplacian


def third_order(model, x):
    return flaxlap.derivatives(model, T + X**3)(x)


def forward(derivative):
    return jax.vmap(derivative, (None, 0))


def training_step(derivative):
    def loss(model, x):
        return jnp.mean(forward(derivative)(model, x) ** 2)

    return jax.value_and_grad(loss)


def kinds_of_launch(program, make_model, shape, precision):
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))
    batch = jax.ShapeDtypeStruct((8, *shape), jnp.float32)
    result = gpu_roofline.estimate(program, model, batch, precision=precision)
    return {launch.kind for launch in result.launches}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_energy_of_a_ferminet_compiles(precision):
    make_model = lambda rngs: FermiNet(4, rngs, one=16, two=8, depth=2, dets=2)
    kinds = kinds_of_launch(forward(laplacian), make_model, (4, 3), precision)
    assert {"products", "flaxlap_slogdet"} <= kinds


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_step_compiles(precision):
    make_model = lambda rngs: Gated(2, 1, 16, rngs, depth=1)
    assert "products" in kinds_of_launch(training_step(laplacian), make_model, (2,), precision)


def test_higher_derivatives_compile_under_a_preset():
    make_model = lambda rngs: Mlp(2, 1, 16, rngs, depth=2)
    assert "products" in kinds_of_launch(training_step(third_order), make_model, (2,), "TF32_TF32_F32_X3")


def test_attention_compiles_under_a_preset():
    make_model = lambda rngs: Psiformer(4, rngs, width=16, heads=2, depth=1, dets=2)
    kinds = kinds_of_launch(forward(laplacian), make_model, (4, 3), "TF32_TF32_F32_X3")
    assert {"flaxlap_attention", "flaxlap_layer_norm"} <= kinds


def test_a_layer_is_one_product_each_way_and_the_launches_name_its_line():
    model = nnx.eval_shape(lambda: Mlp(2, 2, 64, nnx.Rngs(0), depth=2))
    x = jax.ShapeDtypeStruct((4096, 2), jnp.float32)
    launches = gpu_roofline.estimate(training_step(laplacian), model, x).launches
    # The inner layer has a product forward, one for its input's gradient and one for its kernel's.
    of_inner_layer = [launch for launch in launches if launch.operations == 2 * 4 * 4096 * 64 * 64]
    assert len(of_inner_layer) == 3
    assert all(launch.source.startswith("training_workloads.py:") for launch in of_inner_layer)
