"""The CPU kernels on each instruction set of this machine, and their handlers on bad buffers."""

import functools

import jax
import numpy as np
import pytest

from flaxlap._src.kernels.runtime import library
from tests.kernels import cases

pytestmark = [
    pytest.mark.needs_kernels,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU"),
]
INSTRUCTION_SETS = ["portable", "avx2", "avx512"]


@functools.cache
def prepared(case, dtype):
    shared = ("kernel", "side_kernel") if dtype == np.float32 else ()
    op, arrays = cases.operands(case, dtype, (5,), shared)
    run = cases.mapped(functools.partial(op, "native"), arrays, 1, shared)
    return functools.partial(run, arrays), cases.reference(op, arrays, 1, shared)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    limit, wanted = library.load("cpu").flaxlap_limit_instruction_set, INSTRUCTION_SETS.index(request.param)
    try:
        if limit(wanted) != wanted:
            pytest.skip(f"this processor has no {request.param}")
        yield
    finally:
        limit(len(INSTRUCTION_SETS))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", cases.CASES)
def test_matches_reference(case, dtype, instruction_set):
    run, expected = prepared(case, dtype)
    cases.assert_agree(run(), expected, dtype)


@pytest.mark.parametrize("case", ["dense_gram", "dense_many_slots", "elementwise_gram"])
@pytest.mark.parametrize("entry", [None, (0, 1), (-2, -1)])
def test_gram_that_is_diagonal_or_nearly(case, entry, instruction_set):
    op, arrays = cases.operands(case, np.float64)
    arrays["gram"] *= np.eye(arrays["gram"].shape[-1])
    if entry:
        arrays["gram"][-1, *entry] = arrays["gram"][-1, *entry[::-1]] = 1
    cases.assert_agree(op("native", **arrays), cases.reference(op, arrays), np.float64)


def raw_call(op, arrays, results, names=None):
    call = jax.ffi.ffi_call(library.target(op.name, "cpu"), results)
    return jax.block_until_ready(call(*arrays.values(), operands=names or " ".join(arrays)))


@pytest.mark.parametrize(
    "case", ["dense_everything", "elementwise_gram", "layer_norm_scaled", "attention_cross", "slogdet_small"]
)
def test_handlers_refuse_bad_buffers(case):
    op, arrays = cases.operands(case, np.float32)
    results = jax.eval_shape(op.reference, **arrays)
    raw_call(op, arrays, results)
    name = op.operands[1]
    spoiled = {
        "wrong shape": (arrays | {name: np.concatenate([arrays[name]] * 2, -2)}, results),
        "wrong rank": (arrays | {name: arrays[name][None]}, results),
        "wrong dtype": (arrays | {name: arrays[name].astype(np.float64)}, results),
        "is empty": (arrays | {name: arrays[name][:0]}, results),
        "is missing": (arrays, results[:-1]),
        "too many": (arrays, results * 2),
    }
    for problem, (bad_arrays, bad_results) in spoiled.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"flaxlap_{op.name}: .*{problem}"):
            raw_call(op, bad_arrays, bad_results)
    with pytest.raises(jax.errors.JaxRuntimeError, match="is missing"):
        raw_call(op, arrays, results, names="other")
