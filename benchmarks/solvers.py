"""Solves a PDE with `GaussNewton` and with other optimizers, and gives the error against steps and time.

    python -m benchmarks.solvers helmholtz --seeds 0 1 2 --error 2e-6
    taskset -c 0 python -m benchmarks.solvers burgers --cpu_time --seconds 45 --plot solvers.png \\
        --methods gauss_newton adam lbfgs optimistix

All methods get the same network and points. The last needs `pip install optimistix`. Adam's rate decays to
zero by a cosine as the time runs out.

Time leaves out compilation and measuring the error. It is wall time, unless --cpu_time is given. That suits
one core of a shared machine; on several cores it would count threads that spin.
"""

import argparse
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import flaxlap
from benchmarks import solver_workloads
from benchmarks.solver_workloads import Layers, Points, Problem

_ADAM_RATE = 1e-2
_SECONDS_BETWEEN_RECORDS = 0.3


class Method(NamedTuple):
    state: Any
    # (params, state, points, the share of the time that is used) -> (params, state)
    step: Callable[[Layers, Any, Points, float], tuple[Layers, Any]]


class Record(NamedTuple):
    steps: int
    seconds: float
    error: float


def residuals(problem: Problem, params: Layers, points: Points) -> jax.Array:
    """The vector whose squares add up to the loss."""
    pieces = []
    for fn, own in zip(problem.terms, points):
        pieces.append(jax.vmap(fn, (None, 0))(params, own) / len(own) ** 0.5)
    return jnp.concatenate(pieces)


def loss(problem: Problem, params: Layers, points: Points) -> jax.Array:
    return jnp.sum(residuals(problem, params, points) ** 2)


def gauss_newton(problem: Problem, params: Layers, points: Points) -> Method:
    solver = flaxlap.GaussNewton(problem.terms)
    return Method(solver.init(params), lambda params, state, points, used: solver.step(params, state, points))


def adam(problem: Problem, params: Layers, points: Points) -> Method:
    scale = optax.scale_by_adam()

    def step(params: Layers, state: Any, points: Points, used: float) -> tuple[Layers, Any]:
        direction, state = scale.update(jax.grad(loss, 1)(problem, params, points), state)
        rate = _ADAM_RATE * (1 + jnp.cos(jnp.pi * used)) / 2
        return optax.tree.add_scale(params, -rate, direction), state

    return Method(scale.init(params), step)


def lbfgs(problem: Problem, params: Layers, points: Points) -> Method:
    solver = optax.lbfgs(memory_size=50)

    def step(params: Layers, state: Any, points: Points, used: float) -> tuple[Layers, Any]:
        value_fn = functools.partial(loss, problem, points=points)
        value, grad = optax.value_and_grad_from_state(value_fn)(params, state=state)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)
        return optax.apply_updates(params, updates), state

    return Method(solver.init(params), step)


def optimistix(problem: Problem, params: Layers, points: Points) -> Method:
    import equinox
    import optimistix as optx

    solver = optx.LevenbergMarquardt(rtol=0.0, atol=0.0)
    fn = lambda params, points: (residuals(problem, params, points), None)
    shape, _ = jax.eval_shape(fn, params, points)
    fn = equinox.filter_closure_convert(fn, params, points)
    state = solver.init(fn, params, points, {}, shape, None, frozenset())
    arrays, static = equinox.partition(state, equinox.is_array)

    def step(params: Layers, arrays: Any, points: Points, used: float) -> tuple[Layers, Any]:
        params, state, _ = solver.step(fn, params, points, {}, equinox.combine(arrays, static), frozenset())
        return params, equinox.filter(state, equinox.is_array)

    return Method(arrays, step)


METHODS = {"gauss_newton": gauss_newton, "adam": adam, "lbfgs": lbfgs, "optimistix": optimistix}
LABELS = {
    "gauss_newton": "flaxlap.GaussNewton",
    "adam": "optax.adam",
    "lbfgs": "optax.lbfgs",
    "optimistix": "optimistix.LevenbergMarquardt",
}


def train(problem: Problem, name: str, seed: int, options: argparse.Namespace) -> Iterator[Record]:
    """Runs one method until the steps or the seconds are used up, or the error is reached."""
    params, points = solver_workloads.initial(seed, options.widths or problem.widths), problem.draw(seed)
    state, step = METHODS[name](problem, params, points)
    step = jax.jit(step)
    # The first step may change a weak type in the state, so that the second compiles again.
    jax.block_until_ready(step(*step(params, state, points, 0.0), points, 0.0))
    clock = time.process_time if options.cpu_time else time.perf_counter
    seconds = recorded = 0.0
    for steps in itertools.count(1):
        if options.redraw and steps % options.redraw == 0:
            points = problem.draw(1000 * steps + seed)
        start = clock()
        params, state = jax.block_until_ready(step(params, state, points, seconds / options.seconds))
        seconds += clock() - start
        is_last = steps >= options.steps or seconds >= options.seconds
        if is_last or options.error or seconds >= recorded + _SECONDS_BETWEEN_RECORDS:
            recorded = seconds
            error = problem.error(params)
            is_last |= error <= options.error
            yield Record(steps, seconds, error)
        if is_last:
            return


def plot(runs: dict[str, list[Record]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, records in runs.items():
        _, seconds, errors = zip(*records)
        axes.semilogy(seconds, errors, label=LABELS[name])
    axes.set(xlabel="seconds", ylabel="relative L2 error")
    axes.legend()
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problem", choices=solver_workloads.PROBLEMS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["gauss_newton"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=math.inf, help="the most in one run")
    parser.add_argument("--seconds", type=float, default=600, help="the most in one run")
    parser.add_argument("--error", type=float, default=0, help="at which a run ends")
    parser.add_argument("--cpu_time", action="store_true")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--widths", type=int, nargs="+", help="of the hidden layers")
    parser.add_argument("--points", type=int, help="inside the domain")
    parser.add_argument("--redraw", type=int, help="draws new points after this many steps")
    parser.add_argument("--plot", help="where to save a plot of the last seed")
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", not options.float32)
    make_problem = solver_workloads.PROBLEMS[options.problem]
    problem = make_problem(options.points) if options.points else make_problem()

    print("method        seed   steps  seconds  L2 error")
    runs: dict[str, list[Record]] = {}
    for name, seed in itertools.product(options.methods, options.seeds):
        runs[name] = []
        for count, record in enumerate(train(problem, name, seed, options), 1):
            runs[name].append(record)
            line = f"{name:<13} {seed:>4} {record.steps:>7} {record.seconds:>8.0f} {record.error:>9.2e}"
            if count % 25 == 0:
                print(line, flush=True)
        print(line, " at the end", flush=True)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
