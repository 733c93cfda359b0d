import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxlap
from flaxlap.operators import diffusion_generator, kinetic_energy, spin_energy
from tests.oracle import assert_close, nested_autodiff, normal

SPIN = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]) / 2
EDGES = np.array([(0, 1), (2, 1), (3, 0), (0, 2), (0, 1)])


def test_hydrogen_with_a_moving_nucleus():
    reduced = 5 / 6

    def log_psi(r):
        return -reduced * jnp.linalg.norm(r[0] - r[1])

    r = normal(0, 2, 3)
    kinetic = jax.jit(kinetic_energy(log_psi, masses=[1, 5]))(r)
    assert_close(kinetic - 1 / np.linalg.norm(r[0] - r[1]), np.float64(-reduced / 2))


@pytest.mark.parametrize("masses", [None, 2.0, np.array([1.0, 2.0, np.inf]), np.array([[1.0], [2.0], [3.0]])])
def test_plane_waves_in_a_gaussian(masses):
    k, r = normal(0, 3, 3), normal(1, 3, 3)
    kinetic = kinetic_energy(lambda k, r: jnp.sum(1j * k * r - r**2 / 2), 1, masses=masses)
    m = np.reshape(1 if masses is None else masses, (-1, 1))
    assert_close(jax.jit(kinetic)(k, r), np.sum((1 - (1j * k - r) ** 2) / (2 * m)))


@pytest.mark.parametrize("phase", [0, 1j])
def test_a_sign_and_a_log_of_flat_positions(phase):
    k, r, masses = normal(0, 2, 3), normal(1, 9), np.array([1.0, 2.0, 5.0])
    orbitals = lambda r: jnp.exp(np.array([[1], [1 + phase]]) * k @ r.reshape(3, 3).T).T
    matrix = lambda r: jnp.pad(orbitals(r), [(0, 0), (0, 1)], constant_values=1)
    with jax.numpy_dtype_promotion("standard"):
        hessian = jax.jit(jax.jacfwd(jax.jacfwd(lambda r: jnp.linalg.det(matrix(r)))))(r)
        expected = -np.sum(np.diag(hessian) / masses.repeat(3)) / (2 * np.linalg.det(matrix(r)))
        kinetic = kinetic_energy(lambda r: jnp.linalg.slogdet(matrix(r)), masses=masses)
        assert_close(jax.jit(kinetic)(r), expected)


@pytest.mark.parametrize("form", ["log", "real sign", "one sign", "complex sign"])
def test_a_vector_of_states(form):
    k, r, masses = normal(0, 3, 3, 3), normal(1, 3, 3), np.array([1.0, 2.0, 5.0])

    def log_psi(r):
        angle, log = jnp.sum(k * r, (1, 2)), -jnp.sum(k**2 * r**2, (1, 2)) / 2
        signs = {"real sign": jnp.sign(angle), "one sign": -1, "complex sign": jnp.exp(1j * angle)}
        return log + 1j * angle if form == "log" else (signs[form], log)

    gradient = -(k**2) * r + (1j * k if form in ("log", "complex sign") else 0)
    expected = np.sum((k**2 - gradient**2) / (2 * masses[:, None]), (1, 2))
    assert_close(jax.jit(kinetic_energy(log_psi, masses=masses))(r), expected)


def test_a_bad_traced_mass_gives_nan():
    energy = lambda mass: kinetic_energy(lambda r: r @ r, masses=mass)(np.ones(2))
    assert np.isnan(jax.jit(energy)(-1.0))


def test_an_angle_does_not_pass_for_a_sign():
    kinetic = kinetic_energy(lambda r: (r.sum(), r @ r))
    with pytest.raises(flaxlap.Error, match="phase angle"):
        kinetic(np.ones(3))
    assert np.isnan(jax.jit(kinetic)(np.ones(3)))


def test_masses_of_a_pytree_can_be_differentiated():
    x = {"electrons": normal(0, 2, 3), "nucleus": normal(1, 3)}

    def energy(mass):
        gaussian = lambda x: -sum(jnp.sum(r**2) for r in x.values()) / 2
        return kinetic_energy(gaussian, masses={"electrons": 1, "nucleus": mass})(x)

    assert_close(jax.jit(jax.grad(energy))(2.0), -np.sum(1 - x["nucleus"] ** 2) / 8)


