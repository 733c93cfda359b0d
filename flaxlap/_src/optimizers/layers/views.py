"""Sees through what is done to a parameter on its way to a layer: moves, cuts, casts and rescaling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.optimizers.layers.graph import ModelGraph

_SCAN_SLICE = "<scanslice>"  # This is the name of a node whose form is `ScanSlice`.
_COPIES = ("convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard", "pvary", "name")
# These keep every entry once.
REARRANGEMENTS = (*_COPIES, "transpose", "reshape", "squeeze")
# These give nothing but entries of their first operand.
MOVES = (
    *REARRANGEMENTS,
    *("broadcast_in_dim", "rev", "slice", "split", "unstack", "dynamic_slice", _SCAN_SLICE),
)
# The search for a parameter goes back through at most this many nodes.
_DEPTH = 32


class Shift(NamedTuple):
    """An offset that is known only at run time: it is `table[index]`."""

    index_value: Value
    table: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The array `source.ravel()[places + the sum of the shifts] ** power`."""

    source: Value
    places: np.ndarray
    axes: tuple[int | None, ...]  # This gives the source's axis for each of the view's, where that is plain.
    shifts: tuple[Shift, ...] = ()
    power: int = 1
    route: tuple[Value, ...] = ()  # These are the results of the moves from the source, in order.

    @staticmethod
    def of(value: Value) -> "View":
        places = np.arange(math.prod(value.shape)).reshape(value.shape)
        return View(value, places, tuple(range(value.ndim)))

    def broadcast_to(self, shape: tuple[int, ...]) -> "View":
        axes = (None,) * (len(shape) - len(self.axes)) + self.axes
        return dataclasses.replace(self, places=np.broadcast_to(self.places, shape), axes=axes)


def _picked(view: View, axis: int, index: Value) -> View | None:
    """Takes one slice along `axis`, which stays with size 1. All entries must move alike with `index`."""
    first = view.places.take([0], axis)
    offsets = np.moveaxis(view.places - first, axis, 0).reshape(view.places.shape[axis], -1)
    if (offsets != offsets[:, :1]).any():
        return None
    shifts = view.shifts
    if offsets.any():
        shifts += (Shift(index, offsets[:, 0].copy()),)
    return dataclasses.replace(view, places=first, shifts=shifts)


def _sliced_at_run_time(view: View, starts: Sequence[Value], sizes: Sequence[int]) -> View | None:
    """Follows a slice that takes each axis either whole or at one traced position."""
    for axis, start in enumerate(starts):
        if sizes[axis] == view.places.shape[axis]:
            continue
        picked = _picked(view, axis, start) if sizes[axis] == 1 else None
        if picked is None:
            return None
        view = picked
    return view


def _loses_information(cast: Node) -> bool:
    """Tells whether a cast drops an imaginary part, or rounds to whole numbers."""
    is_complex = cast.operands[0].dtype.kind == "c"
    return not jnp.issubdtype(cast.results[0].dtype, jnp.complexfloating if is_complex else jnp.inexact)


def _moved(view: View, node: Node, result: Value) -> View | None:
    """Applies one of the `MOVES` to a view of its operand. Returns None if the result is no view."""
    params = node.params
    places = view.places
    shape = result.shape
    old_axes: list[int | None] = list(range(places.ndim))  # This gives the old axis for each new one.
    if node.name == "convert_element_type" and _loses_information(node):
        return None
    if node.name == "transpose":
        places = places.transpose(params["permutation"])
        old_axes = list(params["permutation"])
    elif node.name == "reshape":
        places = places.transpose(params["dimensions"] or range(places.ndim))
        old_axes = [None] * len(shape)
    elif node.name == "squeeze":
        old_axes = [axis for axis in old_axes if axis not in params["dimensions"]]
    elif node.name == "broadcast_in_dim":
        new_axes = params["broadcast_dimensions"]
        old_axes = [new_axes.index(axis) if axis in new_axes else None for axis in range(len(shape))]
        expanded_shape = [1 if axis is None else places.shape[axis] for axis in old_axes]
        places = np.broadcast_to(places.reshape(expanded_shape), shape)
    elif node.name == "rev":
        places = np.flip(places, params["dimensions"])
    elif node.name == "slice":
        strides = params["strides"] or (1,) * len(shape)
        places = places[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    elif node.name == "split":
        pieces = np.split(places, np.cumsum(params["sizes"]), params["axis"])
        places = pieces[node.results.index(result)]
    elif node.name == "unstack":
        places = places.take(node.results.index(result), params["axis"])
        del old_axes[params["axis"]]
    elif node.name in ("dynamic_slice", _SCAN_SLICE):
        sizes = shape
        if node.name == _SCAN_SLICE:
            sizes = (1, *shape)
            del old_axes[0]
        sliced = _sliced_at_run_time(view, node.operands[1:], sizes)
        if sliced is None:
            return None
        view = sliced
        places = sliced.places
    axes = tuple(None if axis is None else view.axes[axis] for axis in old_axes)
    return dataclasses.replace(view, places=np.reshape(places, shape), axes=axes, route=(*view.route, result))


def _operands_that_pass_through(node: Node) -> Sequence[Value]:
    """Returns the operands of which the node's results are views, perhaps rescaled."""
    if node.name == "mul":
        return node.operands
    return node.operands[:1] if node.name in MOVES or node.name == "div" else ()


class Views:
    """Finds the views in one graph."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        # Only these values can be rescaled views of a parameter.
        self._near_params = set(graph.params)
        for node in graph.nodes:
            if not self._near_params.isdisjoint(_operands_that_pass_through(node)):
                self._near_params.update(node.results)

    def _factors_of_product(self, node: Node, depth: int) -> list[View]:
        """Returns the factors of a `mul` or a `div`."""
        # Following both operands of a square equally far would take exponential time.
        likeliest = max(node.operands, key=lambda x: (x in self._near_params, x.size))
        depths = [depth // 4, depth // 4]
        depths[node.operands.index(likeliest)] = depth - 1
        left = self.factors(node.operands[0], depths[0])
        right = self.factors(node.operands[1], depths[1])
        if node.name == "div":
            right = [dataclasses.replace(view, power=-view.power) for view in right]
        return [view.broadcast_to(node.results[0].shape) for view in left + right]

    def factors(self, value: Value, depth: int = _DEPTH) -> list[View]:
        """Returns views whose product is `value`."""
        node = self.graph.producers.get(value)
        if node is None or depth == 0 or 0 in value.shape:
            return [View.of(value)]
        if node.name in MOVES:
            moved = [_moved(view, node, value) for view in self.factors(node.operands[0], depth - 1)]
            if all(moved):
                return [view for view in moved if view]
        elif node.name in ("mul", "div") and value in self._near_params:
            return self._factors_of_product(node, depth)
        return [View.of(value)]

    def has_factor(self, value: Value, param: Value) -> bool:
        """Tells whether `value` is a view of `param`, times anything."""
        return value in self._near_params and any(view.source is param for view in self.factors(value))

    def parameter(self, value: Value) -> tuple[View, list[View]] | None:
        """Returns the view of a parameter that `value` is, and the smaller arrays that rescale it."""
        if value not in self._near_params or not value.size:
            return None

        def largest_parameter_first(view: View) -> tuple[int, bool]:
            return -view.source.size, view.source not in self.graph.params

        main, *scales = sorted(self.factors(value), key=largest_parameter_first)
        is_parameter = main.source in self.graph.params and main.power == 1
        scales_itself = any(scale.source is main.source for scale in scales)
        return (main, scales) if is_parameter and not scales_itself else None
