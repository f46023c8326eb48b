"""The live system: reading its knobs, changing them, and putting them back."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from manyarms.experiment.errors import InputError, RunError
from manyarms.jobs.knobs.shell import Shell, TrialFailed, as_variable
from manyarms.runs.files import write_json
from manyarms.runtime.interrupts import uninterrupted
from manyarms_models.knobs import magnitude

ORIGINALS = "originals.json"
_FORMAT = 1
_HARMLESS = re.compile(r"[\w.,:+=@%/-]+")


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Setting(NamedTuple):
    value: str
    name: str = ""
    """What A-Tune's `$name` stands for."""


@dataclass(frozen=True)
class Control:
    get: str | None
    set: str
    restart: bool
    pasted: bool = False
    """A-Tune's way: whatever a value holds, it is pasted into the command."""

    @property
    def unit(self) -> str:
        """The M of `$valueM`."""
        return next(iter(re.findall(r"\$value([A-Za-z]*)", self.set)), "")

    def command(self, setting: Setting) -> str:
        value, command = setting.value, self.set.replace("$name", setting.name) if self.pasted else self.set
        if self.pasted:
            return command.replace("$value", f'"{value}"' if len(value.split()) > 1 else value)
        if _HARMLESS.fullmatch(value):
            return command.replace("$value", value)
        return as_variable(command, "$value", "MANYARMS_VALUE")

    def shows(self, reading: str, value: str) -> bool:
        """Whether what `get` printed means that value."""
        spellings = {" ".join(text.lower().split()) for text in (value, value + self.unit)}
        sizes = {magnitude(spelling) for spelling in spellings} - {None}
        return " ".join(reading.lower().split()) in spellings or magnitude(reading) in sizes


class System:
    """Its original values are on disk, with all that is needed to put them back, before anything changes."""

    def __init__(self, stored: dict[str, Any], run_folder: Path, *, fresh: bool) -> None:
        self._shell = Shell(Path(stored["folder"]), stored["timeout"])
        self._controls = {name: Control(**knob["control"]) for name, knob in stored["knobs"].items()}
        self.originals = {name: Setting(knob["original"]) for name, knob in stored["knobs"].items()}
        self._stop, self._start, self._read_back = stored["stop"], stored["start"], stored["read_back"]
        self._run_folder = run_folder
        # A knob that is missing here may hold anything, as after a kill or a failed command.
        self._current = dict(self.originals) if fresh else {}
        self._needs_restart = False

    @classmethod
    def record(
        cls,
        run_folder: Path,
        controls: Mapping[str, Control],
        defaults: Mapping[str, Any],
        shell: Shell,
        options: dict[str, Any],
    ) -> Self:
        """Read the originals and store them, unless an earlier sitting did.

        `options` are `stop`, `start` and `read_back`.
        """
        if (run_folder / ORIGINALS).exists():
            return cls.recorded(run_folder)
        knobs = {}
        for name, control in controls.items():
            try:
                original = as_text(defaults[name]) if control.get is None else _read(shell, name, control)
            except TrialFailed as failure:
                raise RunError(
                    f"The harness is broken: {failure.reason}. Nothing was changed.\n{failure.output}"
                ) from None
            knobs[name] = {"original": original, "control": asdict(control)}
        stored = {
            "format": _FORMAT,
            "folder": str(shell.folder),
            "timeout": shell.timeout,
            "knobs": knobs,
        } | options
        write_json(run_folder / ORIGINALS, stored)
        return cls(stored, run_folder, fresh=True)

    @classmethod
    def recorded(cls, run_folder: Path) -> Self:
        path = run_folder / ORIGINALS
        if not path.exists():
            raise InputError(f"{run_folder} has no {ORIGINALS}, so its run changed no knob.")
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] <= _FORMAT:
                return cls(stored, run_folder, fresh=False)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}: the file is damaged. Correct it by hand; nothing was changed."
            ) from None
        raise InputError(
            f"{path}: it has format {stored['format']}, and this manyarms reads {_FORMAT}. Upgrade it."
        )

    def apply(self, settings: Mapping[str, Setting], variables: Mapping[str, str]) -> None:
        """Set what differs, restart if one of those needs it, and read them back. Raises `TrialFailed`."""
        changed = {n: s for n, s in settings.items() if n in self._controls and self._current.get(n) != s}
        for name, setting in changed.items():
            self._set(name, setting, variables)
        self._restart_if_needed(variables)
        for name, setting in changed.items():
            self._confirm(name, setting)

    def restore(self) -> dict[str, str]:
        """Put back every original that can be, and give their values. Raises `RunError` if one cannot."""
        with uninterrupted():
            changed = {name: s for name, s in self.originals.items() if self._current.get(name) != s}
            failures: dict[str, TrialFailed] = {}
            # Knobs may depend on each other, so one that is refused gets a second chance after the rest.
            for name in [*changed, *changed]:
                if name in failures or name not in self._current or self._current[name] != changed[name]:
                    try:
                        self._set(name, changed[name], {})
                        self._current[name] = changed[name]
                        failures.pop(name, None)
                    except TrialFailed as failure:
                        failures[name] = failure
            try:
                self._restart_if_needed({})
            except TrialFailed as failure:
                failures["the restart"] = failure
            for name in changed.keys() - failures.keys():
                try:
                    self._confirm(name, changed[name])
                except TrialFailed as failure:
                    failures[name] = failure
        if failures:
            lines = "\n".join(
                f"  {failure.reason}. {failure.output.strip()[-300:]}" for failure in failures.values()
            )
            raise RunError(
                f"The system is NOT back as it was:\n{lines}\nThe original values are in {ORIGINALS}. "
                f"Remove the cause, then run: manyarms restore {self._run_folder}"
            )
        return {name: setting.value for name, setting in self.originals.items()}

    def _set(self, name: str, setting: Setting, variables: Mapping[str, str]) -> None:
        control = self._controls[name]
        self._current.pop(name, None)
        self._needs_restart |= control.restart
        self._shell.run(
            f"setting {name} to {setting.value}",
            control.command(setting),
            {**variables, "MANYARMS_VALUE": setting.value},
        )

    def _confirm(self, name: str, setting: Setting) -> None:
        control = self._controls[name]
        self._current.pop(name, None)
        if self._read_back and control.get is not None and not setting.name:
            reading = _read(self._shell, name, control)
            if not control.shows(reading, setting.value):
                raise TrialFailed(f"{name} was set to {setting.value!r}, but reads back as {reading!r}")
        self._current[name] = setting

    def _restart_if_needed(self, variables: Mapping[str, str]) -> None:
        if not self._needs_restart:
            return
        stopping = None
        try:
            self._shell.run("stop", self._stop or "", variables)
        except TrialFailed as failure:
            stopping = failure  # the last configuration may have brought it down already
        try:
            self._shell.run("start", self._start or "", variables)
        except TrialFailed as failure:
            raise TrialFailed(
                failure.reason, (stopping.output if stopping else "") + failure.output
            ) from None
        self._needs_restart = False


def _read(shell: Shell, name: str, control: Control) -> str:
    reading = shell.run(f"reading {name}", control.get or "", {}).strip()
    number = reading.removesuffix(control.unit)
    return number if magnitude(number) is not None else reading
