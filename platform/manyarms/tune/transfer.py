"""A run folder as bytes, for machines that share no disk."""

from collections.abc import Mapping
from pathlib import Path

from manyarms.core.files import PARTIAL, as_write_error, write_atomically
from manyarms.core.metrics import EVENTS

# A checkpoint refers to metrics rows, and a result vouches for everything else.
_ORDER = {"metrics.jsonl": -1, "result.json": 1}


def read_files(folder: Path) -> dict[str, bytes]:
    paths = (
        path
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != PARTIAL and path.name != "lock"
    )
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """In an order that leaves the folder fit to resume, wherever it is cut short."""
    if any(name.startswith(EVENTS) for name in files):
        for stale in folder.glob(f"{EVENTS}*"):
            stale.unlink()
    for name in sorted(files, key=lambda name: _ORDER.get(name, 0)):
        with as_write_error(folder):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, files[name])
