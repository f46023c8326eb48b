"""The commands that read and set one knob."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from manyarms.knobs.substitution import PLAIN, with_value
from manyarms_models.knobs import Knob, magnitude

_NUMBER = re.compile(r"[-+]?[\d.]+")


def as_text(value: Any) -> str:
    """A value as commands get it. Truth values, null, lists and mappings are written as JSON."""
    return json.dumps(value) if isinstance(value, bool | list | dict | None) else str(value)


class Setting(NamedTuple):
    value: str
    name: str = ""
    """What A-Tune's `$name` stands for."""
    verbatim: bool = False
    """It is what `get` printed, and must come back without added quotes or an added unit."""


@dataclass(frozen=True)
class Control:
    """A knob's commands. The fields are stored in `originals.json`."""

    get: str | None
    set: str
    restart: bool
    pasted: bool = False
    """It comes from A-Tune's files, so `$name` is replaced, and `sed` quotes an option of several words."""

    @property
    def unit(self) -> str:
        """The M of `$valueM`."""
        return next(iter(re.findall(r"\$value([A-Za-z]*)", self.set)), "")

    def original(self, reading: str) -> Setting:
        """The setting that puts back what `get` printed."""
        at_risk = bool(self.unit) or not PLAIN.fullmatch(reading)
        return Setting(reading, verbatim=at_risk and self.get is not None)

    def command(self, setting: Setting, *, without_unit: bool = False) -> tuple[str, dict[str, str]]:
        """The script that applies the setting, and its variables. Raises `ValueError` if none is safe."""
        command = self.set.replace("$name", setting.name) if self.pasted else self.set
        if without_unit or (setting.verbatim and not _NUMBER.fullmatch(setting.value)):
            command = command.replace(f"$value{self.unit}", "$value")
        return with_value(command, setting.value, quote_for_sed=self.pasted and not setting.verbatim)

    def require_safe(self, knob: Knob, default: Any = None) -> None:
        """Raise `ValueError` if one of the knob's values could not be set exactly."""
        for value in knob.samples() + [default] * (default is not None):
            try:
                self.command(Setting(as_text(value)))
            except ValueError as error:
                raise ValueError(f"it is not safe with the value {as_text(value)!r}: {error}.") from None

    def shows(self, reading: str, setting: Setting) -> bool:
        """Whether what `get` printed means that value."""
        value = setting.value
        spellings = {_normalised(value), _normalised(value if setting.verbatim else value + self.unit)}
        if self.pasted and not setting.verbatim:
            spellings.add(_normalised(f'"{value}"'))
        if _normalised(reading) in spellings or (found := magnitude(reading)) is None:
            return _normalised(reading) in spellings
        # Systems print a fraction with fewer digits than a continuous range gives it.
        tolerance = 1e-5 if "." in value else 0
        sizes = (size for size in map(magnitude, spellings) if size is not None)
        return any(math.isclose(found, size, rel_tol=tolerance) for size in sizes)


def _normalised(text: str) -> str:
    return " ".join(text.lower().split())
