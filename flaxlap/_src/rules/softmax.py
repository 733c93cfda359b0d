"""Finds exp(s) / sum(exp(s)) however it is spelled, and gives it a closed form."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.algebra.jet import Derivatives, JetArray, add, is_jet, linear
from flaxlap._src.interpret import interpreter
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules.chain import Chain
from flaxlap._src.rules.linalg import is_library_function


def made_by(x: Any, *names: str) -> Call | None:
    """The call that made the pending jet `x`, if it is of one of JAX's primitives of these names."""
    call = x.call if is_jet(x) else None
    return (
        call if call and call.primitive.name in names and versions.is_jax_primitive(call.primitive) else None
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax:
    scores: JetArray
    axis: int
    probabilities: jax.Array
    context: Context

    @property
    def inputs(self) -> list[JetArray]:
        return [self.scores]

    def derive(self) -> Derivatives:
        """With C = J - sum P J and B = P (L + <C, W C>): J' = P C and L' = B - P sum B."""
        p, (jacobian, laplacian) = self.probabilities, self.scores.derivatives
        others = [axis for axis in range(p.ndim) if axis != self.axis]
        mean = jacobian.scale(-p).sum([self.axis]).place_axes(p.shape, others)
        centred = JetArray(self.scores.value, (jacobian + mean, None))
        moved, bent = Chain(centred, self.context, p, p).derive()
        bent = add(bent, linear(lambda lap: p * lap, laplacian))
        return moved, linear(lambda b: b - p * jnp.sum(b, self.axis, keepdims=True), bent)


def _unbroadcast(x: Any) -> tuple[Any, list[int | None]]:
    """The jet that `x` repeats, and for each of its axes the one of `x`; None where it has size 1."""
    axes: list[Any] = list(range(x.ndim))
    while call := made_by(x, "broadcast_in_dim", "reshape"):
        source = call.args[0]
        if call.primitive.name == "broadcast_in_dim":
            axes = [axes[axis] for axis in call.params["broadcast_dimensions"]]
        elif only_adds_or_drops_ones(call):
            rest = (axis for axis, size in zip(axes, x.shape) if size != 1)
            axes = [None if size == 1 else next(rest) for size in source.shape]
        else:
            break
        x = source
    return x, [None if size == 1 else axis for axis, size in zip(axes, x.shape)]


def only_adds_or_drops_ones(call: Call) -> bool:
    """Whether a reshape, squeeze or broadcast leaves all axes of a size other than 1 as they are."""
    before, after = call.args[0].shape, call.equation.outvars[0].aval.shape
    order = list(call.params.get("broadcast_dimensions", ()))
    in_order = call.params.get("dimensions") is None or call.primitive.name == "squeeze"
    return (
        in_order and order == sorted(order) and [n for n in before if n != 1] == [n for n in after if n != 1]
    )


def _without_shift(scores: JetArray, axis: int) -> JetArray:
    """Subtracting the same from a whole row, usually its maximum, changes nothing."""
    call = made_by(scores, "sub")
    if call and all(map(is_jet, call.args)) and call.args[0].shape == scores.shape:
        return scores if axis in _unbroadcast(call.args[1])[1] else call.args[0]
    return scores


@rule_for("div")
def softmax(call: Call) -> Any:
    weights, total = call.args
    exponential = made_by(weights, "exp")
    if not exponential or not is_jet(total) or not jnp.issubdtype(weights.dtype, jnp.floating):
        return NotImplemented
    total, places = _unbroadcast(total)
    summation = made_by(total, "reduce_sum")
    if not summation or summation.args[0] is not weights or len(summation.params["axes"]) != 1:
        return NotImplemented
    (axis,), value = summation.params["axes"], call.primal()
    expected = [None if size == 1 else a for a, size in enumerate(weights.shape) if a != axis]
    if places != expected or value.shape != weights.shape or not value.size:
        return NotImplemented
    return JetArray(value, Softmax(_without_shift(exponential.args[0], axis), axis, value, call.context))


@rule_for("custom_jvp_call")
def library_softmax(call: Call) -> Any:
    """JAX's own derivative rule for its softmax only saves memory, so the function itself can be read."""
    jaxpr = versions.sub_jaxprs(call.equation)[0]
    if len(call.jets) != 1 or not is_library_function(jaxpr, "_softmax", jax.nn.softmax):
        return NotImplemented
    if versions.holds(jaxpr, "select_n"):  # with `where`, the two differ in the NaNs that they drop
        return NotImplemented
    return interpreter.run(jaxpr, call.args, call.context, call.wanted)
