"""`one_pass` gives the plain residual's value and gradients, from the fewest rows."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import grad, hessian, jacfwd, jacrev, jvp, vmap
from jax.experimental.jet import jet

import flaxlap
from flaxlap._src import tuning
from tests.oracle import assert_close, normal
from tests.residual_checks import assert_same, findings, net, rows, weights, with_gradients

pytestmark = pytest.mark.filterwarnings("error::flaxlap.EfficiencyWarning")

PARAMS = weights(3, 2)
POINT = jnp.asarray(normal(5, 3))
POINTS = jnp.asarray(normal(6, 5, 3))


def scalar(p, i=0):
    return lambda z: net(p, z)[i]


def laplacian(f):
    return lambda z: jnp.trace(hessian(f)(z))


def of_scalars(p):
    return lambda t, x, y: net(p, jnp.stack([t, x, y]))[0]


def bump(z):
    return jnp.prod(2 - z * z)


def heat(p, z):
    u = of_scalars(p)
    return grad(u, 0)(*z) - 0.1 * grad(grad(u, 1), 1)(*z) + net(p, z)[1] ** 3


def by_linearize(p, z):
    _, push = jax.linearize(grad(scalar(p)), z)
    return sum(push(axis)[i] for i, axis in enumerate(jnp.eye(3)))


def by_vjp(p, z):
    _, pull = jax.vjp(lambda z: jacfwd(scalar(p))(z), z)
    return pull(jnp.array([0.0, 1.0, 0.0]))[0][1]


def by_jet(p, z):
    along = jnp.array([0.0, 1.0, 0.0])
    value, (first, _, third) = jet(lambda z: net(p, z), (z,), ([along, 0 * along, 0 * along],))
    return value * first + third


def jet_of_grad(p, z):
    u_t = flaxlap.field(lambda t, x: jnp.sin(t * p[0][0, 0] + x * p[0][1, 0]) * x)
    return jet(lambda x: grad(u_t)(z[0], x), (z[1],), ([1.0, 0.0],))[1][1]


def on_a_pytree(p, z):
    u = flaxlap.field(
        lambda at: {"u": net(p, jnp.append(at["t"], at["x"]))[0], "count": jnp.sum(at["x"] > 0)}
    )
    at = {"t": z[0], "x": z[1:]}
    second = hessian(lambda at: u(at)["u"])(at)
    return jnp.trace(second["x"]["x"]) - second["t"]["t"] * u(at)["count"]


def schroedinger(p, z):
    psi = flaxlap.field(lambda z: jnp.exp(1j * net(p, z)[0]) * net(p, z)[1])
    return (
        1j * jacfwd(psi)(z)[0] + jnp.trace(jacfwd(jacfwd(psi))(z)[1:, 1:]) / 2 - jnp.abs(psi(z)) ** 2 * psi(z)
    )


def real_part_of_a_phase(p, z):
    psi = flaxlap.field(lambda z: jnp.exp(1j * net(p, z)[0]))
    return laplacian(lambda z: jnp.real(psi(z) * jnp.exp(1j * z[0]) + (2 - 1j) * psi(z).conj()))(z)


def cahn_hilliard(p, z):
    u = scalar(p)
    potential = lambda z: u(z) ** 3 - u(z) - 0.1 * jnp.trace(hessian(u)(z)[1:, 1:])
    return grad(u)(z)[0] - jnp.trace(hessian(potential)(z)[1:, 1:])


def traced_metric(p, z):
    sigma = jnp.outer(z, jnp.cos(z)) + jnp.eye(3)
    return jnp.trace(sigma.T @ hessian(scalar(p, 1))(z) @ sigma) + z @ grad(scalar(p))(z)


def traced_diagonal(p, z):
    u = of_scalars(p)
    return sum(jnp.cos(z[i]) * grad(grad(u, i), i)(*z) for i in range(3))


def separate_scalars_with_traced_metric(p, z):
    u = flaxlap.field(of_scalars(p))
    second = hessian(u, (0, 1, 2))(*z)
    return sum(z[i] * z[j] * second[i][j] for i in range(3) for j in range(3)) + grad(u, 1)(*z)


def minimal_surface(p, z):
    normalised = lambda z: grad(scalar(p))(z) / jnp.sqrt(1 + jnp.sum(grad(scalar(p))(z) ** 2))
    return jnp.trace(jacfwd(normalised)(z))


def field_of_a_field(p, z):
    inner = flaxlap.field(lambda z: jnp.append(net(p, z), z[0]))
    return laplacian(lambda z: net(p, inner(z))[0])(z)


def field_that_differentiates(p, z):
    velocity = flaxlap.field(lambda z: grad(scalar(p))(z))
    return jnp.trace(jacfwd(velocity)(z))


def in_a_scan(p, z):
    step = lambda z, _: (z + 0.1 * laplacian(scalar(p))(z), None)
    return jax.lax.scan(step, z, length=2)[0]


def in_a_branch(p, z):
    return jax.lax.cond(z[0] < 0, laplacian(scalar(p)), lambda z: grad(scalar(p))(z)[0], z)


def by_positions(p, z):
    picked = jnp.array([2, 0])
    u = lambda y: net(p, z.at[picked].set(y))[jnp.array([1])][0]
    return hessian(u)(z[picked])[jnp.arange(2), jnp.arange(2)].sum()


def with_own_rule(p, z):
    def gate(slope):
        gated = jax.custom_jvp(lambda x: x)
        gated.defjvp(lambda xs, ts: (gated(xs[0]), slope * ts[0]))
        return flaxlap.field(lambda z: net(p, gated(z))[0])

    return laplacian(gate(2.0))(z) + laplacian(gate(3.0))(z)


stop = jax.lax.stop_gradient

# Each case has the rows of its passes.
CASES = {
    "separate scalars": (heat, [4]),
    "trace": (lambda p, z: laplacian(scalar(p))(z), [5]),
    "diag": (lambda p, z: jnp.diag(jacrev(jacrev(scalar(p)))(z)).sum(), [5]),
    "einsum": (lambda p, z: jnp.einsum("cii->c", hessian(net, 1)(p, z)), [5]),
    "linearize": (by_linearize, [5]),
    "vjp": (by_vjp, [3]),
    "jet": (by_jet, [4]),
    "jet of grad": (jet_of_grad, [6]),
    "biharmonic": (lambda p, z: laplacian(laplacian(scalar(p)))(z), [14]),
    "pytree": (on_a_pytree, [6]),
    "complex": (schroedinger, [5]),
    "real part": (real_part_of_a_phase, [5]),
    "factor": (lambda p, z: jnp.trace(jacfwd(lambda z: bump(z) * grad(scalar(p))(z) / z[0])(z)), [5]),
    "plate with a factor": (lambda p, z: laplacian(laplacian(lambda z: z[0] * z[1] * net(p, z)[0]))(z), [14]),
    "factor on a vector": (lambda p, z: jnp.einsum("cii->c", hessian(lambda z: bump(z) * net(p, z))(z)), [5]),
    "coordinate map": (lambda p, z: laplacian(lambda z: net(p, jnp.sin(z) * z[0])[0])(z), [5]),
    "traced units": (lambda p, z: hessian(lambda y: net(p, y / jnp.exp(z))[0])(z)[1, 1], [3]),
    "cahn hilliard": (cahn_hilliard, [10]),
    "traced metric": (traced_metric, [5]),
    "traced diagonal": (traced_diagonal, [5]),
    "traced metric, scalars": (separate_scalars_with_traced_metric, [5]),
    "metric from the field": (minimal_surface, [10]),
    "two points": (lambda p, z: laplacian(lambda z: net(p, z)[0] * net(p, -z)[1])(z), [5, 5]),
    "field of a field": (field_of_a_field, [5, 5]),
    "field that differentiates": (field_that_differentiates, [5]),
    "jit": (lambda p, z: jax.jit(laplacian(jax.jit(scalar(p))))(z), [5]),
    "scan": (in_a_scan, [5]),
    "cond": (in_a_branch, [2, 5]),
    "checkpoint": (lambda p, z: jax.checkpoint(laplacian(scalar(p)))(z), [5]),
    "stop_gradient": (
        lambda p, z: stop(heat(p, z)) * heat(p, z) + heat(stop(p), z) * heat(p, stop(z)),
        [4, 4, 4],
    ),
    "positions": (by_positions, [4]),
    "custom rules": (with_own_rule, [5, 5]),
    "all cancels": (lambda p, z: hessian(scalar(p))(z)[0, 1] - hessian(scalar(p))(z)[1, 0] + net(p, z), [1]),
}


@pytest.fixture
def any_pass_pays(monkeypatch):
    """With one narrow layer, nested autodiff would often be less work."""
    monkeypatch.setattr(tuning, "PASS_ADVANTAGE", float("inf"))


@pytest.mark.parametrize("name", CASES)
def test_residual_is_the_plain_one_from_few_rows(name, any_pass_pays):
    residual, expected_rows = CASES[name]
    assert rows(residual, PARAMS, POINT) == expected_rows
    assert_same(residual, PARAMS, POINT)


@pytest.mark.parametrize("name", ["separate scalars", "diag", "factor", "traced metric", "positions"])
def test_vmap_inside_finds_the_same_operators(name, any_pass_pays):
    residual, expected_rows = CASES[name]
    batched = lambda p, points: vmap(residual, (None, 1), -1)(p, points.T) * jnp.arange(5.0)
    assert rows(batched, PARAMS, POINTS) == expected_rows
    assert_same(batched, PARAMS, POINTS)


@pytest.mark.parametrize("name", ["factor", "traced diagonal"])
def test_nested_vmaps_over_weights_and_points(name, any_pass_pays):
    residual, expected_rows = CASES[name]
    over_points = vmap(vmap(residual, (None, 0)), (None, 0))
    batched = lambda p, grid: vmap(over_points, (0, None))(
        jax.tree.map(lambda w: jnp.stack([w, -w]), p), grid
    )
    assert rows(batched, PARAMS, POINTS[None]) == expected_rows
    assert_same(batched, PARAMS, POINTS[None])


def test_while_loop(any_pass_pays):
    def residual(z):
        step = lambda state: (state[0] + 1, state[1] + 0.1 * laplacian(scalar(PARAMS))(state[1]))
        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, z))[1]

    assert rows(residual, POINT) == [5]
    assert_close(
        *jax.jit(lambda z: [jvp(fn, (z,), (z,)) for fn in (flaxlap.one_pass(residual), residual)])(POINT)
    )


def test_samples_that_mix_are_read_as_arrays():
    def residual(p, points):
        second = vmap(hessian(scalar(p)))(points)
        traces = jnp.trace(second, axis1=1, axis2=2)
        return traces[::-1] - traces.mean() + jnp.roll(vmap(grad(scalar(p)))(points), 1, 0)[:, 0]

    assert rows(residual, PARAMS, POINTS) == [5]
    assert_same(residual, PARAMS, POINTS)


def by_the_weights(p, z):
    return heat(p, z), grad(lambda p: laplacian(scalar(p))(z))(p)


def inside_a_custom_rule(p, z):
    fn = jax.custom_jvp(lambda z: laplacian(scalar(p))(z))
    fn.defjvp(lambda zs, ts: (fn(zs[0]), ts[0].sum()))
    return fn(z)


def with_clipped_cotangents(p, z):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))
    u = flaxlap.field(lambda z: clip(net(p, z))[0])
    return laplacian(lambda z: 3 * u(z))(z)


WIDE = (weights(12, 1), jnp.asarray(normal(1, 12)))
LEFT = {
    "determinant": (lambda p, z: jnp.linalg.det(hessian(scalar(p))(z) + 3 * jnp.eye(12)), WIDE, "91 rows"),
    "traced normal": (lambda p, z: jvp(scalar(p), (z,), (jnp.cos(z),))[1], WIDE, "13 rows"),
    "weights": (by_the_weights, (PARAMS, POINT), "times the operations"),
    "custom_vjp": (with_clipped_cotangents, (PARAMS, POINT), "`custom_vjp`"),
    "effect": (
        lambda p, z: laplacian(flaxlap.field(lambda z: jax.debug.callback(lambda: None) or z @ z))(z),
        (PARAMS, POINT),
        "side effect",
    ),
}


@pytest.mark.parametrize("name", LEFT)
def test_call_that_cannot_gain_is_left_to_autodiff(name):
    residual, args, reason = LEFT[name]
    assert reason in findings(residual, *args) and __file__ in findings(residual, *args)
    assert_same(residual, *args)


def test_call_in_a_custom_rule_is_left_to_autodiff():
    assert "inside `custom_jvp_call`" in findings(inside_a_custom_rule, PARAMS, POINT)
    fn = functools.partial(inside_a_custom_rule, PARAMS)
    assert_close(jax.value_and_grad(flaxlap.one_pass(fn))(POINT), jax.value_and_grad(fn)(POINT))


def test_rule_that_jax_keeps_from_inside_still_runs():
    fn = jax.custom_jvp(lambda z: z.sum())
    fn.defjvp(lambda zs, ts: (fn(zs[0]), laplacian(scalar(PARAMS))(zs[0]) * ts[0].sum()))
    jitted = jax.jit(fn)
    assert_same(lambda z: jitted(z) + grad(jitted)(z), POINT)


def test_gradient_by_many_weights_names_the_remedy():
    many = [jnp.ones((3, 2000)), jnp.ones((2000, 1))]
    assert "outside `one_pass`" in findings(lambda p, z: grad(lambda p: net(p, z)[0])(p), many, POINT)


def test_trace_of_a_large_hessian_forms_none():
    residual = flaxlap.one_pass(lambda p, z: laplacian(scalar(p))(z))
    params, z = weights(1000, 1), jnp.asarray(normal(0, 1000))
    assert "1000,1000" not in str(jax.make_jaxpr(residual)(params, z))
    expected = -jnp.sin(z @ params[0] + 0.3) * (params[0] ** 2).sum(0) @ params[1]
    assert_close(jax.jit(residual)(params, z), expected[0])


def test_many_first_derivatives_are_taken_at_once():
    def hamilton_jacobi(p, z):
        return laplacian(scalar(p))(z) + jnp.sum(grad(scalar(p))(z) ** 2)

    sizes = [
        len(jax.make_jaxpr(flaxlap.one_pass(hamilton_jacobi))(weights(n, 1), jnp.ones(n)).eqns)
        for n in (20, 40)
    ]
    assert sizes[0] == sizes[1]
    assert_same(hamilton_jacobi, *WIDE)


def test_coefficients_beyond_float32_together_are_applied_in_turn(any_pass_pays):
    residual = lambda p, z: (
        1e-30 * (1e-30 * laplacian(lambda z: 1e30 * net(p, z)[0])(z) * 1e30) * 1e-30 * 1e30
    )
    huge = lambda p, z: 1e30 * (1e30 * laplacian(flaxlap.field(lambda z: 1e-30 * net(p, z)[0]))(z))
    steep = lambda p: flaxlap.field(lambda z: 1e25 * net(p, z)[0])
    traced = lambda p, z: jnp.trace(1e-30 * hessian(steep(p))(z) * jnp.exp(55 + z[0]))
    args = jax.tree.map(jnp.float32, (PARAMS, POINT))
    for fn in (residual, huge, traced):
        np.testing.assert_allclose(flaxlap.one_pass(fn, "xla")(*args), fn(*args), rtol=1e-5)


def test_jit_cache_holds_on_both_sides():
    u = jax.jit(scalar(PARAMS))
    residual = laplacian(u)
    before = residual(POINT)
    assert rows(residual, POINT) == [5]
    assert_close((flaxlap.one_pass(residual)(POINT), residual(POINT)), (before, before))
    assert "flaxlap" not in str(jax.make_jaxpr(residual)(POINT))


def test_any_arguments_and_results_pass_through():
    @flaxlap.one_pass
    def residual(z, order, *, name, scale=2):
        return {
            "name": name,
            "order": order,
            "r": scale * (laplacian(scalar(PARAMS))(z) if order == 2 else 0),
        }

    result = residual(np.asarray(POINT), 2, name="poisson")
    assert (result["name"], result["order"]) == ("poisson", 2)
    assert_close(result["r"], 2 * laplacian(scalar(PARAMS))(POINT))


def test_one_pass_inside_another_and_around_our_own_transforms():
    inner = flaxlap.one_pass(heat)
    assert_same(lambda p, z: grad(inner, 1)(p, z)[0] + heat(p, z), PARAMS, POINT)
    assert_same(lambda p, z: flaxlap.forward_laplacian(scalar(p))(z).laplacian + heat(p, z), PARAMS, POINT)


def test_residual_without_a_field_says_what_to_mark():
    for residual in (laplacian(bump), lambda z: jet(jnp.sin, (z,), ([z],))[1][0]):
        with pytest.warns(flaxlap.EfficiencyWarning, match=r"one_pass_test.py:\d+.*flaxlap.field\(u\)"):
            assert_close(flaxlap.one_pass(residual)(POINT), residual(POINT))
    assert_close(flaxlap.one_pass(bump)(POINT), bump(POINT))


def test_residual_that_branches_in_python_runs_as_it_stands():
    residual = lambda z: heat(PARAMS, z) if z[0] < 0 else 0.0
    with pytest.warns(flaxlap.EfficiencyWarning, match="cannot be traced"):
        assert_close(flaxlap.one_pass(residual)(POINT), residual(POINT))


def test_errors_name_the_users_line():
    with pytest.raises(flaxlap.Error, match=r"got a list at .*one_pass_test.py:\d+"):
        flaxlap.field(PARAMS)
    with pytest.raises(flaxlap.Error, match=r"`kernels` is 'fast' at .*one_pass_test.py:\d+"):
        flaxlap.one_pass(heat, "fast")
    with pytest.raises(TypeError, match="scalar-output") as caught:
        flaxlap.one_pass(lambda z: grad(net, 1)(PARAMS, z))(POINT)
    assert any(entry.name == "<lambda>" and str(entry.path) == __file__ for entry in caught.traceback)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(3, 4, param_dtype=float, rngs=rngs)
        self.out = nnx.Linear(4, 1, param_dtype=float, rngs=rngs)

    def __call__(self, z):
        return self.pressure(z)

    def pressure(self, z):
        return self.out(jnp.tanh(self.hidden(z)))[0]


class Problem(nnx.Module):
    def __init__(self):
        self.u = Network()
        self.viscosity = nnx.Param(jnp.array(0.3))

    def __call__(self, z):
        return grad(self.u)(z)[0] - self.viscosity[...] * laplacian(self.u)(z)

    @flaxlap.one_pass
    def poisson(self, z):
        return laplacian(self.u)(z)


MODULES = {
    "call": (Network, lambda model, z: laplacian(model)(z)),
    "method": (Network, lambda model, z: laplacian(model.pressure)(z)),
    "part": (Problem, lambda model, z: laplacian(model.u)(z)),
    "module that is the residual": (Problem, lambda model, z: model(z)),
    "intercepted": (lambda: flaxlap.intercept(Network()), lambda model, z: laplacian(model)(z)),
    "marked": (lambda: flaxlap.field(Network()), lambda model, z: laplacian(model)(z)),
}


@pytest.mark.parametrize("name", MODULES)
def test_nnx_module_among_the_arguments_is_a_field(name):
    make, residual = MODULES[name]
    assert rows(residual, make(), POINT) == [5]
    assert_same(residual, make(), POINT, kernels="auto")


def test_decorated_method_is_explained_with_its_layers():
    explanation = flaxlap.explain(Problem().poisson, jax.ShapeDtypeStruct((3,), float))
    assert "d0**2 + d1**2 + d2**2" in str(explanation) and "Network" in explanation.findings[0]
    assert [row.path for row in explanation.rows if row.rule == "Linear rule"] == ["hidden", "out"]


def test_gradient_by_a_module_keeps_its_class():
    residual = lambda model, z: grad(lambda model: model(z))(model)
    assert_close(flaxlap.one_pass(residual)(Network(), POINT), residual(Network(), POINT))


def test_writes_to_a_module_are_kept():
    def residual(model, dropout, z):
        return dropout(jnp.ones(8)) + dropout(jnp.ones(8)) * laplacian(model)(z)

    ours, plain = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    with pytest.warns(flaxlap.EfficiencyWarning, match="changes the state"):
        assert_close(flaxlap.one_pass(residual)(Network(), ours, POINT), residual(Network(), plain, POINT))
    assert ours.rngs.count[...] == plain.rngs.count[...] == 2


def test_marked_module_shares_its_state_and_pickles():
    model = Network()
    marked = flaxlap.field(model)
    model.out.bias[...] += 1
    restored = pickle.loads(pickle.dumps(marked))
    assert isinstance(marked, Network) and nnx.state(marked) == nnx.state(model)
    assert marked(POINT) == restored(POINT) == model(POINT)
    assert rows(laplacian(restored), POINT) == [5]


def test_linen():
    model = linen.Sequential([linen.Dense(4, param_dtype=float), jnp.tanh, linen.Dense(1, param_dtype=float)])
    model = flaxlap.field(model)
    params = model.init(jax.random.key(0), POINT)
    residual = lambda p, z: laplacian(lambda z: model.apply(p, z)[0])(z)
    assert rows(residual, params, POINT) == [5]
    assert_same(residual, params, POINT)


def test_equinox():
    equinox = pytest.importorskip("equinox")
    model = flaxlap.field(equinox.nn.MLP(3, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0)))
    residual = lambda model, z: laplacian(model)(z)
    assert model.width_size == 4 and rows(residual, model, POINT) == [5]
    ours, plain = (
        equinox.filter_jit(equinox.filter_grad(fn)) for fn in (flaxlap.one_pass(residual), residual)
    )
    assert_close(ours(model, POINT), plain(model, POINT))


def test_under_chunked_mean():
    mean = flaxlap.chunked_mean(flaxlap.one_pass(heat), (None, 0), chunk_size=2)
    plain = lambda p, points: vmap(heat, (None, 0))(p, points).mean()
    assert_close(
        jax.jit(with_gradients(mean))(PARAMS, POINTS), jax.jit(with_gradients(plain))(PARAMS, POINTS)
    )


@pytest.mark.parametrize("name", ["factor", "traced metric"])
@pytest.mark.parametrize("how", ["automatic", "explicit", "explicit, vmap inside", "shard_map"])
def test_on_a_mesh(name, how):
    residual, _ = CASES[name]
    kind = jax.sharding.AxisType.Explicit if "explicit" in how else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("points",), (kind,), devices=jax.devices()[:2])
    plain = vmap(residual, (None, 0))
    ours = flaxlap.one_pass(plain) if "inside" in how else vmap(flaxlap.one_pass(residual), (None, 0))
    if how == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=(jax.P(), jax.P("points")), out_specs=jax.P("points"))
    expected = jax.jit(with_gradients(plain))(PARAMS, POINTS[:4])
    with jax.set_mesh(mesh):
        points = jax.device_put(POINTS[:4], jax.P("points"))
        assert_close(jax.jit(with_gradients(ours))(PARAMS, points), expected)
