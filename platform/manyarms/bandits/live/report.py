"""The page on a store: what it earns beside the baseline, and what it shows."""

import sqlite3
from datetime import UTC, datetime
from pathlib import Path

from manyarms.bandits.live import database, queries
from manyarms.bandits.live.options import Options
from manyarms.bandits.live.totals import Lift, Totals
from manyarms.core.files import write_atomically
from manyarms.core.yaml_files import dump_yaml
from manyarms.reports.figures import Figure, Intervals, Lines, Listing, Shares
from manyarms.reports.page import render_page

_PERIODS = 30
_MIN_DECISIONS_PER_PERIOD = 100
_ITEMS_DRAWN = 8
_ITEMS_LISTED = 25
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 0.001}
_IN_PERIOD = "min(CAST((decisions.time - :start) / :width AS INTEGER), :last)"
_SHOWN = "FROM decisions LEFT JOIN rewards ON decision = id WHERE active"


def report_store(path: Path) -> Path:
    """Write the page beside the store, which may be in use, and give its path."""
    with database.reading(path) as db:
        db.execute("BEGIN")  # every figure is of one moment
        totals = Totals.read(db)
        bandit, sequence = queries.read_snapshot(db, path)
        for reward in queries.rewards_after(db, sequence):
            totals.add_reward(reward)
        status = totals.status(())
        options = Options.read(queries.read_settings(db))
        summary = {
            "Bandit": f"{type(bandit).__name__}, epsilon {bandit.epsilon:g}",
            "Decisions": f"{status.decisions:,}: {status.rewarded:,} rewarded, {status.defaulted:,} took the "
            f"default, {status.waiting:,} wait, {status.deferred:,} were not activated",
            "Lift": _lift_text(status.lift, options),
        }
        figures = _lift_figure(status.lift)
        start, end, count = db.execute(
            "SELECT min(time), max(time), count(*) FROM decisions WHERE active"
        ).fetchone()
        if count:
            summary["Log"] = f"{_date(start)} to {_date(end)} UTC"
            periods = max(1, min(_PERIODS, count // _MIN_DECISIONS_PER_PERIOD))
            figures = (
                _over_time(db, start, max(end - start, 0.001), periods) + figures + [_most_shown(db, count)]
            )
    page = path.with_name(f"{path.name}.html")
    settings = dump_yaml(vars(options) | {"reward_range": list(options.reward_range)})
    write_atomically(page, render_page(f"manyarms: {path.name}", summary, figures, settings))
    return page


def _lift_text(lift: Lift | None, options: Options) -> str:
    if lift is None:
        return "not known yet" if options.baseline_share else "not measured; set baseline_share, such as 0.1"
    relative = "" if lift.relative is None else f", or {lift.relative:+.1%}"
    interval = "too few for an interval" if lift.low is None else f"95%: {lift.low:+.3g} to {lift.high:+.3g}"
    return (
        f"{lift.value:+.3g} per event ({interval}){relative}. The bandit earns {lift.bandit:.3g} over "
        f"{lift.bandit_events:,} events, and the baseline {lift.baseline:.3g} over {lift.baseline_events:,}."
    )


def _lift_figure(lift: Lift | None) -> list[Figure]:
    if lift is None:
        return []
    points = {"lift": (lift.low, lift.value, lift.high), "no difference": (None, 0.0, None)}
    caption = "The bandit's reward less the baseline's, with its 95% interval."
    return [Intervals("Lift over the baseline", caption, "reward per event", "", points)]


def _over_time(db: sqlite3.Connection, start: float, span: float, periods: int) -> list[Figure]:
    unit = next((name for name, seconds in _UNITS.items() if span >= 5 * seconds), "milliseconds")
    x = [(period + 0.5) * span / periods / _UNITS[unit] for period in range(periods)]
    x_label = f"{unit} since {_date(start)} UTC"
    bounds = {"start": start, "width": span / periods, "last": periods - 1}

    rewards: dict[str, list[float | None]] = {}
    for baseline, period, mean in db.execute(
        f"SELECT baseline, {_IN_PERIOD}, total(value) / max(1, sum(slot = 0)) {_SHOWN} GROUP BY 1, 2", bounds
    ):
        rewards.setdefault("baseline" if baseline else "bandit", [None] * periods)[period] = mean

    top = [arm for arm, *_ in _by_item(db, _ITEMS_DRAWN)]
    counts = {name: [0] * periods for name in (*map(str, top), "all others")}
    for arm, period, count in db.execute(
        f"SELECT arm, {_IN_PERIOD}, count(*) {_SHOWN} GROUP BY 1, 2", bounds
    ):
        counts[str(arm) if arm in top else "all others"][period] += count
    sums = [sum(column) or 1 for column in zip(*counts.values(), strict=True)]
    shares = {
        name: [count / total for count, total in zip(row, sums, strict=True)]
        for name, row in counts.items()
        if any(row)
    }
    caption = "A reward that has yet to come counts as 0, so the latest points may still rise."
    return [
        Lines("Reward over time", caption, x_label, "reward per event", x, rewards, ("baseline",)),
        Shares(
            "What is shown", "The items that were shown most.", x_label, "share of slots", x, shares, "item"
        ),
    ]


def _most_shown(db: sqlite3.Connection, decisions: int) -> Listing:
    rows = [
        [str(arm), f"{count:,}", f"{count / decisions:.1%}", f"{mean:.3g}", _date(last)]
        for arm, count, mean, last in _by_item(db, _ITEMS_LISTED)
    ]
    caption = "Items go to different visitors, so their mean rewards are no fair comparison."
    return Listing("Most shown", caption, ["item", "times", "share", "mean reward", "last shown, UTC"], rows)


def _by_item(db: sqlite3.Connection, limit: int) -> list[tuple[object, int, float, float]]:
    query = f"SELECT arm, count(*), total(value) / count(*), max(decisions.time) {_SHOWN}"
    return db.execute(f"{query} GROUP BY 1 ORDER BY 2 DESC LIMIT ?", (limit,)).fetchall()


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
