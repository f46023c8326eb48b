"""Reading a store. The writer, evaluations and the report all ask through these."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from manyarms.core.migrations.v2.bandits import upgrade_bandit
from manyarms.core.saved import stored_class
from manyarms.core.state_file import unpack_state
from manyarms.errors import InputError
from manyarms_models.bandits.arms import Arm

ITEM_ROW = np.dtype("<u4")


class LoggedReward(NamedTuple):
    """A reward, with as much of its decision as learning and counting need."""

    sequence: int
    value: float
    defaulted: int
    id: int
    policy: int
    arm: Arm
    slot: int
    baseline: int
    context: bytes | str
    slot_features: str | None
    item: str | None
    earlier_in_event: float
    """The sum of the rewards that the event's other slots got before this one."""


def rewards_after(db: sqlite3.Connection, sequence: int) -> Iterator[LoggedReward]:
    """In the order of learning."""
    query = """
        SELECT r.sequence, r.value, r.defaulted, d.id, d.policy, d.arm, d.slot, d.baseline, first.context,
            d.slot_features, items.fields,
            CASE WHEN d.item IS NULL THEN 0 ELSE (
                SELECT total(value) FROM rewards
                WHERE decision >= first.id AND +sequence < r.sequence AND decision < coalesce(
                    (SELECT id FROM decisions WHERE id > d.id AND slot = 0 ORDER BY id LIMIT 1), 1 << 62
                )
            ) END
        FROM rewards AS r
        CROSS JOIN decisions AS d ON d.id = r.decision
        CROSS JOIN decisions AS first ON first.id = d.id - d.slot
        LEFT JOIN items ON items.id = d.item
        WHERE r.sequence > ? ORDER BY r.sequence
    """
    return map(LoggedReward._make, db.execute(query, (sequence,)))


def read_settings(db: sqlite3.Connection) -> dict[str, Any]:
    return dict(db.execute("SELECT name, value FROM settings"))


def read_snapshot(db: sqlite3.Connection, path: Path) -> tuple[Any, int]:
    """The bandit that was last saved, and the last reward that it has learnt."""
    sequence, text, posterior, stored = db.execute("SELECT * FROM snapshot").fetchone()
    if stored != checksum(text, posterior):
        raise InputError(f"{path}: the bandit in it is damaged. Restore the store from a backup.")
    arrays = safetensors.numpy.load(posterior)
    if "arguments" in (state := json.loads(text)):  # version 1 held one class, and did not name it
        name, state = "DiscreteBandit", state | {"posterior": arrays}
    else:
        name, state = unpack_state(text, arrays)
    if "knowledge" in state or "encoding" in state:
        state = upgrade_bandit(state)
    return stored_class(name, path).from_state(state), sequence


def checksum(text: str, posterior: bytes) -> str:
    return hashlib.sha256(text.encode() + posterior).hexdigest()


def latest_policy(db: sqlite3.Connection) -> int:
    return db.execute("SELECT max(id) FROM policies").fetchone()[0]


def arm_changes(db: sqlite3.Connection, after: int) -> list[tuple[int, str, Arm]]:
    """The last reward before each change since that policy, `add_arm` or `remove_arm`, and the arm."""
    query = "SELECT sequence, change FROM policies WHERE id > ? AND change IS NOT NULL ORDER BY id"
    return [(sequence, *json.loads(change)) for sequence, change in db.execute(query, (after,))]


def arms_of(db: sqlite3.Connection, policy: int) -> list[Arm]:
    """The arms under that policy: the last full list, with the changes since."""
    query = "SELECT id, arms FROM policies WHERE id <= ? AND change IS NULL ORDER BY id DESC LIMIT 1"
    listed, names = db.execute(query, (policy,)).fetchone()
    arms = dict.fromkeys(json.loads(names))
    for _, change, arm in arm_changes(db, listed)[: policy - listed]:
        if change == "add_arm":
            arms[arm] = None
        else:
            del arms[arm]
    return list(arms)


def item_rows(candidates: bytes) -> list[int]:
    return np.frombuffer(candidates, ITEM_ROW).tolist()


def read_items(db: sqlite3.Connection, rows: Iterable[int]) -> dict[int, dict[str, Any]]:
    query = "SELECT id, fields FROM items WHERE id IN (SELECT value FROM json_each(?))"
    return {row: json.loads(fields) for row, fields in db.execute(query, (json.dumps(list(rows)),))}


def bits_of(allowed: bytes | None, count: int) -> np.ndarray:
    """A decision's `allowed`, as a boolean for each arm or candidate."""
    if allowed is None:
        return np.ones(count, bool)
    return np.unpackbits(np.frombuffer(allowed, np.uint8), count=count).astype(bool)
