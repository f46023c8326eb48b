from types import SimpleNamespace

import pytest


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, time=lambda: clock.now)
    monkeypatch.setattr("manyarms.bandits.live.bandit.time", clock)
    return clock
