"""Whether the target beats the logging policy, and whether the log can say."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from manyarms_models.estimators import ESTIMATORS, Evidence

_MIN_EFFECTIVE_ROWS = 50
_MIN_EFFECTIVE_REWARDS = 10
_MAX_FORCED = 0.5
_MAX_UNSEEN = 0.01
_MAX_WAITING = 0.01
_MAX_WEIGHT_CLIPPED = 0.05
_MAX_WEIGHT_ERROR = 0.05
_WEIGHT_CONFIDENCE = 0.999


@dataclass(frozen=True)
class Support:
    """How far the log covers what the target would do."""

    forced: float
    """The share of rows with a propensity of 1."""
    never_shown: list[str]
    """Arms that the target may choose, but the log does not hold."""
    unseen: float
    """The share of the target's choices that go to those."""
    learnt: bool
    """Whether the target has learnt these very rows."""
    waiting: float
    """The share of the decisions that are missing from the rows, because they have no reward yet."""
    cascade: bool
    """Whether a row's weight is a product over slots, whose largest values a log seldom holds."""


def findings(evidence: Evidence, support: Support, confidence: float) -> dict[str, Any]:
    """The estimates from some rows, and the `verdict`: `better`, `worse` or `undecided`."""
    estimate = partial(evidence.estimate, confidence=confidence, heavy_tailed=support.cascade)
    gain = estimate("gain")
    problems = _support_problems(evidence, support)
    rounding = 1e-12 * abs(evidence.mean("reward"))
    verdict = "better" if gain.low > rounding else "worse" if gain.high < -rounding else "undecided"
    warnings = list(problems)
    if support.never_shown and support.unseen <= _MAX_UNSEEN:
        warnings.append(_never_shown(support))
    return {
        "rows": evidence.rows,
        "estimates": {name: estimate(name)._asdict() for name in ESTIMATORS},
        "logging_policy": estimate("reward")._asdict(),
        "gain": gain._asdict(),
        "effective_sample_size": evidence.effective_sample_size,
        "mean_weight": evidence.mean("raw_weight"),
        "clipped": evidence.mean("clipped"),
        "supported": not problems,
        "verdict": "undecided" if problems else verdict,
        "warnings": warnings,
    }


def _support_problems(evidence: Evidence, support: Support) -> list[str]:
    """Reasons not to believe the intervals."""
    problems = []
    size = evidence.effective_sample_size
    if support.learnt:
        problems.append(
            "The saved bandit seems to have learnt these very rows, which flatters it. "
            "Use a later log, or fit the policy here with target.kind."
        )
    if support.waiting > _MAX_WAITING:
        problems.append(
            f"{support.waiting:.0%} of the decisions have no reward yet, and those that have one may be the "
            "lucky ones. Report every reward, or evaluate once the LiveBandit has run for two windows."
        )
    if support.forced > _MAX_FORCED:
        problems.append(
            f"The logging policy was deterministic: {support.forced:.0%} of rows have a propensity of 1, and "
            "say nothing of other arms. Log with an exploration floor, such as epsilon=0.1."
        )
    if support.unseen > _MAX_UNSEEN:
        problems.append(_never_shown(support))
    if size < _MIN_EFFECTIVE_ROWS:
        problems.append(
            f"The effective sample is tiny: {size:,.1f} of {evidence.rows:,} rows. "
            "Log more rows, or explore more where the target differs."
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
        problems.append(f"The mean weight is {weight.value:.3g}, not 1: {cause}the propensities are wrong.")
    return problems


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _never_shown(support: Support) -> str:
    effect = (
        f"They get {support.unseen:.1%} of the target's choices, and the log cannot say what those earn."
        if support.unseen
        else "The target could not, or did not, choose them in these rows."
    )
    return f"Arms never shown in the log: {listed(support.never_shown)}. {effect}"
