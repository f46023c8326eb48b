"""The page on a store: what it earns beside the baseline, and what it shows."""

from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from manyarms.bandits.live.database import Location
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.opening import reading
from manyarms.bandits.live.records import Options
from manyarms.bandits.live.status import Lift, Status
from manyarms.bandits.live.tally import Tally
from manyarms.core.files import atomic_write
from manyarms.core.paths import is_address, user_path
from manyarms.core.yaml_files import dump_yaml
from manyarms.reports.figures import Figure, Intervals, Lines, Listing, Shares
from manyarms.reports.page import render_page

_PERIODS = 30
_MIN_DECISIONS_PER_PERIOD = 100
_ITEMS_DRAWN = 8
_ITEMS_LISTED = 25
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 0.001}
_TOTALS = ["period", "baseline", "arm", "decisions", "events", "reward", "latest"]


def report_store(location: Location, name: str = DEFAULT_NAME) -> Path:
    """Write the page on a bandit, which may be in use, and return its path."""
    with reading(location) as db, db.reading():
        log = DecisionLog.named(db, name)
        head = log.head()
        learner = Learner.load(log, "current", "base")
        tally = Tally.read(log)
        if Tally.is_needed(head, learner.arms):
            tally.catch_up(log, head, learner.arms, head.clocks.clock, save=False)
        status = Status.of(head, learner, tally)
        summary = {
            "Bandit": f"{type(learner.policy).__name__}, epsilon {learner.policy.epsilon:g}",
            "Decisions": f"{status.decisions:,}: {status.rewarded:,} rewarded, {status.defaulted:,} took the "
            f"default, {status.waiting:,} wait, {status.deferred:,} were not activated",
            "Lift": _lift_text(status.lift, head.options),
        }
        figures = _lift_figure(status.lift)
        start, end, count = log.span()
        if start is not None and end is not None:
            summary["Log"] = f"{_date(start)} to {_date(end)} UTC"
            periods = max(1, min(_PERIODS, count // _MIN_DECISIONS_PER_PERIOD))
            span = max(end - start, 0.001)
            totals = pd.DataFrame(log.totals_by_period(start, span / periods, head.sequence), columns=_TOTALS)
            totals["period"] = totals["period"].astype(int).clip(0, periods - 1)
            totals["arm"] = totals["arm"].astype(str)
            if len(totals):
                figures = [*_over_time(totals, start, span, periods), *figures, _most_shown(totals)]
    store = Path("store") if is_address(location) else user_path(location)
    page = store.with_name(f"{store.name}{log.prefix and '.' + log.prefix[:-1]}.html")
    title = Path(db.label).name + f", {name}" * (name != DEFAULT_NAME)
    with atomic_write(page, mode=0o600) as file:
        file.write(render_page(title, summary["Lift"], summary, figures, dump_yaml(head.options._asdict())))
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


def _over_time(totals: pd.DataFrame, start: float, span: float, periods: int) -> list[Figure]:
    unit = next((name for name, seconds in _UNITS.items() if span >= 5 * seconds), "milliseconds")
    x = [(period + 0.5) * span / periods / _UNITS[unit] for period in range(periods)]
    x_label = f"{unit} since {_date(start)} UTC"

    rewards: dict[str, list[float | None]] = {}
    for (baseline, period), own in totals.groupby(["baseline", "period"]):
        mean = own["reward"].sum() / max(1, own["events"].sum())
        rewards.setdefault("baseline" if baseline else "bandit", [None] * periods)[period] = mean

    top = totals.groupby("arm")["decisions"].sum().nlargest(_ITEMS_DRAWN).index
    shown = totals["arm"].where(totals["arm"].isin(top), "all others")
    counts = totals.pivot_table("decisions", "period", shown, "sum").reindex(range(periods)).fillna(0)
    shares = counts.div(counts.sum(axis=1).clip(1), axis=0).to_dict("list")
    caption = "A reward that has yet to come counts as 0, so the latest points may still rise."
    return [
        Lines("Reward over time", caption, x_label, "reward per event", x, rewards, ("baseline",)),
        Shares(
            "What is shown", "The items that were shown most.", x_label, "share of slots", x, shares, "item"
        ),
    ]


def _most_shown(totals: pd.DataFrame) -> Listing:
    items = totals.groupby("arm").agg({"decisions": "sum", "reward": "sum", "latest": "max"})
    everything = items["decisions"].sum()
    rows = [
        [arm, f"{count:,}", f"{count / everything:.1%}", f"{reward / count:.3g}", _date(latest)]
        for arm, count, reward, latest in items.nlargest(_ITEMS_LISTED, "decisions").itertuples()
    ]
    caption = "Items go to different visitors, so their mean rewards are no fair comparison."
    return Listing("Most shown", caption, ["item", "times", "share", "mean reward", "last shown, UTC"], rows)


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
