"""Opening a store for reading or for writing. It is made or migrated first if need be."""

import hashlib
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from manyarms.bandits.live import migrations
from manyarms.bandits.live.clocks import Clocks
from manyarms.bandits.live.database import Database, Location, connect
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.progress import Progress
from manyarms.bandits.live.records import CATALOGUE, Head, Options
from manyarms.bandits.live.sqlite import SQLite
from manyarms.core.paths import is_address, user_path
from manyarms.errors import InputError, newer_format
from manyarms_models.bandits.base import Policy

FORMAT = 3

_HOW_TO_SHARE = (
    "Close the other, share it as a Ray actor, or move the store to PostgreSQL with `manyarms copy`."
)


@contextmanager
def reading(location: Location) -> Iterator[Database]:
    """Open a store without changing it. One of an earlier version is read through a migrated copy."""
    with closing(connect(location, "read")) as db:
        if 0 < _checked_version(db) < FORMAT and isinstance(db, SQLite):
            migrations.migrate(db.temporary_copy())
        yield db


def open_log(location: Location, name: str, initial: Policy | None, given: dict[str, Any]) -> DecisionLog:
    """Open a bandit's log for writing. If it is not there, it starts with `initial` and the given options."""
    exists = is_address(location) or user_path(location).exists()
    if not exists:  # check the arguments first, so that an error leaves no file behind
        if initial is None:
            raise InputError(f"{location}: there is no store yet. Give the bandit that it starts with.")
        Options().updated(given, initial.limit)
    db = connect(location, "write" if exists else "create")
    try:
        if 0 < _checked_version(db) < FORMAT and isinstance(db, SQLite):
            lock_out_others(DecisionLog(db, DEFAULT_NAME, ""), _HOW_TO_SHARE)
            migrations.migrate(db)
            db.make_private()
        if initial is not None and name not in DecisionLog.all_in(db):
            with db.writing():
                prepare(db)
                if name not in DecisionLog.all_in(db):  # another process may have been quicker
                    _start(DecisionLog.create(db, name), initial, Options().updated(given, initial.limit))
        log = DecisionLog.named(db, name)
        lock_out_others(log, _HOW_TO_SHARE)
        return log
    except BaseException:
        db.close()
        raise


def prepare(db: Database) -> None:
    """Make a database ready for new bandits, inside a transaction."""
    db.lock_schema()
    if not _checked_version(db):
        db.set_version(FORMAT)
        db.create(CATALOGUE)


def lock_out_others(log: DecisionLog, advice: str) -> None:
    """Make sure that no other process writes this bandit, unless the database allows several."""
    if not log.db.shared and not log.db.try_lock(log.prefix):
        named = f"The bandit {log.name!r} of " * (log.name != DEFAULT_NAME)
        raise InputError(f"{named}{log.db.label} is open in another LiveBandit or server. {advice}")


def _checked_version(db: Database) -> int:
    if (version := db.version()) > FORMAT:
        raise newer_format(db.label, version, FORMAT)
    return version


def _start(log: DecisionLog, initial: Policy, options: Options) -> None:
    now = time.time()
    salt = hashlib.sha256(repr(initial.rng.bit_generator.state).encode()).hexdigest()[:32]
    head = Head(secrets.token_hex(16), salt, options, Clocks(now, now, now))
    learner = Learner(initial, Progress(), version=1)
    log.add_policy(head, learner.arms)
    log.write_snapshot("base", *learner.packed())
    log.write_head(head)
