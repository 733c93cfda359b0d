"""Finds the axes along which an operation treats each position on its own.

A Jacobian keeps its structure along those axes, whatever happens along the others.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax.extend.core import Literal

from flaxlap._src import programs, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.graph import Params

# A tie is one independent axis. It gives the number of that axis in each operand, and then in each result.
# An array that lacks the axis has None.
Tie = tuple[int | None, ...]

# The shapes of an equation's operands, followed by those of its results.
_Shapes = Sequence[Shape]


def _same_axes(shapes: _Shapes, axes: Iterable[int]) -> list[Tie]:
    """Ties axes that have the same number in every array. Scalar operands lack them."""
    ties: list[Tie] = []
    for axis in axes:
        ties.append(tuple(axis if axis < len(shape) else None for shape in shapes))
    return ties


def _all_but(shapes: _Shapes, *mixed: int) -> list[Tie]:
    """Ties all axes of the result except the `mixed` ones."""
    return _same_axes(shapes, _other_axes(shapes[-1], mixed))


def _other_axes(shape: Shape, excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in excluded]


def _dropping(shapes: _Shapes, dropped: Sequence[int]) -> list[Tie]:
    """Ties the axes of an operation that removes the `dropped` axes of its one operand."""
    result_count = len(shapes) - 1
    kept = _other_axes(shapes[0], dropped)
    return [(old, *[new] * result_count) for new, old in enumerate(kept)]


def _untouched(shapes: _Shapes, *changes: Sequence[bool]) -> list[Tie]:
    """Ties the axes that keep their size. Each list of `changes` flags further axes to leave out."""
    axes = []
    for axis, size in enumerate(shapes[-1]):
        keeps_size = size == shapes[0][axis]
        if keeps_size and not any(is_changed[axis] for is_changed in changes):
            axes.append(axis)
    return _same_axes(shapes, axes)


def _placement(shapes: _Shapes, params: Params) -> list[Tie]:
    have_one_shape = len(set(shapes)) == 1
    return _all_but(shapes) if have_one_shape else []


def _matrix_function(shapes: _Shapes, params: Params) -> list[Tie]:
    batch_rank = len(shapes[0]) - 2
    return _same_axes(shapes, range(batch_rank))


def _window(shapes: _Shapes, params: Params) -> list[Tie]:
    changes = []
    for name in ("window_dimensions", "window_strides", "base_dilation"):
        if name in params:
            changes.append([size != 1 for size in params[name]])
    is_padded = [any(padding) for padding in params["padding"]]
    return _untouched(shapes, *changes, is_padded)


def _dot(shapes: _Shapes, params: Params) -> list[Tie]:
    (left_summed, right_summed), (left_batch, right_batch) = params["dimension_numbers"]
    # The result has the batch axes first, then the left operand's free axes, and then the right one's.
    operand_axes: list[Tie] = list(zip(left_batch, right_batch))
    operand_axes += [(axis, None) for axis in _other_axes(shapes[0], (*left_summed, *left_batch))]
    operand_axes += [(None, axis) for axis in _other_axes(shapes[1], (*right_summed, *right_batch))]
    return [(*pair, result_axis) for result_axis, pair in enumerate(operand_axes)]


def _convolution(shapes: _Shapes, params: Params) -> list[Tie]:
    if params["batch_group_count"] != 1:
        return []
    # Each of these lists of axes starts with the batch axis.
    image_axes, _, result_axes = params["dimension_numbers"]
    return [(image_axes[0], None, result_axes[0])]


def _gather(shapes: _Shapes, params: Params) -> list[Tie]:
    """Ties the window axes that are taken whole, and the batching axes. The positions get no axis."""
    numbers = params["dimension_numbers"]
    operand_shape = shapes[0]
    result_shape = shapes[2]
    ties: list[Tie] = []

    window_axes = _other_axes(operand_shape, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for operand_axis, result_axis in zip(window_axes, numbers.offset_dims):
        if operand_shape[operand_axis] == result_shape[result_axis]:
            ties.append((operand_axis, None, result_axis))

    batch_axes = _other_axes(result_shape, numbers.offset_dims)
    for operand_axis, number in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        ties.append((operand_axis, None, batch_axes[number]))
    return ties


def _scatter(shapes: _Shapes, params: Params) -> list[Tie]:
    """Ties the window axes that are written whole, and the batching axes. The positions get no axis."""
    numbers = params["dimension_numbers"]
    operand_shape = shapes[0]
    update_shape = shapes[2]
    ties: list[Tie] = []

    window_axes = _other_axes(operand_shape, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for operand_axis, update_axis in zip(window_axes, numbers.update_window_dims):
        is_whole = operand_shape[operand_axis] == update_shape[update_axis]
        if is_whole and operand_axis not in numbers.scatter_dims_to_operand_dims:
            ties.append((operand_axis, None, update_axis, operand_axis))

    batch_axes = _other_axes(update_shape, numbers.update_window_dims)
    for operand_axis, number in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        ties.append((operand_axis, None, batch_axes[number], operand_axis))
    return ties


def _dynamic_update_slice(shapes: _Shapes, params: Params) -> list[Tie]:
    is_partly_updated = [size != update_size for size, update_size in zip(shapes[0], shapes[1])]
    return _untouched(shapes, is_partly_updated)


def _fft(shapes: _Shapes, params: Params) -> list[Tie]:
    batch_rank = len(shapes[0]) - len(params["fft_lengths"])
    return _same_axes(shapes, range(batch_rank))


def _pad(shapes: _Shapes, params: Params) -> list[Tie]:
    is_padded = [any(padding) for padding in params["padding_config"]]
    return _untouched(shapes, is_padded)


def _reshape(shapes: _Shapes, params: Params) -> list[Tie]:
    """Ties the axes that are neither merged nor split."""
    if params["dimensions"] is not None or 0 in shapes[0]:
        return []
    ties: list[Tie] = []
    for old_axes, new_axes in support.reshape_groups(shapes[0], shapes[-1]):
        if len(old_axes) == 1 and len(new_axes) == 1:
            ties.append((old_axes[0], new_axes[0]))
    return ties


def _stack(shapes: _Shapes, params: Params) -> list[Tie]:
    operand_count = len(shapes) - 1
    ties: list[Tie] = []
    for axis in range(len(shapes[0])):
        result_axis = axis if axis < params["axis"] else axis + 1
        ties.append((*[axis] * operand_count, result_axis))
    return ties


def _top_k(shapes: _Shapes, params: Params) -> list[Tie]:
    axis = params.get("axis", -1) % len(shapes[0])
    return _all_but(shapes, axis)


def _transpose(shapes: _Shapes, params: Params) -> list[Tie]:
    return [(old, new) for new, old in enumerate(params["permutation"])]


# This gives, by the name of a primitive, the function that finds its ties.
_TIES: dict[str, Callable[[_Shapes, Params], list[Tie]]] = {
    **dict.fromkeys(families.POINTWISE, lambda shapes, params: _all_but(shapes)),
    **dict.fromkeys(families.PLACEMENTS, _placement),
    **dict.fromkeys(families.REDUCTIONS, lambda shapes, params: _dropping(shapes, params["axes"])),
    **dict.fromkeys(families.CUMULATIVE, lambda shapes, params: _all_but(shapes, params["axis"])),
    **dict.fromkeys(families.MATRIX, _matrix_function),
    **dict.fromkeys(families.SCATTERS, _scatter),
    **dict.fromkeys(families.WINDOWS, _window),
    "broadcast_in_dim": lambda shapes, params: list(enumerate(params["broadcast_dimensions"])),
    "concatenate": lambda shapes, params: _all_but(shapes, params["dimension"]),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": lambda shapes, params: _untouched(shapes),
    "dynamic_update_slice": _dynamic_update_slice,
    "fft": _fft,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda shapes, params: _all_but(shapes, *params["dimensions"]),
    "slice": lambda shapes, params: _untouched(shapes),
    "sort": lambda shapes, params: _all_but(shapes, params["dimension"]),
    "split": lambda shapes, params: _all_but(shapes, params["axis"]),
    "squeeze": lambda shapes, params: _dropping(shapes, params["dimensions"]),
    "stack": _stack,
    "tile": lambda shapes, params: _untouched(shapes),
    "top_k": _top_k,
    "transpose": _transpose,
    "unstack": lambda shapes, params: _dropping(shapes, [params["axis"]]),
}


def communicates(eqn: versions.Equation) -> bool:
    """Tells whether the equation reads from other devices, or from other samples of a `vmap`."""
    if "axis_name" in eqn.params:
        return True
    has_named_axis = any(not isinstance(axis, (int, np.integer)) for axis in eqn.params.get("axes", ()))
    # `pvary` names mesh axes too, but only changes the type of its operand.
    return has_named_axis and eqn.primitive.name != "pvary"


def ties_of(eqn: versions.Equation) -> list[Tie]:
    """Returns the independent axes of an equation. An unknown primitive is taken to have none."""
    if eqn.primitive.name not in _TIES or not programs.is_jax_primitive(eqn.primitive):
        return []
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    return _TIES[eqn.primitive.name](shapes, eqn.params)


def whole_axes(eqn: versions.Equation) -> list[Tie]:
    """Returns the window axes that a gather or scatter takes whole. Arrays need not be stored along them."""
    ties = []
    for tie in ties_of(eqn):
        if tie[0] not in eqn.params["dimension_numbers"].operand_batching_dims:
            ties.append(tie)
    return ties


# To follow axes through a program, each gets a number as its label. A variable that depends on the inputs
# then maps the labels that are still independent to its axes. Any other variable has None.
_AxisOfLabel = dict[int, int]


def _labels_on_tie(tie: Tie, dependent: Sequence[tuple[int, _AxisOfLabel]]) -> list[int]:
    """Returns the labels that lie on this tie in all `dependent` operands, which come with their numbers."""
    _, first_axes = dependent[0]
    labels = []
    for label in first_axes:
        if all(label in axes and axes[label] == tie[operand] for operand, axes in dependent):
            labels.append(label)
    return labels


def propagate(eqn: versions.Equation, inputs: list[_AxisOfLabel | None]) -> list[_AxisOfLabel | None]:
    """Follows labelled axes from the operands of an equation to its results. Some operand must have them."""
    if calls.kind_of(eqn):
        return _propagate_through(calls.body_of(eqn), inputs)
    dependent = [(operand, axes) for operand, axes in enumerate(inputs) if axes is not None]
    outputs: list[_AxisOfLabel] = [{} for _ in eqn.outvars]
    for tie in ties_of(eqn):
        result_axes = tie[len(inputs) :]
        for label in _labels_on_tie(tie, dependent):
            for output, axis in zip(outputs, result_axes):
                if axis is not None:
                    output[label] = axis
    return list(outputs)


def _propagate_through(
    jaxpr: versions.Jaxpr, inputs: Sequence[_AxisOfLabel | None]
) -> list[_AxisOfLabel | None]:
    """Follows labelled axes from the inputs of a jaxpr to its outputs."""
    known: dict[versions.Atom, _AxisOfLabel | None] = dict(zip(jaxpr.jaxpr.invars, inputs))

    def read(variables: Sequence[versions.Atom]) -> list[_AxisOfLabel | None]:
        return [None if isinstance(var, Literal) else known.get(var) for var in variables]

    for eqn in jaxpr.jaxpr.eqns:
        operands = read(eqn.invars)
        if any(axes is not None for axes in operands):
            known.update(zip(eqn.outvars, propagate(eqn, operands)))
    return read(jaxpr.jaxpr.outvars)


def _possible_ties(shapes: _Shapes) -> list[tuple[int, ...]]:
    """Lines the shapes up at the front and at the back, and returns the axes of equal size other than 1."""
    rank = min(len(shape) for shape in shapes)
    lined_up = [(axis,) * len(shapes) for axis in range(rank)]
    for axis in range(rank):
        lined_up.append(tuple(len(shape) - rank + axis for shape in shapes))

    ties = []
    for tie in dict.fromkeys(lined_up):
        sizes = {shape[axis] for shape, axis in zip(shapes, tie)}
        if len(sizes) == 1 and sizes != {1}:
            ties.append(tie)
    return ties


def ties_through(jaxpr: versions.Jaxpr, constants: int = 0) -> list[Tie]:
    """Returns the independent axes of a whole jaxpr.

    Its first `constants` inputs are constant, and the ties leave them out. An output that does not depend on
    the other inputs has None in every tie.
    """
    possible = _possible_ties([aval.shape for aval in jaxpr.in_avals[constants:]])
    if not possible:
        return []
    # The label of each possible tie is its number in that list.
    inputs: list[_AxisOfLabel | None] = [None] * constants
    for axes_of_input in zip(*possible):
        inputs.append(dict(enumerate(axes_of_input)))
    outputs = _propagate_through(jaxpr, inputs)

    ties: list[Tie] = []
    for label, input_axes in enumerate(possible):
        if all(output is None or label in output for output in outputs):
            output_axes = [None if output is None else output[label] for output in outputs]
            ties.append((*input_axes, *output_axes))
    return ties
