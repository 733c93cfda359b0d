import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from jax.experimental import sparse

import flaxlap
from tests.oracle import assert_close, assert_matches_oracle, curved, indefinite, nested_autodiff, normal

X = normal(0, 3, 3)
B = normal(1, 3, 2)
SPARSE = np.array([[1.0, 0, 2], [0, 0, 3], [0, -1, 0]])


def spd(a):
    return a @ a.T + np.diag([1.0, 2, 4])


def mixed(a):
    return jnp.tanh(a @ a.T @ normal(2, 3, 3) / 3) + a


def phased(a):
    return a * jnp.exp(1j * a[:, ::-1])


CASES = {
    "slogdet_by_rows": jnp.linalg.slogdet,
    "slogdet_by_columns": lambda a: jnp.linalg.slogdet(a.T),
    "slogdet_dense": lambda a: jnp.linalg.slogdet(jnp.stack([mixed(a), mixed(a)[::-1]])),
    "slogdet_complex": lambda a: [jnp.linalg.slogdet(phased(a)), jnp.linalg.slogdet(phased(mixed(a)))],
    "slogdet_small": lambda a: [jnp.linalg.slogdet(a[:n, :n]) for n in (1, 2)],
    "slogdet_vmapped": lambda a: [
        jax.vmap(jnp.linalg.slogdet, axis)(jnp.stack([a, mixed(a), a.T + 1], axis)) for axis in (0, 1, 2)
    ],
    "gradient_of_slogdet": jax.grad(lambda a: jnp.linalg.slogdet(a)[1]),
    "det": lambda a: [jnp.linalg.det(a), jnp.linalg.det(jsp.linalg.block_diag(a, a[:1, :1]) + 0.1)],
    "solve": lambda a: [
        jnp.linalg.solve(a, B),
        jnp.linalg.solve(X, a),
        jnp.linalg.solve(phased(a), a[0] + 0j),
    ],
    "solve_batched": lambda a: jnp.linalg.solve(
        a[:, :2, None] * a[:, None, 1:] + 2 * np.eye(2), a[:, :2, None]
    ),
    "inverse": lambda a: [jnp.linalg.inv(a), jnp.linalg.inv(phased(a)), jnp.linalg.matrix_power(a, -2)],
    "lu": lambda a: [jsp.linalg.lu(a)[1:], jsp.linalg.lu_solve(jsp.linalg.lu_factor(a), B)],
    "cholesky": lambda a: [
        jsp.linalg.cho_solve(jsp.linalg.cho_factor(spd(a)), a),
        jsp.linalg.solve(spd(a), B, assume_a="pos"),
    ],
    "qr": lambda a: tuple(jnp.linalg.qr(a[:, :2])),
    "eigh": lambda a: [jnp.linalg.eigvalsh(phased(a) + phased(a).conj().T), jnp.linalg.eigh(spd(a))[1] ** 2],
    "svd": lambda a: [part**2 for part in jnp.linalg.svd(a[:2], full_matrices=False)],
    "pinv": lambda a: [jnp.linalg.pinv(a[:2]), jnp.linalg.lstsq(a[:, :2], a[0])[0]],
    "expm": lambda a: jsp.linalg.expm(a[:2, :2]),
    "conjugate_gradient": lambda a: jsp.sparse.linalg.cg(spd(a), a[0], tol=1e-14)[0],
    "root": lambda a: jax.lax.custom_root(
        lambda y: y**3 + y - a[0, 0] * a[1, 1],
        0.0,
        lambda f, y: jax.lax.fori_loop(0, 30, lambda _, y: y - f(y) / (3 * y * y + 1), y),
        lambda g, y: y / g(1.0),
    ),
    "signal": lambda a: [
        jsp.signal.convolve2d(a, a[:2]),
        jsp.signal.fftconvolve(a[0], a[1]),
        jsp.signal.detrend(a),
    ],
    "dct": lambda a: jsp.fft.dct(a) * jsp.fft.idctn(a),
    "ndimage": lambda a: jsp.ndimage.map_coordinates(a, [1 + jnp.sin(a[0]), 1 + jnp.cos(a[1])], order=1),
    "integrate": lambda a: [
        jsp.integrate.trapezoid(a, jnp.cumsum(a[0] ** 2)),
        jnp.interp(a[0], jnp.arange(3.0) - 1, a[1]),
    ],
    "bcoo": lambda a: [
        sparse.BCOO.fromdense(SPARSE, nse=4) @ a,
        jnp.sin(a @ sparse.BCOO.fromdense(SPARSE, nse=4)),
    ],
    "bcsr": lambda a: sparse.BCSR.fromdense(SPARSE, nse=4) @ a,
}


@pytest.mark.parametrize("name", CASES)
def test_linear_algebra(name):
    assert_matches_oracle(lambda x: CASES[name](curved(x)), X, weights=indefinite(X))


@pytest.mark.parametrize("weights", [None, normal(3, 3, 3)], ids=["identity", "diagonal"])
@pytest.mark.parametrize("name", ["slogdet_by_rows", "slogdet_dense", "slogdet_complex"])
def test_slogdet_with_a_diagonal_metric(name, weights):
    matrix = None if weights is None else np.diag(weights.ravel())
    assert_matches_oracle(lambda x: CASES[name](curved(x)), X, weights=weights, matrix=matrix)


