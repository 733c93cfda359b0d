"""Lets the patched kfac-jax find layers inside a loop over chunks of the batch.

kfac-jax matches layers in a flat program, and wants one tag for each, with the whole batch on the first axis.
`chunked_vmap`, `lax.map` and folx's `batched_vmap` hide the layers in a scan with no carry, and the last two
repeat them after it for the samples that are left over. Three steps undo that:

1. `loop_markers` puts the body of each such scan in its place, once, between two marker primitives.
2. kfac-jax matches its patterns in that flat program, and may tag a parameter in several places.
3. `loop_tags` runs the bodies on all chunks at once, and joins the tags of each layer into one.
"""

import collections
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from flaxlap._src import errors, programs, versions
from flaxlap._src.ir import build
from flaxlap._src.ir.graph import Graph, Node
from flaxlap._src.optimizers.kfac import loop_markers, loop_tags
from flaxlap._src.optimizers.kfac.loop_tags import LossProgram, TaggedGraph, TaggedLayer

TagLocation = Any  # This is kfac-jax's record of a tag, whose equation is `tag_eqn`.
_Params = set[versions.Atom]

_DIAGONAL_VARIANTS = ("generic", "scale_and_shift")
_PRODUCTS = ("dot_general", "conv_general_dilated", "layer_tag")
_CONTROL_FLOW = ("scan", "while", "cond")


class _PatternMatcher(Protocol):
    def __call__(
        self, program: LossProgram, matchable: _Params, /, single_use: bool
    ) -> tuple[LossProgram, Sequence[TagLocation]]:
        """Tags the `matchable` parameters wherever a pattern fits, and makes the others generic.

        With `single_use`, it leaves out the parameters that are read twice.
        """


class _Match(NamedTuple):
    program: LossProgram
    locations: list[TagLocation]  # There is one for each layer.
    lost: _Params  # These belong to products in an opened loop, and had to stay generic.
    generic_size: int


def _unfit_params(layer: TaggedLayer, reads: collections.Counter[versions.Atom]) -> _Params:
    """Returns the parameters for which a layer that kfac-jax has found would give a wrong block."""
    if layer.meta.variant == "generic" or not layer.meta.name.startswith("Auto"):
        return set()
    read_elsewhere = {param for param in layer.params if reads[param] != len(layer.tags)}
    can_join = layer.samples is not None if layer.in_loop else len(layer.tags) == 1
    if read_elsewhere or can_join:
        return read_elsewhere
    return set(layer.params)


def _match_opened(program: LossProgram, match: _PatternMatcher) -> _Match:
    """Matches again and again, each time without the parameters whose tags could not be joined."""
    reads: collections.Counter[versions.Atom] = collections.Counter()
    for eqn in program.jaxpr.eqns:
        if eqn.primitive.name != "layer_tag":
            reads.update(programs.variables(eqn.invars))

    matchable = set(program.params_vars)
    lost: _Params = set()
    while True:
        tagged, locations = match(program, matchable, single_use=False)
        layers = TaggedGraph(tagged).layers
        all_unfit: _Params = set()
        for layer in layers:
            unfit = _unfit_params(layer, reads)
            all_unfit |= unfit
            if layer.in_loop and layer.meta.variant not in _DIAGONAL_VARIANTS:
                lost |= unfit
        if not all_unfit:
            break
        matchable -= all_unfit

    first_locations: dict[tuple[versions.Atom, ...], TagLocation] = {}
    for location in locations:
        first_locations.setdefault(loop_tags.params_of(location.tag_eqn), location)
    generic_size = sum(layer.params[0].aval.size for layer in layers if layer.meta.variant == "generic")
    return _Match(tagged, list(first_locations.values()), lost, generic_size)


def _hides_a_product(eqn: versions.Equation) -> bool:
    if eqn.primitive.name not in _CONTROL_FLOW:
        return False
    return any(programs.holds(body, *_PRODUCTS) for body in versions.sub_jaxprs(eqn))


