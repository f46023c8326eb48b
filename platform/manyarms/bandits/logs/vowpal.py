"""Vowpal Wabbit's text formats for logged decisions: `--cb`, with or without `--eval`, and `--cb_adf`.

Arrow parses a plain block of lines at once. The line parser takes every unusual or faulty block.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from manyarms.bandits.logs.log import SMALLEST_PROPENSITY, Batch, Fields, unit_hashes
from manyarms.bandits.logs.sparse import MAX_FEATURES, ROUNDED_ONE, ParsedRow, SparseLog
from manyarms.tables.files import File, text_head
from manyarms.tables.tables import LARGEST, NUMBER
from manyarms_models.bandits.features import merged

_JSON = re.compile(r'\{\s*"')
_EVENT = re.compile(r'^\[?\{.*"(_multi|_outcomes|_label(_?(?i:cost|ca|index))?)"\s*:', re.MULTILINE)
_LABELLED = re.compile(r"^[^|\n]*?\d:[^|\n]*\|", re.MULTILINE)
_SHARED = re.compile(r"^[ \t]*shared\b", re.MULTILINE)
_BARE = re.compile(r"^[^|:\n]*\|", re.MULTILINE)
_NUMBER = re.compile(NUMBER, re.IGNORECASE)
_OTHER_KINDS = {"slates": "slates", "ca": "continuous actions", "ccb": "slots as text (--dsjson is read)"}
_OTHER_LABEL = re.compile(r"^(slates|ccb) (shared|action|slot)\b|^ca \S+:", re.MULTILINE)
_LIKE_A_NUMBER = re.compile(r"[-+]?\.?\d")
_PLAIN_LABEL = r"^[0-9]{1,15}:[-+.0-9eE]+:[-+.0-9eE]+$"
_MAX_CELLS = 2**23


def dialect_of(path: File) -> str | None:
    """Tell which of Vowpal Wabbit's formats a file has, if any: `cb`, `cb_eval`, `cb_adf` or `dsjson`."""
    head = text_head(path).strip()
    if _EVENT.search(head):
        return "dsjson"
    if _OTHER_LABEL.search(head):
        return "cb"  # the cb reader then reports the unsupported kind of label
    if _JSON.match(head) or not (labelled := _LABELLED.search(head)):
        return None
    if "propensity" in head[: labelled.start()].lower() and not _SHARED.match(head):
        return None  # a table whose cells are set apart by bars, and start with a time of day
    labels = [label[:-1].split() for label in _LABELLED.findall(head)]
    if _SHARED.search(head) or (_BARE.search(head) and _is_in_blocks(head, labels)):
        return "cb_adf"
    return "cb_eval" if _is_for_eval(labels) else "cb"


def _is_in_blocks(head: str, labels: list[list[str]]) -> bool:
    """Tell whether lines without a label are a decision's other actions, and not unlabelled decisions."""
    blocks = re.split(r"\n\s*\n", head)
    return len(labels) == 1 or (len(blocks) > 1 and len(labels) <= 1.5 * len(blocks))


def _is_for_eval(labels: list[list[str]]) -> bool:
    """Guess whether the labels are for `--eval`, which puts a bare action number first on each line.

    That action sometimes recurs later in the line, which never happens in a list of offered actions.
    """
    return all(words[0].isdecimal() for words in labels) and any(
        word.partition(":")[0] == words[0] for words in labels for word in words[1:]
    )


@dataclass(slots=True)
class _Line:
    number: int
    words: list[str]  # the label's words, without the tag
    features: str


def _is_tag(words: list[str]) -> bool:
    """Return whether the word touching the `|` is a tag, which it is unless it is the line's only label."""
    labelled_before = any(":" in word or word == "shared" for word in words[:-1])
    return labelled_before or not (":" in words[-1] or words[-1] == "shared")


