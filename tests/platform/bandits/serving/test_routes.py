import json
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import manyarms
from manyarms import DiscreteBandit, InputError, ItemBandit, LiveBandit
from manyarms.bandits.serving.app import create_app
from manyarms.bandits.serving.keys import Keys
from tests.platform.bandits.live.support import STORE, query
from tests.platform.bandits.serving.support import ACTIONS, ADMIN_KEY, KEY, SLOTS

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture
def live():
    with LiveBandit(STORE, ItemBandit(bits=10, seed=0)) as live:
        yield live


@pytest.fixture
def client(live):
    with TestClient(
        create_app(live, STORE, Keys(KEY, ADMIN_KEY)), headers={"Authorization": f"Bearer {KEY}"}
    ) as client:
        yield client


def rank(client, path="/rank", **body):
    return client.post(path, json={"actions": ACTIONS} | body)


def test_it_learns_what_is_rewarded(client):
    for _ in range(40):
        answer = rank(client, contextFeatures=[{"device": "phone"}]).json()
        value = float(answer["rewardActionId"] == "c")
        assert client.post(f"/events/{answer['eventId']}/reward", json={"value": value}).status_code == 204
    ranked = rank(client, contextFeatures=[{"device": "phone"}], excludedActions=["a"]).json()["ranking"]
    assert {each["id"]: each["probability"] for each in ranked} == pytest.approx(
        {"c": 0.975, "b": 0.025, "a": 0}
    )
    assert client.get("/status").json()["rewarded"] == 40
    metrics = client.get("/metrics").text
    assert 'manyarms_request_seconds_count{route="rank",status="201"} 41' in metrics
    assert "manyarms_rewarded_total 40" in metrics


@pytest.mark.parametrize("prefix", ["", "/personalizer", "/personalizer/v1.0"])
def test_slots_are_deferred_activated_and_rewarded_by_an_id_with_a_slash(client, prefix):
    answer = rank(
        client, f"{prefix}/multislot/rank?api-version=1", slots=SLOTS, eventId="a/b", deferActivation=True
    )
    assert (answer.status_code, [slot["id"] for slot in answer.json()["slots"]]) == (201, ["hero", "side"])
    client.post(
        f"{prefix}/multislot/events/a%2Fb/reward", json={"reward": [{"slotId": "side", "value": 250}]}
    )
    assert query("SELECT count(*) FROM rewards") == [(0,)]
    assert client.post(f"{prefix}/multislot/events/a%2Fb/activate").status_code == 204
    assert query("SELECT slot, value FROM rewards JOIN decisions ON id = decision") == [(1, 250)]


def test_a_retry_with_the_same_request_id_is_one_event(client):
    client.headers["x-ms-client-request-id"] = "r1"
    assert rank(client).json() == rank(client).json()
    assert client.get("/status").json()["decisions"] == 1


def test_only_the_health_check_is_open_and_admin_routes_need_their_own_key(client, live):
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/openapi.json")]
    for key in ("", "wrong", KEY[:-1]):
        answers = {
            path: client.request(method, path, headers={"Authorization": f"Bearer {key}"})
            for method, path in routes
        }
        assert [path for path, answer in answers.items() if answer.status_code != 401] == ["/healthz"]
    admin = [
        (method, prefix + path)
        for method, path in routes
        if "admin" in path
        for prefix in ("", "/personalizer")
    ]
    assert [client.request(*route).status_code for route in admin] == [403] * 8
    without = TestClient(create_app(live, STORE, Keys(KEY)), headers={"Ocp-Apim-Subscription-Key": KEY})
    assert "are off" in without.get("/admin/backup").json()["error"]["message"]


def test_a_key_is_made_once_for_its_owner_alone(monkeypatch):
    monkeypatch.delenv("MANYARMS_API_KEY", raising=False)
    keys = Keys.for_store(STORE)
    assert (keys.file.stat().st_mode & 0o777, len(keys.api)) == (0o600, 43)
    assert Keys.for_store(STORE).api == keys.api
    keys.file.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        Keys.for_store(STORE)


