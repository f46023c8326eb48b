"""The summary and the figures of a bandit run."""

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

    windows = _windows(rows)
    ends = [window[-1]["step"] for window in windows]
    recent = {"bandit": [_mean(window, "recent_reward") for window in windows]}
    if rows[-1]["recent_random_reward"] is not None:
        recent[_RANDOM] = [_mean(window, "recent_random_reward") for window in windows]
    sizes = [sum(map(_steps, window)) for window in windows]
    shares = {
        arm: [
            sum(row["recent_pulls"][arm] for row in window) / size
            for window, size in zip(windows, sizes, strict=True)
        ]
        for arm in rows[-1]["recent_pulls"]
    }
    return [
        Lines(
            "Reward",
            "What the bandit earns at each stage of the run.",
            "step",
            "mean reward",
            ends,
            recent,
            (_RANDOM,),
        ),
        *against_random(
            "Regret",
            "Reward lost against the best arm. It flattens as the bandit learns.",
            "cumulative regret",
            "regret",
        ),
        Shares(
            "Arms chosen",
            "How the decisions were shared among the arms.",
            "step",
            "share of decisions",
            ends,
            shares,
        ),
        *against_random(
            "Reward so far", "The mean from the first step, learning included.", "mean reward", "mean_reward"
        ),
    ]


def _windows(rows: list[Metrics]) -> list[list[Metrics]]:
    """Group the rows so that each group has enough steps for a steady mean."""
    total = rows[-1]["step"]
    least = min(max(_MIN_STEPS_PER_POINT, total / 100), total / 10)
    size = max(1, round(least / _steps(rows[0])))
    windows = [rows[start : start + size] for start in range(0, len(rows), size)]
    if len(windows) > 1 and sum(map(_steps, windows[-1])) < least / 2:
        windows[-2:] = [windows[-2] + windows[-1]]
    return windows


def _steps(row: Metrics) -> int:
    return sum(row["recent_pulls"].values())


def _mean(window: list[Metrics], key: str) -> float:
    return sum(row[key] * _steps(row) for row in window) / sum(map(_steps, window))


REPORTER = Reporter(answer=answer, summary=summary, figures=figures)
