"""The primitives that only move elements, and the elementwise ones in terms of rows."""

from collections.abc import Callable, Sequence

import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.rows import Elements, RowTable


def _broadcast(x: Elements, shape: Shape, broadcast_dimensions: Sequence[int], **_: object) -> Elements:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x: Elements, fill: Elements, padding_config: Sequence[tuple[int, int, int]]) -> Elements:
    for axis, (low, high, interior) in enumerate(padding_config):
        places = low + (interior + 1) * np.arange(x.shape[axis])
        size = places[-1] + 1 + high
        kept = (places >= 0) & (places < size)
        padded = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill)
        np.moveaxis(padded, axis, 0)[places[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = padded
    return x


def _slice(x: Elements, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Elements:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# Each takes a node's operands and parameters. The translation itself knows those that only make a view.
MOVES: dict[str, Callable[..., Elements | Sequence[Elements]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "optimization_barrier": lambda *xs: xs,
    "pad": _pad,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "tile": lambda x, reps: np.tile(x, reps),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}

_ARITHMETIC = ("div", "max", "min", "pow", "atan2")
_TESTS_AND_SIGNS = ("eq", "ne", "lt", "le", "select_n", "clear_bits", "abs", "sign", "is_finite")
_ROOTS = ("sqrt", "rsqrt")
_TRANSCENDENTAL = ("exp", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "erf", "erfc")
# The kernel has an instruction for each of these. Their order is that of `Function` in call.h.
FUNCTIONS = (*_ARITHMETIC, *_TESTS_AND_SIGNS, *_ROOTS, *_TRANSCENDENTAL)
# The values of these are loaded sooner than computed again.
COSTLY = frozenset(["pow", "atan2", *_TRANSCENDENTAL])


class Elementwise:
    """Adds the rows for elementwise primitives. Operands and results are numbers of rows.

    The method `_name_p` spells the primitive `name` by sums, products and `FUNCTIONS`.
    A truth value is 1 or 0.
    """

    def __init__(self, table: RowTable, width: int) -> None:
        self._table = table
        self._width = width
        self._one = table.constant(1.0)

    @classmethod
    def has(cls, name: str) -> bool:
        return name in FUNCTIONS or hasattr(cls, f"_{name}_p")

    def apply(self, name: str, *rows: int, **params: int) -> int:
        method = getattr(self, f"_{name}_p", None)
        if method:
            return int(method(*rows, **params))
        return self._table.function(name, self._width, *rows)

    def _add_p(self, a: int, b: int) -> int:
        return self._table.sum(self._width, [(1.0, (a,)), (1.0, (b,))])

    def _sub_p(self, a: int, b: int) -> int:
        return self._table.sum(self._width, [(1.0, (a,)), (-1.0, (b,))])

    def _mul_p(self, a: int, b: int, scale: float = 1.0) -> int:
        return self._table.sum(self._width, [(scale, (a, b))])

    def _neg_p(self, a: int) -> int:
        return self._mul_p(a, self._one, -1.0)

    def _div_p(self, a: int, b: int) -> int:
        divisor = self._table.value_of(b)
        # XLA multiplies by the inverse of a constant too.
        if divisor is not None and 1e-30 < abs(divisor) < 1e30:
            return self._mul_p(a, self._one, 1 / divisor)
        return self._table.function("div", self._width, a, b)

    def _square_p(self, a: int) -> int:
        return self._mul_p(a, a)

    def _one_minus_square_p(self, a: int) -> int:
        return self._mul_p(self._add_p(self._one, a), self._sub_p(self._one, a))

    def _integer_pow_p(self, a: int, y: int) -> int:
        if y < 0:
            return self._div_p(self._one, self._integer_pow_p(a, -y))
        even_power = self._square_p(self._integer_pow_p(a, y // 2)) if y > 1 else self._one
        return self._mul_p(even_power, a) if y % 2 else even_power

    def _fmuladd_p(self, a: int, b: int, c: int) -> int:
        return self._add_p(self._mul_p(a, b), c)

    def _polynomial_p(self, a: int, *coefficients: int) -> int:
        total = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self._fmuladd_p(total, a, coefficient)
        return total

    def _exp2_p(self, a: int) -> int:
        return self.apply("pow", self._table.constant(2.0), a)

    def _tan_p(self, a: int) -> int:
        return self._div_p(self.apply("sin", a), self.apply("cos", a))

    def _atan_p(self, a: int) -> int:
        return self.apply("atan2", a, self._one)

    def _half_of_exp(self, a: int, sign: float) -> int:
        """Returns exp(sign a) / 2, which is finite a little further than exp."""
        root = self.apply("exp", self._mul_p(a, self._one, sign / 2))
        # `abs` keeps the half from moving to the end of the product.
        return self._mul_p(self.apply("abs", self._mul_p(root, self._one, 0.5)), root)

    def _cosh_p(self, a: int) -> int:
        return self._add_p(self._half_of_exp(a, 1), self._half_of_exp(a, -1))

    def _sinh_p(self, a: int) -> int:
        return self._mul_p(self.apply("tanh", a), self._cosh_p(a))

    def _clamp_p(self, low: int, a: int, high: int) -> int:
        return self.apply("min", self.apply("max", low, a), high)

    def _select_n_p(self, which: int, *cases: int) -> int:
        known_case = self._table.value_of(which)
        if known_case is not None:
            return cases[int(known_case)]
        if len(set(cases)) == 1:
            return cases[0]
        return self._table.function("select_n", self._width, which, *cases)

    def _not_p(self, a: int) -> int:
        return self._sub_p(self._one, a)

    def _add_any_p(self, a: int, b: int) -> int:
        return self._add_p(a, b)

    def _and_p(self, a: int, b: int) -> int:
        return self._mul_p(a, b)

    def _or_p(self, a: int, b: int) -> int:
        return self.apply("max", a, b)

    def _xor_p(self, a: int, b: int) -> int:
        return self.apply("ne", a, b)

    def _gt_p(self, a: int, b: int) -> int:
        return self.apply("lt", b, a)

    def _ge_p(self, a: int, b: int) -> int:
        return self.apply("le", b, a)
