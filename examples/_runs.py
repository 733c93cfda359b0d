"""What every example does around its run: checks its numbers, and keeps its folder safe."""

import contextlib
import itertools
import math
import os
import pathlib
import sys

from absl import app, flags

CHECKPOINTS, PLOT = "checkpoints", "convergence.png"


def check_flags() -> None:
    for name, value in flags.FLAGS.flag_values_dict().items():
        if isinstance(value, float) and not math.isfinite(value):
            raise app.UsageError(f"--{name} is {value}. Give a finite number.")


def finite(value: float, what: str) -> float:
    """Ends the run at a NaN or an infinity, before that can reach a checkpoint or pass for a result."""
    if not math.isfinite(value):
        sys.exit(f"\nStopped: {what} is {value}. Check the flags, or try another --seed or JAX_ENABLE_X64=1.")
    return float(value)


def claim(folder: pathlib.Path) -> None:
    """Makes `folder`, and keeps other runs out of it until this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise app.UsageError(f"--output must be a folder, but {folder} cannot be one: {error}") from None
    if not os.access(folder, os.W_OK):
        raise app.UsageError(f"{folder} is read-only. Choose another --output.")
    with contextlib.suppress(ImportError, OSError):  # Windows, and some network file systems, have no flock.
        import fcntl

        try:
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise app.UsageError(f"Another run is using {folder}. Choose another --output.") from None


def set_aside(folder: pathlib.Path) -> None:
    """Moves an earlier run to earlier/N. One rename takes all its checkpoints, so a kill harms none."""
    found = [folder / CHECKPOINTS] if any(folder.glob(f"{CHECKPOINTS}/*")) else []
    found += folder.glob(PLOT)
    if found:
        aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier/{n}").exists())
        aside.mkdir(parents=True)
        for path in found:
            path.rename(aside / path.name)
        print(f"moved the earlier run to {aside}", flush=True)
