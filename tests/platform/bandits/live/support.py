import sqlite3
from contextlib import closing
from pathlib import Path

STORE = Path("store.sqlite")
ITEMS = [{"id": name, "price": 10.0 * n, "tags": ["red"]} for n, name in enumerate("abcd")]


def query(sql, path=STORE):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()
