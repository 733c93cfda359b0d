"""The transform that runs a residual's nested derivatives as one forward pass over each field."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.experimental import jet

from flaxlap._src import errors, programs, trees, versions
from flaxlap._src.custom import copies
from flaxlap._src.interpret.context import Step
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.residuals import fields, reading, work
from flaxlap._src.residuals.rewriting import Choice, Rewriter
from flaxlap._src.residuals.tensors import CallSite, LeftToAutodiff, plain_sites
from flaxlap._src.transform import arguments

_F = TypeVar("_F", bound=Callable[..., Any])


class _CannotTrace(Exception):
    """The residual fails when it is traced as a whole. It may still run as it stands."""


def _uses_jet(jaxpr: versions.Jaxpr) -> bool:
    frames = (frame for eqn in programs.equations(jaxpr) for frame in versions.frames_within_trace(eqn))
    return any(file == jet.__file__ for file, _ in frames)


@dataclasses.dataclass
class ResidualCall:
    """One call of a residual. After `run`, it tells which passes ran, and what was left to autodiff."""

    residual: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kernels: str
    journal: list[Step] | None = None
    choices: Sequence[Choice] = ()
    left: dict[CallSite, str] = dataclasses.field(default_factory=dict)  # This gives the reason for each.
    complaint: str = ""  # This says why the whole residual runs as plain autodiff, if it does.

    @functools.cached_property
    def _concrete(self) -> list[jax.Array]:
        """The arguments that become the trace's inputs, so that `jit` makes no difference to the plan."""
        found = []
        for leaf in copies.leaves((self.args, self.kwargs)):
            is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
            if is_concrete and is_differentiable(leaf):
                found.append(leaf)
        return found

    def _trace(self, plain: frozenset[CallSite]) -> tuple[versions.Jaxpr, Callable[..., Any]]:
        """Returns the jaxpr of the result's arrays, and a function that makes the result from them."""
        rebuilders = []

        # The trace closes over all other arguments, so that numbers, strings and options stay what they are.
        def arrays(*tracers: jax.Array) -> list[jax.Array]:
            given = (self.args, self.kwargs)
            if tracers:
                tracer_of = dict(zip(map(id, self._concrete), tracers))
                given = copies.Copy(given, lambda x: tracer_of.get(id(x), x), plain=False).tree
            result = fields.call_with_modules_as_fields(self.residual, *given)
            traced, rebuild = trees.split_arrays(result)
            rebuilders.append(rebuild)
            return traced

        try:
            with plain_sites(plain):
                return jax.make_jaxpr(arrays)(*self._concrete), rebuilders[0]
        except LeftToAutodiff:
            raise
        except Exception as error:
            raise _CannotTrace(str(error).partition("\n")[0]) from error

    def _attempt(self) -> Any:
        jaxpr, rebuild = self._trace(frozenset(self.left))
        tensors = fields.tensors_in(jaxpr)
        holds_field = self.left or tensors
        if not holds_field and (fields.differentiates(jaxpr) or _uses_jet(jaxpr)):
            self.complaint = (
                "it calls no field. Mark the network that it differentiates, as in `u = flaxlap.field(u)`, "
                "or pass an NNX module as an argument"
            )

        rewriter = Rewriter(self.kernels, self.journal)
        graph = rewriter.rewritten(reading.read(jaxpr))
        every_site = frozenset([*self.left, *(tensor.site for tensor in tensors)])
        losers = work.losing_sites(rewriter.choices, lambda: self._trace(every_site)[0])
        if losers:
            reason = next(iter(losers.values()))
            raise LeftToAutodiff([site for site in losers if losers[site] == reason], reason)
        self.choices = rewriter.choices
        evaluate: Callable[[], list[jax.Array]] = functools.partial(graph.replay, *self._concrete)
        if jaxpr.effects:
            # A pass may yet be refused, and no effect must have happened by then.
            evaluate = versions.as_function(jax.make_jaxpr(evaluate)())
        return rebuild(evaluate())

    def _result(self) -> Any:
        while True:
            try:
                return self._attempt()
            except LeftToAutodiff as refusal:
                if set(refusal.sites) <= set(self.left):
                    raise _CannotTrace(refusal.reason) from refusal
                self.left = dict.fromkeys(refusal.sites, refusal.reason) | self.left
                if self.journal:
                    self.journal.clear()

    def run(self) -> Any:
        # Inside another residual, that one's marks must not apply to the passes that are made here.
        with plain_sites(None):
            try:
                return self._result()
            except _CannotTrace as failure:
                self.choices = ()
                self.complaint = f"it cannot be traced as a whole ({failure})"
            # If the residual itself is at fault, this raises its own error at its own line.
            return self.residual(*self.args, **self.kwargs)


# For each function that `one_pass` has made, this has its residual and its choice of kernels.
transformed: weakref.WeakKeyDictionary[Callable[..., Any], tuple[Callable[..., Any], str]]
transformed = weakref.WeakKeyDictionary()


def one_pass(residual: _F, kernels: str = "auto") -> _F:
    """Makes a residual that is written with nested autodiff take its derivatives in one forward pass.

    It finds the differential operators that the residual applies to each `field`, and carries only the
    derivatives that those need. A call for which that would be more work is left to autodiff. `explain` says
    which. It serves as a decorator, also on a method.

    Args:
        residual: Any JAX function that differentiates fields, with `grad`, `jacfwd`, `jacrev`, `hessian`,
            `jvp`, `vjp`, `linearize` or `jet`. An NNX module among its arguments is a field without marking.
        kernels: As for `forward_laplacian`.

    Returns:
        A function with the arguments, the result and the gradients of `residual`.

    Example:
        >>> import flaxlap, jax, jax.numpy as jnp
        >>> u = flaxlap.field(lambda z: jnp.sum(z**3))
        >>> poisson = flaxlap.one_pass(lambda z: jnp.trace(jax.hessian(u)(z)) - 1)
        >>> print(poisson(jnp.array([1.0, 2.0])))
        17.0
    """
    arguments.check_options(residual, 0, kernels)

    def in_one_pass(*args: Any, **kwargs: Any) -> Any:
        call = ResidualCall(residual, args, kwargs, kernels)
        result = call.run()
        if call.complaint:
            message = (
                f"`one_pass` gains nothing for the residual at {errors.source_line()}: {call.complaint}."
            )
            warnings.warn(message, errors.EfficiencyWarning, stacklevel=2)
        return result

    # A module's attributes must not be copied onto the function.
    functools.update_wrapper(in_one_pass, residual, updated=())
    transformed[in_one_pass] = residual, kernels
    return cast(_F, in_one_pass)
