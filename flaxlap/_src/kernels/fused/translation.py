"""From the jaxpr of one sample to a graph of rows."""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Literal, Var

from flaxlap._src import programs
from flaxlap._src.kernels.fused.primitives import MOVES, Elementwise
from flaxlap._src.kernels.fused.rows import (
    Block,
    Elements,
    Inexpressible,
    Layout,
    Results,
    Row,
    Rows,
    View,
    block_of,
    is_in_rows,
)
from flaxlap._src.kernels.fused.strided import Strided
from flaxlap._src.versions import Equation, Jaxpr

_MAX_ELEMENTS = 1 << 24
_MAX_SPELLED_PRODUCT = 1 << 14  # multiply-adds, of a product that runs as elementwise code
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "reduce_sum")  # if they keep the size
_EXTREMES = {"reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}


def knows(name: str) -> bool:
    others = ("bitcast_convert_type", "convert_element_type", "dot_general", "reduce_sum", *_EXTREMES)
    return name in MOVES or name in _VIEWS or name in others or Elementwise.has(name)


def is_view(eqn: Equation) -> bool:
    """Whether the result has each element of the operand once."""
    return eqn.primitive.name in _VIEWS and eqn.invars[0].aval.size == eqn.outvars[0].aval.size


def _order_of_axes(view: Equation) -> Sequence[int]:
    """A view is a transposition and then a reshape. Returns the order of that transposition."""
    if view.primitive.name == "broadcast_in_dim":
        return np.argsort(view.params["broadcast_dimensions"]).tolist()
    if view.primitive.name == "transpose":
        return list(view.params["permutation"])
    if view.primitive.name == "reshape" and view.params["dimensions"]:
        return list(view.params["dimensions"])
    return list(range(view.invars[0].aval.ndim))


def _viewed(view: Equation, x: View) -> View:
    return x.transpose(_order_of_axes(view)).reshape(view.outvars[0].aval.shape)


def _before_view(view: Equation, x: View) -> View:
    """The inverse of `_viewed`."""
    order, shape = _order_of_axes(view), view.invars[0].aval.shape
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _grouped(x: View, *groups: Sequence[int]) -> View:
    """x with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _others(x: View, *groups: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if not any(axis in group for group in groups)]


def _feature_axis(*arrays: Elements) -> int:
    """The longest axis that runs along a row in one of the arrays, or else the last."""
    shape = arrays[0].shape
    along = [
        axis
        for axis, size in enumerate(shape)
        if size > 1
        and any(x[(0,) * axis + (1,) + (0,) * (x.ndim - axis - 1)] - x.flat[0] == 1 for x in arrays)
    ]
    return max(along, key=lambda axis: (shape[axis], axis), default=len(shape) - 1)


def _factors(eqn: Equation, left: View, right: View) -> list[View]:
    """The operands of a dot_general, as [batch, free, contracted]."""
    sides = zip((left, right), *eqn.params["dimension_numbers"])
    return [_grouped(x, batch, _others(x, batch, inner), inner) for x, inner, batch in sides]


class _Translation:
    def __init__(self, dtype: np.dtype) -> None:
        self.rows, self.results, self._dtype = Rows(), Results([], [], []), dtype

    def apply(self, eqn: Equation, views: list[View]) -> Sequence[View]:
        name, out = eqn.primitive.name, eqn.outvars[0].aval
        if not knows(name) or not programs.is_jax_primitive(eqn.primitive):
            raise Inexpressible(f"the primitive {name}")
        if not all(0 < var.aval.size <= _MAX_ELEMENTS for var in eqn.outvars):
            raise Inexpressible("an array that is empty or very large")
        if is_view(eqn) and out.dtype in (self._dtype, bool):
            return [_viewed(eqn, views[0])]
        if name == "dot_general" and all(x.aval.dtype == self._dtype for x in [*eqn.invars, *eqn.outvars]):
            return [self._dot(*_factors(eqn, *views)).reshape(out.shape)]
        args = [np.asarray(x) for x in views]
        if name in MOVES and out.dtype in (self._dtype, bool):
            moved = MOVES[name](*args, **eqn.params)
            return list(map(np.asarray, moved if eqn.primitive.multiple_results else [moved]))
        if (bits := self._on_bits(eqn, args)) is not None:
            return [bits]
        if out.dtype not in (self._dtype, bool):
            raise Inexpressible(f"{name} in {out.dtype}")
        if name == "convert_element_type":
            return [self._map("ne", args[0], self.literal(0)) if out.dtype == bool else args[0]]
        if name == "dot_general":
            raise Inexpressible("a product of mixed dtypes")
        if name == "reduce_sum":
            return [self._sum(args[0], eqn.params["axes"]).reshape(out.shape)]
        if name in _EXTREMES:
            return [self._fold(_EXTREMES[name], args[0], eqn.params["axes"]).reshape(out.shape)]
        return [self._map(name, *args, **({"y": eqn.params["y"]} if name == "integer_pow" else {}))]

    def _on_bits(self, eqn: Equation, args: list[Elements]) -> Elements | None:
        """Integers hold only a float's bits, and may lose the low ones, as in JAX's derivative of erfc."""
        name, first, last = eqn.primitive.name, eqn.invars[0], eqn.invars[-1]
        before, after = first.aval.dtype, eqn.outvars[0].aval.dtype
        whole = np.dtype(f"i{self._dtype.itemsize}")
        if (
            name == "bitcast_convert_type"
            and {before, after} == {self._dtype, whole}
            and isinstance(first, Var)
        ):
            return args[0]
        if name == "and" and after == whole and isinstance(last, Literal) and math.frexp(last.val)[0] == -0.5:
            return self._map("clear_bits", args[0], self.literal(-last.val))
        if name == "bitcast_convert_type" or (before not in (self._dtype, bool) and isinstance(first, Var)):
            raise Inexpressible(f"{name} of {before}")
        return None

    def literal(self, value: float) -> Elements:
        return np.array(self.rows.constant(float(value)) << 32)

    def _map(self, name: str, *args: Elements, **params: int) -> Elements:
        arrays = np.broadcast_arrays(*(x[None] for x in args))
        axis = _feature_axis(*arrays)
        arrays = tuple(np.moveaxis(x, axis, -1) for x in arrays)
        width = arrays[0].shape[-1]
        math = Elementwise(self.rows, width)
        inputs = zip(*(self.rows.of(x.reshape(-1, width)) for x in arrays))
        out = self.rows.elements([math.apply(name, *rows, **params) for rows in inputs], width)
        return np.moveaxis(out.reshape(arrays[0].shape), -1, axis)[0, ...]

    def _sum(self, x: Elements, axes: Sequence[int]) -> Elements:
        if not axes:
            return x
        axis = _feature_axis(x)
        kept = _others(x, axes, [axis])
        lines = np.asarray(_grouped(x, kept, [other for other in axes if other != axis], [axis]))
        width = lines.shape[2]
        sums = [self.rows.sum(width, [(1.0, (row,)) for row in self.rows.of(part)]) for part in lines]
        if axis in axes:
            sums = (
                [self.rows.function("reduce", 1, self.rows.sized(row, width)) for row in sums]
                if width > 1
                else sums
            )
            return self.rows.elements(sums, 1)
        out = self.rows.elements(sums, width).reshape([*(x.shape[other] for other in kept), width])
        return np.moveaxis(out, -1, sum(other < axis for other in kept))

    def _fold(self, name: str, x: Elements, axes: Sequence[int]) -> Elements:
        x = np.asarray(_grouped(x, _others(x, axes), axes))
        while (size := x.shape[1]) > 1:
            x = self._map(name, x[:, : (size + 1) // 2], x[:, size // 2 :])
        return x

    def _matrix(self, x: View) -> Block | None:
        block = block_of(x)
        usable = block and self.rows.all[block.array].kind == "operand" and self.rows.shared[block.array]
        return block if usable else None

    def _times_shared(self, lines: View, other: View) -> Elements | None:
        """The product of two factors, if `other` holds matrices that all samples share."""
        matrices = [self._matrix(x.transpose([1, 0])) for x in other]
        if None in matrices or not all(map(is_in_rows, np.asarray(lines))):
            return None
        products = []
        for x, matrix in zip(np.asarray(lines), matrices):
            assert matrix
            products += [self.rows.product(row, matrix) for row in self.rows.of(x)]
        return self.rows.elements(products, other.shape[1]).reshape(len(lines), -1, other.shape[1])

    def _dot(self, left: View, right: View) -> Elements:
        product = self._times_shared(left, right)
        if product is not None:
            return product
        product = self._times_shared(right, left)
        if product is not None:
            return product.mT
        if math.prod(left.shape[1:]) * right.shape[1] > _MAX_SPELLED_PRODUCT:
            raise Inexpressible("a product of two matrices that both differ between samples")
        return self._sum(self._map("mul", np.asarray(left)[:, :, None], np.asarray(right)[:, None]), [3])

    def add_outer(self, eqn: Equation, args: list[View], places: View) -> bool:
        """Sums a dot_general over the samples as outer products, if it is such a sum."""
        left, right = (np.asarray(x).mT for x in _factors(eqn, *args))
        matrices = places.reshape([len(left), left.shape[2], right.shape[2]])
        blocks = [block for block in map(block_of, matrices) if block]
        if len(blocks) < len(left) or not all(map(is_in_rows, [*left, *right])):
            return False
        for block, a, b in zip(blocks, left, right):
            for pair in zip(self.rows.of(a), self.rows.of(b)):
                if 0 not in map(self.rows.value_of, pair):
                    first, second = map(self.rows.sized, pair, (block.rows, block.columns))
                    self.results.outers.append((block, first, second))
        return True

    def add_stores(self, result: int, x: Elements, places: Elements) -> None:
        gaps = np.flatnonzero(np.diff(places) != 1) + 1
        for start, piece in zip(places[[0, *gaps]].tolist(), np.split(x, gaps)):
            self.results.stores.extend(
                (result, run._replace(at=start + run.at)) for run in self.rows.runs(piece)
            )

    def add_totals(self, x: Elements, places: Elements) -> None:
        axis = _feature_axis(x[None])
        x, places = (np.moveaxis(y[None], axis, -1).reshape(-1, y[None].shape[axis]) for y in (x, places))
        for row, line in zip(self.rows.of(x), places):
            if not (block := block_of(line[None])):
                raise Inexpressible("a gradient with scattered elements")
            if self.rows.value_of(row) != 0:
                self.results.totals.append((block, self.rows.sized(row, len(line))))


def _places_of_sums(jaxpr: Jaxpr, summed: Sequence[bool]) -> tuple[dict[Var, list[View]], set[Var]]:
    """The places in the summed results to which variables are added, and the variables that are read."""
    places: dict[Var, list[View]] = {}
    read = set(programs.variables([var for var, is_sum in zip(jaxpr.jaxpr.outvars, summed) if not is_sum]))
    for i, var in enumerate(jaxpr.jaxpr.outvars):
        if summed[i] and not isinstance(var, Literal):
            places.setdefault(var, []).append(Strided.counting(i << 32, var.aval.shape))
    for eqn in reversed(jaxpr.jaxpr.eqns):
        out, inputs = eqn.outvars[0], programs.variables(eqn.invars)
        if out in places and out not in read and inputs == eqn.invars:
            if eqn.primitive.name == "add_any":
                for var in inputs:
                    places.setdefault(var, []).extend(places[out])
                del places[out]
            elif is_view(eqn):
                places.setdefault(inputs[0], []).extend(_before_view(eqn, x) for x in places.pop(out))
        if any(var in read or var in places for var in eqn.outvars):
            read.update(inputs)
    return places, read


def translate(
    jaxpr: Jaxpr, dtype: np.dtype, operands: Sequence[Layout], results: Sequence[Layout]
) -> tuple[Rows, Results]:
    state, summed = _Translation(dtype), [layout.is_common for layout in results]
    values: dict[Var, View] = {}
    for i, (var, layout) in enumerate(zip(jaxpr.jaxpr.invars, operands)):
        if var.aval.dtype not in (dtype, bool) or not 0 < layout.size <= _MAX_ELEMENTS:
            raise Inexpressible(f"an operand of type {var.aval.str_short()}")
        values[var] = layout.elements(
            state.rows.add(Row("operand", layout.size, operand=i), layout.is_common)
        )

    def value(atom: Var | Literal) -> View:
        if not isinstance(atom, Literal):
            return values[atom]
        return np.broadcast_to(state.literal(atom.val), np.shape(atom.val))

    places, read = _places_of_sums(jaxpr, summed)
    for eqn in jaxpr.jaxpr.eqns:
        out = eqn.outvars[0]
        if eqn.primitive.name == "dot_general" and out in places:
            places[out] = [x for x in places[out] if not state.add_outer(eqn, [*map(value, eqn.invars)], x)]
        if any(var in read or places.get(var) for var in eqn.outvars):
            values.update(zip(eqn.outvars, state.apply(eqn, [*map(value, eqn.invars)])))
    for var, targets in places.items():
        for target in targets:
            state.add_totals(np.asarray(values[var]), np.asarray(target))
    for i, atom in enumerate(jaxpr.jaxpr.outvars):
        if not summed[i]:
            state.add_stores(i, np.ravel(value(atom)), np.ravel(results[i].elements(0)))
        elif isinstance(atom, Literal):
            state.add_totals(np.asarray(value(atom)), np.array(i << 32))
    return state.rows, state.results
