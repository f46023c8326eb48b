import time
from types import SimpleNamespace

import pytest

from tests.platform.bandits.live.support import STORE, query
from tests.postgres import running_postgres


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.8e9)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    return clock


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The address of an empty database."""
    query("DROP SCHEMA IF EXISTS manyarms CASCADE", postgres_server.address)
    return postgres_server.address


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """Where a new store can be made, in each database."""
    return STORE if request.param == "sqlite" else request.getfixturevalue("postgres")
