"""Lets the patched kfac-jax find layers inside a loop over chunks of the batch.

kfac-jax matches layers in a flat program, and wants one tag for each, with the whole batch on the first axis.
`chunked_vmap`, `lax.map` and folx's `batched_vmap` hide the layers in a scan with no carry, and the last two
repeat them after it for the samples that are left over. Three steps undo that:

1. `_opened` puts the body of each such scan in its place, once, between two marker primitives.
2. kfac-jax matches its patterns in that flat program, and may tag a parameter in several places.
3. `as_function` runs the bodies on all chunks at once, and joins the tags of each layer into one.
"""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Primitive

from flaxlap._src import errors, programs, versions

Graph = Any  # kfac-jax's `JaxprGraph`
TagLocation = Any  # kfac-jax's record of a tag, whose equation is `tag_eqn`
Environment = dict[versions.Atom, Any]
# Tags these parameters of a graph wherever a pattern fits, and makes the others generic.
Matcher = Callable[[Graph, set[versions.Atom]], tuple[Graph, Sequence[TagLocation]]]

_DIAGONAL_VARIANTS = ("generic", "scale_and_shift")
_PRODUCTS = ("dot_general", "conv_general_dilated", "layer_tag")

# The first marker stands for one chunk of a scanned array, and the second for the stack of a body's results.
_enter_p = Primitive("flaxlap_enter_loop")
_enter_p.def_abstract_eval(lambda _, *, aval, steps: aval)
_leave_p = Primitive("flaxlap_leave_loop")
_leave_p.def_abstract_eval(lambda _, *, aval, steps: aval)


def _read(env: Environment, atoms: Sequence[versions.Atom]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _environment(jaxpr: versions.Jaxpr, args: Sequence[Any]) -> Environment:
    return dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True))


def _is_map(eqn: versions.Equation) -> bool:
    """Whether the equation is a scan whose steps are independent and read shared operands."""
    if eqn.primitive.name != "scan":
        return False
    shared, carried = versions.scan_counts(eqn.params, len(eqn.invars))
    return carried == 0 and 0 < shared < len(eqn.invars)


def _body_once(eqn: versions.Equation, args: Sequence[Any], single_samples: bool) -> list[jax.Array]:
    """Traces a map's body between markers. A body of one sample is traced as a chunk of size one."""
    jaxpr, steps = eqn.params["jaxpr"], eqn.params["length"]
    shared, _ = versions.scan_counts(eqn.params, len(args))
    body = functools.partial(versions.as_function(jaxpr), *args[:shared])
    slices = []
    for x, aval in zip(args[shared:], jaxpr.in_avals[shared:]):
        slices.append(_enter_p.bind(x, aval=aval, steps=steps))
    if single_samples:
        chunks = [x[None] for x in slices]
        results = [y[0] for y in jax.vmap(body)(*chunks)]
    else:
        results = body(*slices)
    return [_leave_p.bind(y, aval=var.aval, steps=steps) for y, var in zip(results, eqn.outvars)]


def _opened(graph: Graph, single_samples: bool) -> Callable[..., Any]:
    """The graph's function, with the body of each map in the map's place."""

    def opened(*args: Any) -> Any:
        env = _environment(graph.closed_jaxpr, jax.tree.leaves(args))
        for eqn in graph.jaxpr.eqns:
            operands = _read(env, eqn.invars)
            if _is_map(eqn):
                results = _body_once(eqn, operands, single_samples)
            else:
                results = programs.bind_all(eqn, *operands)
            env.update(zip(eqn.outvars, results))
        return jax.tree.unflatten(graph.out_tree, _read(env, graph.jaxpr.outvars))

    return opened


