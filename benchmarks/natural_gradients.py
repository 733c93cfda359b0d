"""Compares natural gradients with tuned Adam on Poisson's equation in the unit square, in equal time.

    taskset -c 0 python -m benchmarks.natural_gradients gauss_newton
    taskset -c 0 python -m benchmarks.natural_gradients kfac

The solution is sin(pi x) sin(pi y), and each step draws new points. Gauss-Newton also learns the boundary
values, from a second residual. K-FAC has them built into the network. Adam gets the same loss in each case.
Its rate is the best of several on the first seed, and decays to zero by a cosine as the time runs out.

Time is the process's CPU time, without compilation. On several cores that would count threads that spin.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flaxlap
import flaxlap.kfac

Params = list[dict[str, jax.Array]]
Model = Callable[[Params, jax.Array], jax.Array]
Points = tuple[jax.Array, jax.Array]  # inside, and on the boundary
# The first state, and step(params, state, points, share of the time used) -> (params, state).
Method = tuple[Any, Callable[[Params, Any, Points, jax.Array], tuple[Params, Any]]]


def solution(x: jax.Array) -> jax.Array:
    return jnp.sin(jnp.pi * x).prod()


def network(params: Params, x: jax.Array) -> jax.Array:
    h = 2 * x - 1
    for layer in params[:-1]:
        h = jnp.tanh(h @ layer["w"] + layer["b"])
    return (h @ params[-1]["w"] + params[-1]["b"])[0]


def pinned(params: Params, x: jax.Array) -> jax.Array:
    """Zero on the boundary."""
    return 16 * (x * (1 - x)).prod() * network(params, x)


def interior(model: Model, params: Params, x: jax.Array) -> jax.Array:
    laplacian = flaxlap.forward_laplacian(functools.partial(model, params))(x).laplacian
    return laplacian + 2 * jnp.pi**2 * solution(x)


def terms(model: Model) -> tuple[Model, ...]:
    return (functools.partial(interior, model), *[model] * (model is not pinned))


def loss(model: Model, params: Params, points: Points) -> jax.Array:
    means = [jnp.mean(jax.vmap(fn, (None, 0))(params, x) ** 2) for fn, x in zip(terms(model), points)]
    return sum(means[1:], means[0]) / 2


def fade(used: jax.Array) -> jax.Array:
    return (1 + jnp.cos(jnp.pi * used)) / 2


def draw(key: jax.Array, count: int) -> Points:
    inside, edge = jax.random.uniform(key, (2, count, 2))
    side = np.arange(count)
    return inside, edge.at[side, side % 2].set(side // 2 % 2)


def initial(seed: int, widths: Sequence[int]) -> Params:
    normal = np.random.default_rng(seed).normal
    return [
        {"w": jnp.asarray(normal(size=(a, b)) / a**0.5), "b": jnp.asarray(normal(size=b) / 10)}
        for a, b in itertools.pairwise([2, *widths, 1])
    ]


def relative_error(model: Model, params: Params) -> jax.Array:
    x = jax.random.uniform(jax.random.key(1234), (4096, 2))
    exact = jax.vmap(solution)(x)
    return jnp.linalg.norm(jax.vmap(model, (None, 0))(params, x) - exact) / jnp.linalg.norm(exact)


def adam(model: Model, params: Params, points: Points, rate: float) -> Method:
    scale = optax.scale_by_adam()

    def step(params: Params, state: Any, points: Points, used: jax.Array) -> tuple[Params, Any]:
        direction, own = scale.update(jax.grad(loss, 1)(model, params, points), state[0])
        return optax.tree.add_scale(params, -state[1] * fade(used), direction), (own, state[1])

    return (scale.init(params), jnp.asarray(rate, float)), step


def gauss_newton(model: Model, params: Params, points: Points) -> Method:
    def step(params: Params, state: None, points: Points, used: jax.Array) -> tuple[Params, None]:
        damping = 1e-12 + jnp.minimum(loss(model, params, points), 1e-2)
        d = flaxlap.natural_gradient(terms(model), params, points, damping=damping)
        return optax.tree.add_scale(params, -fade(used), d), None

    return None, step


def kfac(model: Model, params: Params, points: Points) -> Method:
    damping = optax.exponential_decay(0.1, 250, 0.1, end_value=1e-5)
    scale = flaxlap.kfac.scale_by_kfac(
        params,
        points[0],
        fn=terms(model)[0],
        damping=damping,
        inverse_update_period=10,
        factored_damping=True,
    )

    def step(params: Params, state: Any, points: Points, used: jax.Array) -> tuple[Params, Any]:
        grads = jax.grad(loss, 1)(model, params, points)
        direction, own = scale.update(grads, state[0], params, batch=points[0])
        rate = jnp.minimum(0.02 * fade(used), jnp.sqrt(3e-4 / optax.tree.vdot(direction, grads)))
        move = jax.tree.map(lambda d, last: 0.9 * last - rate * d, direction, state[1])
        return optax.apply_updates(params, move), (own, move)

    return (scale.init(params), optax.tree.zeros_like(params)), step


class Case(NamedTuple):
    method: Callable[[Model, Params, Points], Method]
    model: Model
    widths: tuple[int, ...]
    points: int  # of each kind, in a step
    float64: bool
    adam_rates: tuple[float, ...]


CASES = {
    "gauss_newton": Case(gauss_newton, network, (32, 32), 128, True, (3e-3, 1e-2, 3e-2)),
    "kfac": Case(kfac, pinned, (224, 224, 224), 64, False, (3e-3, 1e-2, 3e-2)),
}


def trainer(case: Case, step: Callable[..., tuple[Params, Any]]) -> Callable[..., tuple[float, int]]:
    @jax.jit
    def ten_steps(params: Params, state: Any, key: jax.Array, used: float) -> tuple[Params, Any, jax.Array]:
        key, own = jax.random.split(key)
        one = lambda carry, key: (step(*carry, draw(key, case.points), used), None)
        return *jax.lax.scan(one, (params, state), jax.random.split(own, 10))[0], key

    def train(params: Params, state: Any, seed: int, seconds: float) -> tuple[float, int]:
        """The final error, and the number of steps."""
        carry, steps = (params, state, jax.random.key(seed)), 0
        jax.block_until_ready(ten_steps(*carry, 0.0))
        start = time.process_time()
        while (used := (time.process_time() - start) / seconds) < 1:
            carry, steps = jax.block_until_ready(ten_steps(*carry, used)), steps + 10
        return float(
            jnp.nan_to_num(jax.jit(relative_error, static_argnums=0)(case.model, carry[0]), nan=jnp.inf)
        ), steps

    return train


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=15, help="of each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", type=float, nargs="+", help="to try for Adam")
    options = parser.parse_args(argv)
    case = CASES[options.case]
    jax.config.update("jax_enable_x64", case.float64)
    like = case.model, initial(0, case.widths), draw(jax.random.key(0), case.points)
    state, step = case.method(*like)
    ours, theirs = trainer(case, step), trainer(case, adam(*like, 0)[1])

    def run(name: str, train: Callable[..., tuple[float, int]], state: Any, seed: int) -> float:
        error, steps = train(initial(seed, case.widths), state, seed, options.seconds)
        print(f"{name:<14} {seed:>4} {steps:>7} {error:>10.1e}", flush=True)
        return error

    @functools.cache
    def by_adam(rate: float, seed: int) -> float:
        return run(f"Adam {rate:g}", theirs, adam(*like, rate)[0], seed)

    print(f"{optax.tree.size(like[1]):,} parameters\nmethod         seed   steps   L2 error")
    best = min(options.rates or case.adam_rates, key=lambda rate: by_adam(rate, options.seeds[0]))
    ratios = [by_adam(best, seed) / run(options.case, ours, state, seed) for seed in options.seeds]
    print("Adam's error is", ", ".join(f"{ratio:.3g}" for ratio in ratios), "times as large")


if __name__ == "__main__":
    main()
