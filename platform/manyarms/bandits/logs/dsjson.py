"""Vowpal Wabbit's JSON logs, an event a line: `--dsjson`, which Azure Personalizer wrote, and `--json`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from manyarms.bandits.logs.log import Fields
from manyarms.bandits.logs.sparse import ParsedRow, SparseLog
from manyarms.tables.files import File, text_head
from manyarms_models.bandits.features import leaves, merged, plain_tree, sparse_features
from manyarms_models.bandits.items import MAX_SLOTS

_LABEL_PARTS = ("_label_action", "_label_cost", "_label_probability")


def request_features(parts: Sequence[dict[str, Any]] | None) -> dict[str, Any]:
    """Turn a Personalizer feature list into nested features.

    The service and the reader of logs both call this, so a policy is served the features that it was
    evaluated on. A key that starts with an underscore is no feature, except that `_text` gives its words.
    """
    return merged([_without_metadata(part) for part in parts or ()])


class _Example(NamedTuple):
    """The JSON of a context, action or slot. Personalizer logs its feature list under the key `wrapper`."""

    number: int
    fields: dict[str, Any]
    wrapper: str


class JsonLog(SparseLog):
    """A log in Vowpal Wabbit's JSON format, with one event on each line.

    An event has one label, or a label for each slot in `_outcomes`. If events do not list their actions in
    `_multi`, the arms are numbers.
    """

    def __init__(self, path: File, arm: str | None, has_items: bool | None = None) -> None:
        super().__init__(path, arm)
        self.has_items = '"_multi"' in text_head(path) if has_items is None else has_items
        self.first_arm = 0 if self.has_items else 1

    def _decisions(self, lines: Iterable[tuple[int, str]]) -> Iterator[ParsedRow]:
        for number, text in lines:
            if not text.strip():
                continue
            if (event := _object_in(text)) is None:
                self._note(number, "line(s) are no JSON object, and were left out.")
            elif event.get("_skipLearn") or event.get("pdrop") == 1:
                self._note(number, "event(s) are marked not to be learnt, and were left out.")
            elif decisions := self._event(number, event):
                if not 0 <= (drop_rate := self._number(number, "pdrop", event.get("pdrop", 0))) < 1:
                    raise self._fault(number, f"pdrop is {drop_rate}; it must be a probability.")
                for decision in decisions:
                    decision.count = 1 / (1 - drop_rate)
                    yield decision
            else:
                self._note_unlabelled(number)

    def _event(self, line: int, event: dict[str, Any]) -> list[ParsedRow]:
        if "_label_ca" in event:
            raise self._unsupported(line, "continuous actions")
        shared = event["c"] if isinstance(event.get("c"), dict) and "_multi" not in event else event
        context = _Example(line, shared, "FromUrl")
        actions = [
            _Example(line, each, "j" if "_tag" in each else "")
            for each in self._objects(line, shared, "_multi")
        ]
        if "_outcomes" in event:
            if any("_slot_id" in action.fields for action in actions):
                raise self._unsupported(line, "slates, with one cost for all their slots")
            return self._slots(context, actions, self._objects(line, event, "_outcomes"))
        label = _label_of(event)
        for place, action in enumerate(actions):
            if "_label" in action.fields and "_label_cost" in (own := _label_of(action.fields)):
                label = own | {"_labelindex": place}
        if "_label_cost" not in label:
            return []
        self._refuse_apprentice(line, event, label["_label_cost"])
        outcome = self._outcome(line, label["_label_cost"], label.get("_label_probability"))
        if not self.has_items and not actions:
            arm = self._number(line, "_label_Action", label.get("_label_action"))
            if arm % 1 or arm < 0:
                raise self._fault(line, f"_label_Action is {arm}; --cb actions must be whole numbers.")
            return [ParsedRow(line, int(arm), *outcome, context)]
        if not (self.has_items and actions):
            raise self._fault(line, "the event has a label, but only some events list actions in _multi.")
        place = self._place(line, "_labelIndex", label.get("_labelindex"), len(actions))
        return [ParsedRow(line, place, *outcome, context, _on_offer(event, place, len(actions)), actions)]

    def _slots(
        self, context: _Example, actions: list[_Example], outcomes: list[dict[str, Any]]
    ) -> list[ParsedRow]:
        line = context.number
        if len(outcomes) > MAX_SLOTS:
            raise self._fault(line, f"the event has over {MAX_SLOTS} slots, the limit.")
        slots = self._objects(line, context.fields, "_slots") + [{}] * len(outcomes)
        decisions: list[ParsedRow] = []
        for number, (slot, outcome) in enumerate(zip(slots, outcomes, strict=False)):
            if "_label_cost" not in outcome:
                break
            self._refuse_apprentice(line, outcome, outcome["_label_cost"])
            place = self._place(line, "_a", _first(outcome.get("_a")), len(actions))
            lists = (part.get("_inc") for part in [slot, *_parts(slot, "sj")])
            included = next((each for each in lists if isinstance(each, list)), range(len(actions)))
            left = {self._place(line, "_inc", action, len(actions)) for action in included}
            left -= {decision.arm for decision in decisions}
            earned = self._outcome(line, outcome["_label_cost"], _first(outcome.get("_p")))
            features = self._tree(_Example(line, slot, "sj"))
            decisions.append(
                ParsedRow(line, place, *earned, context, sorted(left | {place}), actions, number, features)
            )
        return decisions

    def _refuse_apprentice(self, line: int, labelled: dict[str, Any], cost: Any) -> None:
        if labelled.get("_original_label_cost") not in (None, cost):
            raise self._fault(
                line,
                "the event is from apprentice mode: its _label_cost differs from its _original_label_cost. "
                "Users saw only the first action then, so it says nothing of others. "
                "Remove that period's events.",
            )

    def _objects(self, line: int, parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
        found = parent.get(key) or []
        if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
            raise self._fault(line, f"{key} must be a list of objects.")
        return found

    def _place(self, line: int, key: str, place: Any, actions: int) -> int:
        if type(place) not in (int, float) or not 0 <= place < actions or place % 1:
            raise self._fault(
                line, f"{key} is {place!r}; it must be the index of one of {actions} action(s), from 0."
            )
        return int(place)

    def _own_name(self, field: str) -> str:
        return field.removeprefix("FromUrl.")

    def _features(self, example: _Example) -> list[tuple[str, float]]:
        return self._parsed(example)[1]

    def _tree(self, example: _Example) -> dict[str, Any]:
        return self._parsed(example)[0]

    def _context(self, example: _Example, fields: Fields) -> dict[str, Any]:
        if fields.names is None:
            return self._tree(example)
        wanted = set(map(self._own_name, fields.names))
        found = leaves(self._tree(example))
        return merged([{path: value} for path, value in found if wanted & {path, f"{path}={value}"}])

    def _name(self, action: _Example) -> str:
        if self._arm == "_tag" or (
            self._arm == "id" and "i" not in action.fields and "_tag" in action.fields
        ):
            return self._id(action)
        return super()._name(action._replace(wrapper=""))

    def _id(self, action: _Example) -> str:
        if isinstance(tag := action.fields.get("_tag"), str):
            return tag
        return hashlib.blake2b(json.dumps(sorted(self._features(action))).encode(), digest_size=8).hexdigest()

    def _parsed(self, example: _Example) -> tuple[dict[str, Any], list[tuple[str, float]]]:
        """Return the features that the service would make of an example, both nested and flat."""
        parts = [example.fields]
        if (wrapped := _parts(example.fields, example.wrapper)) or example.fields.get(example.wrapper) == []:
            parts = [*wrapped, {k: v for k, v in example.fields.items() if k not in (example.wrapper, "i")}]
        try:
            tree = plain_tree("features", request_features(parts))
            return tree, list(sparse_features(tree))
        except (ValueError, RecursionError, OverflowError) as error:
            raise self._fault(example.number, str(error)) from None


def _object_in(line: str) -> dict[str, Any] | None:
    """Parse a line as a JSON object, or return `None`. Null keys are dropped, since frames export gaps so."""
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(parsed, dict):
        return None
    return {key: value for key, value in parsed.items() if value is not None}


def _label_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the label's fields under lower-case keys, whether it is written as keys, an object or text."""
    label = {key.lower(): value for key, value in fields.items() if key[:6].lower() == "_label"}
    if isinstance(given := label.get("_label"), dict):
        return label | {f"_label_{key.lower()}": value for key, value in given.items()}
    if isinstance(given, str) and given.count(":") == 2:
        return label | dict(zip(_LABEL_PARTS, given.split(":"), strict=True))
    return label


