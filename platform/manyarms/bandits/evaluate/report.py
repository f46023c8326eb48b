"""The summary and the figures of an evaluation."""

import math
from typing import Any

from manyarms.core.job import Metrics, Result
from manyarms.reports.figures import Figure, Intervals, Lines
from manyarms.reports.reporter import Reporter

_LOGGING = "logging policy"
_NAMES = {"dr": "Doubly robust", "ips": "IPS", "snips": "SNIPS", "dm": "Direct method"}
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
    def with_interval(estimate: dict[str, Any], sign: str = "") -> str:
        value, low, high = (estimate[key] for key in ("value", "low", "high"))
        if not _known(low):
            return f"{value:{sign}.4g} (no interval)" if _known(value) else "unknown"
        return f"{value:{sign}.4g} ({result['confidence'] * 100:g}%: {low:{sign}.4g} to {high:{sign}.4g})"

    verdict = _VERDICTS[result["verdict"]]
    if not result["supported"]:
        verdict += " This log cannot support an answer; see the warnings."
    lines = {"Data": result["data"], "Target": result["target"]}
    if result["scored_on"] == "held_out":
        lines["Scored on"] = f"the last {result['rows']:,} rows, each before the policy learnt from it"
        lines["Saved as"] = "policy.safetensors in the run folder, having learnt every row"
    if "slot_estimator" in result:
        lines["Slots"] = f"Each is a decision. {_SLOT_ESTIMATORS[result['slot_estimator']]}"
    lines |= {"Verdict": verdict, "Gain a decision": with_interval(result["gain"], "+")}
    lines[_LOGGING.capitalize()] = with_interval(result["logging_policy"])
    lines |= {label: with_interval(result["estimates"][name]) for name, label in _NAMES.items()}
    lines["Effective sample"] = f"{result['effective_sample_size'] or 0:,.0f} of {result['rows']:,} rows"
    if result["clipped"]:
        lines["Clipped"] = f"{result['clipped']:.2%} of weights, which biases IPS, SNIPS and doubly robust"
    for number, warning in enumerate(result["warnings"], 1):
        lines["Warning" if len(result["warnings"]) == 1 else f"Warning {number}"] = warning
    return lines


def winner_summary(result: Result) -> dict[str, str]:
    lines = summary(result | result["held_out"])
    warnings = {label: text for label, text in lines.items() if label.startswith("Warning")}
    return {"On held-out rows": f"{lines['Verdict']} Gain a decision: {lines['Gain a decision']}."} | warnings


def figures(rows: list[Metrics]) -> list[Figure]:
    last = rows[-1]
    estimates = {label: last["estimates"][name] for name, label in _NAMES.items()}
    estimates[_LOGGING.capitalize()] = last["logging_policy"]
    points = {name: (e["low"], e["value"], e["high"]) for name, e in estimates.items() if _known(e["value"])}
    # A fitted policy's figures start afresh with the held-out rows.
    rows = [row for row in rows if row["row"] - row["rows"] == last["row"] - last["rows"]]
    gains = {name: [row["gain"][key] for row in rows] for name, key in _GAIN.items()}
    caption = "The direct method's interval leaves out the error of its model, so it is too narrow."
    return [
        *([Intervals("Estimates", caption, "mean reward", "estimator", points)] if points else []),
        Lines(
            "Gain over the logging policy",
            "Doubly robust less the logged reward, from the rows so far. Only the last point is a test.",
            "row",
            "gain a decision",
            [row["row"] for row in rows],
            gains | {"no difference": [0.0] * len(rows)},
            ("no difference",),
        ),
    ]


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


REPORTER = Reporter(summary=summary, winner_summary=winner_summary, figures=figures)
