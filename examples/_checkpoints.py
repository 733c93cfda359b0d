"""Saves and restores a run with Orbax."""

import pathlib
from typing import Any

import orbax.checkpoint as ocp
from absl import app


class Checkpoints(ocp.CheckpointManager):
    """Keeps a pytree of arrays and the energy of each step so far. A save is whole or absent."""

    def __init__(self, folder: pathlib.Path, problem: str) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        super().__init__(folder.resolve(), options=options)
        self.problem = problem

    def write(self, arrays: Any, history: list[float]) -> None:
        notes = ocp.args.JsonSave({"problem": self.problem, "history": history})
        self.save(len(history), args=ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), notes=notes))

    def read(self, like: Any) -> tuple[Any, list[float]]:
        """The latest arrays, sharded as `like` is, and the history."""
        step = self.latest_step()
        notes = self.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        if notes["problem"] != self.problem:
            raise app.UsageError(f"{self.directory} is for {notes['problem']}. Choose another --output.")
        saved = self.restore(step, args=ocp.args.Composite(arrays=ocp.args.StandardRestore(like)))
        return saved["arrays"], notes["history"]

    def clear(self) -> None:
        for step in self.all_steps():
            self.delete(step)
