"""Logs that are stored as rows: tables and JSON lines."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyarms.errors import InputError
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import (
    FLAGS,
    NAMES,
    VECTORS,
    Naming,
    Piece,
    Role,
    find_named,
    find_roles,
    loose,
)
from manyarms.tables.files import open_parquet, text_blocks
from manyarms.tables.reader import TableFile
from manyarms.tables.tables import Table

_LISTABLE = (*VECTORS, "actions")
_PIECES = 150
_SMALLEST_PIECE = 2**19
_TRUE = ("true", "t", "yes", "y", "1")
_FALSE = ("false", "f", "no", "n", "0")
_LATER = "(?<![a-z])next(?![a-z])"  # obs_next_0 and obs_0_next are next observations
_WHOLE_FLAG = r"^(?:np\.)?([01]|true|false)_?(?:[.,]0*)?(?:e[-+]?0+)?$"
_PYTHON_CALL = re.compile(r"\b(?:np\.\w+|array|tensor)\(|,\s*(?:dtype|device)=[^)]*\)|(?<=[\]\d.])\)")
"""What Python prints around numbers, as in np.float64(0.5) and array([0.5], dtype=float32)."""
_IF_TEXT = "it must be a plain number. Categories must be numbered from 0, or one-hot."

_CHUNK_LINES = 4096
_IF_PICKLES = (
    "RLlib's compressed columns are pickles, and loading one can run any code. "
    "Write the log again with output_compress_columns=[]."
)
_ONE_A_LINE = 'Write one object such as {"obs": ..., "actions": ...} on each line, not a JSON array.'
_ONE_AGENT = "Only logs of one agent are read. Write each agent's steps to a log of its own."


def column_roles(present: Sequence[str], naming: Naming, where: str) -> dict[Role, list[str]]:
    """Return the columns of each role. A vector is one column, or several such as obs_0 and obs_1."""
    singles = {role: name for role, name in naming.items() if isinstance(name, str) or role not in _LISTABLE}
    groups = {
        role: [find_named(name, present, where) for name in names]
        for role, names in naming.items()
        if role not in singles
    }
    free = [name for name in present if loose(name) not in map(loose, singles.values())]
    if "observations" not in naming and (family := _family("observations", free)):
        groups["observations"] = list(family.values())
        if len({suffix.isdigit() for suffix in family}) > 1:
            odd = next(name for suffix, name in family.items() if not suffix.isdigit())
            raise InputError(
                f"{where}: {odd} is named like the numbered observations, but has no number. "
                "Rename it, or list them in columns.observations."
            )
    if "actions" not in naming and (family := _family("actions", free)) and all(map(str.isdigit, family)):
        groups["actions"] = list(family.values())
    if "next_observations" not in naming and "observations" in groups:
        following = _counterparts(groups["observations"], free, where)
        groups |= {"next_observations": following} if following else {}
    taken = {name for names in groups.values() for name in names[1:] if name in free}
    for role in (role for role, names in groups.items() if not names):
        raise InputError(f"{where}: columns.{role} is an empty list. Name its columns.")
    heads = {role: names[0] for role, names in groups.items()}
    found = find_roles([name for name in present if name not in taken], singles | heads, where)
    return {role: groups.get(role, [name]) for role, name in found.items()}


def _family(role: Role, present: Sequence[str]) -> dict[str, str]:
    """Find the columns that share one of the role's usual prefixes, keyed by their suffix."""
    for prefix in NAMES[role]:
        if prefix in map(loose, present):
            return {}  # one column holds the whole vector
        pattern = rf"{prefix}(?:[_.\[]+(.+?)|([0-9]+))\]?"
        matches = {name: re.fullmatch(pattern, loose(name)) for name in present}
        family = {match[1] or match[2]: name for name, match in matches.items() if match}
        if family := {suffix: name for suffix, name in family.items() if not re.search(_LATER, suffix)}:
            numbered = all(re.fullmatch("[0-9]{1,9}", suffix) for suffix in family)
            return dict(sorted(family.items(), key=lambda item: int(item[0]))) if numbered else family
    return {}


def _counterparts(seen: list[str], present: Sequence[str], where: str) -> list[str]:
    """Find each observation column's next-observation column, such as next_obs_0 or speed_next."""
    spelled = {loose(name): name for name in present}
    following = _family("next_observations", present)
    suffixes = {name: suffix for suffix, name in _family("observations", present).items()}
    found = {
        name: following.get(suffixes.get(name, ""))
        or spelled.get(f"next_{loose(name)}")
        or spelled.get(f"{loose(name)}_next")
        for name in seen
    }
    if following or any(found.values()):
        for name in (name for name in seen if not found[name]):
            raise InputError(
                f"{where}: it has next observations, but {name} has no next_{name}. "
                "Add it, or list them in columns.next_observations."
            )
    return [name for name in found.values() if name]


