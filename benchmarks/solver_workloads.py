"""PDEs with known solutions, for optimizers. They are in float64 if 64 bits are enabled."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

import flaxlap

Layers = list[tuple[jax.Array, jax.Array]]
Function = Callable[[Layers, jax.Array], jax.Array]
Points = tuple[jax.Array, ...]  # an array for each term

_VISCOSITY = 0.01 / np.pi


class Problem(NamedTuple):
    widths: tuple[int, ...]  # of the hidden layers
    terms: tuple[Function, ...]
    draw: Callable[[int], Points]  # from a seed
    error: Callable[[Layers], float]  # relative, in the L2 norm on a grid


def initial(seed: int, widths: Sequence[int]) -> Layers:
    rng = np.random.default_rng(seed)
    layers = []
    for ins, outs in itertools.pairwise([2, *widths, 1]):
        kernel = rng.normal(size=(ins, outs)) * (2 / (ins + outs)) ** 0.5
        layers.append((jnp.asarray(kernel), jnp.zeros(outs)))
    return layers


def network(params: Layers, z: jax.Array) -> jax.Array:
    for kernel, bias in params[:-1]:
        z = jnp.tanh(z @ kernel + bias)
    kernel, bias = params[-1]
    return (z @ kernel + bias)[0]


def _relative_error(u: Function, grid: np.ndarray, exact: np.ndarray) -> Callable[[Layers], float]:
    on_grid = jax.jit(jax.vmap(u, (None, 0)))
    return lambda params: float(
        np.linalg.norm(np.asarray(on_grid(params, grid)) - exact) / np.linalg.norm(exact)
    )


def _cole_hopf(grid: np.ndarray) -> np.ndarray:
    """The solution of Burgers' equation at the points (t, x), by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    source = grid[:, 1:] - 2 * np.sqrt(_VISCOSITY * grid[:, :1]) * nodes
    exponent = -np.cos(np.pi * source) / (2 * np.pi * _VISCOSITY)
    density = weights * np.exp(exponent - exponent.max(1, keepdims=True))
    return -(np.sin(np.pi * source) * density).sum(1) / density.sum(1)


def burgers(count: int = 4096) -> Problem:
    """Viscosity 0.01 / pi, from -sin(pi x). The network has the initial and boundary values built in."""
    t, x = flaxlap.partials(2)

    def u(params: Layers, z: jax.Array) -> jax.Array:
        return z[0] * (1 - z[1] ** 2) * network(params, z) - jnp.sin(jnp.pi * z[1])

    def residual(params: Layers, z: jax.Array) -> jax.Array:
        value, slope, linear = flaxlap.derivatives(u, (1, x, t - _VISCOSITY * x**2), 1)(params, z)
        return linear + value * slope

    def draw(seed: int) -> Points:
        points = qmc.Sobol(2, seed=seed).random(count) * [1, 2] - [0, 1]
        points[count // 2 :, 1] **= 5  # Half of the points crowd towards the shock.
        return (jnp.asarray(points),)

    grid = np.stack(np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256)), -1).reshape(-1, 2)
    return Problem((20, 20, 20, 20), (residual,), draw, _relative_error(u, grid, _cole_hopf(grid)))


def helmholtz(count: int = 2048) -> Problem:
    """sin(pi x) sin(4 pi y) on [-1, 1]^2. The boundary is a second term, with no weight between the two."""

    def residual(params: Layers, z: jax.Array) -> jax.Array:
        value, _, laplacian = flaxlap.forward_laplacian(network, 1)(params, z)
        source = (1 - 17 * np.pi**2) * jnp.sin(np.pi * z[0]) * jnp.sin(4 * np.pi * z[1])
        return laplacian + value - source

    side = np.linspace(-1, 1, 64)
    edges = []
    for end in (-1, 1):
        edge = np.stack([side, np.full(64, end)], 1)
        edges += [edge[:, ::-1], edge]

    def draw(seed: int) -> Points:
        inside = 2 * qmc.Sobol(2, seed=seed).random(count) - 1
        return jnp.asarray(inside), jnp.asarray(np.concatenate(edges))

    grid = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    exact = np.sin(np.pi * grid[:, 0]) * np.sin(4 * np.pi * grid[:, 1])
    return Problem((24, 24, 24), (residual, network), draw, _relative_error(network, grid, exact))


def kdv(count: int = 2048) -> Problem:
    """Two solitons of u_t + 6 u u_x + u_xxx = 0 collide. Time spans [-0.2, 0.2], and space [-5, 5]."""
    t, x = flaxlap.partials(2)
    extent = np.array([0.2, 5.0])

    def solution(z: jax.Array) -> jax.Array:
        time, place = z
        above = 3 + 4 * jnp.cosh(2 * place - 8 * time) + jnp.cosh(4 * place - 64 * time)
        below = 3 * jnp.cosh(place - 28 * time) + jnp.cosh(3 * place - 36 * time)
        return 12 * above / below**2

    def u(params: Layers, z: jax.Array) -> jax.Array:
        return network(params, z / extent)

    def residual(params: Layers, z: jax.Array) -> jax.Array:
        value, slope, linear = flaxlap.derivatives(u, (1, x, t + x**3), 1)(params, z)
        return linear + 6 * value * slope

    def boundary(params: Layers, z: jax.Array) -> jax.Array:
        """The value and the slope are given at the start and at both ends."""
        miss, gradient = jax.value_and_grad(lambda z: u(params, z) - solution(z))(z)
        return jnp.stack([miss, gradient[1]])

    side = np.linspace(-1, 1, 128)
    edges = [np.stack([np.full(128, -1), side], 1)]
    for end in (-1, 1):
        edges.append(np.stack([side[::4], np.full(32, end)], 1))

    def draw(seed: int) -> Points:
        inside = 2 * qmc.Sobol(2, seed=seed).random(count) - 1
        return jnp.asarray(inside * extent), jnp.asarray(np.concatenate(edges) * extent)

    grid = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2) * extent
    exact = np.asarray(jax.vmap(solution)(grid))
    return Problem((20, 20, 20), (residual, boundary), draw, _relative_error(u, grid, exact))


PROBLEMS = {"burgers": burgers, "helmholtz": helmholtz, "kdv": kdv}
