"""Reading a play as what each speaker says."""

import re
from dataclasses import dataclass
from pathlib import Path

from manyarms.core.read_cache import read_once
from manyarms.core.text import decode
from manyarms.errors import InputError
from manyarms.tables.files import whole_file

_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class Play:
    speeches: dict[str, str]
    """By speaker, in order of appearance: all their lines."""
    unattributed: int
    """The paragraphs that name no speaker, such as titles and stage directions."""


@read_once
def read_play(path: Path) -> Play:
    """Empty lines separate speeches. A speech's first line is its speaker: `Name:`, or a name in capitals."""
    text = "\n".join(line.strip() for line in decode(whole_file(path), path).splitlines())
    spoken: dict[str, list[str]] = {}
    unattributed = 0
    for paragraph in filter(None, re.split(r"\n{2,}", text.strip())):
        first, _, speech = paragraph.partition("\n")
        if len(first) <= _MAX_NAME_LENGTH and (first.endswith(":") or first.isupper()):
            spoken.setdefault(first.rstrip(":. "), []).append(f"{speech}\n" if speech else "")
        else:
            unattributed += 1
    if not any(map(any, spoken.values())):
        raise InputError(
            f"{path}: found no speech. Put an empty line between speeches, and start each with a line that "
            "holds only the speaker, such as `HAMLET:`."
        )
    return Play({speaker: "".join(parts) for speaker, parts in spoken.items()}, unattributed)
