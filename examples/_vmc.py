"""Variational Monte Carlo, with the walkers sharded over all devices of all processes."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import _checkpoints
import _optimizers
import _plot
import _runs
import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from absl import app, flags, logging
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flaxlap

flags.DEFINE_integer("steps", 1000, "Training steps.", lower_bound=1)
flags.DEFINE_integer("walkers", 512, "Markov chains, over all devices.", lower_bound=2)
flags.DEFINE_integer("burn_in", 30, "Steps of sampling alone, before training and before evaluation.", 0)
flags.DEFINE_integer("evaluation_steps", 300, "Steps of the final evaluation.", lower_bound=1)
flags.DEFINE_integer("checkpoint_every", 200, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the parameters and the walkers.")
flags.DEFINE_string("output", None, "The folder for checkpoints and the plot. By default runs/<name>.")
flags.DEFINE_bool("resume", False, "Go on from the last checkpoint, which is otherwise set aside.")
flags.DEFINE_string("coordinator", None, "The host:port of process 0, for a run of several processes.")
flags.DEFINE_integer("num_processes", 1, "How many processes share the walkers.", lower_bound=1)
flags.DEFINE_integer("process_id", 0, "Which of them this is.", lower_bound=0)
FLAGS = flags.FLAGS


class Problem(NamedTuple):
    """A Hamiltonian, and how to sample and train its wave function. The functions take one walker, x."""

    name: str
    description: str  # a checkpoint with another description is refused
    exact_energy: float | None
    make_model: Callable[[nnx.Rngs], nnx.Module]  # model(x) is log psi
    make_optimizer: Callable[[Any, jax.Array], _optimizers.Kfac | _optimizers.Spring]  # of (model, walkers)
    local_energy: Callable[[Any, jax.Array], jax.Array]  # of (model, x)
    draw: Callable[[jax.Array], jax.Array]  # a first x, from a key
    propose: Callable[..., tuple[jax.Array, Any]]  # (key, x, reach) -> y, log p(x | y) - log p(y | x)
    moves: int  # Metropolis moves in a step


class Chains(NamedTuple):
    walkers: jax.Array
    reach: jax.Array  # the size of a move, at most 1
    key: jax.Array


@functools.partial(jax.jit, static_argnames="problem")
def walk(problem: Problem, model: Any, chains: Chains, adapt: bool) -> Chains:
    """Metropolis moves towards |psi|^2."""
    log_density = jax.vmap(lambda x: 2 * model(x).real)
    count = len(chains.walkers)

    def move(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        (x, density), keys = state, jax.random.split(key)
        y, bias = jax.vmap(problem.propose, (0, 0, None))(jax.random.split(keys[0], count), x, chains.reach)
        new = log_density(y)
        accept = jnp.log(jax.random.uniform(keys[1], (count,))) < new - density + bias
        return (jax.vmap(jnp.where)(accept, y, x), jnp.where(accept, new, density)), accept

    keys = jax.random.split(chains.key, problem.moves + 1)
    (walkers, _), accepted = jax.lax.scan(move, (chains.walkers, log_density(chains.walkers)), keys[1:])
    reach = jnp.minimum(chains.reach * jnp.exp(adapt * (accepted.mean() - 0.5)), 1)
    return Chains(walkers, reach, keys[0])


@functools.partial(jax.jit, static_argnames="problem")
def measure(problem: Problem, model: Any, walkers: jax.Array) -> jax.Array:
    return flaxlap.chunked_vmap(problem.local_energy, (None, 0))(model, walkers)


@jax.jit
def learn(model: Any, optimizer: Any, walkers: jax.Array, energies: jax.Array) -> tuple[Any, Any, jax.Array]:
    """One step of the optimizer. Also returns the energy."""
    energy = jnp.nanmean(energies.real)
    excess = jnp.nan_to_num(energies - energy)
    excess /= jnp.maximum(1, abs(excess) / (5 * abs(excess).mean() + 1e-12))  # tames the walkers near nodes
    optimizer.descend(model, walkers, excess - excess.mean())
    return model, optimizer, energy


def progress(label: str, start: int, stop: int) -> tqdm.tqdm:
    return tqdm.trange(start, stop, initial=start, total=stop, desc=label, disable=jax.process_index() > 0)


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def burn_in(problem: Problem, model: Any, chains: Chains) -> Chains:
    for _ in range(FLAGS.burn_in):
        chains = jax.block_until_ready(walk(problem, model, chains, adapt=True))
    return chains


def evaluate(problem: Problem, model: Any, chains: Chains) -> tuple[float, float]:
    """The energy from new samples, unclipped, and its standard error.

    The chains are independent, so the spread of their own means allows for any autocorrelation in them.
    """
    chains, total = burn_in(problem, model, chains), jnp.zeros(())
    for _ in progress("evaluating", 0, FLAGS.evaluation_steps):
        chains = walk(problem, model, chains, adapt=False)
        total = jax.block_until_ready(total + measure(problem, model, chains.walkers).real)
    means = total / FLAGS.evaluation_steps
    mean, error = means.mean(), means.std(ddof=1) / np.sqrt(len(means))
    return _runs.finite(mean, "the final energy"), _runs.finite(error, "the final energy's error")


def label(problem: Problem) -> str:
    return f"{problem.description}, {FLAGS.walkers} walkers"


def choose(problems: Sequence[Problem], checkpoints: _checkpoints.Checkpoints) -> tuple[Problem, list[float]]:
    """The problem to go on with, and its energies so far."""
    if not FLAGS.resume or checkpoints.latest_step() is None:
        return problems[0], []
    stored, history = checkpoints.read_notes()
    for problem in problems:
        if label(problem) == stored:
            return problem, history
    raise app.UsageError(f"{checkpoints.directory} is for {stored}. Choose another --output.")


def train(problems: Sequence[Problem], folder: pathlib.Path, mesh: Mesh) -> tuple[Problem, Any, Chains]:
    checkpoints = _checkpoints.Checkpoints(folder / _runs.CHECKPOINTS)
    problem, history = choose(problems, checkpoints)

    def start() -> tuple[Any, Chains]:
        model = problem.make_model(nnx.Rngs(jax.random.key(FLAGS.seed, impl="rbg")))  # quick to compile
        keys = jax.random.split(jax.random.key(FLAGS.seed), FLAGS.walkers + 1)
        return model, Chains(jax.vmap(problem.draw)(keys[1:]), jnp.array(0.3, float), keys[0])

    shared, sharded = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("walkers"))
    model, chains = jax.jit(start, out_shardings=(shared, Chains(sharded, shared, shared)))()
    optimizer = problem.make_optimizer(model, chains.walkers)

    def arrays() -> dict[str, Any]:
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "chains": chains}

    if history:
        saved = checkpoints.read_arrays(arrays())
        nnx.update(model, saved["model"])
        nnx.update(optimizer, saved["optimizer"])
        chains = saved["chains"]
        say(f"resuming after step {len(history)}")
    else:
        if FLAGS.resume:
            say(f"nothing to resume in {folder}: starting from step 0")
        chains = burn_in(problem, model, chains)

    for step in (bar := progress("training", len(history), FLAGS.steps)):
        chains = jax.block_until_ready(walk(problem, model, chains, adapt=True))
        energies = measure(problem, model, chains.walkers)
        model, optimizer, energy = learn(model, optimizer, chains.walkers, energies)
        history.append(_runs.finite(energy, f"the energy at step {step + 1}"))
        bar.set_postfix_str(f"E = {np.mean(history[-50:]):.4f}", refresh=False)
        if (step + 1) % FLAGS.checkpoint_every == 0 or step + 1 == FLAGS.steps:
            largest = np.max([np.abs(np.asarray(x)).max() for x in jax.tree.leaves(model)])
            _runs.finite(largest, f"a parameter after step {step + 1}")
            checkpoints.write(label(problem), arrays(), history)
    checkpoints.close()
    if jax.process_index() == 0:
        _plot.convergence(folder / _runs.PLOT, history, "energy", problem.exact_energy)
    return problem, model, chains


def solve(problems: Sequence[Problem]) -> None:
    """Trains, plots, and prints the energy.

    The problems are the ways that the flags leave open to solve one system. A new run takes the first, and a
    resumed run the one that it began with.
    """
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_default_matmul_precision", "highest")  # a GPU must sample the psi that it measures
    if (FLAGS.num_processes > 1) != bool(FLAGS.coordinator):
        raise app.UsageError("Give --coordinator and --num_processes together.")
    if FLAGS.process_id >= FLAGS.num_processes:
        raise app.UsageError("--process_id must be less than --num_processes.")
    _runs.check_flags()
    folder = pathlib.Path(FLAGS.output or f"runs/{problems[0].name}")
    if FLAGS.process_id == 0:
        _runs.claim(folder)
    if FLAGS.coordinator:
        jax.distributed.initialize(
            FLAGS.coordinator,
            FLAGS.num_processes,
            FLAGS.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=FLAGS.coordinator,  # and not every interface of the host
        )
    if FLAGS.walkers % jax.device_count():
        raise app.UsageError(f"--walkers must be a multiple of the {jax.device_count()} devices.")
    if FLAGS.process_id == 0 and not FLAGS.resume:
        _runs.set_aside(folder)
    multihost_utils.sync_global_devices("the folder is ready")
    with jax.set_mesh(mesh := Mesh(jax.devices(), "walkers")):
        problem, model, chains = train(problems, folder, mesh)
        mean, error = evaluate(problem, model, chains)
    say(f"plot {folder / _runs.PLOT}")
    if problem.exact_energy is not None:
        say(f"exact {problem.exact_energy:.6f}")
    say(f"energy {mean:.6f} +- {error:.6f}")
