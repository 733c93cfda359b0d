"""Nested autodiff in float64: what every rule and kernel is tested against."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import flaxlap
from flaxlap._src.algebra.operator import Operator


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def nested_autodiff(fn, x, matrix=None, reverse=False):
    flat, unravel = ravel_pytree(x)
    first = jax.jacrev if reverse else jax.jacfwd
    hessian = jax.jacfwd(first(lambda v: fn(unravel(v))))(flat)
    matrix = np.eye(flat.size) if matrix is None else (matrix + matrix.T) / 2
    laplacian = jax.tree.map(lambda h: jnp.einsum("...ab,ab->...", h, matrix.astype(h.dtype)), hessian)
    return flaxlap.Jet(fn(x), first(fn)(x), laplacian)


def by_nested_jvp(fn, operators, x):
    """`flaxlap.derivatives`, one monomial at a time."""
    flat, unravel = ravel_pytree(x)

    def along(directions, v):
        if not len(directions):
            return fn(unravel(v))
        return jax.jvp(lambda w: along(directions[1:], w), [v], [directions[0]])[1]

    parts = [[Operator.of(op).part(flag) for flag in (False, True)] for op in jax.tree.leaves(operators)]
    monomials, values = sorted({m for pair in parts for part in pair for m in part}), {}
    for order in {*map(len, monomials)}:
        own = [m for m in monomials if len(m) == order]
        stacked = jax.vmap(along, (0, None))(np.eye(flat.size, dtype=flat.dtype)[np.array(own, int)], flat)
        values |= {m: jax.tree.map(lambda y, i=i: y[i], stacked) for i, m in enumerate(own)}

    def total(real, imaginary):
        terms = [(float(c), m) for m, c in real.items()] + [(1j * float(c), m) for m, c in imaginary.items()]
        scaled = (jax.tree.map(lambda y, c=c: c * y, values[m]) for c, m in terms)
        return jax.tree.map(lambda zero, *ys: sum(ys, jnp.zeros_like(zero)), fn(x), *scaled)

    return jax.tree.structure(operators).unflatten(total(*pair) for pair in parts)


def assert_derivatives_match(fn, operators, x, rtol=1e-9, **options):
    ours = flaxlap.derivatives(fn, operators, **options)
    assert_close(*jax.jit(lambda x: (ours(x), by_nested_jvp(fn, operators, x)))(x), rtol)


def assert_close(actual, expected, rtol=1e-9):
    """Equal trees, shapes and dtypes; errors are relative to each leaf's largest entry, or to 1."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        a, b, name = np.asarray(a), np.asarray(b), jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        assert np.isfinite(b).all(), f"the oracle's {name} is not finite"
        np.testing.assert_allclose(a, b, rtol=0, atol=rtol * np.abs(b).max(initial=1), err_msg=name)


def assert_matches_oracle(fn, x, *, weights=None, matrix=None, reverse=False, rtol=1e-9, **options):
    """`matrix` is `weights` as a dense array; a square array serves as both."""
    matrix = weights if matrix is None else matrix
    ours = flaxlap.forward_laplacian(fn, weights=weights, **options)
    actual, expected = jax.jit(lambda x: (ours(x), nested_autodiff(fn, x, matrix, reverse)))(x)
    assert_close(actual, expected, rtol)


def size_of(x):
    return sum(np.size(leaf) for leaf in jax.tree.leaves(x))


def indefinite(x, seed=0):
    """A full, unsymmetric W for the input `x`."""
    return normal(seed, size_of(x), size_of(x))


def curved(x):
    """Gives each row a Jacobian that is full within the row, and a Laplacian."""
    return jnp.sin(x) + 0.3 * x * jnp.roll(x, 1, -1)