class VowpalLog(SparseLog):
    """A log in Vowpal Wabbit's text format. In `cb` and `cb_eval`, an arm is the action's number."""

    def __init__(self, path: File, dialect: str, arm: str | None) -> None:
        super().__init__(path, arm)
        self._dialect = dialect
        self.has_items = self.splits_at_blank_lines = dialect == "cb_adf"
        self.first_arm = 0 if self.has_items else 1

    def remarks(self) -> list[str]:
        remark = "The log is read as one for --eval: the action that leads each line is left out."
        return [remark] * (self._dialect == "cb_eval")

    def _plain_batch(self, line: int, block: bytes, fields: Fields) -> Batch | None:
        if self._dialect == "cb_eval" or self._arm or fields.nested:
            return None
        try:
            return _parse_with_arrow(line, block, fields, multiline=self.has_items)
        except _Unusual:
            return None

    def _decisions(self, lines: Iterable[tuple[int, str]]) -> Iterator[ParsedRow]:
        if self.has_items:
            groups = itertools.groupby(self._lines(lines), bool)
            blocks = (list(filter(None, group)) for filled, group in groups if filled)
            return filter(None, map(self._block, blocks))
        return filter(None, map(self._single, filter(None, self._lines(lines))))

    def _lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[_Line | None]:
        """Split each line into label and features, and yield `None` for an empty line.

        A line without a `|`, such as a truncated line, is treated as unlabelled.
        """
        for number, text in lines:
            label, bar, features = text.partition("|")
            words = label.split()
            if len(words) > 1 and words[0] in _OTHER_KINDS:
                raise self._unsupported(number, _OTHER_KINDS[words[0]])
            if not bar:
                yield _Line(number, ["shared"] * (words == ["shared"]), "") if words else None
                continue
            if words and (words[-1][0] == "'" or (not label[-1].isspace() and _is_tag(words))):
                words.pop()
            yield _Line(number, words, features)

    def _single(self, line: _Line) -> ParsedRow | None:
        """Read a `--cb` line. The words beside its label are the other actions that were on offer."""
        words = line.words[self._dialect == "cb_eval" :]
        offered = [self._action(line, word) for word in words] if len(words) > 1 else []
        if not (labels := [word for word in words if ":" in word]):
            self._note_unlabelled(line.number)
            return None
        label = labels[self._observed(line, labels)]
        return ParsedRow(line.number, self._action(line, label), *self._label(line, label), line, offered)

    def _block(self, lines: list[_Line]) -> ParsedRow | None:
        shared = lines[0] if lines[0].words[:1] == ["shared"] else None
        actions = lines[bool(shared) :]
        chosen = [place for place, line in enumerate(actions) if any(":" in word for word in line.words)]
        observed = [place for place in chosen if actions[place].words[0].count(":") == 2] or chosen
        for line in actions:
            if line.words[:1] == ["shared"] or (len(observed) > 1 and line is actions[observed[1]]):
                raise self._fault(
                    line.number, "a second decision starts here. Put an empty line between them."
                )
            if len(line.words) > 1 or (line.words and line.words[0].lower() == "shared"):
                raise self._fault(line.number, f"{' '.join(line.words)!r} is neither one label nor shared.")
        if not observed:
            self._note_unlabelled(lines[0].number)
            return None
        line = actions[observed[0]]
        outcome = self._label(line, line.words[0])
        return ParsedRow(line.number, observed[0], *outcome, shared, range(len(actions)), actions)

    def _observed(self, line: _Line, labels: list[str]) -> int:
        """Return the index of the label that counts: the first that has a probability."""
        if len(labels) == 1:
            return 0
        self._note(line.number, "line(s) have several costs, of which the first with a probability counts.")
        return next((at for at, label in enumerate(labels) if re.search(r":.*:.*[1-9]", label)), 0)

    def _action(self, line: _Line, word: str) -> int:
        action = word.partition(":")[0]
        if not (action.isdecimal() and len(action) < 19):
            raise self._fault(line.number, f"the action is {action!r}; --cb actions must be whole numbers.")
        return int(action)

    def _label(self, line: _Line, label: str) -> tuple[float, float]:
        parts = label.split(":")
        if len(parts) != 3 or not parts[2]:
            raise self._fault(line.number, f"the label {label} needs a propensity: ACTION:COST:PROBABILITY.")
        return self._outcome(line.number, parts[1], parts[2])

    def _features(self, example: _Line) -> Iterator[tuple[str, float]]:
        """Name each feature `namespace^feature`."""
        for space, name, value in self._words(example):
            yield f"{space}^{name}" if space else name, 1.0 if value is None else value

    def _tree(self, example: _Line) -> dict[str, Any]:
        """Nest a line's features by namespace.

        `name=text` and `name:number` become fields, the rest `words`.
        """
        spaces: dict[str, list[dict[str, Any]]] = {}
        for space, name, value in self._words(example):
            key, equals, text = name.partition("=")
            field = {name: value} if value is not None else {key: text} if equals else {"words": name}
            spaces.setdefault(space, []).append(field)
        default = spaces.pop("", [])
        return merged(default + [{space: merged(fields)} for space, fields in spaces.items()])

    def _id(self, action: _Line) -> str:
        return hashlib.blake2b(" ".join(action.features.split()).encode(), digest_size=8).hexdigest()

    def _words(self, line: _Line) -> Iterator[tuple[str, str, float | None]]:
        """Yield each feature's namespace, name and optional value. Unnamed features are numbered from 0."""
        for section in line.features.split("|"):
            words = section.split()
            heading = words.pop(0) if words and not section[0].isspace() else ""
            space, colon, factor = heading.partition(":")
            scale = self._number(line.number, f"the scale of {space}", factor) if colon else None
            unnamed = itertools.count()
            for word in words:
                name, colon, value = word.partition(":")
                name = name or str(next(unnamed))
                if not value:
                    yield space, name, scale
                elif _NUMBER.fullmatch(value):
                    number = self._number(line.number, name, value)
                    yield space, name, number if scale is None else number * scale
                elif value.lower() != "nan":
                    if _LIKE_A_NUMBER.match(value):
                        self._note(line.number, "value(s) only start like a number, and were read as text.")
                    yield space, f"{name}={value}", scale


