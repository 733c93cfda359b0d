"""Translates the graph of one sample to a table of rows."""

import collections
import math
from collections.abc import Container, Sequence

import numpy as np

from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.kernels.fused.primitives import MOVES, Elementwise
from flaxlap._src.kernels.fused.rows import (
    ROW_STEP,
    Deliveries,
    Elements,
    OuterTotal,
    RowRecipe,
    RowTable,
    SampleLayout,
    Store,
    Submatrix,
    Total,
    Untranslatable,
    View,
    as_submatrix,
    is_in_rows,
)
from flaxlap._src.kernels.fused.strided import Strided

_MAX_ELEMENTS = 1 << 24
# A product in which no matrix is shared runs as elementwise code, up to this many multiply-adds.
_MAX_ELEMENTWISE_PRODUCT = 1 << 14
# These primitives only make a view if they keep the size.
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "reduce_sum")
# These reductions repeat an elementwise function. Truth values are 0 and 1.
_EXTREMES = {"reduce_max": "max", "reduce_min": "min", "reduce_or": "max", "reduce_and": "min"}
_OTHERS = ("bitcast_convert_type", "convert_element_type", "dot_general")


def knows(name: str) -> bool:
    """Tells whether the kernel can run the primitive of this name, at least for some types."""
    return name in MOVES or name in _VIEWS or name in _EXTREMES or name in _OTHERS or Elementwise.has(name)


def is_literal(x: Value, constants: Container[Value]) -> bool:
    """Tells whether `x` is one of a graph's `constants`, and a single known number."""
    return x in constants and not x.ndim and x.constant is not None


def is_view(node: Node) -> bool:
    """Tells whether the result has each element of the operand once."""
    return node.name in _VIEWS and node.operands[0].size == node.results[0].size


def _order_of_axes(view: Node) -> Sequence[int]:
    """A view is a transposition and then a reshape. Returns the order of that transposition."""
    if view.name == "broadcast_in_dim":
        return np.argsort(view.params["broadcast_dimensions"]).tolist()
    if view.name == "transpose":
        return list(view.params["permutation"])
    if view.name == "reshape" and view.params["dimensions"]:
        return list(view.params["dimensions"])
    return list(range(view.operands[0].ndim))


def _apply_view(view: Node, x: View) -> View:
    return x.transpose(_order_of_axes(view)).reshape(view.results[0].shape)


def _undo_view(view: Node, x: View) -> View:
    order = _order_of_axes(view)
    transposed_shape = [view.operands[0].shape[axis] for axis in order]
    return x.reshape(transposed_shape).transpose(np.argsort(order).tolist())


def _grouped(x: View, *groups: Sequence[int]) -> View:
    """Returns `x` with one axis for each group of its axes."""
    order: list[int] = []
    sizes = []
    for group in groups:
        order += group
        sizes.append(math.prod(x.shape[axis] for axis in group))
    return x.transpose(order).reshape(sizes)


