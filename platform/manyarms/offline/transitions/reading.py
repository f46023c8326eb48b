"""Detecting a log's format from its content, and reading the log."""

import gzip
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from manyarms.core.paths import user_path
from manyarms.core.read_cache import file_stamp, read_once
from manyarms.errors import InputError, did_you_mean
from manyarms.offline.transitions.arrays import (
    dataset_files,
    hdf5_pieces,
    is_minari,
    minari_pieces,
    npz_pieces,
)
from manyarms.offline.transitions.checking import Checked, checked_in_place, joined
from manyarms.offline.transitions.episodes import as_transitions
from manyarms.offline.transitions.pieces import Fit, Naming, Piece, Role, find_roles
from manyarms.offline.transitions.tabular import as_array, json_pieces, parquet_pieces, text_pieces
from manyarms.tables.files import open_unzipped, text_head
from manyarms.tables.tables import natural_order
from manyarms.tables.workbooks import is_workbook, require_sheets
from manyarms_models import checks
from manyarms_models.offline import ActionName, NamedTransitions, Transitions, named
from manyarms_models.spaces import describe_actions

logger = logging.getLogger(__name__)

LogSource: TypeAlias = str | PathLike[str] | Mapping[str, Any] | Transitions

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".npz", ".hdf5", ".h5", *_JSON_SUFFIXES, ".parquet", ".csv", ".tsv", ".xlsx")
_IN_MEMORY = "the transitions"


def read_transitions(
    source: LogSource,
    *,
    columns: Naming | None = None,
    sheet: str | None = None,
    max_episode_steps: int | None = None,
    actions: Sequence[ActionName] | None = None,
) -> Transitions:
    """Read and check a log. No step is left out, and nothing is unpickled.

    Args:
        source: A file (npz, HDF5, JSON lines, Parquet, CSV or xlsx), a folder of such files, a Minari
            dataset's folder, or a dict of arrays.
        columns: The log's own names, by role, such as `{"actions": "dose", "observations": ["age", "bmi"]}`.
        sheet: Which of a workbook's sheets, if several hold a table.
        max_episode_steps: The step limit under which it was logged. Where a log has only `dones`, an episode
            of this length has timed out. At 1, every row is an episode.
        actions: The names of the actions, in the order in which to number them. By default, names in the
            log are sorted.

    Returns:
        The steps, episode after episode. Actions that are fractions are taken to be continuous.

    Raises:
        InputError: The log is faulty. The message names the array and the row.

    Examples:
        >>> steps = {"obs": [[0.1], [0.7]], "action": ["wait", "call"], "reward": [0, 1], "terminal": [0, 1]}
        >>> log = read_transitions(steps)
        >>> log.actions.tolist(), log.action_names
        ([1, 0], ('call', 'wait'))
    """
    if max_episode_steps is not None:
        checks.whole_number("max_episode_steps", max_episode_steps, at_least=1)
    for role in set(columns or {}) - set(get_args(Role)):
        raise InputError(f"columns: there is no role {role}. {did_you_mean(str(role), get_args(Role))}")
    for role, names in (columns or {}).items():
        if not isinstance(names, str | list | tuple):
            raise InputError(f"columns: {role} is {names!r}; give a name, or a list of names.")
    fit = Fit() if actions is None else with_names(Fit("actions"), actions)
    return read_log(source, columns or {}, max_episode_steps, fit, sheet=sheet)


def with_names(fit: Fit, names: Sequence[object]) -> Fit:
    """Return a copy of `fit` whose actions have these names."""
    listed = () if isinstance(names, str) else tuple(map(_as_name, names))
    if not listed or len(set(map(str, listed))) < len(listed) or len(set(listed)) < len(listed):
        raise ValueError(f"actions is {names!r}; it must be a list of different names.")
    if fit.actions is not None and fit.actions != len(listed):
        raise ValueError(
            f"there are {len(listed)} names, but {fit.owner} has {describe_actions(fit.actions)}."
        )
    return replace(fit, actions=len(listed), action_names=listed)


