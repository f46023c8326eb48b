import json
import re
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient

import manyarms
from manyarms import DiscreteBandit, InputError, ItemBandit, LiveBandit
from manyarms.bandits.live.calls import Rank, Reward
from manyarms.bandits.serving.app import create_app
from manyarms.bandits.serving.keys import Keys
from manyarms.bandits.serving.service import Service
from tests.platform.bandits.live.support import ITEMS, STORE, query
from tests.platform.bandits.serving.support import ACTIONS, ADMIN_KEY, KEY, SLOTS

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
ON_BOTH = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def location(request):
    return request.getfixturevalue("postgres") if getattr(request, "param", "") == "postgres" else STORE


@pytest.fixture
def service(location, monkeypatch):
    monkeypatch.setenv("MANYARMS_API_KEY", KEY)
    monkeypatch.setenv("MANYARMS_ADMIN_KEY", ADMIN_KEY)
    LiveBandit(location, ItemBandit(bits=10, seed=0)).close()
    with closing(Service(location, {})) as service:
        yield service


@pytest.fixture
def client(service):
    app = create_app(service, ["https://shop.example"])
    with TestClient(app, headers={"Authorization": f"Bearer {KEY}"}) as client:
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


@ON_BOTH
def test_the_own_routes_serve_each_named_bandit(client, location):
    LiveBandit(location, DiscreteBandit([7, "b"], 2, kind="random"), name="home page").close()
    ranking = client.post("/v1/bandits/default/rank", json={"context": {}, "items": ITEMS, "slots": 2}).json()
    assert (ranking["id"], len(ranking["items"])) == (1, 2)
    reward = {"id": 1, "value": 2, "slot": 1}
    answers = [client.post("/v1/bandits/default/reward", json=reward).json() for _ in range(2)]
    assert answers == [{"counted": True}, {"counted": False}]

    home = "/v1/bandits/home page"
    body = {"context": [1, 2], "allowed": [7], "event_id": "e", "unit": 5, "defer": True}
    assert client.post(f"{home}/decide", json=body).json() == {"id": "e", "arm": 7, "propensity": 1}
    assert client.post(f"{home}/decide", json=body | {"context": [3, 4]}).status_code == 409
    assert client.post(f"{home}/activate", json={"id": "e"}).json() == {"counted": True}
    status = client.get(f"{home}/status").json()
    assert (status["arms"], status["waiting"], status["rewarded"]) == ([7, "b"], 1, 0)
    assert 'manyarms_waiting{bandit="home page"} 1' in client.get("/metrics").text
    refusals = {
        "no bandit named 'hom'": client.get("/v1/bandits/hom/status"),
        "no decision 9": client.post(f"{home}/reward", json={"id": 9, "value": 1}),
        "eventId: Extra": client.post(f"{home}/decide", json={"eventId": "e"}),
    }
    for message, answer in refusals.items():
        assert message in answer.json()["error"]["message"]
    assert [answer.status_code for answer in refusals.values()] == [404, 404, 400]


@ON_BOTH
def test_a_request_that_the_database_refuses_does_not_fail_the_others_in_its_group(service):
    calls = [Rank({}, [{"id": id}], event_id=f"e{n}") for n, id in enumerate(["a", "\ud800\0", "a"])]
    results = service.bandits["default"]._replica.apply([*calls, calls[0], Reward("e2", {0: 1}, {})])
    assert [isinstance(result, ValueError) for result in results] == [False, True, False, False, False]
    assert (results[3], results[4]) == (results[0], True)


def test_keys_in_any_letter_case_and_exclusions_beside_the_slots_are_honoured(client):
    actions = [{"Id": action["id"], "Features": action["features"]} for action in ACTIONS]
    slots = [{"ID": "hero", "BaselineAction": "a", "EXCLUDEDACTIONS": ["b"]}]
    answer = client.post(
        "/multislot/rank", json={"Actions": actions, "Slots": slots, "ExcludedActions": ["a"], "EventId": "e"}
    )
    assert answer.json() == {"slots": [{"id": "hero", "rewardActionId": "c"}], "eventId": "e"}
    assert client.post(
        "/multislot/events/e/reward", json={"Reward": [{"SlotId": "hero", "Value": 1}]}
    ).is_success
    assert rank(client, eventId="one", EventId="other").status_code == 400


def test_a_field_that_starts_with_an_underscore_is_no_feature(client):
    rank(client, contextFeatures=[{"device": "phone", "_note": "a"}])
    assert query("SELECT context FROM decisions") == [('{"device":"phone"}',)]


