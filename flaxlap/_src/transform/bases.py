"""Runs a program along other directions than the inputs' own, in which W is diagonal."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import (
    JetArray,
    MaybeArray,
    Operand,
    derivatives_of,
    full_laplacian,
    linear,
    value_of,
)
from flaxlap._src.algebra.metric import HIGHEST, Diagonal
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.passes.graph import is_differentiable
from flaxlap._src.passes.marker import split_arrays
from flaxlap._src.transform import weights
from flaxlap._src.transform.tracing import Program

# Of each output: its value, its Jacobian as [D, ...] and its Laplacian. An integer has none.
Outputs = list[tuple[jax.Array, MaybeArray, MaybeArray]]


def _edges(inputs: Sequence[jax.Array]) -> list[int]:
    return [0, *itertools.accumulate(x.size for x in inputs)]


def _outputs(results: Sequence[Operand], size: int) -> Outputs:
    return [
        (value_of(y), derivatives_of(y)[0].dense(size, y.dtype), full_laplacian(y))
        if is_differentiable(y)
        else (value_of(y), None, None)
        for y in results
    ]


def _seed(x: jax.Array, data: jax.Array, index: np.ndarray) -> JetArray:
    return JetArray.of(
        x, Jacobian.of(x.shape, [Term(data.reshape(len(data), *x.shape).astype(x.dtype), index)]), None
    )


def along_inputs(program: Program, inputs: Sequence[jax.Array], context: Context) -> Outputs:
    seeds = [
        JetArray.of(x, Jacobian.identity(x.shape, x.dtype, n), None) for x, n in zip(inputs, _edges(inputs))
    ]
    return _outputs(program.on_jets(seeds, context), context.metric.size)


def _saves_work(rank: int, steps: Sequence[Step]) -> bool:
    """Whether `rank` directions everywhere are fewer than those that these steps carried."""
    widths = [
        (s.node.results[-1].size, s.on_edges + sum(map(len, s.results[-1]))) for s in steps if s.results
    ]
    return sum(size * (width - rank) for size, width in widths) > 0


def along_columns(
    program: Program, inputs: Sequence[jax.Array], factor: jax.Array, context: Context
) -> Outputs:
    """Under W = B B^T the Laplacian may get a pass of its own, by the s in x + B s.

    The first pass then gives only the Jacobian, and the compiler drops it if nobody reads that.
    """
    rank, steps = factor.shape[1], [] if context.journal is None else context.journal
    first = along_inputs(program, inputs, dataclasses.replace(context, journal=steps))
    if not factor.size or not _saves_work(rank, steps):
        return first
    steps.clear()
    blocks = jnp.split(factor.T, _edges(inputs)[1:-1], 1)
    seeds = [_seed(x, b, np.arange(rank).reshape(-1, *[1] * x.ndim)) for x, b in zip(inputs, blocks)]
    second = program.on_jets(seeds, context.with_metric(Diagonal(rank)))
    return [
        (value_of(y), old[1], None if old[1] is None else full_laplacian(y)) for old, y in zip(first, second)
    ]


def _rotated(program: Program, inputs: Sequence[jax.Array], blocks: jax.Array, context: Context) -> Outputs:
    (count, width, _), size = blocks.shape, context.metric.size
    scales, vectors = jnp.linalg.eigh(blocks, symmetrize_input=False)
    data, index = vectors.reshape(size, width).T, np.arange(size) // width * width + np.arange(width)[:, None]
    seeds = [
        _seed(x, data[:, a:b], support.shrink(index[:, a:b].reshape(width, *x.shape)))
        for x, (a, b) in zip(inputs, itertools.pairwise(_edges(inputs)))
    ]
    results = program.on_jets(seeds, context.with_metric(Diagonal(size, scales.ravel())))

    def back(dense: jax.Array) -> jax.Array:
        wide = jnp.promote_types(vectors.dtype, dense.dtype)
        rows = dense.reshape(count, width, dense.size // size).astype(wide)
        return (
            jnp.matmul(vectors.astype(wide), rows, precision=HIGHEST).reshape(dense.shape).astype(dense.dtype)
        )

    return [(y, linear(back, dense), laplacian) for y, dense, laplacian in _outputs(results, size)]


def along_eigenvectors(
    program: Program, inputs: Sequence[jax.Array], blocks: jax.Array, context: Context
) -> Outputs:
    """Turns each block of a block-diagonal W diagonal, which every kernel takes at no cost.

    Eigenvectors have no derivative where eigenvalues meet, so W is differentiated as a sparse matrix.
    """
    if not isinstance(blocks, jax.core.Tracer):
        return _rotated(program, inputs, blocks, context)
    hoisted, consts = versions.hoist_constants(program.jaxpr)
    traced, with_known = split_arrays(consts)

    def flat(run: Callable[..., Outputs]) -> Callable[..., tuple[Outputs, Sequence[Operand]]]:
        def of_arrays(traced: list[jax.Array], *args: object) -> tuple[Outputs, Sequence[Operand]]:
            own = Program(hoisted, program.tree, with_known(traced))
            return run(own, *args), own.aux

        return of_arrays

    listed = lambda own, xs, w: along_inputs(own, xs, Context(weights.listed(w), context.kernels))
    fast = jax.custom_jvp(flat(functools.partial(_rotated, context=context)))
    fast.defjvp(functools.partial(jax.jvp, flat(listed)))
    outputs, program.aux = fast(traced, inputs, blocks)
    return outputs
