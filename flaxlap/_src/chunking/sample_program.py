"""A function of one sample, traced once and split into what the batch shares and what it does not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import programs, versions
from flaxlap._src.chunking import backward_passes, sizes
from flaxlap._src.ir import build
from flaxlap._src.ir.graph import Graph, Node, Value, is_differentiable

# The results of these are cheaper to fuse into each use than to store.
_EXPANDING = ("broadcast_in_dim", "iota")


def _has_real_effects(node: Node) -> bool:
    return node.has_effects and bool(versions.real_effects(node.source.equation.effects))


def _makes_reference(node: Node) -> bool:
    return any(versions.is_mutable(y.aval) for y in node.results)


def _nodes_in_loop(graph: Graph, sample: Sequence[Value]) -> list[Node]:
    """Returns the nodes that must run for each sample. The others can run once, ahead of the loop."""
    in_loop = []
    per_sample = set(sample)
    # An effect that depends on no sample happens once under `vmap`. It may move ahead of the loop, but not
    # past another effect.
    has_effect_in_loop = False
    for node in graph.nodes:
        has_effects = _has_real_effects(node)
        reads_sample = not per_sample.isdisjoint(node.operands)
        if reads_sample or _makes_reference(node) or (has_effects and has_effect_in_loop):
            in_loop.append(node)
            per_sample.update(node.results)
            has_effect_in_loop = has_effect_in_loop or has_effects
    return in_loop


class SampleProgram:
    """Runs as two graphs: `prepare` once, and `of_sample` on its results for each sample.

    It holds no array of the caller's, and no tracer.
    """

    @staticmethod
    def trace(
        fn: Callable[..., Any], sample_types: Sequence[versions.Type]
    ) -> tuple["SampleProgram", list[jax.Array]]:
        """Returns the program of `fn`, and the arrays that all samples share."""
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*sample_types)
        jaxpr, closed_over = versions.hoist_constants(jaxpr)
        jaxpr = programs.prune(jaxpr)
        graph = build.as_written(jaxpr)
        shared = dict(zip(graph.inputs, closed_over))
        if versions.is_eager():
            # As arguments, numbers such as a time can change from one call to the next and compile nothing.
            for literal, number in graph.constants.items():
                if is_differentiable(literal.aval):
                    shared[literal] = number
        sample = graph.inputs[len(closed_over) :]
        program = SampleProgram(jaxpr, graph, tuple(shared), sample, jax.tree.structure(shapes))
        return program, list(shared.values())

    def __init__(
        self,
        jaxpr: versions.Jaxpr,
        graph: Graph,
        shared: tuple[Value, ...],
        sample: tuple[Value, ...],
        result_tree: jax.tree_util.PyTreeDef,
    ) -> None:
        self.result_tree = result_tree
        self.result_types = jaxpr.out_avals
        self.shared_count = len(shared)
        self.has_effects = bool(jaxpr.effects)
        # A pure program can be run again later. It has no effect but printing, and names no mapped axis.
        only_prints = all(type(effect).__name__ == "DebugEffect" for effect in jaxpr.effects)
        self.is_pure = only_prints and not any(versions.is_mutable(x.aval) for x in shared)

        self._jaxpr = jaxpr
        self._sample = sample
        self._in_loop = _nodes_in_loop(graph, sample)
        in_loop = set(self._in_loop)
        once = tuple(node for node in graph.nodes if node not in in_loop)
        each = tuple(node for node in graph.nodes if node in in_loop or node.op.name in _EXPANDING)

        read_in_loop = set(graph.outputs)
        for node in each:
            read_in_loop.update(node.operands)
        available = list(shared)
        for node in once:
            if node.op.name not in _EXPANDING:
                available += node.results
        prepared = tuple(x for x in available if x in read_in_loop)
        self._once = Graph(shared, graph.constants, once, prepared, ())
        self._each = Graph(prepared + sample, graph.constants, each, graph.outputs, ())

    def prepare(self, shared: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes what depends on no sample."""
        return self._once.replay(*shared)

    def of_sample(self, prepared: Sequence[jax.Array], *sample: jax.Array) -> list[jax.Array]:
        """Computes the results of one sample."""
        return self._each.replay(*prepared, *sample)

    @property
    def _equations_in_loop(self) -> list[versions.Equation]:
        return [node.source.equation for node in self._in_loop]

    @functools.cached_property
    def estimates(self) -> sizes.Estimates:
        shared_types = [x.aval for x in self._once.inputs]
        return sizes.estimate(shared_types, self._equations_in_loop, self._jaxpr.jaxpr.outvars)

    @functools.cached_property
    def has_nonlinear_backward_pass(self) -> bool:
        """Whether a step in the loop has a custom backward pass that must get its true cotangent."""
        return backward_passes.any_is_nonlinear(
            programs.rewired(self._jaxpr, [], self._equations_in_loop, [])
        )

    @property
    def may_repeat_samples(self) -> bool:
        """Whether nothing can tell if a sample runs twice to fill up a chunk."""
        has_effects = any(_has_real_effects(node) for node in self._in_loop)
        return not has_effects and not self.has_nonlinear_backward_pass

    @property
    def may_scale_gradient(self) -> bool:
        """Whether the gradient for one cotangent, scaled, is the gradient for another."""
        types = list(self.result_types)
        for eqn in programs.equations(self._jaxpr):
            types += [var.aval for var in eqn.outvars]
        may_underflow = any(backward_passes.has_narrow_range(aval) for aval in types)
        return not may_underflow and not self.has_nonlinear_backward_pass

    def needs_whole_batch_for_gradient(self) -> bool:
        """Tells whether a step in the loop has a nonlinear backward pass for a value that samples share."""
        if not self.has_nonlinear_backward_pass:
            return False

        def run(prepared: Sequence[jax.Array], batch: Sequence[jax.Array]) -> list[jax.Array]:
            return jax.vmap(functools.partial(self.of_sample, prepared))(*batch)

        def trace_batch(samples: int) -> versions.Jaxpr:
            prepared_types = [x.aval for x in self._once.outputs]
            batch_types = [versions.repeated_type(x.aval, samples) for x in self._sample]
            return jax.make_jaxpr(run)(prepared_types, batch_types)

        return backward_passes.any_shared_is_nonlinear(trace_batch)
