"""The commands that read and set one knob."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from manyarms.jobs.knobs.shell import as_variable
from manyarms_models.knobs import magnitude

_HARMLESS = re.compile(r"[\w.,:+=@%/-]+")
_NUMBER = re.compile(r"[-+]?[\d.]+")


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Setting(NamedTuple):
    value: str
    name: str = ""
    """What A-Tune's `$name` stands for."""
    verbatim: bool = False
    """It is what `get` printed, and must come back without added quotes or an added unit."""


@dataclass(frozen=True)
class Control:
    get: str | None
    set: str
    restart: bool
    pasted: bool = False
    """A-Tune's way: whatever an option holds, it is pasted into the command."""

    @property
    def unit(self) -> str:
        """The M of `$valueM`."""
        return next(iter(re.findall(r"\$value([A-Za-z]*)", self.set)), "")

    def original(self, reading: str) -> Setting:
        at_risk = bool(self.unit) or not _HARMLESS.fullmatch(reading)
        return Setting(reading, verbatim=at_risk and self.get is not None)

    def command(self, setting: Setting, *, without_unit: bool = False) -> str:
        value = setting.value
        command = self.set.replace("$name", setting.name) if self.pasted else self.set
        if without_unit or (setting.verbatim and not _NUMBER.fullmatch(value)):
            command = command.replace(f"$value{self.unit}", "$value")
        if _HARMLESS.fullmatch(value):
            return command.replace("$value", value)
        if self.pasted and not setting.verbatim:
            return command.replace("$value", f'"{value}"' if len(value.split()) > 1 else value)
        return as_variable(command, "$value", "MANYARMS_VALUE")

    def shows(self, reading: str, setting: Setting) -> bool:
        """Whether what `get` printed means that value."""
        value = setting.value
        spellings = {_plain(value), _plain(value if setting.verbatim else value + self.unit)}
        if _plain(reading) in spellings or (found := magnitude(reading)) is None:
            return _plain(reading) in spellings
        # Systems print a fraction with fewer digits than a continuous range gives it.
        tolerance = 1e-5 if "." in value else 0
        sizes = (size for size in map(magnitude, spellings) if size is not None)
        return any(math.isclose(found, size, rel_tol=tolerance) for size in sizes)


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
