"""A primitive that carries a call's Laplacian rule through tracing. To all else it is the plain call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import errors, programs, trees, versions
from flaxlap._src.kernels.runtime.op import jvp_through
from flaxlap._src.passes import staging
from flaxlap._src.passes.staging import FlatRule


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """What the first pass needs to know about a marked call."""

    name: str  # The name of the layer's class, or of the function.
    path: str  # The path of the layer in its model.
    rule: FlatRule
    closure: int = 0  # This many leading operands are values that the call closed over.

    def __repr__(self) -> str:
        return self.name


marker_p = Primitive("flaxlap_marker")
marker_p.multiple_results = True


def bind(jaxpr: versions.Jaxpr, args: Sequence[jax.Array], mark: Mark) -> list[jax.Array]:
    """Evaluates `jaxpr` on `args`, under `mark`."""
    jaxpr = programs.without_local_references(jaxpr)
    jaxpr, closure = versions.hoist_constants(jaxpr)
    mark = dataclasses.replace(mark, closure=len(closure))
    return marker_p.bind(*closure, *args, jaxpr=jaxpr, mark=mark)


def _evaluate(*args: jax.Array, jaxpr: versions.Jaxpr, mark: Mark) -> list[jax.Array]:
    return versions.as_function(jaxpr)(*args)


def _abstract_evaluate(*avals: versions.Type, jaxpr: versions.Jaxpr, mark: Mark) -> tuple[Any, Any]:
    return jaxpr.out_avals, versions.call_effects(jaxpr)


def _batched_rule(
    mark: Mark,
    axis: versions.BatchAxis,
    in_dims: Sequence[int | None],
    out_dims: Sequence[int | None],
    expected: Sequence[versions.Type],
) -> FlatRule:
    """Maps the rule of `mark` over a batch axis. `expected` has the types of one sample's results.

    The new rule must not hold the call's jaxpr: JAX's caches would then keep each other's keys alive.
    """

    def rule(varying: Sequence[bool], args: Sequence[jax.Array]) -> list[jax.Array]:
        def on_one_sample(*samples: jax.Array) -> list[jax.Array]:
            results = mark.rule(varying, samples)
            staging.check_results(results, expected, mark.name, f"at {errors.source_line()}")
            return results

        argument_dims = list(in_dims[mark.closure :])
        on_batch = jax.vmap(on_one_sample, argument_dims, axis_name=axis.name, axis_size=axis.size)
        # The batch axis of each result must lie where the batched call has it, if the call has it at all.
        results = []
        for result, dim in zip(on_batch(*args), out_dims):
            results.append(result[0] if dim is None else jnp.moveaxis(result, 0, dim))
        return results

    return rule


def _batch(
    axis: versions.BatchAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    jaxpr: versions.Jaxpr,
    mark: Mark,
) -> tuple[list[jax.Array], Sequence[int | None]]:
    has_batched_operand = any(dim is not None for dim in dims)
    names_the_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if not has_batched_operand and not names_the_axis:
        return marker_p.bind(*args, jaxpr=jaxpr, mark=mark), [None] * len(jaxpr.out_avals)

    batched_jaxpr, out_dims = versions.batch_jaxpr(jaxpr, axis, dims)
    rule = _batched_rule(mark, axis, dims, out_dims, jaxpr.out_avals)
    batched_mark = dataclasses.replace(mark, rule=rule)
    return marker_p.bind(*args, jaxpr=batched_jaxpr, mark=batched_mark), out_dims


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: versions.Jaxpr, mark: Mark) -> Any:
    """Differentiates the plain call. The mark goes, since its rule is not that of the derivative."""
    return jvp_through(versions.as_function(jaxpr), primals, tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: versions.Jaxpr, mark: Mark) -> list[Any]:
    linear_positions = [position for position, x in enumerate(args) if ad.is_undefined_primal(x)]

    def linear_function(*linear_args: jax.Array) -> list[jax.Array]:
        return versions.as_function(jaxpr)(*trees.replaced(args, linear_positions, linear_args))

    linear_types = [args[position].aval for position in linear_positions]
    pull_back = jax.linear_transpose(linear_function, *linear_types)
    pulled = pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    by_position = dict(zip(linear_positions, pulled))
    return [by_position.get(position) for position in range(len(args))]


marker_p.def_impl(_evaluate)
marker_p.def_effectful_abstract_eval(_abstract_evaluate)
mlir.register_lowering(marker_p, mlir.lower_fun(_evaluate, multiple_results=True))
versions.register_batching(marker_p, _batch)
ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose


def with_jets(varying: Sequence[bool], args: Sequence[jax.Array]) -> list[staging.RuleJet | jax.Array]:
    """Returns the arguments as a user's rule sees them: a jet for each one that varies."""
    return [staging.RuleJet(x) if varies else x for varies, x in zip(varying, args)]


def flat_results(out: object, expected: jax.tree_util.PyTreeDef, name: str) -> list[jax.Array]:
    """Checks that what a user's rule returned has the `expected` tree, and returns its leaves as arrays."""
    if out is NotImplemented:
        raise staging.RuleDeclined
    leaves, tree = jax.tree.flatten(out)
    if tree != expected:
        raise errors.ArgumentValueError(
            f"The rule for {name} returned {tree} at {errors.source_line()}, but the function returns "
            f"{expected}. Return the same structure, or NotImplemented to decline."
        )
    if leaves and not any(isinstance(leaf, staging.RuleJet) for leaf in leaves):
        raise errors.ArgumentTypeError(
            f"The rule for {name} returned no jet at {errors.source_line()}, so its derivatives would be "
            "zero. Build the result with `flaxlap.jets`; for a constant, apply `jax.lax.stop_gradient` "
            "there."
        )
    return [staging.unwrap(leaf) for leaf in leaves]
