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
    is_valid: Any  # A traced input cannot be refused, so the caller gives NaN where this is false.


def _triangles_agree(upper: Any, lower: Any, xp: Any) -> Any:
    """Says whether the lower triangle is zero, or the same as the upper up to the rounding of float32."""
    tolerance = 1e-6 * xp.max(abs(upper), initial=0)
    is_mirrored = xp.all(abs(lower - upper) <= tolerance)
    spoils_energy = ~xp.all(xp.isfinite(upper))  # The result is then NaN whatever the lower triangle holds.
    return xp.all(lower == 0) | is_mirrored | spoils_energy


def _from_table(table: Any, sites: int) -> tuple[np.ndarray, Any, Any]:
    """Returns the edges, the exchange on each, and whether the table is valid."""
    if table.shape not in [(sites, sites, *form) for form in [(), (3,), (3, 3)]]:
        raise errors.ArgumentValueError(
            f"`exchange` has shape {table.shape} at {errors.source_line()}, for N = {sites} sites and no "
            "`edges`. Give shape (N, N), (N, N, 3) or (N, N, 3, 3), or list the bonds in `edges`."
        )
    is_traced = not isinstance(table, np.ndarray)
    xp = jnp if is_traced else np
    table = table.astype(float)
    i, j = np.triu_indices(sites, 1)
    edges = np.stack([i, j], 1)
    upper = table[i, j]
    lower = table[j, i]
    if table.ndim == 4:
        lower = lower.swapaxes(1, 2)
    is_valid = xp.all(table.diagonal() == 0) & _triangles_agree(upper, lower, xp)
    if is_traced:
        return edges, upper, is_valid
    if not is_valid:
        raise errors.ArgumentValueError(
            f"`exchange` at {errors.source_line()} couples a site to itself, or its two triangles disagree. "
            "Each pair i < j counts once: leave the diagonal zero, and the lower triangle either zero or "
            "the mirror of the upper, J[j, i] = J[i, j]^T."
        )
    is_coupled = upper.any(tuple(range(1, upper.ndim)))
    return edges[is_coupled], upper[is_coupled], True


def _from_edges(edges: Any, exchange: Any, sites: int) -> tuple[Any, Any, Any]:
    """Returns the edges, the exchange on each, and whether all edges are valid."""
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
    if isinstance(edges, np.ndarray) and not valid.all():
        raise errors.ArgumentValueError(
            f"`edges` holds {edges[~valid][0].tolist()} at {where}. "
            f"Join two different sites, numbered from 0 to {sites - 1}."
        )
    return edges.astype(np.int32), exchange, valid.all()


def read(exchange: Any, edges: Any, sites: int, dtype: Any) -> Bonds:
    exchange = real_array("exchange", exchange)
    if edges is None:
        edges, exchange, is_valid = _from_table(exchange, sites)
    else:
        edges, exchange, is_valid = _from_edges(real_array("edges", edges), exchange, sites)
    # These are the components of the two spins that each coupling of one bond joins.
    first, second = np.divmod(np.arange(9), 3) if exchange.ndim == 3 else (np.arange(3), np.arange(3))
    couplings = jnp.asarray(exchange, dtype)
    couplings = jnp.repeat(couplings, 3) if exchange.ndim == 1 else couplings.ravel()
    rows = 3 * edges[:, :1] + first[None].astype(edges.dtype)
    columns = 3 * edges[:, 1:] + second[None].astype(edges.dtype)
    return Bonds(rows.ravel(), columns.ravel(), couplings, is_valid)
