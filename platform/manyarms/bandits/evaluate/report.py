"""The answer, the summary and the figures of an evaluation."""

import math
from typing import Any

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Intervals, Lines
from manyarms.reports.reporter import Reporter, Score

_BELIEVED = "Doubly robust"
_OTHERS = {"ips": "IPS", "snips": "SNIPS", "dm": "Direct method"}
_GAIN = {"gain": "value", "upper bound": "high", "lower bound": "low"}
_SLOT_ESTIMATORS = {
    "item-position": "Item-position weights: a slot's reward is taken to depend on its own item alone.",
    "cascade": "Cascade weights: a slot's reward is taken not to depend on the items in later slots.",
}
_VERDICTS = {
    "better": "is better than the logging policy",
    "worse": "is worse than the logging policy",
    "undecided": "cannot be told apart from the logging policy",
}


def answer(result: Result) -> str:
    """State the verdict and the doubly robust estimate, or the first reason why the log supports neither."""
    if not result["supported"]:
        return f"Believe no estimate from this log. {result['warnings'][0]}"
    target = "The target"
    if "best" in result:
        target = f"Of {len(result['targets'])} targets, {result['best']} has the highest estimate, and it"
    return (
        f"{target} {_VERDICTS[result['verdict']]}: by the doubly robust estimate, which is the one to "
        f"believe, it earns {_shown(result['estimates']['dr'], result)} a decision, against "
        f"{result['logging_policy']['value']:.4g}."
    )


def summary(result: Result) -> dict[str, str]:
    """Return the summary as labelled lines: the verdict and main estimate, the details, then the warnings."""
    verdict = f"The target {_VERDICTS[result['verdict']]}."
    if not result["supported"]:
        verdict = "None. This log cannot support an answer; see the warnings."
    own_rows = ", on the rows that did not follow the baseline" if result.get("baseline_left_out") else ""
    estimate = _shown(result["estimates"]["dr"], result)
    lines = {
        "Verdict": verdict,
        "Estimate": estimate if estimate == "unknown" else f"{estimate} a decision, doubly robust",
        "Gain a decision": _shown(result["gain"], result, "+"),
        "Logging policy": _shown(result["logging_policy"], result) + own_rows,
    }
    if "cost" in result:
        lines["Cost a decision"] = f"{_shown(result['cost'], result)}, against {result['logged_cost']:.4g}"
    lines |= _targets(result)
    lines["Data"] = result["data"]
    if result["scored_on"] == "held_out":
        lines["Scored on"] = f"the last {result['rows']:,} rows, each before the policy learnt from it"
    if "slot_estimator" in result:
        lines["Slots"] = f"Each is a decision. {_SLOT_ESTIMATORS[result['slot_estimator']]}"
    if "unit" in result:
        lines["Users"] = f"The intervals count each {result['unit']} once."
    lines |= {label: _shown(result["estimates"][name], result) for name, label in _OTHERS.items()}
    lines["Effective sample"] = f"{result['effective_sample_size'] or 0:,.0f} of {result['rows']:,} rows"
    if result["clipped"]:
        lines["Clipped"] = f"{result['clipped']:.2%} of weights, which biases IPS, SNIPS and doubly robust"
    if result["scored_on"] == "held_out" and "timing" in result:
        lines["Saved as"] = "policy.safetensors in the run folder, having learnt every row"
    for number, warning in enumerate(result["warnings"], 1):
        lines["Warning" if len(result["warnings"]) == 1 else f"Warning {number}"] = warning
    return lines


def winner_summary(result: Result) -> dict[str, str]:
    """Give the verdict on the held-out rows, which had no part in choosing a grid's winner."""
    lines = summary(result | result["held_out"])
    warnings = {label: text for label, text in lines.items() if label.startswith("Warning")}
    return {"On held-out rows": f"{lines['Verdict']} Gain a decision: {lines['Gain a decision']}."} | warnings


def result_figures(result: Result) -> list[Figure]:
    """Chart each estimator's interval, highlighting doubly robust. Several targets get a chart too."""
    if not _known(result["estimates"]["dr"]["value"]):
        return []
    logged = result["logging_policy"]["value"]
    marks = {"logging policy": logged} if _known(logged) else {}

    def chart(title: str, caption: str, estimates: dict[str, Any], marked: str) -> Figure:
        points = {
            name: (e["low"], e["value"], e["high"]) for name, e in estimates.items() if _known(e["value"])
        }
        highlighted = (marked,) if result["supported"] else ()
        return Intervals(title, caption, "mean reward", "", points, highlighted, marks)

    caption = (
        "Believe the doubly robust estimate: it is unbiased, and usually has the narrowest valid interval. "
        "IPS is noisier, SNIPS is slightly biased, and the direct method has its model's unknown bias."
        if result["supported"]
        else "Believe none of these. The warnings say why."
    )
    estimates = {label: result["estimates"][name] for name, label in ({"dr": _BELIEVED} | _OTHERS).items()}
    charts = [chart("Estimates", caption, estimates, _BELIEVED)]
    if "best" in result:
        caption = "Each target's doubly robust estimate. The intervals allow for the number of targets."
        estimates = {name: each["estimate"] for name, each in result["targets"].items()}
        charts.insert(0, chart("Targets", caption, estimates, result["best"]))
    return charts


def figures(rows: list[Metrics]) -> list[Figure]:
    """Chart the estimated gain against the number of rows scored so far."""
    last = rows[-1]
    if not _known(last["gain"]["value"]):
        return []
    # A fitted policy's figures start afresh with the held-out rows.
    rows = [row for row in rows if row["row"] - row["rows"] == last["row"] - last["rows"]]
    gains = {name: [row["gain"][key] for row in rows] for name, key in _GAIN.items()}
    return [
        Lines(
            "Gain over the logging policy",
            "The doubly robust estimate minus the logged reward, over the rows so far. "
            "Only the last point is a valid test.",
            "row",
            "gain a decision",
            [row["row"] for row in rows],
            gains | {"no difference": [0.0] * len(rows)},
            ("no difference",),
        )
    ]


def _targets(result: Result) -> dict[str, str]:
    if "best" not in result:
        return {"Target": result["target"]}
    lines = {"Target": f"{result['best']} ({result['target']}), the best of {len(result['targets'])}"}
    for name, each in result["targets"].items():
        if name != result["best"]:
            cost = f" at a cost of {_shown(each['cost'], result)}" if "cost" in each else ""
            verdict = f"It {_VERDICTS[each['verdict']]}." if each["supported"] else each["warnings"][0]
            lead = _shown(each["lead_of_best"], result)
            lines[f"Target {name}"] = (
                f"{_shown(each['estimate'], result)}{cost}; the best leads by {lead}. {verdict}"
            )
    return lines


def _shown(estimate: dict[str, Any], result: Result, sign: str = "") -> str:
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    if not _known(low):
        return f"{value:{sign}.4g} (no interval)" if _known(value) else "unknown"
    return f"{value:{sign}.4g} ({result['confidence'] * 100:g}%: {low:{sign}.4g} to {high:{sign}.4g})"


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


REPORTER = Reporter(
    answer=answer,
    summary=summary,
    result_figures=result_figures,
    figures=figures,
    winner_summary=winner_summary,
    score=lambda result: Score("estimates.dr", "max") if result["supported"] else None,
)
