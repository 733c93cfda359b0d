"""The generator of a diffusion."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.operators import inputs
from flaxlap._src.transform.laplacian import forward_laplacian
from flaxlap._src.transform.weights import LowRank


def _at(name: str, coefficient: Any, x: Any) -> list[jax.Array]:
    """Returns the coefficient at the state `x`, as an array for each leaf of `x`."""
    if callable(coefficient):
        coefficient = coefficient(x)
    parts = inputs.for_each_leaf(name, coefficient, x)
    return [jnp.asarray(part, leaf.dtype) for part, leaf in zip(parts, jax.tree.leaves(x))]


def _are_elementwise(parts: list[jax.Array], x: Any) -> bool:
    return all(part.shape in ((), leaf.shape) for part, leaf in zip(parts, jax.tree.leaves(x)))


def _refuse(name: str, parts: list[jax.Array], x: Any, remedy: str) -> errors.ArgumentValueError:
    found = jax.tree.structure(x).unflatten([part.shape for part in parts])
    return errors.ArgumentValueError(
        f"`{name}` has shape {found} at {errors.source_line()}, and the state x has shape "
        f"{jax.tree.map(jnp.shape, x)}. {remedy}"
    )


def _covariance(sigma: list[jax.Array], x: Any) -> Any:
    """Returns sigma sigma^T, in the cheapest form of `weights`."""
    leaves, structure = jax.tree.flatten(x)
    if _are_elementwise(sigma, x):
        return structure.unflatten([part**2 for part in sigma])
    noises = sigma[0].shape[-1:]
    if any(part.shape != leaf.shape + noises for part, leaf in zip(sigma, leaves)):
        remedy = "Give a scalar, a diagonal of x's shape, or a matrix of shape (*x.shape, noises)."
        raise _refuse("diffusion", sigma, x, remedy)
    blocks = [part.reshape(leaf.size, *noises) for part, leaf in zip(sigma, leaves)]
    return LowRank(jnp.concatenate(blocks))


def diffusion_generator(
    fn: Callable[..., Any],
    argnums: int = 0,
    *,
    drift: Any = 0.0,
    diffusion: Any,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Callable[..., Any]:
    """Makes a function that returns b . grad f + tr(sigma sigma^T H_f) / 2.

    That is the generator of the Ito process dX = b(X) dt + sigma(X) dB, applied to f.

    Args:
        fn: An `nnx.Module` or any JAX function. It may return any pytree of real or complex arrays.
        argnums: The position of the argument that holds the state x, an array or a pytree.
        drift: b, or a function of x that returns it: a scalar, or of x's shape.
        diffusion: sigma, or a function of x that returns it: a scalar, a diagonal of x's shape, or a
            matrix of shape `(*x.shape, r)` for r sources of noise.
        has_aux: Whether `fn` returns `(value, aux)`. The result is then `(generated, aux)`.
        kernels: As for `flaxlap.forward_laplacian`.

    Returns:
        A function with the arguments of `fn`, whose result has the structure and shapes of `fn`'s.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> rate = flaxlap.operators.diffusion_generator(lambda x: x @ x, drift=lambda x: -x, diffusion=2.0)
        >>> print(rate(jnp.ones(3)))
        6.0
    """
    inputs.check_options(fn, argnums, kernels)

    def generated(*args: Any, **kwargs: Any) -> Any:
        x = inputs.coordinates(argnums, args)
        velocity = _at("drift", drift, x)
        weights = _covariance(_at("diffusion", diffusion, x), x)
        if not _are_elementwise(velocity, x):
            raise _refuse("drift", velocity, x, "Give a scalar, or a drift of x's shape.")

        def combine(laplacian: jax.Array, jacobian: Any) -> jax.Array:
            if laplacian.dtype == jax.dtypes.float0:
                raise errors.ArgumentTypeError(
                    f"The function returned integers or booleans at {errors.source_line()}, which have no "
                    "derivative. Return them as auxiliary data, with `has_aux=True`."
                )
            blocks = zip(velocity, jax.tree.leaves(jacobian))
            return laplacian / 2 + sum(jnp.sum(b * j, range(laplacian.ndim, j.ndim)) for b, j in blocks)

        transform = forward_laplacian(fn, argnums, weights=weights, has_aux=has_aux, kernels=kernels)
        out = transform(*args, **kwargs)
        jet = out[0] if has_aux else out
        result = jax.tree.map(combine, jet.laplacian, jet.jacobian)
        return (result, out[1]) if has_aux else result

    return functools.update_wrapper(generated, fn, updated=())
