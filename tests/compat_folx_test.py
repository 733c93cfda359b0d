"""The stand-in for folx, beside folx itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap.compat import folx as ours
from tests.oracle import normal

W = normal(0, 2, 3)


@pytest.fixture
def theirs():
    return pytest.importorskip("folx")


def slater(x):
    return jnp.linalg.slogdet(jnp.tanh(x.reshape(3, 2) @ W))


def complex_slater(x):
    sign, log = jnp.linalg.slogdet(jnp.exp(1j * x.reshape(3, 2) @ W))
    return jnp.angle(sign), log


def sum_of_determinants(x):
    signs, logs = jax.vmap(slater)(jnp.stack([x, x**2]))
    return jax.nn.logsumexp(logs, b=signs, return_sign=True)


def several(a, b, shift=0.0):
    return {"matrix": jnp.outer(jnp.sin(a + shift), b["y"] ** 2), "fixed": jnp.ones(2), "linear": 2 * a.sum()}


def fields(tree):
    """Each result as its three arrays, so that a plain array in place of one changes the structure."""
    is_result = lambda node: hasattr(node, "laplacian")
    parts = lambda node: [node.x, node.jacobian.dense_array, node.laplacian] if is_result(node) else node
    return jax.tree.map(parts, tree, is_leaf=is_result)


def assert_same(found, expected):
    close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)
    jax.tree.map(close, fields(found), fields(expected))


@pytest.mark.parametrize("fn", [slater, complex_slater, sum_of_determinants])
def test_wave_functions(theirs, fn):
    x = normal(1, 6)
    assert_same(ours.forward_laplacian(fn, sparsity_threshold=6)(x), theirs.forward_laplacian(fn)(x))


@pytest.mark.parametrize("weights", [{}, {"weights": 2.0}, {"weights": (normal(3, 2), 0.5)}])
def test_all_positional_arguments_count(theirs, weights):
    args = normal(1, 2), {"y": normal(2, 3)}
    expected = theirs.forward_laplacian(lambda *args: several(*args, shift=0.3))(*args, **weights)
    assert_same(ours.forward_laplacian(several)(*args, shift=0.3, **weights), expected)


def test_a_second_call_without_jit_has_the_same_structure():
    run, x = ours.forward_laplacian(lambda x: (jnp.sign(x), x**2), disable_jit=True), normal(1, 1)
    for _ in range(2):
        assert_same(run(x), (np.sign(x), [x**2, 2 * x[None], np.full(1, 2.0)]))


def test_the_operator_in_batches(theirs):
    def run(folx):
        def local(scale, data, power):
            operator = folx.ForwardLaplacianOperator(sparsity_threshold=0)
            return operator(lambda x: jnp.sum(scale * x * data["charges"]) ** power)(data["x"])

        batched = folx.batched_vmap(local, 2, in_axes=(None, {"x": 1, "charges": None}), out_axes=(0, 1))
        return jax.jit(lambda x: batched(0.5, {"x": x, "charges": W[0]}, power=3))(normal(1, 3, 5))

    assert_same(run(ours), run(theirs))


def test_each_name_of_folx_works_or_names_our_way(theirs):
    for name in {*theirs.__all__, "api"} - set(ours.__all__):
        with pytest.raises(flaxlap.Error, match=rf"no folx\.{name}, .* Use "):
            getattr(ours, name)


COMPLEX = normal(1, 2) + 1j * normal(2, 2)


@pytest.mark.parametrize(
    "fn, args, options",
    [
        (lambda x, n: x**2 * n + jnp.sin(n), (W[0], np.arange(3)), {}),
        (lambda n: jnp.sin(n), (3,), {}),
        (lambda x, z: (jnp.sin(x) * z**3, z * z.conj()), (W[:, 0], COMPLEX), {}),
        (lambda z: z**3, (COMPLEX,), {"weights": 1 + 2j}),
        (lambda pair: jnp.sin(pair[0] * pair[1]), ((W[0], W[1]),), {"weights": (2.0, 0.5)}),
    ],
)
def test_integer_and_complex_arguments(theirs, fn, args, options):
    assert_same(ours.forward_laplacian(fn)(*args, **options), theirs.forward_laplacian(fn)(*args, **options))


def test_an_index_a_mask_and_a_key_are_constants():
    def fn(x, index, mask, key):
        return jnp.where(mask, x[index] ** 2, jax.random.normal(key, dtype=x.dtype))

    found = ours.forward_laplacian(fn)(np.float32([1, 3]), 1, True, jax.random.key(0))
    assert_same(found, [np.float32(9), np.float32([0, 6, 0, 0, 0]), np.float32(2)])


def test_results_have_the_attributes_of_folx(theirs):
    found, expected = (folx.forward_laplacian(lambda x: jnp.exp(1j * x**2))(W) for folx in (ours, theirs))
    # These fail in folx too where the Jacobian is dense.
    only_sparse = {"sparse", "sparse_jacobian", "materialize_for_idx", "get_index_mask"}
    calls = dict(astype=[np.complex64], conj=[], construct_jac_for=[np.array([4, 1])], from_dense=[W])
    for a, b in [(found, expected), (found.jacobian, expected.jacobian)]:
        for name in set(dir(b)) - set(dir(())) - only_sparse:
            if not name.startswith("_"):
                pair = [getattr(x, name)(*calls[name]) if name in calls else getattr(x, name) for x in (a, b)]
                if name == "dtype":
                    assert pair[0] == pair[1]
                else:
                    assert_same(*map(jax.tree.leaves, pair))
    assert_same(found.real.astype(int), expected.real.astype(int))
    assert_same((found.jacobian + found.jacobian).data, 2 * expected.dense_jacobian)


def test_a_result_is_taken_as_an_input(theirs):
    def run(folx):
        first = folx.forward_laplacian(lambda x: jnp.sin(x @ W))(W[:, 0])
        return folx.forward_laplacian(lambda y, scale: jnp.exp(scale * y).prod())(first, W[0])

    assert_same(run(ours), run(theirs))


def test_a_result_that_the_batch_shares(theirs):
    def run(folx, size, out_axes):
        return folx.batched_vmap(lambda w, x: (w * x, 2 * w, None), size, (None, 0), out_axes)(
            W[0], W.T[:, 0]
        )

    assert_same(run(ours, 2, (1, None, 0)), run(theirs, 3, (1, None, 0)))
    with pytest.raises(ValueError, match="out_axes"):
        run(ours, 2, None)
