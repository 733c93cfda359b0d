"""The local energy of spins 1/2, as a weighted Laplacian on SU(2)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.operators import bonds, inputs
from flaxlap._src.transform import arguments
from flaxlap._src.transform.laplacian import forward_laplacian

_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
_MOST_SITES_FOR_DENSE_WEIGHTS = 64


def _is_configuration(q: Any) -> bool:
    return isinstance(q, (jax.Array, np.ndarray)) and q.shape[1:] in [(2,), (2, 2)] and len(q) > 0


def _configuration(argnums: int, args: Sequence[Any]) -> jax.Array:
    if not (-len(args) <= argnums < len(args) and _is_configuration(args[argnums])):
        found = [getattr(x, "shape", type(x).__name__) for x in args]
        likely = [f" You probably want `argnums={i}`." for i, x in enumerate(args) if _is_configuration(x)]
        raise errors.ArgumentValueError(
            f"`argnums={argnums}` selects no spins among the arguments {found} at {errors.source_line()}. "
            "Pass an array of SU(2) matrices of shape (N, 2, 2), or of their first rows, (N, 2)."
            + "".join(likely[:1])
        )
    q = jnp.asarray(args[argnums])
    return q.astype(jnp.result_type(q, 1j))


def _rotated(q: jax.Array, z: jax.Array) -> jax.Array:
    """Returns q_i exp(i z_i . sigma) to second order, which is all that a jet at z = 0 sees."""
    rows = q.reshape(len(q), -1, 2)
    tangents = (rows[:, None, :, :, None] * jnp.asarray(1j * _PAULI, q.dtype)[None, :, None]).sum(3)
    shrunk = rows * (1 - jnp.sum(z * z, 1) / 2)[:, None, None].astype(q.dtype)
    return (shrunk + jnp.sum(z[:, :, None, None].astype(q.dtype) * tangents, 1)).reshape(q.shape)


def _coefficient(name: str, value: Any, shapes: list[tuple[int, ...]], dtype: Any) -> jax.Array:
    """Checks that `value` has one of the shapes, and broadcasts it to the last of them."""
    array = inputs.real_array(name, value)
    if array.shape not in shapes:
        raise errors.ArgumentValueError(
            f"`{name}` has shape {array.shape} at {errors.source_line()}. "
            f"Give shape {shapes[0]} for all sites alike, or {shapes[-1]}."
        )
    return jnp.broadcast_to(jnp.asarray(array, dtype), shapes[-1])


def _weights(rows: jax.Array, columns: jax.Array, entries: jax.Array, sites: int) -> Any:
    size = 3 * sites
    if sites <= _MOST_SITES_FOR_DENSE_WEIGHTS or len(entries) > 16 * size:
        return jnp.zeros((size, size), entries.dtype).at[rows, columns].add(entries)
    from jax.experimental import sparse  # It is imported only here, since it is slow to load.

    return sparse.BCOO((entries, jnp.stack([rows, columns], 1)), shape=(size, size))


def spin_energy(
    log_psi: Callable[..., Any],
    argnums: int = 0,
    *,
    exchange: Any,
    edges: Any = None,
    field: Any = None,
    casimir: Any = None,
    has_aux: bool = False,
    kernels: str = "auto",
) -> Callable[..., Any]:
    """Makes a function that returns (H psi) / psi, for H = sum_bonds S_i^T J_ij S_j + sum_i h_i . S_i.

    A configuration gives each site an SU(2) matrix q_i. A state of spins 1/2 with amplitudes c is the
    function psi(q) = sum_s c[s_1, ..., s_N] q_1[0, s_1] ... q_N[0, s_N], with s = 0 for up. In the chart
    q_i exp(i z_i . sigma), d/dz_ia acts as 2i S_i^a, so that H is a weighted Laplacian and a gradient.

    Args:
        log_psi: An `nnx.Module` or a function of one configuration that returns the complex log psi.
        argnums: The position of the configuration: the matrices, of shape `(N, 2, 2)`, or their first
            rows, `(N, 2)`. `log_psi` gets it as a complex array of the same shape.
        exchange: J. Each bond has a number, a diagonal (Jx, Jy, Jz) or a 3 x 3 matrix. With `edges`: a
            scalar, or shape `(E,)`, `(E, 3)` or `(E, 3, 3)`, where 1 may stand for E. Without: shape
            `(N, N)`, `(N, N, 3)` or `(N, N, 3, 3)`, of which the pairs i < j count.
        edges: The E bonds (i, j), as integers of shape `(E, 2)`. A bond that is listed twice counts twice.
        field: h, of shape `(3,)` or `(N, 3)`.
        casimir: Adds sum_i casimir_i (S_i^2 - 3/4), for a scalar or shape `(N,)`. That is zero for a psi
            that is linear in each site, and penalises the higher spins that any other psi holds. Such a
            psi must be odd in each q_i, or it holds spin 0 too, which the term rewards.
        has_aux: Whether `log_psi` returns `(value, aux)`. The result is then `(energy, aux)`.
        kernels: As for `flaxlap.forward_laplacian`.

    Returns:
        A function with the arguments of `log_psi` that returns a complex scalar.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> singlet = lambda u: jnp.log(u[0, 0] * u[1, 1] - u[0, 1] * u[1, 0])
        >>> energy = flaxlap.operators.spin_energy(singlet, exchange=1.0, edges=[(0, 1)])
        >>> print(energy(jnp.eye(2)).real)
        -0.75
    """
    inputs.check_options(log_psi, argnums, kernels)

    def energy_of(*args: Any, **kwargs: Any) -> Any:
        q = _configuration(argnums, args)
        sites = len(q)
        dtype = q.real.dtype
        rows, columns, couplings, is_valid = bonds.read(exchange, edges, sites, dtype)
        shift: Any = 0
        if casimir is not None:
            penalty = _coefficient("casimir", casimir, [(), (sites,)], dtype)
            own = np.arange(3 * sites)
            rows = jnp.append(rows, own)
            columns = jnp.append(columns, own)
            couplings = jnp.append(couplings, jnp.repeat(penalty, 3))
            shift = -0.75 * penalty.sum()

        def in_chart(z: jax.Array) -> Any:
            moved = list(args)
            moved[argnums] = _rotated(q, z)
            return arguments.call_on_copies(log_psi, moved, kwargs)

        entries = -couplings / 4  # S = -(i/2) d/dz
        weights = _weights(rows, columns, entries, sites)
        transform = forward_laplacian(in_chart, weights=weights, has_aux=has_aux, kernels=kernels)
        out = transform(jnp.zeros((sites, 3), dtype))
        jet = out[0] if has_aux else out
        inputs.check_log_psi(jet.value, may_be_vector=False)
        gradient = jet.jacobian.ravel().astype(jnp.promote_types(q.dtype, jet.value.dtype))
        square = jnp.sum(entries.astype(gradient.dtype) * gradient[rows] * gradient[columns])
        energy = square + (jet.laplacian + jnp.asarray(shift, jet.value.dtype)).astype(gradient.dtype)
        if field is not None:
            h = _coefficient("field", field, [(3,), (1, 3), (sites, 3)], dtype)
            energy -= 0.5j * jnp.sum(h.ravel().astype(gradient.dtype) * gradient)
        energy = inputs.nan_unless(is_valid, energy)
        return (energy, out[1]) if has_aux else energy

    return functools.update_wrapper(energy_of, log_psi, updated=())
