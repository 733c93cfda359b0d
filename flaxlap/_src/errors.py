"""The library's exceptions, and the source locations that they name."""

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Sequence

Frame = tuple[str, int]  # This is the name of a file, and the number of a line in it.

# JAX raises one of these if a derivative or batching rule is missing or fails.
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
# Nobody's model is written in these packages, so a message never points into them.
_FRAMEWORKS = ("jax", "flax", "flaxlap")


def package_of(file: str) -> str | None:
    """Returns the installed package that holds `file`, or None for the user's own code."""
    found = _PACKAGE.search(file)
    return found[1] if found else None


@functools.cache
def _is_plumbing(file: str) -> bool:
    """Tells whether the file is part of Python, of a framework or of flaxlap, and so not of the model."""
    package = package_of(file)
    if package:
        return package in _FRAMEWORKS
    return file.startswith((_OWN_FOLDER, _STANDARD_LIBRARY, "<string>", "<frozen"))


def without_plumbing(stack: Iterable[Frame]) -> list[Frame]:
    """Drops the frames of Python, the frameworks and flaxlap, which tell a user nothing."""
    return [(file, line) for file, line in stack if not _is_plumbing(file)]


def describe(stack: Sequence[Frame]) -> str:
    """Names the innermost line. If that is in an installed library, adds the user's line that called it."""
    innermost = stack[0]
    users_frame = next((frame for frame in stack if not package_of(frame[0])), innermost)
    shown = [innermost] if users_frame == innermost else [innermost, users_frame]
    return ", called from ".join(f"{file}:{line}" for file, line in shown)


def frames() -> list[Frame]:
    """Returns the frames of the present call that may be part of the model, innermost first."""
    return without_plumbing((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def source_line(recorded: Sequence[Frame] = ()) -> str:
    """Describes the present call, or one that was recorded within it."""
    stack = [*recorded, *frames()]
    return describe(stack) if stack else "an unknown line"
