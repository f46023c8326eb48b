"""Reading users' text files in the encodings that editors and spreadsheets save."""

import codecs
from pathlib import Path

from manyarms.experiment.errors import InputError


def read_bytes(path: Path) -> bytes:
    try:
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
        if "\0" not in text:
            return text
    raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
