"""The fused op under JAX's transformations, against its function."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.fused import fused, gradients, sample_graph
from flaxlap._src.kernels.fused.compiled import Compiled
from flaxlap._src.kernels.fused.rows import SampleLayout
from flaxlap._src.kernels.fused.strided import Strided
from tests.kernels import cases, programs

pytestmark = [
    pytest.mark.needs_kernels,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU"),
]


def network(p, x):
    return jnp.tanh(jnp.sin(x @ p[0]) @ (p[1] * p[2][None]))


def in_kernel(fn):
    return lambda p, x: fused("native", functools.partial(fn, p), x)


def arrays(*batch):
    draw = np.random.default_rng(0).normal
    return [draw(size=(3, 20)), draw(size=(20, 4)) / 4, draw(size=4)], draw(size=(*batch, 3))


def over(fn):
    return jax.vmap(fn, (None, 0))


def loss(fn):
    return lambda p, x: jnp.sum(over(fn)(p, x) ** 2)


def along_itself(fn):
    return lambda p, x: jax.jvp(fn, (p, x), (p, x))


def stacked(p):
    return jax.tree.map(lambda w: jnp.stack([w, -2 * w]), p)


def squared(fn):
    return lambda p, x: sum(jnp.sum(y**2) for y in jax.tree.leaves(fn(p, x)))


# name -> (the transformation, the kernel calls)
TRANSFORMS = {
    "one_sample": (lambda f: lambda p, x: jax.grad(squared(f))(p, x[0]), 2),
    "nested_vmaps": (lambda f: lambda p, x: jax.grad(loss(over(f)))(p, x.reshape(2, 3, 3)), 2),
    "partly_shared": (
        lambda f: (
            lambda p, x: jax.grad(squared(lambda s, x: jax.vmap(lambda s: over(f)([*p[:2], s], x))(s)))(
                stacked(p)[2], x
            )
        ),
        None,
    ),
    "by_the_samples": (lambda f: jax.grad(loss(f), 1), 2),
    "by_one_parameter": (lambda f: lambda p, x: jax.grad(lambda w: loss(f)([w, *p[1:]], x))(p[0]), 2),
    "forward_mode": (lambda f: along_itself(over(f)), 1),
    "forward_over_reverse": (lambda f: along_itself(jax.grad(loss(f))), None),
    "reverse_over_reverse": (lambda f: jax.grad(squared(jax.grad(loss(f)))), None),
    "reverse_over_forward": (lambda f: jax.grad(squared(along_itself(over(f)))), None),
    "transposed_jacfwd": (
        lambda f: (
            lambda p, x: jax.linear_transpose(
                jax.vmap(jax.linearize(lambda p: over(f)(p, x), p)[1]), stacked(p)
            )(jnp.ones((2, 6, 4)))
        ),
        None,
    ),
    "jacrev": (lambda f: jax.jacrev(over(f)), 1),
    "per_sample_gradients": (lambda f: over(jax.grad(squared(f))), None),
    "gradients_of_groups": (lambda f: lambda p, x: over(jax.grad(loss(f)))(p, x.reshape(2, 3, 3)), None),
    "ensemble": (lambda f: lambda p, x: jax.vmap(jax.grad(loss(f)), (0, None))(stacked(p), x), None),
    "batched_weights": (lambda f: lambda p, x: jax.grad(squared(jax.vmap(f)))(stacked(p), x[:2]), 0),
    "checkpoint": (lambda f: jax.grad(loss(jax.checkpoint(f))), None),
    "scan": (
        lambda f: jax.grad(lambda p, x: jax.lax.map(lambda x: loss(f)(p, x), x.reshape(2, 3, 3)).sum()),
        2,
    ),
    "empty_batch": (lambda f: lambda p, x: jax.grad(loss(f))(p, x[:0]), 0),
}


def assert_agree(actual, expected):
    cases.assert_agree(jax.tree.leaves(actual), jax.tree.leaves(expected), np.float64)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation(name):
    (transform, calls), args = TRANSFORMS[name], arrays(6)
    lowered = jax.jit(transform(in_kernel(network))).lower(*args)
    assert calls in (None, lowered.as_text().count("custom_call @flaxlap_fused"))
    assert_agree(lowered.compile()(*args), jax.jit(transform(network))(*args))


def test_custom_rule_holds_at_second_order():
    args = programs.arrays(programs.surrogate, np.float64, 3)
    twice = lambda f: jax.jit(jax.grad(squared(jax.grad(loss(f)))))(*args)
    assert_agree(twice(in_kernel(programs.surrogate)), twice(programs.surrogate))


@pytest.mark.parametrize("room", [0, 300])
def test_recomputes_what_it_has_no_room_to_save(monkeypatch, room):
    monkeypatch.setattr(gradients, "_MOST_SAVED_BYTES", room)
    step = lambda f: jax.jit(jax.grad(loss(f)))(*arrays(6))
    assert_agree(step(in_kernel(network)), step(network))


def test_gradient_is_the_same_on_every_run():
    step, args = jax.jit(jax.grad(loss(in_kernel(network)))), arrays(20_000)
    assert len({np.asarray(step(*args)[1]).tobytes() for _ in range(10)}) == 1


def test_nan_stays_in_its_sample():
    p, x = arrays(9)
    x[4] = np.nan
    assert (np.isnan(jax.jit(over(in_kernel(network)))(p, x)) == np.isnan(x[:, :1])).all()


@pytest.mark.parametrize("style", ["automatic", "two_axes", "explicit", "shard_map"])
def test_batch_stays_sharded(style):
    shape, kind = (
        (2, 2) if style == "two_axes" else (4,),
        AxisType.Explicit if style == "explicit" else AxisType.Auto,
    )
    mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))
    (p, x), fn = arrays(4 if style == "automatic" else 12), loss(in_kernel(network))
    if style == "shard_map":
        local = fn
        fn = jax.shard_map(
            lambda *args: jax.lax.psum(local(*args), "x"), mesh=mesh, in_specs=(P(), P("x")), out_specs=P()
        )
    args = jax.device_put((p, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))))
    with jax.set_mesh(mesh) if style == "explicit" else contextlib.nullcontext():
        program = jax.jit(jax.grad(fn, (0, 1))).lower(*args).compile()
    assert program.as_text().count('target="flaxlap_fused"') == 2 and "all-gather" not in program.as_text()
    assert_agree(program(*args), jax.jit(jax.grad(loss(network), (0, 1)))(p, x))


def test_small_weights_may_differ_between_samples():
    p, x = arrays(2)
    args = stacked([p[0][:, :5], p[1][:5], p[2]]), x
    lowered = jax.jit(jax.grad(squared(jax.vmap(in_kernel(network))))).lower(*args)
    assert lowered.as_text().count("custom_call @flaxlap_fused") == 2
    assert_agree(lowered.compile()(*args), jax.grad(squared(jax.vmap(network)))(*args))


def test_result_that_no_sample_changes_gets_no_batch_axis():
    p, x = arrays(3)
    fn = lambda p, x: (network(p, x), jnp.sin(p[2]))
    mapped = lambda f: jax.jit(jax.vmap(f, (None, 0), (0, None)))
    assert "flaxlap_fused" in mapped(in_kernel(fn)).lower(p, x).as_text()
    assert_agree(mapped(in_kernel(fn))(p, x), mapped(fn)(p, x))


def test_merged_products_keep_their_order():
    """The first and the last factor alone would overflow."""
    fn = lambda x: (x[0] * x[1]) * (2 * x[2])
    x = np.array([[[2.0**80], [2.0**-80], [2.0**80]]] * 2, np.float32)
    assert (jax.jit(jax.vmap(functools.partial(fused, "native", fn)))(x) == 2.0**81).all()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_strided_elements_follow_numpy(order):
    lazy, listed = Strided.counting(7, (2, 6, 4)), 7 + np.arange(48).reshape(2, 6, 4)
    for shape in (48,), (1, 12, 4, 1), (2, 2, 3, 4), (4, 2, 6), (6, 8), (3, 16):
        view = lambda x, shape=shape: x.transpose(order).reshape(shape)
        np.testing.assert_array_equal(np.asarray(view(lazy)), view(listed))


def test_constants_that_look_alike_stay_apart():
    def fn(x):
        return jnp.sin(1e-4 * x), jnp.sin(4e-4 * x), jnp.arctan2(x * 0.0, -1.0), jnp.arctan2(x * -0.0, -1.0)

    x = np.full((2, 3), 3000.0)
    with np.printoptions(precision=3, suppress=True):
        assert_agree(jax.jit(jax.vmap(functools.partial(fused, "native", fn)))(x), fn(x))


def test_programs_that_read_different_operands_have_different_fingerprints():
    def fingerprint(read):
        jaxpr = jax.make_jaxpr(lambda *xs: [jnp.sin(xs[read])])(np.ones(3), np.ones(3))
        layout = SampleLayout((3,), batched=True)
        return Compiled(sample_graph.from_jaxpr(jaxpr), [layout] * 2, [layout]).fingerprint

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_backward_pass_reads_saved_values_wherever_the_forward_pass_was_traced(kind):
    p, x = arrays()
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))) if kind else contextlib.nullcontext():
        jaxpr = jax.make_jaxpr(lambda p, x: jax.nn.relu(network(p, x)))(p, x)
    function = sample_graph.SampleFunction(sample_graph.from_jaxpr(jaxpr))
    steps = lambda saved: {node.name for node in function.backward((0, 1), (0,), saved).nodes}
    assert {"sin", "tanh"} <= steps([]) and {"sin", "tanh"}.isdisjoint(steps(function.costly_values))


def test_leaks_no_tracer():
    with jax.checking_leaks():
        jax.make_jaxpr(jax.grad(loss(in_kernel(network))))(*arrays(2))


def test_gives_way_to_the_ops_inside():
    def fn(p, x):
        return elementwise("native", jacobian=(x @ p[0])[None, None], first=p[0][:1])[0]

    p, x = arrays(2)
    text = lambda f, *args: jax.jit(f).lower(*args).as_text()
    assert "flaxlap_elementwise" not in text(over(in_kernel(fn)), p, x)
    ensemble = jax.vmap(over(in_kernel(fn)), (0, None))
    assert "flaxlap_elementwise" in text(ensemble, [np.ones((2, 3, 200))], x)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (jnp.cumsum, "the primitive cumsum"),
        (lambda x: x.astype(jnp.float32).astype(x.dtype), "float32"),
        (lambda x: x.astype(int).astype(x.dtype), "int64"),
        (lambda x: x > 0, "dtype bool"),
        (lambda x: jnp.sin(1j * x).real, "complex"),
        (lambda x: x @ x, "two matrices"),
        (lambda x: jax.debug.print("{}", x) or x, "side effect"),
    ],
)
def test_declines_with_a_reason(fn, reason):
    assert reason in fused("auto", fn, np.ones((40, 40)))
