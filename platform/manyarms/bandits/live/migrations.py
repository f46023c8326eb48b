"""Numbered migrations of a store. No other code knows what an earlier version looked like.

Versions 1 and 2 exist only in SQLite, and hold one bandit. All steps run in one transaction, so a kill leaves
the old version whole.
"""

import hashlib
import json
import logging
import time
from contextlib import suppress
from typing import Any

import safetensors.numpy

from manyarms.bandits.live.clocks import Clocks
from manyarms.bandits.live.database import Database
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.progress import Progress
from manyarms.bandits.live.records import (
    CATALOGUE,
    COPY_ID_GAP,
    DEFAULTED,
    DEFERRED,
    REWARDED,
    WAITING,
    Head,
    Options,
    Outcome,
    unpack_context,
)
from manyarms.bandits.live.tally import Group, Tally
from manyarms.bandits.live.units import find_unit
from manyarms.core.migrations import migrated
from manyarms.core.saved import stored_class
from manyarms.core.state_file import unpack_state
from manyarms.errors import InputError
from manyarms_models.bandits.base import Policy

logger = logging.getLogger(__name__)

_VERSION_2_COLUMNS = {
    "policies": "change, sequence",
    "decisions": "slot DEFAULT 0, baseline DEFAULT 0, active DEFAULT 1, event, candidates, "
    "probabilities, item, slot_name, slot_features, position_propensity",
}
_VERSION_2_TABLES = ("settings", "policies", "decisions", "rewards", "snapshot", "items", "held_rewards")


def migrate(db: Database) -> None:
    """Bring a store of an earlier version up to date."""
    logger.info("Migrating %s.", db.label)
    with db.writing():
        for version, step in ((2, _to_version_2), (3, _to_version_3)):
            if db.version() < version:
                step(db)
                db.set_version(version)
    with suppress(OSError):  # without room for this, the store is only larger than it need be
        db.query("VACUUM")


def _to_version_2(db: Database) -> None:
    """Add rankings. Mark the store as a backup, since version 1 cannot tell a backup from its original."""
    for table, columns in _VERSION_2_COLUMNS.items():
        for column in columns.split(", "):
            db.query(f"ALTER TABLE {table} ADD COLUMN {column}")
    db.query("CREATE TABLE items (id, digest, fields, used)")
    db.query("CREATE TABLE held_rewards (decision, key, value)")
    db.query("INSERT OR REPLACE INTO settings VALUES ('is_backup', 1)")


