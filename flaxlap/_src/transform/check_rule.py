"""Compares a user's rule with nested autodiff."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from flaxlap._src import errors
from flaxlap._src.transform import arguments, laplacian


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
    rng, directions = np.random.default_rng(0), 3
    slope, bend = (jnp.asarray(rng.normal(size=(start.size, directions)), start.dtype) for _ in range(2))

    def along_curve(function: Callable[..., Any]) -> Callable[[jax.Array], Any]:
        def of_parameter(z: jax.Array) -> Any:
            moved = dict(zip(positions, unravel(start + slope @ z + bend @ (z * z))))
            out = arguments.call_on_copies(function, [moved.get(i, arg) for i, arg in enumerate(args)], {})
            return [y for y in jax.tree.leaves(out) if jnp.issubdtype(jnp.result_type(y), jnp.inexact)]

        return of_parameter

    plain, zero = along_curve(reference or fn), jnp.zeros(directions, start.dtype)
    with jax.default_matmul_precision("highest"):
        try:
            value, jacobian, hessian = (
                jax.jit(f)(zero) for f in (plain, jax.jacfwd(plain), jax.jacfwd(jax.jacfwd(plain)))
            )
        except (NotImplementedError, TypeError, ValueError) as cause:
            raise errors.UnsupportedError(
                f"JAX cannot differentiate the function given to `check_rule` at {errors.source_line()} "
                f"({str(cause).splitlines()[0]}). Pass a differentiable equivalent as `reference`."
            ) from cause
    for label, weights in (("W = I", None), ("a full W", rng.normal(size=(directions, directions)))):
        matrix = np.eye(directions) if weights is None else weights
        expected = laplacian.Jet(
            value, jacobian, [np.einsum("...ab,ab", np.asarray(h), matrix) for h in hessian]
        )
        found = jax.jit(laplacian.forward_laplacian(along_curve(fn), weights=weights))(zero)
        for part, ours, theirs in zip(expected._fields, found, expected):
            for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
                allowed = float(jnp.finfo(a.dtype).eps) ** 0.55 if rtol is None else rtol
                scale = max(np.abs(side[number]).max(initial=0) for side in expected[1:] + (theirs,))
                error = np.abs(np.asarray(a) - b).max(initial=0)
                if not error <= allowed * scale:
                    raise errors.RuleMismatchError(
                        f"The {part} of result {number} is off by {error:.3g}, against a scale of "
                        f"{scale:.3g}, with {label} at {errors.source_line()}. Check the rule's "
                        + {"value": "value.", "jacobian": "first derivative."}.get(part, "second derivative.")
                    )
