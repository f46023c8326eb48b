"""The live system: reading its knobs, changing them, and putting them back."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from manyarms.core.files import write_json
from manyarms.core.interrupts import uninterrupted
from manyarms.errors import InputError, RunError, newer_format
from manyarms.knobs.control import Control, Setting, as_text
from manyarms.knobs.shell import Shell, TrialFailed, variable_name

ORIGINALS = "originals.json"
ORIGINALS_FORMAT = 1
_RESTART = ""
"""Among failures by knob, the key of the restart's."""


class System:
    """Its original values are on disk, with all that is needed to put them back, before anything changes."""

    def __init__(self, stored: dict[str, Any], run_folder: Path, *, fresh: bool) -> None:
        self._shell = Shell(Path(stored["folder"]), stored["timeout"])
        self._controls = {name: Control(**knob["control"]) for name, knob in stored["knobs"].items()}
        self.originals = {
            name: control.original(stored["knobs"][name]["original"])
            for name, control in self._controls.items()
        }
        self._variables: dict[str, str] = stored.get("variables", {})
        self._stop = stored["stop"]
        self._start = stored["start"]
        self._read_back = stored["read_back"]
        self._run_folder = run_folder
        # A knob that is missing here may hold anything, as after a kill or a failed command.
        self._current = dict(self.originals) if fresh else {}
        self._needs_restart = False
        self._touched = not fresh

    @classmethod
    def record(
        cls,
        run_folder: Path,
        controls: Mapping[str, Control],
        defaults: Mapping[str, Any],
        shell: Shell,
        options: dict[str, Any],
        may_be_empty: Collection[str],
    ) -> Self:
        """Read the originals and store them, unless the run is being resumed.

        `options` are `stop`, `start` and `read_back`.
        """
        if (run_folder / ORIGINALS).exists():
            return cls.recorded(run_folder)
        knobs = {}
        for name, control in controls.items():
            try:
                original = as_text(defaults[name]) if control.get is None else _read(shell, name, control)
                if control.get and not original and name not in may_be_empty:
                    raise TrialFailed(f"reading {name} gave nothing. If that is right, add '' to its options")
                _command(f"putting back {name}", control, control.original(original))
            except TrialFailed as failure:
                raise RunError(
                    f"The harness is broken: {failure.reason}. Nothing was changed.\n{failure.output}"
                ) from None
            knobs[name] = {"original": original, "control": asdict(control)}
        baseline = {**defaults, **{name: knob["original"] for name, knob in knobs.items()}}
        stored = {
            "format": ORIGINALS_FORMAT,
            "folder": str(shell.folder),
            "timeout": shell.timeout,
            "knobs": knobs,
            "variables": {variable_name(name): as_text(value) for name, value in baseline.items()},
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
            if stored["format"] <= ORIGINALS_FORMAT:
                return cls(stored, run_folder, fresh=False)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}: the file is damaged. Correct it by hand; nothing was changed."
            ) from None
        raise newer_format(path, stored["format"], ORIGINALS_FORMAT)

    def check_restorable(self, name: str) -> None:
        """Set a knob to its original value, to learn before any trial whether that can be done."""
        if self._touched:
            return
        original = self.originals[name]
        try:
            self._set(name, original, self._variables)
            self._confirm(name, original)
        except TrialFailed as failure:
            raise RunError(
                f"The harness is broken: {name} reads as {original.value!r} and could not be put back, since "
                f"{failure.reason}. Its get must print what its set takes. No trial ran.\n{failure.output}"
            ) from None
        finally:
            self._current[name] = original
            self._needs_restart = False
            self._touched = False

    def apply(self, settings: Mapping[str, Setting], variables: Mapping[str, str]) -> None:
        """Knobs that are left out get their original values. Raises `TrialFailed`."""
        # Those go first, while the condition under which they were changed still holds.
        wanted = {name: original for name, original in self.originals.items() if name not in settings}
        wanted |= {name: setting for name, setting in settings.items() if name in self._controls}
        for failure in self._move_to(wanted, variables).values():
            raise failure

    def may_be_down(self) -> None:
        """After a failed trial, restart before the next one, if knobs may restart the system at all."""
        self._needs_restart |= any(control.restart for control in self._controls.values())

    def restore(self) -> dict[str, str]:
        """Put back every original that can be, and give their values. Raises `RunError` if one cannot."""
        with uninterrupted():
            failures = self._move_to(self.originals, self._variables)
            if self._touched and _RESTART not in failures:
                # Setting one knob may have moved another.
                moved = self._confirm_each(self.originals, self._current.copy())
                if moved or failures:
                    failures = self._move_to(self.originals, self._variables)
                    failures |= self._confirm_each(self.originals, self._current.copy())
        if failures:
            lines = "\n".join(
                f"  {failure.reason}. {failure.output.strip()[-300:]}" for failure in failures.values()
            )
            raise RunError(
                f"The system is NOT back as it was:\n{lines}\nThe original values are in {ORIGINALS}. "
                f"Remove the cause, then run: manyarms restore {self._run_folder}"
            )
        return {name: setting.value for name, setting in self.originals.items()}

    def _move_to(self, wanted: Mapping[str, Setting], variables: Mapping[str, str]) -> dict[str, TrialFailed]:
        """Set what differs, restart if that is needed, and read back what was set. Gives what went wrong."""
        failures = self._set_each({n: s for n, s in wanted.items() if self._current.get(n) != s}, variables)
        while self._needs_restart:
            try:
                self._restart(variables)
            except TrialFailed as failure:
                return {_RESTART: failure} | failures
            # A restart forgets what was set on the running system, and one that was down refused its knobs.
            again = {n: s for n, s in wanted.items() if n in failures or not self._controls[n].restart}
            if failures := self._set_each(again, variables):
                break
        unconfirmed = [name for name in wanted if name not in self._current and name not in failures]
        return failures | self._confirm_each(wanted, unconfirmed)

    def _set_each(self, due: Mapping[str, Setting], variables: Mapping[str, str]) -> dict[str, TrialFailed]:
        """Knobs may bound each other, so those refused are tried again for as long as others get through."""
        failures = {}
        for name, setting in due.items():
            try:
                self._set(name, setting, variables)
            except TrialFailed as failure:
                failures[name] = failure
        if 0 < len(failures) < len(due):
            return self._set_each({name: due[name] for name in failures}, variables)
        return failures

    def _confirm_each(self, wanted: Mapping[str, Setting], names: Collection[str]) -> dict[str, TrialFailed]:
        failures = {}
        for name in names:
            try:
                self._confirm(name, wanted[name])
            except TrialFailed as failure:
                failures[name] = failure
        return failures

    def _set(self, name: str, setting: Setting, variables: Mapping[str, str]) -> None:
        control = self._controls[name]
        what = f"setting {name} to {setting.value}"
        script, needed = _command(what, control, setting)
        self._current.pop(name, None)
        self._needs_restart |= control.restart
        self._touched = True
        self._shell.run(what, script, {**variables, **needed})
        if setting.verbatim and control.unit and self._gained_a_unit(name, setting):
            script, needed = _command(what, control, setting, without_unit=True)
            self._shell.run(what, script, {**variables, **needed})

    def _gained_a_unit(self, name: str, setting: Setting) -> bool:
        """A bare number may have had no unit, or one that `get` cuts off. Only setting it tells which."""
        control = self._controls[name]
        try:
            return _read(self._shell, name, control) == setting.value + control.unit
        except TrialFailed:
            return False

    def _confirm(self, name: str, setting: Setting) -> None:
        control = self._controls[name]
        self._current.pop(name, None)
        if self._read_back and control.get is not None and not setting.name:
            reading = _read(self._shell, name, control)
            if not control.shows(reading, setting):
                raise TrialFailed(f"{name} was set to {setting.value!r}, but reads back as {reading!r}")
        self._current[name] = setting

    def _restart(self, variables: Mapping[str, str]) -> None:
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


def _command(what: str, control: Control, setting: Setting, **options: bool) -> tuple[str, dict[str, str]]:
    try:
        return control.command(setting, **options)
    except ValueError as error:
        raise TrialFailed(f"{what} is not safe with the value {setting.value!r}: {error}") from None


def _read(shell: Shell, name: str, control: Control) -> str:
    reading = shell.answer(f"reading {name}", control.get or "", {})
    if "\n" in reading:
        raise TrialFailed(f"reading {name} gave several lines, not one value", reading)
    if "\N{REPLACEMENT CHARACTER}" in reading:
        raise TrialFailed(f"reading {name} gave bytes that are not UTF-8 text", reading)
    return reading
