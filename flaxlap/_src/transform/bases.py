"""Runs a program along other directions than the inputs' own, in which W is diagonal."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.diagonalise import Diagonalised, diagonalise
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
from flaxlap._src.interpret.algebras.laplacian import LaplacianAlgebra
from flaxlap._src.interpret.context import Context, Step
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.transform import weights
from flaxlap._src.transform.tracing import Program
from flaxlap._src.trees import split_arrays

# Of each output: its value, its Jacobian as [D, ...] and its Laplacian. An integer has none.
Outputs = list[tuple[jax.Array, MaybeArray, MaybeArray]]
Arrays = Sequence[jax.Array]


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


def _along_block_directions(
    program: Program, inputs: Sequence[jax.Array], blocks: Diagonalised, context: Context
) -> Outputs:
    """Runs along the directions in which each block is diagonal, and takes the Jacobian back afterwards."""
    count, width = blocks.scales.shape
    size = count * width
    data = blocks.directions.reshape(size, width).T
    index = np.arange(size) // width * width + np.arange(width)[:, None]
    seeds = []
    for x, (start, stop) in zip(inputs, itertools.pairwise(_edges(inputs))):
        own_index = support.shrink(index[:, start:stop].reshape(width, *x.shape))
        seeds.append(_seed(x, data[:, start:stop], own_index))
    results = program.on_jets(seeds, context.with_metric(Diagonal(size, blocks.scales.ravel())))

    def back(dense: jax.Array) -> jax.Array:
        wide = jnp.promote_types(blocks.inverse.dtype, dense.dtype)
        rows = dense.reshape(count, width, dense.size // size).astype(wide)
        rows = jnp.matmul(blocks.inverse.mT.astype(wide), rows, precision=HIGHEST)
        return rows.reshape(dense.shape).astype(dense.dtype)

    return [(y, linear(back, dense), laplacian) for y, dense, laplacian in _outputs(results, size)]


@jax.custom_batching.custom_vmap
def _for_whole_batch(flag: jax.Array) -> jax.Array:
    """Under `vmap`, whether `flag` holds for all samples. Otherwise `cond` would run both branches."""
    return flag


@_for_whole_batch.def_vmap
def _all_samples(size: int, is_batched: Sequence[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _for_whole_batch(flags.all()), False


def under_blocks(
    program: Program, inputs: Sequence[jax.Array], blocks: jax.Array, context: Context
) -> Outputs:
    """Turns each block of a block-diagonal W diagonal, which every kernel takes at no cost.

    Where that would lose accuracy, W is taken as the sparse matrix of `context`. It is also differentiated as
    one, since the directions have no derivative once a block loses rank.
    """
    if not isinstance(blocks, jax.core.Tracer):
        found = programs.on_host(diagonalise, np.asarray(blocks))
        if not found[-1]:
            return along_inputs(program, inputs, context)
        known = Diagonalised(*map(jnp.asarray, found))
        return _along_block_directions(program, inputs, known, context)
    hoisted, consts = versions.hoist_constants(program.jaxpr)
    traced, with_known = split_arrays(consts)

    def as_sparse(traced: Arrays, inputs: Arrays, blocks: jax.Array) -> tuple[Outputs, Sequence[Operand]]:
        own = Program(hoisted, program.tree, with_known(traced))
        return along_inputs(
            own, inputs, Context(LaplacianAlgebra(weights.listed(blocks)), context.kernels)
        ), own.aux

    def as_diagonal(traced: Arrays, inputs: Arrays, found: Diagonalised) -> tuple[Outputs, Sequence[Operand]]:
        own = Program(hoisted, program.tree, with_known(traced))
        return _along_block_directions(own, inputs, found, context), own.aux

    @jax.custom_jvp
    def cheapest(traced: Arrays, inputs: Arrays, blocks: jax.Array) -> tuple[Outputs, Sequence[Operand]]:
        found = diagonalise(blocks)
        return jax.lax.cond(
            _for_whole_batch(found.is_stable),
            lambda: as_diagonal(traced, inputs, found),
            lambda: as_sparse(traced, inputs, blocks),
        )

    cheapest.defjvp(functools.partial(jax.jvp, as_sparse))
    outputs, program.aux = cheapest(traced, inputs, blocks)
    return outputs
