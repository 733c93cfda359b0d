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
    """TF32 products shift energies by tens of mHa, so they are used only if asked for."""
    chosen = jax.config.jax_default_matmul_precision
    return jax.default_matmul_precision("highest") if chosen is None else contextlib.nullcontext()


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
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
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise errors.ArgumentTypeError(
            f"With has_aux=True the function must return a pair (value, aux), but it returned "
            f"{jax.tree.structure(out)} at {errors.source_line()}. Return a pair, or drop `has_aux`."
        )
    return out[0], out[1]


def _as_array(leaf: object) -> jax.Array:
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, bool, int, float, complex)):
        raise errors.ArgumentTypeError(
            f"The function returned a {type(leaf).__name__} at {errors.source_line()}, which is not an "
            "array. Return such things as auxiliary data, with `has_aux=True`."
        )
    return jnp.asarray(leaf)


def _compiled_once(
    fn: Callable[[], Any], as_function: Callable[[versions.Jaxpr], eager.Flat] = versions.as_function
) -> Any:
    rebuilders = []

    def arrays() -> list[jax.Array]:
        traced, rebuild = split_arrays(fn())
        rebuilders.append(rebuild)
        return traced

    jaxpr, consts = versions.hoist_constants(jax.make_jaxpr(arrays)())
    return rebuilders[0](eager.call(as_function(jaxpr), *consts))


@dataclasses.dataclass
class Program:
    jaxpr: versions.Jaxpr  # to the leaves of the value, and then the arrays of the auxiliary data
    tree: jax.tree_util.PyTreeDef  # of the value
    constants: Sequence[jax.Array] = ()  # its leading arguments
    aux: Sequence[Operand] = ()  # from the last run
    _planner: pipeline.Planner | None = None

    def planner(self, context: Context) -> pipeline.Planner:
        """The passes read the program only once, however many sets of directions it is run along."""
        if self._planner is None:
            seed_count = len(self.jaxpr.in_avals) - len(self.constants)
            fixed = [*self.constants, *[None] * seed_count]
            wanted = [i < self.tree.num_leaves for i in range(len(self.jaxpr.out_avals))]
            self._planner = pipeline.Planner(self.jaxpr, fixed, context, wanted)
        return self._planner

    def on_jets(self, seeds: Sequence[JetArray], context: Context) -> list[Operand]:
        """The leaves of the value."""
        count = self.tree.num_leaves
        outputs = self.planner(context).run(seeds, context)
        self.aux = outputs[count:]
        # Raises on a platform that has no kernels, even if the function needs none.
        native = lambda y: (
            require_library("native", x=y)[0] if context.kernels == "native" and is_differentiable(y) else y
        )
        return [
            dataclasses.replace(
                y,
                value=native(y.value),
                jacobian=y.jacobian.map_data(native),
                laplacian=linear(native, y.laplacian),
            )
            if is_jet(y)
            else native(jnp.asarray(y))
            for y in outputs[:count]
        ]


@dataclasses.dataclass(frozen=True)
class UserCall:
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    argnums: int | Sequence[int]
    has_aux: bool
    backend: str | None = None  # if the program is for one only

    def inputs(self) -> Any:
        """The differentiated pytree."""
        chosen = tuple(self.args[i] for i in arguments.positions(self.argnums, self.args))
        chosen = jax.tree.map(lambda x: meshes.gathered(jnp.asarray(x)), chosen)
        return chosen if isinstance(self.argnums, (tuple, list)) else chosen[0]

    def run(self, compute: Callable[[Program], Any]) -> Any:
        """Traces the call. Returns compute(program), with the auxiliary data if there is any."""
        positions = arguments.positions(self.argnums, self.args)
        tree, found = jax.tree.structure([self.args[i] for i in positions]), {}

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            replaced = dict(zip(positions, tree.unflatten(leaves)))
            args = [replaced.get(i, arg) for i, arg in enumerate(self.args)]
            out = arguments.call_on_copies(self.fn, args, dict(self.kwargs))
            value, aux = _split_aux(out) if self.has_aux else (out, None)
            values, found["value"] = jax.tree.flatten(value)
            aux_arrays, found["aux"] = split_arrays(aux)
            return [*map(_as_array, values), *aux_arrays]

        def result(jaxpr: versions.Jaxpr) -> Any:
            out = compute(program := Program(jaxpr, found["value"]))
            return (out, found["aux"](program.aux)) if self.has_aux else out

        with full_precision(), _clear_errors():
            jaxpr = programs.without_local_references(jax.make_jaxpr(flat)(*jax.tree.leaves(self.inputs())))
            jaxpr = meshes.on_whole_arrays(jaxpr)
            has_branches = not self.backend and presets.holds_any(jaxpr)
            finish = functools.partial(presets.on_platform, result, jaxpr, self.backend == "gpu")
            if has_branches:
                finish = functools.partial(presets.on_each_platform, result, jaxpr)
            if explicit_axes.is_needed(jaxpr):
                return _compiled_once(finish, explicit_axes.batchable)
            # JAX compiles a loop or a branch whenever it meets a new one, as those on jets always are.
            if versions.is_eager() and (
                has_branches or programs.holds(jaxpr, "scan", "while", "cond", "shard_map")
            ):
                return _compiled_once(finish)
            return finish()
