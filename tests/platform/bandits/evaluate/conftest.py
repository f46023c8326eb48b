import pytest


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.evaluate.scoring._STEPS", 5)
    monkeypatch.setattr("manyarms.bandits.evaluate.plan._UPDATES", 100)
