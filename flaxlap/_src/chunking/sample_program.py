"""A function of one sample, traced once and split into what the batch shares and what it does not."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from flaxlap._src import errors, programs, versions
from flaxlap._src.chunking import backward_passes
from flaxlap._src.kernels.runtime.op import kernel_p

# Cheaper to fuse into each use than to store.
_EXPANDING = ("broadcast_in_dim", "iota")


def size_in_bytes(var: Any) -> int:
    aval = var.aval
    return (
        math.prod(aval.shape) * aval.dtype.itemsize
        if hasattr(aval, "shape") and hasattr(aval, "dtype")
        else 0
    )


# An environment is keyed by the ids of variables and literals, since a literal cannot be hashed.
def _read(env: dict[int, jax.Array], atom: Any) -> jax.Array:
    return env.get(id(atom), atom.val) if isinstance(atom, Literal) else env[id(atom)]


def _evaluate(equations: Sequence[versions.Equation], env: dict[int, jax.Array]) -> dict[int, jax.Array]:
    for eqn in equations:
        with programs.equation_context(eqn):
            out = versions.bind(eqn.primitive, [_read(env, atom) for atom in eqn.invars], eqn.params)
        env.update(zip(map(id, eqn.outvars), out if eqn.primitive.multiple_results else [out]))
    return env


def _footprints(equations: Sequence[versions.Equation], outputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """For each equation: the bytes that it makes, and the bytes alive then, if nothing were fused."""
    last_use = {var: i for i, eqn in enumerate(equations) for var in programs.variables(eqn.invars)}
    last_use |= dict.fromkeys(programs.variables(outputs), len(equations))
    alive: dict[Any, int] = {}
    for position, eqn in enumerate(equations):
        inner = [
            pair
            for sub in versions.sub_jaxprs(eqn)
            for pair in _footprints(sub.jaxpr.eqns, sub.jaxpr.outvars)
        ]
        alive |= {var: size_in_bytes(var) for var in eqn.outvars}
        held = sum(alive.values())
        yield from ((made, held + peak) for made, peak in inner)
        yield sum(map(size_in_bytes, eqn.outvars)), held
        alive = {var: size for var, size in alive.items() if last_use.get(var, -1) > position}


class Estimates(NamedTuple):
    """In bytes. All but the first two are for one sample."""

    largest_shared: int
    all_shared: int
    largest_step: int
    peak: int
    total: int


class SampleProgram:
    """It holds no array of the caller's, and no tracer."""

    @staticmethod
    def trace(fn: Callable[..., Any], sample: Sequence[Any]) -> tuple["SampleProgram", list[jax.Array]]:
        """The program, and the arrays that all samples share."""
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*sample)
        jaxpr, shared = versions.hoist_constants(jaxpr)
        jaxpr = programs.prune(jaxpr)
        # As arguments, numbers such as a time can change from one eager call to the next and compile nothing.
        atoms = [atom for eqn in jaxpr.jaxpr.eqns for atom in eqn.invars if versions.is_eager()]
        numbers = [
            x for x in atoms if isinstance(x, Literal) and jnp.issubdtype(jnp.result_type(x.val), jnp.inexact)
        ]
        program = SampleProgram(
            jaxpr, jax.tree.structure(shapes), [*jaxpr.jaxpr.invars[: len(shared)], *numbers], len(sample)
        )
        return program, [*shared, *(x.val for x in numbers)]

    def __init__(self, jaxpr: versions.Jaxpr, results: Any, shared: Sequence[Any], count: int) -> None:
        self.results, self.result_types, self.shared_count = results, jaxpr.out_avals, len(shared)
        self._shared, self._sample, self._outputs = shared, jaxpr.jaxpr.invars[-count:], jaxpr.jaxpr.outvars
        self.has_effects = bool(jaxpr.effects)
        # Whether it can be run again, later: it has no effect but printing, and names no mapped axis.
        self.is_pure = all(type(effect).__name__ == "DebugEffect" for effect in jaxpr.effects) and not any(
            versions.is_mutable(x.aval) for x in shared
        )
        own = set(self._sample)
        self._once, self._each, self._per_sample = [], [], []
        # An effect that depends on no sample happens once under `vmap`. It may move ahead of the loop, but
        # not past another effect.
        effects_may_move = True
        for eqn in jaxpr.jaxpr.eqns:
            has_effects = bool(versions.real_effects(eqn.effects))
            reads_sample = not own.isdisjoint(programs.variables(eqn.invars))
            makes_reference = any(versions.is_mutable(var.aval) for var in eqn.outvars)
            if reads_sample or makes_reference or (has_effects and not effects_may_move):
                own.update(eqn.outvars)
                self._per_sample.append(eqn)
                self._each.append(eqn)
                effects_may_move = effects_may_move and not has_effects
            else:
                self._once.append(eqn)
                if eqn.primitive.name in _EXPANDING:
                    self._each.append(eqn)
        self._jaxpr = jaxpr
        made = {id(var) for eqn in self._each for var in eqn.outvars}
        known = [*shared, *(var for eqn in self._once for var in eqn.outvars if id(var) not in made)]
        read = {id(atom) for eqn in self._each for atom in eqn.invars} | {*map(id, self._outputs)}
        self._prepared = [atom for atom in known if id(atom) in read]

    @functools.cached_property
    def estimates(self) -> Estimates:
        steps = [(1, 1), *_footprints(self._per_sample, self._outputs)]
        shared = [0, *map(size_in_bytes, self._shared)]
        if any(map(jax.export.is_symbolic_dim, [*shared, *(alive for _, alive in steps)])):
            raise errors.UnsupportedError(
                f"One sample has a symbolic size at {errors.source_line()}, so its memory is unknown. Give "
                "`chunk_size`, and no `memory_limit`."
            )
        made, alive = zip(*steps)
        return Estimates(max(shared), sum(shared), max(made), max(alive), sum(made))

    @functools.cached_property
    def bytes_for_gradient(self) -> int:
        """Of one sample: all that its steps make, and what its kernels keep."""
        inner = (
            x for eqn in self._per_sample for sub in versions.sub_jaxprs(eqn) for x in programs.equations(sub)
        )
        sites = [eqn.params["site"] for eqn in [*self._per_sample, *inner] if eqn.primitive is kernel_p]
        return self.estimates.total + sum(site.op.saved_bytes for site in sites)

    @functools.cached_property
    def has_nonlinear_backward_pass(self) -> bool:
        """Whether a step in the loop has a custom backward pass that must get its true cotangent."""
        return backward_passes.any_is_nonlinear(programs.rewired(self._jaxpr, [], self._per_sample, []))

    @property
    def may_repeat_samples(self) -> bool:
        """Whether nothing can tell if a sample runs twice to fill up a chunk."""
        has_effects = any(versions.real_effects(eqn.effects) for eqn in self._per_sample)
        return not has_effects and not self.has_nonlinear_backward_pass

    @property
    def may_scale_gradient(self) -> bool:
        """Whether the gradient for one cotangent, scaled, is the gradient for another."""
        made = [var.aval for eqn in programs.equations(self._jaxpr) for var in eqn.outvars]
        is_narrow = any(map(backward_passes.has_narrow_range, [*made, *self.result_types]))
        return not is_narrow and not self.has_nonlinear_backward_pass

    def needs_whole_batch_for_gradient(self) -> bool:
        """Whether a step in the loop has a nonlinear backward pass for a value that all samples share."""
        if not self.has_nonlinear_backward_pass:
            return False

        def trace_batch(samples: int) -> versions.Jaxpr:
            def run(prepared: Sequence[jax.Array], batch: Sequence[jax.Array]) -> list[jax.Array]:
                return jax.vmap(functools.partial(self.of_sample, prepared))(*batch)

            batch = [versions.repeated_type(var.aval, samples) for var in self._sample]
            return jax.make_jaxpr(run)([atom.aval for atom in self._prepared], batch)

        return backward_passes.any_shared_is_nonlinear(trace_batch)

    def prepare(self, shared: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes what depends on no sample."""
        env = _evaluate(self._once, dict(zip(map(id, self._shared), shared)))
        return [env[id(atom)] for atom in self._prepared]

    def of_sample(self, prepared: Sequence[jax.Array], *sample: jax.Array) -> list[jax.Array]:
        env = _evaluate(
            self._each, dict(zip(map(id, [*self._prepared, *self._sample]), [*prepared, *sample]))
        )
        return [_read(env, atom) for atom in self._outputs]
