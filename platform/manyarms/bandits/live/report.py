"""The HTML report on a live bandit: its lift over the baseline, the winning arm, and what it shows."""

from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from manyarms.bandits.live.database import Location
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.opening import reading
from manyarms.bandits.live.records import Head, Options
from manyarms.bandits.live.status import Lift, Status
from manyarms.bandits.live.tally import Tally
from manyarms.core.files import atomic_write
from manyarms.core.paths import is_address, user_path
from manyarms.core.yaml_files import dump_yaml
from manyarms.reports.figures import Figure, Intervals, Lines, Listing, Shares
from manyarms.reports.page import render_page
from manyarms_models.bandits.base import Policy

_MIN_PERIODS = 12
_MAX_PERIODS = 90
_DECISIONS_PER_PERIOD = 100
_ITEMS_DRAWN = 8
_ITEMS_LISTED = 25
_PERIODS = {
    "second": 1,
    "10 seconds": 10,
    "minute": 60,
    "10 minutes": 600,
    "hour": 3600,
    "6 hours": 6 * 3600,
    "day": 86_400,
    "week": 7 * 86_400,
    "30 days": 30 * 86_400,
    "year": 365 * 86_400,
}
_TOTALS = ["period", "baseline", "arm", "decisions", "events", "reward", "latest"]


def report_store(location: Location, name: str = DEFAULT_NAME) -> Path:
    """Write the HTML report on a store's bandit, and return its path. The store may be in use."""
    with reading(location) as db, db.reading():
        log = DecisionLog.named(db, name)
        head = log.head()
        status, policy = logged_status(log, head)
        figures = [*status_figures(status), *log_figures(log, head)]
    store = Path("store") if is_address(location) else user_path(location)
    page = store.with_name(f"{store.name}{log.prefix and '.' + log.prefix[:-1]}.html")
    title = Path(db.label).name + f", {name}" * (name != DEFAULT_NAME)
    lines = {"Bandit": f"{type(policy).__name__}, epsilon {policy.epsilon:g}"}
    lines |= summary(status, head.options)
    settings = dump_yaml(head.options._asdict())
    with atomic_write(page, mode=0o600) as file:
        file.write(render_page(title, answer(status, head.options), lines, figures, settings))
    return page


def logged_status(log: DecisionLog, head: Head) -> tuple[Status, Policy]:
    """Return a bandit's status and its stored policy, without writing. Call it in a read transaction."""
    learner = Learner.load(log, "current", "base")
    if learner.policy.spending():
        learner.catch_up(log, head, head.clocks.clock)
    learner.change_arms(log, head.policy)
    tally = Tally.read(log)
    if Tally.is_needed(head, learner.arms):
        tally.catch_up(log, head, learner.arms, head.clocks.clock, save=False)
    return Status.of(head, learner, tally), learner.policy


def answer(status: Status, options: Options) -> str:
    """Say how the bandit compares with the baseline, and which arm has won."""
    if not status.decisions:
        return "The bandit has made no decision yet."
    gain = "What the bandit gains is not known, since no traffic is kept for a baseline."
    if options.baseline_share:
        gain = _verdict(status.lift)
    if status.winner is not None:
        won = f"The arm “{status.winner}” has won: it earns more than every other arm."
        return f"{gain} {won}" if options.baseline_share else won
    return f"{gain} Which arm is best overall is not known yet." if len(status.rewards) > 1 else gain


def summary(status: Status, options: Options) -> dict[str, str]:
    """Return the counts, the lift and the spending as labelled lines."""
    lines = {
        "Decisions": f"{status.decisions:,}: {status.rewarded:,} rewarded, {status.defaulted:,} took the "
        f"default, {status.waiting:,} wait, {status.deferred:,} were not activated",
        "Late rewards": f"{status.late:,}" + "; to count them, lengthen the window" * bool(status.late),
        "Lift": _lift_text(status, options),
    }
    if status.extra:
        lines["Extra rewards"] = f"{status.extra:,} followed another one; to add them up, set combine to sum"
    if spending := status.spending:
        cost = "no cost reported" if spending.mean_cost is None else f"{spending.mean_cost:.3g} a decision"
        lines["Spend"] = f"{cost}, against a budget of {spending.budget:g}"
        lines["Spend"] += "" if spending.feasible else ", which even the cheapest choices exceed"
    return lines


def status_figures(status: Status) -> list[Figure]:
    """Return the charts of the lift and of the arms' rewards."""
    figures: list[Figure] = []
    if lift := status.lift:
        caption = "The bandit's reward less the baseline's. The 95% interval holds however often you look."
        point = {"lift": (lift.low, lift.value, lift.high)}
        marks = {"no difference": 0.0}
        figures.append(Intervals("Lift over the baseline", caption, "reward per event", "", point, (), marks))
    points = {}
    for each in status.rewards:
        if each.value is not None:
            label = f"{each.arm} ({each.decisions:,} decisions{', beaten' * each.beaten})"
            points[label] = (each.low, each.value, each.high)
    if points:
        caption = "Mean rewards, with 95% intervals that hold at any time. An arm is beaten once it has "
        caption += "earned less than another arm at the same times, even if their intervals overlap. "
        caption += "Only decisions in which both had a chance count, so a test needs an epsilon above 0."
        figures.append(Intervals("Arms", caption, "reward per decision", "", points))
    return figures