def _parts(fields: dict[str, Any], wrapper: str) -> list[dict[str, Any]]:
    """Return the feature list under a key, or nothing if there is none."""
    parts = fields.get(wrapper)
    return parts if isinstance(parts, list) and all(isinstance(part, dict) for part in parts) else []


def _without_metadata(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_without_metadata(inner) if isinstance(inner, dict | list) else inner for inner in tree]
    kept = {
        key: _without_metadata(inner) if isinstance(inner, dict | list) else inner
        for key, inner in tree.items()
        if not key.startswith("_")
    }
    if isinstance(tree.get("_text"), str):
        kept["words"] = tree["_text"].split()
    return kept


def _first(given: Any) -> Any:
    return given[0] if isinstance(given, list) and given else given


def _on_offer(event: dict[str, Any], chosen: int, actions: int) -> list[int]:
    """Return the 0-based indices of the actions that the logging policy could choose in this event.

    Normally those are all the actions. But the event's list `a` (action numbers, from 1) may name only some,
    with probabilities `p` that sum to 1. Then the others were excluded, and only the listed actions and the
    chosen one are returned.
    """
    listed = event.get("a")
    probabilities = event.get("p")
    if isinstance(listed, list) and isinstance(probabilities, list) and len(listed) < actions:
        total = sum(each for each in probabilities if isinstance(each, int | float))
        if abs(total - 1) < 1e-3:
            return [place for place in range(actions) if place == chosen or place + 1 in listed]
    return list(range(actions))
