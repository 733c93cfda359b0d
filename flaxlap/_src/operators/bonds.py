"""Reads each form of a spin Hamiltonian's exchange into a list of bonds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.operators.inputs import real_array


class Bonds(NamedTuple):
    """H = sum_n couplings[n] S[rows[n]] S[columns[n]], where S[3 i + a] is component a of spin i."""

    rows: Any
    columns: Any
    couplings: jax.Array


def _from_table(table: Any, sites: int) -> tuple[np.ndarray, Any]:
    if table.shape not in [(sites, sites, *form) for form in [(), (3,), (3, 3)]]:
        raise errors.ArgumentValueError(
            f"`exchange` has shape {table.shape} at {errors.source_line()}, for N = {sites} sites and no "
            "`edges`. Give shape (N, N), (N, N, 3) or (N, N, 3, 3), or list the bonds in `edges`."
        )
    i, j = np.triu_indices(sites, 1)
    if not isinstance(table, np.ndarray):
        return np.stack([i, j], 1), table[i, j]
    upper, lower = table[i, j], table[j, i].swapaxes(1, 2) if table.ndim == 4 else table[j, i]
    mirrored = np.allclose(lower, upper, rtol=0, atol=1e-6 * np.abs(upper).max(initial=0), equal_nan=True)
    if table.diagonal().any() or (lower.any() and not mirrored):
        raise errors.ArgumentValueError(
            f"`exchange` at {errors.source_line()} couples a site to itself, or its two triangles disagree. "
            "Each pair i < j counts once: leave the diagonal zero, and the lower triangle either zero or "
            "the mirror of the upper, J[j, i] = J[i, j]^T."
        )
    coupled = upper.any(tuple(range(1, upper.ndim)))
    return np.stack([i, j], 1)[coupled], upper[coupled]


def _from_edges(edges: Any, exchange: Any, sites: int) -> tuple[Any, Any]:
    where = errors.source_line()
    edges = edges if edges.size else np.zeros((0, 2), int)
    if edges.shape[1:] != (2,) or not jnp.issubdtype(edges.dtype, jnp.integer):
        raise errors.ArgumentValueError(
            f"`edges` is {edges.dtype}{list(edges.shape)} at {where}. Give integers of shape (bonds, 2)."
        )
    if exchange.shape[:1] not in [(), (1,), (len(edges),)] or exchange.shape[1:] not in [(), (3,), (3, 3)]:
        raise errors.ArgumentValueError(
            f"`exchange` has shape {exchange.shape} at {where}, for E = {len(edges)} edges. Give a scalar, "
            "or shape (E,), (E, 3) or (E, 3, 3), with 1 in place of E if all bonds are alike."
        )
    exchange = jnp.broadcast_to(exchange, (len(edges), *exchange.shape[1:]))
    valid = ((edges >= 0) & (edges < sites)).all(1) & (edges[:, 0] != edges[:, 1])
    if not isinstance(edges, np.ndarray):  # a traced list cannot be refused, so a bad one gives NaN
        return edges.astype(jnp.int32), jnp.where(valid.all(), exchange, jnp.nan)
    if not valid.all():
        raise errors.ArgumentValueError(
            f"`edges` holds {edges[~valid][0].tolist()} at {where}. "
            f"Join two different sites, numbered from 0 to {sites - 1}."
        )
    return edges.astype(np.int32), exchange


def read(exchange: Any, edges: Any, sites: int, dtype: Any) -> Bonds:
    exchange = real_array("exchange", exchange)
    if edges is None:
        edges, exchange = _from_table(exchange, sites)
    else:
        edges, exchange = _from_edges(real_array("edges", edges), exchange, sites)
    a, b = np.divmod(np.arange(9), 3) if exchange.ndim == 3 else (np.arange(3), np.arange(3))
    couplings = jnp.asarray(exchange, dtype)
    couplings = jnp.repeat(couplings, 3) if exchange.ndim == 1 else couplings.ravel()
    return Bonds((3 * edges[:, :1] + a).ravel(), (3 * edges[:, 1:] + b).ravel(), couplings)
