"""The live system: reading its knobs, changing them, and putting them back."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from manyarms.core.files import write_json
from manyarms.core.interrupts import uninterrupted
from manyarms.core.migrations.v2.knobs import upgrade_originals
from manyarms.core.paths import user_path
from manyarms.errors import InputError, RunError, newer_format
from manyarms.knobs.commands import VALUE_VARIABLE, Control, Setting, as_text
from manyarms.knobs.shell import Shell, TrialFailed, variable_name

ORIGINALS = "originals.json"
ORIGINALS_FORMAT = 2
_RESTART = ""
"""The key of a failed restart, in a dict of failures by knob name."""


class System:
    """The system being tuned. How to restore it is written to disk before anything changes."""

    def __init__(self, stored: dict[str, Any], run_folder: Path, *, fresh: bool) -> None:
        self._shell = Shell(Path(stored["folder"]), stored["timeout"])
        self._controls = {name: Control(**knob["control"]) for name, knob in stored["knobs"].items()}
        self.originals = {
            name: control.original(stored["knobs"][name]["original"])
            for name, control in self._controls.items()
        }
        self._restore_scripts: dict[str, str] = stored.get("restore_scripts", {})
        """By knob name, a command to use instead of `set` when restoring the original value."""
        self._variables: dict[str, str] = stored["variables"]
        self._stop = stored["stop"]
        self._start = stored["start"]
        self._read_back = stored["read_back"]
        self._run_folder = run_folder
        self._marker = (
            _markers() / f"{hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()[:16]}.json"
        )
        self._record = stored | {"run": str(run_folder.resolve())}
        # The values known to be set. A missing knob's value is unknown, as after a kill or a failed command.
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
        """Read the knobs' original values and store them. A resumed run loads the stored values instead.

        `options` are `stop`, `start` and `read_back`.
        """
        if (run_folder / ORIGINALS).exists():
            return cls.recorded(run_folder)
        _require_no_unrestored_run(controls, shell)
        knobs = {}
        for name, control in controls.items():
            try:
                original = as_text(defaults[name]) if control.get is None else _read(shell, name, control)
                if control.get and not original and name not in may_be_empty:
                    raise TrialFailed(f"reading {name} gave nothing. If that is right, add '' to its options")
                _command(f"putting back {name}", control, control.original(original))
            except TrialFailed as failure:
                raise RunError(
                    f"The run cannot start: {failure.reason}. Nothing was changed.\n{failure.output}"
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
                return cls(upgrade_originals(stored), run_folder, fresh=False)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path}: the file is damaged. Correct it by hand; nothing was changed."
            ) from None
        raise newer_format(path, stored["format"], ORIGINALS_FORMAT)

    def check_restorable(self, name: str) -> None:
        """Set a knob to its original value, to check before any trial that it can be restored."""
        if self._touched:
            return
        original = self.originals[name]
        try:
            self._set(name, original, self._variables)
            self._confirm(name, original)
        except TrialFailed as failure:
            raise RunError(
                f"The run cannot start: {name} reads as {original.value!r} and could not be put back, since "
                f"{failure.reason}. Its get must print what its set takes. No trial ran.\n{failure.output}"
            ) from None
        finally:
            self._current[name] = original
            self._needs_restart = False
            self._touched = False

    def apply(self, settings: Mapping[str, Setting], variables: Mapping[str, str]) -> None:
        """Set these knobs, and the others to their originals. Raise `TrialFailed` if that fails."""
        if not self._marker.exists():
            with suppress(OSError):  # a container may have no home folder
                self._marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_json(self._marker, self._record)
        # Reset the inactive knobs first, while their `only_if` condition still holds on the system.
        wanted = {name: original for name, original in self.originals.items() if name not in settings}
        wanted |= {name: setting for name, setting in settings.items() if name in self._controls}
        for failure in self._move_to(wanted, variables).values():
            raise failure

    def may_be_down(self) -> None:
        """Note that a failed trial may have left the system down.

        The system is then restarted before the next trial, provided that some knob has `restart`.
        """
        self._needs_restart |= any(control.restart for control in self._controls.values())

    def restore(self) -> dict[str, str]:
        """Restore every knob that can be restored, and return the original values by name.

        Raise `RunError` if any knob cannot be restored, or the restart fails.
        """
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
        self.release()
        return {name: setting.value for name, setting in self.originals.items()}

    def release(self) -> None:
        """Remove this run's "unrestored" marker, so that other runs may start from the system as it is."""
        with suppress(OSError):
            self._marker.unlink()

    def _move_to(self, wanted: Mapping[str, Setting], variables: Mapping[str, str]) -> dict[str, TrialFailed]:
        """Set the knobs that differ, restart if needed, and read them back. Return the failures by name."""
        failures = self._set_each({n: s for n, s in wanted.items() if self._current.get(n) != s}, variables)
        while self._needs_restart:
            try:
                self._restart(variables)
            except TrialFailed as failure:
                return {_RESTART: failure} | failures
            # A restart loses the knobs set at run time, and setting knobs may have failed while the system
            # was down.
            again = {n: s for n, s in wanted.items() if n in failures or not self._controls[n].restart}
            if failures := self._set_each(again, variables):
                break
        unconfirmed = [name for name in wanted if name not in self._current and name not in failures]
        return failures | self._confirm_each(wanted, unconfirmed)

    def _set_each(self, due: Mapping[str, Setting], variables: Mapping[str, str]) -> dict[str, TrialFailed]:
        """Set knobs, and retry failures while others succeed, since a knob may limit another's range."""
        failures = _failures(due, lambda name: self._set(name, due[name], variables))
        if 0 < len(failures) < len(due):
            return self._set_each({name: due[name] for name in failures}, variables)
        return failures

    def _confirm_each(self, wanted: Mapping[str, Setting], names: Collection[str]) -> dict[str, TrialFailed]:
        return _failures(names, lambda name: self._confirm(name, wanted[name]))

    def _set(self, name: str, setting: Setting, variables: Mapping[str, str]) -> None:
        control = self._controls[name]
        what = f"setting {name} to {setting.value}"
        if name in self._restore_scripts and setting == self.originals[name]:
            script, needed = self._restore_scripts[name], {VALUE_VARIABLE: setting.value}
        else:
            script, needed = _command(what, control, setting)
        self._current.pop(name, None)
        self._needs_restart |= control.restart
        self._touched = True
        self._shell.run(what, script, {**variables, **needed})
        if setting.verbatim and control.unit and self._gained_a_unit(name, setting):
            script, needed = _command(what, control, setting, without_unit=True)
            self._shell.run(what, script, {**variables, **needed})

    def _gained_a_unit(self, name: str, setting: Setting) -> bool:
        """Tell whether `set` appended its unit to an original value that had no unit."""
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
        stopping = ""
        try:
            self._shell.run("stop", self._stop or "", variables)
        except TrialFailed as failure:
            stopping = failure.output  # the last configuration may have brought it down already
        try:
            self._shell.run("start", self._start or "", variables)
        except TrialFailed as failure:
            raise TrialFailed(failure.reason, stopping + failure.output) from None
        self._needs_restart = False


