"""The summary and the figures of a bandit run."""

from typing import Any

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Lines, Shares
from manyarms.reports.reporter import Reporter

_RANDOM = "random policy"
_MIN_STEPS_PER_POINT = 50


def answer(result: Result) -> str:
    earned = f"The bandit earned {result['mean_reward']:.3g} a step over {result['steps']:,} steps"
    if "mean_cost" in result:
        earned += f", at a mean cost of {result['mean_cost']:.3g}"
    random = result["random_mean_reward"]
    return f"{earned}." if random is None else f"{earned}, where choosing at random earned {random:.3g}."


def summary(result: Result) -> dict[str, str]:
    def beside_random(key: str, digits: str) -> str:
        random = result[f"random_{key}"]
        return f"{result[key]:{digits}}" + ("" if random is None else f" ({_RANDOM}: {random:{digits}})")

    lines = {"Data": result["data"], "Steps": f"{result['steps']:,}"}
    lines["Mean reward"] = beside_random("mean_reward", ".4g")
    if result["regret"] is not None:
        lines["Regret"] = beside_random("regret", ",.0f" if result["regret"] >= 100 else ",.5g")
    if "mean_cost" in result:
        unmet = "" if result.get("budget_feasible") else ", which no choice of arms can meet"
        budget = f" (budget: {result['budget']:g}{unmet})" if "budget" in result else ""
        lines["Mean cost"] = f"{result['mean_cost']:.4g}{budget}"
    favourite = max(result["pulls"], key=result["pulls"].get)
    lines["Most chosen arm"] = f"{favourite} ({result['pulls'][favourite] / result['steps']:.0%} of steps)"
    if result["feedback_delay"]:
        lines["Feedback delay"] = f"{result['feedback_delay']:,g} decisions on average"
    return lines


def figures(rows: list[Metrics]) -> list[Figure]:
    steps = [row["step"] for row in rows]

    def against_random(title: str, caption: str, y_label: str, key: str) -> list[Figure]:
        series = {"bandit": [row[key] for row in rows], _RANDOM: [row[f"random_{key}"] for row in rows]}
        known = {name: values for name, values in series.items() if values[-1] is not None}
        return [Lines(title, caption, "step", y_label, steps, known, (_RANDOM,))] if known else []

    sizes = np.array([sum(row["recent_pulls"].values()) for row in rows])
    starts = _window_starts(sizes)
    ends = [steps[start - 1] for start in starts[1:]] + steps[-1:]

    def per_step(sums: Any) -> list[float]:
        return (np.add.reduceat(sums, starts) / np.add.reduceat(sizes, starts)).tolist()

    keys = {"bandit": "recent_reward", _RANDOM: "recent_random_reward"}
    known = {name: key for name, key in keys.items() if rows[-1][key] is not None}
    recent = {name: per_step(sizes * [row[key] for row in rows]) for name, key in known.items()}
    shares = {arm: per_step([row["recent_pulls"][arm] for row in rows]) for arm in rows[-1]["recent_pulls"]}
    earned = "What the bandit earns at each stage of the run."
    lost = "Reward lost against the best arm. It flattens as the bandit learns."
    shared = "How the decisions were shared among the arms."
    so_far = "The mean from the first step, learning included."
    return [
        Lines("Reward", earned, "step", "mean reward", ends, recent, (_RANDOM,)),
        *against_random("Regret", lost, "cumulative regret", "regret"),
        Shares("Arms chosen", shared, "step", "share of decisions", ends, shares),
        *against_random("Reward so far", so_far, "mean reward", "mean_reward"),
    ]


def _window_starts(sizes: np.ndarray) -> list[int]:
    """Group metrics rows, of `sizes` steps each, to smooth the charts.

    Return each group's first row index.
    """
    total = sizes.sum()
    least = min(max(_MIN_STEPS_PER_POINT, total / 100), total / 10)
    starts = list(range(0, len(sizes), max(1, round(least / sizes[0]))))
    return starts[:-1] if sizes[starts[-1] :].sum() < least / 2 else starts


REPORTER = Reporter(answer=answer, summary=summary, figures=figures)
