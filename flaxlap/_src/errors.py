"""The library's exceptions, and the source locations that they name."""

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Sequence

Frame = tuple[str, int]  # a file and a line

# What JAX raises for a missing or failing derivative or batching rule.
DERIVATIVE_FAILURES = (NotImplementedError, ValueError, TypeError, AssertionError)


class Error(Exception):
    """The base of every error that flaxlap raises."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or a rule's result, is of a kind that cannot be used."""


class ArgumentValueError(Error, ValueError):
    """An argument, or a rule's result, has a shape or value that cannot be used."""


class UnsupportedError(Error, NotImplementedError):
    """The function holds an operation with no known second derivative."""


class RuleMismatchError(Error, AssertionError):
    """A rule disagrees with nested autodiff."""


class KernelError(Error, RuntimeError):
    """A native kernel was demanded and cannot be had."""


class MissingPackageError(Error, ImportError):
    """A dependency is not installed, or not in a version that works."""


class EfficiencyWarning(UserWarning):
    """The result is right, but a change that the message names would make it faster."""


_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE = re.compile(r"(?:site|dist)-packages[/\\]([^/\\]+)")
# Nobody's model is written in these.
_FRAMEWORKS = ("jax", "flax", "flaxlap")


def package_of(file: str) -> str | None:
    """The installed package that holds `file`, or None for the user's own code."""
    found = _PACKAGE.search(file)
    return found[1] if found else None


@functools.cache
def _is_plumbing(file: str) -> bool:
    if package := package_of(file):
        return package in _FRAMEWORKS
    return file.startswith((_OWN_FOLDER, _STANDARD_LIBRARY, "<string>", "<frozen"))


def without_plumbing(stack: Iterable[Frame]) -> list[Frame]:
    return [(file, line) for file, line in stack if not _is_plumbing(file)]


def describe(stack: Sequence[Frame]) -> str:
    """The innermost line. If that is in an installed library, the user's line that called it too."""
    own = next((frame for frame in stack if not package_of(frame[0])), stack[0])
    return ", called from ".join(f"{file}:{line}" for file, line in dict.fromkeys([stack[0], own]))


def frames() -> list[Frame]:
    """Of the present call, innermost first."""
    return without_plumbing((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def source_line(recorded: Sequence[Frame] = ()) -> str:
    """Describes the present call, or one that was recorded within it."""
    stack = [*recorded, *frames()]
    return describe(stack) if stack else "an unknown line"
