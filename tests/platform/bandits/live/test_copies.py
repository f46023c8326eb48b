"""Backups, copies between databases, Parquet files, and stores of earlier versions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_equal
from typer.testing import CliRunner

import manyarms
from manyarms import InputError, LiveBandit
from manyarms.bandits.live import decision_log
from manyarms.bandits.live.opening import FORMAT
from manyarms.bandits.live.transfer import copy_store
from manyarms.cli import app
from tests.platform.bandits.live.support import ITEMS, STORE, X, linear, query, shop
from tests.postgres import PASSWORD
from tests.promises.samples import STORED


def fill(store):
    with shop(store, baseline_share=0.5) as live, LiveBandit(store, linear(), name="O'Neil's; page") as other:
        for number in range(12):
            live.rank({"user_id": number % 5}, ITEMS, slots=2, event_id=f"page-{number}")
            live.reward(f"page-{number}", {0: number, 1: 0})
            other.reward(other.decide(X[number], allowed=["a", "c"]).id, number)
        other.add_arm(7)
        other.decide(X[0], allowed=[7], event_id="waits")


def contents(store):
    with LiveBandit(store) as live, LiveBandit(store, name="O'Neil's; page") as other:
        return {
            "statuses": [live.status(), other.status()],
            "knowledge": [live.snapshot().get_posterior(), other.snapshot().get_posterior()],
            "repeats": [live.rank({}, ITEMS, event_id="page-3"), other.decide(X[0], [7], event_id="waits")],
        }


def test_a_store_is_copied_whole_to_postgres_and_back(postgres, clock, monkeypatch):
    monkeypatch.setattr(decision_log, "_PAGE", 3)
    monkeypatch.setattr(decision_log, "_PART_BYTES", 1000)
    fill(STORE)
    expected = contents(STORE)
    assert copy_store(STORE, postgres) == {"default": 24, "O'Neil's; page": 13}
    copy_store(postgres, "back")
    for copy in (postgres, "back"):
        assert_equal(contents(copy), expected)
        assert len(query("SELECT * FROM units", copy)) == 5
    with pytest.raises(InputError, match="already has a bandit"):
        copy_store(STORE, postgres)


def test_a_store_that_is_in_use_is_not_moved(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.live.sqlite._LOCK_SECONDS", 0)
    with shop(), pytest.raises(InputError, match="Stop it first"):
        copy_store(STORE, "copy")


def test_the_log_is_written_as_parquet(store):
    fill(store)
    for name in ("default", "O'Neil's; page"):
        result = CliRunner().invoke(app, ["log", str(store), "--out", name, "--bandit", name])
        assert result.exit_code == 0, result.output
    rankings, decisions = pd.read_parquet("default"), pd.read_parquet("O'Neil's; page")
    logged = "SELECT arm, propensity, value FROM decisions JOIN rewards ON id = decision ORDER BY id"
    assert list(rankings[["arm", "propensity", "reward"]].itertuples(index=False)) == query(logged, store)
    assert json.loads(rankings.context[3]) == {"user_id": 1}
    assert json.loads(decisions.context[3]) == X[3].tolist()
    assert [list(decisions.candidates[row]) for row in (0, 12)] == [["a", "c"], ["7"]]
    assert (decisions.state[12], decisions.reward.isna().sum()) == ("waiting", 1)


def test_a_restored_backup_gives_no_id_of_its_original_or_of_another_copy(store):
    with shop(store) as live:
        live.backup("one")
        lost = live.rank({}, ITEMS).id
    shutil.copy("one", "other")
    with shop("one") as one, shop("other") as other:
        ids = [copy.rank({}, ITEMS).id for copy in (one, other)]
        assert min(ids) > lost + 10**12
        assert abs(ids[0] - ids[1]) > 1000
        with pytest.raises(InputError, match="no decision"):
            one.reward(lost, 99)


def test_every_file_is_for_its_owner_alone():
    shutil.copy(STORED / "store-2" / "live.sqlite", "old")
    Path("old").chmod(0o644)
    with shop() as live, LiveBandit("old"):
        live.rank({}, ITEMS)
        live.backup("copy")
        manyarms.report(STORE)
        modes = {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir()}
    assert {"store.sqlite-wal", "store.sqlite.html", "old-wal", "copy"} <= modes.keys()
    assert set(modes.values()) == {0o600}, modes


@pytest.mark.parametrize(
    "spoil",
    [
        lambda address: address.replace(PASSWORD, f"{PASSWORD}x"),
        lambda address: address.replace(PASSWORD, f"a@{PASSWORD}"),
        lambda address: address.replace(PASSWORD, f"{PASSWORD}/b"),
        lambda address: address.replace(PASSWORD, f"{PASSWORD}%zz"),
        lambda address: address.replace("/postgres", "/absent", 2).replace(":/absent", ":/postgres"),
        lambda address: address.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}&nonsense=1",
    ],
    ids=range(6),
)
def test_no_error_shows_a_password(postgres, spoil):
    with pytest.raises((InputError, OSError), match="127.0.0.1") as caught:
        LiveBandit(spoil(postgres), linear())
    assert PASSWORD not in str(caught.getrepr(style="native")).replace("{PASSWORD}", "")


KILLED_MIGRATION = """
import os
from manyarms import LiveBandit
from manyarms.bandits.live import migrations

def step_and_die(db, step=migrations._to_version_3):
    step(db)
    db.query("CREATE TABLE spilled AS SELECT zeroblob(9000000)")  # more than the cache holds
    os.kill(os.getpid(), 9)

migrations._to_version_3 = step_and_die
LiveBandit("store.sqlite")
"""


def test_reading_leaves_an_old_store_alone_and_a_kill_during_its_migration_loses_nothing():
    shutil.copy(STORED / "store-1" / "live.sqlite", STORE)
    everything = (
        "SELECT id, arm, propensity, context, value FROM decisions LEFT JOIN rewards ON id = decision"
    )
    before = query(everything), STORE.read_bytes()
    assert "6 rewarded" in manyarms.report(STORE).read_text()
    assert STORE.read_bytes() == before[1]
    assert subprocess.run([sys.executable, "-c", KILLED_MIGRATION]).returncode == -9
    assert query("PRAGMA user_version") == [(1,)]
    with LiveBandit(STORE) as live:
        assert (live.status().rewarded, live.snapshot().pulls.sum()) == (6, 14)
    assert (query("PRAGMA user_version"), query(everything)) == ([(FORMAT,)], before[0])


def test_two_copies_of_a_store_of_version_1_give_different_ids():
    ids = set()
    for name in ("original", "backup"):
        shutil.copy(STORED / "store-1" / "live.sqlite", name)
        with LiveBandit(name) as live:
            ids.add(live.decide({"age": 30, "device": "phone"}).id)
    assert len(ids) == 2
