"""The library's exceptions, and the source locations that they name."""

import os
import sysconfig
import traceback
from typing import Any

import flax
import jax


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


_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (jax.__file__, flax.__file__, os.path.dirname(__file__))
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def _is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not standard and not file.startswith(_LIBRARY_FOLDERS)


def source_line(recorded: Any = None) -> str:
    """The user's innermost line in an equation's traceback, or else in the present call."""
    frames = [(frame.file_name, frame.line_num) for frame in recorded.frames] if recorded else []
    frames += [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    return next((f"{file}:{line}" for file, line in frames if _is_users(file)), "an unknown line")
