"""The real `manyarms serve`, on loopback."""

import asyncio
import http.client
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from azure.ai.personalizer import PersonalizerClient
from azure.cognitiveservices import personalizer as older
from azure.core.credentials import AzureKeyCredential
from msrest.authentication import CognitiveServicesCredentials

from manyarms import LiveBandit
from manyarms.bandits.live.calls import Rank
from manyarms.bandits.serving import server as server_module
from manyarms.bandits.serving.service import Service
from tests.platform.bandits.live.support import STORE, query
from tests.platform.bandits.serving.support import ACTIONS, KEY, SLOTS, serving


def test_microsofts_clients_work_beside_a_stalled_one_and_sigterm_closes_the_store():
    with serving(key="") as (server, address):
        assert address.startswith("http://127.0.0.1:")
        assert "cat store.sqlite.key" in server.stdout.readline()
        key = Path("store.sqlite.key").read_text().strip()
        with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as stalled:
            head = f"POST /rank HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nContent-Length: 99\r\n"
            stalled.sendall(f"{head}\r\n{{".encode())

            old = older.PersonalizerClient(address, CognitiveServicesCredentials(key))
            actions = [older.models.RankableAction(**action) for action in ACTIONS]
            answer = old.rank(older.models.RankRequest(actions=actions, defer_activation=True))
            assert answer.ranking[0].id == answer.reward_action_id
            old.events.activate(answer.event_id)
            old.events.reward(answer.event_id, 0.25)

            new = PersonalizerClient(address, AzureKeyCredential(key))
            new.reward(new.rank({"actions": ACTIONS, "eventId": "page/1"})["eventId"], {"value": 0.5})
            id = new.rank_multi_slot({"actions": ACTIONS, "slots": SLOTS, "deferActivation": True})["eventId"]
            new.activate_multi_slot(id)
            new.reward_multi_slot(id, {"reward": [{"slotId": "side", "value": 1}]})
        server.terminate()
        assert server.wait(60) == 0
    assert not Path(f"{STORE}-wal").exists()
    assert query("SELECT value FROM rewards ORDER BY sequence") == [(0.25,), (0.5,), (1,)]


def test_after_kill_9_under_load_nothing_acknowledged_is_lost_or_learnt_twice():
    ranked = {}
    rewarded = set()

    def visit(name):
        client = httpx.Client(base_url=address, headers={"Ocp-Apim-Subscription-Key": KEY}, timeout=60)
        with client, suppress(httpx.TransportError):
            for id in (f"{name}{n}" for n in itertools.count()):
                answer = client.post("/rank", json={"actions": ACTIONS, "eventId": id})
                ranked[id] = answer.json()["rewardActionId"]
                for _ in range(2):
                    client.post(f"/events/{id}/reward", json={"value": 1}).raise_for_status()
                    rewarded.add(id)

    with ThreadPoolExecutor(4) as pool, serving() as (_, address):
        clients = [pool.submit(visit, name) for name in "wxyz"]
        while len(rewarded) < 150 and not any(client.done() for client in clients):
            time.sleep(0.01)
    assert [client.exception() for client in clients] == [None] * 4
    with LiveBandit(STORE, window=0.001) as live:
        logged = {
            id for (id,) in query("SELECT event FROM decisions JOIN rewards ON id = decision WHERE value")
        }
        assert ranked.items() <= set(query("SELECT event, arm FROM decisions"))
        assert rewarded <= logged
        time.sleep(0.01)
        status = live.status()
        assert status.rewarded == len(logged) >= 150
        assert live.snapshot().learnt == status.decisions


@pytest.fixture
def port(monkeypatch):
    """A server in a thread, whose limits can be patched."""
    monkeypatch.setenv("MANYARMS_API_KEY", KEY)
    monkeypatch.setattr(server_module, "MAX_PAUSE_SECONDS", 0.5)
    with closing(Service(STORE, {})) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        server = server_module._Server(service, ())
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("first", [b"", b"GET /healthz HTTP/1.1\r\n\r\n"])
@pytest.mark.parametrize("piece", [b"X-Slow: 1\r\n", b"X-Large: " + b"x" * 30_000], ids=["slow", "large"])
def test_a_connection_whose_headers_never_end_is_closed(port, first, piece):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client, pytest.raises(ConnectionError):  # noqa: PT012
        client.sendall(first)
        time.sleep(0.1)
        client.sendall(b"GET /healthz HTTP/1.1\r\n")
        for _ in range(500):
            client.sendall(piece)
            time.sleep(0.02)


def test_an_idle_connection_outlasts_the_limit_on_headers(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
        for pause in (0.8, 0):
            client.request("GET", "/readyz")
            assert client.getresponse().read() == b'{"status":"ready"}'
            time.sleep(pause)


def test_requests_in_hand_share_a_flush_and_none_is_answered_before_it(monkeypatch):
    monkeypatch.setenv("MANYARMS_API_KEY", KEY)

    async def rank(bandit, number):
        await bandit.submit(Rank({}, [{"id": "a"}], event_id=f"e{number}"))
        return query(f"SELECT count(*) FROM decisions WHERE event = 'e{number}'")

    async def crowd(bandit):
        return await asyncio.gather(*(rank(bandit, number) for number in range(50)))

    with closing(Service(STORE, {})) as service:
        bandit = service.bandits["default"]
        assert asyncio.run(crowd(bandit)) == [[(1,)]] * 50
        with bandit._replica.lock:
            assert bandit._replica.log.db.query("PRAGMA synchronous") == [(2,)]
    assert query("SELECT count(DISTINCT clock) FROM decisions") == [(1,)]
