"""Several processes on one PostgreSQL, while they and the database fail."""

import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from manyarms import DiscreteBandit, LiveBandit
from tests.platform.bandits.live.support import ITEMS, query, shop
from tests.platform.bandits.serving.support import KEY, serving

ROUTES = "/v1/bandits/default"


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_what_one_learns_or_changes_all_serve_and_another_takes_over(postgres):
    def chooses(live, arm):
        return lambda: live.decide({}, defer=True).arm == arm

    with LiveBandit(postgres, DiscreteBandit(["a", "b"], {}, kind="greedy"), window=float("inf")) as first:
        second, third = LiveBandit(postgres), LiveBandit(postgres)
        decision = second.decide({}, allowed=["b"], event_id="e")
        assert first.decide({}, allowed=["b"], event_id="e") == decision
        assert [live.reward("e", 1) for live in (third, first)] == [True, False]
        eventually(chooses(second, "b"))
        third.add_arm("c")
        second.reward(third.decide({}, allowed=["c"]).id, 9)
        eventually(chooses(second, "c"))
        assert [live._replica._leads for live in (first, second, third)] == [True, False, False]
    with second, third:
        second.reward(second.decide({}, allowed=["a"]).id, 50)
        eventually(lambda: chooses(second, "a")() and chooses(third, "a")())
        third.switch(DiscreteBandit(["z"], {}))
        eventually(chooses(second, "z"))


def test_an_erasure_by_one_reaches_the_others(postgres):
    with shop(postgres) as first, LiveBandit(postgres) as second:
        for user in ("gone", "kept"):
            first.reward(first.rank({"user": user}, ITEMS).id, 1)
        assert first.snapshot().learnt == 2
        second.erase("user", "gone")
        eventually(lambda: first._replica._learner.policy.learnt == 1)


class Load:
    """Clients that rank and reward, and try the next replica when one fails."""

    def __init__(self, addresses):
        self.addresses = addresses
        self.answers = {}
        self.rewarded = set()
        self.failures = []
        self.stopping = False

    def visit(self, name):
        with httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=30) as client:
            for number in itertools.takewhile(lambda _: not self.stopping, itertools.count()):
                id = f"{name}{number}"
                body = {"items": ITEMS, "event_id": id}
                self.answers[id] = self.post(client, "rank", body, number)["items"][0]
                if number % 5 == 0:
                    assert self.post(client, "rank", body, number + 1)["items"] == [self.answers[id]]
                self.post(client, "reward", {"id": id, "value": 1}, number + 1)
                self.rewarded.add(id)

    def post(self, client, route, body, first):
        for attempt in range(600):
            addresses = list(self.addresses)
            address = addresses[(first + attempt) % len(addresses)]
            try:
                answer = client.post(f"{address}{ROUTES}/{route}", json=body)
                if answer.status_code < 500:
                    return answer.raise_for_status().json()
            except httpx.TransportError:
                pass
            self.failures.append(attempt)
            time.sleep(0.1 * bool(attempt))
        raise AssertionError("No replica answers.")

    def go_on(self, visits=60):
        target = len(self.rewarded) + visits
        eventually(lambda: len(self.rewarded) >= target)


@contextmanager
def under_load(store, addresses):
    """At the end, all that was acknowledged must be in the store, and learnt once."""
    load = Load(addresses)
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(load.visit, name) for name in "xyz"]
        try:
            load.go_on()
            yield load
            load.go_on()
        finally:
            load.stopping = True
    assert [client.exception() for client in clients] == [None] * 3
    logged = query("SELECT event, arm FROM decisions JOIN rewards ON id = decision WHERE value = 1", store)
    assert sorted(logged) == sorted(load.answers.items())
    with LiveBandit(store) as live:
        assert live.snapshot().learnt == live.status().decisions == len(load.rewarded)


def wait_for_a_new_model(store):
    before = query("SELECT progress FROM snapshots", store)
    eventually(lambda: query("SELECT progress FROM snapshots", store) != before)


def is_ready(address):
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/readyz").status_code == 200


@pytest.mark.slow
def test_each_replica_is_killed_and_then_each_is_restarted_gracefully(postgres):
    with ExitStack() as stack:
        replicas = {
            address: server
            for server, address in (stack.enter_context(serving(store=postgres)) for _ in "ab")
        }
        with under_load(postgres, replicas) as load:
            for address in list(replicas):
                replicas[address].kill()
                wait_for_a_new_model(postgres)
                server, new = stack.enter_context(serving(store=postgres))
                replicas[new] = server
                del replicas[address]
                load.go_on()
            assert set(load.failures) == {0}  # the first retry always got an answer

            load.failures.clear()
            for address in list(replicas):
                server, new = stack.enter_context(serving(store=postgres))
                replicas[new] = server
                replicas[address].send_signal(signal.SIGTERM)
                eventually(lambda address=address: not is_ready(address))  # as a load balancer would see
                assert replicas.pop(address).wait(60) == 0
            assert load.failures == []


class Cable:
    """A TCP relay to the database that can go silent, as a cut network does."""

    def __init__(self, port):
        self.connected = threading.Event()
        self.connected.set()
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                with suppress(ConnectionError):
                    server = socket.create_connection(("127.0.0.1", port))
                    for pair in ((client, server), (server, client)):
                        threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, target):
        with suppress(OSError), source:
            while (data := source.recv(2**16)) and self.connected.wait():
                target.sendall(data)
            self.connected.wait()
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_the_database_crashes_and_a_connection_is_cut(postgres, postgres_server):
    def refuses(address):
        headers = {"Authorization": f"Bearer {KEY}"}
        answer = httpx.post(
            f"{address}{ROUTES}/reward", json={"id": "x0", "value": 1}, headers=headers, timeout=15
        )
        return answer.status_code == 503 and not is_ready(address)

    cable = Cable(postgres_server.port)
    relayed = postgres.replace(f":{postgres_server.port}/", f":{cable.listener.getsockname()[1]}/")
    with (
        cable.listener,
        serving(store=relayed) as (_, learner),
        serving(store=postgres) as (_, other),
        under_load(postgres, [learner, other]) as load,
    ):
        cable.connected.clear()
        eventually(lambda: refuses(learner))
        load.go_on()
        wait_for_a_new_model(postgres)
        cable.connected.set()
        eventually(lambda: is_ready(learner))

        postgres_server.crash()
        try:
            eventually(lambda: refuses(other))
        finally:
            postgres_server.start()
        eventually(lambda: is_ready(learner) and is_ready(other))
