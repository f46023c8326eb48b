"""Parsing plain blocks of Vowpal Wabbit's text with Arrow, all lines at once.

It gives what `vowpal.VowpalLog` gives a line at a time, and leaves every unusual or faulty block to that.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from manyarms.bandits.logs.log import SMALLEST_PROPENSITY, Batch, Fields, unit_hashes
from manyarms.bandits.logs.sparse import MAX_FEATURES, ROUNDED_ONE
from manyarms.tables.tables import LARGEST, NUMBER

_LABEL = r"^[0-9]{1,15}:[-+.0-9eE]+:[-+.0-9eE]+$"
_MAX_CELLS = 2**23


class Unusual(Exception):
    """The block needs the line parser."""


def plain_batch(first_line: int, block: bytes, fields: Fields, *, multiline: bool) -> Batch:
    """Parse a block of `--cb` lines, or of `--cb_adf` decisions if `multiline`. Raises `Unusual`."""
    lines = pc.split_pattern(pa.array([block[:-1]], pa.binary()).view(pa.string()), "\n").values
    sections = pc.split_pattern(lines, "|")
    starts = sections.offsets.to_numpy()
    labels = sections.values.take(starts[:-1])
    if b"'" in block:
        labels = pc.replace_substring_regex(labels, r"(^|\s)'\S*\s*$", "")
    labels = pc.ascii_trim_whitespace(labels).dictionary_encode()
    codes = labels.indices.to_numpy()
    is_label = _numpy(pc.match_substring_regex(labels.dictionary, _LABEL))
    is_empty, is_shared = (_numpy(pc.equal(labels.dictionary, word))[codes] for word in ("", "shared"))
    has_bar = np.diff(starts) > 1
    is_blank = is_empty & ~has_bar
    labelled = np.flatnonzero(is_label[codes] & has_bar)
    others = np.count_nonzero((is_empty | is_shared) & has_bar) if multiline else 0
    _require(0 < len(labelled) == len(lines) - np.count_nonzero(is_blank) - others)

    parts = _floats(pc.split_pattern(labels.dictionary.filter(is_label), ":").values).reshape(-1, 3)
    _require(parts[:, 2].min() >= SMALLEST_PROPENSITY and parts[:, 2].max() <= ROUNDED_ONE)
    actions, costs, propensities = parts.T.take((is_label.cumsum() - 1)[codes[labelled]], axis=1)
    row_of_line = np.full(len(lines), -1)
    if multiline:
        firsts = np.flatnonzero(~is_blank & np.append(True, is_blank[:-1]))
        ends = np.flatnonzero(~is_blank & np.append(is_blank[1:], True)) + 1
        shared = is_shared[firsts]
        _require(len(firsts) == len(labelled) and np.count_nonzero(shared) == np.count_nonzero(is_shared))
        _require(((firsts <= labelled) & (labelled < ends)).all())
        counts = ends - firsts - shared
        _require(len(firsts) * counts.max() <= _MAX_CELLS)
        row_of_line[firsts[shared]] = np.flatnonzero(shared)
        arms, names = labelled - firsts - shared, np.arange(counts.max())
        offered = names < counts[:, None]
    else:
        row_of_line[labelled] = np.arange(len(labelled))
        arms, names = pd.factorize(actions.astype(np.int64))
        offered = None

    index = first_line + labelled
    context = pd.DataFrame(index=index)
    units = None
    if fields.names is None or fields.names or fields.unit:
        row_of_section = row_of_line.repeat(np.diff(starts))
        row_of_section[starts[:-1]] = -1
        kept = np.flatnonzero(row_of_section >= 0)
        rows, features, values = _features(sections.values.take(kept), row_of_section[kept], block.isascii())
        context = _columns(rows, features, values, index, fields)
        units = _units(rows, features, values, index, fields.unit) if fields.unit else None
    return Batch(
        names.tolist(), arms, 0.0 - costs, np.minimum(propensities, 1), context, offered, units=units
    )


def _features(
    sections: pa.Array, rows: np.ndarray, is_ascii: bool
) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Return the row, the full name and the value of each feature in some namespaces."""
    words = (pc.ascii_split_whitespace if is_ascii else pc.utf8_split_whitespace)(sections)
    starts = words.offsets.to_numpy()
    is_feature = _numpy(pc.binary_length(words.values)) > 0
    is_feature[starts[:-1]] = False  # the namespace's name, which is empty after a space
    owners = np.arange(len(sections)).repeat(np.diff(starts))[is_feature]
    halves = pc.split_pattern(words.values.filter(is_feature), ":", max_splits=1)
    firsts = halves.offsets.to_numpy()
    names = halves.values.take(firsts[:-1])
    _require(_numpy(pc.binary_length(names)).all())
    has_value = np.diff(firsts) > 1
    given = halves.values.take(firsts[:-1][has_value] + 1)
    values = np.ones(len(names))
    try:
        values[has_value] = _floats(given)
    except Unusual:  # some are categories, as in city:paris
        is_number = _numpy(pc.match_substring_regex(given, f"(?i)^(?:{NUMBER})$"))
        texts = given.filter(~is_number)
        _require(not _numpy(pc.match_substring_regex(texts, r"(?i)^([-+]?\.?\p{Nd}|nan$|$)")).any())
        values[np.flatnonzero(has_value)[is_number]] = _floats(given.filter(is_number))
        has_value[has_value] = ~is_number
        names = pc.replace_with_mask(
            names, has_value, pc.binary_join_element_wise(names.filter(has_value), texts, "=")
        )
    spaces = words.values.take(starts[:-1])
    if _numpy(pc.binary_length(spaces)).any():
        _require(not _numpy(pc.match_substring(spaces, ":")).any())
        prefixes = pc.if_else(pc.equal(spaces, ""), spaces, pc.binary_join_element_wise(spaces, "", "^"))
        names = pc.binary_join_element_wise(prefixes.take(owners), names, "")
    return rows[owners], names, values


def _columns(
    rows: np.ndarray, features: pa.Array, values: np.ndarray, index: np.ndarray, fields: Fields
) -> pd.DataFrame:
    names = pc.unique(features) if fields.names is None else pa.array(fields.names, pa.string())
    _require(len(names) <= MAX_FEATURES and len(names) * len(index) <= _MAX_CELLS)
    columns = _numpy(pc.index_in(features, names).fill_null(len(names)))  # a spare column takes the others
    sums = np.bincount(columns * len(index) + rows, values, (len(names) + 1) * len(index))
    return pd.DataFrame(
        sums.astype(float, copy=False).reshape(-1, len(index))[:-1].T, index, names.to_pylist(), copy=False
    )


def _units(
    rows: np.ndarray, features: pa.Array, values: np.ndarray, index: np.ndarray, unit: str
) -> np.ndarray:
    users = np.full(len(index), "", object)
    named = _numpy(pc.starts_with(features, f"{unit}="))
    users[rows[named]] = _numpy(pc.utf8_slice_codeunits(features.filter(named), len(unit) + 1))
    numbered = _numpy(pc.equal(features, unit))
    users[rows[numbered]] = [str(value).removesuffix(".0") for value in values[numbered].tolist()]
    return unit_hashes(pd.Series(users, index))


def _floats(texts: pa.Array) -> np.ndarray:
    try:
        values = _numpy(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        raise Unusual from None
    _require((np.abs(values) <= LARGEST).all())
    return values


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _require(condition: object) -> None:
    if not condition:
        raise Unusual
