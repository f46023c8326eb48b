"""Vowpal Wabbit's text formats for logged decisions: `--cb`, with or without `--eval`, and `--cb_adf`."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from manyarms.bandits.logs.log import Batch, Fields
from manyarms.bandits.logs.sparse import Decision, SparseLog
from manyarms.bandits.logs.vowpal_columns import Unusual, plain_batch
from manyarms.tables.files import File, text_head
from manyarms.tables.tables import NUMBER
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


def dialect_of(path: File) -> str | None:
    """Tell which of Vowpal Wabbit's formats a file has, if any: `cb`, `cb_eval`, `cb_adf` or `dsjson`."""
    head = text_head(path).strip()
    if _EVENT.search(head):
        return "dsjson"
    if _OTHER_LABEL.search(head):
        return "cb"  # whose reader says what they are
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
    """Tell whether each label starts with a bare action that sometimes recurs, as no list of offers would."""
    return all(words[0].isdecimal() for words in labels) and any(
        word.partition(":")[0] == words[0] for words in labels for word in words[1:]
    )


@dataclass(slots=True)
class _Line:
    number: int
    words: list[str]  # of the label, less the tag
    features: str


def _is_tag(words: list[str]) -> bool:
    """Tell whether the word that touches the bar is a tag. It is, unless it is the line's only label."""
    labelled_before = any(":" in word or word == "shared" for word in words[:-1])
    return labelled_before or not (":" in words[-1] or words[-1] == "shared")


class VowpalLog(SparseLog):
    """An arm of `cb` and `cb_eval` is its action's number."""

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
            return plain_batch(line, block, fields, multiline=self.has_items)
        except Unusual:
            return None

    def _decisions(self, lines: Iterable[tuple[int, str]]) -> Iterator[Decision]:
        if self.has_items:
            groups = itertools.groupby(self._lines(lines), bool)
            return filter(
                None, (self._block(list(filter(None, group))) for filled, group in groups if filled)
            )
        return filter(None, map(self._single, filter(None, self._lines(lines))))

    def _lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[_Line | None]:
        """Yield `None` for an empty line. A line without a bar has no label, as when it was cut short."""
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

    def _single(self, line: _Line) -> Decision | None:
        """Read a `--cb` line. The words beside its label are the other actions that were on offer."""
        words = line.words[self._dialect == "cb_eval" :]
        offered = [self._action(line, word) for word in words] if len(words) > 1 else []
        if not (labels := [word for word in words if ":" in word]):
            self._note_unlabelled(line.number)
            return None
        label = labels[self._observed(line, labels)]
        return Decision(line.number, self._action(line, label), *self._label(line, label), line, offered)

    def _block(self, lines: list[_Line]) -> Decision | None:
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
        return Decision(line.number, observed[0], *outcome, shared, range(len(actions)), actions)

    def _observed(self, line: _Line, labels: list[str]) -> int:
        """Return the index of the label that counts: the first that has a probability."""
        if len(labels) == 1:
            return 0
        self._note(line.number, "line(s) have several costs, of which the first with a probability counts.")
        return next((at for at, label in enumerate(labels) if re.search(r":.*:.*[1-9]", label)), 0)

    def _action(self, line: _Line, word: str) -> int:
        action = word.partition(":")[0]
        if not (action.isdecimal() and len(action) < 19):
            raise self._fault(line.number, f"the action is {action!r}; those of --cb are whole numbers.")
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
        """Each namespace has its `name=text` and `name:number` as fields, and its plain words as `words`."""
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
        """Yield each feature's namespace, name and value, if any. One without a name gets its place."""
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
