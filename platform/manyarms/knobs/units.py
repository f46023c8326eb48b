"""Checking that a metric's readings can be compared with each other, and with its bounds."""

import copy
import re
import warnings
from collections.abc import Mapping

from manyarms.knobs.measuring import Measurement
from manyarms.knobs.quantities import Quantity, format_quantity, known_unit, same_unit
from manyarms.knobs.settings import MetricSettings
from manyarms.knobs.shell import TrialFailed
from manyarms_models.state import State

_NUMBER_GOES_ON = re.compile(r"[,'_]\d{3}(?!\d)|\.\d|,\d\d?(?![\d,])|[eE][-+]?\d|:\d\d")
_NUMBER_BEGAN = re.compile(r"\d[,.:']|[\s=:]-")
_ADVICE = r"Let the group take the whole figure, with its unit, as (\S+) does."


class UnitChecker:
    """Remembers how each metric was first printed. What is wrong fails the trial; what is doubtful warns."""

    def __init__(self, metrics: Mapping[str, MetricSettings], state: State | None = None) -> None:
        self._metrics = metrics
        units = {name: metric.unit for name, metric in metrics.items() if metric.unit}
        self._seen: State = copy.deepcopy(state or {}) or {
            "units": units,
            "dropped": {},
            "commas": {},
            "warnings": {},
        }

    @property
    def units(self) -> dict[str, str]:
        return {name: self._seen["units"].get(name, "") for name in self._metrics}

    @property
    def warnings(self) -> list[str]:
        return list(self._seen["warnings"].values())

    def check(self, measurement: Measurement) -> None:
        """Raises `TrialFailed` if a reading has another unit than the earlier ones, or than its bounds."""
        for name, quantity in measurement.quantities.items():
            self._check_unit(name, quantity)
        for name, (before, group, after) in measurement.surroundings.items():
            self._check_pattern(name, before, group, after)

    def get_state(self) -> State:
        return copy.deepcopy(self._seen)

    def _check_unit(self, name: str, quantity: Quantity) -> None:
        if not (quantity.value or quantity.unit):  # a bare 0 suits every unit
            return
        unit = self._seen["units"].setdefault(name, quantity.unit)
        if not same_unit(unit, quantity.unit):
            source = "its bound is" if self._metrics[name].unit else "it was"
            shown = format_quantity(quantity.value, quantity.unit)
            raise TrialFailed(f"{name} is {shown}, but {source} {f'in {unit}' if unit else 'a plain number'}")
        if quantity.comma and self._seen["commas"].setdefault(name, quantity.comma) != quantity.comma:
            self._warn(name, "comma", "a comma marks decimals in one reading and thousands in another.")
        metric = self._metrics[name]
        bare = [bound for bound in (metric.min, metric.max) if bound and not isinstance(bound, str)]
        if bare and unit and quantity.scale != 1:
            self._warn(
                name, "bound", f"its bound means {bare[0]:g} {unit}. For another unit, write it as in 50ms."
            )

    def _check_pattern(self, name: str, before: str, group: str, after: str) -> None:
        rest = _NUMBER_GOES_ON.match(after) if group[-1:].isdigit() else None
        if rest or (group[:1].isdigit() and _NUMBER_BEGAN.fullmatch(before)):
            figure = group + rest[0] if rest else before.lstrip(" \t\n=:") + group
            self._warn(name, "cut", f"the pattern reads {group} where the output has {figure}. {_ADVICE}")
        word = re.split(r"[\W\d]", after.removeprefix(" "))[0]
        scale = float((known_unit(word) or (1,))[0])
        first_word, first_scale = self._seen["dropped"].setdefault(name, [word, scale])
        if scale != first_scale:
            units = f"{first_word or 'none'} and then {word or 'none'}"
            self._warn(name, "unit", f"the pattern leaves out a unit that changes: {units}. {_ADVICE}")

    def _warn(self, name: str, kind: str, problem: str) -> None:
        if (key := f"{kind} {name}") not in self._seen["warnings"]:
            self._seen["warnings"][key] = f"metrics.{name}: {problem}"
            warnings.warn(self._seen["warnings"][key], stacklevel=1)
