"""Whether a target beats the logging policy, and whether the log can say."""

import math
from dataclasses import dataclass
from typing import Any

from manyarms.bandits.evaluate.scoring import Tally
from manyarms.tables.tables import listed
from manyarms_models.estimators.moments import Estimate
from manyarms_models.estimators.off_policy import ESTIMATORS, Evidence

_MIN_EFFECTIVE_ROWS = 50
_MIN_EFFECTIVE_USERS = 10
_MIN_EFFECTIVE_REWARDS = 10
_MAX_FORCED = 0.5
_MAX_UNSEEN = 0.01
_MAX_WEIGHT_CLIPPED = 0.05
_MAX_WEIGHT_ERROR = 0.05
_WEIGHT_CONFIDENCE = 0.999


@dataclass(frozen=True)
class Support:
    """How far the log covers what a target would do.

    Attributes:
        has_propensities: Without them, nothing can be estimated.
        knows_all_arms: Whether the target gives its probability of every arm, which the direct method needs.
        forced: The share of rows with a propensity of 1.
        never_shown: Arms that the target may choose, but the log does not hold.
        trained_on_rows: Whether the target was trained on rows that are scored.
        waiting: How many decisions are missing from among the rows, because they have no reward yet.
        cascade: Whether a row's weight is a product over slots, whose largest values a log seldom holds.
    """

    has_propensities: bool
    knows_all_arms: bool
    forced: float
    never_shown: list[str]
    trained_on_rows: bool
    waiting: int
    cascade: bool


def findings(evidence: Evidence, support: Support, confidence: float) -> dict[str, Any]:
    """Return a target's estimates from some rows, and the `verdict`: `better`, `worse` or `undecided`."""

    def estimate(name: str) -> dict[str, float]:
        found = evidence.estimate(name, confidence, heavy_tailed=support.cascade)
        if name != "reward" and not (support.has_propensities and (support.knows_all_arms or name != "dm")):
            found = Estimate(math.nan)
        elif support.waiting or (name != "reward" and support.trained_on_rows):
            found = Estimate(found.value)  # the bias is unknown, so no interval holds
        return found._asdict()

    gain = estimate("gain")
    estimates = {name: estimate(name) for name in ESTIMATORS}
    problems = _support_problems(evidence, support)
    rounding = 1e-12 * abs(evidence.mean("reward"))
    verdict = "better" if gain["low"] > rounding else "worse" if gain["high"] < -rounding else "undecided"
    warnings = list(problems)
    if support.never_shown and evidence.mean("unseen") <= _MAX_UNSEEN:
        warnings.append(_never_shown(evidence, support))
    costs = {}
    if costed := evidence.mean("costed") if evidence.rows else 0:
        costs = {"cost": estimate("cost"), "logged_cost": evidence.mean("logged_cost") / costed}
    return {
        "verdict": "undecided" if problems else verdict,
        "estimate": estimates["dr"],
        "gain": gain,
        "rows": evidence.rows,
        "estimates": estimates,
        "logging_policy": estimate("reward"),
        **costs,
        "effective_sample_size": evidence.effective_sample_size,
        "mean_weight": evidence.mean("raw_weight") if support.has_propensities else math.nan,
        "clipped": evidence.mean("clipped"),
        "supported": not problems,
        "warnings": warnings,
    }


