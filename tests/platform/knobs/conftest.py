import pytest


@pytest.fixture(autouse=True)
def _no_other_runs(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
