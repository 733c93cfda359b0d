"""The jaxprs that the kernel runs, from the one that it is given."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from flaxlap._src import keys, meshes, programs, versions
from flaxlap._src.kernels.fused.primitives import COSTLY
from flaxlap._src.kernels.fused.translation import is_view, knows
from flaxlap._src.kernels.runtime.op import kernel_p, pull_back
from flaxlap._src.versions import Equation, Jaxpr

CALLS = ("jit", "closed_call")
RULES = ("custom_jvp_call",)
KERNELS = (kernel_p.name,)
EVERYTHING = CALLS + RULES + KERNELS


def types(
    arrays: Sequence[jax.Array | jax.core.ShapedArray], batch_rank: int = 0
) -> list[jax.ShapeDtypeStruct]:
    """Of one sample, on no mesh."""
    return [jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype) for x in arrays]


def traced(fn: Callable[..., Sequence[jax.Array]], inputs: Sequence[jax.ShapeDtypeStruct]) -> Jaxpr:
    """With no dead code."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, constants = versions.hoist_constants(jax.make_jaxpr(fn)(*inputs))
        jaxpr = programs.prune(jaxpr)
        return jax.make_jaxpr(functools.partial(evaluate, jaxpr, *constants))(*inputs) if constants else jaxpr


def is_read(jaxpr: Jaxpr) -> list[bool]:
    """For each operand."""
    read = set(
        programs.variables([*jaxpr.jaxpr.outvars, *(x for eqn in jaxpr.jaxpr.eqns for x in eqn.invars)])
    )
    return [var in read for var in jaxpr.jaxpr.invars]


def _changes_nothing(eqn: Equation) -> bool:
    name, before, after = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    same = (before.shape, before.dtype, before.weak_type) == (after.shape, after.dtype, after.weak_type)
    # `Replay` makes operands vary over the mesh where they must.
    return name == "pvary" or (same and name in ("slice", "squeeze", "convert_element_type", "copy"))


class Replay:
    """Evaluates jaxprs, entering the named primitives, and applies a primitive to the same arrays once."""

    def __init__(
        self,
        entered: Sequence[str],
        replace: Callable[[Equation, Sequence[jax.Array], jax.Array], jax.Array] | None = None,
    ) -> None:
        self._entered, self._replace = entered, replace or (lambda eqn, args, value: value)
        self._known: dict[Hashable, Sequence[jax.Array]] = {}

    def __call__(self, jaxpr: Jaxpr, *args: jax.Array) -> list[jax.Array]:
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True))

        def read(atoms: Sequence[Var | Literal]) -> list[jax.Array]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                values.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars))))
        return read(jaxpr.jaxpr.outvars)

    def _apply(self, eqn: Equation, args: list[jax.Array]) -> Sequence[jax.Array]:
        name = eqn.primitive.name
        if name in self._entered:
            if eqn.primitive is kernel_p:
                return self(
                    traced(eqn.params["site"].reference, types([var.aval for var in eqn.invars])), *args
                )
            return self(versions.sub_jaxprs(eqn)[0], *args)
        if args and _changes_nothing(eqn):
            return args
        operands = [(keys.key_of(x), var.aval.dtype) for x, var in zip(args, eqn.invars)]
        # The parameters of an unknown primitive may hold anything, so its equation equals only itself.
        parameters = keys.key_of(eqn.params) if knows(name) else keys.Identity(eqn)
        key = (eqn.primitive, *operands, parameters)
        if key not in self._known:
            axes = frozenset().union(*map(versions.varying_mesh_axes, args))
            params = eqn.params | {key: None for key in ("sharding", "out_sharding") if key in eqn.params}
            out = versions.bind(eqn.primitive, [meshes.vary_over(x, axes) for x in args], params)
            self._known[key] = out if eqn.primitive.multiple_results else [self._replace(eqn, args, out)]
        return self._known[key]


def evaluate(jaxpr: Jaxpr, *args: jax.Array) -> list[jax.Array]:
    return Replay(CALLS)(jaxpr, *args)


def flattened(jaxpr: Jaxpr, entered: Sequence[str]) -> Jaxpr:
    # A replay remembers its arrays, so it must not outlive the trace.
    return traced(lambda *args: Replay(entered)(jaxpr, *args), types(jaxpr.in_avals))


