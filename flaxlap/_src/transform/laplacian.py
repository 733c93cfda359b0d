"""The forward Laplacian."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, derivatives_of, value_of
from flaxlap._src.interpret import interpreter
from flaxlap._src.interpret.context import Context, Observer
from flaxlap._src.kernels.runtime.op import require_library
from flaxlap._src.rules import marker
from flaxlap._src.transform import arguments
from flaxlap._src.transform import weights as _weights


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


def _full_precision() -> contextlib.AbstractContextManager[Any]:
    """TF32 products shift energies by tens of mHa, so they are used only if asked for."""
    chosen = jax.config.jax_default_matmul_precision
    return jax.default_matmul_precision("highest") if chosen is None else contextlib.nullcontext()


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as cause:
        raise errors.UnsupportedError(
            f"The function changes a module that it closes over, at {errors.source_line()}. Pass the module "
            "as an argument, and return it with `has_aux=True` to keep its new state."
        ) from cause
    except versions.ShardingTypeError as cause:
        raise errors.UnsupportedError(
            f"JAX cannot follow an explicit mesh axis through the derivatives at {errors.source_line()} "
            f"({cause}). Use automatic axes, `jax.sharding.auto_axes` or `jax.shard_map`."
        ) from cause


def _split_aux(out: Any) -> tuple[Any, Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise errors.ArgumentTypeError(
            f"With has_aux=True the function must return a pair (value, aux), but it returned "
            f"{jax.tree.structure(out)} at {errors.source_line()}. Return a pair, or drop `has_aux`."
        )
    return out[0], out[1]


def _as_array(leaf: Any) -> jax.Array:
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, bool, int, float, complex)):
        raise errors.ArgumentTypeError(
            f"The function returned a {type(leaf).__name__} at {errors.source_line()}, which is not an "
            "array. Return such things as auxiliary data, with `has_aux=True`."
        )
    return jnp.asarray(leaf)


def _finish(y: Any, inputs: Sequence[jax.Array], factor: jax.Array | None) -> tuple[list[Any], Any]:
    """One output's Jacobian by each input leaf, and its Laplacian."""
    shape, dtype = y.shape, y.dtype
    if not interpreter.is_differentiable(y):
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


def evaluate(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    argnums: int | Sequence[int],
    weights: Any,
    has_aux: bool,
    kernels: str,
    observer: Observer | None = None,
) -> Any:
    positions = arguments.positions(argnums, args)
    several = isinstance(argnums, (tuple, list))
    x = jax.tree.map(jnp.asarray, tuple(args[i] for i in positions) if several else args[positions[0]])
    inputs, input_tree = jax.tree.flatten(x)
    metric, factor = _weights.read(weights, x)
    found: dict[str, Any] = {}

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        own = jax.tree.unflatten(input_tree, leaves)
        replaced = dict(zip(positions, own if several else [own]))
        out = arguments.call_on_copies(fn, [replaced.get(i, arg) for i, arg in enumerate(args)], kwargs)
        value, aux = _split_aux(out) if has_aux else (out, None)
        values, found["value"] = jax.tree.flatten(value)
        aux_arrays, found["aux"] = marker.split_arrays(aux)
        return [*map(_as_array, values), *aux_arrays]

    with _full_precision(), _clear_errors():
        jaxpr = versions.without_local_references(jax.make_jaxpr(flat)(*inputs))
        offsets = itertools.accumulate((leaf.size for leaf in inputs), initial=0)
        seeds = [
            JetArray(leaf, (Jacobian.identity(leaf.shape, leaf.dtype, offset), None))
            for leaf, offset in zip(inputs, offsets)
        ]
        count = found["value"].num_leaves
        wanted = [i < count for i in range(len(jaxpr.out_avals))]
        outputs = interpreter.run_to_the_end(
            jaxpr, seeds, Context(metric, kernels, observer=observer), wanted
        )
        results = [y if isinstance(y, JetArray) else jnp.asarray(y) for y in outputs[:count]]
        finished = [_finish(y, inputs, factor) for y in results]

    values, laplacians = [*map(value_of, results)], [laplacian for _, laplacian in finished]
    if kernels == "native":
        laplacians = [
            require_library(kernels, x=lap)[0] if isinstance(lap, jax.Array) else lap for lap in laplacians
        ]
    jacobians = [jax.tree.unflatten(input_tree, blocks) for blocks, _ in finished]
    jet = Jet(*(jax.tree.unflatten(found["value"], part) for part in (values, jacobians, laplacians)))
    return (jet, found["aux"](outputs[count:])) if has_aux else jet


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
        return evaluate(fn, args, kwargs, argnums=argnums, weights=weights, has_aux=has_aux, kernels=kernels)

    # A module's attributes must not be copied onto the function.
    return functools.update_wrapper(jet_of, fn, updated=())
