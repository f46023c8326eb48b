"""The summary and the figures of an evaluation."""

import math
from typing import Any

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Intervals, Lines
from manyarms.reports.reporter import Reporter

_OTHERS = {"ips": "IPS", "snips": "SNIPS", "dm": "Direct method"}
_GAIN = {"gain": "value", "upper bound": "high", "lower bound": "low"}
_SLOT_ESTIMATORS = {
    "item-position": "Item-position weights: a slot's reward is taken to depend on its own item alone.",
    "cascade": "Cascade weights: a slot's reward is taken not to depend on the items in later slots.",
}
_VERDICTS = {
    "better": "The target is better than the logging policy.",
    "worse": "The target is worse than the logging policy.",
    "undecided": "The target cannot be told apart from the logging policy.",
}


def summary(result: Result) -> dict[str, str]:
    def shown(estimate: dict[str, Any], sign: str = "") -> str:
        value, low, high = (estimate[key] for key in ("value", "low", "high"))
        if not _known(low):
            return f"{value:{sign}.4g} (no interval)" if _known(value) else "unknown"
        return f"{value:{sign}.4g} ({result['confidence'] * 100:g}%: {low:{sign}.4g} to {high:{sign}.4g})"

    verdict = (
        _VERDICTS[result["verdict"]]
        if result["supported"]
        else "None. This log cannot support an answer; see the warnings."
    )
    own_rows = ", on the rows that did not follow the baseline" if result.get("baseline_left_out") else ""
    lines = {
        "Verdict": verdict,
        "Estimate": f"{shown(result['estimates']['dr'])} a decision, doubly robust",
        "Gain a decision": shown(result["gain"], "+"),
        "Logging policy": shown(result["logging_policy"]) + own_rows,
        "Target": result["target"],
    }
    if "best" in result:
        lines["Target"] = f"{result['best']} ({result['target']}), the best of {len(result['targets'])}"
    for name, each in result.get("targets", {}).items():
        if "lead_of_best" in each:
            verdict = each["verdict"] if each["supported"] else f"not supported. {each['warnings'][0]}"
            lines[f"Target {name}"] = (
                f"{shown(each['estimate'])}, behind the best by {shown(each['lead_of_best'])}; {verdict}"
            )
    lines["Data"] = result["data"]
    if "cost" in result:
        lines["Cost a decision"] = f"{shown(result['cost'])}, where the log's is {result['logged_cost']:.4g}"
    if result["scored_on"] == "held_out":
        lines["Scored on"] = f"the last {result['rows']:,} rows, each before the policy learnt from it"
    if "slot_estimator" in result:
        lines["Slots"] = f"Each is a decision. {_SLOT_ESTIMATORS[result['slot_estimator']]}"
    if "unit" in result:
        lines["Users"] = f"The intervals count each {result['unit']} once."
    lines |= {label: shown(result["estimates"][name]) for name, label in _OTHERS.items()}
    lines["Effective sample"] = f"{result['effective_sample_size'] or 0:,.0f} of {result['rows']:,} rows"
    if result["clipped"]:
        lines["Clipped"] = f"{result['clipped']:.2%} of weights, which biases IPS, SNIPS and doubly robust"
    if result["scored_on"] == "held_out" and "timing" in result:
        lines["Saved as"] = "policy.safetensors in the run folder, having learnt every row"
    for number, warning in enumerate(result["warnings"], 1):
        lines["Warning" if len(result["warnings"]) == 1 else f"Warning {number}"] = warning
    return lines


def winner_summary(result: Result) -> dict[str, str]:
    lines = summary(result | result["held_out"])
    warnings = {label: text for label, text in lines.items() if label.startswith("Warning")}
    return {"On held-out rows": f"{lines['Verdict']} Gain a decision: {lines['Gain a decision']}."} | warnings


def figures(rows: list[Metrics]) -> list[Figure]:
    last = rows[-1]
    estimates = last.get("targets") or {"Target": last["estimates"]["dr"]}
    estimates = estimates | {"Logging policy": last["logging_policy"]}
    others = {label: last["estimates"][name] for name, label in ({"dr": "Doubly robust"} | _OTHERS).items()}
    # A fitted policy's figures start afresh with the held-out rows.
    rows = [row for row in rows if row["row"] - row["rows"] == last["row"] - last["rows"]]
    gains = {name: [row["gain"][key] for row in rows] for name, key in _GAIN.items()}
    if not _known(last["gain"]["value"]):
        return []
    return [
        _intervals(
            "Estimate", "The doubly robust estimate, which is the one to believe.", "policy", estimates
        ),
        Lines(
            "Gain over the logging policy",
            "Doubly robust less the logged reward, from the rows so far. Only the last point is a test.",
            "row",
            "gain a decision",
            [row["row"] for row in rows],
            gains | {"no difference": [0.0] * len(rows)},
            ("no difference",),
        ),
        _intervals(
            "Other estimators",
            "The direct method has no interval, since its model's bias is unknown.",
            "estimator",
            others,
        ),
    ]


def _intervals(title: str, caption: str, axis: str, estimates: dict[str, Any]) -> Intervals:
    points = {name: (e["low"], e["value"], e["high"]) for name, e in estimates.items() if _known(e["value"])}
    return Intervals(title, caption, "mean reward", axis, points)


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


REPORTER = Reporter(summary=summary, winner_summary=winner_summary, figures=figures)
