"""Putting a knob's value, or a benchmark's output, into the user's command as data.

A value is escaped for each reader on its way whose grammar is known: the shell, a second shell, and the
replacement of `sed`. Where it would become part of a text that some other program may interpret, it is
refused, unless its characters are harmless there.
"""

import re
import shlex
from collections.abc import Iterable

from manyarms.knobs.shell_syntax import MARK, SHELLS, Command, Script, with_marks

VALUE_VARIABLE = "MANYARMS_VALUE"
PLAIN = re.compile(r"[\w.,:+=@%/-]+")
"""A value that no shell splits or expands, however many read it."""

_WORDS = re.compile(r"[\w.,:+=@%/ \t-]*")
_ECHO_OPTION = re.compile(r"-[neE]+")
_OUT = r"(?<!\\)\$out\b"
_FILTERS = {"base64", "cat", "cut", "dd", "grep", "head", "sed", "sort", "sponge", "tail", "tee", "tr"}
_TAKES_DATA = {":", "[", "case", "echo", "printf", "test", "true"}
_SETS_VARIABLES = {"declare", "export", "for", "local", "read", "readonly", "set", "typeset"}
_RUNS_ARGUMENTS = re.compile(  # they join their arguments, or their input, into a command
    r"\.|adb|alias|ansible|at|batch|clush|crontab|eval|gcloud|let|parallel|pdsh|p?ssh|rsh|rsync|runuser|scp|screen"
    r"|script|source|su|tmux|trap|vagrant|watch|xargs"
)
_INTERPRETER = re.compile(
    r"[gm]?awk|expect|fish|flock|lua|mysql|node|perl|php|psql|python[\d.]*|ruby|sqlite3|t?csh"
)
_CODE_OPTION = re.compile(r"-[a-z]*[ceEr]|--(?:command|eval|execute)")
_SED_PART = r"(?:\\.|(?!\1)[^\\])*"
_SED_ADDRESS = r"(?:^(?:--expression=)?|[;\n])(?:\s*(?:[\d$+~]|/(?:\\.|[^/\\])*/I?),?)*[\s!{]*"
_SED_TEXT = rf"{_SED_ADDRESS}[aic][\\\s].*"


class UnsafeValue(ValueError):
    """The command could run the value as code, or alter it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Have the command read the variable {VALUE_VARIABLE} instead of $value, as in "
            f"""printf '%s\\n' "${VALUE_VARIABLE}" > FILE. For another host, pipe that into """
            "ssh HOST 'cat > FILE'"
        )


def with_value(command: str, value: str, *, quote_for_sed: bool = False) -> tuple[str, dict[str, str]]:
    """Replace each `$value` so that the program which receives it gets exactly `value`.

    Args:
        command: A shell script.
        value: Any text.
        quote_for_sed: `sed` writes a value of several words in double quotes, as under A-Tune.

    Returns:
        The script, and the variables that it needs in its environment.

    Raises:
        UnsafeValue: If that cannot be guaranteed.
    """
    if "\0" in value or MARK.search(value + command):
        raise ValueError("a NUL or a private-use character cannot be passed to a command")
    script = Script(with_marks(command, r"\$value"))
    variables = {VALUE_VARIABLE: value}

    def replacement(match: re.Match[str]) -> str:
        mark = match[0]
        text = _escaped_for_receiver(script, mark, value, quote_for_sed)
        if script.quoting.get(mark) in (None, "comment", "quoted heredoc") or _can_paste(script, mark, text):
            return text
        name = f"{VALUE_VARIABLE}_{len(variables)}"
        variables[name] = text
        return _reference(script, mark, name)

    return MARK.sub(replacement, script.text), variables


def with_output(command: str) -> str:
    """Make each `$out` expand the shell variable `out` as one word, in whatever quotes it stands."""
    script = Script(with_marks(command, _OUT))
    return MARK.sub(lambda match: _reference(script, match[0], "out"), script.text)


def could_run_output(command: str) -> bool:
    """Whether `$out` is a command itself, or is in a script that hands text to a second shell."""
    script = Script(with_marks(command, rf"{_OUT}|\$\{{out\}}"))
    return bool(MARK.search(script.text)) and (
        "$((" in command
        or "quoted heredoc" in script.quoting.values()
        or any(MARK.search(each.program) or _starts_shell(each) for each in script.commands)
    )


def _starts_shell(command: Command) -> bool:
    """Whether it runs shell code from its arguments or its input, and not from a file."""
    if command.inner_script is not None or command.program in ("ssh", "source", "."):
        return True
    if command.program not in SHELLS:
        return command.program == "xargs" and not SHELLS.isdisjoint(command.names)
    return all(word.startswith(("-", "/dev/")) for word in command.arguments)


def _reference(script: Script, mark: str, variable: str) -> str:
    forms = {"bare": '"${%s}"', "single": """'"${%s}"'"""}
    return forms.get(script.quoting.get(mark, ""), "${%s}") % variable


def _can_paste(script: Script, mark: str, text: str) -> bool:
    """Even plain text must not extend a variable's name, or make `echo 2>file` of `echo $value>file`."""
    return bool(PLAIN.fullmatch(text)) and not re.search(rf"\$\w+{mark}|{mark}[<>]", script.text)