def _steps_of_variables(graph: Graph) -> dict[versions.Atom, int]:
    """For each variable that differs between the steps of an opened loop, the number of those steps."""
    steps: dict[versions.Atom, int] = {}
    for eqn in graph.jaxpr.eqns:
        inherited = [steps[var] for var in programs.variables(eqn.invars) if var in steps]
        if eqn.primitive is _enter_p:
            steps[eqn.outvars[0]] = eqn.params["steps"]
        elif inherited and eqn.primitive is not _leave_p:
            steps.update(dict.fromkeys(eqn.outvars, inherited[0]))
    return steps


def _batch_sizes(graph: Graph) -> set[int]:
    """The sizes that the batch may have. kfac-jax is told the true one only after it has found its layers."""
    arrays = [var for var in graph.jaxpr.invars if var not in graph.params_vars]
    arrays += [eqn.invars[0] for eqn in graph.losses_eqns]
    return {var.aval.shape[0] for var in arrays if var.aval.shape}


def _layer_data(tag: versions.Equation, operands: Sequence[Any] | None = None) -> Any:
    """The tag's `inputs`, `outputs` and `params`, among its variables or among these values of them."""
    return tag.primitive.layer_data(tag.invars if operands is None else operands, tag.params)


class _Layer(NamedTuple):
    """All the tags on one tuple of parameters."""

    tags: list[versions.Equation]
    in_loop: bool
    samples: int | None  # None if the tags' rows do not add up to one batch

    @property
    def meta(self) -> Any:
        return self.tags[0].params["meta"]


def _samples_of(
    tags: Sequence[versions.Equation], steps: dict[versions.Atom, int], batch_sizes: set[int]
) -> int | None:
    """The size of the batch whose pieces these tags see, or None if they are not pieces of one batch."""
    outputs = [tag.outvars[0] for tag in tags]
    shapes = [var.aval.shape for var in outputs]
    kinds = {(tag.params["meta"].variant, shape[1:]) for tag, shape in zip(tags, shapes)}
    if len(kinds) > 1 or () in shapes:
        return None
    rows = sum(steps.get(var, 1) * var.aval.shape[0] for var in outputs)
    # A loop with no remainder after it may have filled up its last chunk.
    most_padding = shapes[0][0] - 1 if len(tags) == 1 else 0
    return max((size for size in batch_sizes if 0 <= rows - size <= most_padding), default=None)


def _layers(graph: Graph) -> dict[tuple[versions.Atom, ...], _Layer]:
    steps, batch_sizes = _steps_of_variables(graph), _batch_sizes(graph)
    tags_by_params = collections.defaultdict(list)
    for eqn in graph.jaxpr.eqns:
        if eqn.primitive.name == "layer_tag":
            tags_by_params[_layer_data(eqn).params].append(eqn)
    layers = {}
    for params, tags in tags_by_params.items():
        in_loop = any(tag.outvars[0] in steps for tag in tags)
        layers[params] = _Layer(tags, in_loop, _samples_of(tags, steps, batch_sizes) if in_loop else None)
    return layers


class _Match(NamedTuple):
    graph: Graph
    locations: list[TagLocation]  # one for each layer
    lost: set[versions.Atom]  # the parameters of products in an opened loop that had to stay generic
    generic_size: int


def _match_opened(graph: Graph, match: Matcher) -> _Match:
    """Matches again and again, each time without the parameters whose tags could not be joined."""
    uses: collections.Counter[versions.Atom] = collections.Counter()
    for eqn in graph.jaxpr.eqns:
        if eqn.primitive.name != "layer_tag":
            uses.update(programs.variables(eqn.invars))
    matchable = set(graph.params_vars)
    lost: set[versions.Atom] = set()
    while True:
        tagged, locations = match(graph, matchable)
        layers = _layers(tagged)
        unfit: set[versions.Atom] = set()
        for params, layer in layers.items():
            if layer.meta.variant == "generic" or not layer.meta.name.startswith("Auto"):
                continue
            joins = layer.samples is not None if layer.in_loop else len(layer.tags) == 1
            shared = {param for param in params if uses[param] != len(layer.tags)}
            if shared or not joins:
                unfit.update(shared or params)
                if layer.in_loop and layer.meta.variant not in _DIAGONAL_VARIANTS:
                    lost.update(shared or params)
        if not unfit:
            break
        matchable -= unfit
    first_locations: dict[tuple[versions.Atom, ...], TagLocation] = {}
    for location in locations:
        first_locations.setdefault(_layer_data(location.tag_eqn).params, location)
    generic = [params[0] for params, layer in layers.items() if layer.meta.variant == "generic"]
    return _Match(tagged, [*first_locations.values()], lost, sum(var.aval.size for var in generic))


