"""On the 4 CPU devices that conftest.py makes."""

import contextlib
import math
import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flaxlap
from flaxlap._src.kernels.runtime import library
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, normal

# The batch and every layer's width divide by 4, so that slicing the weights by mistake would compile.
WALKERS = normal(0, 20, 4, 2)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.dense = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)

    def __call__(self, r):
        h = jnp.tanh(self.embed(r))
        h = self.norm(h + h.mean(0))
        sources = (jnp.arange(6) + 1) % 4
        edges = jnp.sin(h[sources] @ normal(1, 8, 8)) * h[sources[::-1]]
        h += jnp.tanh(jax.ops.segment_sum(edges, jnp.arange(6) % 3, 4) @ normal(2, 8, 8) / 3)
        h = (h + jax.nn.softmax(h @ h.T / 8) @ h)[:, None] / 2
        return jnp.linalg.slogdet(jnp.tanh(self.dense(flaxlap.nn.attention(h, h, h)[:, 0])))[1]


MODEL = Model(nnx.Rngs(0))
MAPPINGS = {"vmap": jax.vmap, "chunks": lambda fn: flaxlap.chunked_vmap(fn, chunk_size=2)}


def mesh_of(kind, shape=(4,)):
    return jax.make_mesh(shape, ("walkers", "other")[: len(shape)], (kind,) * len(shape))


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.vmap(flaxlap.forward_laplacian(MODEL, kernels="xla")))(WALKERS)


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("style", ["automatic", "two_axes", "explicit", "shard_map"])
def test_batch_stays_sharded(style, mapping, expected):
    mesh = mesh_of(
        AxisType.Explicit if style == "explicit" else AxisType.Auto, (2, 2) if style == "two_axes" else (4,)
    )
    fn = lambda model, x: MAPPINGS[mapping](flaxlap.forward_laplacian(model))(x)
    if style == "shard_map":
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("walkers")), out_specs=P("walkers"))
    walkers = jax.device_put(WALKERS, NamedSharding(mesh, P("walkers")))
    with jax.set_mesh(mesh) if style == "explicit" else contextlib.nullcontext():
        program = jax.jit(fn).lower(MODEL, walkers).compile()
    text = program.as_text()
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", text)
    assert ("flaxlap_dense" in text) == (library.load("cpu") is not None)
    assert_close(program(MODEL, walkers), expected, 1e-7)


def test_explicit_mesh_without_kernels():
    mesh = mesh_of(AxisType.Explicit)
    walkers = jax.device_put(WALKERS, NamedSharding(mesh, P("walkers")))
    fn = lambda model, x: jax.vmap(
        flaxlap.forward_laplacian(model, weights=indefinite(WALKERS[0]), kernels="xla")
    )(x)
    with jax.set_mesh(mesh):
        assert jax.jit(fn).eval_shape(MODEL, walkers).laplacian.sharding.spec == P("walkers")


def small_step(kernels):
    """A training step whose forward and backward passes are one kernel each."""

    def loss(w, xs):
        net = lambda x: jnp.sin(jnp.tanh(x @ w[:2]) @ w).sum()
        return jax.vmap(flaxlap.forward_laplacian(net, kernels=kernels))(xs).laplacian.sum()

    return jax.value_and_grad(loss)


SMALL = normal(1, 8, 8) / 3, normal(2, 8, 2)


def test_parameters_and_batch_on_different_meshes():
    replicas = jax.make_mesh((4,), ("replicas",), (AxisType.Auto,))
    w = jax.device_put(SMALL[0], NamedSharding(replicas, P()))
    xs = jax.device_put(SMALL[1], NamedSharding(mesh_of(AxisType.Auto, (2, 2)), P("other")))
    program = jax.jit(small_step("auto")).lower(w, xs).compile()
    assert "all-gather" not in program.as_text()
    assert ("flaxlap_fused" in program.as_text()) == bool(library.load("cpu"))
    assert_close(program(w, xs), jax.jit(small_step("xla"))(*SMALL))


