"""Reading users' text files in the encodings that editors and spreadsheets save."""

import codecs
import re
from pathlib import Path

from manyarms.errors import InputError

# An accented letter in UTF-8, within a word. In Windows-1252 the same bytes are Ã and a sign.
_UTF8_ACCENT = re.compile(rb"\xc3[\x80-\xbf](?:(?<=[a-z]..)|(?=[A-Za-z]))")


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """A file that is larger than `most` is refused unread."""
    try:
        if most is not None and path.stat().st_size > most:
            limit = f"{most // 2**30} GiB" if most >= 2**30 else f"{most // 2**20} MiB"
            raise InputError(f"{path}: it is larger than {limit}, the limit for this kind of file.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def decode(content: bytes, path: Path) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or else Windows-1252."""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf16 else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" in text:
            continue
        if encoding == "cp1252" and (accent := _UTF8_ACCENT.search(content)):
            near = " ".join(text[max(0, accent.start() - 15) : accent.end() + 15].split())
            raise InputError(
                f"{path}: it mixes encodings. Some of it is UTF-8, as in {near!r}, and some is not. "
                "Save each of its parts as UTF-8, and join them again."
            )
        return text
    raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
