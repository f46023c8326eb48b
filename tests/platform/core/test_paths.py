from pathlib import Path

import pytest

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from manyarms.core.paths import user_path, without_password


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home with space")
    monkeypatch.setenv("HOME", str(home))
    (home / "t.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(40)))
    return home


@pytest.mark.parametrize("form", ["tilde", "uri"])
def test_every_function_follows_a_tilde_and_a_file_uri(home, form):
    def at(name):
        return f"~/{name}" if form == "tilde" else (home / name).as_uri()

    (home / "e.yaml").write_text(
        f"job: bandit\nsteps: 9\npolicy: {{kind: ucb}}\ndata: {{table: '{at('t.csv')}', label: y}}"
    )
    manyarms.run(at("e.yaml"), out=at("run"), progress=False)
    assert manyarms.resume(at("run"))["steps"] == 9
    assert manyarms.report(at("run")) == home / "run" / "report.html"
    manyarms.run(at("e.yaml"), overrides={"seed": 1}, out=at("other"), progress=False)
    assert manyarms.compare([at("run"), at("other")], out=at("both.html"))["page"] == str(home / "both.html")
    manyarms.save(manyarms.load(at("run/policy.safetensors")), at("copy"))
    with LiveBandit(at("store"), DiscreteBandit(2, 1)) as live:
        live.backup(at("backup"))
    assert {"copy", "store", "backup"} <= {path.name for path in home.iterdir()}
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "uri", ["s3://bucket/x", Path("gs://bucket/x"), "file://host/x", "mysql://me:secret@db/x"]
)
def test_another_uri_is_refused_and_makes_no_folder(uri):
    calls = [
        lambda: manyarms.run({"job": "bandit", "data": {"builtin": "digits"}}, out=uri),
        lambda: manyarms.check({"job": "bandit", "data": {"table": uri, "label": "y"}}),
        lambda: LiveBandit(uri, DiscreteBandit(2, 1)),
    ]
    for call in calls:
        with pytest.raises(InputError, match="is a URI") as caught:
            call()
        assert "secret" not in str(caught.value)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", ["~$book.xlsx", "a:b.csv", "12:/x"])
def test_an_odd_name_is_still_a_path(name):
    assert user_path(name) == Path(name)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("postgresql://me:pw@db:5432/shop", "postgresql://me@db:5432/shop"),
        ("postgresql://me:p@:/w@db/shop", "postgresql://me@db/shop"),
        ("postgres://db/shop?password=pw&sslmode=require", "postgres://db/shop?sslmode=require"),
        ("postgresql://db:5432/shop?user=me&sslpassword=pw", "postgresql://db:5432/shop?user=me"),
    ],
)
def test_an_address_is_shown_without_its_password(address, shown):
    assert without_password(address) == shown


@pytest.mark.parametrize("key", ["data", "steps"])
def test_an_address_in_the_wrong_place_is_refused_without_its_password(key):
    experiment = {"job": "bandit", "data": {"builtin": "digits"}, key: "postgresql://me:s3cret@db/shop"}
    with pytest.raises(manyarms.InputError, match="postgresql://me@db/shop"):
        manyarms.check(experiment)
