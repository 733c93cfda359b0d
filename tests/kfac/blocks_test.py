"""Each kind of block against the exact Fisher matrix, in cases where K-FAC is exact.

It is exact if the output is a fixed linear map of each row of a layer's result, if the layer's input is
constant, and, block by block, for one sample and one use.
"""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import flaxlap
from benchmarks import workloads
from flaxlap.kfac import Optimizer, kfac_jax
from tests.kfac.fisher import Model, assert_steps_by, block_part, exact_fisher, linear, normal, stacked

MIX = normal(3, 2, seed=5)
X = normal(5, 2, seed=1)
WIDE = dict(param_dtype=jnp.float64, rngs=nnx.Rngs(0))


def assert_exact(model, batch, kinds, label=None, **options):
    fisher = exact_fisher(model, batch, **options)
    if label:
        fisher = block_part(fisher, model, label, options.get("wrt", nnx.Param))
    optimizer = assert_steps_by(fisher, model, batch, **options)
    assert " ".join(optimizer.blocks.values()) == kinds
    return optimizer


def by_layer(path, index):
    return path[:-1]


def diagonal(path, index):
    return None


def weighted(*shape):
    return lambda y: y * normal(*shape, seed=5)


def conv(*args, **options):
    return lambda: nnx.Conv(*args, **options, **WIDE)


def general(*args, **options):
    return lambda: nnx.LinearGeneral(*args, **options, **WIDE)


def einsum(*args):
    return lambda: nnx.Einsum(*args, **WIDE)


mix = lambda y: y @ MIX
LAYERS = {
    "linear": (lambda: linear(2, 3), (2,), mix, "dense dense"),
    "linear on rows": (lambda: linear(2, 3, use_bias=False), (2, 2, 2), mix, "dense"),
    "complex output": (lambda: linear(2, 3), (2,), lambda y: y @ (MIX @ jnp.array([1, 2j])), "dense dense"),
    "general": (general((2, 3), (2, 3), axis=(0, -1)), (2, 2, 3), weighted(2, 3), "dense dense"),
    "general, batched": (general(2, 3, batch_axis={0: 2}), (2, 2), weighted(2, 3), "dense dense"),
    "einsum": (einsum("...a,cab->...bc", (3, 2, 2), (2, 3)), (2, 2), weighted(2, 3), "dense dense"),
    "einsum, batched": (
        einsum("ngi,iog->gno", (2, 3, 2), (2, 3)),
        (3, 2, 2),
        weighted(2, 1, 3),
        "dense dense",
    ),
    "conv 1d": (conv(2, 3, 2, padding="CIRCULAR"), (3, 2), mix, "conv conv"),
    "conv 2d": (conv(2, 3, (2, 3), (2, 1), kernel_dilation=(1, 2)), (3, 3, 2), mix, "conv conv"),
    "conv, grouped": (conv(4, 6, 2, feature_group_count=2), (2, 4), weighted(6), "conv conv"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, shape, after, kinds = LAYERS[name]
    assert_exact(Model(lambda m, x: after(m.layer(x)), layer=make()), normal(5, *shape), kinds)


def test_embed():
    model = Model(lambda m, x: m.layer(x) @ MIX, layer=nnx.Embed(4, 3, **WIDE))
    assert_exact(model, jnp.array([[0, 1], [1, 1], [-1, 0]]), "embed")


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: nnx.LayerNorm(4, **WIDE), "scale_and_shift scale_and_shift"),
        (lambda: nnx.RMSNorm(4, **WIDE), "scale_and_shift"),
        (lambda: nnx.GroupNorm(4, 2, **WIDE), "scale_and_shift scale_and_shift"),
    ],
)
def test_norm(make, kinds):
    assert_exact(Model(lambda m, x: jnp.sin(m.norm(x)).sum(), norm=make()), normal(5, 2, 4), kinds, diagonal)


def test_attention():
    attention = nnx.MultiHeadAttention(2, 2, 4, decode=False, **WIDE)
    model = flaxlap.intercept(Model(lambda m, x: jnp.sin(m.attention(x)).sum(), attention=attention))
    assert_exact(model, normal(1, 1, 2), " ".join(["dense"] * 8), by_layer)


def test_deep_network_with_a_pytree_batch_and_fn():
    model = nnx.Sequential(linear(2, 3), jnp.tanh, linear(3, 2, 1))
    fn = lambda model, sample: {"y": model(sample["x"]) * sample["weight"]}
    assert_exact(model, {"x": X[:1], "weight": jnp.array([2.0])}, " ".join(["dense"] * 4), by_layer, fn=fn)


