"""Searches and edits jaxprs, in ways that are the same for all versions of JAX."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex
from jax.extend import linear_util, source_info_util
from jax.interpreters import partial_eval

from flaxlap._src import versions
from flaxlap._src.versions import Atom, Equation, Jaxpr

# Makes the context in which the rule of a custom derivative is traced.
_RuleContext = Callable[[], contextlib.AbstractContextManager[Any]]


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Yields the equations of `jaxpr` at any depth."""
    for eqn in jaxpr.jaxpr.eqns:
        yield eqn
        for inner in versions.sub_jaxprs(eqn):
            yield from equations(inner)


def holds(jaxpr: Jaxpr, *names: str) -> bool:
    """Tells whether a primitive with one of these names occurs at any depth."""
    return any(versions.name_of(eqn) in names for eqn in equations(jaxpr))


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    """Returns an equation's operands or a jaxpr's outputs, without the literals."""
    return [atom for atom in atoms if not isinstance(atom, jex.Literal)]


def size_in_bytes(aval: versions.Type) -> int:
    """Returns the bytes of an array of this type, or 0 for a type of anything else."""
    if not hasattr(aval, "shape") or not hasattr(aval, "dtype"):
        return 0
    return math.prod(aval.shape) * aval.dtype.itemsize


def jax_primitives() -> dict[jex.Primitive, str]:
    """Returns the primitives that JAX's loaded modules define, each with the name of a module that has it."""
    primitives = {}
    for name, module in list(sys.modules.items()):
        if not name.startswith("jax."):
            continue
        for value in list(vars(module).values()):
            if issubclass(type(value), jex.Primitive):
                primitives[value] = name
    return primitives


_jax_primitives: set[jex.Primitive] = set()


@functools.cache
def is_jax_primitive(primitive: jex.Primitive) -> bool:
    """Tells JAX's own primitives from a user's of the same name."""
    if primitive not in _jax_primitives:
        _jax_primitives.update(jax_primitives())
    return primitive in _jax_primitives


def bind_all(eqn: Equation, *args: jax.Array) -> list[jax.Array]:
    """Applies an equation to other operands. The results are a list, even if there is only one."""
    out = versions.bind(eqn.primitive, args, eqn.params)
    return list(out) if eqn.primitive.multiple_results else [out]


@contextlib.contextmanager
def equation_context(
    eqn: Equation, names: source_info_util.NameStack | None = None, line_of: Equation | None = None
) -> Iterator[None]:
    """Gives new operations the settings of `eqn`, and its name scopes and source line or those given."""
    stack = source_info_util.current_name_stack() + (eqn.source_info.name_stack if names is None else names)
    with (
        source_info_util.user_context((line_of or eqn).source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def on_host(fn: Callable[..., Sequence[jax.Array]], *args: np.ndarray) -> list[np.ndarray]:
    """Computes fn(*args) at once, even while tracing. It runs step by step, so nothing is compiled twice."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return [to_host(y) for y in fn(*args)]


def to_host(x: jax.Array) -> np.ndarray:
    """Converts `x` to a NumPy array, unless it holds random keys."""
    return x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) else np.asarray(x)  # type: ignore[return-value]


def prune(jaxpr: Jaxpr) -> Jaxpr:
    """Drops the equations that neither an output nor an effect needs. `jaxpr` has no constants."""
    pruned, _ = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)
    return versions.closed(pruned)


def rewired(
    jaxpr: Jaxpr, inputs: Sequence[jex.Var], eqns: Sequence[Equation], outputs: Sequence[Atom]
) -> Jaxpr:
    """Makes a jaxpr of parts of `jaxpr`, which has no constants."""
    info = jaxpr.jaxpr.debug_info.with_unknown_names()
    parts = jaxpr.jaxpr.replace(invars=[*inputs], eqns=[*eqns], outvars=[*outputs], debug_info=info)
    return versions.closed(parts)


def with_jaxprs(
    jaxpr: Jaxpr, change: Callable[[Any], Any], context: _RuleContext = contextlib.nullcontext
) -> Jaxpr:
    """Applies `change` to the open part of `jaxpr`, and first to that of each jaxpr that its equations hold.

    The rules of custom derivatives are traced later. They will be within `context()`, and changed likewise.
    """

    def changed_rule(rule: linear_util.WrappedFun, *args: Any) -> Any:
        with context():
            return changed_parameter(rule.call_wrapped(*args))

    @functools.cache
    def changed_jaxpr(old: Any) -> Any:
        wraps_an_open_jaxpr = getattr(old, "jaxpr", old) is not old
        if wraps_an_open_jaxpr:
            return old.replace(jaxpr=changed_jaxpr(old.jaxpr))
        eqns = []
        for eqn in old.eqns:
            if versions.sub_jaxprs(eqn):
                eqn = eqn.replace(params={name: changed_parameter(x) for name, x in eqn.params.items()})
            eqns.append(eqn)
        return change(old.replace(eqns=eqns))

    def changed_parameter(x: Any) -> Any:
        if isinstance(x, (jex.Jaxpr, jex.ClosedJaxpr)):
            return changed_jaxpr(x)
        if isinstance(x, linear_util.WrappedFun):
            return linear_util.wrap_init(functools.partial(changed_rule, x), debug_info=x.debug_info)
        if type(x) is tuple:
            return tuple(changed_parameter(item) for item in x)
        return x

    return changed_jaxpr(jaxpr)


def with_equations(jaxpr: Jaxpr, change: Callable[[Equation], Equation], context: _RuleContext) -> Jaxpr:
    """Applies `change` to each equation, at any depth. `context` is as for `with_jaxprs`."""
    return with_jaxprs(jaxpr, lambda old: old.replace(eqns=[change(eqn) for eqn in old.eqns]), context)


def with_equations_expanded(jaxpr: Jaxpr, expand: Callable[[Equation], Sequence[Equation]]) -> Jaxpr:
    """Replaces each equation, at any depth, by those that `expand` gives for it."""

    def change(old: Any) -> Any:
        eqns: list[Equation] = []
        for eqn in old.eqns:
            eqns += expand(eqn)
        return old.replace(eqns=eqns)

    return with_jaxprs(jaxpr, change)


def without_local_references(jaxpr: Jaxpr) -> Jaxpr:
    """Rewrites the references that `jaxpr` makes for itself into values."""
    if not holds(jaxpr, "new_ref", "empty_ref", "run_state"):
        return jaxpr
    hoisted, consts = versions.hoist_constants(jaxpr)
    pure = versions.as_function(versions.discharged(hoisted))
    return jax.make_jaxpr(lambda *args: pure(*consts, *args))(*jaxpr.in_avals)
