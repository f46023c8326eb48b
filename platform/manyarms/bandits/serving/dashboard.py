"""`GET /dashboard`: the store's page, which a browser keeps up to date."""

import asyncio
import time
from contextlib import closing
from datetime import timedelta

from starlette.responses import HTMLResponse, Response

from manyarms.bandits.live import report
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.status import Status
from manyarms.bandits.serving.routing import Request, Routes
from manyarms.bandits.serving.service import ServedBandit, Service
from manyarms.core.yaml_files import dump_yaml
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
    """Show one bandit's dashboard, with a line for each other bandit.

    `?bandit=NAME` selects the bandit. The default is the one with the most decisions.

    A browser asks for a user name and a password. Give the key as the password.
    """
    service = request.service
    served = {name: await bandit.read_status() for name, bandit in list(service.bandits.items())}
    whole = not request.parameter("content")
    page = await asyncio.to_thread(_render, service, served, request.parameter("bandit"), whole=whole)
    return HTMLResponse(page, headers={"Cache-Control": "no-store", "X-Frame-Options": "DENY"})


def _render(service: Service, served: dict[str, Status], chosen: str | None, *, whole: bool) -> bytes:
    """Render the dashboard. Bandits not served here are only read, so that their owner is not locked out."""
    with closing(service.bandits[DEFAULT_NAME].log.db.another()) as db, db.reading():
        statuses = {
            name: served.get(name) or report.logged_status(log, log.head())[0]
            for name, log in DecisionLog.all_in(db).items()
        }
        log = DecisionLog.named(db, chosen or max(statuses, key=lambda each: statuses[each].decisions))
        head = log.head()
        status = statuses[log.name]
        figures: list[Figure] = [_overview(statuses)] if len(statuses) > 1 else []
        figures += [*report.status_figures(status), *report.log_figures(log, head, LATEST_DECISIONS)]
        summary = report.summary(status, head.options)
        summary["Age of the model"] = _age(service.bandits.get(log.name), log)
    settings = dump_yaml(head.options._asdict())
    content = (log.name, report.answer(status, head.options), summary, figures, settings)
    return render_page(*content, script=_REFRESH) if whole else render_content(*content)


def _age(bandit: ServedBandit | None, log: DecisionLog) -> str:
    if bandit is None:
        return "unknown, since this process does not serve it"
    if not (learnt := log.last_reported(bandit.learnt_up_to - LATEST_DECISIONS, bandit.learnt_up_to)):
        return "it has read no recent reward"
    age = timedelta(seconds=max(0, round(time.time() - learnt)))
    return f"{age} since the latest reward that it has read"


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
