"""Runs eager calls as compiled programs, and compiles each only once.

`jax.jit` would key its cache by the function, and so miss a change to a model that the function closes over.
Here each call is traced and lowered again, and the key is the program itself.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from flaxlap._src import versions

# From arrays to a list of arrays.
Flat = Callable[..., list[jax.Array]]

_KEPT_PROGRAMS = 64


@dataclasses.dataclass(frozen=True)
class _Program:
    key: Hashable
    jitted: jax.stages.Wrapped = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_PROGRAMS)
def _first_seen(program: _Program) -> _Program:
    return program


def shared_jit(fn: Callable[..., object], args: Sequence[object]) -> jax.stages.Wrapped:
    """`jax.jit` of `fn`, or of an earlier function that computes the same from `args`.

    Do not differentiate it: equal programs can have different derivative rules.
    """
    jitted = jax.jit(lambda *xs: fn(*xs), keep_unused=True)
    traced = jitted.trace(*args)
    lowered = traced.lower()
    text = lowered.as_text()
    if "callback" in text:  # the text does not say which Python function it calls
        return jitted
    digest, arrays = hashlib.sha256(text.encode()), []
    for constant in versions.hoisted_constants(lowered):
        if isinstance(constant, jax.Array):
            arrays.append(id(constant))  # the kept program keeps it alive
        else:
            digest.update(np.asarray(constant).tobytes())
            arrays.append(0)
    return _first_seen(_Program((digest.digest(), *arrays, *traced.jaxpr.out_avals), jitted)).jitted


def call(fn: Flat, *args: jax.Array) -> list[jax.Array]:
    """fn(*args). It closes over no tracer, and over no large array, since it may be kept."""
    if not versions.is_eager() or any(isinstance(x, jax.core.Tracer) for x in args):
        return fn(*args)
    return shared_jit(fn, args)(*args)
