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

from manyarms.errors import InputError
from manyarms.experiment.text import decode, read_bytes

MAX_BYTES = 2**32
"""For a file that is read whole, once it is unpacked."""
_CHUNK = 2**21
_LONGEST_LINE = 2**26
_GZIP = b"\x1f\x8b"

Container = Literal["parquet", "workbook", "text"]


def container_of(start: bytes) -> Container:
    """What a file is, going by its first bytes."""
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return "workbook"
    return "parquet" if start.startswith(b"PAR1") else "text"


def container_at(path: Path) -> Container:
    with _reading(path), path.open("rb") as file:
        return container_of(file.read(4))


def digest(path: Path) -> str:
    with _reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def whole_file(path: Path) -> bytes:
    return read_bytes(path, MAX_BYTES)


def unzipped(content: bytes, path: Path) -> bytes:
    """A file's bytes as they are, unless they are gzipped."""
    if not content.startswith(_GZIP):
        return content
    with _reading(path), gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
        require_fit(stream.seek(MAX_BYTES + 1), path)  # seeking measures it and keeps nothing
        stream.seek(0)
        return stream.read()


def require_fit(unpacked_bytes: int, path: Path) -> None:
    if unpacked_bytes > MAX_BYTES:
        raise InputError(f"{path}: it unpacks to over {MAX_BYTES // 2**30} GiB, the limit. Use fewer rows.")


def text_chunks(path: Path, size: int | None = None) -> Generator[str, None, None]:
    """The text, gzipped or not, in pieces that end where a line does. Every line ends in one newline."""
    size = min(size or _CHUNK, _CHUNK)
    with _reading(path), path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        utf16 = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Latin-1 keeps the bytes as they are, for `decode` to judge.
        with io.TextIOWrapper(stream, "utf-16" if utf16 else "latin-1") as lines:
            while chunk := lines.read(size) + lines.readline(_LONGEST_LINE):
                if len(chunk) == size + _LONGEST_LINE:
                    raise InputError(f"{path}: a line is over {_LONGEST_LINE // 2**20} MiB long, the limit.")
                yield chunk if utf16 else decode(chunk.encode("latin-1"), path)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of `text_chunks`, without their newlines, counted from 1."""
    with closing(text_chunks(path)) as chunks:
        yield from enumerate((line for chunk in chunks for line in chunk.removesuffix("\n").split("\n")), 1)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}).") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
