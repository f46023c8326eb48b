import httpx

from manyarms import DiscreteBandit, ItemBandit, LiveBandit
from manyarms.bandits.live.database import connect
from manyarms.bandits.live.decision_log import DecisionLog
from manyarms.bandits.live.report import log_figures
from tests.platform.bandits.live.support import ITEMS, STORE, shop
from tests.platform.bandits.serving.support import KEY, serving
from tests.reading import read_page

NAME = "<b>a/b & c?</b>"


def test_a_browser_logs_in_follows_a_link_and_sees_new_decisions(chromium):
    LiveBandit(STORE, ItemBandit(bits=10)).close()
    LiveBandit(STORE, DiscreteBandit(["old", "new"], {}, budget=0.5), name="test").close()
    LiveBandit(STORE, DiscreteBandit(2, {}), name=NAME).close()
    login = {"username": "", "password": KEY}
    with (
        serving() as (_, address),
        httpx.Client(base_url=address, headers={"Authorization": f"Bearer {KEY}"}) as client,
        chromium.new_context(http_credentials=login) as context,
    ):
        for credentials in (None, ("", "wrong"), (KEY, "")):
            assert httpx.get(f"{address}/dashboard", auth=credentials).status_code == 401
        assert httpx.get(f"{address}/status", auth=("", KEY)).status_code == 401

        page = context.new_page()
        page.clock.install()
        addresses = []
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{address}/dashboard")
        for name in (NAME, "test"):
            page.get_by_role("link", name=name).click()
            page.get_by_role("heading", name=name, exact=True).wait_for()
        assert page.text_content("#answer") == "The bandit has made no decision yet."

        id = client.post("/v1/bandits/test/decide", json={}).json()["id"]
        client.post("/v1/bandits/test/reward", json={"id": id, "value": 1, "cost": 0.25}).raise_for_status()
        page.evaluate("manyarms.ready")
        page.clock.run_for(10_000)
        page.get_by_text("0.25 a decision, against a budget of 0.5").wait_for()
        page.get_by_role("figure", name="Traffic").locator(".point").first.wait_for()
        assert all(each.startswith(address) and KEY not in each for each in addresses)

        busiest = read_page(client.get("/dashboard").content)
    assert busiest.name == "test"
    assert busiest.summary["Age of the model"].startswith("0:0")


def test_another_programs_bandit_is_shown_and_stays_its_own():
    with serving() as (_, address):
        for decisions in (1, 2):  # the second opening would be refused if the server had taken the bandit
            with LiveBandit(STORE, DiscreteBandit(2, {}), name="batch") as live:
                live.decide({})
                while_open = read_page(httpx.get(f"{address}/dashboard", auth=("", KEY)).content)
            closed = read_page(httpx.get(f"{address}/dashboard?bandit=batch", auth=("", KEY)).content)
            assert while_open.name == closed.name == "batch"
            assert closed.summary["Decisions"].startswith(f"{decisions}: ")
        assert httpx.get(f"{address}/dashboard?bandit=other", auth=("", KEY)).status_code == 404


def test_the_work_behind_the_charts_does_not_grow_with_the_log():
    def steps_of_sqlite():
        steps = []
        db = connect(STORE, "read")
        log = DecisionLog.named(db, "default")
        db._connection.set_progress_handler(lambda: steps.append(1), 100)
        assert log_figures(log, log.head(), 50)
        db.close()
        return len(steps)

    with shop(fsync=False) as live:
        work = []
        for count in (60, 600):
            for _ in range(count):
                live.reward(live.rank({}, ITEMS).id, 1.0)
            work.append(steps_of_sqlite())
    assert 0 < work[1] < 1.3 * work[0]
