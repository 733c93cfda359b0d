"""`vmap` over a batch, a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.chunking import chunk_size as _chunk_size
from flaxlap._src.chunking.sample_program import SampleProgram
from flaxlap._src.chunking.spread import Spread
from flaxlap._src.kernels.runtime.op import jvp_through
from flaxlap._src.transform import weights


def _check_count(name: str, count: Any) -> None:
    whole = isinstance(count, (int, np.integer)) or (isinstance(count, float) and count.is_integer())
    if count is not None and (not whole or isinstance(count, bool) or count < 1):
        raise errors.ArgumentValueError(
            f"`{name}` is {count!r} at {errors.source_line()}. Give a positive whole number, or None."
        )


def _leaf_axes(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    def is_none(x: Any) -> bool:
        return x is None

    axes: list[int | None] = []
    try:
        jax.tree.map(
            lambda axis, tree: axes.extend([axis] * len(jax.tree.leaves(tree))),
            (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0),
            (args, kwargs),
            is_leaf=is_none,
        )
    except ValueError as cause:
        raise errors.ArgumentValueError(
            f"`in_axes` {in_axes!r} does not match the {len(args)} positional arguments at "
            f"{errors.source_line()}. Give one axis for all, or a tuple with an entry for each."
        ) from cause
    return axes


def _batch_first(leaves: Sequence[Any], axes: Sequence[Any]) -> list[jax.Array]:
    mapped, where = [(x, axis) for x, axis in zip(leaves, axes) if axis is not None], errors.source_line()
    for x, axis in mapped:
        if not isinstance(axis, int) or not -np.ndim(x) <= axis < np.ndim(x):
            raise errors.ArgumentValueError(
                f"`in_axes` asks for axis {axis!r} of an argument of shape {np.shape(x)} at {where}. "
                "Give None for an argument that the whole batch shares."
            )
    sizes = sorted({np.shape(x)[axis] for x, axis in mapped})
    if len(sizes) != 1:
        raise errors.ArgumentValueError(
            f"The mapped axes have sizes {sizes} at {where}, but must have one size. Map at least one "
            "argument, and give None in `in_axes` for those that the whole batch shares, such as a model."
        )
    return [jnp.moveaxis(jnp.asarray(x), axis, 0) for x, axis in mapped]


def _with_sample_shape(x: Any) -> Any:
    """A sparse matrix records its shape, which mapping its arrays leaves with the batch axis."""
    if weights.is_sparse(x, "BCOO", "BCSR"):
        x.shape = x.shape[-(x.n_batch + x.n_sparse + x.n_dense) :]
    return x


def _in_chunks(
    program: SampleProgram, shared: list[Any], batch: list[Any], spread: Spread, chunk: int
) -> list[Any]:
    """Each chunk takes samples from every device's run, so that no sample leaves its device."""
    one = program.with_shared(shared)
    devices = spread.runs
    run = len(batch[0]) // devices
    if run <= chunk:
        return jax.vmap(one)(*map(spread.constrain, batch))
    chunk = _chunk_size.evened(chunk, run)
    steps = -(-run // chunk)

    def split(x: jax.Array) -> jax.Array:
        x = x.reshape(devices, run, *x.shape[1:])
        # Real samples fill the last chunk: zeros could give NaNs, which gradients would not discard.
        x = jnp.concatenate([x, x[:, : steps * chunk - run]], 1)
        return x.reshape(devices, steps, chunk, *x.shape[2:]).swapaxes(0, 1)

    def join(y: jax.Array) -> jax.Array:
        y = y.reshape(steps, devices, chunk, *y.shape[2:]).swapaxes(0, 1)
        return y.reshape(devices, steps * chunk, *y.shape[3:])[:, :run].reshape(devices * run, *y.shape[3:])

    # Without the checkpoint, a gradient would keep the intermediates of every chunk.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(xs: list[jax.Array]) -> list[jax.Array]:
        return jax.vmap(one)(*(spread.constrain(x.reshape(devices * chunk, *x.shape[2:])) for x in xs))

    return [*map(join, jax.lax.map(step, [*map(split, batch)]))]


def _within_limit(
    program: SampleProgram, batch: list[jax.Array], spread: Spread, most: int, limit: int
) -> list[Any]:
    """Differentiation needs more memory for each sample, so it picks a chunk of its own."""
    count = len(program.shared)

    def run(chunk: int, spread: Spread, *xs: Any) -> list[Any]:
        return _in_chunks(program, [*xs[:count]], [*xs[count:]], spread, chunk)

    def fitted(xs: Sequence[Any], moving: Sequence[bool]) -> Callable[..., list[Any]]:
        local = [
            *xs[:count],
            *(jax.ShapeDtypeStruct((len(x) // spread.certain, *x.shape[1:]), x.dtype) for x in xs[count:]),
        ]
        chunk = _chunk_size.fit(
            lambda chunk, *own: run(chunk, Spread(), *own), local, moving, program, most, limit
        )
        return functools.partial(run, spread.per_run(chunk), spread)

    if any(versions.is_mutable(jax.typeof(x)) for x in program.shared):
        raise errors.UnsupportedError(
            "`memory_limit` cannot measure a function that reads or writes references, at "
            f"{errors.source_line()}. Give `chunk_size`, or use a model with plain variables."
        )

    @jax.custom_jvp
    def call(*xs: Any) -> list[Any]:
        return fitted(xs, [False] * len(xs))(*xs)

    def derivative(xs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        return jvp_through(fitted(xs, moving), xs, tangents)

    call.defjvp(derivative, symbolic_zeros=True)
    return call(*program.shared, *batch)


def chunked_vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> Callable[..., Any]:
    """Like `jax.vmap`, but works through the batch in chunks, to stay in cache and within memory.

    A batch that is sharded over a mesh stays sharded. Under `grad`, each chunk is computed again in the
    backward pass, so the limits hold there too.

    Args:
        fn: A function of one sample.
        in_axes: As for `jax.vmap`. Results have the batch on axis 0.
        chunk_size: The most samples that one device takes at once. By default, as many as suit the
            cache of a CPU or the memory of a GPU.
        memory_limit: The most bytes of temporary memory on one device. Finding the chunk compiles the
            program at least once more.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> jet_of = flaxlap.forward_laplacian(lambda x: x @ x)
        >>> print(flaxlap.chunked_vmap(jet_of, chunk_size=2)(jnp.ones((5, 3))).laplacian)
        [6. 6. 6. 6. 6.]
    """
    _check_count("chunk_size", chunk_size)
    _check_count("memory_limit", memory_limit)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        axes = _leaf_axes(in_axes, args, kwargs)
        batch = _batch_first(leaves, axes)

        def of_sample(*sample: jax.Array) -> Any:
            rest = iter(sample)
            own_args, own_kwargs = tree.unflatten(
                [x if a is None else next(rest) for x, a in zip(leaves, axes)]
            )
            jax.tree.map(_with_sample_shape, (own_args, own_kwargs), is_leaf=weights.is_sparse)
            return fn(*own_args, **own_kwargs)

        program = SampleProgram(of_sample, [*map(versions.sample_type, batch)])
        spread = max(map(Spread.of, batch), key=lambda spread: spread.runs)
        most = int(chunk_size or _chunk_size.default(program))
        if memory_limit is None or not len(batch[0]):
            return program.results.unflatten(
                _in_chunks(program, program.shared, batch, spread, spread.per_run(most))
            )
        most = min(most, len(batch[0]) // spread.certain)
        return program.results.unflatten(_within_limit(program, batch, spread, most, int(memory_limit)))

    return functools.update_wrapper(mapped, fn, updated=())
