"""`flaxlap.nn.slogpfaffian`, against the Pfaffian's expansion along a row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxlap
from flaxlap.nn import slogpfaffian
from tests import oracle
from tests.oracle import assert_close, normal


def by_expansion(a, rows=None):
    """Returns the Pfaffian of the antisymmetric part of `a` as a polynomial in its entries."""
    rows = list(range(a.shape[-1])) if rows is None else rows
    if not rows:
        return 1
    first, *others = rows
    total = 0
    for position, second in enumerate(others):
        entry = (a[..., first, second] - a[..., second, first]) / 2
        rest = others[:position] + others[position + 1 :]
        total = total + (-1) ** position * entry * by_expansion(a, rest)
    return total


def expected_sign_and_log(a):
    pfaffian = by_expansion(a)
    if jnp.iscomplexobj(a):
        return pfaffian / jnp.abs(pfaffian), jnp.log(jnp.abs(pfaffian))
    return jnp.sign(pfaffian), jnp.log(jnp.abs(pfaffian))


def random_matrices(kind, *shape):
    return normal(0, *shape) + 1j * normal(1, *shape) if kind is complex else normal(0, *shape)


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("order", [2, 8])
def test_values(kind, order):
    a = random_matrices(kind, 3, 5, order, order)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(slogpfaffian)(a)
    assert_close(found, expected_sign_and_log(a))


def test_the_sign_does_not_depend_on_units():
    a = normal(0, 50, 8, 8)
    units = 2.0 ** np.random.default_rng(0).integers(-20, 21, (50, 8, 1))
    sign, _ = jax.jit(slogpfaffian)(np.float32(units * a * units.swapaxes(1, 2)))
    np.testing.assert_array_equal(sign, np.sign(by_expansion(a)))


def test_singular_empty_integer_and_half_precision_matrices():
    singular = np.zeros((4, 4))
    singular[0, 1] = 1
    for a in (singular, singular + 0j):
        assert tuple(jax.jit(slogpfaffian)(a)) == (0, -np.inf)
    assert slogpfaffian(np.zeros((0, 0))) == (1, 0)
    assert slogpfaffian(np.zeros((0, 4, 4)))[1].shape == (0,)
    assert_close(slogpfaffian(np.array([[0, 0], [6, 0]])), (-1.0, np.log(3)))
    assert slogpfaffian(np.array([[0, 2], [0, 0]], np.float16))[1].dtype == np.float16


@pytest.mark.parametrize(
    ("shape", "cause"), [((4,), "square"), ((2, 4), "square"), ((2, 3, 3), "odd order 3")]
)
def test_bad_shapes(shape, cause):
    with pytest.raises(flaxlap.Error, match=cause) as caught:
        slogpfaffian(np.ones(shape))
    assert "pfaffian_test.py" in str(caught.value)


def pairing(kind, mixes_particles):
    """Returns two pairing matrices of four particles, as a function of their positions."""
    kernel = normal(2, 2, 5)
    pairs = random_matrices(kind, 2, 5, 5)

    def matrices(r):
        orbitals = jnp.tanh(r @ kernel + (jnp.sin(r).sum() if mixes_particles else 0))
        return jnp.einsum("ia,gab,jb->gij", orbitals, pairs, orbitals)

    return matrices


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("mixes_particles", [False, True])
def test_laplacian(kind, mixes_particles):
    matrices = pairing(kind, mixes_particles)
    walkers = normal(3, 2, 4, 2)
    jet = flaxlap.forward_laplacian(lambda r: slogpfaffian(matrices(r)))
    nested = lambda r: oracle.nested_autodiff(lambda r: expected_sign_and_log(matrices(r)), r)
    assert_close(jax.jit(jax.vmap(jet))(walkers), jax.jit(jax.vmap(nested))(walkers))


@pytest.mark.parametrize("kind", [float, complex])
def test_plain_autodiff_and_higher_derivatives(kind):
    matrices = pairing(kind, mixes_particles=True)
    r = normal(3, 4, 2)
    d = flaxlap.partials(8)
    third = d[0] * d[1] * d[5]

    def derivatives_with(pfaffian, third_derivative):
        def psi(r):
            sign, log = pfaffian(matrices(r))
            return jnp.sum((sign * jnp.exp(log).astype(sign.dtype)).real + log)

        return jax.jit(lambda r: (jax.hessian(psi)(r), third_derivative(psi, r)))(r)

    found = derivatives_with(slogpfaffian, lambda psi, r: flaxlap.derivatives(psi, third)(r))
    expected = derivatives_with(expected_sign_and_log, lambda psi, r: oracle.by_nested_jvp(psi, third, r))
    assert_close(found, expected)


def test_it_runs_as_a_determinant():
    matrices = pairing(float, mixes_particles=True)
    rows = flaxlap.explain(lambda r: slogpfaffian(matrices(r))[1], normal(3, 4, 2)).rows
    plan = " ".join(step for row in rows for step in row.plan)
    assert "determinant" in plan and "scan" not in plan
