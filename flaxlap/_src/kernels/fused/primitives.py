"""The primitives that only move elements, and the elementwise ones in terms of rows."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.rows import Elements, Rows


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


# Each takes the equation's operands and parameters. The translation itself knows those that only make a view.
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

# In the order of `Function` in call.h.
FUNCTIONS = (
    *(
        "div",
        "max",
        "min",
        "pow",
        "atan2",
        "eq",
        "ne",
        "lt",
        "le",
        "select_n",
        "clear_bits",
        "abs",
        "sign",
        "is_finite",
    ),
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "erf", "erfc"),
)
# Those whose value is loaded sooner than computed again.
COSTLY = frozenset(["pow", "atan2", *FUNCTIONS[FUNCTIONS.index("exp") :]])


class Elementwise:
    """A method for each elementwise primitive that is not in FUNCTIONS. A truth value is 1 or 0."""

    def __init__(self, rows: Rows, width: int) -> None:
        self._rows, self._width = rows, width
        self._one = rows.constant(1.0)

    @classmethod
    def has(cls, name: str) -> bool:
        return name in FUNCTIONS or hasattr(cls, f"_{name}_p")

    def apply(self, name: str, *rows: int, **params: int) -> int:
        if method := getattr(self, f"_{name}_p", None):
            return int(method(*rows, **params))
        return self._rows.function(name, self._width, *rows)

    def _add_p(self, a: int, b: int) -> int:
        return self._rows.sum(self._width, [(1.0, (a,)), (1.0, (b,))])

    def _sub_p(self, a: int, b: int) -> int:
        return self._rows.sum(self._width, [(1.0, (a,)), (-1.0, (b,))])

    def _mul_p(self, a: int, b: int, scale: float = 1.0) -> int:
        return self._rows.sum(self._width, [(scale, (a, b))])

    def _neg_p(self, a: int) -> int:
        return self._mul_p(a, self._one, -1.0)

    def _div_p(self, a: int, b: int) -> int:
        if 1e-30 < abs(value := self._rows.value_of(b) or 0) < 1e30:  # as XLA does
            return self._mul_p(a, self._one, 1 / value)
        return self._rows.function("div", self._width, a, b)

    def _square_p(self, a: int) -> int:
        return self._mul_p(a, a)

    def _one_minus_square_p(self, a: int) -> int:
        return self._mul_p(self._add_p(self._one, a), self._sub_p(self._one, a))

    def _integer_pow_p(self, a: int, y: int) -> int:
        if y < 0:
            return self._div_p(self._one, self._integer_pow_p(a, -y))
        half = self._square_p(self._integer_pow_p(a, y // 2)) if y > 1 else self._one
        return self._mul_p(half, a) if y % 2 else half

    def _fmuladd_p(self, a: int, b: int, c: int) -> int:
        return self._add_p(self._mul_p(a, b), c)

    def _polynomial_p(self, a: int, *coefficients: int) -> int:
        return functools.reduce(lambda total, c: self._fmuladd_p(total, a, c), reversed(coefficients))

    def _exp2_p(self, a: int) -> int:
        return self.apply("pow", self._rows.constant(2.0), a)

    def _tan_p(self, a: int) -> int:
        return self._div_p(self.apply("sin", a), self.apply("cos", a))

    def _atan_p(self, a: int) -> int:
        return self.apply("atan2", a, self._one)

    def _halves_of_exp(self, a: int, sign: float) -> int:
        """exp(sign a) / 2, which is finite a little further than exp."""
        root = self.apply("exp", self._mul_p(a, self._one, sign / 2))
        # `abs` keeps the half from moving to the end of the product.
        return self._mul_p(self.apply("abs", self._mul_p(root, self._one, 0.5)), root)

    def _cosh_p(self, a: int) -> int:
        return self._add_p(self._halves_of_exp(a, 1), self._halves_of_exp(a, -1))

    def _sinh_p(self, a: int) -> int:
        return self._mul_p(self.apply("tanh", a), self._cosh_p(a))

    def _clamp_p(self, low: int, a: int, high: int) -> int:
        return self.apply("min", self.apply("max", low, a), high)

    def _select_n_p(self, which: int, *cases: int) -> int:
        if (value := self._rows.value_of(which)) is not None or len(set(cases)) == 1:
            return cases[int(value or 0)]
        return self._rows.function("select_n", self._width, which, *cases)

    def _not_p(self, a: int) -> int:
        return self._sub_p(self._one, a)

    _add_any_p, _and_p = _add_p, _mul_p
    _or_p = functools.partialmethod(apply, "max")
    _xor_p = functools.partialmethod(apply, "ne")

    def _gt_p(self, a: int, b: int) -> int:
        return self.apply("lt", b, a)

    def _ge_p(self, a: int, b: int) -> int:
        return self.apply("le", b, a)
