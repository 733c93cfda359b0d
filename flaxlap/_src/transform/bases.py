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
from flaxlap._src.interpret.context import Context
from flaxlap._src.ir.graph import is_differentiable
from flaxlap._src.passes import widths
from flaxlap._src.transform import weights
from flaxlap._src.transform.tracing import Program
from flaxlap._src.trees import split_arrays

# Each output has its value, its Jacobian as [D, ...] and its Laplacian. An integer has only the first.
Outputs = list[tuple[jax.Array, MaybeArray, MaybeArray]]
Arrays = Sequence[jax.Array]
_Run = tuple[Outputs, Sequence[Operand]]  # These are the outputs and the auxiliary data.


def _edges(inputs: Arrays) -> list[int]:
    """Returns the number of each input's first element among all D, and then D."""
    return [0, *itertools.accumulate(x.size for x in inputs)]


def _outputs(results: Sequence[Operand], size: int) -> Outputs:
    outputs: Outputs = []
    for y in results:
        if is_differentiable(y):
            jacobian, _ = derivatives_of(y)
            outputs.append((value_of(y), jacobian.dense(size, y.dtype), full_laplacian(y)))
        else:
            outputs.append((value_of(y), None, None))
    return outputs


def _seed(x: jax.Array, data: jax.Array, index: np.ndarray) -> JetArray:
    """Returns `x` with the derivatives `data[slot, element]`, along the directions that `index` names."""
    term = Term(data.reshape(len(data), *x.shape).astype(x.dtype), index)
    return JetArray.of(x, Jacobian.of(x.shape, [term]), None)


def along_inputs(program: Program, inputs: Arrays, context: Context) -> Outputs:
    """Runs with each element of the inputs as a direction."""
    seeds = []
    for x, first in zip(inputs, _edges(inputs)):
        seeds.append(JetArray.of(x, Jacobian.identity(x.shape, x.dtype, first), None))
    return _outputs(program.on_jets(seeds, context), context.metric.size)


def _along_columns(program: Program, inputs: Arrays, factor: jax.Array, context: Context) -> list[Operand]:
    """Differentiates by the s in x + B s, where W is the identity."""
    rank = factor.shape[1]
    seeds = []
    for x, (start, stop) in zip(inputs, itertools.pairwise(_edges(inputs))):
        index = np.arange(rank).reshape(rank, *[1] * x.ndim)
        seeds.append(_seed(x, factor[start:stop].T, index))
    return program.on_jets(seeds, context.with_metric(Diagonal(rank)))


def under_low_rank(program: Program, inputs: Arrays, factor: jax.Array, context: Context) -> Outputs:
    """Takes the Laplacian under W = B B^T along the columns of B, if the plan shows that they are fewer.

    The columns do not give the Jacobian. That then has a pass of its own, which the compiler drops unless the
    caller reads it.
    """
    plan = program.planner(context).plan(context)
    if not factor.size or widths.mean_width(plan) <= factor.shape[1]:
        return along_inputs(program, inputs, context)
    with_jacobians = along_inputs(program, inputs, dataclasses.replace(context, journal=None))
    with_laplacians = _along_columns(program, inputs, factor, context)
    outputs: Outputs = []
    for (_, jacobian, _), y in zip(with_jacobians, with_laplacians):
        outputs.append((value_of(y), jacobian, None if jacobian is None else full_laplacian(y)))
    return outputs


def _along_block_directions(
    program: Program, inputs: Arrays, blocks: Diagonalised, context: Context
) -> Outputs:
    """Runs along the directions in which each block is diagonal, and takes the Jacobian back afterwards."""
    count, width = blocks.scales.shape
    size = count * width
    # Each element has one slot for each direction of its own block.
    data = blocks.directions.reshape(size, width).T
    block_starts = np.arange(size) // width * width
    index = block_starts + np.arange(width)[:, None]
    seeds = []
    for x, (start, stop) in zip(inputs, itertools.pairwise(_edges(inputs))):
        input_index = support.shrink(index[:, start:stop].reshape(width, *x.shape))
        seeds.append(_seed(x, data[:, start:stop], input_index))
    results = program.on_jets(seeds, context.with_metric(Diagonal(size, blocks.scales.ravel())))

    def by_inputs(dense: jax.Array) -> jax.Array:
        wide = jnp.promote_types(blocks.inverse.dtype, dense.dtype)
        rows = dense.reshape(count, width, dense.size // size).astype(wide)
        rows = jnp.matmul(blocks.inverse.mT.astype(wide), rows, precision=HIGHEST)
        return rows.reshape(dense.shape).astype(dense.dtype)

    return [(y, linear(by_inputs, dense), laplacian) for y, dense, laplacian in _outputs(results, size)]


@jax.custom_batching.custom_vmap
def _for_whole_batch(flag: jax.Array) -> jax.Array:
    """Tells whether `flag` holds for all samples of a `vmap`. Otherwise `cond` would run both branches."""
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
        *parts, is_stable = programs.on_host(diagonalise, np.asarray(blocks))
        if not is_stable:
            return along_inputs(program, inputs, context)
        known = Diagonalised(*map(jnp.asarray, [*parts, is_stable]))
        return _along_block_directions(program, inputs, known, context)

    # `custom_jvp` must be given the tracers that the program closes over, as arguments.
    hoisted, consts = versions.hoist_constants(program.jaxpr)
    closed_over, with_closed_over = split_arrays(consts)

    def run(closed_over: Arrays, inputs: Arrays, blocks: jax.Array, *, may_diagonalise: bool) -> _Run:
        inner = Program(hoisted, program.tree, with_closed_over(closed_over))
        inner.planner(context)  # Both branches share it, so it is made outside them.

        def as_sparse() -> _Run:
            # `explain` shows only the other branch.
            sparse = dataclasses.replace(context.with_metric(weights.listed(blocks)), journal=None)
            return along_inputs(inner, inputs, sparse), inner.aux

        if not may_diagonalise:
            return as_sparse()
        found = diagonalise(blocks)

        def as_diagonal() -> _Run:
            return _along_block_directions(inner, inputs, found, context), inner.aux

        return jax.lax.cond(_for_whole_batch(found.is_stable), as_diagonal, as_sparse)

    @jax.custom_jvp
    def cheapest(closed_over: Arrays, inputs: Arrays, blocks: jax.Array) -> _Run:
        return run(closed_over, inputs, blocks, may_diagonalise=True)

    cheapest.defjvp(functools.partial(jax.jvp, functools.partial(run, may_diagonalise=False)))
    outputs, program.aux = cheapest(closed_over, inputs, blocks)
    return outputs
