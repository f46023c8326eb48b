"""Getting a store's data out: as a copy in another database, or as a Parquet file."""

import json
import os
from contextlib import closing
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

from manyarms.bandits.live.database import Database, Location, connect
from manyarms.bandits.live.decision_log import DecisionLog, Entry
from manyarms.bandits.live.offers import Offer, Offers
from manyarms.bandits.live.opening import lock_out_others, prepare, reading
from manyarms.bandits.live.records import COPY_ID_GAP, REWARDED, unpack_context, unpack_mask
from manyarms.core.files import atomic_write
from manyarms.core.paths import is_address, user_path
from manyarms.errors import InputError, WriteError

_STATES = ("waiting", "deferred", "rewarded", "defaulted")
_ROWS_PER_GROUP = 50_000


def copy_store(source: Location, target: Location) -> dict[str, int]:
    """Copy every bandit of a store, all or nothing, and return the number of decisions of each.

    An SQLite store must be closed, because the copy would lack the decisions that it goes on to make.
    """
    with reading(source) as db:
        if not (logs := DecisionLog.all_in(db)):
            raise InputError(f"{db.label} holds no bandit.")
        for log in logs.values():
            lock_out_others(log, "Stop it first, so that the copy has every decision.")
        if not is_address(target):
            return copy_to_file(db, user_path(target))
        with closing(connect(target, "write")) as copy:
            return _copy(db, copy)


def copy_to_file(source: Database, path: Path) -> dict[str, int]:
    """Copy every bandit into a new SQLite file that only its owner can read."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Choose a new name for the copy.")
    try:
        with atomic_write(path.absolute(), mode=0o600) as file, closing(connect(file.name, "fill")) as copy:
            return _copy(source, copy)
    except WriteError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None


def _copy(source: Database, target: Database) -> dict[str, int]:
    decisions = {}
    with source.reading(), target.writing():
        prepare(target)
        for name, log in DecisionLog.all_in(source).items():
            if name in DecisionLog.all_in(target):
                raise InputError(f"{target.label} already has a bandit named {name!r}. Nothing was copied.")
            copy = DecisionLog.create(target, name)
            log.copy_to(copy)
            copy.write_head(replace(log.head(), id_gap=COPY_ID_GAP))
            decisions[name] = log.span()[2]
    return decisions


def write_parquet(store: Location, name: str, path: Location) -> int:
    """Write a row for each decision of a bandit, and return how many. Only the file's owner can read it."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    text, number, whole = pa.string(), pa.float64(), pa.int64()
    schema = pa.schema(
        {
            "id": whole,
            "event": text,
            "time": pa.timestamp("us", "UTC"),
            "slot": whole,
            "arm": text,
            "propensity": number,
            "reward": number,
            "cost": number,
            "state": text,
            "baseline": pa.bool_(),
            "unit": whole,
            "context": text,
            "slot_features": text,
            "item": text,
            "candidates": pa.list_(text),
        }
    )
    rows = 0
    with reading(store) as db, db.reading(), atomic_write(user_path(path).absolute(), mode=0o600) as file:
        log = DecisionLog.named(db, name)
        head = log.head()
        entries = log.entries(0, head.next_id, head.sequence)
        offers = Offers(log)
        with pq.ParquetWriter(file, schema) as writer:
            while group := list(islice(entries, _ROWS_PER_GROUP)):
                records = map(_record, group, offers.of(group))
                writer.write_table(pa.Table.from_pylist(list(records), schema))
                rows += len(group)
    return rows


def _record(entry: Entry, offer: Offer) -> dict[str, Any]:
    context = unpack_context(entry.context)
    allowed = unpack_mask(entry.allowed, len(offer.ids))
    return entry._asdict() | {
        "time": round(entry.time * 1e6),
        "arm": str(entry.arm),
        "reward": entry.value if entry.state >= REWARDED else None,
        "state": _STATES[entry.state],
        "baseline": bool(entry.baseline),
        "context": json.dumps(context if isinstance(context, dict) else context.tolist()),
        "item": entry.fields,
        "candidates": [str(id) for id in compress(offer.ids, allowed)],
    }
