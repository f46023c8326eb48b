"""`GET /dashboard`: the store's page, which a browser keeps up to date."""

import asyncio
import time
from contextlib import closing, suppress
from datetime import timedelta

from starlette.responses import HTMLResponse, Response

from manyarms.bandits.live import report
from manyarms.bandits.live.decision_log import DEFAULT_NAME
from manyarms.bandits.live.status import Status
from manyarms.bandits.serving.routing import Request, Routes
from manyarms.bandits.serving.service import ServedBandit
from manyarms.core.yaml_files import dump_yaml
from manyarms.errors import InputError
from manyarms.reports.figures import Figure, Link, Listing
from manyarms.reports.page import render_content, render_page

LATEST_DECISIONS = 50_000

routes = Routes()

_REFRESH = """
async function refresh() {
  const address = new URL(location.origin + location.pathname + location.search);
  address.searchParams.set("content", "1");
  try {
    const reply = await fetch(address);
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    await manyarms.redraw(await reply.text());
  } catch (error) {
    document.getElementById("answer").textContent = `This page is out of date (${error.message}).`;
  }
}
setInterval(() => document.hidden || refresh(), 10000);
"""


@routes.add("GET /dashboard", "text/html", key="browser")
async def dashboard(request: Request) -> Response:
    """Show a bandit's page, and a line on each of the others. `?bandit=NAME` says which, or else the busiest.

    A browser asks for a user name and a password. Give the key as the password.
    """
    service = request.service
    names = sorted(await asyncio.to_thread(service.names), key=lambda name: (name != DEFAULT_NAME, name))
    statuses = {}
    for name in names:
        with suppress(InputError):  # another process has this bandit open
            statuses[name] = await (await service.bandit(name)).read_status()
    name = request.parameter("bandit") or max(statuses, key=lambda each: statuses[each].decisions)
    bandit = await service.bandit(name)
    whole = not request.parameter("content")
    page = await asyncio.to_thread(_render, name, bandit, statuses, whole=whole)
    return HTMLResponse(page, headers={"Cache-Control": "no-store", "X-Frame-Options": "DENY"})


def _render(name: str, bandit: ServedBandit, statuses: dict[str, Status], *, whole: bool) -> bytes:
    status = statuses[name]
    figures: list[Figure] = [_overview(statuses)] if len(statuses) > 1 else []
    with closing(bandit.log.another()) as log, log.db.reading():
        head = log.head()
        figures += [*report.status_figures(status), *report.log_figures(log, head, LATEST_DECISIONS)]
        learnt = log.last_reported(bandit.learnt_up_to - LATEST_DECISIONS, bandit.learnt_up_to)
    summary = report.summary(status, head.options)
    summary["Age of the model"] = "it has read no recent reward"
    if learnt:
        age = timedelta(seconds=max(0, round(time.time() - learnt)))
        summary["Age of the model"] = f"{age} since the latest reward that it has read"
    content = (name, report.answer(status, head.options), summary, figures, dump_yaml(head.options._asdict()))
    return render_page(*content, script=_REFRESH) if whole else render_content(*content)


def _overview(statuses: dict[str, Status]) -> Listing:
    rows: list[list[str | Link]] = []
    for name, status in statuses.items():
        lift = status.lift
        spending = status.spending
        known = lift and lift.low is not None
        spent = spending and spending.mean_cost is not None
        rows.append(
            [
                Link(name, "dashboard", {"bandit": name}),
                f"{status.decisions:,}",
                f"{lift.low:+.3g} to {lift.high:+.3g}" if lift and known else "–",
                "–" if status.winner is None else str(status.winner),
                f"{spending.mean_cost:.3g} of {spending.budget:g}" if spending and spent else "–",
                f"{status.late:,}",
            ]
        )
    header = ["bandit", "decisions", "lift", "winner", "spend", "late rewards"]
    return Listing("Bandits", "A name leads to that bandit's page.", header, rows)