def su2(seed, sites):
    a, b = normal(seed, 2, sites) + 1j * normal(seed + 1, 2, sites)
    q = np.moveaxis([[a, b], [-b.conj(), a.conj()]], -1, 0)
    return q / np.sqrt(abs(a) ** 2 + abs(b) ** 2)[:, None, None]


def product_state(q):
    return functools.reduce(jnp.kron, q[:, 0] if q.ndim == 3 else q)


def hamiltonian(sites, edges, matrices, field=0.0):
    s = [
        [np.kron(np.kron(np.eye(2**i), a), np.eye(2 ** (sites - i - 1))) for a in SPIN] for i in range(sites)
    ]
    h = np.einsum("ia,iamn->mn", np.broadcast_to(field, (sites, 3)), s)
    return h + sum(np.einsum("ab,amk,bkn->mn", m, s[i], s[j]) for (i, j), m in zip(edges, matrices))


def as_matrices(exchange, count):
    j = np.broadcast_to(exchange, (count, *np.shape(exchange)[1:]))
    return j if j.ndim == 3 else j.reshape(count, -1, 1) * np.eye(3)


def assert_acts_as(matrix, q, traced=None, **options):
    c = normal(5, len(matrix)) + 1j * normal(6, len(matrix))
    energy = lambda q, traced: spin_energy(lambda q: jnp.log(product_state(q) @ c), **options, **traced)(q)
    basis = np.asarray(product_state(q))
    assert_close(jax.jit(energy)(q, traced or {}), basis @ matrix @ c / (basis @ c))


@pytest.mark.parametrize("shape", [(), (5,), (5, 3), (5, 3, 3), (1, 3), (1, 3, 3)])
def test_exchange_on_edges(shape):
    exchange, field = normal(0, *shape), normal(1, 4, 3)
    matrix = hamiltonian(4, EDGES, as_matrices(exchange, 5), field)
    assert_acts_as(matrix, su2(2, 4), exchange=exchange, edges=EDGES, field=field)


@pytest.mark.parametrize("form, mirror", [((), True), ((3,), False), ((3, 3), True)])
def test_exchange_in_a_table(form, mirror):
    pairs, table = [*itertools.combinations(range(3), 2)], np.zeros((3, 3, *form))
    for (i, j), own in zip(pairs, exchange := normal(0, 3, *form)):
        table[i, j], table[j, i] = own, mirror * own.T
    matrix = hamiltonian(3, pairs, as_matrices(exchange, 3), [1, 2, 3])
    assert_acts_as(matrix, su2(2, 3)[:, 0], exchange=table, field=[1, 2, 3], casimir=7.0)
    assert_acts_as(matrix, su2(2, 3)[:, 0], {"exchange": table, "field": np.array([1, 2, 3])})


def test_traced_edges_and_basis_states():
    exchange, basis_state = normal(0, 5, 3, 3), np.eye(2)[[0, 1, 1, 0]]
    assert_acts_as(hamiltonian(4, EDGES, exchange), basis_state, {"exchange": exchange, "edges": EDGES})


def test_a_field_alone():
    assert_acts_as(hamiltonian(2, [], [], [1, 2, 3]), su2(0, 2), exchange=0, edges=[], field=[1, 2, 3])


def test_the_ground_state_of_a_ring_has_its_energy_everywhere():
    edges = [(i, (i + 1) % 6) for i in range(6)]
    values, vectors = np.linalg.eigh(hamiltonian(6, edges, as_matrices(1.0, 6)))
    energy = spin_energy(lambda q: jnp.log(product_state(q) @ vectors[:, 0]), exchange=1, edges=edges)
    found = jax.jit(flaxlap.chunked_vmap(energy))(su2(0, 18).reshape(3, 6, 2, 2))
    assert_close(found, np.full(3, values[0], complex))


