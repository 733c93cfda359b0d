"""The library's exceptions, and the source locations that they name."""

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence

from jax.extend.source_info_util import SourceInfo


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


def frames(recorded: SourceInfo | None = None) -> list[tuple[str, int]]:
    """The files and lines of a recorded call or else of the present one, innermost first."""
    if recorded and recorded.traceback:
        found = [(frame.file_name, frame.line_num) for frame in recorded.traceback.frames]
    else:
        found = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    return [(file, line) for file, line in found if not _is_plumbing(file)]


def describe(stack: Sequence[tuple[str, int]]) -> str:
    """The innermost line. If that is in an installed library, the user's line that called it too."""
    if not stack:
        return "an unknown line"
    own = next((frame for frame in stack if not package_of(frame[0])), stack[0])
    return ", called from ".join(f"{file}:{line}" for file, line in dict.fromkeys([stack[0], own]))


def source_line(recorded: SourceInfo | None = None) -> str:
    return describe((frames(recorded) if recorded else []) + frames())