def _failures(names: Iterable[str], attempt: Callable[[str], None]) -> dict[str, TrialFailed]:
    """Call `attempt` with each knob's name, and return the failures by name."""
    failures = {}
    for name in names:
        try:
            attempt(name)
        except TrialFailed as failure:
            failures[name] = failure
    return failures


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


def _markers() -> Path:
    """Return the folder with a copy of `originals.json` for each run that has not restored its system."""
    return Path(os.environ.get("XDG_STATE_HOME") or user_path("~/.local/state"), "manyarms", "unrestored")


def _require_no_unrestored_run(controls: Mapping[str, Control], shell: Shell) -> None:
    """Raise `InputError` if another run has changed this system and has not restored it."""
    ours = {command for control in controls.values() for command in _global_commands(control, shell.folder)}
    for marker in sorted(_markers().glob("*.json")):
        try:
            record = json.loads(marker.read_bytes())
            folder = Path(record["folder"])
            knobs = {name: (Control(**k["control"]), k["original"]) for name, k in record["knobs"].items()}
        except (OSError, ValueError, KeyError, TypeError):  # its run has just ended, or is of a later release
            continue
        theirs = {command for control, _ in knobs.values() for command in _global_commands(control, folder)}
        if folder.resolve() != shell.folder.resolve() and ours.isdisjoint(theirs):
            continue
        can_restore = Path(record["run"], ORIGINALS).exists()
        reader = Shell(folder, shell.timeout)
        changed = []
        for name, (control, original) in knobs.items():
            with suppress(TrialFailed):
                reading = _read(reader, name, control) if control.get else None
                if can_restore if reading is None else not control.shows(reading, Setting(original)):
                    changed.append(f"{name} was {original!r}")
        if changed:
            remedy = f"Run: manyarms restore {record['run']}" if can_restore else "Set them back by hand."
            raise InputError(
                f"The run in {record['run']} changed this system, and was killed or is still going. "
                f"Before it, {', '.join(changed)}. {remedy}\n"
                f"To keep the present values instead, delete {marker}"
            )


def _global_commands(control: Control, folder: Path) -> list[str]:
    """Return a knob's commands if they name no file in `folder`, and otherwise an empty list.

    Such commands act on the same system whichever folder they run in.
    """
    commands = [command for command in (control.get, control.set) if command]
    words = re.findall(r"(?<![\w./-])[\w.][\w./-]{0,200}", " ".join(commands))
    return [] if not folder.is_dir() or any((folder / word).exists() for word in words) else commands
