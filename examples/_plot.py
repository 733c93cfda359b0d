"""The convergence plot that each example saves."""

import pathlib
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure


def convergence(path: pathlib.Path, values: Sequence[float], label: str, reference: float | None) -> None:
    """Plots `values` by step, and beside them their distance from `reference` if that is known."""
    steps, window = np.arange(1, len(values) + 1), max(1, len(values) // 40)
    smooth = np.convolve(values, np.ones(window) / window, "valid")
    figure = Figure(figsize=(10, 4), layout="constrained")
    left = figure.add_subplot(1, 1 if reference is None else 2, 1, xlabel="step", ylabel=label)
    left.plot(steps, values, color="0.8", label="each step")
    left.plot(steps[window - 1 :], smooth, label=f"mean of {window} steps")
    if reference is not None:
        left.axhline(reference, color="k", linestyle="--", label=f"exact, {reference}")
        right = figure.add_subplot(1, 2, 2, xlabel="step", ylabel=f"|{label} - exact|", yscale="log")
        right.plot(steps[window - 1 :], abs(smooth - reference))
    left.legend()
    figure.savefig(path)
