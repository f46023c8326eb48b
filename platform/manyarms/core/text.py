"""Reading users' text files in the encodings that editors and spreadsheets save."""

from pathlib import Path

from bs4 import UnicodeDammit

from manyarms.errors import InputError


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """Read a file. One that is larger than `max_bytes` is refused before it is read."""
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


def decode(content: bytes, path: object) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252. A binary file is refused."""
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
    return text