def test_layer_on_constant_input():
    model = Model(lambda m, x: jnp.sin(m.layer(jnp.array([1.0, 2.0])) @ MIX @ x), layer=linear(2, 3))
    assert_exact(model, X, "dense dense")


def twice(m, x):
    return m.layer(x) @ MIX, m.layer(jnp.sin(x)) @ MIX


def scanned(layer_axis, inner=lambda layer, x: layer(x) @ MIX, length=2):
    @nnx.scan(in_axes=(nnx.Carry, layer_axis), length=length)
    def loop(x, layer):
        return jnp.cos(3 * x), inner(layer, x)

    return lambda layer, x: loop(x, layer)[1]


def in_carry(m, x):
    @nnx.scan(in_axes=(nnx.Carry, 0))
    def loop(m, x):
        return m, nnx.remat(lambda m, x: m.layer(x) @ MIX)(m, x)

    return loop(m, jnp.stack([x, jnp.sin(x)]))[1], m.layer(2 * x) @ MIX


SHARED = {
    "twice": twice,
    "jit": lambda m, x: (nnx.jit(twice)(m, x), twice(m, 2 * x)),
    "remat": lambda m, x: (nnx.remat(twice)(m, x), twice(m, 2 * x)),
    "scan": lambda m, x: scanned(None)(m.layer, x),
    "scan in scan": lambda m, x: scanned(None, scanned(None))(m.layer, x),
    "scan's carry": in_carry,
    "vmap": lambda m, x: jax.vmap(m.layer, 1)(jnp.outer(x, jnp.arange(3.0))) @ MIX,
    "cond": lambda m, x: (nnx.cond(x[0] > 0, twice, lambda m, x: twice(m, x * x), m, x), twice(m, x)),
}


@pytest.mark.parametrize("name", SHARED)
def test_shared_layer_has_one_block(name):
    assert_exact(Model(SHARED[name], layer=linear(2, 3)), X, "dense dense")


def test_layers_that_share_a_kernel():
    a, b = linear(2, 3), linear(2, 3, 1)
    b.kernel = a.kernel
    model = Model(lambda m, x: (m.a(x) @ MIX, m.b(x * x) @ MIX), a=a, b=b)
    assert_exact(model, X, "scale_and_shift dense scale_and_shift", lambda path, _: "kernel" in path or None)
    b.bias = a.bias
    assert_exact(model, X, "dense dense")


def indexed(m, x):
    graph, state = nnx.split(m.layer)
    apply = lambda i: nnx.merge(graph, jax.tree.map(lambda p: p[i], state))(x + i) @ MIX
    return apply(1), jax.lax.map(apply, jnp.arange(2))


