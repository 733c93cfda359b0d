"""A call that carries its own Laplacian rule through tracing. To all else it is the plain call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import errors, versions
from flaxlap._src.kernels.runtime.op import jvp_through
from flaxlap._src.passes import staging
from flaxlap._src.passes.staging import FlatRule


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mark:
    name: str  # of the layer's class, or of the function
    path: str  # of the layer in its model
    rule: FlatRule
    closure: int = 0  # how many leading operands are values that the call closed over

    def __repr__(self) -> str:
        return self.name


marker_p = Primitive("flaxlap_marker")
marker_p.multiple_results = True


def bind(jaxpr: versions.Jaxpr, args: Sequence[jax.Array], mark: Mark) -> list[jax.Array]:
    """Evaluates `jaxpr` on `args`, under `mark`."""
    jaxpr, consts = versions.hoist_constants(versions.without_local_references(jaxpr))
    return marker_p.bind(*consts, *args, jaxpr=jaxpr, mark=dataclasses.replace(mark, closure=len(consts)))


def _evaluate(*args: jax.Array, jaxpr: versions.Jaxpr, mark: Mark) -> list[jax.Array]:
    return versions.as_function(jaxpr)(*args)


def _batch(
    axis: versions.BatchAxis,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    jaxpr: versions.Jaxpr,
    mark: Mark,
) -> tuple[list[jax.Array], Sequence[int | None]]:
    if all(dim is None for dim in dims) and not any(
        getattr(e, "name", None) == axis.name for e in jaxpr.effects
    ):
        return marker_p.bind(*args, jaxpr=jaxpr, mark=mark), [None] * len(jaxpr.out_avals)
    batched, out_dims = versions.batch_jaxpr(jaxpr, axis, dims)
    # The rule must not hold `jaxpr`: JAX's caches would then keep each other's keys alive.
    expected = jaxpr.out_avals

    def rule(varying: Sequence[bool], xs: Sequence[jax.Array]) -> list[jax.Array]:
        def one(*samples: jax.Array) -> list[jax.Array]:
            results = mark.rule(varying, samples)
            staging.check_results(results, expected, mark.name, f"at {errors.source_line()}")
            return results

        results = jax.vmap(one, [*dims[mark.closure :]], axis_name=axis.name, axis_size=axis.size)(*xs)
        return [y[0] if dim is None else jax.numpy.moveaxis(y, 0, dim) for y, dim in zip(results, out_dims)]

    return marker_p.bind(*args, jaxpr=batched, mark=dataclasses.replace(mark, rule=rule)), out_dims


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: versions.Jaxpr, mark: Mark) -> list[Any]:
    unknown = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]

    def of_unknown(*xs: jax.Array) -> list[jax.Array]:
        return versions.as_function(jaxpr)(*versions.replaced(args, unknown, xs))

    pull = jax.linear_transpose(of_unknown, *(args[i].aval for i in unknown))
    pulled = dict(zip(unknown, pull([*map(ad.instantiate_zeros, cotangents)])))
    return [pulled.get(i) for i in range(len(args))]


marker_p.def_impl(_evaluate)
marker_p.def_effectful_abstract_eval(lambda *_, jaxpr, mark: (jaxpr.out_avals, versions.call_effects(jaxpr)))
mlir.register_lowering(marker_p, mlir.lower_fun(_evaluate, multiple_results=True))
versions.register_batching(marker_p, _batch)
# The mark dissolves under differentiation: its rule is for the function, not for the derivative.
ad.primitive_jvps[marker_p] = lambda x, t, *, jaxpr, mark: jvp_through(versions.as_function(jaxpr), x, t)
ad.primitive_transposes[marker_p] = _transpose


def with_jets(varying: Sequence[bool], args: Sequence[jax.Array]) -> list[staging.RuleJet | jax.Array]:
    return [staging.RuleJet(x) if varies else x for varies, x in zip(varying, args)]


def flat_results(out: object, expected: jax.tree_util.PyTreeDef, name: str) -> list[jax.Array]:
    """The leaves of what a rule returned, which must have the `expected` tree."""
    if out is NotImplemented:
        raise staging.Declined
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
    return [*map(staging.unwrap, leaves)]