def test_dimers_on_a_long_majumdar_ghosh_ring():
    sites = 200  # enough for sparse weights

    def dimers(u):
        return jnp.sum(jnp.log(u[0::2, 0] * u[1::2, 1] - u[0::2, 1] * u[1::2, 0]))

    edges = [(i, (i + step) % sites) for step in (1, 2) for i in range(sites)]
    energy = spin_energy(dimers, exchange=np.repeat([1, 0.5], sites), edges=edges, casimir=1.0)
    assert_close(jax.jit(energy)(su2(0, sites)[:, 0]), np.complex128(-3 * sites / 8))


def test_casimir_penalises_higher_spins():
    # Spins 3/2 and 1/2, both fully up.
    log_psi = lambda u: 3 * jnp.log(u[0, 0]) + jnp.log(u[1, 0])
    energy = spin_energy(log_psi, exchange=1, edges=[(0, 1)], casimir=[2, 5])
    assert_close(jax.jit(energy)(su2(0, 2)[:, 0]), np.complex128(3 / 4 + 2 * (15 / 4 - 3 / 4)))


@pytest.mark.parametrize("edge", [(0, 2), (1, 1), (-1, 0)])
def test_bad_traced_edges_give_nan(edge):
    energy = lambda edges: spin_energy(lambda u: jnp.log(u.sum()), exchange=1, edges=edges)(np.eye(2))
    assert np.isnan(jax.jit(energy)(np.array([edge])))


@pytest.mark.parametrize("table", [np.roll(np.eye(3), 1, 1), np.tri(3, k=-1), np.ones((3, 3)), np.eye(1)])
def test_a_traced_table_that_would_be_refused_gives_nan(table):
    def energy(scale, table):
        log_psi = lambda u: jnp.sum(jnp.log(u[:, 0] + scale * u[:, 1]))
        return spin_energy(log_psi, exchange=table)(su2(0, len(table))[:, 0]).real

    with pytest.raises(flaxlap.Error, match="triangles"):
        energy(0.5, table)
    assert np.isnan(jax.jit(jax.value_and_grad(energy))(0.5, table)).all()


def test_hermite_polynomials_are_eigenfunctions_of_ornstein_uhlenbeck():
    hermite = lambda x: {"first": x, "fourth": (x[0] ** 3 - 3 * x[0]) * x[1]}
    x = normal(0, 2)
    found = jax.jit(diffusion_generator(hermite, drift=lambda x: -x, diffusion=2**0.5))(x)
    assert_close(found, {"first": -x, "fourth": -4 * hermite(x)["fourth"]})


@pytest.mark.parametrize("diagonal", [False, True])
def test_moments_of_geometric_brownian_motion(diagonal):
    x, power, growth = np.exp(normal(0, 3)), normal(1, 3), normal(2, 3)
    volatility = np.diag(normal(3, 3)) if diagonal else normal(3, 3, 2)
    sigma = lambda x: x * np.diag(volatility) if diagonal else x[:, None] * volatility
    generator = diffusion_generator(lambda x: jnp.prod(x**power), drift=lambda x: growth * x, diffusion=sigma)
    covariance = volatility @ volatility.T
    rate = power @ growth + (power @ covariance @ power - power @ np.diag(covariance)) / 2
    assert_close(jax.jit(generator)(x), rate * np.prod(x**power))


def test_generator_on_a_pytree():
    x, drift = (normal(0, 2, 2), normal(1)), (normal(2, 2, 2), 3.0)
    sigma = (normal(3, 2, 2, 3), normal(4, 3))
    fn = lambda x: jnp.exp(1j * x[1] * x[0] @ x[0])
    factor = np.concatenate([part.reshape(-1, 3) for part in sigma])
    _, jacobian, laplacian = jax.jit(lambda x: nested_autodiff(fn, x, factor @ factor.T))(x)
    expected = np.tensordot(jacobian[0], drift[0]) + 3 * jacobian[1] + laplacian / 2
    assert_close(jax.jit(diffusion_generator(fn, drift=drift, diffusion=sigma))(x), expected)


class Sine(nnx.Module):
    def __init__(self):
        self.scale, self.ruled = nnx.Param(jnp.array(0.7)), lambda: None

    def __call__(self, x):
        return jnp.sin(self.scale[...] * x)


@flaxlap.register_layer_rule(Sine)
def sine_rule(layer, x):
    layer.ruled()
    return flaxlap.jets.apply(lambda x, k=layer.scale[...]: jnp.sin(k * x), x)


