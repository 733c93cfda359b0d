"""The rules for all that JAX can differentiate and that has no closed form here."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import trees
from flaxlap._src.algebra.jet import JetArray, derivatives_of, is_jet
from flaxlap._src.interpret.context import Call, Result, Rules, rule_for
from flaxlap._src.interpret.failures import explaining_failures
from flaxlap._src.interpret.push_forward import (
    Arrays,
    Linearised,
    Mode,
    TangentMap,
    by_forward_mode,
    tangent_map,
)
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.passes import axes
from flaxlap._src.passes.axes import Tie

# A Jacobian that stays narrower than this, or grows by a smaller factor, costs too little to warn of.
_WARN_WIDTH = 24
_WARN_GROWTH = 4


def _widest(jets: Sequence[JetArray]) -> int:
    return max((x.jacobian.width for x in jets), default=0)


def _warn_if_widened(call: Call, results: Sequence[JetArray]) -> None:
    """Warns of a loss of sparsity, if the user can avoid it."""
    before = _widest(call.jets)
    after = _widest(results)
    if after < max(_WARN_WIDTH, _WARN_GROWTH * before):
        return
    name = call.node.plain_name
    is_users_primitive = name != call.node.name
    if name in ("gather", *families.SCATTERS):
        remedy = "Its positions are traced. If they are fixed, close over them as a NumPy array."
    elif name in ("custom_vjp_call", "pallas_call") or is_users_primitive:
        remedy = "If it treats rows separately, a `flaxlap.custom_laplacian` rule keeps the sparsity."
    else:
        return
    message = f"`{name}` {call.node.source.where} widens the Jacobian from {before} to {after}. {remedy}"
    call.context.session.warn_once(message)


class Differentiable:
    """A call, seen as a function from its jets to the results whose derivatives are wanted."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.results = call.primals()
        self.varying = [i for i, y in enumerate(self.results) if call.wanted[i] and is_differentiable(y)]

    def __call__(self, *values: jax.Array) -> Arrays:
        results = self.call.node.apply(*self.call.with_jets_at(values))
        return [results[i] for i in self.varying]

    def ties(self) -> list[Tie]:
        """Returns the ties of the node, with the axes of only the jets and the wanted results."""
        args = self.call.args
        places = [i for i, arg in enumerate(args) if is_jet(arg)]
        places += [len(args) + i for i in self.varying]
        ties = []
        for tie in axes.ties_of(self.call.node.source.equation):
            ties.append(tuple(tie[i] for i in places))
        return ties

    def _with_narrowest_jets(self, function: Linearised) -> Linearised:
        """Resolves the aliases of a jet if the elements that the function mixes would have too many."""
        aliases = self.call.context.aliases
        if not aliases:
            return function
        jets = []
        for position, x in enumerate(function.jets):
            jacobian = aliases.narrowest(x.jacobian, function.mixed_axes(position))
            jets.append(JetArray(x.value, jacobian, x.laplacian))
        return dataclasses.replace(function, jets=jets)

    def push_forward(self, tangents_of: TangentMap, ties: Sequence[Tie], further: Mode | None) -> Result:
        """Returns the results of the call.

        `further` differentiates the tangent map, or is None if that is zero.
        """
        varying = [jnp.asarray(self.results[i]) for i in self.varying]
        function = Linearised(self.call.jets, varying, tangents_of, ties, further or by_forward_mode)
        function = self._with_narrowest_jets(function)
        jets = self.call.context.algebra.push_forward(function) if further else function.push()
        _warn_if_widened(self.call, jets)
        return trees.replaced(self.results, self.varying, jets)


@rule_for(*families.GENERIC, *(families.FLAT - {"sign"}))
def nested_jvp(call: Call, curved: bool = True) -> Result:
    fn = Differentiable(call)
    with explaining_failures(call):
        return fn.push_forward(tangent_map(fn), fn.ties(), by_forward_mode if curved else None)


@rule_for(*families.PIECEWISE_LINEAR)
def linear_map(call: Call) -> Result:
    return nested_jvp(call, curved=False)


@rule_for(*families.BILINEAR)
def bilinear_map(call: Call) -> Result:
    return nested_jvp(call, curved=len(call.jets) > 1)


@rule_for("triangular_solve")
def linear_in_right_side(call: Call) -> Result:
    return nested_jvp(call, curved=is_jet(call.args[0]))


@rule_for(Rules.FALLBACK)
def unknown(call: Call) -> Result:
    """Takes nested `jvp`. But a tag of kfac-jax, from whichever copy of it, returns some of its operands."""
    name = call.node.plain_name
    if name not in ("layer_tag", "loss_tag") or "kfac_jax" not in type(call.node.op).__module__:
        return nested_jvp(call)
    meta = call.params["meta"]
    if name == "layer_tag":
        places = meta.outputs_index
    else:
        places = [meta.argument_names.index(dependant) for dependant in meta.parameter_dependants]
    results = zip(call.primals(), places, strict=True)
    return [JetArray.of(y, *derivatives_of(call.args[place])) for y, place in results]