def test_only_the_named_origins_may_call_from_a_browser(client, service):
    def allowed(app, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return TestClient(app).options("/rank", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(client.app, "https://shop.example") == "https://shop.example"
    assert allowed(client.app, "https://other.example") is None
    assert allowed(create_app(service), "https://shop.example") is None


def test_only_the_health_checks_are_open_and_admin_routes_need_their_own_key(client, service):
    schema = client.get("/openapi.json").json()
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(schema))) == set(
        schema["components"]["schemas"]
    )
    routes = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    for key in ("", "wrong", KEY[:-1]):
        headers = {"Authorization": f"Bearer {key}"}
        opened = [
            path
            for method, path in routes
            if client.request(method, path, headers=headers).status_code != 401
        ]
        assert opened == ["/healthz", "/readyz"]
    admin = [
        (method, prefix + path)
        for method, path in routes
        if "admin" in path
        for prefix in ("", "/personalizer")
    ]
    assert [client.request(*route).status_code for route in admin] == [403] * 8
    service.keys = Keys(KEY, "")
    assert "are off" in client.get("/admin/backup").json()["error"]["message"]
    assert client.get("/admin/backup", headers={"Authorization": ""}).status_code == 401


def test_a_key_is_made_once_for_its_owner_alone():
    keys = Keys("", "").with_file_beside(STORE)
    assert (keys.file.stat().st_mode & 0o777, len(keys.api)) == (0o600, 43)
    assert Keys("", "").with_file_beside(STORE).api == keys.api
    keys.file.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        Keys("", "").with_file_beside(STORE)


def test_a_body_with_very_many_faults_is_refused_in_little_memory(client):
    bodies = {
        "/rank": {"actions": [{"id": "a", "features": [1] * 200_000}], "excludedActions": [None] * 100_000},
        "/v1/bandits/default/rank": {"items": ITEMS} | dict.fromkeys(map(str, range(50_000)), 0),
    }
    for path, body in bodies.items():
        content = json.dumps(body)
        tracemalloc.start()
        status = client.post(path, content=content).status_code
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (status, peak < 15 * len(content)) == (400, True)


@ON_BOTH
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


def test_a_full_disk_gives_503_until_there_is_room(client, service):
    database = service.bandits["default"]._replica.log.db
    database.query("PRAGMA max_page_count = 1")
    answers = [rank(client, eventId=f"e{n}") for n in range(30)]
    assert {answer.status_code for answer in answers} <= {201, 503}
    assert "No space left" in answers[-1].json()["error"]["message"]
    assert [client.get(f"/admin/{route}", headers=ADMIN).status_code for route in ("backup", "model")] == [
        200
    ] * 2
    database.query("PRAGMA max_page_count = 100000")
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


@settings(max_examples=100, phases=[Phase.generate], report_multiple_bugs=False)
@given(route=st.sampled_from(["rank", "decide", "reward"]), data=st.data())
def test_no_input_to_the_own_routes_gives_a_500(client, route, data):
    body = {
        "rank": {"context": {}, "items": ITEMS, "slots": [{"id": "hero"}], "unit": 1, "event_id": None},
        "decide": {"context": {}, "allowed": ["a"]},
        "reward": {"id": 1, "value": 1, "slot": "hero", "cost": 0, "key": "k"},
    }[route]
    body[data.draw(st.sampled_from(list(body)))] = data.draw(ANY)
    answer = client.post(f"/v1/bandits/default/{route}", content=json.dumps(body))
    assert answer.status_code in (200, 400, 404, 409), answer.text


def test_a_probe_may_use_head_and_an_excluded_id_may_be_text(client):
    assert client.head("/readyz", headers={"Authorization": ""}).status_code == 200
    body = {"items": [{"id": n} for n in range(9)], "slots": [{"excluded": list("01234567")}]}
    assert client.post("/v1/bandits/default/rank", json=body).json()["items"] == [8]


def test_the_servers_options_leave_the_other_bandits_alone(monkeypatch):
    monkeypatch.setenv("MANYARMS_API_KEY", KEY)
    LiveBandit(STORE, DiscreteBandit(2, {}), name="test", window=86_400).close()
    with closing(Service(STORE, {"window": 5})) as service:
        windows = {name: bandit.log.head().options.window for name, bandit in service.bandits.items()}
    assert windows == {"default": 5, "test": 86_400}