def _table_piece(where: str, columns: Mapping[Role, list[str]], rows: Any) -> Piece:
    """Build a piece without its arrays. `rows` gives each step's row number in the file."""
    names = {role: parts[0] if len(parts) == 1 else role for role, parts in columns.items()}
    vectors = {role: parts for role, parts in columns.items() if len(parts) > 1}
    return Piece(where, {}, names, lambda step: f"row {rows[min(step, len(rows) - 1)]}", vectors)


def text_pieces(path: Path, naming: Naming, sheet: str | None = None) -> Iterator[Piece]:
    file = TableFile(path, sheet)
    columns = column_roles(file.column_names(), naming, str(path))
    # Splitting a piece takes some 30 times its size in memory, and a fixed time besides.
    size = max(_SMALLEST_PIECE, path.stat().st_size // _PIECES)
    for table in file.pieces(dict.fromkeys(chain(*columns.values())), size):
        arrays = {role: _values(table, role, names) for role, names in columns.items()}
        yield replace(_table_piece(table.name, columns, table.cells.index), arrays=arrays)


def _values(table: Table, role: Role, names: list[str]) -> np.ndarray:
    if role == "episode":
        episodes = table.texts(names[0])
        table.refuse(names[0], episodes == "", "every step needs its episode.")
        return episodes.to_numpy(object)
    for name in names:
        if re.search(r"\b(?:np\.\w+|array|tensor)\(", str(table.cells[name].iloc[0])):
            cells = table.cells.assign(**{name: table.texts(name).str.replace(_PYTHON_CALL, "", regex=True)})
            table = replace(table, cells=cells)
    if role in FLAGS:
        text = table.texts(names[0]).str.lower().str.replace(_WHOLE_FLAG, r"\1", regex=True)
        table.refuse(names[0], ~text.isin(_TRUE + _FALSE), "it must be true or false, or 1 or 0.")
        return text.isin(_TRUE).to_numpy(bool)
    if len(names) == 1 and str(table.cells[names[0]].iloc[0]).lstrip().startswith(("[", "(")):
        return _vectors(table, names[0])
    if role == "actions" and len(names) == 1:
        try:
            return _numbers(table, names[0])
        except InputError:  # names, among which "none" is no missing value
            return table.cells[names[0]].fillna("").astype(str).to_numpy(object)
    values = np.empty((len(table.cells), len(names)), np.float32 if role in VECTORS else np.float64)
    for index, name in enumerate(names):
        values[:, index] = _numbers(table, name)
    return values


def _numbers(table: Table, name: str) -> np.ndarray:
    numbers = table.only_numbers(name, _IF_TEXT)
    table.refuse(name, np.isnan(numbers), "every step needs a number here.")
    return numbers


def _vectors(table: Table, name: str) -> np.ndarray:
    """Parse a column of cells such as [0.1, 0.2], as pandas writes lists, tuples and arrays."""
    entries = (
        table.texts(name)
        .str.replace(_PYTHON_CALL, "", regex=True)
        .str.replace(r"[\]\[(),\s]+", " ", regex=True)
        .str.strip()
    )
    widths = entries.str.count(" ").to_numpy(int) + 1
    table.refuse(name, widths != widths[0], f"it must have {widths[0]} values, as the first row has.")
    cells = entries.str.split(" ", expand=True).rename(columns=lambda index: f"{name}[{index}]")
    spread = replace(table, cells=cells, decimal_comma=False)
    return np.column_stack([_numbers(spread, column) for column in cells.columns])


def parquet_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    with open_parquet(path) as file:
        if file.names in (["item"], ["bytes"]):
            raise InputError(
                f"{path}: it holds RLlib's packed episodes. Write the log again with "
                "output_write_episodes=False and output_compress_columns=[]."
            )
        require_memory(str(path), 1, file.values_per_row)
        columns = column_roles(file.names, naming, str(path))
        for first, batch in file.batches(list(dict.fromkeys(chain(*columns.values())))):
            # A row is one step or, from RLlib's older writer, a batch of steps.
            batched = _is_list(rewards := _storage(batch[columns["rewards"][0]]))
            rows = pc.list_parent_indices(rewards).to_numpy() if batched else np.arange(len(rewards))
            piece = _table_piece(str(path), columns, first + rows if len(rows) else [first])
            arrays = {}
            for role, parts in columns.items():
                values = [_arrow_values(batch[name], name, role, piece, batched) for name in parts]
                arrays[role] = values[0] if len(values) == 1 else np.column_stack(values)
            yield replace(piece, arrays=arrays)


def _arrow_values(column: Any, name: str, role: Role, piece: Piece, batched: bool) -> np.ndarray:
    column = _storage(column)
    if batched and _is_list(column):
        column = _storage(column.flatten())
    shape = [len(column)]
    while _is_list(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        shape.append(int(lengths[0]) if len(lengths) else 0)
        for odd in np.flatnonzero(lengths != shape[-1])[:1]:
            raise InputError(
                f"{piece.place(int(odd) * shape[0] // len(lengths))}: {name} has {lengths[odd]} values, but "
                f"{piece.label(0)} has {shape[-1]}."
            )
        column = _storage(column.flatten())
    kind = column.type
    if pa.types.is_dictionary(kind):
        column = column.dictionary_decode()
        kind = kind.value_type
    is_name = role == "actions" and (pa.types.is_string(kind) or pa.types.is_large_string(kind))
    if is_name or (role == "episode" and not pa.types.is_nested(kind)):
        return column.to_numpy(zero_copy_only=False).reshape(shape)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        packed = role in VECTORS and not pa.types.is_nested(kind)
        raise InputError(
            f"{piece.place(0)}: {name} holds {kind}, not numbers. {_IF_PICKLES * packed}".strip()
        )
    if column.null_count:
        column = column.cast(pa.float64())  # where a gap is NaN, which is refused with its row
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def _storage(column: Any) -> Any:
    """Unwrap an Arrow extension type, such as Ray's tensors, without running its code."""
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _is_list(column: Any) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def json_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    """Read lines that are each a batch of steps, as RLlib writes them, or a single step."""
    lines = enumerate((line for block in text_blocks(path) for line in block.decode().split("\n")[:-1]), 1)
    records = ((number, _record(line, f"{path}, line {number}")) for number, line in lines if line.strip())
    for _, alike in groupby(records, lambda numbered: list(numbered[1])):
        while first := next(alike, None):
            number, record = first
            names = find_roles(record, naming, where := f"{path}, line {number}")
            if isinstance(record[names["rewards"]], list):
                yield _with_values(Piece(where, {}, names), record)
            else:
                yield _single_steps(dict([first, *islice(alike, _CHUNK_LINES)]), names, path)  # noqa: B031


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is too deep or too long")
        raise InputError(f"{where}: this is not JSON ({problem}). {_ONE_A_LINE}") from None
    if isinstance(record, dict) and isinstance(batches := record.get("policy_batches"), dict):
        if len(batches) != 1:
            raise InputError(f"{where}: it has batches of {len(batches)} policies. {_ONE_AGENT}")
        (record,) = batches.values()
    if not isinstance(record, dict):
        raise InputError(f"{where}: this is no JSON object. {_ONE_A_LINE}")
    if isinstance(agents := record.get("agent_index"), list) and any(agent != agents[0] for agent in agents):
        raise InputError(f"{where}: agent_index shows several agents. {_ONE_AGENT}")
    return record


def _single_steps(records: dict[int, dict[str, Any]], names: dict[Role, str], path: Path) -> Piece:
    lines = list(records)
    columns = {name: [record[name] for record in records.values()] for name in names.values()}
    return _with_values(Piece(str(path), {}, names, lambda row: f"line {lines[row]}"), columns)


def _with_values(piece: Piece, columns: dict[str, Any]) -> Piece:
    arrays = {}
    for role, name in piece.names.items():
        values = columns[name]
        if role in VECTORS and isinstance(values[0] if values and isinstance(values, list) else values, str):
            raise InputError(f"{piece.place(0)}: {name} is compressed. {_IF_PICKLES}")
        arrays[role] = as_array(values, role, piece)
    return replace(piece, arrays=arrays)


def as_array(values: Any, role: Role, piece: Piece) -> np.ndarray:
    """Convert nested lists to an array. An error names the first row whose shape differs."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biuf" or role == "episode" or not array.ndim:
            return array
        if role == "actions" and array.ndim == 1:  # names
            return array
    except ValueError:
        pass
    shapes = (_numeric_shape(value) for value in values)
    first = next(shapes, None)
    row = 0 if first is None else next((row for row, shape in enumerate(shapes, 1) if shape != first), 0)
    rule = "numbers" if first is None else f"of the shape {first}, as the first is" if first else "a number"
    raise InputError(f"{piece.place(row)}: {piece.names[role]} is {values[row]!r:.60}; it must be {rule}.")


def _numeric_shape(value: Any) -> tuple[int, ...] | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array.shape if array.dtype.kind in "biuf" else None
