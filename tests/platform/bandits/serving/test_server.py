"""The real `manyarms serve`, on loopback."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from azure.ai.personalizer import PersonalizerClient
from azure.cognitiveservices import personalizer as older
from azure.core.credentials import AzureKeyCredential
from msrest.authentication import CognitiveServicesCredentials

from manyarms import LiveBandit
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
    assert query("SELECT value FROM rewards") == [(0.25,), (0.5,), (1,)]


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
    with LiveBandit(STORE) as live:
        logged = {id for (id,) in query("SELECT event FROM decisions JOIN rewards ON id = decision")}
        assert ranked.items() <= set(query("SELECT event, arm FROM decisions"))
        assert rewarded <= logged
        assert live.snapshot().learnt == len(logged) >= 150
