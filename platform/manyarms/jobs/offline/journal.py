"""The folder of a call to `offline_trainer`: its metrics, and the checkpoint that goes with them."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from manyarms.errors import InputError
from manyarms.experiment.job import Metrics
from manyarms.runs.files import as_write_error
from manyarms.runs.folder import RunFolder, new_folder
from manyarms.runs.metrics import LogPosition, MetricsLog
from manyarms.runs.store import read_state, write_state
from manyarms_models.state import State

_KIND = "offline_trainer checkpoint"


class Journal:
    def __init__(self, out: Path | None, defining: dict[str, Any], resume: bool) -> None:
        """`defining` is whatever must be the same for a checkpoint to be of this training."""
        if out and out.is_file():
            raise InputError(f"{out} is a file. Choose a new folder.")
        with as_write_error(out or Path("runs")):
            self._run = RunFolder((out or new_folder("offline")).resolve())
            self._run.path.mkdir(parents=True, exist_ok=True)
        self.folder = self._run.path
        self._defining = defining
        fresh = not any(self.folder.iterdir())
        if not fresh and not (resume and self._run.checkpoint.exists()):
            remedy = (
                "it has no checkpoint to resume" if resume else "resume=True goes on with a training there"
            )
            raise InputError(f"{out} already holds something. Choose a new folder; {remedy}.")
        with ExitStack() as stack:
            stack.enter_context(self._run.locked())
            if fresh:
                self._write(None, LogPosition())
            self.state, mark = self._read()
            self._run.remove_partial_files()
            self._log = MetricsLog(self._run.metrics, "update", mark)
            stack.callback(self._log.close)
            self.close = stack.pop_all().close

    def append(self, row: Metrics) -> None:
        self._log.append(row)

    def checkpoint(self, state: State | None) -> None:
        self._write(state, self._log.mark())

    def _write(self, state: State | None, mark: LogPosition) -> None:
        write_state(
            self._run.checkpoint, _KIND, {"defining": self._defining, "state": state, "mark": asdict(mark)}
        )

    def _read(self) -> tuple[State | None, LogPosition]:
        kind, saved = read_state(self._run.checkpoint)
        if kind != _KIND:
            raise InputError(f"{self.folder} is an experiment's run. Continue it with manyarms.resume.")
        for name, value in self._defining.items():
            if saved["defining"].get(name) != value:
                raise InputError(
                    f"{self.folder} holds a training with other {name}: {saved['defining'].get(name)}, "
                    f"not {value}. Give the same, or choose a new folder."
                )
        return saved["state"], LogPosition(**saved["mark"])
