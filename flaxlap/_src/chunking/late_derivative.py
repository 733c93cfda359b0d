"""A derivative whose method is chosen late: once it is known which mode wants it, and of which results.

A `custom_jvp` or `custom_vjp` alone must choose as the function runs. Here the tangents are one linear
primitive. Evaluating it is forward mode. Transposing it scales a gradient that was computed along with the
value, or else is reverse mode. What the chosen method does not read is dead code.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from flaxlap._src import eager, trees, versions
from flaxlap._src.eager import Flat
from flaxlap._src.kernels.runtime.op import jvp_through

Arrays = Sequence[jax.Array]
# This gives the gradient of some scalar results by each moving argument. The key is the result's number.
Gradients = dict[int, list[jax.Array]]
# This takes the arguments and the positions of those that move. It returns the results and some gradients.
WithGradients = Callable[[Arrays, Sequence[int]], tuple[list[jax.Array], Gradients]]


def is_inexact(x: jax.Array) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def restricted(fn: Flat, args: Arrays, moving: Sequence[int], results: Sequence[int] | None = None) -> Flat:
    """Returns `fn` as a function of only the arguments at `moving`, and with only these `results`."""

    def of_moving(*xs: jax.Array) -> list[jax.Array]:
        ys = fn(*trees.replaced(args, moving, xs))
        return ys if results is None else [ys[number] for number in results]

    return of_moving


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _TangentMap:
    """The linear map from the tangents of a function's arguments to those of its results.

    Its operands are the arguments of `fn`, then each stored gradient, and then the tangents.
    """

    fn: Flat
    argument_count: int
    moving: Sequence[int]  # These arguments have tangents.
    stored: Sequence[int]  # These results have their gradients among the operands.
    types: dict[int, jax.core.AbstractValue]  # This gives the type of each result's tangent, if it has one.

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """Runs forward mode. As this object is callable, the caches of JAX hold it only weakly."""
        args = operands[: self.argument_count]
        tangents = list(operands[-len(self.moving) :])
        fn = restricted(self.fn, args, self.moving, list(self.types))
        _, result_tangents = jax.jvp(fn, [args[position] for position in self.moving], tangents)
        return result_tangents

    def pull_back(self, results: Sequence[int], *args_and_cotangents: jax.Array) -> list[jax.Array]:
        """Runs reverse mode, from the cotangents of these results."""
        args = args_and_cotangents[: self.argument_count]
        cotangents = list(args_and_cotangents[self.argument_count :])
        fn = restricted(self.fn, args, self.moving, results)
        _, pull_back = jax.vjp(fn, *(args[position] for position in self.moving))
        return list(pull_back(cotangents))

    def stored_gradient(self, result: int, operands: Arrays) -> Arrays:
        start = self.argument_count + self.stored.index(result) * len(self.moving)
        return operands[start : start + len(self.moving)]


def _evaluate(*operands: jax.Array, of: _TangentMap) -> list[jax.Array]:
    return eager.call(of, *operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, of: _TangentMap) -> list[jax.Array | None]:
    nonzero = {}
    for result, cotangent in zip(of.types, cotangents):
        if type(cotangent) is not ad.Zero:
            nonzero[result] = cotangent
    transposed: list[jax.Array | None] = [None] * len(operands)
    if not nonzero:
        return transposed

    results = list(nonzero)
    # Each stored gradient that is read costs a backward pass, so for two it is cheaper to run `fn` again.
    if len(results) == 1 and results[0] in of.stored:
        scale = nonzero[results[0]].reshape(())
        pulled = [x * scale.astype(x.dtype) for x in of.stored_gradient(results[0], operands)]
    else:
        args = operands[: of.argument_count]
        pulled = eager.call(functools.partial(of.pull_back, results), *args, *nonzero.values())
    first_tangent = len(operands) - len(of.moving)
    for position, cotangent in enumerate(pulled, first_tangent):
        if ad.is_undefined_primal(operands[position]):
            transposed[position] = cotangent
    return transposed


def _batch(
    axis: versions.BatchAxis, operands: Arrays, dims: Sequence[int | None], *, of: _TangentMap
) -> tuple[list[jax.Array], Sequence[int | None]]:
    if all(dim is None for dim in dims):
        return tangents_p.bind(*operands, of=of), [None] * len(of.types)
    return jax.vmap(of, tuple(dims))(*operands), [0] * len(of.types)


tangents_p = Primitive("flaxlap_tangents")
tangents_p.multiple_results = True
tangents_p.def_impl(_evaluate)
tangents_p.def_abstract_eval(lambda *_, of: list(of.types.values()))
mlir.register_lowering(tangents_p, mlir.lower_fun(lambda *xs, of: of(*xs), multiple_results=True))
versions.register_batching(tangents_p, _batch)
ad.primitive_jvps[tangents_p] = lambda xs, ts, *, of: jvp_through(of, xs, ts)
ad.primitive_transposes[tangents_p] = _transpose


def with_late_derivative(fn: Flat, with_gradients: WithGradients | None = None) -> Flat:
    """Returns `fn` with such a derivative. Eager calls of it compile once.

    `fn` must close over no tracer, and name no mapped axis.
    """

    @jax.custom_jvp
    def call(*args: jax.Array) -> list[jax.Array]:
        return eager.call(fn, *args)

    def derivative(args: Arrays, tangents: Arrays) -> tuple[list[jax.Array], list[Any]]:
        moving = []
        for position, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero) and is_inexact(tangent):
                moving.append(position)
        if with_gradients and moving:
            results, gradients = with_gradients(args, moving)
        else:
            results = call(*args)
            gradients = {}

        all_types = [jax.typeof(y).to_tangent_aval() for y in results]
        zeros = [SymbolicZero(aval) for aval in all_types]
        if not moving:
            return results, zeros
        types = {number: all_types[number] for number, y in enumerate(results) if is_inexact(y)}
        tangent_map = _TangentMap(fn, len(args), moving, list(gradients), types)
        stored = jax.tree.leaves(list(gradients.values()))
        moving_tangents = [tangents[position] for position in moving]
        result_tangents = tangents_p.bind(*args, *stored, *moving_tangents, of=tangent_map)
        return results, trees.replaced(zeros, types, result_tangents)

    call.defjvp(derivative, symbolic_zeros=True)
    return call
