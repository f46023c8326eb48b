"""Version 2 of evaluations: several targets, and moments of other terms."""

from collections.abc import Callable

import numpy as np

from manyarms.core.migrations.v2.bandits import upgrade_bandit
from manyarms_models.state import State

_OLD_TERMS = (
    "ips",
    "dm",
    "dr",
    "gain",
    "reward",
    "weight",
    "raw_weight",
    "clipped",
    "paid",
    "weight_paid",
    "1",
    "0",
)
_TERMS = ("1", "1", "reward", "weight", "raw_weight", "ips", "dr", "0", "0")
_NO_PAIRS = {
    "rows": 0,
    "means": np.zeros(2),
    "scatter": np.zeros((2, 2)),
    "cubes": np.zeros((2, 2, 2)),
    "within": np.zeros((2, 2)),
    "by_user": None,
}


def _job(state: State, settings: State) -> State:
    bandits = {name: upgrade_bandit(bandit) for name, bandit in state["target"].items()}
    for bandit in (
        bandits.values() if settings["data.format"] == "dsjson" and not settings["data.context"] else ()
    ):
        for entry in bandit.get("recipe") or ():  # features are now named as the service names them
            entry.update({"column": entry["column"].removeprefix("FromUrl.")} if "column" in entry else {})
    evidence = map(_evidence, state["parts"], state["unseen"])
    return {
        "first": 0,
        "done": sum(part["rows"] for part in state["parts"]),
        "parts": [{"evidence": [each], "paired": _NO_PAIRS} for each in evidence],
        "carried": [state.get("weight_so_far", 1.0)],
        "targets": [bandits],
    }


def _evidence(old: State, unseen: float) -> State:
    def selected(array: np.ndarray) -> np.ndarray:
        padded = np.pad(array, (0, len(_OLD_TERMS) - len(array)))
        return padded[np.ix_(*[[_OLD_TERMS.index(term) for term in _TERMS]] * array.ndim)]

    arrays = {"within": np.zeros((1, 1))} | old | {"means": np.append(old["means"], 1.0)}
    moments = {name: selected(arrays[name]) for name in ("means", "scatter", "cubes", "within")}
    totals = [
        old["rows"] * old["means"][_OLD_TERMS.index(term)]
        for term in ("dm", "clipped", "paid", "weight_paid")
    ]
    return {
        "moments": moments | {"rows": old["rows"], "by_user": None},
        "totals": np.array([*totals, unseen, 0, 0]),
    }


def _pins(settings: State) -> State:
    """Keep version 1's defaults: a table has no context unless named, and rows are not grouped by user."""
    ranks_items = "learner" in (settings["state"] or {}).get("targets", [{}])[0]
    takes_own = settings["data.format"] != "table" or not (settings["target.kind"] or ranks_items)
    return {"data.unit": False} | ({} if takes_own else {"data.context": []})


FILES: dict[str, Callable[[State], State]] = {}
JOBS: dict[str, Callable[[State, State], State]] = {"evaluate": _job}
PINS: dict[str, Callable[[State], State]] = {"evaluate": _pins}
