"""A knob's shell commands, and safe substitution of values and benchmark output into them."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from manyarms_models.knobs import Knob, magnitude

_NUMBER = re.compile(r"[-+]?[\d.]+")
VALUE_VARIABLE = "MANYARMS_VALUE"
_PLAIN = re.compile(r"[\w.,:+=@%/-]*")
_WORDS = re.compile(r"[\w.,:+=@%/-]+(?: [\w.,:+=@%/-]+)*")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*"""
_DATA_PROGRAMS = {
    "",
    "[",
    "cat",
    "echo",
    "fi",
    "grep",
    "printf",
    "sed",
    "service",
    "sysctl",
    "systemctl",
    "tee",
}
"""Programs that never run an argument or their input as a command."""
_PROGRAM = re.compile(r"(?:^|[;&|(\n])\s*(?:(?:if|then|else|sudo)\s+|\w+=[^\s;&|(]*\s*)*([^\s;&|()]*)")
_SCRIPT_CALL = re.compile(r"\s*(?:sudo )?(?:(?:ba)?sh +[\w./][\w./-]*|\.{0,2}/[\w./-]+\.sh) [^;&|(\n]*\s*")
_SED_PART = r"(?:\\.|(?!\2)[^\\])*"
_IN_REPLACEMENT = re.compile(
    rf"\b(sed|perl)\b.*?(?<![a-zA-HJ-Z_\\-])s([/|#,@:!%~;]){_SED_PART}\2{_SED_PART}$"
)
_SED_RUNS_INPUT = re.compile(r"\bsed\b.*(?:\s-[a-zA-Z]*f|\s--f|(?<![\w\\.=-])[gpI\d]*e[gpI]*(?![\w.=/-]))")
_RUNS_OUTPUT = re.compile(
    r"""\b(?:eval|ssh|xargs\s.*sh)\s | (?<![\w.])(?:ba|da|k|z)?sh(?:\s+-\w+)*\s+-\w*c | \$\(\(
    | \|\s*\S*\b(?<!\.)(?:ba|da|k|z)?sh(?:\s+-\w+)*\s*(?:$|[;&|)]) | (?:^|[;&|(\n])\s*\$\{?out\b""",
    re.VERBOSE,
)


def as_text(value: Any) -> str:
    """Format a value for commands: floats without an exponent, and what is not text as JSON."""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)}: {_as_json(item)}' for key, item in value.items())}}}"
    return json.dumps(value) if isinstance(value, bool | None) else str(value)