class _Unusual(Exception):
    """Raised when Arrow's fast path cannot parse a block, which then goes to the line-by-line parser."""


def _parse_with_arrow(first_line: int, block: bytes, fields: Fields, *, multiline: bool) -> Batch:
    """Parse a block of `--cb` lines, or of `--cb_adf` decisions if `multiline`. Raises `_Unusual`."""
    lines = pc.split_pattern(pa.array([block[:-1]], pa.binary()).view(pa.string()), "\n").values
    sections = pc.split_pattern(lines, "|")
    starts = sections.offsets.to_numpy()
    labels = sections.values.take(starts[:-1])
    if b"'" in block:
        labels = pc.replace_substring_regex(labels, r"(^|\s)'\S*\s*$", "")
    labels = pc.ascii_trim_whitespace(labels).dictionary_encode()
    codes = labels.indices.to_numpy()
    is_label = _numpy(pc.match_substring_regex(labels.dictionary, _PLAIN_LABEL))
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
        rows, features, values = _split_features(
            sections.values.take(kept), row_of_section[kept], block.isascii()
        )
        context = _columns(rows, features, values, index, fields)
        units = _units(rows, features, values, index, fields.unit) if fields.unit else None
    return Batch(
        names.tolist(), arms, 0.0 - costs, np.minimum(propensities, 1), context, offered, units=units
    )


def _split_features(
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
    except _Unusual:  # some are categories, as in city:paris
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
        raise _Unusual from None
    _require((np.abs(values) <= LARGEST).all())
    return values


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _require(condition: object) -> None:
    if not condition:
        raise _Unusual
