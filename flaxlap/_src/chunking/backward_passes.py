"""Finds the custom backward passes that are not linear in their cotangent, such as gradient clipping.

A linear backward pass may be given a multiple of its cotangent, or the cotangent in parts, and its results be
scaled or summed afterwards. The loops over chunks rely on that. Any other must get the very cotangent that it
would get under `vmap`, once. A pass that cannot be shown to be linear is treated as if it were not.
"""

import enum
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs, versions
from flaxlap._src.chunking.late_derivative import is_inexact, restricted
from flaxlap._src.ir import build, calls
from flaxlap._src.ir.graph import Node, is_differentiable

# The user writes the backward pass of these.
_CUSTOM = ("custom_vjp_call", "custom_transpose_call", "linear_call", "call_hi_primitive")
# These are linear in either operand while the other is fixed.
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
# These are linear in all their inexact operands together. The others are positions or masks.
_SUMS = (
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "fft", "psum", "psum_invariant"),
    *("complex", "conj", "convert_element_type", "imag", "real"),
    *("broadcast_in_dim", "copy", "reshape", "rev", "squeeze", "tile", "transpose"),
    *("concatenate", "pad", "slice", "split", "stack", "unstack"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "scatter-add", "select_n"),
    *("pvary", "reshard", "sharding_constraint"),
)


class _Dependence(enum.Enum):
    """How a value depends on the cotangents."""

    ZERO = enum.auto()  # It is zero, which is both fixed and linear.
    FIXED = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def has_narrow_range(aval: versions.Type) -> bool:
    """Tells a float, such as float16, in which a cotangent underflows unless the user scales it."""
    is_float = hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.floating)
    return is_float and jnp.finfo(aval.dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def _of_sum(node: Node, operands: Sequence[_Dependence]) -> _Dependence:
    """A sum is linear if all its terms are. A fixed term beside a linear one spoils that."""
    terms = {dependence for dependence, x in zip(operands, node.operands) if is_differentiable(x.aval)}
    if not terms:
        terms = set(operands)  # This is a conversion from whole numbers.
    terms.discard(_Dependence.ZERO)
    if len(terms) > 1:
        return _Dependence.OTHER
    return terms.pop() if terms else _Dependence.ZERO


def _of_primitive(node: Node, operands: Sequence[_Dependence]) -> _Dependence:
    if _Dependence.OTHER in operands:
        return _Dependence.OTHER
    if node.name in _SUMS and all(is_differentiable(y.aval) for y in node.results):
        return _of_sum(node, operands)
    if _Dependence.LINEAR not in operands:
        return _Dependence.FIXED
    is_product = node.name in _PRODUCTS and operands.count(_Dependence.LINEAR) == 1
    is_quotient = node.name == "div" and operands[1] != _Dependence.LINEAR
    is_solve = node.name == "triangular_solve" and operands[0] != _Dependence.LINEAR
    return _Dependence.LINEAR if is_product or is_quotient or is_solve else _Dependence.OTHER


def _of_constant(constant: jax.Array) -> _Dependence:
    # An array on a device is costly to read, or is not known yet.
    is_zero = not isinstance(constant, jax.Array) and not np.any(np.asarray(constant))
    return _Dependence.ZERO if is_zero else _Dependence.FIXED


def _follow(jaxpr: versions.Jaxpr, args: Sequence[_Dependence]) -> list[_Dependence]:
    """Returns the dependence of a jaxpr's results, from that of its arguments."""

    def apply(node: Node, operands: list[_Dependence]) -> list[_Dependence]:
        eqn = node.source.equation
        if calls.kind_of(eqn):
            return _follow(calls.body_of(eqn), operands)
        return [_of_primitive(node, operands)] * len(node.results)

    return build.as_written(jaxpr).evaluate(args, apply, _of_constant)


def _is_linear(eqn: versions.Equation) -> bool:
    """Traces the backward pass of one equation, and tells whether that is linear in the cotangents."""
    results = [number for number, var in enumerate(eqn.outvars) if is_differentiable(var.aval)]

    def backward(args: Sequence[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        moving = [position for position, x in enumerate(args) if is_inexact(x)]
        forward = restricted(functools.partial(programs.bind_all, eqn), args, moving, results)
        _, pull_back = jax.vjp(forward, *(args[position] for position in moving))
        return list(pull_back(cotangents))

    argument_types = [atom.aval for atom in eqn.invars]
    cotangent_types = [eqn.outvars[number].aval for number in results]
    try:
        jaxpr = jax.make_jaxpr(backward)(argument_types, cotangent_types)
    except Exception:
        # The user's rule may fail in any way. If a gradient is ever taken, it will say so itself.
        return False
    if versions.real_effects(jaxpr.effects):
        return False  # An effect, such as logging the cotangent, would show one that is not the real one.
    inputs = [_Dependence.FIXED] * len(argument_types) + [_Dependence.LINEAR] * len(cotangent_types)
    return set(_follow(jaxpr, inputs)) <= {_Dependence.ZERO, _Dependence.LINEAR}


def _custom_steps(jaxpr: versions.Jaxpr) -> list[versions.Equation]:
    return [eqn for eqn in programs.equations(jaxpr) if versions.name_of(eqn) in _CUSTOM]


def any_is_nonlinear(jaxpr: versions.Jaxpr) -> bool:
    """Tells whether a step at any depth has a custom backward pass that may not be linear."""
    return not all(_is_linear(eqn) for eqn in _custom_steps(jaxpr))


def any_shared_is_nonlinear(trace_batch: Callable[[int], versions.Jaxpr]) -> bool:
    """Tells whether such a pass belongs to a value that all samples share, and so needs the whole batch.

    `trace_batch` gives the program for a number of samples. A shared value's shape does not depend on that.
    """
    for two, three in zip(_custom_steps(trace_batch(2)), _custom_steps(trace_batch(3))):
        pairs = zip(two.outvars, three.outvars)
        is_shared = any(is_differentiable(a.aval) and a.aval.shape == b.aval.shape for a, b in pairs)
        if is_shared and not _is_linear(two):
            return True
    return False
