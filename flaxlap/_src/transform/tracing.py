"""Traces the user's call, and runs it on jets. Every transform starts here."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import eager, errors, meshes, programs, versions
from flaxlap._src import rules as rules
from flaxlap._src.algebra.jet import JetArray, Operand, is_jet, linear
from flaxlap._src.interpret import pipeline
from flaxlap._src.interpret.context import Context
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.kernels.runtime.op import require_library
from flaxlap._src.passes import presets
from flaxlap._src.transform import arguments, explicit_axes
from flaxlap._src.trees import split_arrays


def full_precision() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which matrix products have full precision, unless the user has chosen one.

    TF32 products shift energies by tens of mHa, so they are used only if asked for.
    """
    if jax.config.jax_default_matmul_precision is None:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    """Replaces two errors of Flax and JAX by ones that name the cause and the remedy."""
    try:
        yield
    # Flax's error is looked up only now. If Flax was never imported, the empty tuple catches nothing.
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as cause:
        raise errors.UnsupportedError(
            f"The function changes a module that it closes over, at {errors.source_line()}. Pass the module "
            "as an argument, and return it with `has_aux=True` to keep its new state."
        ) from cause
    except versions.ShardingTypeError as cause:
        raise errors.UnsupportedError(
            f"JAX cannot follow an explicit mesh axis through the derivatives at {errors.source_line()} "
            f"({cause}). Use automatic axes, `jax.sharding.auto_axes` or `jax.shard_map`."
        ) from cause


def _split_aux(out: Any) -> tuple[Any, Any]:
    """Returns the value and the auxiliary data of a function that was declared with `has_aux=True`."""
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise errors.ArgumentTypeError(
            f"With has_aux=True the function must return a pair (value, aux), but it returned "
            f"{jax.tree.structure(out)} at {errors.source_line()}. Return a pair, or drop `has_aux`."
        )
    return out[0], out[1]


def _as_array(leaf: object) -> jax.Array:
    """Converts a leaf of the function's value to a JAX array, and refuses one that is not numeric."""
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, bool, int, float, complex)):
        raise errors.ArgumentTypeError(
            f"The function returned a {type(leaf).__name__} at {errors.source_line()}, which is not an "
            "array. Return such things as auxiliary data, with `has_aux=True`."
        )
    return jnp.asarray(leaf)


def _compiled_once(
    fn: Callable[[], Any], as_function: Callable[[versions.Jaxpr], eager.Flat] = versions.as_function
) -> Any:
    """Returns `fn()`. An eager call runs as one program, which later equal calls do not compile again."""
    # Only arrays can leave a trace. The function that puts the result together again is kept here.
    rebuilders = []

    def arrays() -> list[jax.Array]:
        traced, rebuild = split_arrays(fn())
        rebuilders.append(rebuild)
        return traced

    jaxpr, consts = versions.hoist_constants(jax.make_jaxpr(arrays)())
    results = eager.call(as_function(jaxpr), *consts)
    return rebuilders[0](results)


def _requiring_kernels(array: jax.Array, kernels: str) -> jax.Array:
    """Returns the array. With `kernels="native"`, computing it raises on a platform that has no kernels.

    The user who demands kernels then learns that there are none, even if this function needs none.
    """
    if kernels == "native" and is_differentiable(array):
        return require_library("native", x=array)[0]
    return array


