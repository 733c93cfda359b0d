"""Bad input stops at trace time, with an error that names the user's line and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import flaxlap
from flaxlap import forward_laplacian as lap

X = np.ones((3, 3))


def opaque(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def exported(x):
    return jax.export.export(jax.jit(jnp.sin))(X).call(x)


def with_rule(rule):
    fn = flaxlap.custom_laplacian(jnp.sin)
    fn.defrule(rule)
    return fn


def linear():
    return nnx.Linear(3, 3, rngs=nnx.Rngs(0))


MISTAKES = {
    "integer": (lambda: lap(jnp.sin)(np.arange(3)), TypeError, "int64.*Convert"),
    "complex": (lambda: lap(jnp.sin)(1j * X), TypeError, "real and imaginary"),
    "string": (lambda: lap(jnp.sin)("x"), TypeError, "holds str"),
    "no_array": (lambda: lap(lambda _: 1.0)({}), ValueError, "no array"),
    "not_callable": (lambda: lap(X), TypeError, "cannot be called"),
    "argnums_type": (lambda: lap(jnp.sin, "x"), TypeError, "position"),
    "argnums_range": (lambda: lap(jnp.sin, 1)(X), ValueError, "1 positional"),
    "argnums_twice": (lambda: lap(jnp.add, (0, -2))(X, X), ValueError, "twice"),
    "argnums_module": (lambda: lap(lambda m, n, x: m(x))(linear(), 2, X), TypeError, "argnums=2"),
    "kernels": (lambda: lap(jnp.sin, kernels="fast"), ValueError, "native"),
    "no_aux": (lambda: lap(jnp.sin, has_aux=True)(X), TypeError, "pair"),
    "text_result": (lambda: lap(lambda x: (x, "a"))(X), TypeError, "has_aux"),
    "masses_of_lower_rank": (lambda: lap(jnp.sin, weights=np.ones(3))(X), ValueError, r"masses\[:, None\]"),
    "weights_shape": (lambda: lap(jnp.sin, weights=np.ones((8, 8)))(X), ValueError, r"\(9, 9\)"),
    "weights_tree": (lambda: lap(lambda p: p["a"], weights={"b": 1.0})({"a": X}), ValueError, "pytree"),
    "weights_complex": (lambda: lap(jnp.sin, weights=1j * X)(X), TypeError, "real"),
    "weights_text": (lambda: lap(jnp.sin, weights="identity")(X), TypeError, "real"),
    "block_shape": (
        lambda: lap(jnp.sin, weights=flaxlap.BlockDiagonal(np.ones((1, 2, 3))))(X),
        ValueError,
        "N d",
    ),
    "low_rank_shape": (lambda: lap(jnp.sin, weights=flaxlap.LowRank(X))(X), ValueError, "LowRank"),
    "sparse_shape": (lambda: lap(jnp.sin, weights=sparse.eye(3))(X), ValueError, "sparse"),
    "no_derivative": (lambda: lap(opaque)(X), NotImplementedError, "(?s)pure_callback.*custom_laplacian"),
    "exported": (lambda: lap(exported)(X), NotImplementedError, "jax.export.*Python function"),
    "scatter_apply": (lambda: lap(lambda x: x.at[0].apply(jnp.sin))(X), NotImplementedError, "scatter"),
    "closed_over_state": (
        lambda: lap(lambda x, drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)): drop(x))(X),
        NotImplementedError,
        "as an argument",
    ),
    "rule_shape": (
        lambda: lap(with_rule(lambda x: flaxlap.jets.apply(jnp.sum, x)))(X),
        ValueError,
        "same shapes",
    ),
    "rule_tree": (lambda: lap(with_rule(lambda x: (x, x)))(X), ValueError, "same structure"),
    "rule_returns_none": (lambda: lap(with_rule(lambda x: None))(X), ValueError, "same structure"),
    "rule_drops_the_jet": (lambda: lap(with_rule(lambda x: jnp.sin(x.value)))(X), TypeError, "no jet"),
    "jet_as_array": (lambda: lap(with_rule(lambda x: 2 * x))(X), TypeError, "jets.apply"),
    "slope_shape": (
        lambda: lap(with_rule(lambda x: flaxlap.jets.elementwise(x, x.value, np.ones(2), 0)))(X),
        ValueError,
        "broadcast",
    ),
    "intercept_function": (lambda: flaxlap.intercept(jnp.sin), TypeError, "nnx.Module"),
    "layer_rule_for_function": (lambda: flaxlap.register_layer_rule(jnp.sin), TypeError, "custom_laplacian"),
    "primitive_rule_for_function": (lambda: flaxlap.register_primitive_rule(jnp.sin), TypeError, "primitive"),
    "chunk_size": (lambda: flaxlap.chunked_vmap(jnp.sin, chunk_size=0), ValueError, "positive"),
    "batch_sizes": (lambda: flaxlap.chunked_vmap(jnp.add)(X, X[:2]), ValueError, r"\[2, 3\]"),
    "in_axes": (lambda: flaxlap.chunked_vmap(jnp.add, (0,))(X, X), ValueError, "entry for each"),
    "axis_of_scalar": (lambda: flaxlap.chunked_vmap(jnp.add)(X, 1.0), ValueError, "Give None"),
    "attention_shapes": (lambda: flaxlap.nn.attention(X, X, X), ValueError, "query"),
    "merge_shapes": (lambda: flaxlap.nn.merge(X, X, X), ValueError, "tensor"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    mistake, builtin, words = MISTAKES[name]
    with pytest.raises(flaxlap.Error, match=words) as caught:
        jax.eval_shape(mistake)
    assert isinstance(caught.value, builtin)
    assert "errors_test.py:" in str(caught.value)


def test_error_names_the_layer_and_changes_nothing():
    model = nnx.Sequential(
        linear(), nnx.Linear(3, 3, dot_general=lambda x, *_, **__: opaque(x), rngs=nnx.Rngs(0))
    )
    before = nnx.graphdef(model), jax.config.jax_default_matmul_precision
    with pytest.raises(flaxlap.Error, match="in layer layers/1"):
        lap(model)(X)
    assert (nnx.graphdef(model), jax.config.jax_default_matmul_precision) == before
    assert type(model.layers[0]) is nnx.Linear


def test_error_under_a_library_names_it_and_the_users_line(tmp_path):
    source = "import jax\ndef solve(x):\n    return jax.pure_callback(abs, x, x)"
    exec(compile(source, tmp_path / "site-packages/solver/core.py", "exec"), library := {})
    with pytest.raises(
        flaxlap.Error, match=r"core.py:3, called from .*errors_test.py.*comes from solver"
    ) as caught:
        lap(lambda x: library["solve"](x))(X)
    assert "elementwise" not in str(caught.value)
