"""Each op on the default device, whichever that is, against its reference in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import cases

pytestmark = pytest.mark.needs_kernels
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@dtypes
@pytest.mark.parametrize("case", cases.CASES)
def test_batch_matches_reference(case, dtype):
    shared = ("kernel", "side_kernel", "scale", "diagonal")
    op, arrays = cases.operands(case, dtype, (3,), shared)
    actual = cases.mapped(functools.partial(op, "native"), arrays, 1, shared)(arrays)
    cases.assert_agree(actual, cases.reference(op, arrays, 1, shared), dtype)


RICHEST = [
    "dense_everything",
    "elementwise_diagonal",
    "layer_norm_scaled",
    "attention_cross",
    "slogdet_small",
]


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=["no_vmap", "two_vmaps"])
@pytest.mark.parametrize("case", RICHEST)
def test_any_nest_of_vmaps_is_one_call(case, batch):
    op, arrays = cases.operands(case, np.float64, batch, ["jacobian"])
    run = cases.mapped(functools.partial(op, "native"), arrays, len(batch), ["jacobian"])
    text = run.lower(arrays).as_text()
    assert text.count("custom_call @flaxlap_") == 1 and "stablehlo.while" not in text
    cases.assert_agree(run(arrays), cases.reference(op, arrays, len(batch), ["jacobian"]), np.float64)


def test_operands_batched_at_different_levels():
    op, arrays = cases.operands("dense_tanh", np.float64, (2,))

    def grid(fn):
        one = lambda kernel, rest: fn(**rest | {"kernel": kernel})
        return jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(arrays["kernel"], arrays)

    cases.assert_agree(grid(functools.partial(op, "native")), grid(op.reference), np.float64)


@pytest.mark.parametrize("case", ["dense_relu", "elementwise_masked"])
def test_mask_drops_nan(case):
    op, arrays = cases.operands(case, np.float32)
    arrays["keep"][0] = False
    arrays["jacobian"][:, 0] = np.nan
    cases.assert_agree(op("native", **arrays), cases.reference(op, arrays), np.float32)


def test_singular_matrix_has_sign_zero():
    op, arrays = cases.operands("slogdet_small", np.float64)
    arrays["matrix"][1, :, 2] = 0
    sign, logarithm, *_ = op("native", **arrays)
    assert sign[1] == 0 and logarithm[1] == -np.inf and np.isfinite(logarithm[0])


def test_other_dtypes_take_xla():
    op, arrays = cases.operands("elementwise_plain", np.complex128)
    run = cases.mapped(functools.partial(op, "native"), arrays)
    assert "custom_call @flaxlap_" not in run.lower(arrays).as_text()
    np.testing.assert_allclose(run(arrays)[1], op.reference(**arrays)[1], atol=1e-12)


# case -> whether its backward pass fits the kernel
BACKWARD = {
    **dict.fromkeys(
        ["dense_tanh", "dense_everything", "dense_scaled_residual", "dense_gram", "product"], True
    ),
    **dict.fromkeys(["elementwise_masked", "layer_norm_scaled", "rms_norm_scaled", "attention_shared"], True),
    "dense_many_slots": False,
}


@pytest.mark.parametrize("batch", [(), (3,)], ids=["no_vmap", "vmap"])
@pytest.mark.parametrize("case", BACKWARD)
def test_gradient_matches_reference(case, batch):
    shared = ("kernel", "side_kernel", "scale", "diagonal")
    op, arrays = cases.operands(case, np.float64, batch, shared)
    floats = {name: x for name, x in arrays.items() if x.dtype != bool}

    def gradient(fn):
        run = cases.mapped(fn, arrays, len(batch), shared)
        return jax.jit(jax.grad(lambda xs: sum(jnp.sum(y**2) for y in run(arrays | xs)))).lower(floats)

    lowered = gradient(functools.partial(op, "native"))
    if jax.default_backend() == "cpu":
        assert lowered.as_text().count("custom_call @flaxlap_") == 2 * BACKWARD[case]
    actual, expected = (jax.tree.leaves(x.compile()(floats)) for x in (lowered, gradient(op.reference)))
    cases.assert_agree(actual, expected, np.float64)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_rotation_is_orthogonal_at_any_rank_and_scale(scale):
    op, arrays = cases.operands("rotation_37", np.float32)
    arrays["gram"] = np.outer(arrays["gram"][0], arrays["gram"][0]) * np.float32(scale)
    arrays["sizes"][:3] = 0, np.nan, np.inf
    (rotation,) = op("native", **arrays)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(37), atol=1e-5)


@pytest.mark.parametrize("coupling", [1 - 1e-4, 2], ids=["ill_conditioned", "indefinite"])
def test_unstable_elimination_is_left_out(coupling):
    op, _ = cases.operands("elimination_37", np.float32)
    gram = np.array([[1, coupling], [coupling, 1]], np.float32)
    for kernels in ("native", "xla"):
        np.testing.assert_array_equal(op(kernels, gram=gram), [np.eye(2)] * 2)
