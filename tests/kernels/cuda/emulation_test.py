"""The CUDA kernels' own source, run on the host under ASan and TSan, against the references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.slogdet import slogdet
from tests.kernels import cases
from tests.kernels.cuda import emulator, shapes
from tests.oracle import nested_autodiff

SHARED = ("scale", "diagonal", "value")


def assert_emulation_agrees(sanitizer, op, arrays, expected, dtype, device="ampere"):
    narrow = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    actual = emulator.call(sanitizer, op, narrow, [np.empty(x.shape, dtype) for x in expected], device=device)
    cases.assert_agree(actual, expected, dtype)


@functools.cache
def problem(case, batch):
    """Operands that both dtypes hold exactly, so that one reference serves both."""
    op, arrays = cases.operands(shapes.CASES[case], np.float32, batch, SHARED)
    expected = cases.reference(op, arrays, len(batch), SHARED)
    return op, {n: x[(None,) * len(batch)] if n in SHARED else x for n, x in arrays.items()}, expected


# The barriers do not depend on the dtype, and the addresses do.
@pytest.mark.parametrize(
    ("sanitizer", "dtype"), [("asan", "float32"), ("asan", "float64"), ("tsan", "float32")]
)
@pytest.mark.parametrize("case", shapes.CASES)
def test_matches_reference(case, sanitizer, dtype):
    assert_emulation_agrees(sanitizer, *problem(case, (2,)), dtype)


# AMD's devices differ in the width of a warp and in their shared memory. The elementwise kernel depends
# on neither. For the others, these cases take each way in which they do.
AMD_CASES = [
    # A row's threads are part of a warp, two warps of 32 but one of 64, and several of either.
    "layer_norm_many_rows",
    "layer_norm_wide",
    "rms_norm_widest",
    # Each of the four tiles, whose rows must fill whole warps, and the kernel for many keys.
    "attention_shared",
    "attention_32_keys",
    "attention_psiformer",
    "attention_64_keys",
    "attention_most_keys",
    # One warp finds the pivots, in columns that are shorter than a warp of 32, and longer.
    "slogdet_many_slots",
    "slogdet_ferminet",
    "slogdet_large",
    "traces_ragged",
]


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
@pytest.mark.parametrize("case", AMD_CASES)
def test_with_64_lanes(case, sanitizer):
    assert_emulation_agrees(sanitizer, *problem(case, (2,)), "float32", "cdna")


@pytest.mark.parametrize("case", ["attention_psiformer", "attention_64_keys", "slogdet_ferminet"])
def test_with_little_shared_memory_asan(case):
    assert_emulation_agrees("asan", *problem(case, (2,)), "float64", "turing")


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=["asan-no_vmap", "asan-two_vmaps"])
@pytest.mark.parametrize(
    "case", ["elementwise_masked", "rms_norm_scaled", "attention_shared", "slogdet_small"]
)
def test_batch_axes(case, batch):
    assert_emulation_agrees("asan", *problem(case, batch), np.float32)


def test_masks_drop_nan_asan():
    op, arrays = cases.operands("elementwise_masked", np.float32)
    arrays["jacobian"][:, ~arrays["keep"]] = np.nan
    assert_emulation_agrees("asan", op, arrays, cases.reference(op, arrays), np.float32)
    for case in ("attention_cross", "attention_most_keys"):
        op, arrays = cases.operands(shapes.CASES[case], np.float32)
        arrays["bias_jacobian"][:, ~arrays["mask"]] = arrays["bias_laplacian"][~arrays["mask"]] = np.nan
        assert_emulation_agrees("asan", op, arrays, cases.reference(op, arrays), np.float32)


def test_singular_and_nan_matrices_asan():
    op, arrays = cases.operands("slogdet_small", np.float64)
    arrays["matrix"][1, :, 2] = 0
    arrays["matrix"][2, 3, 3] = np.nan
    expected = jax.device_get(cases.reference(op, arrays))
    sign, logarithm, _, laplacian = emulator.call("asan", op, arrays, expected)
    assert sign[1] == 0 and logarithm[1] == -np.inf and np.isnan(logarithm[2])
    np.testing.assert_allclose(laplacian[[0, 3, 4]], expected[3][[0, 3, 4]])


@pytest.mark.parametrize("particles", ["rows", "columns"])
def test_slogdet_near_a_node_in_any_units_asan(particles):
    """Two particles nearly meet. The yardstick is nested autodiff in float32, on the unscaled matrices."""
    rng, count = np.random.default_rng(0), 128
    places, waves = rng.normal(size=(count, 6, 3)), rng.normal(size=(3, 6)) / 2
    places[:, 1] = places[:, 2] + 1e-2 * rng.normal(size=(count, 3))
    phases = places @ waves + np.arange(6)
    moves = np.eye(6)[:, None, :, None] * waves[0] * np.cos(phases)  # along each particle's first axis
    matrix, jacobian = np.sin(phases).astype(np.float32), moves.astype(np.float32)
    if particles == "columns":
        matrix, jacobian = matrix.mT, jacobian.mT

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 1))
    def nested(matrix, jacobian):
        log_det = lambda t: jnp.linalg.slogdet(matrix + jnp.tensordot(t, jacobian, 1))[1]
        jet = nested_autodiff(log_det, np.zeros(6, matrix.dtype))
        return jet.laplacian + jnp.sum(jet.jacobian.astype(np.float64) ** 2)

    exact = nested(matrix.astype(np.float64), jacobian.astype(np.float64))
    yardstick = np.median(abs(nested(matrix, jacobian) - exact))
    powers = np.ldexp(np.float32(1), rng.integers(-40, 41, (2, count, 6)))
    for scales in (np.float32(1), powers[0, :, :, None] * powers[1, :, None, :]):
        arrays = dict(matrix=matrix * scales, jacobian=jacobian * scales)
        results = [np.empty(shape, np.float32) for shape in (count, count, (6, count), count)]
        _, _, gradient, laplacian = emulator.call("asan", slogdet, arrays, results)
        energy = laplacian + np.sum(gradient.astype(np.float64) ** 2, 0)
        assert np.median(abs(energy - exact)) < 1.5 * yardstick


@pytest.mark.parametrize("case", shapes.TOO_LARGE)
def test_declined_shape_is_an_error_asan(case):
    op, arrays = cases.operands(shapes.TOO_LARGE[case], np.float64)
    results = [np.empty(x.shape) for x in jax.eval_shape(op.reference, **arrays)]
    with pytest.raises(emulator.Failure, match="too many"):
        emulator.call("asan", op, arrays, results)


FAULTS = ["none", "no_barrier", "shuffle_as_barrier", "blocks_overlap", "overrun", "no_wait", "bad_launch"]


def reverses(sanitizer, fault):
    """Whether the kernel of emulation/planted.h does its job."""
    x = np.tile(np.arange(64.0), (1, FAULTS.index(fault) + 1, 1))
    out, _ = emulator.call(sanitizer, elementwise, dict(jacobian=x, first=x[0]), [x, x[0]], "planted")
    return np.array_equal(out[0, 0], x[0, 0, ::-1])


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("tsan", "no_barrier", "data race"),
        ("tsan", "shuffle_as_barrier", "data race"),
        ("tsan", "blocks_overlap", "data race"),
        ("asan", "overrun", "heap-buffer-overflow"),
        ("asan", "bad_launch", "could not be launched: invalid argument"),
    ],
)
def test_planted_fault_is_reported(sanitizer, fault, report):
    assert reverses(sanitizer, "none")
    with pytest.raises(emulator.Failure, match=report):
        reverses(sanitizer, fault)


def test_copy_that_is_not_awaited_gives_wrong_numbers_asan():
    assert not reverses("asan", "no_wait")