def test_export_on_an_abstract_mesh_needs_no_kernel():
    abstract = NamedSharding(mesh_of(AxisType.Auto).abstract_mesh, P("walkers"))
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4 * n, 2"), SMALL[1].dtype, sharding=abstract)
    exported = jax.export.export(jax.jit(small_step("auto")), platforms=["cpu"])(SMALL[0], xs)
    assert "custom_call @flaxlap_" not in exported.mlir_module()
    placed = jax.device_put(
        SMALL, tuple(NamedSharding(mesh_of(AxisType.Auto), s) for s in (P(), P("walkers")))
    )
    assert_close(exported.call(*placed), jax.jit(small_step("xla"))(*SMALL))


def test_weights_split_over_an_explicit_axis():
    def step(out_sharding):
        def net(w, x):
            return jnp.sin(jnp.dot(jax.nn.softplus(x @ w[0]), w[1], out_sharding=out_sharding)).sum()

        residual = lambda w, x: flaxlap.forward_laplacian(net, 1)(w, x).laplacian ** 2
        return jax.jit(jax.value_and_grad(lambda w, xs: jax.vmap(residual, (None, 0))(w, xs).sum()))

    args = (SMALL[0][:2], SMALL[0]), SMALL[1]
    expected = step(None)(*args)
    with jax.set_mesh(mesh_of(AxisType.Explicit, (2, 2))):
        placed = jax.device_put(args, ((P(None, "other"), P("other")), P("walkers")))
        assert_close(step(P())(*placed), expected)


def test_neighbour_table_on_an_explicit_axis():
    def energy(w, r, table):
        h = jnp.tanh(r @ w)
        return jnp.sin(h[table] - h[:, None]).sum() + jnp.cos(r[table] * r[:, None]).sum()

    def step(one):
        return jax.jit(jax.value_and_grad(lambda *args: one(*args).sum()))

    def exact(w, r, table):
        return jnp.trace(jax.hessian(energy, 1)(w, r, table).reshape(r.size, r.size))

    ours = lambda *args: flaxlap.forward_laplacian(energy, 1)(*args).laplacian
    args = normal(0, 2, 2), normal(1, 8, 12, 2), jax.random.randint(jax.random.key(0), (8, 12, 2), 0, 12)
    expected = step(jax.vmap(exact, (None, 0, 0)))(*args)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        placed = jax.device_put(args, (P(), P("walkers"), P("walkers")))
        assert_close(step(flaxlap.chunked_vmap(ours, (None, 0, 0), chunk_size=1))(*placed), expected)


def test_gradient_under_shard_map():
    def loss(model, x):
        return jnp.mean(jnp.tanh(MAPPINGS["chunks"](flaxlap.forward_laplacian(model.embed))(x).jacobian) ** 2)

    averaged = lambda model, x: lax.pmean(loss(model, x), "walkers")
    sharded = jax.shard_map(
        averaged, mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("walkers")), out_specs=P()
    )
    assert_close(jax.jit(jax.grad(sharded))(MODEL, WALKERS), jax.jit(jax.grad(loss))(MODEL, WALKERS), 1e-6)


@contextlib.contextmanager
def pmap_as_kfac_jax_selects_it():
    """Before JAX 0.10, kfac-jax turns on an older `pmap` that has no mesh."""
    if jax.__version_info__ >= (0, 10):
        yield
        return
    before = jax.config.jax_pmap_shmap_merge
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        jax.config.update("jax_pmap_shmap_merge", False)
        try:
            yield
        finally:
            jax.config.update("jax_pmap_shmap_merge", before)


def test_training_step_under_pmap():
    step = lambda kernels: jax.pmap(small_step(kernels), in_axes=(None, 0))
    args = SMALL[0], SMALL[1].reshape(4, 2, 2)
    with pmap_as_kfac_jax_selects_it():
        assert_close(step("auto")(*args), step("xla")(*args))
        assert ("flaxlap_" in step("auto").lower(*args).compile().as_text()) == bool(library.load("cpu"))


def test_loops_under_shard_map():
    fn = lambda x: lax.scan(lambda h, row: (jnp.sin(h * row), None), x[0], x)[0]
    mapped = jax.vmap(flaxlap.forward_laplacian(lambda x: lax.cond(x[0, 0] > 0, fn, lambda y: y[0], x)))
    sharded = jax.shard_map(
        mapped, mesh=mesh_of(AxisType.Auto), in_specs=P("walkers"), out_specs=P("walkers")
    )
    assert_close(jax.jit(sharded)(WALKERS), jax.jit(mapped)(WALKERS))


@pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="JAX 0.8.3 cannot vmap a psum in shard_map")
@pytest.mark.parametrize("weighted", [False, True], ids=["identity", "full"])
def test_shard_map_inside_the_function(weighted):
    def local(rows, shared):
        h = jnp.tanh(rows @ normal(1, 2, 8)) * shared.prod()
        total = lax.psum(h, "walkers")
        shifted = lax.ppermute(h, "walkers", [(i, (i + 1) % 4) for i in range(4)])
        return jnp.sin(h * shifted + lax.all_gather(h, "walkers").prod(0)), jnp.cos(total)

    sharded = jax.shard_map(
        local, mesh=mesh_of(AxisType.Auto), in_specs=(P("walkers"), P()), out_specs=(P("walkers"), P())
    )
    x = WALKERS[0]
    assert_matches_oracle(lambda x: sharded(curved(x), x[0]), x, weights=indefinite(x) if weighted else None)


@pytest.mark.parametrize(("shape", "spec"), [((4,), P("walkers")), ((4,), P()), ((2, 2), P("walkers"))])
def test_chunk_size_is_per_device(shape, spec):
    x = jax.device_put(jnp.ones((32, 7)), NamedSharding(mesh_of(AxisType.Auto, shape), spec))
    text = jax.jit(flaxlap.chunked_vmap(jnp.sin, chunk_size=2)).lower(x).compile().as_text()
    (sizes,) = re.findall(r"f64\[([\d,]+)\]\S* sine", text)
    assert math.prod(map(int, sizes.split(","))) == 2 * 7


@pytest.mark.parametrize("style", ["automatic", "two_axes", "explicit", "shard_map"])
def test_mean_keeps_the_batch_sharded(style):
    def residual(w, x):
        return flaxlap.forward_laplacian(lambda x: jnp.sin(jnp.tanh(x @ w[:2]) @ w).sum())(x).laplacian ** 2

    w, loss = normal(1, 8, 8) / 3, flaxlap.chunked_mean(residual, (None, 0), chunk_size=3)
    expected = jax.jit(jax.value_and_grad(lambda w, x: jax.vmap(residual, (None, 0))(w, x).mean(), (0, 1)))
    mesh = mesh_of(
        AxisType.Explicit if style == "explicit" else AxisType.Auto, (2, 2) if style == "two_axes" else (4,)
    )
    averaged = lambda w, x: lax.pmean(loss(w, x), "walkers")
    local = jax.shard_map(averaged, mesh=mesh, in_specs=(P(), P("walkers")), out_specs=P())
    walkers = jax.device_put(WALKERS, NamedSharding(mesh, P("walkers")))
    with jax.set_mesh(mesh) if style == "explicit" else contextlib.nullcontext():
        fn = jax.value_and_grad(local if style == "shard_map" else loss, (0, 1))
        program = jax.jit(fn).lower(w, walkers).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_close(program(w, walkers), expected(w, WALKERS))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_remainder_of_the_chunks_stays_sharded(kind):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
    one = lambda w, x: jnp.sin(clipped(w * x))
    step = lambda mapped: jax.jit(jax.value_and_grad(lambda w, xs: (mapped(w, xs) * xs).sum()))
    xs = normal(0, 20)
    expected = step(jax.vmap(one, (None, 0)))(2.0, xs)
    with jax.set_mesh(mesh_of(kind)):
        placed = jax.device_put(xs, P("walkers"))
        program = step(flaxlap.chunked_vmap(one, (None, 0), chunk_size=2)).lower(2.0, placed).compile()
        assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
        assert_close(program(2.0, placed), expected)


def test_custom_derivative_that_communicates_is_not_elementwise():
    shifted = lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)])
    custom = jax.custom_jvp(shifted)
    custom.defjvp(lambda xs, ts: (shifted(*xs), shifted(*ts)))
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ["i"]), P("i")
    fn = jax.shard_map(lambda x: jnp.sin(custom(x * x)), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_matches_oracle(fn, normal(0, 4))
