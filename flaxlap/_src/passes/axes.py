"""Finds the axes along which an operation treats each position on its own.

A Jacobian keeps its structure along those axes, whatever happens along the others.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jax.extend.core import Literal

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.graph import Params

# One independent axis: its number in each operand, then in each result; None where it is missing.
Tie = tuple[int | None, ...]


def _same_axes(shapes: Sequence[Shape], axes: Iterable[int]) -> list[Tie]:
    return [tuple(axis if axis < len(shape) else None for shape in shapes) for axis in axes]


def _all_but(shapes: Sequence[Shape], *mixed: int) -> list[Tie]:
    return _same_axes(shapes, [axis for axis in range(len(shapes[-1])) if axis not in mixed])


def _dropping(shapes: Sequence[Shape], dropped: Sequence[int]) -> list[Tie]:
    kept = [axis for axis in range(len(shapes[0])) if axis not in dropped]
    return [(old, *[new] * (len(shapes) - 1)) for new, old in enumerate(kept)]


def _untouched(shapes: Sequence[Shape], *changes: Sequence[bool]) -> list[Tie]:
    """Ties the axes that keep their size, and at which each list of `changes` holds its default."""
    axes = [axis for axis, size in enumerate(shapes[-1]) if size == shapes[0][axis]]
    return _same_axes(shapes, [axis for axis in axes if not any(change[axis] for change in changes)])


def _window(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    names = ("window_dimensions", "window_strides", "base_dilation")
    sizes = [[n != 1 for n in p[name]] for name in names if name in p]
    return _untouched(shapes, *sizes, [any(pair) for pair in p["padding"]])


def _dot(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    (left_sum, right_sum), (left_batch, right_batch) = p["dimension_numbers"]
    pairs: list[Tie] = list(zip(left_batch, right_batch))
    pairs += [(a, None) for a in range(len(shapes[0])) if a not in (*left_sum, *left_batch)]
    pairs += [(None, a) for a in range(len(shapes[1])) if a not in (*right_sum, *right_batch)]
    return [(*pair, axis) for axis, pair in enumerate(pairs)]


def _convolution(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    image, _, out = p["dimension_numbers"]
    return [(image[0], None, out[0])] if p["batch_group_count"] == 1 else []


def _gather(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    numbers = p["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = zip([axis for axis in range(len(shapes[0])) if axis not in gone], numbers.offset_dims)
    ties: list[Tie] = [(old, None, new) for old, new in windows if shapes[0][old] == shapes[2][new]]
    batch = [axis for axis in range(len(shapes[2])) if axis not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    return ties + [(old, None, batch[i]) for old, i in pairs]


def _scatter(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    numbers = p["dimension_numbers"]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip([axis for axis in range(len(shapes[0])) if axis not in gone], numbers.update_window_dims)
    moved = numbers.scatter_dims_to_operand_dims
    ties: list[Tie] = [(a, None, u, a) for a, u in windows if shapes[0][a] == shapes[2][u] and a not in moved]
    batch = [axis for axis in range(len(shapes[2])) if axis not in numbers.update_window_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)
    return ties + [(a, None, batch[i], a) for a, i in pairs]


def _reshape(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    if p["dimensions"] is not None or 0 in shapes[0]:
        return []
    return [(a[0], b[0]) for a, b in support.reshape_groups(shapes[0], shapes[-1]) if len(a) == len(b) == 1]


def _stack(shapes: Sequence[Shape], p: Params) -> list[Tie]:
    return [(*[axis] * (len(shapes) - 1), axis + (axis >= p["axis"])) for axis in range(len(shapes[0]))]


_TIES: dict[str, Callable[[Sequence[Shape], Params], list[Tie]]] = {
    **dict.fromkeys(families.POINTWISE, lambda s, p: _all_but(s)),
    **dict.fromkeys(families.PLACEMENTS, lambda s, p: _all_but(s) if len(set(s)) == 1 else []),
    **dict.fromkeys(families.REDUCTIONS, lambda s, p: _dropping(s, p["axes"])),
    **dict.fromkeys(families.CUMULATIVE, lambda s, p: _all_but(s, p["axis"])),
    **dict.fromkeys(families.MATRIX, lambda s, p: _same_axes(s, range(len(s[0]) - 2))),
    **dict.fromkeys(families.SCATTERS, _scatter),
    **dict.fromkeys(families.WINDOWS, _window),
    "broadcast_in_dim": lambda s, p: list(enumerate(p["broadcast_dimensions"])),
    "concatenate": lambda s, p: _all_but(s, p["dimension"]),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": lambda s, p: _untouched(s),
    "dynamic_update_slice": lambda s, p: _untouched(s, [a != b for a, b in zip(s[0], s[1])]),
    "fft": lambda s, p: _same_axes(s, range(len(s[0]) - len(p["fft_lengths"]))),
    "gather": _gather,
    "pad": lambda s, p: _untouched(s, [any(config) for config in p["padding_config"]]),
    "reshape": _reshape,
    "rev": lambda s, p: _all_but(s, *p["dimensions"]),
    "slice": lambda s, p: _untouched(s),
    "sort": lambda s, p: _all_but(s, p["dimension"]),
    "split": lambda s, p: _all_but(s, p["axis"]),
    "squeeze": lambda s, p: _dropping(s, p["dimensions"]),
    "stack": _stack,
    "tile": lambda s, p: _untouched(s),
    "top_k": lambda s, p: _all_but(s, p.get("axis", -1) % len(s[0])),
    "transpose": lambda s, p: [(old, new) for new, old in enumerate(p["permutation"])],
    "unstack": lambda s, p: _dropping(s, [p["axis"]]),
}


def _shape(var: versions.Atom) -> Shape:
    return getattr(var.aval, "shape", ())


def communicates(eqn: versions.Equation) -> bool:
    """Whether it reads from other devices, or from other samples of a `vmap`."""
    named = any(not isinstance(axis, (int, np.integer)) for axis in eqn.params.get("axes", ()))
    return (named and eqn.primitive.name != "pvary") or "axis_name" in eqn.params


def ties_of(eqn: versions.Equation) -> list[Tie]:
    if eqn.primitive.name not in _TIES or not versions.is_jax_primitive(eqn.primitive):
        return []
    return _TIES[eqn.primitive.name]([_shape(var) for var in (*eqn.invars, *eqn.outvars)], eqn.params)


def whole_axes(eqn: versions.Equation) -> list[Tie]:
    """The window axes that a gather or scatter takes whole; arrays need not be stored along them."""
    return [
        tie for tie in ties_of(eqn) if tie[0] not in eqn.params["dimension_numbers"].operand_batching_dims
    ]


# For a variable that depends on the inputs: its axis for each label that is still independent.
_Labels = dict[int, int]


def propagate(eqn: versions.Equation, inputs: list[_Labels | None]) -> list[_Labels | None]:
    if calls.kind_of(eqn):
        return _follow(calls.body_of(eqn), inputs)
    outputs: list[_Labels] = [{} for _ in eqn.outvars]
    dependent = [(i, labels) for i, labels in enumerate(inputs) if labels is not None]
    for tie in ties_of(eqn):
        for label in dependent[0][1]:
            if all(label in labels and labels[label] == tie[i] for i, labels in dependent):
                for labels, axis in zip(outputs, tie[len(inputs) :]):
                    if axis is not None:
                        labels[label] = axis
    return [*outputs]


def _follow(jaxpr: versions.Jaxpr, inputs: Sequence[_Labels | None]) -> list[_Labels | None]:
    env: dict[versions.Atom, _Labels | None] = collections.defaultdict(
        lambda: None, zip(jaxpr.jaxpr.invars, inputs)
    )

    def read(variables: Sequence[versions.Atom]) -> list[_Labels | None]:
        return [None if isinstance(var, Literal) else env[var] for var in variables]

    for eqn in jaxpr.jaxpr.eqns:
        if any(labels is not None for labels in read(eqn.invars)):
            env.update(zip(eqn.outvars, propagate(eqn, read(eqn.invars))))
    return read(jaxpr.jaxpr.outvars)


def _candidates(shapes: Sequence[Shape]) -> Iterator[tuple[int, ...]]:
    """Axes of equal size, counted from the front and from the back."""
    rank = min(map(len, shapes))
    ties = [tuple(axis for _ in shapes) for axis in range(rank)]
    ties += [tuple(len(shape) - rank + axis for shape in shapes) for axis in range(rank)]
    for tie in dict.fromkeys(ties):
        sizes = {shape[axis] for shape, axis in zip(shapes, tie)}
        if len(sizes) == 1 and sizes != {1}:
            yield tie


def ties_through(jaxpr: versions.Jaxpr, constants: int = 0) -> list[Tie]:
    """The independent axes of a whole jaxpr. It starts with `constants`. A constant output has None."""
    candidates = list(_candidates([aval.shape for aval in jaxpr.in_avals[constants:]]))
    inputs = [*[None] * constants, *(dict(enumerate(axes)) for axes in zip(*candidates))]
    outputs = _follow(jaxpr, inputs) if candidates else []
    return [
        (*tie, *(None if labels is None else labels[label] for labels in outputs))
        for label, tie in enumerate(candidates)
        if all(labels is None or label in labels for labels in outputs)
    ]
