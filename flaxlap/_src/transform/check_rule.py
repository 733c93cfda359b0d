"""Compares a user's rule with nested autodiff."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from flaxlap._src import errors
from flaxlap._src.transform import arguments, laplacian

# The rules are checked along a polynomial of this many parameters.
_PARAMETERS = 3
# A mismatch in each part of a jet points to this part of a rule.
_SUSPECTS = {"value": "value", "jacobian": "first derivative", "laplacian": "second derivative"}


def _nested_autodiff(fn: Callable[[jax.Array], Any], point: jax.Array) -> tuple[Any, Any, Any]:
    """Returns the value, the Jacobian and the Hessian of `fn`, as JAX computes them."""
    with jax.default_matmul_precision("highest"):
        try:
            value = jax.jit(fn)(point)
            jacobian = jax.jit(jax.jacfwd(fn))(point)
            hessian = jax.jit(jax.jacfwd(jax.jacfwd(fn)))(point)
        except (NotImplementedError, TypeError, ValueError) as cause:
            raise errors.UnsupportedError(
                f"JAX cannot differentiate the function given to `check_rule` at {errors.source_line()} "
                f"({str(cause).splitlines()[0]}). Pass a differentiable equivalent as `reference`."
            ) from cause
    return value, jacobian, hessian


def _largest_entry(array: Any) -> float:
    return np.abs(array).max(initial=0)


def _compare(found: laplacian.Jet, expected: laplacian.Jet, rtol: float | None, label: str) -> None:
    """Raises an error if two jets of a list of results differ. `label` names the weights for the message."""
    for part, found_arrays, expected_arrays in zip(expected._fields, found, expected):
        for number, (ours, theirs) in enumerate(zip(found_arrays, expected_arrays, strict=True)):
            allowed = float(jnp.finfo(ours.dtype).eps) ** 0.55 if rtol is None else rtol
            # Both derivatives count towards the scale, since a part may be zero but for rounding.
            scale = max(
                _largest_entry(expected.jacobian[number]),
                _largest_entry(expected.laplacian[number]),
                _largest_entry(theirs),
            )
            error = _largest_entry(np.asarray(ours) - theirs)
            is_close = error <= allowed * scale  # This is false for a NaN.
            if not is_close:
                raise errors.RuleMismatchError(
                    f"The {part} of result {number} is off by {error:.3g}, against a scale of "
                    f"{scale:.3g}, with {label} at {errors.source_line()}. Check the rule's "
                    f"{_SUSPECTS[part]}."
                )


def check_rule(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
) -> None:
    """Raises a `flaxlap.Error` unless the rules that `fn` uses agree with nested autodiff at `args`.

    The inputs are first given a dense Jacobian and a Laplacian of their own, and the check runs with both
    W = I and a full W, so that every term of a rule counts.

    Args:
        fn: A layer, a `custom_laplacian` function, a primitive's `bind`, or any function that uses them.
        args: Small arguments, in float64 for a sharp check.
        argnums: The arguments that vary.
        reference: A function equal to `fn` that JAX can differentiate, if `fn` is not one.
        rtol: The error allowed, relative to the largest entry. By default it suits the dtype.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> g = flaxlap.custom_laplacian(jnp.sin)
        >>> @g.defrule
        ... def _rule(x):
        ...     s, c = jnp.sin(x.value), jnp.cos(x.value)
        ...     return flaxlap.jets.elementwise(x, s, c, -s)
        >>> flaxlap.check_rule(g, jnp.arange(3.0))
    """
    arguments.check_options(fn, argnums, "auto")
    positions = arguments.positions(argnums, args)
    start, unravel = ravel_pytree([args[i] for i in positions])
    rng = np.random.default_rng(0)
    slope = jnp.asarray(rng.normal(size=(start.size, _PARAMETERS)), start.dtype)
    bend = jnp.asarray(rng.normal(size=(start.size, _PARAMETERS)), start.dtype)

    def along_polynomial(function: Callable[..., Any]) -> Callable[[jax.Array], Any]:
        """Feeds `function` a quadratic polynomial that passes through `args` at zero."""

        def of_parameters(z: jax.Array) -> Any:
            point = start + slope @ z + bend @ (z * z)
            moved = dict(zip(positions, unravel(point)))
            moved_args = [moved.get(position, arg) for position, arg in enumerate(args)]
            results = jax.tree.leaves(arguments.call_on_copies(function, moved_args, {}))
            return [y for y in results if jnp.issubdtype(jnp.result_type(y), jnp.inexact)]

        return of_parameters

    zero = jnp.zeros(_PARAMETERS, start.dtype)
    values, jacobians, hessians = _nested_autodiff(along_polynomial(reference or fn), zero)
    full_weights = rng.normal(size=(_PARAMETERS, _PARAMETERS))
    for label, weights in (("W = I", None), ("a full W", full_weights)):
        matrix = np.eye(_PARAMETERS) if weights is None else weights
        laplacians = [np.einsum("...ab,ab", np.asarray(hessian), matrix) for hessian in hessians]
        expected = laplacian.Jet(values, jacobians, laplacians)
        by_rules = laplacian.forward_laplacian(along_polynomial(fn), weights=weights)
        found = jax.jit(by_rules)(zero)
        _compare(found, expected, rtol, label)
