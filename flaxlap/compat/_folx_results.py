"""Results with the attributes that folx's have. The Jacobian is always dense."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def with_rows(data: jax.Array, count: int) -> jax.Array:
    """Adds rows of zeros to a Jacobian. folx leaves out the last inputs where nothing depends on them."""
    return jnp.pad(data, [(0, count - len(data))] + [(0, 0)] * (data.ndim - 1))


class DenseJacobian(NamedTuple):
    """Stands in for `folx.api.FwdJacobian`."""

    data: jax.Array  # The first axis runs over the elements of all inputs.
    x0_idx: None = None  # Here folx keeps the inputs of a sparse Jacobian.

    @classmethod
    def from_dense(cls, array: jax.Array) -> "DenseJacobian":
        return cls(array)

    @property
    def dense_array(self) -> jax.Array:
        return self.data

    @property
    def dense_or_sparse(self) -> jax.Array:
        return self.data

    @property
    def as_dense(self) -> "DenseJacobian":
        return self

    @property
    def weak(self) -> bool:
        """This is folx's word for sparse."""
        return False

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        return self.data.shape[1:]

    @property
    def max_n(self) -> int:
        return len(self.data)

    @property
    def unique_idx(self) -> np.ndarray:
        return np.arange(len(self.data))

    @property
    def mask(self) -> np.ndarray:
        """The input that each entry belongs to."""
        return np.indices(self.data.shape, np.int32)[0]

    def construct_jac_for(self, idx: Any) -> jax.Array:
        """Returns the rows of the given inputs, or all for None. An empty choice gives one row of zeros."""
        if idx is None:
            return self.data
        return self.data[idx] if len(idx) else with_rows(self.data[:0], 1)

    @property
    def real(self) -> "DenseJacobian":
        return DenseJacobian(self.data.real)

    @property
    def imag(self) -> "DenseJacobian":
        return DenseJacobian(self.data.imag)

    def conj(self) -> "DenseJacobian":
        return DenseJacobian(self.data.conj())

    def astype(self, dtype: DTypeLike) -> "DenseJacobian":
        return DenseJacobian(self.data.astype(dtype))

    def __add__(self, other: "DenseJacobian") -> "DenseJacobian":  # type: ignore[override]
        count = max(len(self.data), len(other.dense_array))
        return DenseJacobian(with_rows(self.data, count) + with_rows(other.dense_array, count))


class Result(NamedTuple):
    """Stands in for `folx.api.FwdLaplArray`: one output, with its Jacobian and its Laplacian."""

    x: jax.Array
    jacobian: DenseJacobian
    laplacian: jax.Array

    def _map(self, fn: Callable[[jax.Array], jax.Array]) -> "Result":
        """Applies a linear function to the value and to both derivatives."""
        return jax.tree.map(fn, self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def size(self) -> int:
        return self.x.size

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    @property
    def dense(self) -> "Result":
        return self

    @property
    def dense_jacobian(self) -> jax.Array:
        return self.jacobian.data

    @property
    def is_jacobian_weak(self) -> bool:
        return self.jacobian.weak

    @property
    def jacobian_mask(self) -> np.ndarray:
        return self.jacobian.mask

    @property
    def real(self) -> "Result":
        return self._map(jnp.real)

    @property
    def imag(self) -> "Result":
        return self._map(jnp.imag)

    def conj(self) -> "Result":
        return self._map(jnp.conj)

    def astype(self, dtype: DTypeLike) -> "Result | jax.Array":
        """Integers and booleans have no derivatives, so a conversion to them gives a plain array."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            return self.x.astype(dtype)
        return self._map(lambda part: part.astype(dtype))