def _to_version_3(db: Database) -> None:
    """Add named bandits, the journal of outcomes, the store's clock, users and the base snapshot."""
    for table in _VERSION_2_TABLES:
        db.query(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.query("DROP INDEX IF EXISTS events")
    db.create(CATALOGUE)
    log = DecisionLog.create(db, DEFAULT_NAME)
    settings = dict(db.query("SELECT name, value FROM old_settings"))
    policy, sequence = _old_snapshot(db)
    head = _copy_log(db, settings, policy)
    _add_held_rewards(log, head)

    # Version 2 had learnt each reward up to `sequence`, and nothing of the decisions that had none.
    progress = Progress(head.next_id - 1, sequence, [(0, None)])
    totals = json.loads(settings.get("totals", "{}"))
    learner = Learner(
        policy, progress, settings.get("snapshot_policy") or head.policy, totals.get("skipped", 0)
    )
    log.write_snapshot("current", *learner.packed())
    ((logged, defaulted),) = db.query(
        "SELECT count(*), total(defaulted) FROM old_rewards WHERE sequence <= ?", [sequence]
    )
    ((switches,),) = db.query("SELECT count(*) - 1 FROM policies WHERE change IS NULL")
    if policy.learnt == logged - learner.skipped and not switches and not head.deletions:
        learner = Learner(policy.blank(), Progress(), learner.version)  # all that it knows is in the log
    log.write_snapshot("base", *learner.packed())

    # The counts include the rewards of deleted decisions.
    head.counts[DEFAULTED] += totals.get("defaulted", int(defaulted)) - int(defaulted)
    head.counts[REWARDED] += totals.get("rewards", logged) - totals.get("defaulted", int(defaulted))
    head.counts[REWARDED] -= logged - int(defaulted)
    if head.options.baseline_share:
        _add_units(log, head)
        _old_tally(db, totals, sequence).write(log)
    log.write_head(head)
    for table in _VERSION_2_TABLES:
        db.query(f"DROP TABLE old_{table}")


def _old_snapshot(db: Database) -> tuple[Policy, int]:
    ((sequence, text, content, checksum),) = db.query("SELECT * FROM old_snapshot")
    if checksum != hashlib.sha256(text.encode() + content).hexdigest():
        raise InputError(f"{db.label}: the bandit in it is damaged. Restore the store from a backup.")
    arrays = safetensors.numpy.load(content)
    if "arguments" in (state := json.loads(text)):  # version 1 held one class, and did not name it
        kind, state = "DiscreteBandit", state | {"posterior": arrays}
    else:
        kind, state = unpack_state(text, arrays)
    return stored_class(kind, db.label).from_state(migrated(kind, state, 1)), sequence


def _copy_log(db: Database, settings: dict[str, Any], policy: Policy) -> Head:
    now = time.time()
    db.query("INSERT INTO policies SELECT id, time, arms, change FROM old_policies")
    db.query("INSERT INTO items SELECT id, digest, fields, used FROM old_items")
    # A decision's clock is the earliest time from it on, which corrects a clock that was ahead.
    db.query(
        """INSERT INTO decisions SELECT
            id, time, policy, arm, propensity, allowed, context, slot, baseline, active, event, candidates,
            probabilities, item, slot_name, slot_features, position_propensity,
            count(*) OVER (PARTITION BY id - slot), min(?, min(time) OVER (ORDER BY id DESC)), NULL
        FROM old_decisions ORDER BY id""",
        [now],
    )
    db.query(
        """INSERT INTO outcomes (sequence, decision, time, state, value, old_state)
        SELECT sequence, decision, time, 2 + defaulted, value, 0 FROM old_rewards"""
    )

    def largest(column: str, table: str) -> Any:
        return db.query(f"SELECT coalesce(max({column}), 0) FROM {table}")[0][0]

    options = {name: settings[name] for name in Options._fields if name in settings}
    if "reward_range" in options:
        options["reward_range"] = json.loads(options["reward_range"])
    last_write = min(now, max(largest("clock", "decisions"), largest("time", "outcomes")) or now)
    head = Head(
        settings["identity"],
        hashlib.sha256(repr(policy.rng.bit_generator.state).encode()).hexdigest()[:32],
        Options(**options),
        Clocks(last_write, last_write, last_write),
        next_id=settings["next_id"],
        next_item=largest("id", "items") + 1,
        sequence=max(largest("sequence", "outcomes"), largest("sequence", "old_snapshot")),
        policy=largest("id", "policies"),
        deletions=settings.get("deletions", 0),
        settled=settings["settled"],
        id_gap=COPY_ID_GAP if settings.get("is_backup") else 0,
    )
    states = DecisionLog(db, DEFAULT_NAME, "").count_states(0, head.next_id, head.sequence)
    head.counts = [states.get(state, (0, 0))[0] for state in range(4)]
    return head


def _add_held_rewards(log: DecisionLog, head: Head) -> None:
    """Log the rewards that waited for an activation or were being added up."""
    sums: dict[int, float] = {}
    outcomes = []
    for id, key, value, active, made in log.db.query(
        "SELECT id, key, value, active, time FROM old_held_rewards JOIN decisions ON id = decision"
    ):
        state = WAITING if active else DEFERRED
        before = sums.get(id)
        sums[id] = value + (before or 0.0)
        head.sequence += 1
        outcomes.append(
            Outcome(head.sequence, id, made, state, sums[id], None, state, before, None, key or None)
        )
    log.append([], outcomes)


def _add_units(log: DecisionLog, head: Head) -> None:
    for entry in log.entries(0, head.next_id, 0):
        unit, field = find_unit(None, unpack_context(entry.context), head.salt)
        if unit is not None:
            log.db.query("UPDATE decisions SET unit = ? WHERE id = ?", (unit, entry.id))
            head.unit_field = field


def _old_tally(db: Database, totals: dict[str, Any], sequence: int) -> Tally:
    """Start the tally with the deleted events. Those that are still in the log are counted again, by user."""
    start = max(totals.get("compared_from", 0) - 1, 0)
    tally = Tally(Progress(start), {side: Group(start=start) for side in ("bandit", "baseline")})
    for side, name in enumerate(("bandit", "baseline") if totals else ()):
        ((events, reward, squares),) = db.query(
            """SELECT count(*), total(reward), total(reward * reward) FROM (
                SELECT total(value) AS reward FROM old_decisions
                LEFT JOIN old_rewards ON decision = id AND sequence <= ?
                WHERE id > ? AND id <= ? AND baseline = ? GROUP BY id - slot
            )""",
            (sequence, start, totals["last_id"], side),
        )
        if (count := totals["events"][side] - events) > 0:
            reward = totals["sums"][side] - reward
            squares = totals["squares"][side] - squares
            tally.sides[name] = Group(count, count, reward, count, reward, squares, start)
    return tally
