"""Opening a data file: telling what it is, unzipping it, and reading one that is larger than memory."""

import codecs
import gzip
import hashlib
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from manyarms.core.text import decode, mixed_encodings, require_size
from manyarms.errors import InputError

MAX_BYTES = 2**32
"""For a file that is read whole, once it is unpacked."""
_CHUNK = 2**21
_MAX_LINE = 2**26

Container = Literal["parquet", "workbook", "text"]


@contextmanager
def open_unzipped(path: Path) -> Iterator[Any]:
    """The file's bytes, through gzip if it is gzipped. What goes wrong in reading becomes an `InputError`."""
    with _as_input_error(path), path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def container_at(path: Path) -> Container:
    """What a file is, going by its first bytes."""
    with open_unzipped(path) as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return "workbook"
    return "parquet" if start == b"PAR1" else "text"


def digest(path: Path, size: int | None = None) -> str:
    """The SHA-256 of the file as it is on the disk, or of its first `size` bytes."""
    with _as_input_error(path), path.open("rb") as file:
        if size is None:
            return hashlib.file_digest(file, "sha256").hexdigest()
        sha256 = hashlib.sha256()
        while piece := file.read(min(_CHUNK, size - file.tell())):
            sha256.update(piece)
        return sha256.hexdigest()


def whole_file(path: Path) -> bytes:
    """The file's bytes, unzipped."""
    require_whole_fit(path)
    with open_unzipped(path) as file:
        return file.read()


def require_whole_fit(path: Path) -> None:
    """Refuse a file that is too large to read whole."""
    require_size(path, MAX_BYTES)
    with open_unzipped(path) as file:
        if isinstance(file, gzip.GzipFile):
            require_fit(file.seek(MAX_BYTES + 1), path)  # seeking measures it and keeps nothing


def require_fit(unpacked_bytes: int, path: Path) -> None:
    if unpacked_bytes > MAX_BYTES:
        raise InputError(f"{path}: it unpacks to over {MAX_BYTES // 2**30} GiB, the limit. Use fewer rows.")


def piece_size(at_most: int | None) -> int:
    """How many bytes of text to work on at a time."""
    return min(at_most or _CHUNK, _CHUNK)


def text_chunks(path: Path, size: int | None = None) -> Generator[str, None, None]:
    """The text, gzipped or not, in pieces that end where a line does. Every line ends in one newline."""
    with open_unzipped(path) as file:
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            yield from _whole_lines(file, "utf-16", piece_size(size), path)
            return
        multibyte = set()
        # Latin-1 keeps the bytes as they are, for `decode` to judge.
        for raw in _whole_lines(file, "latin-1", piece_size(size), path):
            text = decode(raw.encode("latin-1"), path)
            if not text.isascii():
                multibyte.add(len(text) < len(raw))
            if len(multibyte) > 1:
                raise mixed_encodings(path)
            yield text


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of `text_chunks`, without their newlines, counted from 1."""
    with closing(text_chunks(path)) as chunks:
        yield from enumerate((line for chunk in chunks for line in chunk.removesuffix("\n").split("\n")), 1)


def _whole_lines(file: Any, encoding: str, size: int, path: Path) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding) as lines:
        while start := lines.read(size):
            begun = len(start) - start.rfind("\n") - 1
            rest = lines.readline(_MAX_LINE + 1)
            if begun + len(rest) - rest.endswith("\n") > _MAX_LINE:
                raise InputError(f"{path}: a line is over {_MAX_LINE // 2**20} MiB long, the limit.")
            yield start + rest


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}).") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
