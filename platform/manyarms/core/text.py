"""Reading users' text files in the encodings that editors and spreadsheets save."""

import codecs
import re
from pathlib import Path

from bs4 import UnicodeDammit

from manyarms.errors import InputError

_ENCODINGS = ["utf-8", "windows-1252"]
# An accented letter of UTF-8 within a word, as it looks when read as Windows-1252.
_MISREAD_ACCENT = re.compile(
    f"Ã[{bytes(range(0x80, 0xC0)).decode('windows-1252', 'ignore')}](?:(?<=[a-z]..)|(?=[A-Za-z]))"
)


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """A file that is larger than `max_bytes` is refused unread."""
    if max_bytes is not None:
        require_size(path, max_bytes)
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def require_size(path: Path, max_bytes: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if size > max_bytes:
        limit = f"{max_bytes // 2**30} GiB" if max_bytes >= 2**30 else f"{max_bytes // 2**20} MiB"
        raise InputError(f"{path}: it is larger than {limit}, the limit for this kind of file.")


def decode(content: bytes, path: Path) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or else Windows-1252."""
    if content in (b"", codecs.BOM_UTF8):  # UnicodeDammit takes an empty text for a failure
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    encoding = decoded.original_encoding or "utf-8"
    guessed = encoding not in (*_ENCODINGS, decoded.detector.sniffed_encoding)
    if "\0" in text or guessed or decoded.contains_replacement_characters:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
    if encoding == "windows-1252" and (accent := _MISREAD_ACCENT.search(text)):
        near = " ".join(text[max(0, accent.start() - 15) : accent.end() + 15].split())
        raise mixed_encodings(path, f", as in {near!r},")
    return text


def mixed_encodings(path: Path, example: str = "") -> InputError:
    return InputError(
        f"{path}: it mixes encodings. Some of it is UTF-8{example} and some is not. "
        "Save each of its parts as UTF-8, and join them again."
    )
