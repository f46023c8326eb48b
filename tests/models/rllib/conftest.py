import pytest


@pytest.fixture(autouse=True)
def _logs_in_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))
