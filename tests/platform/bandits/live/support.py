import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np

from manyarms import DiscreteBandit, ItemBandit, LiveBandit
from manyarms.bandits.live.database import connect

STORE = Path("store.sqlite")
ITEMS = [{"id": name, "price": 10.0 * n, "tags": ["red"]} for n, name in enumerate("abcd")]
ARMS = ("a", "b", "c")
X = np.random.default_rng(0).normal(size=(400, 2))


def query(sql, store=STORE):
    if str(store).startswith("postgresql://"):
        with closing(connect(store, "write")) as database:
            return database.query(sql)
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def linear(**options):
    return DiscreteBandit(ARMS, 2, **{"kind": "thompson", "epsilon": 0.1, "seed": 0} | options)


def shop(store=STORE, epsilon=0.3, **options):
    return LiveBandit(store, ItemBandit(bits=10, epsilon=epsilon, seed=0), **options)


def item(id):
    return ITEMS["abcd".index(id)]


def assert_same_knowledge(found, expected):
    assert found.pulls.tolist() == expected.pulls.tolist()
    np.testing.assert_allclose(found.expected_rewards(X[:5]), expected.expected_rewards(X[:5]), atol=1e-9)


def taught_by_the_log(store=STORE):
    """A bandit that has learnt each logged reward once, by plain SQL."""
    bandit = linear()
    rows = query("SELECT context, arm, value FROM rewards JOIN decisions ON id = decision ORDER BY id", store)
    for context, arm, value in rows:
        bandit.learn(
            np.frombuffer(context) if isinstance(context, bytes) else json.loads(context), arm, value
        )
    return bandit
