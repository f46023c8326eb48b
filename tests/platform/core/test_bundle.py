import sys
from pathlib import Path

import gymnasium
import pytest

from manyarms.core import bundle
from manyarms.core.bundle import FileBundle, local_path
from manyarms.core.imports import Reference, user_modules
from tests.support import DIGITS


@pytest.fixture
def elsewhere(monkeypatch):
    """What installing a bundle changes, put back afterwards."""
    for name in ("_local_copies", "_found", "_received"):
        monkeypatch.setattr(bundle, name, {})
    monkeypatch.setattr("manyarms.core.imports._loaded_from", {})


def test_a_machine_without_the_files_gets_copies(elsewhere, tmp_path):
    home = tmp_path / "home"
    (home / "shipped_parts").mkdir(parents=True)
    (home / "shipped_parts" / "inner.py").write_text("ANSWER = 42")
    (home / "shipped.py").write_text("from shipped_parts.inner import ANSWER\nbuild = lambda: ANSWER")
    (home / "t.csv").write_text("x,y")
    reference = Reference("model.factory", "shipped:build", home)
    reference.load()
    bundle = FileBundle.of([home / "t.csv", *user_modules()])
    home.rename("gone")
    for name in ("shipped", "shipped_parts", "shipped_parts.inner"):
        del sys.modules[name]

    bundle.install(tmp_path)
    assert local_path(home / "t.csv").read_text() == "x,y"
    assert reference.load()() == 42


def test_an_edited_module_is_loaded_again(elsewhere):
    for answer in (1, 2):
        Path("edited.py").write_text(f"build = lambda: {answer}")
        assert Reference("model.factory", "edited:build", Path.cwd()).load()() == answer


def test_a_function_in_the_drivers_script_travels(elsewhere, monkeypatch, tmp_path):
    reference = Reference("model.factory", "__main__:from_a_notebook", Path.cwd())
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "from_a_notebook", lambda: 42, raising=False)
        reference.load()
        bundle = FileBundle.of([])
    bundle.install(tmp_path)
    assert reference.load()() == 42


def test_an_environment_that_the_caller_registered_reaches_workers(elsewhere, ray_cluster, run):
    gymnasium.register("Registered-v0", "manyarms.envs:LinearBanditEnv", kwargs={"arms": 3})
    assert len(run(DIGITS, {"data": {"env": "Registered-v0"}, "workers": 1})["pulls"]) == 3
