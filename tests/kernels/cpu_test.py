"""The CPU kernels on each instruction set of this machine, and their handlers on bad buffers."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flaxlap._src.kernels.fused import fused
from flaxlap._src.kernels.runtime import library
from flaxlap._src.kernels.slogdet import slogdet
from tests.kernels import cases, programs

pytestmark = [
    pytest.mark.needs_kernels,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU"),
]
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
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


@dtypes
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


@pytest.mark.parametrize("is_complex", [False, True])
def test_determinant_with_more_slots_than_lanes(is_complex, instruction_set):
    op, arrays = cases.operands((slogdet, dict(k=17, g=2, n=13), "laplacian diagonal"), np.float64)
    if is_complex:
        for name in ("matrix", "jacobian", "laplacian"):
            arrays[f"{name}_imag"] = 0.3 * arrays[name][::-1]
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


def both_ways(fn):
    def run(p, x):
        results, pull = jax.vjp(jax.vmap(fn, (None, 0)), p, x)
        return jax.tree.leaves((results, pull(jax.tree.map(lambda y: jnp.cos(y) / len(x), results))))

    return jax.jit(run)


@functools.cache
def prepared_program(program, dtype):
    args = programs.arrays(program, dtype, 131)
    lowered = both_ways(lambda p, x: fused("native", functools.partial(program, p), x)).lower(*args)
    assert lowered.as_text().count("custom_call @flaxlap_fused") == 2
    expected = both_ways(program)(*jax.tree.map(lambda x: x.astype(np.float64), args))
    return functools.partial(lowered.compile(), *args), expected


@dtypes
@pytest.mark.parametrize("program", programs.PROGRAMS, ids=lambda program: program.__name__)
def test_fused_matches_reference_in_both_directions(program, dtype, instruction_set):
    run, expected = prepared_program(program, dtype)
    cases.assert_agree(run(), expected, dtype)


# The largest relative error, in epsilons.
ERRORS = {
    **dict.fromkeys([lax.exp, lax.log, lax.sqrt, lax.rsqrt, lax.sign, lax.abs, lax.exp2, lax.atan], 2),
    **dict.fromkeys([lax.expm1, lax.log1p, lax.tanh, lax.logistic, lax.sin, lax.cos, lax.erf], 3),
    **dict.fromkeys([lax.erfc, lax.tan, lax.sinh, lax.cosh], 7),
}


@functools.cache
def function_values(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [
        0,
        np.inf,
        np.nan,
        info.max,
        1,
        np.log(info.max) - 1e-3,
        np.log(info.max) + 1e-3,
        2.0**13,
        2.0**20,
    ]
    sizes = [edges, np.geomspace(1e3 * info.tiny, info.max / 2, 4000), np.pi / 2 * np.arange(3000)]
    sizes += [rng.uniform(0, top, 3000) for top in (1, 4, 30, 1.1 * np.log(info.max))]
    x = np.concatenate(sizes).astype(dtype)
    x = np.stack([x, -x], 1)
    run = jax.jit(jax.vmap(lambda x: fused("native", lambda x: [f(x) for f in ERRORS], x))).lower(x)
    assert "flaxlap_fused" in run.as_text()
    exact = dict(rsqrt=lambda x: 1 / np.sqrt(x), logistic=lambda x: 1 / (1 + np.exp(-x)), atan=np.arctan)
    exact |= dict(erf=np.vectorize(math.erf), erfc=np.vectorize(math.erfc))
    with np.errstate(all="ignore"):
        names = [f.__name__ for f in ERRORS]
        values = [
            (exact.get(name) or getattr(np, name))(x.astype(np.longdouble)).astype(dtype) for name in names
        ]
    return functools.partial(run.compile(), x), x, values


@dtypes
def test_functions_are_accurate_everywhere(dtype, instruction_set):
    run, x, values = function_values(dtype)
    info = np.finfo(dtype)
    for (f, units), actual, exact in zip(ERRORS.items(), map(np.asarray, run()), values):
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(actual[~finite], exact[~finite], f.__name__)
        # XLA flushes subnormal numbers to zero.
        allowed = np.maximum(units * info.eps * abs(exact[finite]), info.tiny)
        excess = abs(actual[finite] - exact[finite]) / allowed
        assert excess.max() <= 1, (
            f"{f.__name__}({x[finite][excess.argmax()]}) is off by {excess.max() * units}"
        )


def test_fused_handler_refuses_bad_buffers(monkeypatch):
    calls, ffi_call = [], jax.ffi.ffi_call

    def record(name, results):
        return lambda *args, **attributes: (
            calls.append((results, args[:2])) or ffi_call(name, results)(*args, **attributes)
        )

    x = np.ones((3, 5))
    with monkeypatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", record)
        jax.jit(jax.vmap(lambda x: fused("native", jnp.sin, x))).lower(x)
    ((results, (code, constants)),) = calls
    spoiled = {
        "no header": (code[:3], constants, x),
        "wrong length": (code[:-1], constants, x),
        "wrong size": (code, constants, x[:2]),
        "wrong dtype": (code, constants, x.astype(np.float32)),
        "is missing": (code, constants),
        "too many": (code, constants, x, x),
    }
    for problem, args in spoiled.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"flaxlap_fused: .*{problem}"):
            jax.block_until_ready(
                ffi_call(library.target("fused", "cpu"), results)(*args, operands="program")
            )