def _hidden_matrices(program: LossProgram) -> _Params:
    """Returns the matrices that were made generic, and that a loop or a branch with a product in it reads."""
    if not any(_hides_a_product(eqn) for eqn in program.jaxpr.eqns):
        return set()
    hidden: _Params = set()

    # A matrix may be cast or moved before the loop. So each value that is made of such matrices and of
    # constants alone carries the set of those matrices. Any other value carries None.
    def follow(node: Node, operands: list[_Params | None]) -> list[_Params | None]:
        eqn = node.source.equation
        matrices = set().union(*(operand or () for operand in operands))
        made_of = None
        if loop_tags.is_layer_tag(node):
            if node.params["meta"].name.startswith("Auto[generic") and node.operands[0].ndim >= 2:
                made_of = set(loop_tags.params_of(eqn))
        elif _hides_a_product(eqn):
            hidden.update(matrices)
        elif node.name not in _CONTROL_FLOW and None not in operands:
            made_of = matrices
        return [made_of] * len(node.results)

    graph = build.as_written(program.closed_jaxpr)
    graph.evaluate([None] * len(graph.inputs), follow, lambda constant: set())
    return hidden


def _warn_of_diagonals(program: LossProgram, params: _Params) -> None:
    params_tree = jax.tree.unflatten(program.params_tree, program.params_vars)
    names = []
    for path, param in jax.tree.leaves_with_path(params_tree):
        if param in params:
            names.append(f"params{jax.tree_util.keystr(path)}")
    if names:
        warnings.warn(
            f"kfac-jax has only diagonal blocks for {', '.join(names)}, at {errors.source_line()}. It finds "
            "no layer in a branch, nor in a loop other than one over chunks of the batch that uses the layer "
            "once. Unroll the loop, or use `flaxlap.kfac.scale_by_kfac`, which finds those layers.",
            errors.EfficiencyWarning,
            stacklevel=2,
        )


def _opened(graph: Graph, out_tree: jax.tree_util.PyTreeDef, single_samples: bool) -> Callable[..., Any]:
    def opened(*args: Any) -> Any:
        return out_tree.unflatten(loop_markers.trace_opened(graph, jax.tree.leaves(args), single_samples))

    return opened


def register_layers(
    program: LossProgram,
    trace: Callable[[Callable[..., Any]], LossProgram],
    match: _PatternMatcher,
    wants_layers: bool,
) -> tuple[LossProgram, Sequence[TagLocation]]:
    """Returns the program with a tag on every parameter, and one location for each layer.

    Args:
        program: The program of the loss.
        trace: Makes such a program of another function of the same arguments.
        match: kfac-jax's own search for layers.
        wants_layers: False if the user has asked for generic blocks alone.
    """
    if not wants_layers:
        return match(program, set(), single_use=True)
    map_lengths = {eqn.params["length"] for eqn in program.jaxpr.eqns if loop_markers.is_map(eqn)}
    if not map_lengths:
        tagged, locations = match(program, set(program.params_vars), single_use=True)
        _warn_of_diagonals(tagged, _hidden_matrices(tagged))
        return tagged, locations

    graph = build.as_written(program.closed_jaxpr)
    best = _match_opened(trace(_opened(graph, program.out_tree, single_samples=False)), match)
    # With a step for each sample, a body takes either a chunk of size one or a sample with no batch axis.
    if map_lengths <= loop_tags.batch_sizes(program):
        other = _match_opened(trace(_opened(graph, program.out_tree, single_samples=True)), match)
        best = min(best, other, key=lambda found: found.generic_size)
    _warn_of_diagonals(best.program, best.lost | _hidden_matrices(best.program))
    return best.program, best.locations


def as_function(program: LossProgram) -> Callable[..., list[Any]]:
    """Returns the flat function of a program from `register_layers`, in which each layer has one tag."""
    if not programs.holds(program.closed_jaxpr, loop_markers.leave_p.name):
        return versions.as_function(program.closed_jaxpr)
    return TaggedGraph(program).run
