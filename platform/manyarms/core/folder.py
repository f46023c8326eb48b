"""A run folder: the paths of its files, and the lock that keeps out a second run."""

import functools
import itertools
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from manyarms.core.files import PARTIAL, as_write_error, sync_folder, write_atomically, write_json
from manyarms.core.job import Result
from manyarms.core.saved import save
from manyarms.core.state_file import write_state
from manyarms.core.yaml_files import dump_yaml
from manyarms.errors import InputError
from manyarms.reports.figures import Figure
from manyarms.reports.page import render_page

ERROR_FILE = "error.txt"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def experiment(self) -> Path:
        return self.path / "experiment.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.safetensors"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def error(self) -> Path:
        return self.path / ERROR_FILE

    @classmethod
    def create(cls, out: Path | None, name: str, experiment: Mapping[str, Any]) -> "RunFolder":
        """Create the run folder at `out`, which must be new or empty. By default it is under `runs/`."""
        text = dump_yaml(dict(experiment))
        try:
            folder = cls((out or new_folder(name)).resolve())
            folder.path.mkdir(parents=True, exist_ok=True)
            if any(folder.path.iterdir()):
                raise FileExistsError
            folder.checkpoint.parent.mkdir()  # of two runs that race for the folder, one fails here
            try:
                write_atomically(folder.experiment, text.encode())
                sync_folder(folder.path.parent)
            except OSError:
                folder.checkpoint.parent.rmdir()  # so that the same command can be given again
                raise
        except FileExistsError:
            raise InputError(
                f"{out} already holds something. Choose a new folder, or continue a run there with "
                f"`manyarms resume {out}`."
            ) from None
        except OSError as error:
            raise InputError(
                f"{out or 'runs'}: cannot be written: {error.strerror}. Choose another --out."
            ) from None
        return folder

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        folder = cls(path.resolve())
        try:
            found = folder.experiment.is_file()
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        if not found:
            raise InputError(f"{path} is not a run folder: it has no {folder.experiment.name}.")
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other processes. The system releases the lock if this one is killed."""
        lock = FileLock(self.checkpoint.parent / "lock", timeout=2, thread_local=False)
        with as_write_error(self.path):
            self.checkpoint.parent.mkdir(exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(f"{self.path} is in use by a run that is still going.") from None
        try:
            yield
        finally:
            lock.release()

    def remove_partial_files(self) -> None:
        for folder in (self.path, self.checkpoint.parent):
            for partial in folder.glob(f".*{PARTIAL}"):
                partial.unlink()

    def abandon(self, *, was_there: bool) -> None:
        """Undo `create` for a run that never took a step, so that the same command can be given again."""
        if not self.metrics.exists() and not (self.path / "trials").exists():
            self.experiment.unlink()
            shutil.rmtree(self.checkpoint.parent)
            if not was_there and not any(self.path.iterdir()):
                self.path.rmdir()

    def read_result(self) -> Result | None:
        if not self.result.exists():
            return None
        try:
            result = json.loads(self.result.read_bytes())
        except ValueError:
            result = None
        if not (isinstance(result, dict) and "job" in result and isinstance(result.get("timing"), dict)):
            raise InputError(f"{self.result}: the file is damaged. Delete it, and resume writes it again.")
        return result

    def write_report(
        self, answer: str, summary: Mapping[str, str], figures: Sequence[Figure], library: str | None = None
    ) -> None:
        """Write `report.html`. The arguments are those of `render_page`."""
        is_trial = self.path.parent.name == "trials"
        name = f"{self.path.parents[1].name}, trial {self.path.name}" if is_trial else self.path.name
        settings = self.experiment.read_text(encoding="utf-8")
        write_atomically(self.report, render_page(name, answer, summary, figures, settings, library=library))

    def write_artifact(self, name: str, artifact: Any) -> None:
        path = self.path / name
        if path.suffix == ".json":
            write_json(path, artifact)
        elif isinstance(artifact, functools.partial):  # a function that writes the file itself
            artifact(path)
        elif isinstance(artifact, dict):
            write_state(path, path.stem, artifact)
        else:
            save(artifact, path)


def new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path("runs", stem)
    attempts = itertools.count(2)
    path.parent.mkdir(exist_ok=True)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = path.with_name(f"{stem}-{next(attempts)}")