class Model(nnx.Module):
    def __init__(self):
        self.layer = Sine()

    def __call__(self, x):
        return self.layer(x.real).prod()

    def with_aux(self, x, *, label):
        return self(x), label


OPERATORS = [
    functools.partial(kinetic_energy, masses=[1, 2]),
    functools.partial(spin_energy, exchange=1, edges=[(0, 1)], field=[1, 0, 0], casimir=1),
    functools.partial(diffusion_generator, drift=jnp.cos, diffusion=jnp.sin),
]


@pytest.mark.parametrize("operator", OPERATORS)
def test_modules_use_their_layer_rules(operator):
    model, x, calls = Model(), normal(0, 2, 2), []
    model.layer.ruled = lambda: calls.append(1)
    expected = jax.jit(operator(lambda x: jnp.sin(0.7 * x.real).prod()))(x)
    for call in [
        operator(model),
        lambda x: operator(lambda m, x: m(x), 1)(model, x),
        lambda x: operator(model.with_aux, has_aux=True)(x, label=1)[0],
    ]:
        calls.clear()
        assert_close(jax.jit(call)(x), expected)
        assert calls
    assert jax.jit(lambda x: operator(model.with_aux, has_aux=True)(x, label=7)[1])(x) == 7


@pytest.mark.parametrize("operator", OPERATORS)
def test_gradient_by_parameters(operator):
    x = normal(0, 2, 2)
    energy = jax.jit(lambda k: operator(lambda x: jnp.sin(k * x.real).prod())(x).real)
    assert_close(jax.jit(jax.grad(energy))(0.7), (energy(0.7 + 1e-6) - energy(0.7 - 1e-6)) / 2e-6, rtol=1e-7)


@pytest.mark.parametrize("operator", OPERATORS)
def test_single_precision_stays_single(operator):
    out = jax.eval_shape(operator(lambda x: jnp.sin(x).prod()), np.ones((2, 2), np.float32))
    assert out.dtype in (np.float32, np.complex64)


@pytest.mark.parametrize(
    "operator, options, message",
    [
        (kinetic_energy, dict(masses=[1, 2]), "particles"),
        (kinetic_energy, dict(masses=[1, 0, 1]), "positive"),
        (kinetic_energy, dict(masses=1j), "real numbers"),
        (kinetic_energy, dict(masses=[1, [2, 3]]), "real numbers"),
        (kinetic_energy, dict(argnums=(0, 1)), "one argument"),
        (spin_energy, dict(exchange=1), "edges"),
        (spin_energy, dict(exchange=np.ones((3, 3))), "itself"),
        (spin_energy, dict(exchange=np.tri(3, k=-1)), "triangles"),
        (spin_energy, dict(exchange=1, edges=[(0, 3)]), r"\[0, 3\]"),
        (spin_energy, dict(exchange=1, edges=[(1, 1)]), "different sites"),
        (spin_energy, dict(exchange=1, edges=[(0.0, 1.0)]), "integers"),
        (spin_energy, dict(exchange=[1, 1, 2], edges=[(0, 1)]), "1 in place of E"),
        (spin_energy, dict(exchange=1, edges=[(0, 1)], field=1.0), "field"),
        (spin_energy, dict(exchange=1, edges=[(0, 1)], casimir=[1, 2]), "casimir"),
        (spin_energy, dict(exchange=1, edges=[(0, 1)], argnums=1), "argnums=0"),
        (diffusion_generator, dict(diffusion=np.ones(2)), "noises"),
        (diffusion_generator, dict(diffusion=1, drift=np.ones(3)), "drift"),
    ],
)
def test_bad_input_is_refused(operator, options, message):
    with pytest.raises(flaxlap.Error, match=message):
        jax.eval_shape(operator(jnp.sum, **options), np.ones((3, 2)))


@pytest.mark.parametrize("operator", OPERATORS[:2])
@pytest.mark.parametrize("log_psi", [jnp.sin, lambda x: (1.0, x), lambda x: (x, x.sum())])
def test_log_psi_must_not_be_a_matrix(operator, log_psi):
    with pytest.raises(flaxlap.Error, match="scalar"):
        jax.eval_shape(operator(log_psi), np.ones((2, 2)))
