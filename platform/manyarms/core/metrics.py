"""The metrics of a run: `metrics.jsonl`, mirrored as TensorBoard events."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyarms.core.files import as_write_error, to_json
from manyarms.core.job import Metrics
from manyarms.errors import InputError

EVENTS = "events.out.tfevents."
"""The prefix of the names of TensorBoard event files."""


@dataclass(frozen=True)
class LogPosition:
    """The size and the digest of `metrics.jsonl` when a checkpoint was taken."""

    size: int = 0
    sha256: str = hashlib.sha256().hexdigest()


def read_rows(path: Path) -> list[Metrics]:
    """Read the rows, ignoring a last line that a kill left incomplete."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise InputError(f"{path}, line {number}: the row is damaged.") from None
    return rows


def read_up_to(path: Path, mark: LogPosition) -> bytes:
    content = path.read_bytes()[: mark.size] if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != mark.sha256:
        raise InputError(f"{path}: the rows that the checkpoint covers are missing or were changed.")
    return content


class MetricsLog:
    """Appends metrics rows to the file, after truncating it to `mark`.

    The run will repeat the dropped rows.
    """

    def __init__(self, path: Path, unit: str, mark: LogPosition) -> None:
        # The higher-level writers import torch, and their thread would die on a full disk.
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._hash = hashlib.sha256(read_up_to(path, mark))
        self._path = path
        self._size = mark.size
        self._unit = unit
        with as_write_error(path), ExitStack() as stack:
            self._file = stack.enter_context(path.open("ab"))
            self._file.truncate(mark.size)
            for stale in path.parent.glob(f"{EVENTS}*"):
                stale.unlink()
            events = path.with_name(f"{EVENTS}{int(time.time())}.{socket.gethostname()}")
            self._events = RecordWriter(stack.enter_context(events.open("wb")))
            self._write_event(file_version="brain.Event:2")
            for row in read_rows(path):
                self._mirror(row)
            self._open = stack.pop_all()

    def append(self, row: Metrics) -> None:
        line = f"{to_json(row)}\n".encode()
        with as_write_error(self._path):
            self._file.write(line)
            self._file.flush()
            self._mirror(json.loads(line))
            self._events.flush()
        self._hash.update(line)
        self._size += len(line)

    def mark(self) -> LogPosition:
        """Flush the file to the disk, and return its position."""
        with as_write_error(self._path):
            os.fsync(self._file.fileno())
        return LogPosition(self._size, self._hash.hexdigest())

    def close(self) -> None:
        with suppress(OSError):  # closing can only fail on data that `append` failed to write
            self._open.close()

    def _mirror(self, row: Metrics) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(row) if tag != self._unit]
        self._write_event(step=row[self._unit], summary={"value": values})

    def _write_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _scalars(row: Metrics, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, float(value)
