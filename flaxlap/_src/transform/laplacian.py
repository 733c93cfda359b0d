"""The forward Laplacian."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.jet import MaybeArray
from flaxlap._src.algebra.metric import Factored
from flaxlap._src.interpret.algebras.laplacian import LaplacianAlgebra
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.transform import arguments, bases
from flaxlap._src.transform import weights as _weights
from flaxlap._src.transform.tracing import Program, UserCall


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


def _split_by_input(
    y: jax.Array, dense: MaybeArray, inputs: Sequence[jax.Array]
) -> list[jax.Array | np.ndarray]:
    """Cuts the Jacobian of `y` into a block for each input leaf, with the shapes that `jax.jacfwd` gives.

    The first axis of `dense` runs over the elements of all inputs. It is None if `y` has no derivatives.
    """
    if dense is None:
        return [np.zeros(y.shape + x.shape, jax.dtypes.float0) for x in inputs]
    blocks: list[jax.Array | np.ndarray] = []
    start = 0
    for x in inputs:
        stop = start + x.size
        block = jnp.moveaxis(dense[start:stop], 0, -1)
        blocks.append(block.reshape(y.shape + x.shape))
        start = stop
    return blocks


def _scaled(y: jax.Array, laplacian: MaybeArray, factor: MaybeArray) -> jax.Array | np.ndarray:
    """Returns the Laplacian of `y`, times the scalar factor that was taken out of W, if there is one."""
    if laplacian is None:
        return np.zeros(y.shape, jax.dtypes.float0)
    if factor is None:
        return laplacian
    return laplacian * factor.astype(y.dtype)


def evaluate(call: UserCall, weights: Any, kernels: str, journal: list[Step] | None = None) -> Any:
    """Returns the `Jet` of one call, with its auxiliary data if any. Its steps are added to `journal`."""
    x = call.inputs()
    inputs, input_tree = jax.tree.flatten(x)
    metric, factor = _weights.read(weights, x)

    def outputs_of(program: Program) -> bases.Outputs:
        """Runs the program along the directions that suit the form of W."""
        context = Context(LaplacianAlgebra(metric), kernels, journal)
        is_pure = not program.jaxpr.effects
        if is_pure and isinstance(metric, Factored):
            return bases.under_low_rank(program, inputs, metric.factor, context)
        if is_pure and isinstance(weights, _weights.BlockDiagonal) and metric.size:
            return bases.under_blocks(program, inputs, _weights.blocks_of(weights, x), context)
        return bases.along_inputs(program, inputs, context)

    def jet_of(program: Program) -> Jet:
        outputs = outputs_of(program)
        values = []
        jacobians = []
        for y, dense, _ in outputs:
            values.append(y)
            jacobians.append(input_tree.unflatten(_split_by_input(y, dense, inputs)))
        laplacians = [_scaled(y, laplacian, factor) for y, _, laplacian in outputs]
        unflatten = program.tree.unflatten
        return Jet(unflatten(values), unflatten(jacobians), unflatten(laplacians))

    return call.run(jet_of)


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
            or BCSR matrix, `LowRank(B)` or `BlockDiagonal(blocks)` is a full matrix, of which the symmetric
            part counts.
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
