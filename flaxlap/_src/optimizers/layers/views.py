"""Sees through what is done to a parameter on its way to a layer: moves, cuts, casts and rescaling."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from flaxlap._src.optimizers.layers.graph import Graph, Node, Value

_COPIES = ("convert_element_type", "copy", "copy_p", "sharding_constraint", "reshard", "pvary", "name")
# These keep every entry once.
REARRANGEMENTS = (*_COPIES, "transpose", "reshape", "squeeze")
MOVES = (*REARRANGEMENTS, "broadcast_in_dim", "rev", "slice", "split", "unstack", "dynamic_slice", "step")


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The array `source.ravel()[places + sum(table[index] for index, table in shifts)] ** power`."""

    source: Value
    places: np.ndarray
    axes: tuple[int | None, ...]  # the source's axis for each of its own, where that is plain
    shifts: tuple[tuple[Value, np.ndarray], ...] = ()
    power: int = 1
    route: tuple[Value, ...] = ()  # the results of the moves from the source

    @staticmethod
    def of(value: Value) -> "View":
        shape = value.aval.shape
        return View(value, np.arange(math.prod(shape)).reshape(shape), tuple(range(len(shape))))

    def broadcast_to(self, shape: tuple[int, ...]) -> "View":
        axes = (None,) * (len(shape) - len(self.axes)) + self.axes
        return dataclasses.replace(self, places=np.broadcast_to(self.places, shape), axes=axes)


def _picked(view: View, axis: int, index: Value) -> View | None:
    """One slice along `axis`, which stays with size 1."""
    first = view.places.take([0], axis)
    table = np.moveaxis(view.places - first, axis, 0).reshape(view.places.shape[axis], -1)
    if (table != table[:, :1]).any():
        return None
    shifts = (*view.shifts, (index, table[:, 0].copy())) if table.any() else view.shifts
    return dataclasses.replace(view, places=first, shifts=shifts)


def _moved(view: View, node: Node, result: Value) -> View | None:
    params, places, shape = node.eqn.params, view.places, result.aval.shape
    kept: list[int | None] = [*range(places.ndim)]
    match node.name:
        case "convert_element_type":
            before, after = node.inputs[0].aval.dtype, result.aval.dtype
            if not jnp.issubdtype(after, jnp.complexfloating if before.kind == "c" else jnp.inexact):
                return None
        case "transpose":
            places, kept = places.transpose(params["permutation"]), [*params["permutation"]]
        case "reshape":
            places, kept = places.transpose(params["dimensions"] or range(places.ndim)), [None] * len(shape)
        case "squeeze":
            kept = [a for a in kept if a not in params["dimensions"]]
        case "broadcast_in_dim":
            own = params["broadcast_dimensions"]
            kept = [own.index(a) if a in own else None for a in range(len(shape))]
            places = np.broadcast_to(
                places.reshape([1 if a is None else places.shape[a] for a in kept]), shape
            )
        case "rev":
            places = np.flip(places, params["dimensions"])
        case "slice":
            strides = params["strides"] or (1,) * len(shape)
            places = places[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "split":
            places = np.split(places, np.cumsum(params["sizes"]), params["axis"])[node.outputs.index(result)]
        case "unstack":
            places = places.take(node.outputs.index(result), params["axis"])
            del kept[params["axis"]]
        case "step" | "dynamic_slice":
            sizes = (1, *shape) if node.name == "step" else shape
            for axis, index in enumerate(node.inputs[1:]):
                if sizes[axis] != places.shape[axis]:
                    if sizes[axis] != 1 or not (picked := _picked(view, axis, index)):
                        return None
                    view = picked
            places, kept = view.places, kept[len(sizes) - len(shape) :]
    axes = tuple(None if a is None else view.axes[a] for a in kept)
    return dataclasses.replace(view, places=np.reshape(places, shape), axes=axes, route=(*view.route, result))


class Views:
    def __init__(self, graph: Graph) -> None:
        self.params = graph.params
        # What may be a view of a parameter, rescaled.
        self.near = {*graph.params}
        for node in graph.nodes:
            operands = node.inputs[: 2 if node.name == "mul" else node.name in (*MOVES, "div")]
            if not self.near.isdisjoint(operands):
                self.near.update(node.outputs)

    def factors(self, value: Value, depth: int = 32) -> list[View]:
        """Views whose product is `value`."""
        node, shape = value.node, value.aval.shape
        if node and depth and math.prod(shape):
            if node.name in MOVES:
                moved = [_moved(view, node, value) for view in self.factors(node.inputs[0], depth - 1)]
                if all(moved):
                    return [view for view in moved if view]
            elif node.name in ("mul", "div") and value in self.near:
                # Following both operands of a square would take exponential time.
                larger = max(node.inputs, key=lambda x: (x in self.near, x.aval.size))
                left, right = (
                    self.factors(x, depth - 1 if x is larger and i == node.inputs.index(x) else depth // 4)
                    for i, x in enumerate(node.inputs)
                )
                if node.name == "div":
                    right = [dataclasses.replace(view, power=-view.power) for view in right]
                return [view.broadcast_to(shape) for view in left + right]
        return [View.of(value)]

    def parameter(self, value: Value) -> tuple[View, list[View]] | None:
        """The view of a parameter that `value` is, and the smaller arrays that rescale it."""
        if value not in self.near or not value.aval.size:
            return None
        main, *scales = sorted(
            self.factors(value), key=lambda view: (-view.source.aval.size, view.source not in self.params)
        )
        is_parameter = main.source in self.params and main.power == 1
        return (main, scales) if is_parameter and all(s.source is not main.source for s in scales) else None
