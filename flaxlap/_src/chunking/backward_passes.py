"""Finds the custom backward passes that are not linear in their cotangent, such as gradient clipping.

A linear backward pass may be given a multiple of its cotangent, or the cotangent in parts, and its results be
scaled or summed afterwards. The loops over chunks rely on that. Any other must get the very cotangent that it
would get under `vmap`, once. A pass that cannot be shown to be linear is treated as if it were not.
"""

import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from flaxlap._src import programs, versions
from flaxlap._src.chunking.late_derivative import is_inexact, restricted
from flaxlap._src.ir import calls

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


class _Kind(enum.Enum):
    """How a value depends on the cotangents."""

    ZERO = enum.auto()
    FIXED = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def has_narrow_range(aval: versions.Type) -> bool:
    """Whether this is a float, such as float16, in which a cotangent underflows unless the user scales it."""
    is_float = hasattr(aval, "dtype") and jax.dtypes.issubdtype(aval.dtype, jnp.floating)
    return is_float and jnp.finfo(aval.dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def _holds_inexact(atom: versions.Atom) -> bool:
    return hasattr(atom.aval, "dtype") and jax.dtypes.issubdtype(atom.aval.dtype, jnp.inexact)


def _kind_of_results(eqn: versions.Equation, operands: Sequence[_Kind]) -> _Kind:
    name = eqn.primitive.name
    if _Kind.OTHER in operands:
        return _Kind.OTHER
    if name in _SUMS and all(map(_holds_inexact, eqn.outvars)):
        # A conversion from whole numbers has no inexact operand.
        terms = {kind for kind, atom in zip(operands, eqn.invars) if _holds_inexact(atom)} or {*operands}
        terms.discard(_Kind.ZERO)
        if len(terms) > 1:
            return _Kind.OTHER
        return terms.pop() if terms else _Kind.ZERO
    if _Kind.LINEAR not in operands:
        return _Kind.FIXED
    is_product = name in _PRODUCTS and operands.count(_Kind.LINEAR) == 1
    is_quotient = name == "div" and operands[1] != _Kind.LINEAR
    is_solve = name == "triangular_solve" and operands[0] != _Kind.LINEAR
    return _Kind.LINEAR if is_product or is_quotient or is_solve else _Kind.OTHER


def _follow(jaxpr: versions.Jaxpr, operands: Sequence[_Kind]) -> list[_Kind]:
    """The kinds of a jaxpr's results, from those of its operands."""
    kinds = dict(zip(jaxpr.jaxpr.invars, operands))

    def kind_of(atom: versions.Atom) -> _Kind:
        if isinstance(atom, Literal):
            return _Kind.FIXED if np.any(np.asarray(atom.val)) else _Kind.ZERO
        return kinds.get(atom, _Kind.FIXED)

    for eqn in jaxpr.jaxpr.eqns:
        inputs = [kind_of(atom) for atom in eqn.invars]
        if calls.kind_of(eqn):
            kinds.update(zip(eqn.outvars, _follow(calls.body_of(eqn), inputs)))
        else:
            kinds.update(dict.fromkeys(eqn.outvars, _kind_of_results(eqn, inputs)))
    return [kind_of(atom) for atom in jaxpr.jaxpr.outvars]


def _is_linear(eqn: versions.Equation) -> bool:
    count = len(eqn.invars)

    def backward(*xs: jax.Array) -> Sequence[jax.Array]:
        args, cotangents = xs[:count], xs[count:]
        moving = [i for i, x in enumerate(args) if is_inexact(x)]
        forward = restricted(lambda *own: programs.bind_all(eqn, *own), args, moving, results)
        _, pull = jax.vjp(forward, *(args[i] for i in moving))
        return list(pull(list(cotangents)))

    results = [i for i, var in enumerate(eqn.outvars) if _holds_inexact(var)]
    avals = [atom.aval for atom in [*eqn.invars, *(eqn.outvars[i] for i in results)]]
    try:
        jaxpr = jax.make_jaxpr(backward)(*avals)
    except Exception:
        # The user's rule may fail in any way. If a gradient is ever taken, it will say so itself.
        return False
    kinds = _follow(jaxpr, [_Kind.FIXED] * count + [_Kind.LINEAR] * len(results))
    # An effect, such as logging the cotangent, would show a cotangent that is not the real one.
    return not versions.real_effects(jaxpr.effects) and {*kinds} <= {_Kind.ZERO, _Kind.LINEAR}


def _custom_steps(jaxpr: versions.Jaxpr) -> list[versions.Equation]:
    return [eqn for eqn in programs.equations(jaxpr) if versions.name_of(eqn) in _CUSTOM]


def any_is_nonlinear(jaxpr: versions.Jaxpr) -> bool:
    return not all(map(_is_linear, _custom_steps(jaxpr)))


def any_shared_is_nonlinear(trace_batch: Callable[[int], versions.Jaxpr]) -> bool:
    """Whether such a pass belongs to a value that all samples share, and so needs the whole batch.

    `trace_batch` gives the program for a number of samples. A shared value's shape does not depend on that.
    """
    for two, three in zip(_custom_steps(trace_batch(2)), _custom_steps(trace_batch(3))):
        pairs = zip(two.outvars, three.outvars)
        is_shared = any(_holds_inexact(a) and a.aval.shape == b.aval.shape for a, b in pairs)
        if is_shared and not _is_linear(two):
            return True
    return False