def _as_json(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else as_text(value)


class Setting(NamedTuple):
    """A value for a knob, as text."""

    value: str
    name: str = ""
    """The text that replaces `$name` in an A-Tune command."""
    verbatim: bool = False
    """Whether the value is the output of `get`, which must be restored without added quotes or a unit."""


@dataclass(frozen=True)
class Control:
    """A knob's commands. The fields are stored in `originals.json`."""

    get: str | None
    set: str
    restart: bool
    pasted: bool = False
    """Whether the commands come from A-Tune's files.

    If so, `$name` is replaced, and `sed` writes an option of several words in quotes.
    """

    @property
    def unit(self) -> str:
        """The unit that follows the value in `set`, such as the M of `$valueM`."""
        return next(iter(re.findall(r"\$value([A-Za-z]*)", self.set)), "")

    def original(self, reading: str) -> Setting:
        """Return the setting that restores `reading`, the value that `get` printed."""
        at_risk = bool(self.unit) or not _PLAIN.fullmatch(reading)
        return Setting(reading, verbatim=at_risk and self.get is not None)

    def command(self, setting: Setting, *, without_unit: bool = False) -> tuple[str, dict[str, str]]:
        """Return the script that applies a setting, and its environment variables.

        Raise `ValueError` if the script could run or alter the value.
        """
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
                raise ValueError(
                    f"the command is not safe with the value {as_text(value)!r}: {error}."
                ) from None

    def shows(self, reading: str, setting: Setting) -> bool:
        """Tell whether `reading`, the output of `get`, matches the setting's value."""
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


def with_value(command: str, value: str, *, quote_for_sed: bool = False) -> tuple[str, dict[str, str]]:
    """Replace each `$value` in a shell command, so that the value never runs as code.

    A plain value is written into the command. Any other value is passed in an environment variable, and only
    to programs that are known to treat it as data.

    Args:
        command: A shell script.
        value: Any text.
        quote_for_sed: Have `sed` write a value of several words in double quotes, as under A-Tune.

    Returns:
        The script, and the variables that it needs in its environment.

    Raises:
        ValueError: If the command could run the value or alter it.
    """
    if "\0" in value:
        raise ValueError("a NUL character cannot be passed to a command")
    if value in re.findall(r"<<-?\s*\W?(\w+)", command):
        raise ValueError(f'the value would end the here-document. Write "${VALUE_VARIABLE}" for $value')
    if "perl" in command:  # $1 followed by the value 2 must not become $12
        command = re.sub(r"[$\\](\d)(?=\$value)", r"${\1}", command)
    variables = {VALUE_VARIABLE: value}

    def replacement(match: re.Match[str]) -> str:
        before = command[: match.start()]
        after = command[match.end() :]
        statement = _last_statement(before)
        if not (_PLAIN.fullmatch(value) or _takes_as_data(command, value)) or _alters(
            statement, after, value
        ):
            raise ValueError(
                f'the command could run it as code, or alter it. Write "${VALUE_VARIABLE}" for $value, '
                f"""as in printf '%s\\n' "${VALUE_VARIABLE}" > FILE. For another host, pipe that into """
                "ssh HOST 'cat > FILE'"
            )
        text = value
        if sed := _IN_REPLACEMENT.search(statement):
            special = sed[2] + ("\\&\n" if sed[1] == "sed" else "\\$@")
            if not _PLAIN.fullmatch(value):  # escape the delimiter of anything that may be the `s` command
                special += "".join(re.findall(r"""s([^\w\s\\'"])""", statement))
            text = re.sub(f"[{re.escape(special)}]", r"\\\g<0>", value)
            if quote_for_sed and len(value.split()) > 1 and _open_quote(before) == "'":
                text = f'"{text}"'
        # Even plain text must not extend a variable's name, or turn `echo $value>file` into `echo 2>file`.
        if text and _PLAIN.fullmatch(text) and not re.search(r"\$\w+$", before.replace("$value", " ")):
            return text + " " * (after[:1] in ("<", ">") and not _open_quote(before))
        name = f"{VALUE_VARIABLE}_{len(variables)}"
        variables[name] = text
        return _reference(name, before) if text or "<<" not in before else ""

    return re.sub(r"\$value", replacement, command), variables


def with_output(command: str) -> str:
    """Make each `$out` expand the shell variable `out` as one word, whichever quotes surround it."""
    return re.sub(r"(?<!\\)\$out\b", lambda match: _reference("out", command[: match.start()]), command)


def could_run_output(command: str) -> bool:
    """Tell whether a command uses `$out` and could also run text as shell code."""
    return bool(re.search(r"\$\{?out\b", command) and _RUNS_OUTPUT.search(_unquoted(command)))


def _takes_as_data(command: str, value: str) -> bool:
    """Tell whether the command is one call of a script file, or calls nothing but `_DATA_PROGRAMS`."""
    bare = re.sub(r"\d?>&\d", "", _unquoted(command))
    if re.search(r"`|\$\(\(|<<", command) or command.count("$(") != bare.count("$("):
        return False
    if _SCRIPT_CALL.fullmatch(bare):
        return True
    if _SED_RUNS_INPUT.search(command):
        return False
    uses_variables = re.search(r"\$\(|(?:^|[;&|\n])\s*\w+=", bare)
    if uses_variables and not _WORDS.fullmatch(value):  # a later expansion would split or interpret it
        return False
    return _DATA_PROGRAMS.issuperset(_PROGRAM.findall(bare)) and not re.search(r"(?:^|[;&|\n])\s*['\"]", bare)


def _alters(statement: str, after: str, value: str) -> bool:
    """Tell whether `echo`, `printf`, `sed` or Perl would interpret the value at the end of this statement."""
    if sed := _IN_REPLACEMENT.search(statement):
        flags = after.partition(sed[2])[2]
        return bool(re.match(r"\w*e", flags)) and not _PLAIN.fullmatch(value)
    if re.search(r"\b(?:sed|perl)\b", statement):
        appends = re.search(r"[/$\d] ?[aic][ \\]", statement)
        return not re.fullmatch(r"[\w.,:+=%/-]*" if appends else r"[\w.:+=%-]*", value)
    if re.search(r"\bprintf\s+(?:'[^']*|\"[^\"]*|\S*)$|%b", statement):
        return bool(re.search(r"^-|[%\\]", value))
    return bool(re.search(r"\becho\b", statement) and re.search(r"\\|^-[neE]+$", value))


def _unquoted(command: str) -> str:
    """Return the command with its quotes emptied and its comments removed."""
    return re.sub(r"(?s)" + _QUOTED, lambda match: "" if match[0][0] == "#" else "''", command)


def _last_statement(before: str) -> str:
    """Return what follows the last `;`, `&`, `|` or line break that is outside quotes."""
    tokens = re.finditer(rf"""(?s){_QUOTED}|['"].*|([;&|\n])""", before)
    return before[max((token.end() for token in tokens if token[1]), default=0) :]


def _open_quote(before: str) -> str:
    """Return the quote character that is still open at the end of this text, if any."""
    outside, opening, inside = before.rpartition("$(")
    if opening and ")" not in inside and _open_quote(outside) != "'":
        before = inside  # quoting starts afresh in a command substitution
    match = re.match(rf"""(?s)(?:{_QUOTED}|[^'"\\])*+(['"]?)""", before)
    return match[1] if match else ""


def _reference(variable: str, before: str) -> str:
    """Return shell text that expands the variable as one word, given the command text `before` it."""
    forms = {"": '"${%s}"', "'": """'"${%s}"'""", '"': "${%s}"}
    return forms[_open_quote(before)] % variable
