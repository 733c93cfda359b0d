"""The forward Laplacian."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, derivatives_of, full_laplacian, value_of
from flaxlap._src.algebra.metric import Diagonal, Factored
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.passes.graph import is_differentiable
from flaxlap._src.transform import arguments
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


def _blocks(y: Operand, inputs: Sequence[jax.Array]) -> list[jax.Array | np.ndarray]:
    """One output's Jacobian by each input leaf."""
    if not is_differentiable(y):
        return [np.zeros(y.shape + x.shape, jax.dtypes.float0) for x in inputs]
    edges = [0, *itertools.accumulate(x.size for x in inputs)]
    dense = derivatives_of(y)[0].dense(edges[-1], y.dtype)
    return [
        jnp.moveaxis(dense[a:b], 0, -1).reshape(y.shape + x.shape)
        for x, a, b in zip(inputs, edges, edges[1:])
    ]


def _laplacian(y: Operand, factor: jax.Array | None) -> jax.Array | np.ndarray:
    if not is_differentiable(y):
        return np.zeros(y.shape, jax.dtypes.float0)
    return full_laplacian(y) if factor is None else full_laplacian(y) * factor.astype(y.dtype)


def _along_columns(factor: jax.Array, inputs: Sequence[jax.Array]) -> list[JetArray]:
    """The inputs, as functions of the s in x + B s."""
    blocks = jnp.split(factor.T, [*itertools.accumulate(x.size for x in inputs)][:-1], 1)
    index = np.arange(factor.shape[1])
    terms = (
        Term(b.reshape(len(b), *x.shape).astype(x.dtype), index.reshape(-1, *[1] * x.ndim))
        for b, x in zip(blocks, inputs)
    )
    return [JetArray.of(x, Jacobian.of(x.shape, [term]), None) for x, term in zip(inputs, terms)]


def _saves_work(rank: int, steps: Sequence[Step]) -> bool:
    """Whether `rank` directions everywhere are fewer than those that these steps carried."""
    widths = [(step.node.results[-1].size, sum(map(len, step.results[-1]))) for step in steps if step.results]
    return sum(size * (width - rank) for size, width in widths) > 0


def evaluate(call: UserCall, weights: Any, kernels: str, journal: list[Step] | None = None) -> Any:
    inputs, input_tree = jax.tree.flatten(x := call.inputs())
    metric, factor = _weights.read(weights, x)
    offsets = itertools.accumulate((leaf.size for leaf in inputs), initial=0)
    seeds = [
        JetArray.of(leaf, Jacobian.identity(leaf.shape, leaf.dtype, n), None)
        for leaf, n in zip(inputs, offsets)
    ]

    def jet_of(program: Program) -> Jet:
        # Under W = B B^T the Laplacian may get a pass of its own, along B. The first pass then gives only
        # the Jacobian, and the compiler drops it if nobody reads that.
        columns = metric.factor if isinstance(metric, Factored) and not program.jaxpr.effects else None
        steps = [] if journal is None and columns is not None else journal
        context = Context(metric, kernels, steps)
        first = second = program.on_jets(seeds, context)
        if steps and columns is not None and columns.size and _saves_work(columns.shape[1], steps):
            steps.clear()
            second = program.on_jets(
                _along_columns(columns, inputs), context.with_metric(Diagonal(columns.shape[1]))
            )
        jacobians = [input_tree.unflatten(_blocks(y, inputs)) for y in first]
        parts = [*map(value_of, second)], jacobians, [_laplacian(y, factor) for y in second]
        return Jet(*map(program.tree.unflatten, parts))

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
