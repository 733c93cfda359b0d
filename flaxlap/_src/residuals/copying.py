"""Calls a function on copies of the NNX modules that it is given, so that their classes can be changed."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flaxlap._src.custom import copies
from flaxlap._src.custom.marked_call import contents


class ChangesState(Exception):
    """The function has written into a copy, so the original would miss that write."""

    def __init__(self) -> None:
        super().__init__("it changes the state of an NNX module")


def call_on_copies(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], prepare: Callable[[Any], None]
) -> Any:
    """Calls `fn` once `prepare` has changed a copy of each NNX object that it is, is bound to or gets."""
    if inspect.ismethod(fn):
        return call_on_copies(fn.__func__, [fn.__self__, *args], kwargs, prepare)

    # Only what holds an NNX object is copied. All else reaches `fn` as it was passed.
    everything = [fn, *args, *kwargs.values()]
    copy = copies.Copy(copies.holders_of_nnx_objects(everything))
    for leaf in copies.leaves(copy.tree):
        if copies.is_nnx_object(leaf):
            prepare(leaf)

    # A fingerprint holds the ids of the leaves, so `state` has to keep those alive.
    state = [contents(mutable) for mutable in copy.mutables]
    fingerprint = copies.fingerprint(state)
    callee, *given = [copy.tree.get(position, x) for position, x in enumerate(everything)]
    result = callee(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
    new_state = [contents(mutable) for mutable in copy.mutables]
    if copies.fingerprint(new_state) != fingerprint or copy.overwritten():
        raise ChangesState
    return result
