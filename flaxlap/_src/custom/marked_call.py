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

from flaxlap._src import versions
from flaxlap._src.custom import copies
from flaxlap._src.custom.copies import Copy
from flaxlap._src.passes import marker

# A rule takes a copy of (args, kwargs) that holds jets, and returns what the user's rule returns.
Rule = Callable[[Copy], Any]
# Updates map the position of an object in `Copy.mutables`, and a name in its `contents`, to the new value.
Updates = dict[tuple[int, str], Any]

# No tracer can hide inside an object of these types.
_TRANSPARENT = (jax.Array, np.ndarray, np.generic, np.dtype, int, float, complex, str, bytes)
# `contents` lists a variable's value under this name, which none of its metadata has.
_VALUE = ""


class _Inexpressible(Exception):
    """The call does something that an equation cannot, such as adding state or writing into a list."""


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Stands in a template for a tracer, which must not outlive its trace."""

    number: int


@dataclasses.dataclass(frozen=True)
class _Outcome:
    """What a traced call returned and what it wrote, as templates.

    The outputs of the equation are the tracers of the result, followed by those of the updates.
    """

    result: Any
    updates: Updates
    result_count: int
    updates_hold_tracers: bool


def _take_tracers(tree: Any) -> tuple[Copy, list[jax.Array]]:
    """Splits `tree` into its tracers and a template, which is a copy with a placeholder for each."""
    tracers: list[jax.Array] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        placeholder = _Placeholder(len(tracers))
        tracers.append(leaf)
        return placeholder

    template = Copy(tree, take)
    return template, tracers


def _filled(template: Any, values: Sequence[Any]) -> Copy:
    """Returns a copy of `template` that holds `values` in place of the placeholders."""

    def fill(leaf: Any) -> Any:
        return values[leaf.number] if isinstance(leaf, _Placeholder) else leaf

    return Copy(template, fill)


def contents(mutable: Any) -> dict[str, Any]:
    """Returns what an NNX object holds, by name. The result is empty for a NumPy array."""
    if copies.is_variable(mutable):
        return {**mutable.get_metadata(), _VALUE: mutable.get_raw_value()}
    return dict(getattr(mutable, "__dict__", {}))


class _Snapshot:
    """The state of one mutable object before a call, from which the call's writes can be told."""

    def __init__(self, mutable: Any) -> None:
        self._mutable = mutable
        self._contents = contents(mutable)
        self._fingerprints = {name: copies.fingerprint(value) for name, value in self._contents.items()}

    def assignments(self) -> dict[str, Any]:
        """Returns the values assigned since the snapshot. Any other kind of write is inexpressible."""
        current = contents(self._mutable)
        if current.keys() != self._contents.keys():
            raise _Inexpressible
        assigned = {}
        for name, value in current.items():
            if copies.fingerprint(value) == self._fingerprints[name]:
                continue
            changed_in_place = value is self._contents[name]
            is_metadata = name != _VALUE and copies.is_variable(self._mutable)
            if changed_in_place or is_metadata:
                raise _Inexpressible
            assigned[name] = value
        return assigned


def _call_and_record_writes(fn: Callable[..., Any], arguments: Copy) -> tuple[Any, Updates]:
    """Calls `fn` on a copy of (args, kwargs). Returns its result, and what it assigned to NNX objects."""
    fingerprint = copies.fingerprint(arguments.tree)
    snapshots = [_Snapshot(mutable) for mutable in arguments.mutables]

    args, kwargs = arguments.tree
    result = fn(*args, **kwargs)

    if fingerprint != copies.fingerprint(arguments.tree) or arguments.overwritten():
        raise _Inexpressible
    updates: Updates = {}
    for position, snapshot in enumerate(snapshots):
        for name, value in snapshot.assignments().items():
            updates[position, name] = value
    return result, updates


def _write(mutable: Any, name: str, value: Any) -> None:
    """Assigns to one of the `contents` of an NNX object."""
    if name != _VALUE:
        setattr(mutable, name, value)
    elif mutable.ref:
        mutable.get_raw_value()[...] = value
    else:
        mutable.set_raw_value(value)


def _try_to_trace(pure: Callable[..., list[jax.Array]], tracers: list[jax.Array]) -> versions.Jaxpr | None:
    """Returns the jaxpr of `pure`, or None if the call has to run without a mark."""
    # An eager call may need concrete values, and Flax lets no trace change a module that it closes over.
    flax_error = getattr(sys.modules.get("flax.errors"), "FlaxError", _Inexpressible)
    try:
        # The mark holds `pure`. If that were traced itself, JAX's caches would keep each other's keys alive.
        return jax.make_jaxpr(lambda *xs: pure(*xs))(*tracers)
    except (_Inexpressible, jax.errors.JAXTypeError, jax.errors.JAXIndexError, flax_error):
        return None


def _results_of_rule(returned: Any, outcome: _Outcome, name: str) -> list[Any]:
    """Picks from what a rule returned the arrays that stand where the call's result had tracers."""
    expected_leaves, structure = jax.tree.flatten(outcome.result)
    leaves = marker.flat_results(returned, structure, name)
    by_number = {}
    for expected, leaf in zip(expected_leaves, leaves):
        if isinstance(expected, _Placeholder):
            by_number[expected.number] = leaf
    return [by_number[number] for number in range(outcome.result_count)]


def marked_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], rule: Rule, name: str, path: str = ""
) -> Any:
    """Calls `fn(*args, **kwargs)` under a mark that carries `rule`.

    The results, and the writes to NNX objects, are those of the plain call. A call that an equation cannot
    hold runs without a mark.
    """
    copy, tracers = _take_tracers((args, kwargs))
    if not tracers:
        return fn(*args, **kwargs)
    # The mark lives as long as the jaxpr, and must not hold the originals. The functions below therefore
    # close over the template alone, and not over `copy`.
    template = copy.tree
    latest_outcome: _Outcome | None = None

    def pure(*xs: jax.Array) -> list[jax.Array]:
        nonlocal latest_outcome
        result, updates = _call_and_record_writes(fn, _filled(template, xs))
        if not all(isinstance(leaf, _TRANSPARENT) for leaf in copies.leaves((result, updates))):
            raise _Inexpressible
        result_copy, result_tracers = _take_tracers(result)
        updates_copy, update_tracers = _take_tracers(updates)
        latest_outcome = _Outcome(
            result_copy.tree, updates_copy.tree, len(result_tracers), bool(update_tracers)
        )
        return result_tracers + update_tracers

    jaxpr = _try_to_trace(pure, tracers)
    if jaxpr is None:
        return fn(*args, **kwargs)
    # The equation's outputs follow this trace, whatever a later call of `pure` does.
    outcome = latest_outcome
    assert outcome is not None

    def flat_rule(varying: Sequence[bool], xs: Sequence[Any]) -> list[Any]:
        arguments = _filled(template, marker.with_jets(varying, xs))
        results = _results_of_rule(rule(arguments), outcome, name)
        if not outcome.updates_hold_tracers:
            return results
        # A rule gives only the result, so the new state comes from the call itself.
        return results + pure(*xs)[outcome.result_count :]

    outputs = marker.bind(jaxpr, tracers, marker.Mark(name, path, flat_rule))
    updates = _filled(outcome.updates, outputs[outcome.result_count :]).tree
    for (position, attribute), value in updates.items():
        _write(copy.originals[position], attribute, value)
    return _filled(outcome.result, outputs).tree
