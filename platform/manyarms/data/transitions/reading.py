"""Telling a log's format from its content, and reading it."""

import gzip
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from manyarms.data.transitions.checking import Fit, checked_in_place, joined
from manyarms.data.transitions.episodes import as_transitions
from manyarms.data.transitions.hdf5 import MINARI_FILE, MINARI_METADATA, hdf5_pieces
from manyarms.data.transitions.json_lines import as_array, json_pieces
from manyarms.data.transitions.npz import npz_pieces
from manyarms.data.transitions.parquet import parquet_pieces
from manyarms.data.transitions.pieces import Naming, Piece, Role, find_roles
from manyarms.data.transitions.tabular import text_pieces
from manyarms.data.workbooks import is_workbook, require_sheets
from manyarms.errors import InputError, did_you_mean
from manyarms_models import checks
from manyarms_models.offline import Transitions

LogSource: TypeAlias = str | PathLike[str] | Mapping[str, Any] | Transitions

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".npz", ".hdf5", ".h5", *_JSON_SUFFIXES, ".parquet", ".csv", ".tsv", ".xlsx")
_BINARY = {b"PK\x03\x04": npz_pieces, b"\x89HDF": hdf5_pieces, b"PAR1": parquet_pieces}
_IN_MEMORY = "the transitions"


def read_transitions(
    source: LogSource,
    *,
    columns: Naming | None = None,
    sheet: str | None = None,
    max_episode_steps: int | None = None,
) -> Transitions:
    """Read and check a log. No step is left out, and nothing is unpickled.

    Args:
        source: A file (npz, HDF5, JSON lines, Parquet, CSV or xlsx), a folder of such files, a Minari
            dataset's folder, or a dict of arrays.
        columns: The log's own names, by role, such as `{"actions": "dose", "observations": ["age", "bmi"]}`.
        sheet: Which of a workbook's sheets, if several hold a table.
        max_episode_steps: The step limit under which it was logged. Where a log has only `dones`, an episode
            of this length has timed out. At 1, every row is an episode.

    Raises:
        InputError: The log is faulty. The message names the array and the row.
    """
    if max_episode_steps is not None:
        checks.whole_number("max_episode_steps", max_episode_steps, at_least=1)
    for role in set(columns or {}) - set(get_args(Role)):
        raise InputError(f"columns: there is no role {role}. {did_you_mean(str(role), get_args(Role))}")
    for role, names in (columns or {}).items():
        if not isinstance(names, str | list | tuple):
            raise InputError(f"columns: {role} is {names!r}; give a name, or a list of names.")
    return read_log(source, columns or {}, max_episode_steps, Fit(), sheet=sheet)


def read_log(
    source: LogSource,
    naming: Naming,
    step_limit: int | None,
    fit: Fit,
    *,
    sheet: str | None = None,
    one_step: bool = False,
) -> Transitions:
    if isinstance(source, Mapping | Transitions):
        piece = _in_memory(vars(source) if isinstance(source, Transitions) else source, naming)
        return as_transitions(checked_in_place(piece, fit), _IN_MEMORY, step_limit, one_step)
    if not isinstance(source, str | PathLike):
        raise InputError(f"Transitions are a path or a dict of arrays, not a {type(source).__name__}.")
    path = Path(source)
    with closing(_pieces(path, naming, sheet)) as pieces:
        return as_transitions(joined(pieces, fit, str(path)), str(path), step_limit, one_step)


def files_in(folder: Path) -> list[Path]:
    """All that reading a folder opens, in the order of their names."""
    files = [
        file
        for file in sorted(sorted(folder.rglob("*")), key=_counting_order)
        if file.is_file() and not any(part[0] in "._~" for part in file.relative_to(folder).parts)
    ]
    minari = [file for file in files if file.name == MINARI_FILE]
    if len(minari) > 1:
        raise InputError(
            f"{folder} holds {len(minari)} Minari datasets. Name one, such as {minari[0].parents[1]}."
        )
    if minari:
        return [file for file in files if file in (minari[0], minari[0].with_name(MINARI_METADATA))]
    if any(file.suffix == ".arrow" for file in files):
        raise InputError(f"{folder} is in Minari's arrow format. Write it with data_format='hdf5'.")
    logs = [file for file in files if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    if not logs:
        raise InputError(f"{folder} holds no log: no file that ends in {', '.join(_SUFFIXES)}.")
    return logs


def _pieces(path: Path, naming: Naming, sheet: str | None) -> Generator[Piece, None, None]:
    files = [file for file in files_in(path) if file.name != MINARI_METADATA] if path.is_dir() else [path]
    for file in files:
        yield from _reader(file, sheet)(file, naming)


def _counting_order(file: Path) -> list[Any]:
    """part-2 comes before part-10, since an episode may run on from one file into the next."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(file)))]


def _reader(path: Path, sheet: str | None) -> Callable[[Path, Naming], Iterator[Piece]]:
    if is_workbook(path) or path.suffix.lower() == ".xlsx":  # a damaged one has only its name to go by
        return partial(text_pieces, sheet=sheet)
    require_sheets("text", path, sheet)
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            start = (gzip.GzipFile(fileobj=file) if zipped else file).read(4096)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    for magic, reader in _BINARY.items():
        if start.startswith(magic):
            if zipped:
                raise InputError(f"{path}: only text is read through gzip. Unpack this file first.")
            return reader
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x93NUMPY")):
        raise InputError(
            f"{path}: this is a pickle, which could run any code, or a lone array. Save the log's arrays "
            "together with numpy.savez."
        )
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    is_json = text.startswith((b"{", b"[")) or path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
    return json_pieces if is_json else text_pieces


def _in_memory(columns: Mapping[str, Any], naming: Naming) -> Piece:
    arrays: dict[Role, np.ndarray] = {}
    piece = Piece(_IN_MEMORY, arrays, find_roles(list(columns), naming, _IN_MEMORY))
    arrays |= {role: as_array(columns[name], role, piece) for role, name in piece.names.items()}
    return piece