def _quoted(script: Script, mark: str, text: str) -> str:
    """The text as it must be written at the mark, for the shell to read it back."""
    quoting = script.quoting.get(mark)
    if quoting in (None, "comment", "quoted heredoc") or _can_paste(script, mark, text):
        return text
    if quoting == "single":
        return text.replace("'", "'\\''")
    if quoting == "bare":
        return f"''{shlex.quote(text)}"
    if quoting == "double":
        return '""' + re.sub(r'[$`"\\]', r"\\\g<0>", text)
    if re.search(rf"\$\w*{mark}", script.text):
        raise UnsafeValue("it would extend the name of a variable")
    return re.sub(r"[$`\\]", r"\\\g<0>", text)


def _escaped_for_receiver(script: Script, mark: str, value: str, quote_for_sed: bool) -> str:
    """What the mark must stand for once this script's own quoting is removed."""
    plain = bool(PLAIN.fullmatch(value)) and not _ECHO_OPTION.fullmatch(value)
    if not script.understood and not plain:
        raise UnsafeValue("the command has shell syntax through which the value cannot be followed")
    found = next(((c, text) for c in script.commands for text in _texts(c) if mark in text), None)
    if found is None or not script.understood:
        return value if plain else ""  # a comment, if it is not plain
    command, text = found
    _require_heredoc_holds(command, mark, value)
    if not plain:
        _require_stays_data(script, command, text, mark, value)
    if mark in (command.inner_script or ""):
        inner = Script(command.inner_script or "")
        return _quoted(inner, mark, _escaped_for_receiver(inner, mark, value, quote_for_sed))
    if command.inner_script is not None and text in (*command.words, *command.assignments):
        _require_variable_is_data(command, text, value)
    if text not in command.words:
        return value
    if command.program in ("sed", "perl") and (escaped := _for_sed(command.program, text, mark, value)):
        several_words = quote_for_sed and len(value.split()) > 1 and script.quoting[mark] == "single"
        return f'"{escaped}"' if several_words else escaped
    _require_printed_exactly(command, text, value)
    _require_script_holds(command, text, mark, value)
    if not plain:
        _require_argument_is_data(command, text, mark, value)
    return value


def _texts(command: Command) -> Iterable[str]:
    return (*command.words, *command.assignments, *command.files, *(doc.body for doc in command.heredocs))


def _require_heredoc_holds(command: Command, mark: str, value: str) -> None:
    for delimiter, body in command.heredocs:
        lines = MARK.sub(lambda _: value, body).split("\n")
        if mark in body and (delimiter in map(str.strip, lines) or re.search(r"^\t|\n", value)):
            raise UnsafeValue("it would end or alter the here-document")


