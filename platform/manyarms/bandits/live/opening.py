"""Opening a store: making a new one, or migrating an old one, once the settings are known to be good."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyarms.bandits.live import database, queries
from manyarms.bandits.live.ledger import Ledger
from manyarms.bandits.live.options import Options
from manyarms.bandits.live.policies import AnyBandit
from manyarms.bandits.live.store import Store
from manyarms.errors import InputError

logger = logging.getLogger(__name__)


def open_ledger(
    path: Path, initial: AnyBandit | None, given: Mapping[str, Any], *, fsync: bool, now: float
) -> Ledger:
    """`given` has the `Options` to change, and `None` for those to keep."""

    def options_of_new_store() -> Options:
        if initial is None:
            raise InputError(f"{path}: there is no store yet. Give the bandit that it starts with.")
        options = Options().updated(given)
        options.require_default_within(initial.limit)
        return options

    if not path.exists():
        options_of_new_store()  # so that a mistake leaves no file
    with database.as_store_error(path):
        store = Store(path, fsync=fsync)
        try:
            if store.is_new:
                options = options_of_new_store()
                with store.flushed():
                    store.create(initial, options.as_settings())
            else:
                options = Options.read(queries.read_settings(store.db)).updated(given)
            if database.version_of(store.db) < database.FORMAT:
                logger.info("Migrating %s to version %d.", path, database.FORMAT)
                with store.flushed():  # one transaction, so a kill leaves the old version whole
                    database.upgrade(store.db)
            return Ledger(store, options, now)
        except BaseException:
            store.close()
            raise
