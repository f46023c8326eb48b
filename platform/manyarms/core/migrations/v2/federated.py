"""Version 2 of federated policies and runs, and how version 1 split the rows of the runs that it began."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import mtrand

from manyarms_models.state import State

_SPLIT_STREAM = 0


def _fedex_policy(state: State) -> State:
    arguments = state.pop("options") | {"space": state.pop("space")}
    return state | {"arguments": arguments | ({"clients": len(state["codes"])} if "codes" in state else {})}


def _auto_policy(state: State) -> State:
    if state["model"] is not None:
        del state["model"]["averaging_rate"]
    space = state["fedex"] and state["fedex"]["space"]
    arguments = {"rounds": state.pop("rounds"), "space": space, "optimizers": ["sgd"]}
    return state | {
        "arguments": arguments,
        "optimizer": "sgd",
        "fedex": state["fedex"] and _fedex_policy(state["fedex"]),
    }


def _job(state: State, settings: State) -> State:
    server = state["server"]
    tuner = state.pop("tuner", None)
    if settings.get("tuner") == "auto":
        model = server["model"] if tuner else None
        policy = _auto_policy({"rounds": settings["rounds"], "tuner": tuner, "model": model, "fedex": None})
        server = {"auto": policy, "summary": server.get("summary", {"roll_backs": 0, "restarts": 0})}
    else:
        server = {
            "server": {"velocity": 0.0, "second_moment": settings.get("server.tau", 1e-3) ** 2} | server
        }
    rounds: State = server | {"client_states": {}, "aggregator": None}
    kept = {key: state[key] for key in ("evaluations", "latest", "counts")}
    return kept | {"done": state["round"], "rounds": rounds, "policy": _fedex_policy(state["policy"])}


def _pins(settings: State) -> State:
    pins = {"tuner": settings.get("tuner", "fedex"), "data.version": 1}
    pins["data.encoding_version"] = settings.get("data.encoding_version", 1)
    if pins["tuner"] == "auto":
        pins["train.optimizer"] = "sgd"
    return pins | ({"send_frozen": True} if settings.get("model.factory") else {})


FILES: dict[str, Callable[[State], State]] = {
    "FedExPolicy": _fedex_policy,
    "PFedExPolicy": _fedex_policy,
    "AutoFedPolicy": _auto_policy,
}
JOBS: dict[str, Callable[[State, State], State]] = {"fedex": _job}
PINS: dict[str, Callable[[State], State]] = {"fedex": _pins}


class ReleasedSplitter:
    """Splits a client's rows as version 1 did. Its methods are those of the federated job's `Splitter`."""

    def __init__(self, data: Any, seed: int, of_tables: bool) -> None:
        self._data = data
        self._seed = seed
        self._of_tables = of_tables
        is_by_client = data.folder is not None or data.clients is not None
        self._shared = None if is_by_client else self._rng()

    def shuffled(self, client: int, rows: np.ndarray) -> np.ndarray:
        rng = self._shared or self._rng(client)
        if rng is not self._shared and not self._of_tables:
            rng.integers(2**63)  # it seeded the global generators
        return rng.permutation(rows)

    def held_out(self, client: int, rows: int, *, needs_test: bool) -> tuple[int, int]:
        test = min(rows - 1, round(self._data.test_fraction * rows)) if needs_test else 0
        return _validation_rows(rows - test, self._data), test

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(_SPLIT_STREAM, *key)))


def split_table_as_released(
    owners: np.ndarray, data: Any, rng: np.random.Generator
) -> list[list[np.ndarray]]:
    """Return each client's training, validation and test rows. The test rows come from the whole table."""
    order = rng.permutation(len(owners))
    spare = np.delete(order, np.unique(owners[order], return_index=True)[1])
    is_test = np.zeros(len(owners), bool)
    is_test[rng.permutation(spare)[: max(1, round(data.test_fraction * len(owners)))]] = True
    shards = []
    for rows in np.split(order[owners[order].argsort(kind="stable")], np.cumsum(np.bincount(owners))[:-1]):
        kept = rows[~is_test[rows]]
        validation = _validation_rows(len(kept), data)
        shards.append([kept[validation:], kept[:validation], rows[is_test[rows]]])
    return shards


def seed_numpy_as_released(seed: int) -> None:
    """Give numpy's global generator the algorithm with which version 1 called a factory."""
    mtrand.set_bit_generator(np.random.PCG64(seed))


def _validation_rows(rows: int, data: Any) -> int:
    return min(rows - 1, int(data.validation_fraction * rows + 1e-9))
