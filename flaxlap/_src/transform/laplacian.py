"""The forward Laplacian."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, derivatives_of, value_of
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.kernels.runtime.op import require_library
from flaxlap._src.passes.graph import is_differentiable
from flaxlap._src.transform import arguments
from flaxlap._src.transform import weights as _weights
from flaxlap._src.transform.tracing import UserCall


class Jet(NamedTuple):
    """A function's value, Jacobian and weighted Laplacian at one point.

    Attributes:
        value: What the function returns.
        jacobian: With the structure and shapes that `jax.jacfwd` gives.
        laplacian: tr(W H) of each element, with the structure and shapes of `value`.
    """

    value: Any
    jacobian: Any
    laplacian: Any


def _finish(y: Operand, inputs: Sequence[jax.Array], factor: jax.Array | None) -> tuple[list[Any], Any]:
    """One output's Jacobian by each input leaf, and its Laplacian."""
    shape, dtype = y.shape, y.dtype
    if not is_differentiable(y):
        return [np.zeros(shape + x.shape, jax.dtypes.float0) for x in inputs], np.zeros(
            shape, jax.dtypes.float0
        )
    jacobian, laplacian = derivatives_of(y)
    edges = [0, *itertools.accumulate(x.size for x in inputs)]
    dense = jacobian.dense(edges[-1], dtype)
    blocks = [
        jnp.moveaxis(dense[a:b], 0, -1).reshape(shape + x.shape) for x, a, b in zip(inputs, edges, edges[1:])
    ]
    if laplacian is None:
        return blocks, jnp.zeros_like(value_of(y))
    return blocks, laplacian if factor is None else laplacian * factor.astype(dtype)


def evaluate(call: UserCall, weights: Any, kernels: str, journal: list[Step] | None = None) -> Any:
    inputs, input_tree = jax.tree.flatten(x := call.inputs())
    metric, factor = _weights.read(weights, x)
    offsets = itertools.accumulate((leaf.size for leaf in inputs), initial=0)
    seeds = [
        JetArray.of(leaf, Jacobian.identity(leaf.shape, leaf.dtype, n), None)
        for leaf, n in zip(inputs, offsets)
    ]

    def finish(results: list[Operand], tree: Any) -> Jet:
        finished = [_finish(y, inputs, factor) for y in results]
        laplacians = [laplacian for _, laplacian in finished]
        if kernels == "native":
            laplacians = [
                require_library(kernels, x=y)[0] if isinstance(y, jax.Array) else y for y in laplacians
            ]
        jacobians = [input_tree.unflatten(blocks) for blocks, _ in finished]
        return Jet(*map(tree.unflatten, ([*map(value_of, results)], jacobians, laplacians)))

    return call.run(seeds, Context(metric, kernels, journal), finish)


def forward_laplacian(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    weights: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Callable[..., Any]:
    """Makes a function that returns f(x), its Jacobian and tr(W H_f(x)), exactly, in one forward pass.

    Args:
        fn: An `nnx.Module` or any JAX function. Modules that are `fn`, own it or are passed to it use
            their layer rules, and are never changed.
        argnums: The position of the argument x, or several. They hold pytrees of real floats, whose D
            elements are numbered in `ravel_pytree` order.
        weights: W. `None` is the identity. A scalar, or an array or pytree of x's own rank that
            broadcasts to it, is the diagonal. A `(D, D)` or `(*x.shape, *x.shape)` array, a `(D, D)` BCOO
            or BCSR matrix, or `LowRank(B)` is a full matrix, of which the symmetric part counts.
        has_aux: Whether `fn` returns `(value, aux)`. The result is then `(jet, aux)`.
        kernels: `"auto"` uses native kernels where there are any, `"xla"` never does, and `"native"`
            raises on a platform that has none.

    Returns:
        A function with the arguments of `fn` that returns a `Jet`.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> jet = flaxlap.forward_laplacian(lambda x: jnp.sum(x**3))(jnp.array([1.0, 2.0]))
        >>> print(jet.value, jet.jacobian, jet.laplacian)
        9.0 [ 3. 12.] 18.0

    References:
        Li et al., "A computational framework for neural network-based variational Monte Carlo with
        Forward Laplacian", Nature Machine Intelligence 6, 209 (2024).
    """
    arguments.check_options(fn, argnums, kernels)

    def jet_of(*args: Any, **kwargs: Any) -> Any:
        return evaluate(UserCall(fn, args, kwargs, argnums, has_aux), weights, kernels)

    # A module's attributes must not be copied onto the function.
    return functools.update_wrapper(jet_of, fn, updated=())