def _require_stays_data(script: Script, command: Command, text: str, mark: str, value: str) -> None:
    """Follow the value beyond its own command: into variables, pipes, and files that are then run."""
    readers = [each for each in script.commands[script.commands.index(command) + 1 :] if each.reads_pipe]
    if command.writes_file:
        readers = []
    if command.names[:2] in (["sudo", "-i"], ["sudo", "-s"]):
        raise UnsafeValue("sudo would hand it to a further shell")
    if any(mark in doc.body for doc in command.heredocs):
        readers.append(command)
    for reader in readers:
        _require_input_is_data(reader, text, mark, value)
    stored = (
        command.captured
        or not command.words
        or any(each.program in _SETS_VARIABLES for each in (command, *readers))
        or re.search(r"\w\s*\(\s*\)\s*[{(]", script.text)  # a function's argument
    )
    if stored and (not _WORDS.fullmatch(value) or any(map(_runs_text, script.commands))):
        raise UnsafeValue("it passes through a variable or a command substitution")
    if stored and value != " ".join(value.split()) and (command.captured or _splits_variables(script)):
        raise UnsafeValue("its blanks would be lost on the way through a variable")
    _require_file_is_not_run(script, mark)


def _splits_variables(script: Script) -> bool:
    expansions = Script(with_marks(MARK.sub("x", script.text), r"\$\{?[\w@*]+\}?"))
    return "bare" in expansions.quoting.values() or any(each.program == "read" for each in script.commands)


def _require_file_is_not_run(script: Script, mark: str) -> None:
    """Any program may write to a file that it names, so no such file may be run, nor one of unknown name."""
    commands = script.with_inner_commands()
    holders = [each for each in commands if any(mark in text for text in _texts(each))]
    named = {file for each in commands for file in each.files if each.writes_file}
    named.update(*(each.arguments for each in commands if each in holders or not _runs_text(each)))
    names = {re.split("[/=]", file)[-1] for file in named}
    for each in commands:
        run = [] if each in holders else [file.rpartition("/")[2] for file in _files_run(each)]
        if any(name in names or re.search(r"[$*?]", name) for name in run):
            raise UnsafeValue("it may be written to a file that is then run")


def _files_run(command: Command) -> list[str]:
    """`*` stands for standard input."""
    operands = [word for word in command.arguments if not re.match(r"-|\d+\w?$|\w+=", word)]
    if command.inner_script is not None:
        return []
    if command.program in (*SHELLS, ".", "source", "ssh"):
        return ["*"] if command.program == "ssh" else operands or ["*"]
    if _INTERPRETER.fullmatch(command.program):
        return [word for word in operands[:1] + command.files if PLAIN.fullmatch(word)]
    wraps_unknown = command.is_wrapped and command.program == command.names[0]
    return [word for word in (operands if wraps_unknown else command.words)[:1] if re.search("[/$]", word)]


def _require_variable_is_data(command: Command, text: str, value: str) -> None:
    """Follow a value that an inline script gets as a positional parameter, or in its environment."""
    name = re.escape(text.partition("=")[0])
    is_parameter = text in command.arguments
    pattern = r"\$\{?[\d@*]\}?" if is_parameter else rf"\$\{{?{name}\b\}}?"
    inner = Script(with_marks(MARK.sub("x", command.inner_script or ""), pattern))
    for mark in MARK.findall(inner.text):
        is_split = inner.quoting.get(mark) == "bare" and not PLAIN.fullmatch(value)
        if is_split or _escaped_for_receiver(inner, mark, value, False) != value:
            raise UnsafeValue("the inner script would split, expand or run the variable that holds it")


def _runs_text(command: Command) -> bool:
    program = command.program
    if _RUNS_ARGUMENTS.fullmatch(program) or _INTERPRETER.fullmatch(program):
        return True
    return program not in _TAKES_DATA and _names_a_shell(command)


def _names_a_shell(command: Command) -> bool:
    """Among its words, as in `find . -exec sh ...` or `timeout 5 adb ...`."""
    names = [name for name in command.names if name != "."]
    if command.is_wrapped and (names[-1] in ("-i", "-s") or any(map(_RUNS_ARGUMENTS.fullmatch, names))):
        return True
    return not {*SHELLS, "ssh", "su"}.isdisjoint(names)


def _require_input_is_data(reader: Command, text: str, mark: str, value: str) -> None:
    if reader.inner_script is not None:
        for command in Script(reader.inner_script).commands:
            _require_input_is_data(command, text, mark, value)
    elif reader.program in _FILTERS | _TAKES_DATA or not reader.words:
        return
    elif _runs_text(reader) or "$" in reader.program:
        if not (_INTERPRETER.fullmatch(reader.program) and _is_quoted_words(text, mark, value)):
            raise UnsafeValue(f"{reader.program} could run its input")
    elif text.strip() != mark and not _is_quoted_words(text, mark, value):
        raise UnsafeValue(f"it is part of a text that {reader.program} may interpret")