def test_the_admin_backs_up_erases_and_replaces_the_model(client):
    id = rank(client, contextFeatures=[{"user": {"id": "u7"}}]).json()["eventId"]
    client.post(f"/events/{id}/reward", json={"value": 1})
    Path("backup").write_bytes(client.get("/admin/backup", headers=ADMIN).content)
    Path("model").write_bytes(client.get("/admin/model", headers=ADMIN).content)
    assert (query("SELECT event FROM decisions", "backup"), manyarms.load("model").learnt) == ([(id,)], 1)
    assert client.post("/admin/erase", json={"field": "user.id", "value": "u7"}, headers=ADMIN).json() == {
        "events": 1
    }
    manyarms.save(DiscreteBandit(list("abc"), {}), "model")
    assert (
        client.put("/admin/model", content=Path("model").read_bytes()[:-1], headers=ADMIN).status_code == 400
    )
    assert client.put("/admin/model", content=Path("model").read_bytes(), headers=ADMIN).status_code == 204
    assert (client.get("/status").json()["arms"], rank(client).status_code) == (list("abc"), 201)
    assert not list(Path().glob(".*scratch*"))


def test_a_full_disk_gives_503_until_there_is_room(client, live):
    live._ledger.store.db.execute("PRAGMA max_page_count = 1")
    answers = [rank(client, eventId=f"e{n}") for n in range(30)]
    assert {answer.status_code for answer in answers} <= {201, 503}
    assert "No space left" in answers[-1].json()["error"]["message"]
    live._ledger.store.db.execute("PRAGMA max_page_count = 100000")
    assert client.get("/status").json()["decisions"] == sum(answer.is_success for answer in answers)
    assert {rank(client, eventId=f"e{n}").status_code for n in range(30)} == {201}
    assert query("SELECT count(*) FROM decisions JOIN items ON items.id = item") == [(30,)]


def with_context(text):
    return f'{{"actions": {json.dumps(ACTIONS)}, "contextFeatures": [{{"a": {text}}}]}}'


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (" " * 2**22, 413, "2 MiB"),
        (iter([b" " * 2**20] * 3), 413, "2 MiB"),
        (with_context("[" * 30 + "]" * 30), 400, "16 deep"),
        (with_context("[" * 9999 + "]" * 9999), 400, "16 deep"),
        (with_context(json.dumps(["word"] * 6000)), 400, "5,000"),
        (json.dumps({"actions": ACTIONS * 400}), 400, "at most 1000"),
        (with_context("NaN"), 400, "not JSON"),
        (with_context("1e999"), 400, "finite"),
        (json.dumps({"actions": ACTIONS * 2}), 400, "Two items"),
        ("{}", 400, "actions: Field required"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_refused_with_its_limit(client, body, status, message):
    answer = client.post("/rank", content=body)
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


ANY = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**40), 10**400)
    | st.floats()
    | st.text(st.characters(), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "slot", "a", ""]), inner)
    ),
    max_leaves=6,
)
ID = st.sampled_from(["a", "b", "c", "hero", "known"])
FEATURES = st.lists(st.dictionaries(st.sampled_from(["id", "slot", "features", "x"]), ANY), max_size=2)
SLOT = st.fixed_dictionaries(
    {"id": ID, "baselineAction": ID}, optional={"features": FEATURES, "excludedActions": st.lists(ID)}
)
FIELDS = {
    "actions": st.lists(st.fixed_dictionaries({"id": ID, "features": FEATURES}), min_size=1, max_size=3),
    "slots": st.lists(SLOT, min_size=1, max_size=2),
    "contextFeatures": FEATURES,
    "value": st.floats(),
    "reward": st.lists(st.fixed_dictionaries({"slotId": ID, "value": ANY}), max_size=2),
    "field": st.sampled_from(["id", "x", "x.a"]),
}
SPOILT = st.dictionaries(
    st.sampled_from([*FIELDS, "eventId", "excludedActions", "deferActivation"]), ANY, max_size=1
)
PATHS = ["/rank", "/multislot/rank"] * 3 + [
    "/events/known/reward",
    "/multislot/events/known/reward",
    "/admin/erase",
]


@settings(max_examples=150, phases=[Phase.generate], report_multiple_bugs=False)
@given(path=st.sampled_from(PATHS), body=st.fixed_dictionaries(FIELDS), spoilt=SPOILT, id=st.text(min_size=1))
def test_no_input_gives_a_500_or_stops_the_learning(client, path, body, spoilt, id):
    rank(client, "/multislot/rank", slots=SLOTS, eventId="known")
    answer = client.post(path, content=json.dumps(body | spoilt), headers=ADMIN)
    assert answer.is_success or (answer.status_code < 500 and answer.json()["error"]["message"])
    if answer.status_code == 201:
        assert client.post(f"/events/{quoted(answer.json()['eventId'])}/reward", json={"value": 1}).is_success
    assert client.post(f"/events/{quoted(id)}/activate").status_code in (204, 404)


def quoted(text):
    return "".join(f"%{byte:02x}" for byte in text.encode())
