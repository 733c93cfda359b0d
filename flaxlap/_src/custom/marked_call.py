"""Stages a call of a user's function or layer, with its rule, as one marked equation.

The call is traced now and its rule later, each on a fresh copy of the arguments as they were at the call.
Only tracers pass through the equation. All else arrives, and comes back, as the Python object that it is.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from flaxlap._src.custom import copies
from flaxlap._src.custom.copies import Copy
from flaxlap._src.passes import marker

# Takes a copy of (args, kwargs) that holds jets, and returns as the user's rule does.
Rule = Callable[[Copy], Any]
# For (the position of a mutable object in a copy, one of its `contents`), the new value.
Updates = dict[tuple[int, str], Any]

# No tracer can hide in these.
_TRANSPARENT = (jax.Array, np.ndarray, np.generic, np.dtype, int, float, complex, str, bytes)


class _Inexpressible(Exception):
    """The call does something that an equation cannot, such as adding state or writing into a list."""


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for a tracer, which must not outlive its trace."""

    number: int


def _take_tracers(tree: Any) -> tuple[Copy, list[jax.Array]]:
    tracers: list[jax.Array] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        tracers.append(leaf)
        return _Slot(len(tracers) - 1)

    return Copy(tree, take), tracers


def _filled(template: Any, values: Sequence[Any]) -> Copy:
    return Copy(template, lambda leaf: values[leaf.number] if isinstance(leaf, _Slot) else leaf)


def contents(mutable: Any) -> dict[str, Any]:
    """What an NNX object holds, by name; a variable's value is named "". Nothing for a NumPy array."""
    if copies.is_variable(mutable):
        return {**mutable.get_metadata(), "": mutable.get_raw_value()}
    return dict(getattr(mutable, "__dict__", {}))


def _watch(copy: Copy) -> Callable[[], Updates]:
    """Returns a function that tells what has been written into `copy` since."""
    arguments = copies.fingerprint(copy.tree)
    before = [contents(x) for x in copy.mutables]
    prints = [{name: copies.fingerprint(value) for name, value in held.items()} for held in before]

    def written() -> Updates:
        updates: Updates = {}
        if arguments != copies.fingerprint(copy.tree) or copy.overwritten():
            raise _Inexpressible
        for i, mutable in enumerate(copy.mutables):
            if (now := contents(mutable)).keys() != before[i].keys():
                raise _Inexpressible
            for name, value in now.items():
                if copies.fingerprint(value) != prints[i][name]:
                    if value is before[i][name] or (name and copies.is_variable(mutable)):
                        raise _Inexpressible
                    updates[i, name] = value
        return updates

    return written


def _write(mutable: Any, name: str, value: Any) -> None:
    if name:
        setattr(mutable, name, value)
    elif mutable.ref:
        mutable.get_raw_value()[...] = value
    else:
        mutable.set_raw_value(value)


def marked_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], rule: Rule, name: str, path: str = ""
) -> Any:
    """fn(*args, **kwargs), with its results and its writes. It has no mark if an equation cannot hold it."""
    template, tracers = _take_tracers((args, kwargs))
    if not tracers:
        return fn(*args, **kwargs)
    # The mark lives as long as the jaxpr, so it must not hold the originals.
    given, originals = template.tree, template.originals
    traced: list[Any] = []

    def pure(*xs: jax.Array) -> list[jax.Array]:
        copy = _filled(given, xs)
        written = _watch(copy)
        made = fn(*copy.tree[0], **copy.tree[1]), written()
        if not all(isinstance(leaf, _TRANSPARENT) for leaf in copies.leaves(made)):
            raise _Inexpressible
        (out, results), (updates, new_state) = map(_take_tracers, made)
        traced[:] = out.tree, updates.tree, len(results), len(new_state)
        return results + new_state

    # An eager call may need concrete values, and Flax lets no trace change a module that it closes over.
    flax_error = getattr(sys.modules.get("flax.errors"), "FlaxError", _Inexpressible)
    try:
        # Not `pure` itself, which the mark holds: JAX's caches would then keep each other's keys alive.
        jaxpr = jax.make_jaxpr(lambda *xs: pure(*xs))(*tracers)
    except (_Inexpressible, jax.errors.JAXTypeError, jax.errors.JAXIndexError, flax_error):
        jaxpr = None
    if jaxpr is None:
        return fn(*args, **kwargs)
    out, updates, count, has_state = traced

    def flat_rule(varying: Sequence[bool], xs: Sequence[Any]) -> list[Any]:
        slots, structure = jax.tree.flatten(out)
        leaves = marker.flat_results(rule(_filled(given, marker.with_jets(varying, xs))), structure, name)
        results = {slot.number: y for slot, y in zip(slots, leaves) if isinstance(slot, _Slot)}
        return [results[i] for i in range(count)] + (pure(*xs)[count:] if has_state else [])

    flat = marker.bind(jaxpr, tracers, marker.Mark(name, path, flat_rule))
    for (i, attribute), value in _filled(updates, flat[count:]).tree.items():
        _write(originals[i], attribute, value)
    return _filled(out, flat).tree