def log_figures(log: DecisionLog, head: Head, latest: int | None = None) -> list[Figure]:
    """Return the charts of reward and traffic, and the table of items.

    Args:
        log: The log, inside a read transaction.
        head: Its head.
        latest: Read only this many of the latest decisions.
    """
    after = log.id_before_latest(latest) if latest else 0
    start, end, count = log.span(after)
    if start is None or end is None:
        return []
    most = min(max(count // _DECISIONS_PER_PERIOD, _MIN_PERIODS), _MAX_PERIODS)
    unit = next((name for name, seconds in _PERIODS.items() if end - start <= most * seconds), "year")
    seconds = _PERIODS[unit]
    start -= start % seconds
    periods = int((end - start) // seconds) + 1
    totals = pd.DataFrame(log.totals_by_period(after, start, seconds, head.sequence), columns=_TOTALS)
    if totals.empty:
        return []
    totals["period"] = totals["period"].astype(int).clip(0, periods - 1)
    totals["arm"] = totals["arm"].astype(str)
    x = [start + period * seconds for period in range(periods)]
    scope = f"From the latest {count:,} decisions. " if after else ""
    chosen = totals[totals["baseline"] == 0]
    items: list[Figure] = [_shares(chosen, x), _most_shown(chosen, scope)] if len(chosen) else []
    return [*_reward_and_traffic(totals, x, unit, scope), *items]


def _verdict(lift: Lift | None) -> str:
    if lift is None or lift.low is None or lift.high is None or lift.low <= 0 <= lift.high:
        return "Whether the bandit earns more than the baseline is not known yet."
    amount = f"{abs(lift.value):.3g} an event" if lift.relative is None else f"{abs(lift.relative):,.1%}"
    return f"The bandit earns {amount} {'more' if lift.value > 0 else 'less'} than the baseline."


def _lift_text(status: Status, options: Options) -> str:
    if not options.baseline_share:
        return "not measured; set baseline_share, such as 0.1"
    if (lift := status.lift) is None:
        reason = ". An event counts once it and all earlier ones have a reward or their window has ended."
        return "not known yet" + reason * bool(status.waiting)
    interval = "too few for an interval" if lift.low is None else f"95%: {lift.low:+.3g} to {lift.high:+.3g}"
    users = f"Users are told apart by {lift.unit}." if lift.unit else "Each event counts as one user."
    return (
        f"{lift.value:+.3g} per event ({interval}). The bandit earns {lift.bandit:.3g} over "
        f"{lift.bandit_events:,} events, and the baseline {lift.baseline:.3g} over "
        f"{lift.baseline_events:,}. {users}"
    )


def _reward_and_traffic(totals: pd.DataFrame, x: list[float], unit: str, scope: str) -> list[Figure]:
    rewards = {}
    traffic = {}
    for baseline, own in totals.groupby("baseline"):
        side = "baseline" if baseline else "bandit"
        sums = own.groupby("period")[["reward", "events"]].sum().reindex(range(len(x)))
        rewards[side] = (sums["reward"] / sums["events"]).tolist()
        traffic[side] = sums["events"].fillna(0).astype(int).tolist()
    caption = f"{scope}A reward that has yet to come counts as 0, so the latest points may still rise."
    counted = f"{scope}An event is one call of rank or decide."
    dashed = ("baseline",)
    return [
        Lines("Reward", caption, "UTC", "reward per event", x, rewards, dashed, gaps=True, time=True),
        Lines("Traffic", counted, "UTC", f"events per {unit}", x, traffic, dashed, gaps=True, time=True),
    ]


def _shares(totals: pd.DataFrame, x: list[float]) -> Shares:
    top = totals.groupby("arm")["decisions"].sum().nlargest(_ITEMS_DRAWN).index
    shown = totals["arm"].where(totals["arm"].isin(top), "all others")
    counts = totals.pivot_table("decisions", "period", shown, "sum").reindex(range(len(x))).fillna(0)
    shares = counts.div(counts.sum(axis=1).clip(1), axis=0).to_dict("list")
    caption = "The items that the bandit chose most, without the baseline's traffic."
    return Shares("What the bandit shows", caption, "UTC", "share of slots", x, shares, "item", time=True)


def _most_shown(totals: pd.DataFrame, scope: str) -> Listing:
    items = totals.groupby("arm").agg({"decisions": "sum", "reward": "sum", "latest": "max"})
    everything = items["decisions"].sum()
    rows = [
        [arm, f"{count:,}", f"{count / everything:.1%}", f"{reward / count:.3g}", _date(latest)]
        for arm, count, reward, latest in items.nlargest(_ITEMS_LISTED, "decisions").itertuples()
    ]
    caption = f"{scope}The baseline's traffic is left out. "
    caption += "Items go to different visitors, so their mean rewards are no fair comparison."
    return Listing("Most shown", caption, ["item", "times", "share", "mean reward", "last shown, UTC"], rows)


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
