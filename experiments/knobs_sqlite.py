"""The benchmark of knobs.yaml. It takes SQLite's pragmas from the environment."""

import os
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

PRAGMAS = ("page_size", "locking_mode", "journal_mode", "synchronous", "temp_store")


def work(database: sqlite3.Connection) -> None:
    rng = random.Random(0)
    database.execute("CREATE TABLE events (user INTEGER, payload BLOB)")
    database.execute("CREATE INDEX by_user ON events (user)")
    for _ in range(200):
        with database:
            rows = [(rng.randrange(5000), rng.randbytes(200)) for _ in range(100)]
            database.executemany("INSERT INTO events VALUES (?, ?)", rows)
    database.execute("SELECT user, count(*) FROM events GROUP BY payload ORDER BY 2").fetchall()


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "scratch.db"))) as scratch,
    ):
        for pragma in PRAGMAS:
            scratch.execute(f"PRAGMA {pragma} = {os.environ[f'KNOB_{pragma.upper()}']}")
        scratch.execute(f"PRAGMA cache_size = -{os.environ['KNOB_CACHE_KIB']}")
        began = time.perf_counter()
        work(scratch)
        print(f"seconds={time.perf_counter() - began:.4f}")