def _for_sed(program: str, text: str, mark: str, value: str) -> str | None:
    """The value escaped for the replacement of `s/pattern/replacement/`, if that is where it stands."""
    pattern = rf"{_SED_ADDRESS}s([^\w\s\\']){_SED_PART}\1{_SED_PART}(?<!\\){mark}{_SED_PART}\1(\w*)"
    if not (match := re.search(pattern, text, re.DOTALL)) or "e" in match[2]:
        return None
    special = "\\&\n" if program == "sed" else "\\$@"
    escaped = re.sub(f"[{re.escape(special + match[1])}]", r"\\\g<0>", value)
    extends_name = program == "perl" and re.search(rf"(?:[$@]\w+|\\\d+){mark}", text)  # $1 and 2 make $12
    return rf"\E{escaped}" if extends_name else escaped


def _require_script_holds(command: Command, text: str, mark: str, value: str) -> None:
    """In a script of sed or Perl where it could not be escaped, even a plain value may end a part."""
    if command.program not in ("sed", "perl") or text == mark:
        return
    if command.program == "sed" and re.search(rf"{_SED_TEXT}{mark}", text, re.DOTALL):
        signs = set()
    else:
        before = text[: text.index(mark)]
        signs = set(re.findall(r"(?:^|[sym])([^\w\s.-])", before)) | set("@" * (command.program == "perl"))
    if signs & set(value) or value != value.lstrip():
        raise UnsafeValue(f"it cannot be escaped at that place in {command.program}'s script")


def _require_printed_exactly(command: Command, text: str, value: str) -> None:
    arguments = command.arguments
    if command.program == "echo":
        if "\\" in value or _ECHO_OPTION.fullmatch(MARK.sub(lambda _: value, text)):
            raise UnsafeValue("echo takes backslashes and options for its own")
    elif command.program == "printf" and arguments:
        in_format = text == arguments[0] and re.search(r"^-|[%\\]", value)
        if in_format or ("%b" in arguments[0] and "\\" in value):
            raise UnsafeValue("printf takes it for a format")


def _require_argument_is_data(command: Command, text: str, mark: str, value: str) -> None:
    program = command.program
    if text == command.words[0] or (program == "sudo" and text == command.words[1]):
        raise UnsafeValue("it stands where a command does")
    if program in _TAKES_DATA or not value:
        return
    if {"make", "gmake"} & set(command.names) and not _WORDS.fullmatch(value):
        raise UnsafeValue("make pastes its variables into shell commands")
    if program in SHELLS and _follows_its_script(command, text):
        program = "its script"  # which has it as a positional parameter
    elif "$" in program or _RUNS_ARGUMENTS.fullmatch(program) or _names_a_shell(command):
        raise UnsafeValue(f"{command.words[0]} could hand it to a shell")
    before = command.words[command.words.index(text) - 1]
    is_code = bool(_CODE_OPTION.fullmatch(before)) and any(map(_INTERPRETER.fullmatch, command.names))
    if program.endswith("awk") or program == "sed":
        is_code = before != "-v" or "\\" in value
    whole_argument = PLAIN.fullmatch(re.sub(rf"\$|{MARK.pattern}", "x", text)) and not is_code
    sed_text = program == "sed" and re.search(rf"{_SED_TEXT}{mark}", text, re.DOTALL)
    if not (whole_argument or _is_quoted_words(text, mark, value) or (sed_text and _WORDS.fullmatch(value))):
        raise UnsafeValue(f"it is part of a text that {program} may interpret")


def _follows_its_script(shell: Command, text: str) -> bool:
    earlier = shell.arguments[: shell.arguments.index(text)] if text in shell.arguments else []
    if shell.inner_script is not None:
        return shell.inner_script in earlier
    return any(not word.startswith(("-", "+")) for word in earlier) and earlier[-1] != "-c"


def _is_quoted_words(text: str, mark: str, value: str) -> bool:
    """Letters, digits and blanks between quotes are a string in SQL, JSON, Python and the like."""
    before = text[: text.index(mark)].rpartition("\n")[2]
    return bool(_WORDS.fullmatch(value)) and any(before.count(quote) % 2 for quote in "'\"")