def det_by_minors(a):
    if len(a) == 1:
        return a[0, 0]
    return sum((-1) ** j * a[0, j] * det_by_minors(jnp.delete(a[1:], j, 1)) for j in range(len(a)))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_det_at_and_near_a_singular_matrix(size):
    singular = np.arange(1.0, 1 + size * size).reshape(size, size) ** 2
    singular[1] = 2 * singular[0]
    weights = indefinite(singular)
    exact = jax.jit(lambda a: nested_autodiff(det_by_minors, a, weights))
    ours = jax.jit(flaxlap.forward_laplacian(jnp.linalg.det, weights=weights))
    near = singular + 1e-3 * normal(0, size, size)
    assert_close(ours(near), exact(near))

    found, expected = ours(singular), exact(singular)
    assert_close((found.value, found.jacobian), (expected.value, expected.jacobian))
    if np.isnan(found.laplacian):
        # JAX's own rule for det divides by a pivot. Only where that fails too may the Laplacian be NaN.
        assert np.isnan(jax.jit(jax.hessian(jnp.linalg.det))(singular)).any()
    else:
        assert_close(found.laplacian, expected.laplacian)


def orbitals(r, is_dense):
    """Returns a matrix with a row for each of 6 particles. If it is dense, each row depends on them all."""
    hidden, out = normal(0, 3, 16).astype(r.dtype), normal(1, 16, 6).astype(r.dtype)
    features = r + jnp.tanh(r).mean(0) if is_dense else r
    return jnp.tanh(features @ hidden / 3) @ out


@pytest.mark.parametrize(
    ("kernels", "structure"),
    [("auto", "dense"), ("xla", "dense"), ("auto", "sparse"), ("auto", "full_weights"), ("auto", "complex")],
)
def test_slogdet_near_a_node_in_any_layout_and_units(kernels, structure):
    """Two particles nearly meet, and the kinetic energy is a small difference of two large terms."""
    walkers = normal(2, 256, 6, 3)
    walkers[:, 1] = walkers[:, 2] + 1e-2 * normal(3, 256, 3)
    walkers = walkers.astype(np.float32)
    weights = np.eye(18, dtype=np.float32) + np.float32(0.1) * (structure == "full_weights")

    def log_psi(r, scales, is_turned):
        matrix = orbitals(r, structure != "sparse")
        if structure != "sparse":
            matrix = jnp.where(is_turned, matrix.T, matrix)
        if structure == "complex":
            matrix = matrix * np.exp(1j * normal(4, 6)).astype(np.complex64)
        return jnp.linalg.slogdet(matrix * scales)[1]

    def energies(jet_of):
        def energy(r, scales, is_turned):
            jet = jet_of(lambda r: log_psi(r, scales, is_turned), r)
            gradient = jet.jacobian.ravel().astype(np.float64)
            return jet.laplacian + gradient @ weights @ gradient

        return jax.jit(jax.vmap(energy, (0, 0, None)))

    options = dict(kernels=kernels, weights=weights if structure == "full_weights" else None)
    ours = energies(lambda fn, r: flaxlap.forward_laplacian(fn, **options)(r))
    nested = energies(lambda fn, r: nested_autodiff(fn, r, weights, reverse=True))
    ones = np.ones((256, 6, 6), np.float32)
    powers = np.float32(2) ** np.random.default_rng(5).integers(-40, 41, (2, 256, 6)).astype(np.float32)
    rescaled = powers[0, :, :, None] * powers[1, :, None, :]
    exact = nested(walkers.astype(np.float64), ones, False)
    for is_turned in (False, True):
        yardstick = np.median(abs(nested(walkers, ones, is_turned) - exact))
        for scales in (ones, rescaled):
            assert np.median(abs(ours(walkers, scales, is_turned) - exact)) < 1.5 * yardstick


def test_namesake_of_slogdet_keeps_its_meaning():
    @jax.jit
    def slogdet(a):
        return _twice(a)

    @jax.custom_jvp
    def _twice(a):
        return jnp.trace(a), jnp.sum(a * a)

    _twice.defjvp(lambda x, t: (_twice(*x), (jnp.trace(t[0]), 2 * jnp.sum(x[0] * t[0]))))
    assert_matches_oracle(slogdet, X)


def operations(fn, x):
    return sum(row.operations for row in flaxlap.explain(fn, x).rows)


def test_slogdet_is_cheaper_for_sparse_rows():
    def rows(r):
        return jnp.tanh(r @ normal(0, 3, 24))

    r = normal(1, 24, 3)
    sparse_rows = operations(lambda r: jnp.linalg.slogdet(rows(r))[1], r)
    assert 6 * sparse_rows < operations(lambda r: jnp.linalg.slogdet(rows(r) * r.sum())[1], r)


@pytest.mark.parametrize("length", [11, 30])
def test_sum_of_products_of_long_rows(length):
    up, x = normal(0, 2, 3, 32), normal(1, 2, length, 3) / 3
    assert_matches_oracle(
        lambda x: jnp.einsum("njd,njd->nd", jnp.sin(x @ up[0]), jnp.cos(x.sum(1, keepdims=True) * x @ up[1])),
        x,
    )


def test_complex_determinant_with_bloch_phases():
    waves = normal(0, 2, 6)
    assert_matches_oracle(
        lambda x: jnp.linalg.slogdet(jnp.exp(1j * x @ waves) * jnp.sin(x @ waves + x.sum())), normal(1, 6, 2)
    )
