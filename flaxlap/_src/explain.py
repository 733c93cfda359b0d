"""Traces a transform without running it, and reports what it would do."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import errors, trees, versions
from flaxlap._src.algebra.polynomial import show
from flaxlap._src.interpret.context import Step
from flaxlap._src.residuals import one_pass
from flaxlap._src.residuals.rewriting import Choice
from flaxlap._src.residuals.weighted import WeightedSum
from flaxlap._src.transform import arguments, laplacian
from flaxlap._src.transform.derivatives import Request
from flaxlap._src.transform.explain import Explanation, abridged, rows_of
from flaxlap._src.transform.tracing import UserCall


def _is_abstract(x: object) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def _trace(fn: Callable[[Any], Any], given: Any) -> versions.Jaxpr:
    """Traces `fn` on the pytree `given`, with a tracer for each `ShapeDtypeStruct` in it."""
    leaves, structure = jax.tree.flatten(given, _is_abstract)
    positions = [position for position, leaf in enumerate(leaves) if _is_abstract(leaf)]

    def run(*tracers: jax.Array) -> list[jax.Array]:
        filled = structure.unflatten(trees.replaced(leaves, positions, tracers)) if tracers else given
        arrays, _ = trees.split_arrays(fn(filled))
        return arrays

    return jax.make_jaxpr(run)(*(leaves[position] for position in positions))


def _describe(choice: Choice) -> str:
    """Says what one pass computes."""
    site, *others = choice.calls.sites
    place = f"`{site.name}` at {site.line}"
    if others:
        place += f", and at {len(others)} more {'place' if len(others) == 1 else 'places'},"
    if not choice.calls.order:
        return f"{place} is only evaluated."
    if isinstance(choice.way, WeightedSum):
        kind = "diagonal" if choice.way.is_diagonal else "full"
        operators = f"the gradient, and tr(W H) for a {kind} W that is computed at run time"
    else:
        operators = ", ".join(
            abridged([show(operator.part(False), digits=6) for operator in choice.way.operators])
        )
    return f"{place} takes one pass of {choice.way.rows} rows, for the operators: {operators}."


def _explain_residual(
    residual: Callable[..., Any], args: Sequence[Any], options: dict[str, Any], kernels: str
) -> Explanation:
    journal: list[Step] = []
    call = one_pass.ResidualCall(residual, args, options, kernels, journal)

    def run(filled_args: Sequence[Any]) -> Any:
        call.args = filled_args
        return call.run()

    jaxpr = _trace(run, args)
    findings = [_describe(choice) for choice in call.choices]
    for site, reason in call.left.items():
        findings.append(f"`{site.name}` at {site.line} is left to autodiff: {reason}.")
    if call.complaint:
        findings.append(f"The whole residual is left to autodiff: {call.complaint}.")
    return Explanation(rows_of(journal, jaxpr), findings=tuple(findings))


def _under_one_pass(fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Explanation | None:
    """Explains `fn` if `one_pass` has made it, also behind a bound method, a partial or `jit`."""
    if inspect.ismethod(fn):
        return _under_one_pass(fn.__func__, (fn.__self__, *args), options)
    if isinstance(fn, functools.partial):
        return _under_one_pass(fn.func, (*fn.args, *args), fn.keywords | options)
    if isinstance(fn, jax.stages.Wrapped) and hasattr(fn, "__wrapped__"):
        return _under_one_pass(fn.__wrapped__, args, options)
    if not inspect.isfunction(fn) or fn not in one_pass.transformed:
        return None
    residual, kernels = one_pass.transformed[fn]
    return _explain_residual(residual, args, options, kernels)


def explain(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    weights: Any = None,
    operators: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Explanation:
    """Says what `forward_laplacian(fn, ...)(*args)` would do, without running it.

    For a function that `one_pass` has made, it says what `fn(*args)` would do: which operators it finds for
    each field, and why it leaves a call to autodiff. The options do not apply then.

    Args:
        fn: The function. It and the options mean the same as for `forward_laplacian`.
        args: The arguments for one sample. A `jax.ShapeDtypeStruct` may stand for any array.
        operators: The operators of a call of `derivatives`, to explain that in place of `forward_laplacian`.

    Returns:
        A table with a row for each layer that has a rule, and for each other source line. It gives the
        plan and kernel, the Jacobian's structure and width, the cost, and where sparsity is lost.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)))
        >>> [(row.path, row.structure, row.width) for row in flaxlap.explain(model, jnp.ones((5, 3))).rows]
        [('layers/0', 'sparse', 3)]
    """
    arguments.check_options(fn, argnums, kernels)
    of_residual = _under_one_pass(fn, args, {})
    if of_residual is not None:
        return of_residual
    if weights is not None and operators is not None:
        raise errors.ArgumentValueError(
            f"`explain` got both `weights` and `operators` at {errors.source_line()}. Give `weights` for "
            "`forward_laplacian`, or `operators` for `derivatives`."
        )
    request = None if operators is None else Request(operators)
    journal: list[Step] = []

    def run(filled: tuple[Sequence[Any], Any]) -> Any:
        filled_args, filled_weights = filled
        call = UserCall(fn, filled_args, {}, argnums, has_aux, jax.default_backend())
        if request:
            result = request.evaluate(call, kernels, journal)
        else:
            result = laplacian.evaluate(call, filled_weights, kernels, journal)
        return result[0] if has_aux else result

    jaxpr = _trace(run, (args, weights))
    return Explanation(rows_of(journal, jaxpr), request.carried if request else ())