STACKED = {
    "scan": (lambda m, x: scanned(0)(m.layer, x), (2,)),
    "two scans": (lambda m, x: (scanned(0)(m.layer, x), scanned(0)(m.layer, x * x)), (2,)),
    "nested": (
        lambda m, x: nnx.jit(scanned(0, scanned(0, nnx.remat(lambda f, x: mix(f(x))), 3)))(m.layer, x),
        (2, 3),
    ),
    "shared in stacked": (lambda m, x: scanned(0, scanned(None))(m.layer, x), (2,)),
    "stacked in shared": (lambda m, x: scanned(None, scanned(0))(m.layer, x), (2,)),
    "vmap": (lambda m, x: nnx.vmap(lambda f, s: f(s * x) @ MIX)(m.layer, jnp.arange(1.0, 4.0)), (3,)),
    "indexing": (indexed, (2,)),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_layers_have_a_block_each(name):
    forward, stack = STACKED[name]
    assert_exact(Model(forward, layer=stacked(lambda key: linear(2, 3, key), *stack)), X, "dense dense")


def test_kernels_stacked_on_an_inner_axis():
    layer = stacked(lambda key: linear(2, 3, key), 3, axis=1)
    model = Model(lambda m, x: scanned(1, length=3)(m.layer, x), layer=layer)
    assert_exact(model, X, "scale_and_shift dense", lambda path, _: "kernel" in path or None)


def deep(depth):
    loop = nnx.scan(lambda h, layer: jnp.tanh(layer(h)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return Model(lambda m, x: loop(x, m.layer).sum(), layer=stacked(lambda key: linear(2, 2, key), depth))


def test_deep_scan():
    assert_exact(deep(3), X[:1], "dense dense", lambda path, index: index[:1])


def test_program_size_is_independent_of_depth():
    def size(model):
        optimizer = Optimizer(model, X, learning_rate=0.1, damping=0.1)
        step = nnx.jit(lambda optimizer, model: optimizer.update(model, nnx.state(model), X))
        return step.lower(optimizer, model).as_text().count("stablehlo.")

    assert size(deep(3)) == size(deep(30))


@jax.custom_jvp
def doubled(w):
    return 2 * w


doubled.defjvp(lambda primals, tangents: (doubled(*primals), 2 * tangents[0]))


def test_bare_parameters_in_sub_graphs_are_diagonal():
    def forward(m, x):
        a, b, c, d = (p[...] for p in (m.a, m.b, m.c, m.d))
        x = jax.jit(lambda x: jnp.sin(a * x))(x)
        x = jax.lax.scan(lambda h, row: (jnp.tanh(h + row), None), x, b)[0]
        return jax.lax.cond(x[0] > 0, lambda: x @ doubled(c), lambda: jnp.sum(x * c * d))

    shapes = dict(a=(2,), b=(2, 2), c=(2,), d=())
    model = Model(forward, **{name: nnx.Param(normal(*shape, seed=2)) for name, shape in shapes.items()})
    with pytest.warns(flaxlap.EfficiencyWarning, match=r"c is read by `custom_jvp_call` at .*blocks_test"):
        assert_exact(model, X, "scale_and_shift scale_and_shift generic scale_and_shift", diagonal)


def with_params(change):
    def forward(m, x):
        graph, state = nnx.split(m.layer)
        return nnx.merge(graph, jax.tree.map(change, state))(x)

    return forward


OTHER_USES = {
    "read again": lambda m, x: (m.layer(x) @ MIX, (x * x) @ m.layer.kernel[...] @ MIX),
    "as a Jacobian": lambda m, x: (m.layer(x) @ MIX, m.layer.kernel[0] @ MIX, m.layer.kernel[1] @ MIX),
    "in parts": lambda m, x: (m.layer(x) @ MIX, x[:1] @ m.layer.kernel[1:] @ MIX),
    "cut": with_params(lambda p: p[..., :2]),
    "reversed": with_params(lambda p: p[..., ::-1]),
    "complex input": lambda m, x: m.layer(jnp.exp(1j * x)) @ MIX,
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_of_a_kernel_are_more_rows(name):
    assert_exact(Model(OTHER_USES[name], layer=linear(2, 3)), X, "dense dense")


def test_unused_layer_is_generic():
    assert_exact(Model(lambda m, x: x, layer=linear(2, 3)), X, "generic generic", diagonal)


def test_kernel_that_is_not_linear_is_generic_with_one_warning():
    class Squared(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...] ** 2 + self.bias[...]

    with pytest.warns(flaxlap.EfficiencyWarning, match="67% .*: kernel is read by `integer_pow`") as caught:
        assert_exact(Squared(2, 3, **WIDE), X, "scale_and_shift generic", diagonal)
    (warning,) = [w for w in caught if w.category is flaxlap.EfficiencyWarning]
    assert f"blocks_test.py:{Squared.__call__.__code__.co_firstlineno + 1}" in str(warning.message)


def test_manual_tag():
    def forward(m, x):
        w, b = m.w[...], m.b[...]
        return (
            jax.vmap(lambda x: kfac_jax.register_dense(x @ doubled(w) / 2 + b, x, w, b))(
                jnp.stack([x, x * x])
            )
            @ MIX
        )

    assert_exact(Model(forward, w=nnx.Param(normal(2, 3)), b=nnx.Param(normal(3))), X, "dense dense")


@pytest.mark.parametrize(("name", "kind"), [("kernel", "dense"), ("bias", "scale_and_shift")])
def test_wrt(name, kind):
    model = Model(lambda m, x: m.layer(x) * MIX[:, 0], layer=linear(2, 3))
    assert_exact(model, X, kind, wrt=nnx.PathContains(name))


@pytest.mark.parametrize("prepare", [lambda model: model, flaxlap.intercept])
@pytest.mark.parametrize(
    "make",
    [
        lambda: workloads.FermiNet(4, nnx.Rngs(0), 8, 4, 2, 2),
        lambda: workloads.Psiformer(4, nnx.Rngs(0), 8, 2, 1, 2),
    ],
)
def test_only_the_envelopes_of_wave_functions_are_diagonal(make, prepare):
    model = prepare(make())
    graph = nnx.graphdef(model)
    optimizer = Optimizer(model, workloads.normal(3, 4, 3), learning_rate=0.1, damping=0.1)
    others = [path for path, kind in optimizer.blocks.items() if kind != "dense" and "norm" not in str(path)]
    assert others == [("head", "decay"), ("head", "scale")]
    assert len(optimizer.blocks) == len(jax.tree.leaves(nnx.state(model)))
    assert nnx.graphdef(model) == graph
    rows = [line.split() for line in str(optimizer).splitlines()]
    for path, kind in optimizer.blocks.items():
        assert any(row[0] == "/".join(map(str, path)) and kind in row for row in rows)