def _other_axes(x: View, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _runs_along_a_row(x: Elements, axis: int) -> bool:
    """Tells whether the first step along this axis leads to the next column of a row."""
    second = tuple(int(other == axis) for other in range(x.ndim))
    return x.shape[axis] > 1 and x[second] - x.flat[0] == 1


def _feature_axis(*arrays: Elements) -> int:
    """Returns the longest axis that runs along a row in one of the arrays, or else the last axis."""
    shape = arrays[0].shape
    candidates = []
    for axis in range(len(shape)):
        if any(_runs_along_a_row(x, axis) for x in arrays):
            candidates.append(axis)
    return max(candidates, key=lambda axis: (shape[axis], axis), default=len(shape) - 1)


def _factors(dot: Node, operands: Sequence[View]) -> list[View]:
    """Lays out each operand of a dot_general as [batch, free, contracted]."""
    factors = []
    for x, contracted, batch in zip(operands, *dot.params["dimension_numbers"]):
        free = _other_axes(x, [*batch, *contracted])
        factors.append(_grouped(x, batch, free, contracted))
    return factors


class _Translation:
    """Adds rows to a table for the nodes of one graph, and lists how they reach the results."""

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        self.table = RowTable()
        self.deliveries = Deliveries([], [], [])
        self._literals = graph.constants
        self._dtype = dtype
        self._dtypes = (dtype, np.dtype(bool))  # The kernel holds both as floats.

    def operand(self, position: int, x: Value, layout: SampleLayout) -> View:
        if x.dtype not in self._dtypes or not 0 < layout.size <= _MAX_ELEMENTS:
            raise Untranslatable(f"an operand of type {x.aval.str_short()}")
        row = self.table.add(RowRecipe("operand", layout.size, operand=position), layout.is_common)
        return layout.elements(row)

    def literal(self, number: object) -> Elements:
        array = np.asarray(number)
        if np.iscomplexobj(array):
            raise Untranslatable("a complex number")
        return np.array(self.table.constant(float(array)) * ROW_STEP)

    def apply(self, node: Node, views: list[View]) -> Sequence[View]:
        """Returns the elements of a node's results, from those of its operands."""
        name = node.name
        result = node.results[0]
        if not knows(name):
            raise Untranslatable(f"the primitive {node.plain_name}")
        if not all(0 < x.size <= _MAX_ELEMENTS for x in node.results):
            raise Untranslatable("an array that is empty or very large")
        if is_view(node) and result.dtype in self._dtypes:
            return [_apply_view(node, views[0])]
        if name == "dot_general" and all(x.dtype == self._dtype for x in [*node.operands, result]):
            return [self._dot(*_factors(node, views)).reshape(result.shape)]

        args = [np.asarray(x) for x in views]
        if name in MOVES and result.dtype in self._dtypes:
            moved = MOVES[name](*args, **node.params)
            if node.source.equation.primitive.multiple_results:
                return [np.asarray(x) for x in moved]
            return [np.asarray(moved)]
        bits = self._on_bits(node, args)
        if bits is not None:
            return [bits]
        if result.dtype not in self._dtypes:
            raise Untranslatable(f"{name} in {result.dtype}")
        return [self._arithmetic(node, args)]

    def _arithmetic(self, node: Node, args: list[Elements]) -> Elements:
        name = node.name
        result = node.results[0]
        if name == "dot_general":
            raise Untranslatable("a product of mixed dtypes")
        if name == "convert_element_type":
            return self._map("ne", args[0], self.literal(0)) if result.dtype == bool else args[0]
        if name == "reduce_sum":
            return self._sum(args[0], node.params["axes"]).reshape(result.shape)
        if name in _EXTREMES:
            return self._fold(_EXTREMES[name], args[0], node.params["axes"]).reshape(result.shape)
        if name == "integer_pow":
            return self._map(name, *args, y=node.params["y"])
        return self._map(name, *args)

    def _on_bits(self, node: Node, args: list[Elements]) -> Elements | None:
        """Translates the few steps on integers that the kernel knows, and refuses all others.

        An integer may hold the bits of a float and lose the low ones, as in JAX's derivative of erfc. The
        result is None for a node that reads no integers.
        """
        first = node.operands[0]
        last = node.operands[-1]
        result_dtype = node.results[0].dtype
        bits_dtype = np.dtype(f"i{self._dtype.itemsize}")
        is_computed = first not in self._literals
        if node.name == "bitcast_convert_type":
            if is_computed and {first.dtype, result_dtype} == {self._dtype, bits_dtype}:
                return args[0]
            raise Untranslatable(f"{node.name} of {first.dtype}")
        if node.name == "and" and result_dtype == bits_dtype and last in self._literals:
            # A mask that clears the low bits is a negative power of two.
            mask = int(self._literals[last])
            mantissa, _ = math.frexp(mask)
            if mantissa == -0.5:
                return self._map("clear_bits", args[0], self.literal(-mask))
        if is_computed and first.dtype not in self._dtypes:
            raise Untranslatable(f"{node.name} of {first.dtype}")
        return None

    def _map(self, name: str, *args: Elements, **params: int) -> Elements:
        """Applies an elementwise primitive, row by row."""
        # The new axis gives a scalar something to run along.
        arrays = np.broadcast_arrays(*(x[None] for x in args))
        axis = _feature_axis(*arrays)
        arrays = tuple(np.moveaxis(x, axis, -1) for x in arrays)
        shape = arrays[0].shape
        width = shape[-1]

        elementwise = Elementwise(self.table, width)
        rows_of_args = [self.table.rows_of(x.reshape(-1, width)) for x in arrays]
        rows = [elementwise.apply(name, *inputs, **params) for inputs in zip(*rows_of_args)]
        result = self.table.elements(rows, width).reshape(shape)
        return np.moveaxis(result, -1, axis)[0, ...]

    def _sum(self, x: Elements, axes: Sequence[int]) -> Elements:
        """Adds whole rows, and then the columns of each sum if the features are summed too."""
        if not axes:
            return x
        feature_axis = _feature_axis(x)
        width = x.shape[feature_axis]
        kept_axes = _other_axes(x, [*axes, feature_axis])
        summed_axes = [axis for axis in axes if axis != feature_axis]
        sums = []
        for lines in np.asarray(_grouped(x, kept_axes, summed_axes, [feature_axis])):
            summands = [(1.0, (row,)) for row in self.table.rows_of(lines)]
            sums.append(self.table.sum(width, summands))

        if feature_axis in axes:
            if width > 1:
                sums = [self.table.function("reduce", 1, self.table.sized(row, width)) for row in sums]
            return self.table.elements(sums, 1)
        kept_shape = [x.shape[axis] for axis in kept_axes]
        result = self.table.elements(sums, width).reshape([*kept_shape, width])
        axes_before_features = sum(axis < feature_axis for axis in kept_axes)
        return np.moveaxis(result, -1, axes_before_features)

    def _fold(self, name: str, x: Elements, axes: Sequence[int]) -> Elements:
        """Reduces by a maximum or a minimum of halves. It does no harm that the halves may overlap."""
        x = np.asarray(_grouped(x, _other_axes(x, axes), axes))
        while x.shape[1] > 1:
            size = x.shape[1]
            x = self._map(name, x[:, : (size + 1) // 2], x[:, size // 2 :])
        return x

    def _shared_matrix(self, x: View) -> Submatrix | None:
        """Describes `x` if it is a matrix within an operand that all samples share."""
        matrix = as_submatrix(x)
        if matrix is None:
            return None
        is_operand = self.table.recipes[matrix.array].kind == "operand"
        return matrix if is_operand and self.table.shared[matrix.array] else None

    def _times_shared(self, factor: View, other: View) -> Elements | None:
        """Returns the product of two factors, if `other` holds matrices that all samples share."""
        matrices = []
        for x in other:
            matrix = self._shared_matrix(x.transpose([1, 0]))
            if matrix is None:
                return None
            matrices.append(matrix)
        batch_of_lines = np.asarray(factor)
        if not all(map(is_in_rows, batch_of_lines)):
            return None

        products = []
        for lines, matrix in zip(batch_of_lines, matrices):
            products += [self.table.product(row, matrix) for row in self.table.rows_of(lines)]
        columns = other.shape[1]
        return self.table.elements(products, columns).reshape(len(factor), -1, columns)

    def _dot(self, left: View, right: View) -> Elements:
        product = self._times_shared(left, right)
        if product is not None:
            return product
        product = self._times_shared(right, left)
        if product is not None:
            return product.mT
        if math.prod(left.shape[1:]) * right.shape[1] > _MAX_ELEMENTWISE_PRODUCT:
            raise Untranslatable("a product of two matrices that both differ between samples")
        products = self._map("mul", np.asarray(left)[:, :, None], np.asarray(right)[:, None])
        return self._sum(products, [3])

    def add_outer_totals(self, dot: Node, operands: list[View], places: View) -> bool:
        """Sums a dot_general over the samples as outer products. Returns whether that was possible.

        This is how a weight's gradient is summed without being formed for each sample.
        """
        left, right = (np.asarray(x).mT for x in _factors(dot, operands))
        targets = []
        for matrix in places.reshape([len(left), left.shape[2], right.shape[2]]):
            target = as_submatrix(matrix)
            if target is None:
                return False
            targets.append(target)
        if not all(map(is_in_rows, [*left, *right])):
            return False

        table = self.table
        for target, left_lines, right_lines in zip(targets, left, right):
            for left_row, right_row in zip(table.rows_of(left_lines), table.rows_of(right_lines)):
                if table.value_of(left_row) == 0 or table.value_of(right_row) == 0:
                    continue
                sized_rows = table.sized(left_row, target.rows), table.sized(right_row, target.columns)
                self.deliveries.outers.append(OuterTotal(target, *sized_rows))
        return True

    def add_totals(self, x: Elements, places: Elements) -> None:
        """Sums `x` over the samples, into the given places of the results."""
        x = x[None]
        places = places[None]
        axis = _feature_axis(x)
        width = x.shape[axis]
        rows = self.table.rows_of(np.moveaxis(x, axis, -1).reshape(-1, width))
        for row, line in zip(rows, np.moveaxis(places, axis, -1).reshape(-1, width)):
            target = as_submatrix(line[None])
            if target is None:
                raise Untranslatable("a gradient with scattered elements")
            if self.table.value_of(row) != 0:
                self.deliveries.totals.append(Total(target, self.table.sized(row, width)))

    def add_stores(self, result: int, x: Elements, places: Elements) -> None:
        """Stores the vector `x` of each sample at the given places of a result."""
        gaps = np.flatnonzero(np.diff(places) != 1) + 1
        starts = places[[0, *gaps]].tolist()
        for start, piece in zip(starts, np.split(x, gaps)):
            for run in self.table.runs(piece):
                self.deliveries.stores.append(Store(result, run._replace(at=start + run.at)))


def _places_of_sums(
    graph: Graph, results: Sequence[SampleLayout]
) -> tuple[dict[Value, list[View]], set[Value]]:
    """Traces the results that are summed over the samples back through additions and views.

    Each summand can then be added to its result directly. Returns the places in the results to which values
    are added, and the values that something reads besides.
    """
    places: dict[Value, list[View]] = collections.defaultdict(list)
    read = set()
    for position, (x, layout) in enumerate(zip(graph.outputs, results)):
        if layout.is_common:
            places[x].append(Strided.counting(position * ROW_STEP, x.shape))
        else:
            read.add(x)

    for node in reversed(graph.nodes):
        result = node.results[0]
        is_only_summed = result in places and result not in read
        if is_only_summed and not any(x in graph.constants for x in node.operands):
            if node.name == "add_any":
                targets = places.pop(result)
                for x in node.operands:
                    places[x] += targets
            elif is_view(node):
                targets = places.pop(result)
                places[node.operands[0]] += [_undo_view(node, target) for target in targets]
        if any(x in read or x in places for x in node.results):
            read.update(node.operands)
    return dict(places), read


def translate(
    graph: Graph, dtype: np.dtype, operands: Sequence[SampleLayout], results: Sequence[SampleLayout]
) -> tuple[RowTable, Deliveries]:
    """Translates a graph whose constants are all literals."""
    translation = _Translation(graph, dtype)
    places, read = _places_of_sums(graph, results)

    def add_totals(x: Value, view: View) -> None:
        for target in places.pop(x, []):
            translation.add_totals(np.asarray(view), np.asarray(target))

    def apply(node: Node, views: list[View]) -> Sequence[View]:
        result = node.results[0]
        if node.name == "dot_general" and result in places:
            # Only the places that outer products cannot serve are left.
            places[result] = [x for x in places[result] if not translation.add_outer_totals(node, views, x)]
        if not any(x in read or places.get(x) for x in node.results):
            return [np.empty(0)] * len(node.results)  # Nothing will look at these.
        result_views = translation.apply(node, views)
        for x, view in zip(node.results, result_views):
            add_totals(x, view)
        return result_views

    inputs = []
    for position, (x, layout) in enumerate(zip(graph.inputs, operands)):
        inputs.append(translation.operand(position, x, layout))
        add_totals(x, inputs[-1])
    outputs = graph.evaluate(inputs, apply, translation.literal)
    for position, (x, view, layout) in enumerate(zip(graph.outputs, outputs, results)):
        if layout.is_common:
            add_totals(x, view)  # Only the places of a literal are left by now.
        else:
            translation.add_stores(position, np.ravel(view), np.ravel(layout.elements(0)))
    return translation.table, translation.deliveries
