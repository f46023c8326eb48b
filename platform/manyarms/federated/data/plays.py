"""A federation from a play: each speaker is a client who predicts their own next character."""

import hashlib
import re
from pathlib import Path

import numpy as np

from manyarms.core.read_cache import read_once
from manyarms.core.text import decode
from manyarms.errors import InputError, SettingError
from manyarms.federated.data.federation import (
    Federation,
    Roster,
    Rows,
    Split,
    Splitter,
    row_counts,
    split_client,
)
from manyarms.federated.data.settings import FederationData
from manyarms.tables.files import whole_file

_DEFAULT_WINDOW = 40
_DEFAULT_MIN_CHARACTERS = 2000
_MAX_NAME_LENGTH = 60


def from_play(data: FederationData, seed: int) -> Federation:
    """Cut each speaker's text into windows, whose target is the same window one character on.

    Windows do not overlap and are split by position, so no held-out character is ever a training target.
    """
    assert data.play is not None
    speeches, unattributed = read_play(data.play)
    window = data.window or _DEFAULT_WINDOW
    min_characters = max(data.min_characters or _DEFAULT_MIN_CHARACTERS, window + 1)
    texts = {speaker: text for speaker, text in speeches.items() if len(text) >= min_characters}
    if not texts:
        longest = max(map(len, speeches.values()))
        raise SettingError(
            "data.min_characters",
            f"no speaker says {min_characters:,} characters; the most is {longest:,}. Lower it.",
        )
    points = np.flatnonzero(np.bincount(_code_points("".join(texts.values()))))
    alphabet = "".join(map(chr, points))
    code_of = np.zeros(points[-1] + 1, np.int64)
    code_of[points] = np.arange(len(points))
    splitter = Splitter.of(data, seed)
    inputs = []
    targets = []
    shards = []
    start = 0
    for client, text in enumerate(texts.values()):
        codes = code_of[_code_points(text)]
        count = (len(text) - 1) // window
        inputs.append(codes[: count * window].reshape(count, window))
        targets.append(codes[1 : count * window + 1].reshape(count, window))
        shards.append(split_client(splitter, client, {"train": start + np.arange(count)}, shuffle=False))
        start += count
    description = (
        f"{data.play.name}: {len(texts):,} speakers with {min_characters:,} characters or more (of "
        f"{len(speeches):,}), {start:,} windows of {window:,}, {len(alphabet):,} different characters"
    ) + (f"; {unattributed:,} paragraph(s) without a speaker left out" if unattributed else "")
    rows = Rows({"0": np.concatenate(inputs)}, np.concatenate(targets))
    roster = Roster.of(row_counts(shards), data, seed)
    split = Split.of(shards, roster)
    encoding = {"alphabet": alphabet}
    identity = hashlib.sha256(repr(texts).encode()).hexdigest()
    return Federation(
        roster, list(texts), rows, split, len(alphabet), description, encoding, identity=identity
    )


@read_once
def read_play(path: Path) -> tuple[dict[str, str], int]:
    """Return all that each speaker says, and the number of paragraphs without a speaker.

    Empty lines separate speeches. A speech's first line is its speaker: `Name:`, or a name in capitals.
    """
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
    return {speaker: "".join(parts) for speaker, parts in spoken.items()}, unattributed


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)
