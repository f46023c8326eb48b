"""How many trials a search runs, and how far each has come when they are compared."""

from itertools import accumulate

from manyarms.core.search import TuneSettings
from manyarms.errors import SettingError


def samples_within_budget(tune: TuneSettings, total: int, unit: str) -> int:
    """`total` is the length of a trial that runs to its end."""
    assert tune.budget is not None
    if tune.scheduler == "none":
        least = total
        most = None
        samples = tune.budget // total
    else:
        costs = _costs(tune)
        least = total + sum(costs)
        most = total + sum(costs) * (total - 1) // tune.rungs
        samples = costs[0] + 1
    if tune.budget < least:
        raise SettingError("tune.budget", f"this search needs {least:,} {unit}s or more.")
    if most is not None and milestones(tune, total)[-2] >= total:
        raise SettingError(
            "tune.budget",
            f"{samples:,} trials of {total:,} {unit}s cannot use so much; give about {most:,} or less. "
            "For more trials, raise rungs or reduction.",
        )
    return samples


def milestones(tune: TuneSettings, total: int) -> list[float]:
    """The work that a trial has done at each comparison, and at its end.

    Under a budget the stages are of nearly one length, and spend all that they can (Khodak et al. 2021).
    """
    if tune.budget is None or tune.scheduler == "none":
        return [total * level / tune.levels[-1] for level in tune.levels]
    costs = _costs(tune)
    shortest, spare = divmod(tune.budget - total, sum(costs))
    stages = []
    for cost in costs:
        extra, spare = divmod(spare, cost)
        stages.append(shortest + extra)
    return [*accumulate(stages), total]


def _costs(tune: TuneSettings) -> list[int]:
    """The trials in each stage before the last, less the one that runs to the end."""
    return [tune.reduction**rung - 1 for rung in range(tune.rungs, 0, -1)]