@dataclasses.dataclass
class Program:
    """The user's function as a jaxpr, which can be run on jets.

    Attributes:
        jaxpr: Its results are the leaves of the value, and then the arrays of the auxiliary data.
        tree: The structure of the value.
        constants: The leading arguments of the jaxpr, which are not differentiated.
        aux: The arrays of the auxiliary data, as the last run left them.
    """

    jaxpr: versions.Jaxpr
    tree: jax.tree_util.PyTreeDef
    constants: Sequence[jax.Array] = ()
    aux: Sequence[Operand] = ()
    _planner: pipeline.Planner | None = None

    def planner(self, context: Context) -> pipeline.Planner:
        """Returns the planner. It is kept, so that the passes read the program once for all its runs."""
        if self._planner is None:
            seed_count = len(self.jaxpr.in_avals) - len(self.constants)
            fixed = [*self.constants, *[None] * seed_count]
            wanted = [i < self.tree.num_leaves for i in range(len(self.jaxpr.out_avals))]
            self._planner = pipeline.Planner(self.jaxpr, fixed, context, wanted)
        return self._planner

    def on_jets(self, seeds: Sequence[JetArray], context: Context) -> list[Operand]:
        """Runs the program on the seeds. Returns the leaves of the value, and stores the rest in `aux`."""
        count = self.tree.num_leaves
        outputs = self.planner(context).run(seeds, context)
        self.aux = outputs[count:]
        checked = functools.partial(_requiring_kernels, kernels=context.kernels)
        leaves: list[Operand] = []
        for y in outputs[:count]:
            if is_jet(y):
                value = checked(y.value)
                jacobian = y.jacobian.map_data(checked)
                laplacian = linear(checked, y.laplacian)
                leaves.append(dataclasses.replace(y, value=value, jacobian=jacobian, laplacian=laplacian))
            else:
                leaves.append(checked(jnp.asarray(y)))
        return leaves


@dataclasses.dataclass(frozen=True)
class UserCall:
    """The user's function, with the arguments of one call and the options that say how to read it."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    argnums: int | Sequence[int]
    has_aux: bool
    backend: str | None = None  # This is set if the program is meant for one backend only.

    def inputs(self) -> Any:
        """Returns the differentiated argument, or a tuple of them if `argnums` is a sequence."""
        chosen = tuple(self.args[i] for i in arguments.positions(self.argnums, self.args))
        chosen = jax.tree.map(lambda x: meshes.gathered(jnp.asarray(x)), chosen)
        return chosen if isinstance(self.argnums, (tuple, list)) else chosen[0]

    def run(self, compute: Callable[[Program], Any]) -> Any:
        """Traces the call. Returns compute(program), with the auxiliary data if there is any."""
        positions = arguments.positions(self.argnums, self.args)
        tree = jax.tree.structure([self.args[i] for i in positions])
        # The trace leaves here the structure of the value, and the function that rebuilds the auxiliary data.
        found: dict[str, Any] = {}

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            replaced = dict(zip(positions, tree.unflatten(leaves)))
            args = [replaced.get(i, arg) for i, arg in enumerate(self.args)]
            out = arguments.call_on_copies(self.fn, args, dict(self.kwargs))
            value, aux = _split_aux(out) if self.has_aux else (out, None)
            values, found["value"] = jax.tree.flatten(value)
            aux_arrays, found["aux"] = split_arrays(aux)
            return [*map(_as_array, values), *aux_arrays]

        def result(jaxpr: versions.Jaxpr) -> Any:
            program = Program(jaxpr, found["value"])
            out = compute(program)
            if not self.has_aux:
                return out
            rebuild_aux = found["aux"]
            return out, rebuild_aux(program.aux)

        with full_precision(), _clear_errors():
            leaves = jax.tree.leaves(self.inputs())
            jaxpr = jax.make_jaxpr(flat)(*leaves)
            jaxpr = programs.without_local_references(jaxpr)
            jaxpr = meshes.on_whole_arrays(jaxpr)
            has_branches = not self.backend and presets.holds_any(jaxpr)
            if has_branches:
                finish = functools.partial(presets.on_each_platform, result, jaxpr)
            else:
                finish = functools.partial(presets.on_platform, result, jaxpr, self.backend == "gpu")
            if explicit_axes.is_needed(jaxpr):
                return _compiled_once(finish, explicit_axes.batchable)
            if not versions.is_eager():
                return finish()
            # JAX compiles a loop or a branch whenever it meets a new one, as those on jets always are.
            if has_branches or programs.holds(jaxpr, "scan", "while", "cond", "shard_map"):
                return _compiled_once(finish)
            return finish()
