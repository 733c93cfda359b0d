"""Rows that are polynomials in the rows of other arrays: an elementwise function of higher derivatives.

The derivative of a polynomial is one too, so the same GPU kernel serves the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.runtime.op import (
    Avals,
    Op,
    ResultsAndTangents,
    Site,
    Tangent,
    by_name,
    jvp_through,
    numbered_operands,
)


def reference(
    stops: jax.Array,  # [N], where the terms of each row of the result end
    factors: jax.Array,  # [T, D], rows of a, b and c, numbered through; a negative one stands for 1
    coefficients: jax.Array,  # [T]
    **sources: jax.Array,  # a, and maybe b and c, each [rows, P]
) -> tuple[jax.Array]:
    rows = jnp.concatenate([sources[name] for name in sorted(sources)])
    terms = coefficients[:, None] * jnp.where(factors[..., None] < 0, 1, rows[factors]).prod(1)
    owners = jnp.searchsorted(stops, jnp.arange(len(terms), dtype=stops.dtype), "right")
    return (jax.ops.segment_sum(terms, owners, len(stops)),)


def _shapes(size: int) -> dict[str, Shape]:
    return dict(stops=(4,), factors=(12, 3), coefficients=(12,), a=(2, size), b=(3, size), c=(2, size))


def _admissible(name: str, x: np.ndarray) -> np.ndarray:
    if name == "stops":
        return np.broadcast_to(np.array([2, 2, 7, 12], np.int32), x.shape)
    return (100 * x).astype(np.int32) % 8 - 1 if name == "factors" else x


polynomial = Op(
    "polynomial",
    ("stops", "factors", "coefficients", "a", "b", "c"),
    reference,
    accepts={"cuda": lambda shapes: True},
    has_run=lambda shapes: False,
    checks=[_shapes(36), _shapes(7)],
    admissible=_admissible,
)


class Monomial(NamedTuple):
    row: int  # of the result
    coefficient: float
    factors: tuple[tuple[int, int], ...]  # of each: an operand, and its row


class Polynomials(Op):
    """Of `count` operands, which like the result are [rows, *shape].

    `factored` is the same function in a form that suits XLA and the CPU's kernel better.
    """

    def __init__(
        self,
        monomials: Sequence[Monomial],
        rows: int,
        count: int,
        factored: Callable[..., Sequence[jax.Array]] | None = None,
    ) -> None:
        self._monomials, self._rows = sorted(monomials), rows
        plain = factored or (lambda *xs: self._by_table("xla", *xs))
        super().__init__("polynomials", numbered_operands(count), by_name(plain), {})

    def _by_table(self, kernels: str, *xs: jax.Array) -> tuple[jax.Array]:
        starts, terms = np.cumsum([0, *map(len, xs)]), self._monomials
        factors = np.full((len(terms), max((len(x.factors) for x in terms), default=1)), -1, np.int32)
        for own, term in zip(factors, terms):
            own[: len(term.factors)] = [starts[operand] + row for operand, row in term.factors]
        flat = [x.reshape(len(x), -1) for x in xs]
        (out,) = polynomial(
            kernels,
            stops=jnp.asarray(np.searchsorted([x.row for x in terms], range(self._rows), "right"), jnp.int32),
            factors=jnp.asarray(factors),
            coefficients=jnp.asarray([x.coefficient for x in terms], xs[0].dtype),
            **dict(zip("abc", flat if len(flat) <= 3 else [*flat[:2], jnp.concatenate(flat[2:])])),
        )
        return (out.reshape(self._rows, *xs[0].shape[1:]),)

    def refusal(self, site: Site, platform: str, avals: Avals) -> str | None:
        return None if platform in ("cuda", "rocm") else f"no {platform} kernel"

    def rewritten(self, site: Site, avals: Avals) -> Callable[..., Sequence[jax.Array]]:
        one = lambda **named: self._by_table(site.kernels, *named.values())
        return lambda *args: site.batched(one, *args)

    def jvp(
        self, site: Site, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
    ) -> ResultsAndTangents:
        if jax.default_backend() == "cpu":
            return jvp_through(site.reference, primals, tangents)
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
        places = {i: len(primals) + n for n, i in enumerate(moving)}
        monomials = [
            term._replace(factors=(*term.factors[:k], (places[i], row), *term.factors[k + 1 :]))
            for term in self._monomials
            for k, (i, row) in enumerate(term.factors)
            if i in moving
        ]
        return site(*primals), _apply(site, monomials, self._rows, *primals, *moving.values())

    def transpose(
        self, site: Site, cotangents: Sequence[Tangent], *args: jax.Array
    ) -> Sequence[jax.Array | None]:
        given = [i for i, x in enumerate(args) if not ad.is_undefined_primal(x)]
        operands = [*(args[i] for i in given), ad.instantiate_zeros(cotangents[0])]

        def pulled(linear: int) -> jax.Array:
            monomials = [
                Monomial(
                    row,
                    term.coefficient,
                    (*((given.index(j), r) for j, r in term.factors if j != linear), (len(given), term.row)),
                )
                for term in self._monomials
                for i, row in term.factors
                if i == linear
            ]
            shape, rank = args[linear].aval.shape, site.batch_rank
            (out,) = _apply(site, monomials, shape[rank], *operands)
            return out.sum([axis for axis in range(rank) if out.shape[axis] != shape[axis]], keepdims=True)

        return [None if i in given else pulled(i) for i in range(len(args))]


def _apply(site: Site, monomials: Sequence[Monomial], rows: int, *args: jax.Array) -> list[jax.Array]:
    op = Polynomials(monomials, rows, len(args))
    return Site(op, op.operands, site.kernels, site.batch_rank)(*args)