def compared(found: dict[str, dict[str, Any]], tally: Tally, confidence: float) -> dict[str, Any]:
    """Return the findings of the best of several targets, with every target's findings under `targets`.

    The best target has the highest estimate among those that the log supports, or among all if it supports
    none. Every other target gets `lead_of_best`, the best target's lead over it. That interval is corrected
    for all pairs of targets, because the best is not known in advance.
    """
    names = list(found)
    best = max(names, key=lambda name: (found[name]["supported"], found[name]["estimate"]["value"]))
    pairs = max(1, math.comb(len(names), 2))
    samples = [min(each.effective_sample_size, each.effective_users) for each in tally.evidence]
    for number, name in enumerate(names):
        if name != best:
            top, top_gradient = tally.paired.ratio(1 + names.index(best), 0)
            own, own_gradient = tally.paired.ratio(1 + number, 0)
            sample = min(samples[number], samples[names.index(best)])
            lead = tally.paired.interval(
                top - own, top_gradient - own_gradient, 1 - (1 - confidence) / pairs, sample
            )
            if not (found[name]["supported"] and found[best]["supported"]):
                lead = Estimate(found[best]["estimate"]["value"] - found[name]["estimate"]["value"])
            found[name]["lead_of_best"] = lead._asdict()
    return found[best] | {"best": best, "targets": found}


def _support_problems(evidence: Evidence, support: Support) -> list[str]:
    """List the reasons not to believe the intervals."""
    if not support.has_propensities:
        return [
            "The log has no propensities, so the policy was fitted but not judged. If a column holds them, "
            "name it in data.propensity. Otherwise serve the policy with exploration, and evaluate that log."
        ]
    problems = []
    size = evidence.effective_sample_size
    if support.trained_on_rows:
        problems.append(
            "The saved policy seems to have been trained on these rows, so it would be overestimated. "
            "Use a later log, or fit the policy here with target.kind."
        )
    if support.waiting:
        problems.append(
            "Some of the earliest decisions have no reward yet, so the rewards so far are biased upwards. "
            "Report every reward, or evaluate once the LiveBandit has run for two finite windows."
        )
    if support.forced > _MAX_FORCED:
        problems.append(
            f"The logging policy was deterministic: {support.forced:.0%} of rows have a propensity of 1, and "
            "say nothing of other arms. Log with an exploration floor, such as epsilon=0.1."
        )
    if evidence.mean("unseen") > _MAX_UNSEEN:
        problems.append(_never_shown(evidence, support))
    if size < _MIN_EFFECTIVE_ROWS:
        problems.append(
            f"The effective sample is tiny: {size:,.1f} of {evidence.rows:,} rows. "
            "Log more rows, or explore more where the target differs."
        )
    elif (users := evidence.effective_users) < _MIN_EFFECTIVE_USERS:
        problems.append(
            f"The rows come from too few users: in effect {users:.1f}. Log more users, "
            "or set data.unit to false if one user's rows are independent."
        )
    elif (rewards := evidence.effective_rewards) < _MIN_EFFECTIVE_REWARDS:
        problems.append(
            f"Rewards are too rare: an effective sample of {size:,.0f} rows holds about {rewards:.1f} that "
            "differ from the usual one. Log more rows."
        )
    if (lost := evidence.mean("raw_weight") - evidence.mean("weight")) > _MAX_WEIGHT_CLIPPED:
        problems.append(
            f"Clipping takes away {lost / evidence.mean('raw_weight'):.0%} of the weight, and the intervals "
            "leave out that bias. Raise clip, or remove it."
        )
    weight = evidence.estimate("raw_weight", _WEIGHT_CONFIDENCE)
    if abs(weight.value - 1) > _MAX_WEIGHT_ERROR and (weight.high < 1 or weight.low > 1):
        cause = "the log seldom or never does what the target would, or " if weight.value < 1 else ""
        column = (
            ""
            if support.knows_all_arms
            else " Or the column is not the target's probability of the logged arm."
        )
        problems.append(
            f"The mean weight is {weight.value:.3g}, not 1: {cause}the propensities are wrong.{column}"
        )
    return problems


def _never_shown(evidence: Evidence, support: Support) -> str:
    effect = "The target could not, or did not, choose them in these rows."
    if unseen := evidence.mean("unseen"):
        effect = f"They get {unseen:.1%} of the target's choices, and the log cannot say what those earn."
    arms = listed(support.never_shown) or "some that the target chose"
    return f"Arms never shown in the log: {arms}. {effect}"