def _as_name(name: object) -> ActionName:
    name = name.item() if isinstance(name, np.generic) else name
    return name if isinstance(name, int | float) and not isinstance(name, bool) else str(name).strip()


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
        return _assembled(_in_memory(source, naming, fit), _IN_MEMORY, step_limit, one_step, fit)
    if not isinstance(source, str | PathLike):
        raise InputError(f"Transitions are a path or a dict of arrays, not a {type(source).__name__}.")
    path = user_path(source)
    files = files_in(path) if path.is_dir() else [path]
    return _read_files(naming, step_limit, fit, sheet, one_step, path, *files)


@read_once
def _read_files(
    naming: Naming,
    step_limit: int | None,
    fit: Fit,
    sheet: str | None,
    one_step: bool,
    path: Path,
    *files: Path,
) -> Transitions:
    before = list(map(file_stamp, files))
    with closing(_pieces(path, files, naming, sheet)) as pieces:
        checked = joined(pieces, fit, str(path))
    if list(map(file_stamp, files)) != before:
        raise InputError(f"{path} changed while it was read. Try again, once nothing is writing to it.")
    return _assembled(checked, str(path), step_limit, one_step, fit)


def _assembled(checked: Checked, where: str, step_limit: int | None, one_step: bool, fit: Fit) -> Transitions:
    arrays, names, file_starts = checked
    starts = np.array(file_starts, int) if fit.infer_cuts else None
    log = as_transitions(arrays, where, step_limit, one_step, starts)
    logger.info("Read %s: %r", where, log)
    return NamedTransitions(**vars(log), action_names=names) if names else log


def files_in(folder: Path) -> list[Path]:
    """List the files that reading a folder opens, in the order of their names."""
    files = [
        file
        for file in sorted(sorted(folder.rglob("*")), key=natural_order)
        if file.is_file() and not any(part[0] in "._~" for part in file.relative_to(folder).parts)
    ]
    if minari := dataset_files(files, folder):
        return minari
    logs = [file for file in files if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    if not logs:
        raise InputError(f"{folder} holds no log: no file that ends in {', '.join(_SUFFIXES)}.")
    return logs


def _pieces(
    path: Path, files: Sequence[Path], naming: Naming, sheet: str | None
) -> Generator[Piece, None, None]:
    if any(map(is_minari, files)):
        yield from minari_pieces(files, naming, whole=path.is_dir() and not path.name.isdecimal())
    else:
        for file in files:
            yield from (replace(piece, file=file) for piece in _reader(file, sheet)(file, naming))


def _reader(path: Path, sheet: str | None) -> Callable[[Path, Naming], Iterator[Piece]]:
    # A damaged workbook is recognised only by its suffix.
    if is_workbook(path) or path.suffix.lower() == ".xlsx":
        return partial(text_pieces, sheet=sheet)
    require_sheets("text", path, sheet)
    with open_unzipped(path) as file:
        zipped = isinstance(file, gzip.GzipFile)
        start = file.read(8)
    binary = {b"PK\x03\x04": npz_pieces, b"\x89HDF": hdf5_pieces, b"PAR1": parquet_pieces}
    for magic, reader in binary.items():
        if start.startswith(magic):
            if zipped and reader is not parquet_pieces:
                raise InputError(
                    f"{path}: only text and Parquet are read through gzip. Unpack this file first."
                )
            return reader
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x93NUMPY")):
        raise InputError(
            f"{path}: this is a pickle, which could run any code, or a lone array. Save the log's arrays "
            "together with numpy.savez."
        )
    is_json = path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
    return json_pieces if is_json or text_head(path).lstrip().startswith(("{", "[")) else text_pieces


def _in_memory(source: Mapping[str, Any] | Transitions, naming: Naming, fit: Fit) -> Checked:
    columns = vars(source) if isinstance(source, Transitions) else source
    if isinstance(source, NamedTransitions):  # it was read before, and its actions keep their order
        columns = {**columns, "actions": named(source.actions, source.action_names)}
        fit = fit if fit.action_names else with_names(fit, source.action_names)
    continuous = (isinstance(source, Transitions) and source.continuous) or None
    piece = Piece(_IN_MEMORY, {}, find_roles(list(columns), naming, _IN_MEMORY), continuous=continuous)
    arrays = {role: as_array(columns[name], role, piece) for role, name in piece.names.items()}
    return checked_in_place(replace(piece, arrays=arrays), fit)