def _is_on_literals(eqn: Equation) -> bool:
    """Whether the kernel should see this equation of literals, and so know its value."""
    is_plain = all(
        isinstance(x, Literal) or x.aval.dtype in (np.float32, np.float64, bool)
        for x in [*eqn.invars, *eqn.outvars]
    )
    return is_plain and knows(eqn.primitive.name)


def without_shared_work(jaxpr: Jaxpr, shared: Sequence[bool]) -> tuple[Jaxpr, Jaxpr, list[int]]:
    """Splits off what depends only on the shared operands.

    Returns that part, as a function of them, and the rest, as a function of its results and then of the
    operands whose numbers come last.
    """
    common = [var for var, is_shared in zip(jaxpr.jaxpr.invars, shared) if is_shared]
    known: set[Var] = set(common)
    literal: set[Var] = set()
    before, after, handed = [], [], list(common)
    for eqn in jaxpr.jaxpr.eqns:
        inputs = programs.variables(eqn.invars)
        if not known.issuperset(inputs):
            after.append(eqn)
            continue
        before.append(eqn)
        known.update(eqn.outvars)
        if literal.issuperset(inputs) and _is_on_literals(eqn):
            literal.update(eqn.outvars)
            after.append(eqn)
        elif is_view(eqn):  # so that a matrix is one operand, however it is looked at
            after.append(eqn)
        else:
            handed += eqn.outvars
    own = [i for i, is_shared in enumerate(shared) if not is_shared]
    inputs = [jaxpr.jaxpr.invars[i] for i in own]
    rest = programs.prune(programs.rewired(jaxpr, handed + inputs, after, jaxpr.jaxpr.outvars))
    handed = list(itertools.compress(handed, is_read(rest)))
    rest = programs.rewired(jaxpr, handed + inputs, rest.jaxpr.eqns, rest.jaxpr.outvars)
    return programs.prune(programs.rewired(jaxpr, common, before, handed)), rest, own


def _is_worth_saving(eqn: Equation) -> bool:
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in COSTLY
    (inner, _), _ = eqn.params["dimension_numbers"]
    return np.prod([eqn.invars[0].aval.shape[axis] for axis in inner]) >= 16


def _with_costly(
    jaxpr: Jaxpr, args: Sequence[jax.Array], given: dict[int, jax.Array]
) -> tuple[Replay, list[jax.Array], list[jax.Array]]:
    """Replays `jaxpr`. Returns its results and its costly values, of which `given` replaces some."""
    costly: list[jax.Array] = []

    def note(eqn: Equation, _: Sequence[jax.Array], value: jax.Array) -> jax.Array:
        if not _is_worth_saving(eqn):
            return value
        costly.append(given.get(len(costly), value))
        return costly[-1]

    replay = Replay(EVERYTHING, note)
    return replay, replay(jaxpr, *args), list(costly)


def saving(jaxpr: Jaxpr, saved: Sequence[int] | None = None) -> Jaxpr:
    """`jaxpr`, with the costly values of these numbers, or with all of them, as further results."""

    def run(*args: jax.Array) -> list[jax.Array]:
        _, results, costly = _with_costly(jaxpr, args, {})
        return results + (costly if saved is None else [costly[i] for i in saved])

    return traced(run, types(jaxpr.in_avals))


def backward(
    jaxpr: Jaxpr, moving: Sequence[int], live: Sequence[int], saved: dict[int, jax.ShapeDtypeStruct]
) -> Jaxpr:
    """From the operands, the saved values and the cotangents of the live results, to the moving operands'."""
    count, inputs = len(jaxpr.in_avals), types(jaxpr.in_avals)
    cotangents = types([jaxpr.out_avals[i] for i in live])
    forward = functools.partial(evaluate, jaxpr)
    whole = traced(
        lambda *xs: pull_back(forward, xs[:count], moving, dict(zip(live, xs[count:]))), inputs + cotangents
    )

    def run(*xs: jax.Array) -> list[jax.Array]:
        # The replay then meets the forward pass for the second time, and knows its values.
        replay, _, _ = _with_costly(jaxpr, xs[:count], dict(zip(saved, xs[count:])))
        return replay(whole, *xs[:count], *xs[count + len(saved) :])

    return traced(run, [*inputs, *saved.values(), *cotangents])
