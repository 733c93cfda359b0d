"""The transform's interface, and how it composes with JAX's."""

import concurrent.futures
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from tests.oracle import assert_close, indefinite, nested_autodiff, normal

X = normal(0, 3, 2)
PARAMS = [normal(1, 2, 8), normal(2, 8, 8) / 2, normal(3, 8, 3)]


def network(params, r):
    h = jnp.tanh(r @ params[0])
    h = jax.nn.silu((h + h.mean(0)) @ params[1])
    return jnp.linalg.slogdet(h @ params[2])[1]


def jet_of(params, x, weights=None, **options):
    return flaxlap.forward_laplacian(network, 1, weights=weights, **options)(params, x)


def expected_jet(params, x, weights=None):
    return nested_autodiff(lambda r: network(params, r), x, weights)


@pytest.mark.parametrize("weights", [None, indefinite(X)], ids=["identity", "full"])
def test_reverse_and_forward_derivatives(weights):
    def derivatives(transform):
        loss = lambda args: sum(jnp.sum(jnp.sin(part / 50)) for part in transform(*args))
        args = (PARAMS, X, weights)
        return jax.jit(lambda args: (jax.grad(loss)(args), jax.jvp(loss, [args], [args])))(args)

    assert_close(derivatives(jet_of), derivatives(expected_jet))


def test_biharmonic():
    u = lambda x: jnp.sum(jnp.tanh(jnp.tanh(x @ PARAMS[0]) @ PARAMS[1]))
    twice = flaxlap.forward_laplacian(lambda x: flaxlap.forward_laplacian(u)(x).laplacian)
    assert_close(
        jax.jit(twice)(X[0]),
        jax.jit(lambda x: nested_autodiff(lambda y: jnp.trace(jax.hessian(u)(y)), x))(X[0]),
    )


def test_inner_transform_closes_over_the_outer_input():
    inner = lambda a: flaxlap.forward_laplacian(lambda b: jnp.sin(a * b).prod(), weights=a**2)(X[1]).laplacian
    plain = lambda a: jnp.diagonal(jax.hessian(lambda b: jnp.sin(a * b).prod())(X[1])) @ a**2
    assert_close(
        jax.jit(flaxlap.forward_laplacian(inner))(X[0]), jax.jit(lambda a: nested_autodiff(plain, a))(X[0])
    )


def test_several_arguments_keywords_and_aux():
    def fn(a, count, b, *, label):
        return {"y": jnp.sin(a["p"] * b).sum() * count}, {
            "label": label,
            "sum": b.sum(),
            "next": jnp.nextafter(b, 9),
        }

    a = {"p": X}
    jet, aux = flaxlap.forward_laplacian(fn, (-1, 0), has_aux=True)(a, 3, X[::-1], label="text")
    assert_close(jet, nested_autodiff(lambda args: fn(args[1], 3, args[0], label="")[0], (X[::-1], a)))
    assert aux["label"] == "text" and aux["sum"] == pytest.approx(X.sum())


def test_results_that_have_no_derivative():
    jet = flaxlap.forward_laplacian(lambda x: (jnp.argmax(x), 2.0, None))(X)
    assert jet.jacobian[0].dtype == jet.laplacian[0].dtype == jax.dtypes.float0
    assert jet.value[1] == 2 and not jet.jacobian[1].any() and jet.jacobian[1].shape == X.shape


def test_jet_passes_through_vmap_and_scan():
    batch = normal(4, 2, 3, 2)
    mapped = jax.jit(jax.vmap(lambda x: jet_of(PARAMS, x)))(batch)
    assert isinstance(mapped, flaxlap.Jet)
    assert_close(jax.lax.map(lambda x: jet_of(PARAMS, x), batch), mapped)


def test_without_jit():
    fn = lambda x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, normal(1, 2, 2, 2))[0]
    with jax.disable_jit():
        found = flaxlap.forward_laplacian(fn)(X)
    assert_close(found, jax.jit(lambda x: nested_autodiff(fn, x))(X))