def _hidden_matrices(graph: Graph) -> set[versions.Atom]:
    """The matrices that were made generic, and that a loop or a branch with a product in it reads."""
    # A matrix may be cast or moved before the loop, so values that are made of matrices alone count too.
    origins: dict[versions.Atom, set[versions.Atom]] = {}
    hidden = set()
    for eqn in graph.jaxpr.eqns:
        operands = programs.variables(eqn.invars)
        read = {param for var in operands for param in origins.get(var, ())}
        if eqn.primitive.name == "layer_tag":
            if eqn.params["meta"].name.startswith("Auto[generic") and operands[0].aval.ndim >= 2:
                origins[eqn.outvars[0]] = {operands[0]}
        elif eqn.primitive.name in ("scan", "while", "cond"):
            if any(programs.holds(body, *_PRODUCTS) for body in versions.sub_jaxprs(eqn)):
                hidden |= read
        elif all(var in origins for var in operands):
            origins.update(dict.fromkeys(eqn.outvars, read))
    return hidden


def _warn_of_diagonals(graph: Graph, params: set[versions.Atom]) -> None:
    named = jax.tree.leaves_with_path(jax.tree.unflatten(graph.params_tree, graph.params_vars))
    names = [f"params{jax.tree_util.keystr(path)}" for path, var in named if var in params]
    if names:
        warnings.warn(
            f"kfac-jax has only diagonal blocks for {', '.join(names)}, at {errors.source_line()}. It finds "
            "no layer in a branch, nor in a loop other than one over chunks of the batch that uses the layer "
            "once. Unroll the loop, or use `flaxlap.kfac.scale_by_kfac`, which finds those layers.",
            errors.EfficiencyWarning,
            stacklevel=2,
        )


def register_layers(
    graph: Graph, trace: Callable[[Callable[..., Any]], Graph], match: Callable[..., Any], wants_layers: bool
) -> tuple[Graph, Sequence[TagLocation]]:
    """The graph with a tag on every parameter, and one location for each layer.

    Args:
        graph: The program of the loss.
        trace: Makes such a graph of another function of the same arguments.
        match: A `Matcher`. With `single_use=True` it leaves out the parameters that are read twice.
        wants_layers: False if the user has asked for generic blocks alone.
    """
    if not wants_layers:
        return match(graph, set(), single_use=True)
    lengths = {eqn.params["length"] for eqn in graph.jaxpr.eqns if _is_map(eqn)}
    if not lengths:
        tagged, locations = match(graph, set(graph.params_vars), single_use=True)
        _warn_of_diagonals(tagged, _hidden_matrices(tagged))
        return tagged, locations
    match_everywhere = functools.partial(match, single_use=False)
    best = _match_opened(trace(_opened(graph, single_samples=False)), match_everywhere)
    # With a step for each sample, a body takes either a chunk of size one or a sample with no batch axis.
    if lengths <= _batch_sizes(graph):
        other = _match_opened(trace(_opened(graph, single_samples=True)), match_everywhere)
        best = min(best, other, key=lambda found: found.generic_size)
    _warn_of_diagonals(best.graph, best.lost | _hidden_matrices(best.graph))
    return best.graph, best.locations


