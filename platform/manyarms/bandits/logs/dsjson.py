"""Vowpal Wabbit's JSON logs, an event a line: `--dsjson`, which Azure Personalizer wrote, and `--json`."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from manyarms.bandits.logs.sparse import Decision, SparseLog
from manyarms.tables.files import numbered_lines
from manyarms_models.bandits.features import merged, plain_tree, sparse_features
from manyarms_models.bandits.items import MAX_SLOTS


class _Example(NamedTuple):
    number: int
    fields: dict[str, Any]


class JsonLog(SparseLog):
    """An event has one label, or in `_outcomes` one for each slot."""

    has_items = True

    def _decisions(self) -> Iterator[Decision]:
        drop_rate = None
        for number, text in numbered_lines(self.path):
            if not text.strip():
                continue
            if (event := _object_in(text)) is None:
                self._note(number, "line(s) are no JSON object, and were left out.")
            elif event.get("_skipLearn") or event.get("pdrop") == 1:
                self._note(number, "event(s) are marked not to be learnt, and were left out.")
            elif decisions := self._event(number, event):
                drop_rate = event.get("pdrop", 0) if drop_rate is None else drop_rate
                if event.get("pdrop", 0) != drop_rate:
                    self._note(number, "event(s) have another pdrop than the first. All count alike here.")
                yield from decisions
            else:
                self._note_unlabelled(number)

    def _event(self, line: int, event: dict[str, Any]) -> list[Decision]:
        shared = event["c"] if isinstance(event.get("c"), dict) and "_multi" not in event else event
        actions = [_Example(line, action) for action in self._objects(line, shared, "_multi")]
        if "_outcomes" in event:
            return self._slots(line, shared, actions, self._objects(line, event, "_outcomes"))
        label = {key.lower(): value for key, value in event.items() if key.lower().startswith("_label")}
        for place, action in enumerate(actions):
            if isinstance(text := action.fields.get("_label"), str) and text.count(":") == 2:
                _, cost, probability = text.split(":")
                label = {"_labelindex": place, "_label_cost": cost, "_label_probability": probability}
        if "_label_cost" not in label:
            return []
        if not actions:
            raise self._fault(line, "the event has a label, but lists no actions in _multi.")
        outcome = self._outcome(line, label["_label_cost"], label.get("_label_probability"))
        place = self._place(line, "_labelIndex", label.get("_labelindex"), len(actions))
        offered = _on_offer(event, place, len(actions))
        return [Decision(line, place, *outcome, _Example(line, shared), offered, actions)]

    def _slots(
        self, line: int, shared: dict[str, Any], actions: list[_Example], outcomes: list[dict[str, Any]]
    ) -> list[Decision]:
        if len(outcomes) > MAX_SLOTS:
            raise self._fault(line, f"the event has over {MAX_SLOTS} slots, the limit.")
        slots = self._objects(line, shared, "_slots") + [{}] * len(outcomes)
        decisions: list[Decision] = []
        for number, (slot, outcome) in enumerate(zip(slots, outcomes, strict=False)):
            if "_label_cost" not in outcome:
                break
            place = self._place(line, "_a", _first(outcome.get("_a")), len(actions))
            included = slot["_inc"] if isinstance(slot.get("_inc"), list) else range(len(actions))
            left = {self._place(line, "_inc", action, len(actions)) for action in included}
            left -= {decision.arm for decision in decisions}
            earned = self._outcome(line, outcome["_label_cost"], _first(outcome.get("_p")))
            context = _Example(line, merged([shared, {"slot": slot}]))
            decisions.append(Decision(line, place, *earned, context, sorted(left | {place}), actions, number))
        return decisions

    def _objects(self, line: int, parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
        found = parent.get(key) or []
        if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
            raise self._fault(line, f"{key} must be a list of objects.")
        return found

    def _place(self, line: int, key: str, place: Any, actions: int) -> int:
        if type(place) not in (int, float) or not 0 <= place < actions or place % 1:
            raise self._fault(
                line, f"{key} is {place!r}; it must be the place of one of {actions} action(s), from 0."
            )
        return int(place)

    def _features(self, example: _Example) -> list[tuple[str, float]]:
        return self._parsed(example)[1]

    def _tree(self, example: _Example) -> dict[str, Any]:
        """Personalizer's wrappers are taken off, so that the fields are those that `manyarms serve` sees."""
        tree, _ = self._parsed(example)
        wrapper = "j" if "_tag" in example.fields else "FromUrl"
        parts = tree.get(wrapper)
        if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
            return tree
        return merged(parts) | {key: tree[key] for key in tree if key not in (wrapper, "i")}

    def _id(self, action: _Example) -> str:
        if isinstance(tag := action.fields.get("_tag"), str):
            return tag
        return hashlib.blake2b(json.dumps(sorted(self._features(action))).encode(), digest_size=8).hexdigest()

    def _parsed(self, example: _Example) -> tuple[dict[str, Any], list[tuple[str, float]]]:
        """Its features, nested and flat."""
        try:
            tree = plain_tree("features", _without_remarks(example.fields))
            return tree, list(sparse_features(tree))
        except (ValueError, RecursionError, OverflowError) as error:
            raise self._fault(example.number, str(error)) from None


def _object_in(line: str) -> dict[str, Any] | None:
    """A key that is null counts as absent, which is what a data frame means by it."""
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(parsed, dict):
        return None
    return {key: value for key, value in parsed.items() if value is not None}


def request_features(parts: Sequence[dict[str, Any]] | None) -> dict[str, Any]:
    """Turn a Personalizer feature list into nested features.

    The service and the reader of logs both call this, so a policy is served the features that it was
    evaluated on. A key that starts with an underscore is no feature, except that `_text` gives its words.
    """
    return merged([_without_remarks(part) for part in parts or ()])


def _without_remarks(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_without_remarks(inner) if isinstance(inner, dict | list) else inner for inner in tree]
    kept = {
        key: _without_remarks(inner) if isinstance(inner, dict | list) else inner
        for key, inner in tree.items()
        if not key.startswith("_")
    }
    if isinstance(tree.get("_text"), str):
        kept["words"] = tree["_text"].split()
    return kept


def _first(given: Any) -> Any:
    return given[0] if isinstance(given, list) and given else given


def _on_offer(event: dict[str, Any], chosen: int, actions: int) -> list[int]:
    """All actions, unless `a`, counted from 1, lists fewer that share all the probability in `p`."""
    listed = event.get("a")
    chances = event.get("p")
    if isinstance(listed, list) and isinstance(chances, list) and len(listed) < actions:
        total = sum(chance for chance in chances if isinstance(chance, int | float))
        if abs(total - 1) < 1e-3:
            return [place for place in range(actions) if place == chosen or place + 1 in listed]
    return list(range(actions))