def test_threads_do_not_share_their_weights():
    def run(scale):
        return jax.jit(lambda x: jet_of(PARAMS, x, scale * np.ones((3, 2))).laplacian / scale)(X)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(
            list(pool.map(run, [1.0, -2.0, 3.0])), jax.jit(jet_of)(PARAMS, X).laplacian
        )


@pytest.mark.needs_kernels
def test_choice_of_kernels():
    def text(kernels, platform="cpu"):
        traced = jax.jit(lambda x: jet_of(PARAMS, x, kernels=kernels)).trace(X)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "@flaxlap_dense" in text("auto") and "@flaxlap_slogdet" in text("native")
    assert "@flaxlap" not in text("xla") and "@flaxlap" not in text("auto", "tpu")
    with pytest.raises(flaxlap.Error, match="no kernel library for rocm"):
        text("native", "rocm")


def test_missing_library_warns_once_and_still_works(monkeypatch):
    from flaxlap._src.kernels.runtime import library

    expected = jax.jit(jet_of)(PARAMS, X)
    monkeypatch.setattr(library, "load", lambda platform: None)
    library._warn_once.cache_clear()
    with pytest.warns(flaxlap.EfficiencyWarning, match="XLA path") as caught:
        assert_close(jax.jit(lambda x: jet_of(PARAMS, x))(X), expected)
    assert len(caught) == 1
    with pytest.raises(flaxlap.Error, match="no kernel library for cpu"):
        jax.jit(flaxlap.forward_laplacian(jnp.sin, kernels="native"))(X)


def test_products_keep_full_precision_unless_asked():
    def products():
        text = jax.jit(lambda x: jet_of(PARAMS, x, kernels="xla")).lower(X).as_text()
        return [line for line in text.splitlines() if "stablehlo.dot_general" in line]

    assert products() and all("HIGHEST, HIGHEST" in line for line in products())
    with jax.default_matmul_precision("bfloat16"):
        assert any("HIGHEST" not in line for line in products())


@pytest.mark.parametrize(("dtype", "rtol"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-1)])
@pytest.mark.parametrize(
    "weights", [None, 2.0, np.abs(X), indefinite(X)], ids=["identity", "scalar", "diagonal", "full"]
)
def test_no_silent_promotion(dtype, rtol, weights):
    def fn(r, dtype):
        first, second = (p.astype(dtype) for p in PARAMS[:2])
        h = jnp.tanh(jax.nn.softplus(r.astype(dtype) @ first) @ second / 4)
        return h.mean(0) * h[0], jnp.dot(h, h.T, preferred_element_type=r.dtype)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jet = jax.jit(flaxlap.forward_laplacian(lambda r: fn(r, dtype), weights=weights))(
            X.astype(np.float32)
        )
    assert all(part[0].dtype == dtype and part[1].dtype == jnp.float32 for part in jet)
    exact = jax.jit(flaxlap.forward_laplacian(lambda r: fn(r, jnp.float64), weights=weights))(X)
    assert_close(jax.tree.map(lambda y: y.astype(float), jet), exact, rtol)


def test_import_starts_no_back_end_and_no_kfac():
    code = "import sys, flaxlap, jax; assert 'flaxlap.kfac' not in sys.modules\n"
    code += "jax.config.update('jax_num_cpu_devices', 3)"  # fails once a back end has started
    subprocess.run([sys.executable, "-c", code], check=True)


def test_linen_and_equinox_models():
    import flax.linen

    equinox = pytest.importorskip("equinox")
    linen = flax.linen.Sequential(
        [flax.linen.Dense(8), jnp.tanh, flax.linen.LayerNorm(), flax.linen.Dense(2)]
    )
    variables = linen.init(jax.random.key(0), X[0])
    mlp = equinox.nn.MLP(2, 2, 8, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    for fn in (lambda x: linen.apply(variables, x), mlp):
        assert_close(
            jax.jit(flaxlap.forward_laplacian(fn))(X[0]),
            jax.jit(lambda x, fn=fn: nested_autodiff(fn, x))(X[0]),
        )