def _run_on_all_steps(eqn: versions.Equation, env: Environment, steps: dict[versions.Atom, int]) -> None:
    """Evaluates one equation. The value of a variable in `steps` has a first axis for the loop's steps."""
    operands = _read(env, eqn.invars)
    axes = [None if isinstance(var, Literal) or var not in steps else 0 for var in eqn.invars]
    if eqn.primitive is _enter_p or (eqn.primitive is _leave_p and axes == [0]):
        results = operands
    elif eqn.primitive is _leave_p:
        results = [jnp.broadcast_to(operands[0], eqn.params["aval"].shape)]
    elif 0 in axes:
        results = jax.vmap(functools.partial(programs.bind_all, eqn), axes)(*operands)
    else:
        results = programs.bind_all(eqn, *operands)
    env.update(zip(eqn.outvars, results))


def _run_joined_tag(layer: _Layer, env: Environment, steps: dict[versions.Atom, int]) -> None:
    """Binds one tag to the rows of all the layer's tags, and hands each of them its part of the result."""
    if layer.samples is None:
        raise errors.UnsupportedError(
            f"The tag {layer.meta.name} at {errors.source_line()} is in a loop, and does not see each sample "
            "of the batch once. Unroll the loop, or use `flaxlap.kfac.scale_by_kfac`."
        )

    def rows_at(position: int) -> jax.Array:
        pieces = []
        for tag in layer.tags:
            (piece,) = _read(env, [tag.invars[position]])
            if tag.outvars[0] in steps:
                shape = tag.invars[position].aval.shape
                piece = jnp.broadcast_to(piece, (steps[tag.outvars[0]], *shape)).reshape(-1, *shape[1:])
            pieces.append(piece)
        return jnp.concatenate(pieces)

    first = layer.tags[0]
    operands = _read(env, first.invars)
    (output_position,) = layer.meta.outputs_index
    output_shape = first.outvars[0].aval.shape
    for position in layer.meta.inputs_index:
        shape = first.invars[position].aval.shape
        if shape[:1] == output_shape[:1]:  # Otherwise it is a constant that all samples share.
            operands[position] = rows_at(position)[: layer.samples]
    operands[output_position], padding = jnp.split(rows_at(output_position), [layer.samples])
    rows = jnp.concatenate([*programs.bind_all(first, *operands), padding])
    for tag in layer.tags:
        (var,) = tag.outvars
        own, rows = jnp.split(rows, [steps.get(var, 1) * var.aval.shape[0]])
        env[var] = own.reshape(steps[var], *var.aval.shape) if var in steps else own


def as_function(graph: Graph) -> Callable[..., list[Any]]:
    """The flat function of a graph from `register_layers`, in which each layer has one tag."""
    steps = _steps_of_variables(graph)
    if not programs.holds(graph.closed_jaxpr, _leave_p.name):
        return versions.as_function(graph.closed_jaxpr)
    layer_of = {id(tag): layer for layer in _layers(graph).values() if layer.in_loop for tag in layer.tags}

    def run(*args: Any) -> list[Any]:
        env = _environment(graph.closed_jaxpr, args)
        # A joined tag waits until the loop and its remainder have both reached the layer.
        pending = graph.jaxpr.eqns
        while pending:
            waiting = []
            for eqn in pending:
                layer = layer_of.get(id(eqn))
                needed = [var for member in (layer.tags if layer else [eqn]) for var in member.invars]
                if any(var not in env for var in programs.variables(needed)):
                    waiting.append(eqn)
                elif layer is None:
                    _run_on_all_steps(eqn, env, steps)
                elif eqn.outvars[0] not in env:
                    _run_joined_tag(layer, env, steps)
            if len(waiting) == len(pending):
                raise errors.UnsupportedError(
                    f"A layer at {errors.source_line()} is applied to its own result, partly in a loop. "
                    "Use `flaxlap.kfac.scale_by_kfac`, which has blocks for shared layers."
                )
            pending = waiting
        return _read(env, graph.jaxpr.outvars)

    return run
