"""The summary and the figures of an offline run."""

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Lines, Listing
from manyarms.reports.reporter import Reporter, Score

_LOGGED = "the log's own episodes"
_MAX_EPOCHS_LISTED = 50


def answer(result: Result) -> str:
    if "verdict" not in result:
        return f"The best policy earns a mean return of {_number(result['confirmed_reward'])}."
    if result["verdict"] == "undecided":
        return "It is not known whether the learnt policy is better or worse than the one that made the log."
    low, high = map(_number, sorted(map(abs, result["interval"])))
    unit = "return" if result["evaluated_by"] == "env" else "estimated discounted return"
    return (
        f"The learnt policy is {result['verdict']} than the one that made the log, "
        f"by {low} to {high} in mean {unit}."
    )


def summary(result: Result) -> dict[str, str]:
    best = f"{_spread(result, 'best_reward')}, at epoch {result['best_epoch']} of {result['epochs']}"
    lines = {"Data": result["data"], "Training": f"{result['algorithm']}, {result['updates']:,} updates"}
    if result["evaluated_by"] == "env":
        lines["Best reward"] = best
        lines["Confirmed"] = f"{_spread(result, 'confirmed_reward')}, on fresh episodes"
        lines["In the log"] = _number(result["logged_reward"])
    else:
        lines["Policy kept"] = f"that of epoch {result['best_epoch']} of {result['epochs']}"
        estimate = _number(result["confirmed_reward"])
        lines["Estimate"] = f"{estimate}, discounted and cautious; the policy was never played"
        if result.get("coverage") is not None:
            lines["Coverage"] = f"{result['coverage']:.0%} of its episodes stay within what the log covers"
    lines |= _verdict(result)
    if result["ended_by"] == "stop_reward":
        lines["Stopped"] = "It reached stop_reward."
    elif problem := failure(result):
        lines["Warning"] = f"{problem} Training stopped there."
    return lines


def failure(result: Result) -> str | None:
    if result["ended_by"] != "nan_loss":
        return None
    return f"A loss or the learner's values were NaN or infinite at update {result['updates']:,}."


def winner_summary(result: Result) -> dict[str, str]:
    labels = ("Confirmed", "Estimate", "Coverage", "Difference", "Verdict", "Warning")
    return {label: text for label, text in summary(result).items() if label in labels}


def _verdict(result: Result) -> dict[str, str]:
    """Return the summary lines for the verdict. Results from the first release have no verdict."""
    if "verdict" not in result:
        return {}
    lines = {}
    if result["interval"] is not None:
        low, high = map(_number, result["interval"])
        lines["Difference"] = f"{_number(result['difference'])} from the log's own policy ({low} to {high})"
    return lines | {"Verdict": f"{result['verdict']}. {result['reason']}"}


def figures(rows: list[Metrics]) -> list[Figure]:
    evaluations = [row for row in rows if "epoch" in row]
    trained = [row for row in rows if row.get("losses")]
    best_epoch = rows[-1]["best_epoch"]
    best_reward = rows[-1]["best_reward"]
    measured = "The greedy policy's mean return."
    if evaluations[-1].get("evaluated_by") == "simulator":
        measured = "An estimate of the greedy policy's discounted return, at the worst case outside the log."
    shown: list[Figure] = [
        Lines(
            "Evaluation reward",
            f"{measured} Epoch 0 is before any training. The star is the policy kept.",
            "epoch",
            "mean return",
            [row["epoch"] for row in evaluations],
            {
                "policy": [row["reward"] for row in evaluations],
                _LOGGED: [row["logged_reward"] for row in evaluations],
            },
            (_LOGGED,),
            marks={} if best_reward is None else {f"best: epoch {best_epoch}": (best_epoch, best_reward)},
        )
    ]
    if trained:
        losses = {name: [row["losses"].get(name) for row in trained] for name in trained[-1]["losses"]}
        caption = (
            "Each is the mean of the last 100 updates. A Q-learner's loss often rises as its values grow."
        )
        shown.append(Lines("Losses", caption, "update", "loss", [row["update"] for row in trained], losses))
    if len(evaluations) <= _MAX_EPOCHS_LISTED:
        cells = [
            (
                str(row["epoch"]),
                f"{row['update']:,}",
                _spread(row, "reward"),
                "best" * (row["epoch"] == best_epoch),
            )
            for row in evaluations
        ]
        caption = "The deviation is that of single episodes."
        shown.append(Listing("Evaluations", caption, ("epoch", "updates", "mean return", "kept"), cells))
    return shown


def _spread(values: Metrics, key: str) -> str:
    return f"{_number(values[key])} ± {_number(values[f'{key}_std'], 3)}"


def _number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "nan"
    return f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"


REPORTER = Reporter(
    answer=answer,
    score=lambda _: Score("confirmed_reward", "max"),
    summary=summary,
    winner_summary=winner_summary,
    failure=failure,
    figures=figures,
)
