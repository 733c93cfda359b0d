"""Saves and restores a run with Orbax."""

import pathlib
from typing import Any

import orbax.checkpoint as ocp
from absl import app


class Checkpoints(ocp.CheckpointManager):
    """Keeps a pytree of arrays and each step's energy or error so far. A save is whole or absent."""

    def __init__(self, folder: pathlib.Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        super().__init__(folder.resolve(), options=options)

    def write(self, problem: str, arrays: Any, history: list[float]) -> None:
        notes = ocp.args.JsonSave({"problem": problem, "history": history})
        self.save(len(history), args=ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), notes=notes))

    def read_notes(self) -> tuple[str, list[float]]:
        """The problem of the latest checkpoint, and its history."""
        notes = self._read("notes", ocp.args.JsonRestore())
        return notes["problem"], notes["history"]

    def read_arrays(self, like: Any) -> Any:
        """The latest arrays, sharded as `like` is."""
        return self._read("arrays", ocp.args.StandardRestore(like))

    def _read(self, item: str, how: ocp.args.CheckpointArgs) -> Any:
        step = self.latest_step()
        try:
            return self.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax has no one class for a damaged or unfitting checkpoint.
            remedy = "Resume with the flags that wrote it, or drop --resume to set it aside and start anew."
            raise app.UsageError(f"Cannot read {self.directory / str(step)}: {error}\n{remedy}") from error
